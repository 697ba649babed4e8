"""Box format conversions and IoU. The conversions map (..., 4) arrays to (..., 4) arrays in the same units."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def xyxy_to_cxcywh(boxes: Array) -> Array:
    return np.concatenate(((boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]), -1)


def cxcywh_to_xyxy(boxes: Array) -> Array:
    return np.concatenate((boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2), -1)


def xyxy_to_xywh(boxes: Array) -> Array:
    return np.concatenate((boxes[..., :2], boxes[..., 2:] - boxes[..., :2]), -1)


def xywh_to_xyxy(boxes: Array) -> Array:
    return np.concatenate((boxes[..., :2], boxes[..., :2] + boxes[..., 2:]), -1)


def box_iou(first: Array, second: Array) -> Array:
    """Return the (n, m) intersection over union of (n, 4) and (m, 4) xyxy boxes."""
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    intersection = (bottom_right - top_left).clip(min=0).prod(-1)
    area_sum = xyxy_to_xywh(first)[:, None, 2:].prod(-1) + xyxy_to_xywh(second)[:, 2:].prod(-1)
    return intersection / np.maximum(area_sum - intersection, 1e-12)
