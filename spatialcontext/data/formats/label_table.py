"""Read a table of frame labels. A row names an image, or a frame, time or interval of a video, and has its labels."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spatialcontext.console import logger
from spatialcontext.data.formats.annotators import ANNOTATOR_COLUMNS
from spatialcontext.data.formats.field_values import InvalidValueError, normalize_id
from spatialcontext.data.formats.label_times import Interval, TimeColumns, find_time_columns, parse_interval
from spatialcontext.data.formats.label_values import is_label_value, is_unknown_value, parse_label_value
from spatialcontext.data.formats.spreadsheets import (
    IMAGE_COLUMNS,
    PATIENT_COLUMNS,
    TABLE_SUFFIXES,
    VIDEO_COLUMNS,
    MissingHeaderError,
    ParsedTable,
    Row,
    find_column,
    get_cell,
    read_table,
)
from spatialcontext.data.media_files import IMAGE_SUFFIXES
from spatialcontext.errors import DataError

LABEL_TABLE_SUFFIXES = TABLE_SUFFIXES | {".txt"}
FRAME_COLUMNS = ("frame", "framenumber", "frameid", "frameindex", "frameidx", "frameno", "framenum")
PHASE_COLUMN = "phase"
_VIDEO_COLUMNS = (*VIDEO_COLUMNS, "vid", "recording")
_METADATA_COLUMNS = (
    *IMAGE_COLUMNS, *_VIDEO_COLUMNS, *PATIENT_COLUMNS, *FRAME_COLUMNS, *ANNOTATOR_COLUMNS,
    "", "id", "index", "fold", "split", "comment", "comments", "note", "notes",
)  # fmt: skip
_EXPECTED_COLUMNS = "the column file, or the column video and either frame, time, or start and end"


class FrameReference(NamedTuple):
    """How a row identifies its frame."""

    file: str | None
    video: str | None  # With `file` None too, the table has no such column.
    frame: int | None
    is_from_time: bool = False  # `frame` is an index in the video file, and not the number in an image's name.


class LabelRow(NamedTuple):
    table_path: Path
    line: int
    reference: FrameReference
    interval: Interval | None  # If set, `reference` has only the video.
    rater: str | None
    patient: str | None
    values: dict[str, float | None]  # By column title. None is unknown.
    phase: str | None = None  # In a table without binary labels.


def _find_label_columns(path: Path, table: ParsedTable, time_columns: TimeColumns | None) -> list[str]:
    """Return the columns that hold labels. If at least half of a column's cells are labels, all must be."""
    label_columns = []
    skipped_titles = []
    used_time_columns = time_columns.start | time_columns.end | time_columns.duration if time_columns else {}
    for column, title in table.column_titles.items():
        if column in _METADATA_COLUMNS or column in used_time_columns:
            continue
        cells = {line: row[column] for line, row in table.items() if not is_unknown_value(row[column])}
        if "+" in cells.values():
            raise DataError(f"In {path}, {title} has + and perhaps -, which may mean no or unknown. Write yes and no.")
        invalid_lines = [line for line, cell in cells.items() if not is_label_value(cell)]
        is_other_quantity = column == PHASE_COLUMN or (time_columns and column in time_columns.names)
        if not cells or len(invalid_lines) > (0 if is_other_quantity else len(cells) / 2):
            skipped_titles.append(title)
        elif invalid_lines:
            line = invalid_lines[0]
            raise DataError(
                f"Line {line} of {path} has {cells[line][:40]!r} for {title}. A label is yes or no, 1 or 0, a "
                "fraction of the raters, or blank if it is unknown."
            )
        else:
            label_columns.append(column)
    if not label_columns and PHASE_COLUMN in table.column_titles:
        skipped_titles.remove(table.column_titles[PHASE_COLUMN])
    elif not label_columns:
        raise DataError(f"{path} has no column of yes or no, 1 or 0. Add one for each label; a blank cell is unknown.")
    if skipped_titles:
        logger.info(f"Skipping the columns of {path.name} that hold no binary labels: {', '.join(skipped_titles)}.")
    return label_columns


