"""Box geometry. Unless stated otherwise, boxes are cxcywh and normalized to the image, from 0 to 1."""

from collections.abc import Sequence

import torch
from torch import Tensor


def build_constant(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without the blocking copy with which that synchronizes a GPU's host."""
    return torch.tensor(values, dtype=like.dtype).to(like.device, non_blocking=True)


def compute_cell_centers(grid_size: tuple[int, int], device: torch.device) -> Tensor:
    """Return the normalized xy centers of a (height, width) grid in row-major order, of shape (cell_count, 2)."""
    rows, columns = ((torch.arange(count, device=device) + 0.5) / count for count in grid_size)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def compute_corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the top-left and the bottom-right corners of (..., 4) `boxes`, each of shape (..., 2)."""
    return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2


def corners_to_cxcywh(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    """Return the (..., 4) boxes with these (..., 2) corners."""
    return torch.cat(((top_left + bottom_right) / 2, bottom_right - top_left), -1)


def clip_boxes(boxes: Tensor) -> Tensor:
    """Clip (..., 4) `boxes` to the image."""
    top_left, bottom_right = compute_corners(boxes)
    return corners_to_cxcywh(top_left.clamp(0, 1), bottom_right.clamp(0, 1))


def inverse_sigmoid(values: Tensor) -> Tensor:
    """Return the logit of `values`, clamped as in transformers' DAB-DETR."""
    return (values.clamp(min=1e-5) / (1 - values).clamp(min=1e-5)).log()


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]


def compute_iou_and_giou(boxes_a: Tensor, boxes_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU of two (..., 4) tensors of boxes that broadcast."""
    min_a, max_a = compute_corners(boxes_a)
    min_b, max_b = compute_corners(boxes_b)
    intersection = _compute_area((torch.minimum(max_a, max_b) - torch.maximum(min_a, min_b)).clamp(min=0))
    union = (_compute_area(boxes_a[..., 2:]) + _compute_area(boxes_b[..., 2:]) - intersection).clamp(min=1e-12)
    hull = _compute_area(torch.maximum(max_a, max_b) - torch.minimum(min_a, min_b)).clamp(min=1e-12)
    return intersection / union, intersection / union - (hull - union) / hull


def _find_first_crossing(profiles: Tensor, threshold: Tensor) -> Tensor:
    """Return the interpolated coordinate (..., 1), from 0 to 1, where (..., n) `profiles` first exceed `threshold`."""
    index = (profiles > threshold).int().argmax(-1, keepdim=True)
    inside = profiles.gather(-1, index)
    outside = profiles.gather(-1, (index - 1).clamp(min=0))
    crossing = index + 0.5 - (inside - threshold) / (inside - outside).clamp(min=1e-6)
    return crossing.where(index > 0, 0).clamp(min=0) / profiles.shape[-1]


def masks_to_boxes(probabilities: Tensor, relative_threshold: float) -> Tensor:
    """Return the (..., 4) bounding boxes of (..., height, width) `probabilities`, with subpixel precision.

    Each map is thresholded at `relative_threshold` times its maximum.
    """
    profiles = (probabilities.amax(-2), probabilities.amax(-1))
    threshold = profiles[0].amax(-1, keepdim=True) * relative_threshold
    top_left = torch.cat([_find_first_crossing(profile, threshold) for profile in profiles], -1)
    bottom_right = 1 - torch.cat([_find_first_crossing(profile.flip(-1), threshold) for profile in profiles], -1)
    return corners_to_cxcywh(top_left, bottom_right)


def boxes_to_masks(boxes: Tensor, grid_size: tuple[int, int], scale: float = 1.0) -> Tensor:
    """Return boolean masks (..., height, width) of (..., 4) `boxes`, enlarged by `scale` and by a one-cell margin."""
    is_inside = []
    for axis, count in enumerate(grid_size[::-1]):
        centers = (torch.arange(count, device=boxes.device) + 0.5) / count
        distances = (centers - boxes[..., axis, None]).abs()
        is_inside.append(distances < scale / 2 * boxes[..., axis + 2, None] + 1 / count)
    return is_inside[0][..., None, :] & is_inside[1][..., None]
