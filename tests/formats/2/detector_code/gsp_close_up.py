"""A second look, magnified, at where the first look and the prior expect the small structures."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import cell_centres, extent
from .gsp_outlines import EDGE, Sight
from .gsp_prior import GaussianSpatialPrior
from .gsp_proposals import is_among

OTHER_WEIGHT = 0.3  # Of the close-up against the first look, for large classes, which it sees only a part of.
BLEND = 8  # The close-up fades out over the last 1 / BLEND of the way to its edge.


def _prior_weights(sight: Sight, prior: GaussianSpatialPrior, points: Tensor) -> Tensor:
    """(batch, classes, cells). As in attention, the strength times the prior's score is added to each logit."""
    anchors = extent(sight.maps, EDGE)
    expected = prior.expectation(anchors, sight.maps.amax((2, 3)), points.expand(len(anchors), -1, -1))
    return torch.exp(prior.config.prior_strength * expected.transpose(1, 2))


def place_window(sight: Sight, prior: GaussianSpatialPrior, config: Any) -> Tensor:
    """The (batch, 2) centres: the mean of the small classes' centroids, each by how sure the first look is of it."""
    maps = sight.maps.detach()
    if config.close_up_centre:
        centres = maps.new_tensor(config.close_up_centre).expand(len(maps), -1)
    else:
        points = cell_centres((maps.shape[2], maps.shape[3]), maps.device)
        weights = maps.flatten(2).square() + 1e-12
        if prior.active and config.prior_pairs:
            weights = weights * _prior_weights(sight, prior, points)
        centroids = weights @ points / weights.sum(2, keepdim=True)
        is_small = is_among(torch.arange(config.num_labels, device=maps.device), config.close_up_classes)
        sureness = (maps.flatten(2).amax(2, keepdim=True).square() + 1e-12) * is_small[:, None]
        centres = (centroids * sureness).sum(1) / sureness.sum(1)
    return centres.clamp(config.close_up / 2, 1 - config.close_up / 2)


def _grid(size: tuple[int, int], like: Tensor) -> Tensor:
    return cell_centres(size, like.device).view(1, *size, 2)


def magnify(pixel_values: Tensor, centres: Tensor, share: float, size: tuple[int, int]) -> Tensor:
    points = centres[:, None, None] + (_grid(size, centres) - 0.5) * share
    return functional.grid_sample(pixel_values.float(), 2 * points - 1, align_corners=False)


def _joint_maps(first: Tensor, close: Tensor, centres: Tensor, share: float, is_small: Tensor) -> Tensor:
    """On a grid as fine as the close-up's."""
    size = (round(first.shape[2] / share), round(first.shape[3] / share))
    in_window = (_grid(size, centres) - centres[:, None, None]) * 2 / share
    close = functional.grid_sample(close, in_window, padding_mode="border", align_corners=False)
    weights = ((1 - in_window.abs().amax(-1)) * BLEND).clamp(0, 1)[:, None]
    weights = weights * torch.where(is_small, 1.0, OTHER_WEIGHT)[:, None, None]
    return (functional.interpolate(first, size, mode="bilinear") + weights * close) / (1 + weights)


def combine(first: Sight, close: Sight, centres: Tensor, config: Any) -> Sight:
    """Maps are averaged. A small structure's box comes from the close-up only if it lies well inside that."""
    share = config.close_up
    is_small = is_among(torch.arange(config.num_labels, device=centres.device), config.close_up_classes)
    places = centres[:, None] + (close.boxes[..., :2] - 0.5) * share
    moved = torch.cat((places, close.boxes[..., 2:] * share), -1)

    def is_in_close_up(boxes: Tensor) -> Tensor:
        distances = (boxes[..., :2] - centres[:, None]).abs().amax(-1)
        return (distances < share / 2 * (1 - 1 / BLEND)) & is_small.repeat(boxes.shape[1] // len(is_small))

    return Sight(
        _joint_maps(first.maps, close.maps, centres, share, is_small),
        torch.cat((first.scores * ~is_in_close_up(first.boxes), close.scores * is_in_close_up(moved)), 1),
        torch.cat((first.boxes, moved), 1),
    )
