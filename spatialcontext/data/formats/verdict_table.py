"""Read a table with one row for each recording: its verdicts and, optionally, when the main one was reached."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spatialcontext.data.formats.field_values import InvalidValueError
from spatialcontext.data.formats.label_times import TimeColumns, find_time_columns, parse_interval
from spatialcontext.data.formats.label_values import is_label_value, is_unknown_value, parse_label_value
from spatialcontext.data.formats.spreadsheets import (
    IMAGE_COLUMNS,
    PATIENT_COLUMNS,
    VIDEO_COLUMNS,
    ParsedTable,
    Row,
    find_column,
    read_table,
)
from spatialcontext.errors import DataError

_RECORDING_COLUMNS = ("recording", *IMAGE_COLUMNS, *VIDEO_COLUMNS)
_TIME_COLUMN = re.compile(r"(cvs|verdict|reached|achieved)(time|at)|time(to|of)?(cvs|verdict|reached|achieved)")


class VerdictRow(NamedTuple):
    line: int
    recording: str
    verdicts: dict[str, bool]  # By column title. An unknown value or a tie of raters is left out.
    time: float | None  # In seconds from the start of the recording.


def _find_time_columns(path: Path, columns: Sequence[str]) -> TimeColumns | None:
    time_columns = find_time_columns(columns)
    if time_columns and not (time_columns.end or time_columns.duration):
        return time_columns
    names = [column for column in columns if _TIME_COLUMN.fullmatch(column)]
    if time_columns or len(names) > 1:
        raise DataError(f"{path} has several time columns. Keep one, `time`, for when the verdict was first reached.")
    return TimeColumns({names[0]: "seconds"}, {}, {}, names) if names else None


def _is_verdict_column(path: Path, table: ParsedTable, column: str) -> bool:
    """Return whether all cells are yes, no or unknown. A column in which only a few are not has a typing error."""
    cells = {line: row[column] for line, row in table.items() if not is_unknown_value(row[column])}
    invalid_lines = [line for line, cell in cells.items() if not is_label_value(cell)]
    has_words = any(is_label_value(cell) and cell.isalpha() for cell in cells.values())
    if invalid_lines and has_words and 2 * len(invalid_lines) <= len(cells):
        line = invalid_lines[0]
        raise DataError(f"Line {line} of {path}: {table.column_titles[column]} is {cells[line]!r}. Write yes or no.")
    return bool(cells) and not invalid_lines


def _parse_time(row: Row, time_columns: TimeColumns | None) -> float | None:
    if time_columns is None or all(is_unknown_value(row[column]) for column in time_columns.start):
        return None
    return parse_interval(row, time_columns).start


def read_verdict_table(path: Path) -> list[VerdictRow]:
    """Return the rows that have a verdict. Raise `DataError` for a missing column or an invalid cell."""
    table = read_table(path, lambda row: len(row) > 1 and find_column(row, _RECORDING_COLUMNS), "a `recording` column")
    columns = [column for column in table.column_titles if column]
    recording_column = find_column(columns, _RECORDING_COLUMNS) or ""
    time_columns = _find_time_columns(path, columns)
    other_columns = {*_RECORDING_COLUMNS, *PATIENT_COLUMNS, *(time_columns.names if time_columns else ())}
    verdict_columns = [name for name in columns if name not in other_columns and _is_verdict_column(path, table, name)]
    if not verdict_columns:
        raise DataError(f"{path} has no column of yes and no. Add one, such as `reached`.")
    rows = []
    for line, row in table.items():
        values = {table.column_titles[column]: parse_label_value(row[column]) for column in verdict_columns}
        verdicts = {title: value > 0.5 for title, value in values.items() if value is not None and value != 0.5}
        if not verdicts:  # Such as a row of units or totals.
            continue
        try:
            rows.append(VerdictRow(line, row[recording_column], verdicts, _parse_time(row, time_columns)))
        except InvalidValueError as error:
            raise DataError(f"Line {line} of {path}: {error}.") from None
    return rows
