"""Weighted box fusion: of duplicate queries, of several input scales, and of the members of an ensemble."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import boxes_to_masks, build_constant, compute_iou_and_giou, masks_to_boxes
from .gsp_proposals import MASK_UPSCALE, DenseOutput, is_in_classes, scores_to_logits

FUSION_IOU = 0.5  # Boxes with at least this IoU are of one object.


def blend_boxes_with_masks(boxes: Tensor, labels: Tensor, dense: DenseOutput, classes: list[int]) -> Tensor:
    """For a model without mask outputs, move boxes two thirds of the way to the box of their class's coarse mask.

    Args:
        boxes: (batch_size, query_count, 4).
        labels: (query_count,).
        classes: The single-instance classes. A class mask cannot separate instances, so no other box is moved.
    """
    canvas_boxes = boxes * dense.compute_canvas_scale()
    masks = dense.mask_logits.sigmoid()[:, labels]
    masks = masks * boxes_to_masks(canvas_boxes, (masks.shape[2], masks.shape[3]), scale=2)
    mask_boxes = masks_to_boxes(masks, 1 / 3) / dense.compute_canvas_scale()
    is_consistent = (compute_iou_and_giou(boxes, mask_boxes)[0] > 0.3) & is_in_classes(labels, classes)
    # The mask of an object that is under a few pixels wide gives its center, but not its size.
    pixel_sizes = canvas_boxes[..., 2:] * build_constant(dense.grid_size[::-1], boxes) * MASK_UPSCALE
    weights = torch.cat((torch.ones_like(pixel_sizes), (pixel_sizes / 2 - 1).clamp(0, 1)), -1)
    return boxes + (mask_boxes - boxes) * (2 / 3 * weights * is_consistent[..., None])


def _cluster_boxes(scores: Tensor, boxes: Tensor, sources: Tensor) -> Tensor:
    """Return each box's cluster (batch_size, n). Greedily, the best free box takes each source's best overlap."""
    box_count = scores.shape[1]
    indices = torch.arange(box_count, device=scores.device)
    overlaps = compute_iou_and_giou(boxes[:, :, None], boxes[:, None])[0] >= FUSION_IOU
    overlaps = overlaps | (indices[:, None] == indices)
    free_scores = scores.detach()
    cluster_indices = indices.expand_as(scores)
    for _ in range(box_count - 1):  # No early exit, so that it exports to ONNX.
        best_index = free_scores.argmax(1, keepdim=True)
        candidates = free_scores * overlaps.gather(1, best_index[..., None].expand(-1, -1, box_count))[:, 0]
        is_best_of_source = ((candidates[:, None] * sources).argmax(2, keepdim=True) == indices) & (sources > 0)
        is_member = is_best_of_source.any(1) & (candidates > 0)
        free_scores = free_scores * ~is_member
        cluster_indices = best_index.where(is_member, cluster_indices)
    return cluster_indices


def average_clusters(weights: Tensor, values: Tensor, cluster_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each cluster's total weight and weighted mean, at its index. Other rows get weight 0 and keep their value.

    Args:
        weights: (batch_size, n).
        values: (batch_size, n, channels).
        cluster_indices: (batch_size, n) the row that each row is merged into.
    """
    indices = torch.arange(weights.shape[1], device=weights.device)
    membership = weights[:, None] * (cluster_indices[:, None] == indices[:, None])
    totals = membership.sum(2, keepdim=True)
    return totals[..., 0], values + (membership @ values - totals * values) / totals.clamp(min=1e-12)


def fuse_boxes(scores: Tensor, boxes: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
    """Average the scores and boxes that several sources predict for one class. A missed box counts as score 0.

    Args:
        scores: (batch_size, n), from 0 to 1.
        boxes: (batch_size, n, 4).
        sources: (source_count, n), 1 where that source predicted that box, else 0.
    """
    with torch.autocast(scores.device.type, enabled=False):
        totals, mean_boxes = average_clusters(scores, boxes, _cluster_boxes(scores, boxes, sources))
    return totals / len(sources), mean_boxes


def group_by_class(values: Tensor, class_count: int) -> Tensor:
    """Rearrange interleaved (batch_size, query_count, ...) to (batch_size * class_count, proposal_count, ...)."""
    return values.unflatten(1, (-1, class_count)).transpose(1, 2).flatten(0, 1)


def interleave_classes(values: Tensor, class_count: int) -> Tensor:
    """Invert `group_by_class`."""
    return values.unflatten(0, (-1, class_count)).transpose(1, 2).flatten(1, 2)


def _fuse_queries(scores: Tensor, boxes: Tensor, sources: Tensor, class_count: int) -> tuple[Tensor, Tensor]:
    scores, boxes = fuse_boxes(group_by_class(scores, class_count), group_by_class(boxes, class_count), sources)
    return interleave_classes(scores, class_count), interleave_classes(boxes, class_count)


def get_query_labels(logits: Tensor) -> Tensor:
    """Return the class (query_count,) of each proposal in (batch_size, query_count, class_count) `logits`."""
    return torch.arange(logits.shape[1], device=logits.device) % logits.shape[2]


def merge_duplicate_boxes(logits: Tensor, boxes: Tensor, classes: list[int]) -> tuple[Tensor, Tensor]:
    """Replace overlapping boxes of `classes` by their mean, scored by the probability that any of them is correct."""
    _, query_count, class_count = logits.shape
    labels = get_query_labels(logits)
    sources = torch.eye(query_count // class_count, device=logits.device)
    # Softplus of the logit is -log(1 - score), so its sum multiplies the error probabilities.
    evidence, merged_boxes = _fuse_queries(functional.softplus(logits.amax(-1)), boxes, sources, class_count)
    merged_logits = scores_to_logits(1 - torch.exp(-evidence * len(sources)), labels, class_count)
    is_merged = is_in_classes(labels, classes)[:, None]
    return merged_logits.where(is_merged, logits), merged_boxes.where(is_merged, boxes)


def fuse_scales(scale_logits: Sequence[Tensor], scale_boxes: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Fuse the predictions at several input scales. Returns the logits and boxes of all queries, concatenated."""
    logits = torch.cat(list(scale_logits), 1)
    class_count = logits.shape[-1]
    sources = torch.block_diag(*(logits.new_ones(1, values.shape[1] // class_count) for values in scale_logits))
    scores, boxes = _fuse_queries(logits.amax(-1).sigmoid(), torch.cat(list(scale_boxes), 1), sources, class_count)
    return scores_to_logits(scores, get_query_labels(logits), class_count), boxes
