"""Read CSV and xlsx tables with any delimiter, title rows, blank rows and decimal commas."""

import csv
import io
import re
import zipfile
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.field_values import parse_number
from spatialcontext.errors import DataError, LimitError
from spatialcontext.files import read_text, validate_file_size
from spatialcontext.limits import MAX_FILE_BYTES

TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx"}
VIDEO_COLUMNS = ("videoid", "video", "videoname", "videofile", "surgeryid", "surgery")
PATIENT_COLUMNS = ("patientid", "patient", "subjectid", "subject")
IMAGE_COLUMNS = (
    "filename", "file", "image", "imagename", "imagepath", "imagefile", "filepath", "path", "fname", "imageid",
)  # fmt: skip
MAX_HEADER_LINE = 50

Row = dict[str, str]  # Cells by column name, as `normalize_name` returns it.


class ParsedTable(dict[int, Row]):
    """Rows by line number."""

    column_titles: dict[str, str]  # The header cells as written, by normalized column name.


class MissingHeaderError(DataError):
    """A table is readable, but lacks the expected columns."""

    def __init__(self, message: str, widest_row: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.widest_row = widest_row  # The most likely header.


def find_column(row: Container[str], names: Sequence[str]) -> str | None:
    """Return the first of `names` that is a column of `row`."""
    return next((name for name in names if name in row), None)


def get_cell(row: Row, names: Sequence[str]) -> str | None:
    """Return the cell in the first of the columns `names` that `row` has."""
    return next((row[name] for name in names if name in row), None)


def _iter_grids(path: Path) -> Iterator[Iterable[Sequence[object]]]:
    """Yield the rows of each sheet of a workbook, or of a text file once for each candidate delimiter."""
    if path.suffix.lower() != ".xlsx":
        text = read_text(path)
        for delimiter in ",;\t|":
            yield csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return
    import openpyxl

    validate_file_size(path)
    with zipfile.ZipFile(path) as archive:
        unpacked_bytes = sum(member.file_size for member in archive.infolist())
    if unpacked_bytes > MAX_FILE_BYTES:
        raise LimitError(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES >> 20} MiB. Split it into files.")
    with path.open("rb") as file:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()
            yield sheet.iter_rows(values_only=True)


def _read_rows(
    path: Path, columns: list[str], titles: list[str], lines: Iterable[tuple[int, list[str]]]
) -> ParsedTable:
    """Read the `lines` below a header whose cells are `titles`. Blank rows and repeated headers are skipped."""
    if duplicates := {name for name in columns if name and columns.count(name) > 1}:
        raise DataError(f"{path} has two columns named {min(duplicates)!r}. Remove or rename one.")
    table = ParsedTable()
    table.column_titles = dict(zip(columns, titles, strict=True))
    header = list(map(normalize_name, titles))
    for line, cells in lines:
        if any(cells[len(columns) :]):
            raise DataError(f"Line {line} of {path} has more cells than the header. Quote cells with the delimiter.")
        # The first cell is compared by itself, because normalizing every cell of a large table is slow.
        if any(cells) and not (normalize_name(cells[0]) == header[0] and list(map(normalize_name, cells)) == header):
            table[line] = dict(zip(columns, cells + [""] * len(columns), strict=False))
    return table


def read_table(
    path: Path,
    is_header: Callable[[Row], object],
    expected_columns: str,
    column_renames: Mapping[str, str] | None = None,
) -> ParsedTable:
    """Read the rows below the header of a CSV, TSV or xlsx file.

    Args:
        path: The file.
        is_header: Receives a candidate header as a row of empty cells, and returns whether to accept it.
        expected_columns: Describes an acceptable header, for error messages.
        column_renames: Maps normalized column names in the file to the names that replace them.

    Raises:
        MissingHeaderError: No row up to `MAX_HEADER_LINE` is accepted.
    """
    renames = column_renames or {}
    renames = dict.fromkeys(renames.values(), "") | dict(renames)  # A renamed column hides one that had its name.
    tables = []
    widest_row: list[str] = []
    try:
        for grid in _iter_grids(path):
            lines = enumerate((["" if cell is None else str(cell).strip() for cell in row] for row in grid), 1)
            for _, cells in islice(lines, MAX_HEADER_LINE):
                widest_row = max(widest_row, list(filter(None, cells)), key=len)
                columns = [renames.get(name, name) for name in map(normalize_name, cells)]
                if is_header(dict.fromkeys(columns, "")):
                    tables.append(_read_rows(path, columns, cells, lines))
                    break
    except csv.Error, zipfile.BadZipFile, KeyError, SyntaxError:
        raise DataError(f"{path} is damaged, or is not a table. Save it again as CSV or xlsx.") from None
    if not tables:
        message = f"{path} has no header row with {expected_columns}. Add one, or rename the columns."
        raise MissingHeaderError(message, widest_row)
    if len(tables) > 1:
        raise DataError(f"{path} has several sheets with {expected_columns}. Put the rows on one sheet.")
    return tables[0]


def build_number_parser(path: Path, cells: Iterable[str]) -> Callable[[str], float]:
    """Infer the decimal separator from the numeric `cells` of the table at `path`, and return a parser that uses it."""
    separators = set()
    ambiguous_cell = None
    for cell in cells:
        if re.fullmatch(r"[1-9][.,]\d{3}", cell):  # 1,204 may be 1.204 or 1204.
            ambiguous_cell = cell
        elif match := re.search(r"\d?([.,])\d+([eE].*)?$", cell):
            separators.add(match[1])
    if ambiguous_cell and len(separators) != 1:
        raise DataError(
            f"In {path}, {ambiguous_cell} may have a decimal or a thousands separator. "
            "Save the table without thousands separators."
        )

    def parse_cell(cell: str) -> float:
        cell = re.sub(r"[\s'\u2019]|px$", "", cell).replace("\u2212", "-")
        if len(separators) == 1 or ("," in cell and "." in cell):
            decimal_separator = min(separators) if len(separators) == 1 else max(".,", key=cell.rfind)
            cell = cell.replace("." if decimal_separator == "," else ",", "")
        return parse_number(cell)

    return parse_cell
