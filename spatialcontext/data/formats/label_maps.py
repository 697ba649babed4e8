"""Find and read the label map that assigns class names to the values or colors in masks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.box_table import FRAME_COLUMNS
from spatialcontext.data.formats.field_values import InvalidValueError
from spatialcontext.data.formats.label_map_rows import LabelMapRow, parse_structured_rows, read_text_rows
from spatialcontext.data.formats.pixel_values import Color, pack_color
from spatialcontext.data.formats.spreadsheets import IMAGE_COLUMNS, TABLE_SUFFIXES, VIDEO_COLUMNS, Row, read_table
from spatialcontext.data.formats.yolo import YAML_SUFFIXES, read_yaml
from spatialcontext.data.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from spatialcontext.errors import DataError, Refusal
from spatialcontext.files import read_json

LABEL_MAP_NAMES = (
    "seg_label_map.txt", "labelmap.txt", "label_map.txt", "class_names.txt", "classes.txt", "labels.txt",
    "class_dict.csv", "labelmap.csv", "classes.csv",
)  # fmt: skip
_DEDICATED_SUFFIXES = {".ctbl", ".label", ".lut", ".names", ".pbtxt"}
LABEL_MAP_SUFFIXES = {".txt", ".json", ".xml", *YAML_SUFFIXES, *TABLE_SUFFIXES, *_DEDICATED_SUFFIXES}
MAX_LABEL_MAP_BYTES = 1 << 20
MAX_NAME_WORD_COUNT = 5  # A file of any name with longer lines is prose.
BACKGROUND = ""
IGNORED = "(ignored)"

# These patterns match normalized file stems.
_LABEL_MAP_STEM = re.compile(r"label|class|categor|colou?r|legend|palette|mapping|lut$|^dataset$")
_UNRELATED_STEM = re.compile(r"labell?ed|weight|count|stat|freq|split|^(train|val|test)|readme|licen[sc]e|\d{3}")


@dataclass
class LabelMap:
    """Maps mask values and colors to a class name, `BACKGROUND` or `IGNORED`."""

    path: Path | None = None
    names_by_id: dict[int, str] = field(default_factory=dict)
    names_by_color: dict[Color, str] = field(default_factory=dict)
    has_explicit_ids: bool = False  # Otherwise, the ids are the positions of the names.
    error: str | None = None  # Why the file at `path` was not understood.
    possible_path: Path | None = None  # If there is no label map, a file that may list the classes.

    @property
    def classes(self) -> list[str]:
        return [name for name in dict.fromkeys(self.names_by_id.values()) if name not in (BACKGROUND, IGNORED)]

    @property
    def has_explicit_values(self) -> bool:
        return self.has_explicit_ids or bool(self.names_by_color)

    @property
    def names_by_value(self) -> dict[int, str]:
        """A gray's packed color equals an id. The color takes precedence unless the ids are explicit."""
        names_by_color = {pack_color(color): name for color, name in self.names_by_color.items()}
        return names_by_color | self.names_by_id if self.has_explicit_ids else self.names_by_id | names_by_color

    def find_name(self, text: str) -> str | None:
        """Return the class, `BACKGROUND` or `IGNORED` that a file or directory name `text` refers to, if any."""
        if (name := _resolve_name(text)) in (BACKGROUND, IGNORED):
            return name
        return next((name for name in self.classes if normalize_name(name) == normalize_name(text)), None)


def _resolve_name(name: str, is_zero: bool = False) -> str:
    """Return `BACKGROUND` or `IGNORED` for the conventional names of these, and else the class name."""
    normalized = normalize_name(name)
    if normalized in ("background", "bg", "clearlabel"):
        return BACKGROUND
    if is_zero and ("background" in normalized or normalized in ("none", "unknown", "nolabel")):
        return BACKGROUND
    if normalized in ("void", "unlabeled", "unlabelled", "ignore", "ignored"):
        return BACKGROUND if is_zero else IGNORED
    return name.strip()


def _build_label_map(path: Path, rows: Sequence[LabelMapRow]) -> LabelMap:
    has_ids = all(row.id is not None for row in rows)
    has_colors = all(row.color for row in rows)
    if not rows:
        raise InvalidValueError("it lists no classes")
    if not all(row.name for row in rows):
        raise InvalidValueError("a class name is missing")
    if not has_ids and not has_colors and any(row.id is not None or row.color for row in rows):
        raise InvalidValueError("its classes do not all have one id, or all one color")
    names = [_resolve_name(row.name, (row.id if has_ids else index) == 0) for index, row in enumerate(rows)]
    label_map = LabelMap(path, has_explicit_ids=has_ids)
    names_by_color = defaultdict(set)
    for position, (row, name) in enumerate(zip(rows, names, strict=True), 0 if BACKGROUND in names else 1):
        class_id = row.id if has_ids and row.id is not None else position
        if label_map.names_by_id.setdefault(class_id, name) != name:
            raise InvalidValueError(f"two classes have the id {class_id}")
        if row.color:
            names_by_color[row.color].add(name)
    for color, color_names in names_by_color.items():
        if len(color_names) == 1:
            label_map.names_by_color[color] = color_names.pop()
        elif not has_ids:
            raise InvalidValueError(f"two classes have the color {color}")
    return label_map


