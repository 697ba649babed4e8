"""Second opinions on the boxes of a model without outlines: from its coarse masks, its duplicates and other views."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import extent, near_boxes, overlap
from .gsp_proposals import MASK_DETAIL, Dense, as_logits, is_among

SAME_OBJECT = 0.5  # The IoU from which two voters have found the same thing.


def mix_with_masks(boxes: Tensor, classes: Tensor, dense: Dense, lone: list[int]) -> Tensor:
    """Move boxes two thirds of the way to their mask's extent, which errs differently.

    A class's mask cannot tell instances apart, so this is for the `lone` classes only.
    """
    on_canvas = boxes * dense.to_canvas()
    masks = dense.masks.sigmoid()[:, classes]
    masks = masks * near_boxes(on_canvas, (masks.shape[2], masks.shape[3]), reach=1)
    outlined = extent(masks, 1 / 3) / dense.to_canvas()
    agree = (overlap(boxes, outlined)[0] > 0.3) & is_among(classes, lone)
    # A mask blurs anything under a few of its cells wide, and then gives the centre but not the size.
    cells = on_canvas[..., 2:] * boxes.new_tensor(dense.grid[::-1]) * MASK_DETAIL
    trust = torch.cat((torch.ones_like(cells), (cells / 2 - 1).clamp(0, 1)), -1)
    return boxes + (outlined - boxes) * (2 / 3 * trust * agree[..., None])


def _choose_leaders(scores: Tensor, boxes: Tensor, voters: Tensor) -> Tensor:
    """(batch, n): the box that each joins. In turn, the best one left takes each voter's best box that overlaps it."""
    count = scores.shape[1]
    indices = torch.arange(count, device=scores.device)
    is_close = (overlap(boxes[:, :, None], boxes[:, None])[0] >= SAME_OBJECT) | (indices[:, None] == indices)
    unclaimed = scores.detach()
    leaders = indices.expand_as(scores)
    for _ in range(count - 1):  # No early exit, so that it exports.
        leader = unclaimed.argmax(1, keepdim=True)
        offers = unclaimed * is_close.gather(1, leader[..., None].expand(-1, -1, count))[:, 0]
        is_voters_best = ((offers[:, None] * voters).argmax(2, keepdim=True) == indices) & (voters > 0)
        joins = is_voters_best.any(1) & (offers > 0)
        unclaimed = unclaimed * ~joins
        leaders = leader.where(joins, leaders)
    return leaders


def pool_votes(scores: Tensor, boxes: Tensor, leaders: Tensor) -> tuple[Tensor, Tensor]:
    """Each leader gets its followers' summed scores and their mean box, by score. Followers are left with 0."""
    indices = torch.arange(scores.shape[1], device=scores.device)
    votes = scores[:, None] * (leaders[:, None] == indices[:, None])
    totals = votes.sum(2, keepdim=True)
    return totals[..., 0], boxes + (votes @ boxes - totals * boxes) / totals.clamp(min=1e-12)


def fuse(scores: Tensor, boxes: Tensor, voters: Tensor) -> tuple[Tensor, Tensor]:
    """Average what several voters found of one class. A voter that missed a box scores it 0.

    Args:
        scores: (batch, n), from 0 to 1.
        boxes: (batch, n, 4), cxcywh.
        voters: (voters, n), 1 where that voter found that box, else 0.
    """
    with torch.autocast(scores.device.type, enabled=False):
        totals, means = pool_votes(scores, boxes, _choose_leaders(scores, boxes, voters))
    return totals / len(voters), means


def by_class(values: Tensor, classes: int) -> Tensor:
    """(batch, queries, ...) to (batch * classes, proposals, ...). Proposals take the classes in turn."""
    return values.unflatten(1, (-1, classes)).transpose(1, 2).flatten(0, 1)


def in_turn(values: Tensor, classes: int) -> Tensor:
    """The inverse of `by_class`."""
    return values.unflatten(0, (-1, classes)).transpose(1, 2).flatten(1, 2)


def _fuse_queries(scores: Tensor, boxes: Tensor, voters: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    scores, boxes = fuse(by_class(scores, classes), by_class(boxes, classes), voters)
    return in_turn(scores, classes), in_turn(boxes, classes)


def _owners(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) % logits.shape[2]


def merge_duplicates(logits: Tensor, boxes: Tensor, lone: list[int]) -> tuple[Tensor, Tensor]:
    """Overlapping boxes of a `lone` class become their mean, scored with the chance that any of them is right."""
    _, queries, classes = logits.shape
    voters = torch.eye(queries // classes, device=logits.device)
    # Softplus is -log(1 - score), so adding those multiplies the chances of being wrong.
    evidence, merged = _fuse_queries(functional.softplus(logits.amax(-1)), boxes, voters, classes)
    joint = as_logits(1 - torch.exp(-evidence * len(voters)), _owners(logits), classes)
    is_lone = is_among(_owners(logits), lone)[:, None]
    return joint.where(is_lone, logits), merged.where(is_lone, boxes)


def fuse_views(view_logits: Sequence[Tensor], view_boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The logits and boxes of all views' queries, side by side."""
    logits = torch.cat(list(view_logits), 1)
    classes = logits.shape[-1]
    voters = torch.block_diag(*(logits.new_ones(1, view.shape[1] // classes) for view in view_logits))
    scores, boxes = _fuse_queries(logits.amax(-1).sigmoid(), torch.cat(list(view_boxes), 1), voters, classes)
    return as_logits(scores, _owners(logits), classes), boxes
