"""Read the CSV and JSON exports and the project files of the VGG Image Annotator (VIA), versions 1 and 2."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.box_table import LABEL_COLUMNS
from spatialcontext.data.formats.field_values import PARSE_ERRORS, InvalidValueError, describe_parse_error, parse_number
from spatialcontext.data.formats.file_index import FileIndex
from spatialcontext.data.formats.parsed import ParsedBox, ParsedDataset, ParsedFrame, infer_split
from spatialcontext.data.formats.shapes import ShapeBuilder
from spatialcontext.data.formats.spreadsheets import read_table
from spatialcontext.errors import DataError
from spatialcontext.files import JsonObject

VIA_FORMAT = "VIA"
SHAPE_COLUMN = "regionshapeattributes"


def find_via_entries(content: object) -> list[JsonObject]:
    """Return the entry of each image in decoded JSON `content`, or none if it is not from VIA."""
    if isinstance(content, dict):
        content = list(content.get("_via_img_metadata", content).values())
    if not isinstance(content, list):
        return []
    return (
        content if all(isinstance(entry, dict) and {"filename", "regions"} <= set(entry) for entry in content) else []
    )


def _list_regions(entry: JsonObject) -> list[JsonObject]:
    regions = entry["regions"]
    return list(regions.values()) if isinstance(regions, dict) else regions


def _select_class_attribute(path: Path, regions: Sequence[JsonObject]) -> str | None:
    """Return the region attribute that has the class: the only one in use, or the one with a conventional name."""
    attributes = {key for region in regions for key, value in region["region_attributes"].items() if value}
    if len(attributes) <= 1:
        return next(iter(attributes), None)
    attributes_by_name = {normalize_name(key): key for key in attributes}
    if name := next((name for name in LABEL_COLUMNS if name in attributes_by_name), None):
        return attributes_by_name[name]
    raise DataError(
        f"The regions in {path} have the attributes {', '.join(sorted(attributes))}. "
        "In VIA, rename the one with the class to `class`, and export again."
    )


def _get_label(attributes: Mapping[str, Any], class_attribute: str | None) -> str:
    if class_attribute is None:
        return "object"
    value = attributes.get(class_attribute) or ""
    labels = [option for option in value if value[option]] if isinstance(value, dict) else [str(value)]  # Checkboxes.
    if len(labels) != 1 or not labels[0].strip():
        raise InvalidValueError(f"the attribute {class_attribute} does not have exactly one value")
    return labels[0]


def _parse_shape(shape: JsonObject, builder: ShapeBuilder) -> ParsedBox | None:
    """Return None for a point or a polyline."""
    if shape["name"] == "rect":
        x, y, width, height = (parse_number(shape[key]) for key in ("x", "y", "width", "height"))
        return builder.build_rectangle((x, y, x + width, y + height))
    if shape["name"] == "polygon":
        return builder.build_polygon(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
    if shape["name"] in ("circle", "ellipse"):
        radii = (shape["r"], shape["r"]) if shape["name"] == "circle" else (shape["rx"], shape["ry"])
        return builder.build_ellipse((shape["cx"], shape["cy"]), radii, math.degrees(shape.get("theta", 0)))
    return None


def read_via(path: Path, entries: Sequence[JsonObject], files: FileIndex) -> ParsedDataset:
    """Read `entries`, which `find_via_entries` returns for the file at `path`."""
    parsed = ParsedDataset(VIA_FORMAT, lists_unannotated_frames=True)
    class_attribute = _select_class_attribute(path, [region for entry in entries for region in _list_regions(entry)])
    unsupported_types = set()
    for entry in entries:
        image = files.find_file(entry["filename"], path.parent)
        name = files.get_relative_name(image, entry["filename"])
        frame = ParsedFrame(name, path, image, fields=entry.get("file_attributes") or {}, split=infer_split(path))
        for index, region in enumerate(_list_regions(entry), 1):
            location = f"region {index} of {entry['filename']}"
            try:
                label = _get_label(region["region_attributes"], class_attribute)
                if box := _parse_shape(region["shape_attributes"], ShapeBuilder(label, location, None)):
                    frame.boxes.append(box)
                else:
                    frame.unsupported_shape_classes.add(label)
                    unsupported_types.add(region["shape_attributes"]["name"])
            except PARSE_ERRORS as error:
                message = f"In {location}, {describe_parse_error(error)}."
                parsed.add_issue("error", path, message, "Correct it in VIA, and export again.")
        parsed.frames.append(frame)
    parsed.warn_unsupported_shapes(path, unsupported_types)
    return parsed


def read_via_table(path: Path, files: FileIndex) -> ParsedDataset:
    """Read the CSV export at `path`, which has a row for each region, with JSON in its cells."""
    table = read_table(path, lambda row: SHAPE_COLUMN in row, "the column region_shape_attributes")
    entries: dict[str, JsonObject] = defaultdict(lambda: {"regions": []})
    for line, row in table.items():
        if not row[SHAPE_COLUMN]:  # A row of totals or notes. An image without regions has `{}`.
            continue
        columns = ("fileattributes", SHAPE_COLUMN, "regionattributes")
        try:
            fields, shape, attributes = (json.loads(row.get(column) or "{}") for column in columns)
        except json.JSONDecodeError:
            raise InvalidValueError(f"line {line} has a cell that is not valid JSON") from None
        entry = entries[row["filename"]]
        entry.update(filename=row["filename"], file_attributes=fields)
        if shape:
            entry["regions"].append({"shape_attributes": shape, "region_attributes": attributes})
    return read_via(path, list(entries.values()), files)
