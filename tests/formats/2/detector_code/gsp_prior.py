"""The Gaussian Spatial Prior: equations 3 to 7 of Li, Shmelev and Gupta (arXiv:2606.15049)."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor, nn

MIN_STD = 0.1
FAR = 80.0  # A squared distance beyond which the score is 0 to any precision, and `exp` is slow.
MIN_SIZE = 1e-3  # Floor on the width and height that offsets are divided by, as a share of the frame.


def squared_distance(points: Tensor, anchors: Tensor, means: Tensor, stds: Tensor) -> Tensor:
    """In standard deviations, of each xy point's offset from a cxcywh anchor. The arguments broadcast."""

    def along(axis: int) -> Tensor:
        offset = (points[..., axis] - anchors[..., axis]) / anchors[..., axis + 2].clamp(min=MIN_SIZE)
        return ((offset - means[..., axis]) / stds[..., axis]).square()

    return along(0) + along(1)


class GaussianSpatialPrior(nn.Module):
    """Frozen Gaussians over the offset of a dependent structure from an anchor. Holds no parameters."""

    means: Tensor
    stds: Tensor
    pairs: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.rebuild(None)

    def rebuild(self, device: torch.device | None) -> None:
        """Fill the buffers from the config, which is their only source."""
        for name, rows, dtype in (
            ("means", self.config.prior_means, torch.float32),
            ("stds", self.config.prior_stds, torch.float32),
            ("pairs", self.config.prior_pairs, torch.long),
        ):
            values = torch.tensor(rows or [], dtype=dtype, device=device).view(-1, 2)
            self.register_buffer(name, values.clamp(min=MIN_STD) if name == "stds" else values, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Follow the model between devices, but not into half precision, which would round the Gaussians.
        self.rebuild(fn(self.means).device)
        return self

    @property
    def active(self) -> bool:
        return bool(self.config.prior_strength) and len(self.means) > 0

    def bias(self, boxes: Tensor) -> Tensor:
        """The self-attention bias (batch, 1, queries, queries) for cxcywh `boxes` (batch, queries, 4)."""
        boxes = boxes.detach().float()
        distances = (
            squared_distance(boxes[:, :, None], boxes[:, None], mean, std)  # 3
            for mean, std in zip(self.means, self.stds, strict=True)
        )
        nearest = reduce(torch.minimum, distances).clamp(max=FAR)
        scores = torch.exp(-0.5 * nearest)  # 4 and 5: the largest Gaussian is the one at the smallest distance
        return self.config.prior_strength * (scores - scores.mean(-1, keepdim=True))[:, None]  # 6 and 7

    def expectation(self, boxes: Tensor, seen: Tensor, points: Tensor) -> Tensor:
        """How strongly each class is expected at each point, from 0 to 1: (batch, points, classes).

        Args:
            boxes: The best cxcywh box of every class, (batch, classes, 4). Only the anchors' are read.
            seen: (batch, classes) 1 where there is such a box, else 0.
            points: xy positions, (batch, points, 2).
        """
        dependents, anchors = self.pairs.unbind(-1)
        chosen = boxes.detach().float()[:, None, anchors]
        distances = squared_distance(points[:, :, None], chosen, self.means, self.stds).clamp(max=FAR)
        values = torch.exp(-0.5 * distances) * seen[:, None, anchors]
        owns = dependents[:, None] == torch.arange(boxes.shape[1], device=boxes.device)
        return (values[..., None] * owns).amax(2)
