"""Geometry of cxcywh boxes, as shares of the frame."""

import torch
from torch import Tensor


def cell_centres(grid: tuple[int, int], device: torch.device) -> Tensor:
    """(cells, 2) xy as a share of the frame, row by row."""
    rows, columns = ((torch.arange(count, device=device) + 0.5) / count for count in grid)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2


def clip_to_frame(boxes: Tensor) -> Tensor:
    low, high = (corner.clamp(0, 1) for corner in corners(boxes))
    return torch.cat(((low + high) / 2, high - low), -1)


def inverse_sigmoid(values: Tensor) -> Tensor:
    return (values.clamp(min=1e-5) / (1 - values).clamp(min=1e-5)).log()


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU, with broadcasting."""
    low_a, high_a = corners(first)
    low_b, high_b = corners(second)
    shared = _area((torch.minimum(high_a, high_b) - torch.maximum(low_a, low_b)).clamp(min=0))
    union = (_area(first[..., 2:]) + _area(second[..., 2:]) - shared).clamp(min=1e-12)
    hull = _area(torch.maximum(high_a, high_b) - torch.minimum(low_a, low_b)).clamp(min=1e-12)
    return shared / union, shared / union - (hull - union) / hull


def _first_crossing(profile: Tensor, level: Tensor) -> Tensor:
    """Where (..., n) profiles first rise above `level`, between cells: (..., 1) from 0 to 1."""
    first = (profile > level).int().argmax(-1, keepdim=True)
    inside = profile.gather(-1, first)
    outside = profile.gather(-1, (first - 1).clamp(min=0))
    crossing = first + 0.5 - (inside - level) / (inside - outside).clamp(min=1e-6)
    return crossing.where(first > 0, 0).clamp(min=0) / profile.shape[-1]


def extent(maps: Tensor, share_of_peak: float) -> Tensor:
    """The (..., 4) box around where each (..., rows, columns) map exceeds that share of its peak."""
    profiles = (maps.amax(-2), maps.amax(-1))
    level = profiles[0].amax(-1, keepdim=True) * share_of_peak
    low = torch.cat([_first_crossing(profile, level) for profile in profiles], -1)
    high = 1 - torch.cat([_first_crossing(profile.flip(-1), level) for profile in profiles], -1)
    return torch.cat(((low + high) / 2, high - low), -1)


def near_boxes(boxes: Tensor, grid: tuple[int, int], reach: float) -> Tensor:
    """(..., rows, columns) True for cells within `reach` box sides of each box's centre, and one cell more."""
    near = []
    for axis, count in enumerate(grid[::-1]):
        centres = (torch.arange(count, device=boxes.device) + 0.5) / count
        near.append((centres - boxes[..., axis, None]).abs() < reach * boxes[..., axis + 2, None] + 1 / count)
    return near[0][..., None, :] & near[1][..., None]
