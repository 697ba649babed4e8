"""The Gaussian Spatial Prior: equations 3 to 7 of Li, Shmelev and Gupta (arXiv:2606.15049)."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

MIN_STD = 0.1
MAX_SQUARED_DISTANCE = 80.0  # Beyond it the score rounds to 0, and `exp` is slow.
MIN_ANCHOR_SIZE = 1e-3  # Lower bound on the normalized width and height that offsets are divided by.


def compute_squared_distance(points: Tensor, anchors: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    """Return the squared Mahalanobis distance of each point's offset from an anchor box. The arguments broadcast.

    Args:
        points: (..., 2) normalized xy coordinates.
        anchors: (..., 4) normalized cxcywh boxes.
        means: (..., 2) expected offsets, in anchor widths and heights.
        stds: (..., 2) standard deviations, in the same units.
    """

    def compute_term(axis: int) -> Tensor:
        offset = (points[..., axis] - anchors[..., axis]) / anchors[..., axis + 2].clamp(min=MIN_ANCHOR_SIZE)
        return ((offset - means[..., axis]) / stds[..., axis]).square()

    return compute_term(0) + compute_term(1)


class GaussianSpatialPrior(nn.Module):
    """Frozen Gaussians over the offset of a dependent structure from an anchor. It has no parameters."""

    means: Tensor
    stds: Tensor
    pairs: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.reset_buffers(None)

    def reset_buffers(self, device: torch.device | None) -> None:
        """Fill the buffers on `device` from the config, which is their only source."""
        for name, rows, dtype in (
            ("means", self.config.prior_means, torch.float32),
            ("stds", self.config.prior_stds, torch.float32),
            ("pairs", self.config.prior_pairs, torch.long),
        ):
            values = torch.tensor(rows or [], dtype=dtype, device=device).view(-1, 2)
            self.register_buffer(name, values.clamp(min=MIN_STD) if name == "stds" else values, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model between devices, but not into half precision, which would round the Gaussians.
        self.reset_buffers(fn(self.means).device)
        return self

    @property
    def is_active(self) -> bool:
        return bool(self.config.prior_strength) and len(self.means) > 0

    def compute_bias(self, boxes: Tensor) -> Tensor:
        """Return the self-attention bias (batch_size, 1, query_count, query_count).

        Args:
            boxes: (batch_size, query_count, 4) normalized cxcywh anchor boxes of the queries.
        """
        boxes = boxes.detach().float()
        distances = (
            compute_squared_distance(boxes[:, :, None], boxes[:, None], mean, std)  # Equation 3.
            for mean, std in zip(self.means, self.stds, strict=True)
        )
        min_distance = reduce(torch.minimum, distances).clamp(max=MAX_SQUARED_DISTANCE)
        scores = torch.exp(-0.5 * min_distance)  # Equations 4 and 5: the nearest Gaussian is the largest.
        return self.config.prior_strength * (scores - scores.mean(-1, keepdim=True))[:, None]  # Equations 6 and 7.

    def compute_class_scores(self, boxes: Tensor, weights: Tensor, points: Tensor) -> Tensor:
        """Return the prior's score of each class at each point, from 0 to 1: (batch_size, point_count, class_count).

        Args:
            boxes: (batch_size, class_count, 4) the best cxcywh box of each class. Only anchor classes are read.
            weights: (batch_size, class_count) the confidence in each box, and 0 where there is none.
            points: (batch_size, point_count, 2) normalized xy coordinates.
        """
        dependents, anchors = self.pairs.unbind(-1)
        anchor_boxes = boxes.detach().float()[:, None, anchors]
        distances = compute_squared_distance(points[:, :, None], anchor_boxes, self.means, self.stds)
        scores = torch.exp(-0.5 * distances.clamp(max=MAX_SQUARED_DISTANCE)) * weights[:, None, anchors]
        is_dependent = dependents[:, None] == torch.arange(boxes.shape[1], device=boxes.device)
        return (scores[..., None] * is_dependent).amax(2)
