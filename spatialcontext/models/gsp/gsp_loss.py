"""DETR's set loss, batched over all decoder layers, and the proposal head's loss.

Boxes are float32, cxcywh and normalized. A step makes one transfer to the host: the matching costs.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, distributed
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from .gsp_boxes import compute_iou_and_giou
from .gsp_proposals import DenseOutput

Labels = list[dict[str, Tensor]]  # transformers' format, with an entry for each image.


class Targets(NamedTuple):
    """The labels of a batch, padded to one length."""

    labels: Tensor  # (batch_size, max_box_count)
    boxes: Tensor  # (batch_size, max_box_count, 4)
    is_valid: Tensor  # (batch_size, max_box_count), False for padding
    box_counts: list[int]
    annotated_classes: Tensor  # (batch_size, 1, class_count), 0 where a class may be present without a box
    normalizer: Tensor  # Boxes per process, so that averaged gradients do not depend on the process count.


class Matches(NamedTuple):
    """The indices of each matched pair of a query and a target."""

    layer: Tensor
    image: Tensor
    query: Tensor
    target: Tensor


def pad_targets(labels: Labels, logits: Tensor, across_processes: bool) -> Targets:
    """Pad `labels`, on the device of `logits`. With `across_processes`, boxes are counted over all processes."""
    device = logits.device
    box_counts = [len(label["class_labels"]) for label in labels]
    # One extra entry keeps every shape non-empty when no image has a box.
    class_labels = functional.pad(pad_sequence([label["class_labels"].long() for label in labels], True), (0, 1))
    boxes = pad_sequence([label["boxes"].float().view(-1, 4) for label in labels], True, 0.5)
    boxes = functional.pad(boxes, (0, 0, 0, 1), value=0.5)
    is_valid = torch.arange(class_labels.shape[1]) < torch.tensor(box_counts)[:, None]
    all_classes = torch.ones(logits.shape[-1], device=class_labels.device)
    annotated_classes = torch.stack([label.get("annotated_classes", all_classes) for label in labels])[:, None]
    total = torch.tensor(float(sum(box_counts)), device=device)
    process_count = 1
    if across_processes and distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(total)
        process_count = distributed.get_world_size()
    return Targets(
        labels=class_labels.to(device),
        boxes=boxes.to(device),
        is_valid=is_valid.to(device),
        box_counts=box_counts,
        annotated_classes=annotated_classes.to(device),
        normalizer=total.clamp(min=1) / process_count,
    )


@torch.no_grad()
def match_queries(logits: Tensor, boxes: Tensor, targets: Targets, config: Any) -> Matches:
    """Solve the Hungarian matching in each layer and image of (layer_count, batch_size, query_count, ...) outputs."""
    layer_count, _, query_count, _ = logits.shape
    probabilities = logits.gather(-1, targets.labels[None, :, None].expand(layer_count, -1, query_count, -1)).sigmoid()
    positive_cost = 0.25 * (1 - probabilities).square() * -(probabilities + 1e-8).log()
    negative_cost = 0.75 * probabilities.square() * -(1 - probabilities + 1e-8).log()
    predicted_boxes, target_boxes = boxes[:, :, :, None], targets.boxes[None, :, None]
    cost = config.class_cost * (positive_cost - negative_cost)
    cost = cost + config.bbox_cost * (predicted_boxes - target_boxes).abs().sum(-1)
    cost = cost - config.giou_cost * compute_iou_and_giou(predicted_boxes, target_boxes)[1]
    # Divergence must reach the caller as a non-finite loss, not as an error in the solver.
    costs = cost.nan_to_num(1e6, 1e6, 1e6).cpu().numpy()
    indices = []
    for layer in range(layer_count):
        for image, box_count in enumerate(targets.box_counts):
            query, target = linear_sum_assignment(costs[layer, image, :, :box_count])
            indices.append(np.stack((np.full_like(query, layer), np.full_like(query, image), query, target)))
    return Matches(*torch.from_numpy(np.concatenate(indices, 1)).to(logits.device))


def compute_quality_focal_loss(logits: Tensor, quality: Tensor) -> Tensor:
    """Return the elementwise focal loss for targets between 0 and 1 (Li et al., arXiv:2006.04388)."""
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return cross_entropy * (logits.sigmoid() - quality).square()


def compute_set_loss(
    logits: Tensor, boxes: Tensor, targets: Targets, matches: Matches, config: Any
) -> dict[str, Tensor]:
    """Return the weighted loss terms, summed over the layers of (layer_count, batch_size, query_count, ...) outputs.

    With proposals, a matched query's class target is its IoU, so that more accurate boxes rank higher.
    """
    layer, image, query, target = matches
    predicted_boxes, target_boxes = boxes[layer, image, query], targets.boxes[image, target]
    iou, giou = compute_iou_and_giou(predicted_boxes, target_boxes)
    quality = torch.zeros_like(logits)
    quality[layer, image, query, targets.labels[image, target]] = iou.detach() if config.proposals_per_class else 1.0
    if config.proposals_per_class:
        class_loss = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    else:
        alpha = config.focal_alpha * quality + (1 - config.focal_alpha) * (1 - quality)
        class_loss = compute_quality_focal_loss(logits, quality) * alpha
    return {
        # Weight 1 as in DAB-DETR; transformers also ignores `cls_loss_coefficient`.
        "loss_ce": (class_loss * torch.maximum(targets.annotated_classes, quality.ceil())).sum() / targets.normalizer,
        "loss_bbox": config.bbox_loss_coefficient * (predicted_boxes - target_boxes).abs().sum() / targets.normalizer,
        "loss_giou": config.giou_loss_coefficient * (1 - giou).sum() / targets.normalizer,
    }


def _compute_centerness(dense: DenseOutput, targets: Targets) -> Tensor:
    """Return a Gaussian at each box center, of shape (batch_size, cell_count, max_box_count)."""
    boxes = targets.boxes[:, None]
    cell_size = 1 / torch.tensor(dense.grid_size[::-1], device=boxes.device)
    std = torch.maximum(boxes[..., 2:] / 6, 0.4 * cell_size)
    distances = ((dense.centers[:, :, None] - boxes[..., :2]) / std).square().sum(-1)
    # Relative to the nearest cell, so that a box smaller than a cell also has a target of 1.
    return torch.exp(-0.5 * (distances - distances.amin(1, keepdim=True)).clamp(max=40)) * targets.is_valid[:, None]


def _compute_box_errors(dense: DenseOutput, targets: Targets, labels: Tensor, config: Any) -> Tensor:
    """Return the box loss (batch_size, cell_count, max_box_count) of each cell for each target, in its class."""
    target_boxes = targets.boxes[:, None]
    predicted_boxes = dense.boxes.gather(2, labels[..., None].expand(-1, -1, -1, 4))
    l1_loss = config.bbox_loss_coefficient * (predicted_boxes - target_boxes).abs().sum(-1)
    return l1_loss + config.giou_loss_coefficient * (1 - compute_iou_and_giou(predicted_boxes, target_boxes)[1])


def compute_proposal_loss(dense: DenseOutput, targets: Targets, config: Any) -> dict[str, Tensor]:
    """Return the weighted loss terms of the proposals. The cells under a Gaussian at a box's center learn that box."""
    labels = targets.labels[:, None].expand(-1, dense.logits.shape[1], -1)
    centerness = _compute_centerness(dense, targets)
    heatmap = torch.zeros_like(dense.logits).scatter_reduce(2, labels, centerness, "amax")

    # A cell regresses its nearest box.
    box_weights = centerness.square() * (centerness >= heatmap.gather(2, labels))
    box_weights = box_weights / box_weights.sum(1, keepdim=True).clamp(min=1e-6)
    box_errors = _compute_box_errors(dense, targets, labels, config)

    # Every box has the same weight in the class loss, however many cells it covers.
    normalized = centerness / centerness.sum(1, keepdim=True).clamp(min=1e-6)
    positive_weights = torch.zeros_like(heatmap).scatter_reduce(2, labels, normalized, "amax")
    positive_weights = (4 * positive_weights / heatmap.clamp(min=0.1)).clamp(max=1)
    class_weights = torch.where(heatmap > 0.1, positive_weights, targets.annotated_classes)
    class_loss = compute_quality_focal_loss(dense.logits, heatmap) * class_weights
    return {
        "loss_dense_ce": 2 * class_loss.sum() / targets.normalizer,
        "loss_dense_box": (box_errors * box_weights).sum() / targets.normalizer,
    }
