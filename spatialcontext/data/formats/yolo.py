"""Read YOLO: a list of class names, and a text file of normalized boxes or polygons for each frame."""

import re
from pathlib import Path
from typing import Any

from spatialcontext.data.formats.field_values import InvalidValueError, parse_number
from spatialcontext.data.formats.file_index import FileIndex, casefold_name
from spatialcontext.data.formats.parsed import ParsedBox, ParsedDataset, ParsedFrame, infer_split, merge_datasets
from spatialcontext.data.issues import IssueKind
from spatialcontext.data.media_files import IMAGE_SUFFIXES, list_files
from spatialcontext.errors import DataError, Refusal
from spatialcontext.files import read_text

CLASS_LIST_NAMES = ("classes.txt", "obj.names", "classes.names")
YAML_SUFFIXES = (".yaml", ".yml")


def read_yaml(path: Path) -> object:
    """Parse a YAML file. Values stay strings, so that a class `no` is not False."""
    import yaml

    try:
        return yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def read_config(path: Path) -> dict[str, Any]:
    """Read a `data.yaml`, or a class list as its `names`."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        return {"names": [line.strip() for line in read_text(path).splitlines() if line.strip()]}
    content = read_yaml(path)
    return {str(key).lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def _get_class_names(path: Path, config: dict[str, Any]) -> dict[int, str]:
    names = config.get("names")
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not names or not isinstance(names, dict):
        raise DataError(f"{path} lists no class names. A YOLO dataset needs `names`.")
    return {int(class_id): name.strip() for class_id, name in names.items()}


def _get_pairing_key(path: Path) -> tuple[str, ...]:
    """Return the key that an image shares with its label file, in one directory or under `images` and `labels`."""
    return tuple(part for part in map(casefold_name, path.with_suffix("").parts) if part not in ("images", "labels"))


def _remove_track_id(values: list[float], starts_with_track_id: bool) -> list[float]:
    """Remove the id that a tracker writes before or after the coordinates. A fraction there is a model's score."""
    if len(values) == 6 and values[-1] > 1.5:
        raise InvalidValueError("a score and a track id follow the box, so it is a prediction, not an annotation")
    if len(values) < 5 or len(values) % 2 == 0:
        return values
    if values[-1].is_integer() and values[0] < 1.5 and not starts_with_track_id:
        return values[:-1]
    if values[0].is_integer():
        return values[1:]
    if len(values) == 5:
        raise InvalidValueError("a score follows the box, so it is a prediction, not an annotation")
    return values


def _parse_line(line: str, location: str, class_names: dict[int, str], has_keypoints: bool) -> ParsedBox:
    tokens = re.split(r"[\s;]+", line.strip(" \t;"))
    class_id, *values = map(parse_number, tokens)
    if class_id not in class_names:
        raise InvalidValueError(f"class {class_id:g} is not among the {len(class_names)} names")
    label = class_names[int(class_id)]
    if not has_keypoints:
        # Track id 1 is also a valid coordinate, so it is recognized by being written without decimals.
        values = _remove_track_id(values, starts_with_track_id=tokens[1:2] == ["1"] and not tokens[-1].isdecimal())
    if len(values) == 4 or (has_keypoints and len(values) > 4):
        x, y, width, height = values[:4]
        return ParsedBox(label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), location)
    if len(values) < 6 or len(values) % 2:
        raise InvalidValueError(f"{len(values)} values follow the class, which is neither a box nor a polygon")
    xs, ys = values[::2], values[1::2]
    return ParsedBox(label, (min(xs), min(ys), max(xs), max(ys)), location, [values])


def _find_image_root(path: Path, configured_root: str = "") -> Path:
    """Return the directory that the config at `path` describes. Its `path` value is often stale, so it comes second."""
    roots = [path.parent, path.parent / configured_root]
    roots += [directory.parent for directory in path.parents[:2] if directory.name.lower() == "labels"]
    return next((root for root in roots if root.is_dir() and list_files(root, IMAGE_SUFFIXES)), roots[0])


def read_yolo(path: Path, data_directory: Path) -> ParsedDataset:
    """Read the dataset of the `data.yaml` or class list at `path`. Frame names are relative to `data_directory`."""
    config = read_config(path)
    class_names = _get_class_names(path, config)
    parsed = ParsedDataset("YOLO", lists_unannotated_frames=True)
    parsed.classes = {name: class_id for class_id, name in class_names.items()}
    parsed.license = (config.get("roboflow") or {}).get("license")
    root = _find_image_root(path, config.get("path", ""))
    files = FileIndex(data_directory if root.is_relative_to(data_directory) else root)
    label_paths = {_get_pairing_key(label_path): label_path for label_path in list_files(root, {".txt"})}
    paired_paths = set()
    for image in list_files(root, IMAGE_SUFFIXES):
        if (label_path := label_paths.get(_get_pairing_key(image))) is None:
            parsed.unannotated_count += 1
            continue
        paired_paths.add(label_path)
        try:
            lines = read_text(label_path).splitlines()
        except Refusal as error:
            parsed.add_issue("error", label_path, str(error))
            continue
        name = files.get_relative_name(image, image.name)
        frame = ParsedFrame(name, label_path, image, is_normalized=True, split=infer_split(image))
        for index, line in enumerate(lines, 1):
            try:
                if line.strip(" \t;") and not line.lstrip().startswith("#"):
                    frame.boxes.append(_parse_line(line, f"line {index}", class_names, "kpt_shape" in config))
            except InvalidValueError as error:
                parsed.add_issue("error", label_path, f"In line {index}, {error}.", "Write: class x y width height.")
        parsed.frames.append(frame)
    for label_path in label_paths.values():
        if label_path in paired_paths or label_path.name.lower() in CLASS_LIST_NAMES:
            continue
        if "labels" in map(str.lower, label_path.relative_to(root).parts[:-1]):
            hint = "Add the image, or remove the label file."
            parsed.add_issue("training", label_path, "The label file has no image.", hint, kind=IssueKind.IMAGE)
    if parsed.unannotated_count:
        message = f"{parsed.unannotated_count} image(s) have no label file, and are skipped as unannotated."
        parsed.add_issue("warning", root, message, "Give a frame that shows none of the classes an empty label file.")
    return parsed


def read_yolo_directories(class_lists: list[Path], data_directory: Path) -> ParsedDataset:
    """Read directories that each have a class list, as labelImg writes them. A list also covers subdirectories."""
    lists_by_root: dict[Path, Path] = {}
    for path in sorted(class_lists, key=lambda path: len(path.parts)):
        root = _find_image_root(path)
        parent_list = next((lists_by_root[parent] for parent in lists_by_root if root.is_relative_to(parent)), None)
        if parent_list is None:
            lists_by_root[root] = path
        elif read_config(parent_list) != read_config(path):
            raise DataError(f"{parent_list} and {path} give different class ids for the same frames. Remove one.")
    return merge_datasets([read_yolo(path, data_directory) for path in lists_by_root.values()])
