"""Dice and cross-entropy losses of the class masks and of the queries' masks. Pixels are flattened throughout."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import boxes_to_masks
from .gsp_loss import Labels, Matches, Targets
from .gsp_mask_head import MaskResiduals, compute_class_probabilities
from .gsp_proposals import MASKED_LOGIT, DenseOutput

IGNORE_INDEX = 255  # In a class map, a pixel without an annotated class.


class MaskTargets(NamedTuple):
    coverage: Tensor  # (batch_size, class_count, pixel_count) the fraction of each pixel that a class covers
    weights: Tensor  # (batch_size, 1, pixel_count) the fraction that is not ignored


def _fill_boxes(dense: DenseOutput, targets: Targets) -> Tensor:
    """Return the fraction (batch_size, max_box_count, pixel_count) of each pixel that each box covers."""
    boxes = targets.boxes * dense.compute_canvas_scale()
    coverage = []
    for axis, count in enumerate((dense.mask_logits.shape[3], dense.mask_logits.shape[2])):
        center = boxes[..., axis, None] * count
        half_size = boxes[..., axis + 2, None] * count / 2
        edges = torch.arange(count, device=boxes.device)
        coverage.append((center + half_size - edges).clamp(0, 1) - (center - half_size - edges).clamp(0, 1))
    return (coverage[1][..., None] * coverage[0][:, :, None]).flatten(2) * targets.is_valid[..., None]


def _downsample_masks(masks: Tensor, dense: DenseOutput) -> Tensor:
    """Average (..., n, height, width) `masks` over the pixels of the mask head, and flatten those."""
    size = (dense.mask_logits.shape[2], dense.mask_logits.shape[3])
    device = dense.mask_logits.device
    masks = masks.to("cpu" if device.type == "mps" else device)  # MPS pools only to a divisor of the input's size.
    return functional.adaptive_avg_pool2d(masks.float(), size).flatten(-2).to(device)


def _compute_instance_coverage(dense: DenseOutput, labels: Labels, targets: Targets) -> Tensor:
    """Return (batch_size, max_box_count, pixel_count): each instance's `masks` entry, or its box if that is empty."""
    coverage = _fill_boxes(dense, targets)
    for image, (label, box_count) in enumerate(zip(labels, targets.box_counts, strict=True)):
        if "masks" not in label or not box_count:
            continue
        if label["masks"].ndim != 3 or len(label["masks"]) != box_count:
            shape = tuple(label["masks"].shape)
            raise ValueError(f"labels[{image}]['masks'] must have shape ({box_count}, height, width), got {shape}")
        masks = _downsample_masks(label["masks"] > 0.5, dense)
        coverage[image, :box_count] = masks.where(masks.amax(1, keepdim=True) > 0, coverage[image, :box_count])
    return coverage


def build_mask_targets(dense: DenseOutput, labels: Labels, targets: Targets) -> MaskTargets:
    """Build the class masks from the first that a label has of `soft_masks`, `class_map`, `masks` and `boxes`."""
    instances = _compute_instance_coverage(dense, labels, targets)
    class_indices = targets.labels[..., None].expand_as(instances)
    coverage = torch.zeros_like(dense.mask_logits).flatten(2).scatter_reduce(1, class_indices, instances, "amax")
    weights = torch.ones_like(coverage[:, :1])
    for image, label in enumerate(labels):
        if "ignore_mask" in label:
            weights[image] = 1 - _downsample_masks(label["ignore_mask"][None], dense)
    if "class_map" in labels[0]:
        class_maps = torch.stack([label["class_map"] for label in labels]).to(coverage.device)
        has_mask = torch.stack([label["has_mask"] for label in labels]).to(coverage.device)
        values = torch.tensor([*range(1, coverage.shape[1] + 1), IGNORE_INDEX], device=coverage.device)
        fractions = _downsample_masks(class_maps[:, None] == values[:, None, None], dense)
        coverage = fractions[:, :-1].where(has_mask[..., None] > 0, coverage)
        weights = weights * (1 - fractions[:, -1:])
    for image, label in enumerate(labels):
        if "soft_masks" in label:
            coverage[image] = _downsample_masks(label["soft_masks"], dense)
    return MaskTargets(coverage, weights)


def _compute_dice_loss(probabilities: Tensor, coverage: Tensor, weights: Tensor) -> Tensor:
    """Reduce the last dimension. The loss is 0 where the target is empty."""
    sizes = (weights * (probabilities.square() + coverage.square())).sum(-1).clamp(min=1e-3)
    return (1 - 2 * (weights * probabilities * coverage).sum(-1) / sizes) * (coverage.amax(-1) > 0)


def _compute_binary_loss(logits: Tensor, coverage: Tensor, weights: Tensor) -> Tensor:
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, coverage, reduction="none")
    return 4 * _compute_dice_loss(logits.sigmoid(), coverage, weights) + 10 * (cross_entropy * weights).mean(-1)


def compute_sigmoid_mask_loss(dense: DenseOutput, mask_targets: MaskTargets, targets: Targets) -> Tensor:
    """Return the loss of independent class masks, which are an auxiliary task of a model without mask outputs."""
    losses = _compute_binary_loss(dense.mask_logits.flatten(2), *mask_targets)
    return (losses * targets.annotated_classes[:, 0]).sum() / targets.normalizer


def compute_softmax_mask_loss(dense: DenseOutput, mask_targets: MaskTargets, targets: Targets) -> Tensor:
    """Return the loss of mutually exclusive class masks. A class that is not annotated counts as background."""
    logits = dense.mask_logits.flatten(2)
    is_annotated = targets.annotated_classes.transpose(1, 2) > 0
    unannotated_logits = logits.detach().where(~is_annotated, MASKED_LOGIT)
    background_logits = functional.pad(unannotated_logits, (0, 0, 1, 0)).logsumexp(1, keepdim=True)
    log_probabilities = torch.cat((background_logits, logits.where(is_annotated, MASKED_LOGIT)), 1).log_softmax(1)
    coverage = mask_targets.coverage * is_annotated
    coverage = coverage / coverage.sum(1, keepdim=True).clamp(min=1)
    distribution = torch.cat((1 - coverage.sum(1, keepdim=True), coverage), 1)
    cross_entropy = -(log_probabilities * distribution * mask_targets.weights).sum(1).mean(-1)
    dice_loss = _compute_dice_loss(log_probabilities[:, 1:].exp(), coverage, mask_targets.weights)
    return (12 * dice_loss.sum() + 36 * cross_entropy.sum()) / targets.normalizer


def compute_query_mask_loss(
    dense: DenseOutput, residuals: MaskResiduals, mask_targets: MaskTargets, targets: Targets, matches: Matches
) -> Tensor:
    """Return the loss of the masks of the matched queries. `matches` are those of the last decoder layer.

    The class masks are detached. The pixels of the class's other instances are ignored, since boxes separate those.
    """
    _, image, query, target = matches
    label = targets.labels[image, target]
    height, width = dense.mask_logits.shape[2:]
    class_logits = compute_class_probabilities(dense.mask_logits.detach())[image, label].logit(1e-6)
    with torch.autocast(class_logits.device.type, enabled=False):
        logits = class_logits + residuals.compute_logits()[image, query]
    boxes = (targets.boxes * dense.compute_canvas_scale())[image, target]
    is_inside = boxes_to_masks(boxes, (height, width)).flatten(1)
    coverage = mask_targets.coverage[image, label]
    weights = mask_targets.weights[image, 0] * (1 - coverage * ~is_inside)
    return _compute_binary_loss(logits.flatten(1), coverage * is_inside, weights).sum() / targets.normalizer
