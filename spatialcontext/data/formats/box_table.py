"""Read a CSV or xlsx table with a row for each box. A row with a file name but no class or box is an empty frame."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.annotators import register_annotator
from spatialcontext.data.formats.field_values import (
    PARSE_ERRORS,
    InvalidValueError,
    describe_parse_error,
    normalize_id,
    parse_size,
)
from spatialcontext.data.formats.file_index import FileIndex, have_matching_directories, parse_path
from spatialcontext.data.formats.parsed import (
    SPLIT_ALIASES,
    Corners,
    ParsedBox,
    ParsedDataset,
    ParsedFrame,
    RecordingReference,
    format_video_frame_name,
)
from spatialcontext.data.formats.spreadsheets import (
    IMAGE_COLUMNS,
    VIDEO_COLUMNS,
    MissingHeaderError,
    ParsedTable,
    Row,
    build_number_parser,
    find_column,
    get_cell,
    read_table,
)
from spatialcontext.data.media_files import VIDEO_SUFFIXES
from spatialcontext.errors import OptionError

LABEL_COLUMNS = ("label", "classname", "class", "categoryname", "category", "structure", "labelname", "name")
FRAME_COLUMNS = ("frame", "frameindex", "framenumber", "frameid")
MAX_NORMALIZED_COORDINATE = 1.5
_EXPECTED_COLUMNS = "a file name, a class, and xmin, ymin, xmax, ymax or x, y, width, height"


class _BoxLayout(NamedTuple):
    """The four columns that hold a box, and their meaning."""

    box_format: Literal["xyxy", "cxcywh", "xywh"]
    columns: tuple[str, ...]

    def convert_to_xyxy(self, values: Sequence[float]) -> Corners:
        if self.box_format == "xyxy":
            left, top, right, bottom = values
            return left, top, right, bottom
        x, y, width, height = values
        if self.box_format == "cxcywh":
            return x - width / 2, y - height / 2, x + width / 2, y + height / 2
        return x, y, x + width, y + height


_CORNERS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "xtl ytl xbr ybr", "left top right bottom")
_CENTERS = (("xcenter", "ycenter"), ("xcentre", "ycentre"), ("centerx", "centery"), ("cx", "cy"), ("xc", "yc"))
_ORIGINS = (("x", "y"), ("left", "top"), ("xmin", "ymin"), ("bboxx", "bboxy"))
# `width` and `height` come last: in a table that also has another pair, they are the frame's size.
_SIZES = (("w", "h"), ("bboxwidth", "bboxheight"), ("boxwidth", "boxheight"), ("bboxw", "bboxh"), ("width", "height"))
_FRAME_SIZES = (("imagewidth", "imageheight"), ("width", "height"))
_LAYOUTS = [
    *(_BoxLayout("xyxy", tuple(names.split())) for names in _CORNERS),
    *(_BoxLayout("cxcywh", center + size) for center in _CENTERS for size in _SIZES),
    *(_BoxLayout("xywh", origin + size) for origin in _ORIGINS for size in _SIZES),
]


def _find_layout(row: Row) -> _BoxLayout | None:
    return next((layout for layout in _LAYOUTS if all(name in row for name in layout.columns)), None)


def _is_header(row: Row) -> bool:
    has_file = find_column(row, IMAGE_COLUMNS + FRAME_COLUMNS)
    return bool(has_file and find_column(row, LABEL_COLUMNS) and _find_layout(row))


def _describe_header(path: Path, titles: Sequence[str], renames: dict[str, str]) -> str:
    """Return an error message that lists the recognized, missing and unrecognized columns."""
    columns = {title: renames.get(normalize_name(title), normalize_name(title)) for title in titles}
    names = set(columns.values())
    required = {
        "a file name": find_column(names, IMAGE_COLUMNS + FRAME_COLUMNS),
        "a class": find_column(names, LABEL_COLUMNS),
    }
    box_columns = max(_LAYOUTS, key=lambda layout: len(names.intersection(layout.columns))).columns
    recognized = [title for title in columns if columns[title] in (*required.values(), *box_columns, *VIDEO_COLUMNS)]
    unrecognized = [title for title in titles if title not in recognized]
    missing = [description for description, column in required.items() if not column]
    missing += [name for name in box_columns if name not in names]
    return (
        f"{path} needs {_EXPECTED_COLUMNS}. Recognized: {', '.join(recognized) or 'none'}. "
        f"Missing: {', '.join(missing)}. Not recognized: {', '.join(unrecognized) or 'none'}. "
        "Rename columns with --columns THEIRS=OURS ..., where OURS is file, class or a coordinate name above."
    )


def _parse_renames(pairs: Sequence[str]) -> dict[str, str]:
    """Parse `THEIRS=OURS` pairs. OURS is replaced with its alias that takes precedence over other columns."""
    renames = {}
    for pair in pairs:
        if pair.count("=") != 1 or not all(pair.split("=")):
            raise OptionError(f"--columns takes space-separated pairs such as h_min=ymin, not {pair}.")
        old_name, new_name = map(normalize_name, pair.split("="))
        alias_groups = (LABEL_COLUMNS, IMAGE_COLUMNS, VIDEO_COLUMNS)
        renames[old_name] = next((aliases[0] for aliases in alias_groups if new_name in aliases), new_name)
    return renames


def _read_renamed_table(path: Path, rename_pairs: Sequence[str]) -> ParsedTable:
    renames = _parse_renames(rename_pairs)
    try:
        return read_table(path, _is_header, _EXPECTED_COLUMNS, renames)
    except MissingHeaderError as error:
        titles = error.widest_row
    for pair in rename_pairs:
        if normalize_name(pair.partition("=")[0]) not in map(normalize_name, titles):
            raise MissingHeaderError(f"--columns {pair} names none of the columns of {path}: {', '.join(titles)}.")
    raise MissingHeaderError(_describe_header(path, titles, renames), titles)


def _get_frame_reference(row: Row) -> tuple[str, int | None]:
    """Return the file name in `row`, and the frame index if the file is a video."""
    file_name = get_cell(row, IMAGE_COLUMNS)
    frame_cell = get_cell(row, FRAME_COLUMNS) or ""
    frame_id = normalize_id(frame_cell) or ""
    if not frame_id.isdecimal():
        return frame_cell if file_name is None else file_name, None
    if file_name is None:
        return get_cell(row, VIDEO_COLUMNS) or "", int(frame_id)
    return file_name, int(frame_id) if Path(file_name).suffix.lower() in VIDEO_SUFFIXES else None


def _build_frame(path: Path, row: Row, files: FileIndex, file_name: str, frame_index: int | None) -> ParsedFrame:
    video = get_cell(row, VIDEO_COLUMNS)
    has_directory = "/" in file_name or "\\" in file_name
    image = files.find_file(f"{video}/{file_name}" if video and not has_directory else file_name, path.parent)
    split = SPLIT_ALIASES.get(row.get("split", "").lower())
    frame = ParsedFrame(files.get_relative_name(image, file_name), path, image, fields=row, split=split)
    if frame_index is not None:
        frame.recording = RecordingReference(frame.name, image)
        frame.video = video if video != file_name else None
        frame.name = format_video_frame_name(parse_path(file_name).stem, frame_index)
        frame.frame_index = frame_index
    return frame


def _validate_recording(recording: RecordingReference, file_name: str, first_file_names: dict[str, str]) -> None:
    """`FileIndex` falls back to matching the base name, which must not resolve `op8/cam.mp4` to `op7/cam.mp4`."""
    first_name = first_file_names.setdefault(recording.name, file_name)
    if not have_matching_directories(first_name, file_name):
        raise InvalidValueError(
            f"{file_name} and {first_name} are different paths, and only {recording.name} was found"
        )


def read_box_table(path: Path, files: FileIndex, rename_pairs: Sequence[str] = ()) -> ParsedDataset:
    """Read the table at `path`. `rename_pairs` are the `THEIRS=OURS` values of `--columns`."""
    parsed = ParsedDataset("table")
    table = _read_renamed_table(path, rename_pairs)
    first_row = next(iter(table.values()), {})
    if not (layout := _find_layout(first_row)):
        return parsed
    size_columns = next((pair for pair in _FRAME_SIZES if pair[0] in first_row and pair[0] not in layout.columns), None)
    parse_cell = build_number_parser(path, (row[column] for row in table.values() for column in layout.columns))
    frames: dict[tuple[str, int | None, str], ParsedFrame] = {}
    first_file_names: dict[str, str] = {}
    for line, row in table.items():
        try:
            file_name, frame_index = _get_frame_reference(row)
            if not file_name:
                raise InvalidValueError("the file name is empty")
            video_id = normalize_id(get_cell(row, VIDEO_COLUMNS)) or ""
            key = (file_name.casefold(), frame_index, video_id.casefold())
            if (frame := frames.get(key)) is None:
                frame = frames[key] = _build_frame(path, row, files, file_name, frame_index)
                if frame.recording:
                    _validate_recording(frame.recording, file_name, first_file_names)
                if size_columns:
                    frame.size = parse_size(*(parse_cell(row.get(column) or "0") for column in size_columns))
            annotator = register_annotator(frame, row)
            label = get_cell(row, LABEL_COLUMNS)
            cells = [row[column] for column in layout.columns]
            if label and all(cells):
                xyxy = layout.convert_to_xyxy(list(map(parse_cell, cells)))
                frame.boxes.append(ParsedBox(label, xyxy, f"line {line}", annotator=annotator))
            elif label or any(cells):
                raise InvalidValueError("the class or a coordinate is empty")
        except PARSE_ERRORS as error:
            message = f"In line {line}, {describe_parse_error(error)}."
            parsed.add_issue("error", path, message, "Correct or delete the row.")
    parsed.frames = list(frames.values())
    is_normalized = all(max(box.xyxy) <= MAX_NORMALIZED_COORDINATE for frame in parsed.frames for box in frame.boxes)
    for frame in parsed.frames:
        frame.is_normalized = is_normalized
    return parsed
