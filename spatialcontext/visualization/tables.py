"""Tables as plain text, CSV and Markdown. Cells are escaped, so a user's text is never interpreted."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from tabulate import tabulate

MAX_CELL_WIDTH = 24  # Characters. Longer cells wrap.
_COLUMN_GAP = 3  # Characters.
# An underscore between alphanumeric characters is literal in Markdown, and is more readable unescaped.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|#$&~!{}]|(?<![^\W_])_|_(?![^\W_])")


class NumericCell(str):
    """A formatted number. `escape_spreadsheet` leaves its leading sign unescaped."""


def escape_spreadsheet(cell: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = not isinstance(cell, NumericCell) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return "'" + cell if is_formula else cell


def escape_markdown(text: str) -> str:
    """Replace Markdown and HTML syntax with character references, and collapse whitespace."""
    return _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", " ".join(str(text).split()))


@dataclass
class Table:
    key: str  # The stem of its file names.
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    note: str = ""  # Follows the caption.
    key_column_count: int = 1  # The leading columns, which identify a row.
    csv_columns: list[list[str]] = field(default_factory=list)  # Only the CSV has them. Each starts with its heading.

    def compute_column_widths(self) -> list[int]:
        """Return each column's width in characters, with headings wrapped at spaces and cells at `MAX_CELL_WIDTH`."""
        columns = zip(self.header, *self.rows, strict=True)
        widths = (max(map(len, [*heading.split(), *cells]), default=0) for heading, *cells in columns)
        return [min(max(width, 1), MAX_CELL_WIDTH) for width in widths]

    def _select_columns(self, indices: Sequence[int]) -> Self:
        header, *rows = ([row[index] for index in indices] for row in [self.header, *self.rows])
        return replace(self, header=header, rows=rows)

    def split_columns(self, max_width: int) -> list[Self]:
        """Split into blocks of about `max_width` characters at most. Each has the key columns and at least one more."""
        widths = np.add(self.compute_column_widths(), _COLUMN_GAP)
        key_indices = list(range(self.key_column_count))
        blocks = [key_indices.copy()]
        for index in range(self.key_column_count, len(widths)):
            if blocks[-1] != key_indices and widths[[*blocks[-1], index]].sum() > max_width:
                blocks.append(key_indices.copy())
            blocks[-1].append(index)
        return [self._select_columns(indices) for indices in blocks]

    def _escape_rows(self, escape: Callable[[str], str]) -> list[list[str]]:
        """Return the header followed by the rows."""
        return [list(map(escape, row)) for row in [self.header, *self.rows]]

    def to_csv(self) -> str:
        """Return CSV with a byte-order mark, which Excel needs to decode UTF-8."""
        rows = self._escape_rows(escape_spreadsheet)
        for column in self.csv_columns:
            for row, cell in zip(rows, column, strict=True):
                row.append(escape_spreadsheet(cell))
        buffer = io.StringIO()
        csv.writer(buffer).writerows(rows)
        return "\ufeff" + buffer.getvalue()

    def to_markdown(self, escape: Callable[[str], str] = escape_markdown) -> str:
        """Return a pipe table. Pass `escape=str` if the cells are Markdown already."""
        header, *rows = ("| " + " | ".join(row) + " |" for row in self._escape_rows(escape))
        return "\n".join([header, "|" + "---|" * len(self.header), *rows])

    def to_text(self) -> str:
        """Return left-aligned columns for a terminal."""
        return tabulate([self.header, *self.rows], tablefmt="plain", disable_numparse=True, preserve_whitespace=True)


def format_number(value: float | None, std: float | None = None, format_spec: str = ".3f") -> NumericCell:
    """Return `value` or `value ± std`, or "n/a" for None and NaN."""
    if value is None or np.isnan(value):
        return NumericCell("n/a")
    return NumericCell(f"{value:{format_spec}}" + ("" if std is None else f" ± {std:.3f}"))


def format_interval(bounds: Sequence[float | None], format_spec: str = ".3f") -> NumericCell:
    """Return `[lower, upper]`, or "n/a" for None and NaN."""
    if bounds[0] is None or np.isnan(bounds[0]):
        return NumericCell("n/a")
    return NumericCell(f"[{bounds[0]:{format_spec}}, {bounds[1]:{format_spec}}]")


def format_with_interval(value: float | None, bounds: Sequence[float | None]) -> NumericCell:
    """Return `value [lower, upper]`, without the interval if there is none."""
    if value is None or bounds[0] is None:
        return format_number(value)
    return NumericCell(f"{format_number(value)} {format_interval(bounds)}")
