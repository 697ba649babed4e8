"""Parse the rows of a label map from text, a table, JSON or YAML."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.field_values import InvalidValueError, normalize_id
from spatialcontext.data.formats.pixel_values import WHITE, Color
from spatialcontext.data.formats.spreadsheets import MissingHeaderError, read_table
from spatialcontext.files import read_text

# Normalized column names and keys, in order of preference.
_ID_COLUMNS = (
    "pixelvalue", "labelvalue", "maskvalue", "grayvalue", "greyvalue", "value", "pixel", "intensity", "gray", "grey",
    "classid", "labelid", "id", "categoryid", "classindex", "labelindex", "index", "idx", "label", "class", "code",
    "number",
)  # fmt: skip
_NAME_COLUMNS = (
    "classname", "labelname", "name", "categoryname", "classnames", "class", "label", "structure", "organ", "title",
    "category", "description",
)  # fmt: skip
_COLOR_COLUMNS = ("color", "colour", "rgb", "colorrgb", "rgba", "hex")
_CHANNEL_COLUMNS = (("r", "g", "b"), ("red", "green", "blue"), ("colorr", "colorg", "colorb"))
_LIST_KEYS = ("labels", "classes", "categories", "names", "classnames", "id2label", "label2id", "labelmap")

_SEPARATOR = r"[\s,;:=|]+"
_NUMBER = r"\d+(?:\.\d+)?"
_ID = r"(?P<id>\d+)(?:[.,]0+|[.)])??"
_RGB = rf"(?P<red>\d+){_SEPARATOR}(?P<green>\d+){_SEPARATOR}(?P<blue>\d+)(?:{_SEPARATOR}{_NUMBER})*"
_OPAQUE_RGB = rf"(?P<red>\d+){_SEPARATOR}(?P<green>\d+){_SEPARATOR}(?P<blue>\d+)(?:{_SEPARATOR}(?:0|255))?"
_HEADER = re.compile(
    r"(?i)(\b(id|index|value|name|label|class|colou?r|rgb|r|g|b|sep|class_\w+[a-z]|label_\w+[a-z])(e?s)?\b\W*)+"
)
# A name with these has absorbed other columns or a syntax that was not parsed.
_UNPARSED_TEXT = re.compile(rf'[{{}}"\t]|^{_NUMBER}(?:{_SEPARATOR}|$)|(?:{_SEPARATOR}{_NUMBER}){{2}}')


class LabelMapRow(NamedTuple):
    name: str
    id: int | None = None
    color: Color | None = None


def _parse_id(value: object) -> int | None:
    if isinstance(value, list) and len(value) == 1:  # An nnU-Net region of one id.
        value = value[0]
    text = normalize_id(value) or ""
    return int(text) if re.fullmatch(r"-?\d+", text) else None


def _parse_color(value: Any) -> Color | None:
    """Parse hexadecimal text, or three or four channels as a list or as text."""
    if isinstance(value, str) and (match := re.match(r"#?([0-9a-fA-F]{6})(?:[0-9a-fA-F]{2})?$", value)):
        value = list(bytes.fromhex(match[1]))
    elif isinstance(value, str):
        value = re.findall(_NUMBER, value)
    if not isinstance(value, list) or len(value) not in (3, 4):
        return None
    red, green, blue = map(_parse_id, value[:3])
    if red is None or green is None or blue is None or not all(0 <= level <= WHITE for level in (red, green, blue)):
        return None
    return red, green, blue


def _parse_record(record: Mapping[Any, Any]) -> LabelMapRow:
    """Parse a table row or a JSON object by its column names. Other columns are skipped."""
    cells = {normalize_name(str(key)): value for key, value in record.items()}
    ids = (_parse_id(cells.get(column)) for column in _ID_COLUMNS)
    names = (cells.get(column) for column in _NAME_COLUMNS)
    colors = [cells.get(column) for column in _COLOR_COLUMNS]
    colors += [[cells.get(column) for column in columns] for columns in _CHANNEL_COLUMNS]
    return LabelMapRow(
        next((name for name in names if name and isinstance(name, str) and _parse_id(name) is None), ""),
        next((class_id for class_id in ids if class_id is not None), None),
        next(filter(None, map(_parse_color, colors)), None),
    )


def _parse_item(key: str, value: object) -> LabelMapRow:
    """Parse `id: name`, `name: id`, `name: color`, `color: name`, or an id or a name with a record."""
    key_id = _parse_id(key)
    if isinstance(value, dict):
        row = _parse_record(value)
        return row._replace(name=row.name or key) if key_id is None else row._replace(id=key_id)
    if isinstance(value, str) and _parse_id(value) is None and not _parse_color(value):
        key_color = _parse_color(key)
        return LabelMapRow(value, key_id, key_color) if key_id is not None or key_color else LabelMapRow("")
    row = LabelMapRow(key, _parse_id(value), _parse_color(value))
    if row.id is None and row.color is None:
        raise InvalidValueError(f"{key} has neither one id nor a color")
    return row


def parse_structured_rows(content: object) -> list[LabelMapRow]:
    """Parse decoded JSON or YAML: a mapping, a list of names or of records, or one of those under a key."""
    if isinstance(content, dict):
        values = {normalize_name(str(key)): value for key, value in content.items()}
        if key := next((key for key in _LIST_KEYS if isinstance(values.get(key), dict | list)), None):
            return parse_structured_rows(values[key])
        return [_parse_item(str(key), value) for key, value in content.items()]
    if isinstance(content, list) and all(isinstance(item, str | dict) for item in content):
        return [LabelMapRow(item) if isinstance(item, str) else _parse_record(item) for item in content]
    raise InvalidValueError("it has no list or mapping of classes")


def _is_header(titles: Iterable[str]) -> bool:
    columns = list(filter(None, map(normalize_name, titles)))
    return len(columns) > 1 and not any(map(str.isdecimal, columns)) and not set(columns).isdisjoint(_NAME_COLUMNS)


def _parse_records(records: Sequence[Mapping[str, str]]) -> list[LabelMapRow]:
    """Parse table rows. If no column name identifies the ids, the only numeric column has them."""
    rows = list(map(_parse_record, records))
    if rows and rows[0].id is None and rows[0].color is None:
        columns = [column for column in records[0] if all(_parse_id(record[column]) is not None for record in records)]
        if len(columns) > 1:
            raise InvalidValueError("several columns have numbers, and none is named `id`")
        if columns:
            return [row._replace(id=_parse_id(record[columns[0]])) for row, record in zip(rows, records, strict=True)]
    return rows


def _normalize_line(line: str) -> str:
    """Convert hexadecimal colors to decimal, and remove a comment and the quotes and brackets around numbers."""
    line = re.sub(r"(?<=.)#([0-9a-fA-F]{6})\b", lambda match: ",".join(map(str, bytes.fromhex(match[1]))), line)
    line = re.sub(r"[(\[]([\d\s,]+)[)\]]", r" \1", re.sub(r"\s#\s.*", "", line))
    return re.sub(r'"([^"]*)"', lambda match: match[0] if re.search(r"[^\d\s,]", match[1]) else match[1], line).strip(
        " "
    )


def _list_line_patterns(lines: Sequence[str]) -> list[str]:
    """Return the patterns to try in order. A delimiter that most `lines` have ends a name, and starts other columns."""
    delimiter = next((mark for mark in "\t;|," if sum(mark in line for line in lines) > len(lines) / 2), "")
    name = rf'(?P<name>"[^"]+"|(?!{_NUMBER}(?:{_SEPARATOR}|$))[^\s,;:=|][^"{delimiter}]*?)'
    other_columns = rf"(?:\s*[{delimiter}].*)?" if delimiter else ""
    layouts = (
        (_ID, _RGB, name),  # ITK-SNAP
        (_ID, name, _RGB),  # 3D Slicer
        (_RGB, name),
        (name, _OPAQUE_RGB + r"(?![\s,;|]*\d)"),
        (_ID, name, rf"{_NUMBER}(?:{_SEPARATOR}{_NUMBER})*"),
        (_ID, name),
        (name, _ID + r"(?![\s,;|]*\d)"),
    )
    cvat_pattern = rf"(?P<name>[^:]+):\s*{_OPAQUE_RGB}(?::.*)?"
    patterns = [cvat_pattern, *(_SEPARATOR.join(layout) + other_columns for layout in layouts)]
    return [*patterns, name + (rf"(?:\s*[{delimiter}]\D*)?" if delimiter else "")]


def _parse_matches(matches: Sequence[re.Match[str]]) -> list[LabelMapRow]:
    """Return the rows, or none if the pattern has split the lines incorrectly."""
    rows = [_parse_record(match.groupdict() | {"name": match["name"].strip("\"'")}) for match in matches]
    has_repeated_names = len({normalize_name(row.name) for row in rows}) < len(rows)
    has_numbered_names = all(re.fullmatch(r" \d+", match.string[match.end("name") :]) for match in matches)
    stems = {re.sub(r" \d+$", "", row.name) for row in rows}
    has_id_in_names = rows[0].id is None and len(stems) == len(rows) > 1 and stems.isdisjoint(row.name for row in rows)
    if (has_repeated_names and has_numbered_names) or has_id_in_names:
        return []
    if any(_UNPARSED_TEXT.search(row.name) for row in rows):
        return []
    return rows


def _parse_lines(lines: Sequence[str]) -> list[LabelMapRow]:
    """Parse `lines` by the first pattern that all of them match. A title above lines with ids or colors is skipped."""
    may_have_title = len(lines) > 2 and not re.search(rf"^{_NUMBER}{_SEPARATOR}|background", lines[0].lower())
    for pattern in map(re.compile, _list_line_patterns(lines)):
        matches = [pattern.fullmatch(line.strip(" \t,;|")) for line in lines]
        has_title = may_have_title and not matches[0] and pattern.groups > 1
        if all(matches[has_title:]) and (rows := _parse_matches(list(filter(None, matches)))):
            return rows
    raise InvalidValueError("its lines do not all have the same columns, or their meaning is ambiguous")


def read_text_rows(path: Path) -> list[LabelMapRow]:
    """Read a table by its header or, if it has none, by the positions of the numbers and names in its lines."""
    with suppress(MissingHeaderError):
        table = read_table(path, _is_header, "the columns id and name")
        rows = _parse_records(list(table.values()))
        if not any(_UNPARSED_TEXT.search(row.name) for row in rows if row.id is None):  # Else a comment is the header.
            return rows
    if path.suffix.lower() == ".xlsx":
        raise InvalidValueError("it has no header row with `id` and `name`")
    lines = [line for line in read_text(path).splitlines() if not line.strip().startswith(("#", "__ignore__"))]
    lines = [line for line in map(_normalize_line, lines) if normalize_name(line)]
    header, *cells = [line.split() for line in lines] or [[]]
    if cells and _is_header(header) and all(len(row) == len(header) for row in cells):
        return _parse_records([dict(zip(header, row, strict=True)) for row in cells])
    lines = [line for line in lines if not _HEADER.fullmatch(line)]
    return _parse_lines(lines) if lines else []