def _parse_position(
    row: Row, time_columns: TimeColumns | None, is_video_name: Callable[[str], bool]
) -> tuple[FrameReference, Interval | None]:
    frame_id = normalize_id(get_cell(row, FRAME_COLUMNS)) or ""
    frame = int(frame_id) if frame_id.isdecimal() else None
    is_image_name = frame is None and PurePosixPath(frame_id).suffix.lower() in IMAGE_SUFFIXES
    file = get_cell(row, IMAGE_COLUMNS) or (frame_id if is_image_name else None)
    video = normalize_id(get_cell(row, _VIDEO_COLUMNS))
    if not file and not video and find_column(row, (*IMAGE_COLUMNS, *_VIDEO_COLUMNS)):
        raise InvalidValueError("the file or video is missing. Fill it in on every row")
    if frame is not None or (file and not is_video_name(file)):
        return FrameReference(file, video, frame), None
    if time_columns is None:
        cause = f"the frame is {frame_id[:40]!r}" if frame_id else "the frame of the video is missing"
        raise InvalidValueError(f"{cause}. Give a whole frame number, a time, or a start and an end")
    return FrameReference(None, file or video, None), parse_interval(row, time_columns)


def _has_position(row: Row) -> bool:
    return len(set(row) - {""}) > 1 and bool(find_column(row, FRAME_COLUMNS) or find_time_columns(row))


def _has_source(row: Row) -> bool:
    return bool(find_column(row, IMAGE_COLUMNS) or (find_column(row, _VIDEO_COLUMNS) and _has_position(row)))


def _read_cells(path: Path) -> ParsedTable:
    """A header without a video column is the second choice, since a title row such as `Time, 10:00` resembles one."""
    try:
        return read_table(path, _has_source, _EXPECTED_COLUMNS)
    except MissingHeaderError:
        return read_table(path, _has_position, _EXPECTED_COLUMNS)


def _merge_phase_rows(rows: Iterable[LabelRow]) -> Iterator[LabelRow]:
    """Replace the rows of consecutive frames that have one phase with an interval, which can be subsampled."""
    runs: list[list[LabelRow]] = []  # The first and the last row of each.
    for row in rows:
        last = runs[-1][-1] if runs else None
        expected_reference = last and last.reference._replace(frame=(last.reference.frame or 0) + 1)
        if last and (row.reference, row.phase, row.rater) == (expected_reference, last.phase, last.rater):
            runs[-1][1] = row
        else:
            runs.append([row, row])
    for first, last in runs:
        start, end = first.reference.frame, last.reference.frame
        if start is None or end is None or start == end:
            yield first
        else:
            reference = FrameReference(None, first.reference.file or first.reference.video, None)
            yield first._replace(reference=reference, interval=Interval(start, end, is_in_frames=True))


def read_label_table(path: Path, is_video_name: Callable[[str], bool]) -> list[LabelRow]:
    """Read the rows of the table at `path`. `is_video_name` returns whether a `file` cell names a video."""
    table = _read_cells(path)
    time_columns = find_time_columns(table.column_titles)
    label_columns = _find_label_columns(path, table, time_columns)
    rows = []
    for line, row in table.items():
        try:
            reference, interval = _parse_position(row, time_columns, is_video_name)
        except InvalidValueError as error:
            raise DataError(f"Line {line} of {path}: {error}.") from None
        rater = normalize_id(get_cell(row, ANNOTATOR_COLUMNS))
        values = {table.column_titles[column]: parse_label_value(row[column]) for column in label_columns}
        phase = None if label_columns or is_unknown_value(row[PHASE_COLUMN]) else row[PHASE_COLUMN]
        rows.append(LabelRow(path, line, reference, interval, rater, get_cell(row, PATIENT_COLUMNS), values, phase))
    return rows if label_columns else list(_merge_phase_rows(rows))
