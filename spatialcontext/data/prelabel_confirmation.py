"""Separating unconfirmed pre-labels from ground truth, by comparing an export with the pre-labels that `pick` saved."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from spatialcontext.data.case_mapping import iterate_nearby_directories
from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.parsed import CHECKED_TAG, ParsedBox, ParsedDataset, ParsedFrame
from spatialcontext.data.frame_names import get_picked_stem
from spatialcontext.errors import DataError
from spatialcontext.files import read_json
from spatialcontext.schemas import validate_fields
from spatialcontext.structures.boxes import Array

PRELABELS_FILE = "prelabels.json"
TOLERANCE_PIXELS = 0.995  # Exporters round or truncate coordinates.


class SavedShape(BaseModel):
    label: str
    box: tuple[float, float, float, float]  # xyxy in pixels
    polygon: list[tuple[float, float]] | None


class SavedFrame(BaseModel):
    size: tuple[int, int]  # Width and height.
    shapes: list[SavedShape] | None  # None if `pick` ran without a model.


class SavedPrelabels(BaseModel):
    frames: dict[str, SavedFrame]  # By file stem.


def _read_saved_frames(directory: Path) -> dict[str, SavedFrame]:
    path = directory / PRELABELS_FILE
    return validate_fields(SavedPrelabels, read_json(path), str(path), DataError).frames if path.is_file() else {}


def _is_same_shape(box: ParsedBox, shape: SavedShape, scale: Array) -> bool:
    """`scale` converts the (x, y) coordinates of `box` to the pixels of `shape`."""
    if normalize_name(box.label) != normalize_name(shape.label):
        return False
    if np.abs(np.reshape(box.xyxy, (2, 2)) * scale - np.reshape(shape.box, (2, 2))).max() > TOLERANCE_PIXELS:
        return False
    polygons = box.segmentation if isinstance(box.segmentation, list) else []
    # Exporters convert polygons to boxes or masks, so vertices are comparable only if their number is the same.
    if shape.polygon is None or len(polygons) != 1 or np.size(polygons[0]) != np.size(shape.polygon):
        return True
    vertices = np.reshape(polygons[0], (-1, 1, 2)) * scale
    return bool(np.abs(vertices - shape.polygon).max(2).min(1).max() <= TOLERANCE_PIXELS)


def _has_only_saved_shapes(frame: ParsedFrame, size: tuple[int, int], shapes: Sequence[SavedShape]) -> bool:
    scale = np.divide(size, (1, 1) if frame.is_normalized else frame.size or size)
    return all(any(_is_same_shape(box, shape, scale) for shape in shapes) for box in frame.boxes)


def mark_prelabels(parsed: ParsedDataset) -> None:
    """Set `is_prelabel` of the picked frames whose export does not say who drew their shapes."""
    read_saved_frames = cache(_read_saved_frames)
    undetermined_frames = []
    for frame in parsed.frames:
        stem = get_picked_stem(frame.name)
        if stem is None or frame.is_confirmed or not isinstance(frame.annotation_path, Path):
            continue
        candidates = (read_saved_frames(directory).get(stem) for directory in iterate_nearby_directories(frame))
        saved = next(filter(None, candidates), None)
        if saved is None:
            if not frame.is_prelabel:
                undetermined_frames.append(frame)
        elif saved.shapes is not None and _has_only_saved_shapes(frame, saved.size, saved.shapes):
            frame.is_prelabel = True
        elif frame.is_imported:
            frame.is_prelabel = False
    if undetermined_frames:
        message = "This export does not say which picked frames were checked, so its pre-labels count as ground truth."
        hint = f"Put the {PRELABELS_FILE} that `pick` wrote beside it, or export in CVAT's or Label Studio's format."
        names = [frame.name for frame in undetermined_frames]
        parsed.add_issue("warning", undetermined_frames[0].annotation_path, message, hint, names)


def filter_prelabels(parsed: ParsedDataset, keep_prelabels: bool) -> None:
    """Report the frames of `parsed` that have only unconfirmed pre-labels, and drop them unless `keep_prelabels`."""
    mark_prelabels(parsed)
    names = [frame.name for frame in parsed.frames if frame.is_prelabel]
    if not names:
        return
    message = (
        f"{len(names)} of {len(parsed.frames)} frames have only pre-labels that nobody confirmed, and do not count."
    )
    hint = (
        f"In CVAT, change a shape or add the tag `{CHECKED_TAG}`, and export as CVAT XML; uploaded labels count if the "
        f"{PRELABELS_FILE} that `pick` wrote is beside the export. In Label Studio, submit them. In COCO, set the "
        "image's `unconfirmed` to false."
    )
    has_ground_truth = len(names) < len(parsed.frames)
    if not has_ground_truth and not keep_prelabels:
        raise DataError(f"{message} {hint}")
    parsed.add_issue(
        "warning" if has_ground_truth else "training", parsed.frames[0].annotation_path, message, hint, names
    )
    if not keep_prelabels:
        parsed.frames = [frame for frame in parsed.frames if not frame.is_prelabel]
        parsed.unannotated_count += len(names)
