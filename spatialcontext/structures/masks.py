"""Binary masks in COCO's compressed run-length encoding (RLE)."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from spatialcontext.structures.boxes import Array

Rle = dict[str, Any]  # As in COCO's JSON: `size` is [height, width], and `counts` is an ASCII string.


def _to_json_rle(rle: Any) -> Rle:
    """Convert the bytes and NumPy integers that pycocotools returns to JSON types."""
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}


def encode(mask: Array) -> Rle:
    """Encode a (height, width) binary array."""
    return _to_json_rle(coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8)))


def encode_patch(patch: Array, left: int, top: int, width: int, height: int) -> Rle:
    """Encode a `width` x `height` mask that is empty outside `patch`, in time proportional to the patch's area.

    Args:
        patch: (rows, columns) boolean array whose top left pixel is at (`left`, `top`).
    """
    padded = np.zeros((patch.shape[0] + 2, patch.shape[1]), bool)
    padded[1:-1] = patch
    rows, columns = np.divmod(np.flatnonzero(padded[1:] != padded[:-1]), patch.shape[1])
    edges, multiplicities = np.unique((columns + left) * height + rows + top, return_counts=True)
    edges = edges[(multiplicities == 1) & (edges < width * height)]  # A run can continue in the next column.
    run_lengths = np.diff(np.concatenate(([0], edges, [width * height]))).tolist()
    return _to_json_rle(coco_mask.frPyObjects({"size": [height, width], "counts": run_lengths}, height, width))


def decode(rle: Rle) -> Array:
    """Return the (height, width) boolean array, in column-major order."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools on NumPy 2
        return coco_mask.decode(rle).view(bool)


def _parse_run_lengths(counts: str) -> Array:
    """Return the run lengths of a compressed RLE, which pycocotools does not expose.

    Each number is signed, with five bits in a character and the least significant first. A sixth bit marks that more
    characters follow. From the fourth number on, each is a difference from the run before the previous one.
    """
    codes = np.frombuffer(counts.encode("ascii"), np.uint8).astype(np.int64) - ord("0")
    is_last = codes < 32
    digits = codes % 32 - 32 * (is_last & (codes >= 16))
    ends = np.flatnonzero(is_last) + 1
    starts = np.concatenate(([0], ends[:-1]))
    digit_indices = np.arange(len(codes)) - np.repeat(starts, ends - starts)
    run_lengths = np.add.reduceat(digits << 5 * digit_indices, starts)
    for first_index in (1, 2):
        run_lengths[first_index::2] = run_lengths[first_index::2].cumsum()
    return run_lengths


def decode_patch(rle: Rle, rows: slice, columns: slice) -> Array:
    """Return `decode(rle)[rows, columns]`, in time proportional to the number of columns."""
    height, width = rle["size"]
    left, right, _ = columns.indices(width)
    run_lengths = _parse_run_lengths(rle["counts"])
    edges = np.concatenate(([0], run_lengths[:-1].cumsum(), [width * height])).clip(left * height, right * height)
    is_foreground = np.arange(len(edges) - 1) % 2 == 1
    return np.repeat(is_foreground, np.diff(edges)).reshape(-1, height).T[rows]


def from_segmentation(segmentation: Any, width: int, height: int) -> Rle | None:
    """Convert a COCO `segmentation`: polygons, or a compressed or uncompressed RLE.

    Returns None if it has no polygon with three vertices, or is an RLE of another size than `width` x `height`.
    """
    if isinstance(segmentation, dict):
        if list(segmentation.get("size", ())) != [height, width]:
            return None
        if isinstance(segmentation["counts"], str):
            return segmentation
        return _to_json_rle(coco_mask.frPyObjects(segmentation, height, width))
    if segmentation and all(np.size(item) <= 2 for item in segmentation):
        segmentation = [segmentation]  # One polygon without the outer list, as coordinates or (x, y) pairs.
    # Vertices are clipped because the rasterizer's memory is proportional to the perimeter.
    polygons = [
        np.reshape(polygon, (-1, 2)).clip(0, [width, height]).ravel().tolist()
        for polygon in segmentation or ()
        if np.size(polygon) >= 6
    ]
    return union(coco_mask.frPyObjects(polygons, height, width)) if polygons else None


def from_box(xyxy: Sequence[float], width: int, height: int) -> Rle:
    """Return the `width` x `height` mask of a box in pixels."""
    left, top, right, bottom = xyxy
    xywh = np.array([[left, top, right - left, bottom - top]], float)
    return _to_json_rle(coco_mask.frPyObjects(xywh, height, width)[0])


def union(rles: Sequence[Rle]) -> Rle:
    return _to_json_rle(coco_mask.merge(list(rles)))


def get_area(rle: Rle) -> int:
    """Return the number of foreground pixels."""
    return int(coco_mask.area(rle))


def get_intersection_area(first: Rle, second: Rle) -> int:
    return get_area(coco_mask.merge([first, second], intersect=True))


def get_box(rle: Rle) -> tuple[float, float, float, float]:
    """Return the xyxy bounding box in pixels, or zeros for an empty mask."""
    x, y, width, height = coco_mask.toBbox(rle).tolist()
    return x, y, x + width, y + height


def find_central_pixel(rle: Rle) -> tuple[int, int] | None:
    """Return the (x, y) of the foreground pixel nearest to the centroid, or None for an empty mask."""
    left, top, right, bottom = map(int, get_box(rle))
    points = np.argwhere(decode_patch(rle, slice(top, bottom), slice(left, right)))
    if not len(points):
        return None
    row, column = points[np.square(points - points.mean(0)).sum(1).argmin()]
    return left + int(column), top + int(row)
