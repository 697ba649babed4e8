"""Read Labelme, with one JSON file for each frame."""

import base64
import math
from pathlib import Path
from typing import Any

import numpy as np

from spatialcontext.data.formats.field_values import parse_number, parse_size
from spatialcontext.data.formats.file_index import FileIndex
from spatialcontext.data.formats.parsed import ParsedBox, ParsedDataset, ParsedFrame, infer_split
from spatialcontext.data.formats.shapes import ShapeBuilder, merge_groups, merge_shapes
from spatialcontext.structures import masks
from spatialcontext.structures.images import open_image

IGNORE_LABEL = "__ignore__"
BACKGROUND_LABEL = "_background_"


def _parse_shape(shape: dict[str, Any], builder: ShapeBuilder) -> ParsedBox | None:
    """Return None for a shape without area, such as a line."""
    points = [(parse_number(x), parse_number(y)) for x, y in shape["points"]]
    match shape.get("shape_type") or "polygon":
        case "polygon":
            return builder.build_polygon(points)
        case "rectangle" | "oriented_rectangle" | "rotation":
            return builder.build_enclosing_box(points)
        case "circle":
            return builder.build_ellipse(points[0], [math.dist(*points)] * 2)
        case "mask":
            with open_image(base64.b64decode(shape["mask"])) as patch:
                return builder.build_mask(np.asarray(patch.convert("L")) > 0, *map(int, points[0]))
    return None


def _build_frame(path: Path, content: dict[str, Any], files: FileIndex) -> ParsedFrame:
    file_name = str(content.get("imagePath") or path.stem)
    # `imagePath` comes last: it is stale if a frame and its JSON file were renamed together.
    image_path = files.find_first([f"{path.parent.name}/{path.stem}", file_name], path.parent)
    image: Path | bytes | None = image_path
    if image is None and content.get("imageData"):
        image = base64.b64decode(content["imageData"])
        image_path = path.with_suffix(Path(file_name).suffix)
    return ParsedFrame(
        files.get_relative_name(image_path, file_name),
        path,
        image,
        size=parse_size(content.get("imageWidth"), content.get("imageHeight")),
        frame_labels={name: float(bool(flag)) for name, flag in (content.get("flags") or {}).items()},
        split=infer_split(path),
    )


def read_labelme(path: Path, content: dict[str, Any], files: FileIndex) -> ParsedDataset:
    """Read one frame from `content`, the decoded JSON of the file at `path`."""
    frame = _build_frame(path, content, files)
    shapes = []
    unsupported_types = set()
    for index, shape in enumerate(content["shapes"], 1):
        label = str(shape["label"] or "").strip()
        if box := _parse_shape(shape, ShapeBuilder(label, f"shape {index}", frame.size)):
            shapes.append((shape.get("group_id"), box))
        else:
            frame.unsupported_shape_classes.add(label)
            unsupported_types.add(shape["shape_type"])
    boxes = merge_groups(shapes, frame.size)
    frame.boxes = [box for box in boxes if box.label not in (IGNORE_LABEL, BACKGROUND_LABEL)]
    if frame.size and (ignored_boxes := [box for box in boxes if box.label == IGNORE_LABEL]):
        for box in ignored_boxes:
            box.segmentation = box.segmentation or masks.from_box(box.xyxy, *frame.size)
        frame.ignore_mask = masks.from_segmentation(merge_shapes(ignored_boxes, frame.size).segmentation, *frame.size)
    parsed = ParsedDataset("Labelme", [frame])
    parsed.warn_unsupported_shapes(path, unsupported_types)
    return parsed
