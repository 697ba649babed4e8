"""From what one or two looks saw to detections with outlines.

Soft tissue has vague edges, and a regressed box is most often a near miss. So a class that comes alone is traced in
its map, and its box is that outline's extent. The decoder's boxes tell apart the instances of any other class.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import clip_to_frame, extent, near_boxes, overlap
from .gsp_proposals import is_among
from .gsp_refine import by_class, in_turn, pool_votes

EDGE = 0.3  # An outline runs where its class's map falls to this share of its peak.
OUTSIDE = -4.0  # The mask logit far from an outline.
GROWTH_STEPS = 10
FALLOFF = 8  # A box claims cells as a Gaussian does whose standard deviation is a quarter of its side.
NO_CLAIM = -1e4


class Sight(NamedTuple):
    """What a look saw, as shares of its own view. Queries take the classes in turn."""

    maps: Tensor  # (batch, classes, rows, columns): the chance that a cell shows the class
    scores: Tensor  # (batch, queries)
    boxes: Tensor  # (batch, queries, 4)


class Detections(NamedTuple):
    scores: Tensor  # (batch, n)
    classes: Tensor  # (batch, n)
    boxes: Tensor  # (batch, n, 4)
    masks: Tensor  # (batch, n, rows, columns), positive inside the outline


def class_maps(mask_logits: Tensor) -> Tensor:
    """A softmax over the classes and the background, whose logit is 0."""
    return functional.pad(mask_logits, (0, 0, 0, 0, 1, 0)).softmax(1)[:, 1:]


def sight_of(mask_logits: Tensor, logits: Tensor, boxes: Tensor) -> Sight:
    return Sight(class_maps(mask_logits), logits.amax(-1).sigmoid(), boxes)


def _peaks(maps: Tensor) -> Tensor:
    return maps.amax((-2, -1), keepdim=True)


def main_pieces(maps: Tensor) -> Tensor:
    """Each map without the patches that do not hang together with its highest ones.

    The highest are grown a fixed number of steps, on a coarser grid, so that it exports. A step jumps a thin gap.
    """
    coarse = functional.max_pool2d(maps.detach(), 2, ceil_mode=True)
    allowed = (coarse > 0.8 * EDGE * _peaks(coarse)).float()
    reached = (coarse >= 0.9 * _peaks(coarse)).float()
    for _ in range(GROWTH_STEPS):
        across = functional.max_pool2d(reached, (1, 5), 1, (0, 2))
        reached = functional.max_pool2d(across, (5, 1), 1, (2, 0)) * allowed
    return maps * functional.interpolate(functional.max_pool2d(reached, 3, 1, 1), maps.shape[-2:])


def _mask_logits(maps: Tensor) -> Tensor:
    return -OUTSIDE * (maps / (EDGE * _peaks(maps)).clamp(min=1e-12) - 1).clamp(max=2)


def trace(sight: Sight) -> Detections:
    """One detection for each class. Its score is the map's mean over the core of the outline."""
    maps = main_pieces(sight.maps)
    core = maps > _peaks(maps) / 2
    scores = (maps * core).sum((-2, -1)) / core.sum((-2, -1)).clamp(min=1)
    classes = torch.arange(maps.shape[1], device=maps.device).expand_as(scores)
    return Detections(scores, classes, extent(maps, EDGE), _mask_logits(maps))


def _without_duplicates(sight: Sight, lone: list[int]) -> tuple[Tensor, Tensor]:
    """A fine grid has several peaks on one structure, and the decoder divides its score among them."""
    batch, classes = sight.maps.shape[:2]
    evidence = by_class(-torch.log1p(-sight.scores.clamp(max=1 - 1e-6)), classes)
    boxes = by_class(sight.boxes, classes)
    is_lone = is_among(torch.arange(classes, device=boxes.device), lone).repeat(batch)
    same = torch.where(is_lone, 0.5, 0.65)[:, None, None]  # Instances of other classes may truly overlap.
    is_close = overlap(boxes[:, :, None], boxes[:, None])[0] >= same
    is_close = is_close | torch.eye(boxes.shape[1], dtype=torch.bool, device=boxes.device)
    evidence, boxes = pool_votes(evidence, boxes, leaders=(is_close * (evidence[:, None] + 1e-12)).argmax(2))
    return in_turn(1 - torch.exp(-evidence), classes), in_turn(boxes, classes)


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    """(batch, n, ...) at (batch, k) indices."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def _distances(cells: int, centres: Tensor, sides: Tensor) -> Tensor:
    """(batch, n, cells): along one axis, each cell's squared distance from each box's centre, in box sides."""
    places = (torch.arange(cells, device=centres.device) + 0.5) / cells
    return ((places - centres[..., None]) / sides[..., None].clamp(min=1e-3)).square()


def _share_out(maps: Tensor, scores: Tensor, classes: Tensor, boxes: Tensor) -> Tensor:
    """Each box's part of its class's map. Where boxes of a class overlap, a cell goes to the nearer and surer one."""
    rows, columns = maps.shape[-2:]
    inside = near_boxes(boxes, (rows, columns), reach=0.5)
    across = _distances(columns, boxes[..., 0], boxes[..., 2])
    down = _distances(rows, boxes[..., 1], boxes[..., 3])
    claims = scores.clamp(min=1e-12).log()[..., None, None] - FALLOFF * (across[..., None, :] + down[..., None])
    claims = claims.detach().where(inside, NO_CLAIM)
    owners = classes[..., None, None].expand_as(claims)
    strongest = torch.full_like(maps, NO_CLAIM).scatter_reduce(1, owners, claims, "amax")
    return _mask_logits(_gather(maps, classes) * (inside & (claims >= _gather(strongest, classes))))


def _instances(sight: Sight, config: Any) -> Detections:
    """The decoder's best boxes of the classes that are not traced."""
    scores, boxes = _without_duplicates(sight, config.fitted("lone_classes"))
    classes = torch.arange(scores.shape[1], device=scores.device) % config.num_labels
    scores = scores * ~is_among(classes, config.fitted("traced_classes"))
    scores, best = scores.topk(min(config.most_detections, scores.shape[1]))
    boxes = clip_to_frame(_gather(boxes, best))
    return Detections(scores, classes[best], boxes, _share_out(sight.maps, scores, classes[best], boxes))


def detect(sight: Sight, config: Any) -> Detections:
    traced = config.fitted("traced_classes")
    parts = []
    if traced:
        parts.append(Detections(*(torch.stack([values[:, label] for label in traced], 1) for values in trace(sight))))
    if len(traced) < config.num_labels:
        parts.append(_instances(sight, config))
    return Detections(*(torch.cat(values, 1) for values in zip(*parts, strict=True)))
