"""The text files of a YOLO dataset: boxes, polygons and `data.yaml`."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

POLYGON_TOLERANCE = 0.5  # In pixels.
_BOX_CORNERS = [[0, 1], [2, 1], [2, 3], [0, 3]]  # Indices into an xyxy box.


def _format_rows(labels: Array, rows: Iterable[Array]) -> str:
    texts = (" ".join(f"{value:.6f}" for value in row) for row in rows)
    return "".join(f"{label} {text}\n" for label, text in zip(labels, texts, strict=True))


def format_box_labels(frame: Frame) -> str:
    return _format_rows(frame.ground_truth.labels, frame.normalized_boxes)


def _trace_polygon(rle: masks.Rle) -> Array:
    """Return one (vertex_count, 2) polygon in pixels. YOLO has no parts or holes, so lines without area join those."""
    import cv2

    contours, _ = cv2.findContours(
        masks.decode(rle).astype(np.uint8, order="C"), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
    )
    polygon = np.empty((0, 2))
    for contour in contours:
        part = cv2.approxPolyDP(contour, POLYGON_TOLERANCE, True)[:, 0] + 0.5
        if not len(polygon):
            polygon = part
            continue
        distances = np.square(polygon[:, None] - part).sum(2)
        index, part_index = np.unravel_index(distances.argmin(), distances.shape)
        polygon = np.concatenate((polygon[: index + 1], part[part_index:], part[: part_index + 1], polygon[index:]))
    return polygon


def format_polygon_labels(frame: Frame) -> str:
    """An object without a mask gets its box as the polygon, since a YOLO file cannot mix the two."""
    rows = []
    for box, rle in zip(frame.ground_truth.boxes, frame.ground_truth.outlines, strict=True):
        polygon = _trace_polygon(rle) if rle else np.empty((0, 2))
        vertices = polygon if len(polygon) >= 3 else box[_BOX_CORNERS]
        rows.append((vertices / [frame.width, frame.height]).ravel())
    return _format_rows(frame.ground_truth.labels, rows)


def write_data_yaml(directory: Path, classes: Sequence[str]) -> Path:
    """YOLO tools keep the epoch that scores best on `val`, so that is the training set, and `test` is held out."""
    lines = ["train: images/train", "val: images/train", "test: images/test", "names:"]
    lines += [f"  {index}: {json.dumps(name, ensure_ascii=False)}" for index, name in enumerate(classes)]
    path = directory / "data.yaml"
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path