def _is_frame_header(row: Row) -> bool:
    has_frame_column = not row.keys().isdisjoint(IMAGE_COLUMNS + VIDEO_COLUMNS + FRAME_COLUMNS)
    return has_frame_column and len(row) > 1 and not any(map(str.isdecimal, row))


def _read_candidate(path: Path, frame_stems: Collection[str]) -> LabelMap | None:
    """Return None if the file at `path` lists frames, and a map with an `error` if it is not understood."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".xml":
            raise InvalidValueError("XML label maps are not supported")
        if suffix in (".json", *YAML_SUFFIXES):
            rows = parse_structured_rows(read_json(path) if suffix == ".json" else read_yaml(path))
        else:
            with suppress(Refusal):
                read_table(path, _is_frame_header, "a file name")
                return None
            rows = read_text_rows(path)
        names = [Path(word) for row in rows for word in row.name.split()[:1]]
        if any(name.name in frame_stems or name.suffix.lower() in IMAGE_SUFFIXES | VIDEO_SUFFIXES for name in names):
            return None
        return _build_label_map(path, rows)
    except (InvalidValueError, Refusal) as error:
        return LabelMap(path, error=str(error).rstrip("."))


def _list_candidates(directory: Path) -> list[Path]:
    return [
        path
        for path in sorted(directory.iterdir())
        if path.suffix.lower() in LABEL_MAP_SUFFIXES
        and not path.name.startswith((".", "~$"))
        and not _UNRELATED_STEM.search(normalize_name(path.stem))
        and path.is_file()
        and path.stat().st_size <= MAX_LABEL_MAP_BYTES
    ]


def _has_label_map_name(path: Path) -> bool:
    return path.suffix.lower() in _DEDICATED_SUFFIXES or bool(_LABEL_MAP_STEM.search(normalize_name(path.stem)))


def _has_short_names(label_map: LabelMap) -> bool:
    return bool(label_map.classes) and all(len(name.split()) <= MAX_NAME_WORD_COUNT for name in label_map.classes)


def _has_label_map_content(label_map: LabelMap) -> bool:
    has_ids_and_colors = label_map.has_explicit_ids and bool(label_map.names_by_color)
    return has_ids_and_colors or BACKGROUND in label_map.names_by_id.values()


def _select_label_map(label_maps: Sequence[LabelMap]) -> LabelMap:
    """Return the most explicit of `label_maps`, which must not contradict each other."""
    first, *others = sorted(
        label_maps, key=lambda label_map: (bool(label_map.error), not label_map.has_explicit_values)
    )
    for other in others:
        shared_values = first.names_by_value.keys() & other.names_by_value.keys()
        is_comparable = first.has_explicit_values == other.has_explicit_values
        if is_comparable and any(first.names_by_value[value] != other.names_by_value[value] for value in shared_values):
            raise DataError(
                f"{first.path} and {other.path} give different classes for the same mask value. "
                "Remove one, or add classes.txt with a line `ID name` for each class."
            )
    return first


class LabelMapFinder:
    """Finds the label maps below `root`. A file that lists any of `frame_stems`, the frames' names, is not one."""

    def __init__(self, root: Path, frame_stems: Collection[str]) -> None:
        self.root = root
        self._list_candidates = cache(_list_candidates)
        self._read_candidate = cache(partial(_read_candidate, frame_stems=frame_stems))

    def _read_candidates(self, paths: Iterable[Path]) -> list[LabelMap]:
        return list(filter(None, map(self._read_candidate, paths)))

    def find_label_map(self, directory: Path) -> LabelMap:
        """Search `directory` and its ancestors: for a conventional name, else a word in the name, else the content."""
        directories = [path for path in (directory, *directory.parents) if path.is_relative_to(self.root)]
        paths = [path for ancestor in directories for path in self._list_candidates(ancestor)]
        conventional_paths = [path for path in paths if path.name.lower() in LABEL_MAP_NAMES]
        conventional_paths.sort(key=lambda path: (-len(path.parts), LABEL_MAP_NAMES.index(path.name.lower())))
        if label_maps := self._read_candidates(conventional_paths):
            return label_maps[0]
        if label_maps := self._read_candidates(filter(_has_label_map_name, paths)):
            return _select_label_map(label_maps)
        class_lists = list(filter(_has_short_names, self._read_candidates(paths)))
        if label_maps := list(filter(_has_label_map_content, class_lists)):
            return _select_label_map(label_maps)
        return LabelMap(possible_path=class_lists[0].path if class_lists else None)
