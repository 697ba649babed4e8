"""Instances as connected components of their class's mask, in operators that export to ONNX.

A regressed box fits a long, oblique object badly: several queries divide an instrument, and their boxes clip it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import boxes_to_masks

SEED_SCALE = 0.3  # A query claims the components under this central fraction of its box's sides.


def assign_components_to_queries(probabilities: Tensor, scores: Tensor, boxes: Tensor, threshold: float) -> Tensor:
    """Give each component to the highest-scoring query that claims it. The other queries get no pixel.

    Args:
        probabilities: (batch_size, 1, height, width) of one class.
        scores: (batch_size, query_count), negative for the queries of other classes.
        boxes: (batch_size, query_count, 4).
        threshold: The foreground's lowest probability, as a fraction of the maximum.

    Returns a boolean tensor of shape (batch_size, query_count, height, width).
    """
    coarse = functional.max_pool2d(probabilities.detach(), 2, ceil_mode=True)
    grid_size = (coarse.shape[2], coarse.shape[3])
    foreground = (coarse > threshold * coarse.amax((2, 3), keepdim=True)).float()
    tie_breakers = 1e-5 * torch.arange(1, scores.shape[1] + 1, device=scores.device)
    priorities = (scores.detach() + tie_breakers)[..., None, None]
    owners = (boxes_to_masks(boxes, grid_size, SEED_SCALE) * priorities).amax(1, keepdim=True).clamp(min=0)
    for _ in range(max(grid_size)):
        owners = functional.max_pool2d(owners * foreground, 3, 1, 1)
    return functional.interpolate(owners, probabilities.shape[2:]) == priorities
