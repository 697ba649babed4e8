"""Focal, L1 and GIoU loss with Hungarian matching, batched over all decoder layers, and the dense head's loss.

All geometry is float32 and cxcywh, as a share of the frame. A step makes one transfer to the host: the matching costs.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, distributed
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from .gsp_boxes import overlap
from .gsp_proposals import NEVER, Dense

IGNORED = 255  # In a class map, a pixel whose class nobody gave.


class Targets(NamedTuple):
    classes: Tensor  # (batch, slots), padded
    boxes: Tensor  # (batch, slots, 4), padded
    counts: list[int]
    known: Tensor  # (batch, 1, classes): 0 where a class may be in the frame without a box
    norm: Tensor  # Boxes per process, so that averaged gradients do not depend on the number of processes.


def pad_targets(labels: list[dict[str, Tensor]], logits: Tensor, across_processes: bool) -> Targets:
    device = logits.device
    counts = [len(label["class_labels"]) for label in labels]
    # One spare slot keeps every shape non-empty when no frame has a box.
    classes = functional.pad(pad_sequence([label["class_labels"].long() for label in labels], True), (0, 1))
    boxes = pad_sequence([label["boxes"].float().view(-1, 4) for label in labels], True, 0.5)
    everything = torch.ones(logits.shape[-1], device=classes.device)
    known = torch.stack([label.get("known", everything) for label in labels])[:, None]
    total = torch.tensor(float(sum(counts)), device=device)
    processes = 1
    if across_processes and distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(total)
        processes = distributed.get_world_size()
    boxes = functional.pad(boxes, (0, 0, 0, 1), value=0.5)
    return Targets(classes.to(device), boxes.to(device), counts, known.to(device), total.clamp(min=1) / processes)


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, targets: Targets, config: Any) -> Tensor:
    """The best one-to-one assignment in each layer and frame, as rows of layer, frame, query and target indices."""
    layers, _, queries, _ = logits.shape
    chance = logits.gather(-1, targets.classes[None, :, None].expand(layers, -1, queries, -1)).sigmoid()
    hit = 0.25 * (1 - chance).square() * -(chance + 1e-8).log()
    miss = 0.75 * chance.square() * -(1 - chance + 1e-8).log()
    ours, theirs = boxes[:, :, :, None], targets.boxes[None, :, None]
    cost = config.class_cost * (hit - miss) + config.bbox_cost * (ours - theirs).abs().sum(-1)
    cost = cost - config.giou_cost * overlap(ours, theirs)[1]
    # A diverged model must reach the caller as a non-finite loss, not as an error in the solver.
    costs = cost.nan_to_num(1e6, 1e6, 1e6).cpu().numpy()
    rows = []
    for layer in range(layers):
        for frame, count in enumerate(targets.counts):
            query, target = linear_sum_assignment(costs[layer, frame, :, :count])
            rows.append(np.stack((np.full_like(query, layer), np.full_like(query, frame), query, target)))
    return torch.from_numpy(np.concatenate(rows, 1)).to(logits.device)


def quality_focal(logits: Tensor, quality: Tensor) -> Tensor:
    """Focal loss for targets between 0 and 1 (Li et al., arXiv:2006.04388)."""
    entropy = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    return entropy * (logits.sigmoid() - quality).square()


def set_loss(logits: Tensor, boxes: Tensor, targets: Targets, config: Any) -> dict[str, Tensor]:
    """Weighted loss terms, summed over the layers of (layers, batch, queries, ...) predictions.

    With proposals, a matched query learns to score its IoU, so that better boxes rank higher.
    """
    layer, frame, query, target = match(logits, boxes, targets, config)
    ours, theirs = boxes[layer, frame, query], targets.boxes[frame, target]
    iou, giou = overlap(ours, theirs)
    truth = torch.zeros_like(logits)
    truth[layer, frame, query, targets.classes[frame, target]] = iou.detach() if config.proposals_per_class else 1.0
    if config.proposals_per_class:
        focal = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    else:
        focal = quality_focal(logits, truth) * (config.focal_alpha * truth + (1 - config.focal_alpha) * (1 - truth))
    return {
        # Weight 1 as in DAB-DETR; transformers ignores `cls_loss_coefficient` too.
        "loss_ce": (focal * torch.maximum(targets.known, truth.ceil())).sum() / targets.norm,
        "loss_bbox": config.bbox_loss_coefficient * (ours - theirs).abs().sum() / targets.norm,
        "loss_giou": config.giou_loss_coefficient * (1 - giou).sum() / targets.norm,
    }


def _closeness(dense: Dense, targets: Targets, real: Tensor) -> Tensor:
    """(batch, cells, boxes): a Gaussian at each box's centre."""
    boxes = targets.boxes[:, None]
    cell = 1 / torch.tensor(dense.grid[::-1], device=boxes.device)
    spread = torch.maximum(boxes[..., 2:] / 6, 0.4 * cell)
    distance = ((dense.centres[:, :, None] - boxes[..., :2]) / spread).square().sum(-1)
    # Measured from the nearest cell, so that even a box smaller than a cell has a full positive.
    return torch.exp(-0.5 * (distance - distance.amin(1, keepdim=True)).clamp(max=40)) * real[:, None]


def _box_errors(dense: Dense, targets: Targets, classes: Tensor, config: Any) -> Tensor:
    """(batch, cells, boxes): how far each cell's box of the right class is from each true box."""
    boxes = targets.boxes[:, None]
    ours = dense.boxes.gather(2, classes[..., None].expand(-1, -1, -1, 4))
    distance = config.bbox_loss_coefficient * (ours - boxes).abs().sum(-1)
    return distance + config.giou_loss_coefficient * (1 - overlap(ours, boxes)[1])


def dense_loss(dense: Dense, targets: Targets, labels: list[dict[str, Tensor]], config: Any) -> dict[str, Tensor]:
    """Weighted loss terms of the proposal head. Each box is learned by the cells under a Gaussian at its centre."""
    device = dense.logits.device
    real = torch.arange(targets.classes.shape[1], device=device) < torch.tensor(targets.counts, device=device)[:, None]
    classes = targets.classes[:, None].expand(-1, dense.logits.shape[1], -1)
    closeness = _closeness(dense, targets, real)
    heat = torch.zeros_like(dense.logits).scatter_reduce(2, classes, closeness, "amax")

    # A cell regresses its nearest box.
    weight = closeness.square() * (closeness >= heat.gather(2, classes))
    weight = weight / weight.sum(1, keepdim=True).clamp(min=1e-6)
    error = _box_errors(dense, targets, classes, config)

    # Every box counts alike in the scores, however many cells it covers.
    balance = closeness / closeness.sum(1, keepdim=True).clamp(min=1e-6)
    positive = torch.zeros_like(heat).scatter_reduce(2, classes, balance, "amax")
    scale = torch.where(heat > 0.1, (4 * positive / heat.clamp(min=0.1)).clamp(max=1), targets.known)

    truth, weight_of_cells = mask_targets(dense, labels, targets, real)
    judge_masks = outline_loss if config.outlines else mask_loss
    return {
        "loss_dense_ce": 2 * (quality_focal(dense.logits, heat) * scale).sum() / targets.norm,
        "loss_dense_box": (error * weight).sum() / targets.norm,
        "loss_mask": judge_masks(dense.masks.flatten(2), truth, weight_of_cells, targets),
    }


def _filled_boxes(dense: Dense, targets: Targets, real: Tensor) -> Tensor:
    """(batch, classes, cells): the share of each mask cell that a class's boxes cover."""
    boxes = targets.boxes * dense.to_canvas()
    covered = []
    for axis, count in enumerate((dense.masks.shape[3], dense.masks.shape[2])):
        centre = boxes[..., axis, None] * count
        half = boxes[..., axis + 2, None] * count / 2
        edges = torch.arange(count, device=boxes.device)
        covered.append((centre + half - edges).clamp(0, 1) - (centre - half - edges).clamp(0, 1))
    filled = (covered[1][..., None] * covered[0][:, :, None]).flatten(2) * real[..., None]
    owners = targets.classes[..., None].expand_as(filled)
    return torch.zeros_like(dense.masks).flatten(2).scatter_reduce(1, owners, filled, "amax")


def mask_targets(
    dense: Dense, labels: list[dict[str, Tensor]], targets: Targets, real: Tensor
) -> tuple[Tensor, Tensor]:
    """The share of each cell that a class covers, and the share that is not ignored.

    The first is by `class_map` where the class is `outlined`, else by its boxes.
    """
    filled = _filled_boxes(dense, targets, real)
    if "class_map" not in labels[0]:
        return filled, torch.ones_like(filled[:, :1])
    maps = torch.stack([label["class_map"] for label in labels]).to(filled.device)
    outlined = torch.stack([label["outlined"] for label in labels]).to(filled.device)
    values = torch.tensor([*range(1, filled.shape[1] + 1), IGNORED], device=filled.device)
    pixels = (maps[:, None] == values[:, None, None]).float()
    shares = functional.adaptive_avg_pool2d(pixels, (dense.masks.shape[2], dense.masks.shape[3])).flatten(2)
    return torch.where(outlined[..., None] > 0, shares[:, :-1], filled), 1 - shares[:, -1:]


def _dice_loss(chance: Tensor, truth: Tensor, weight: Tensor) -> Tensor:
    """(batch, classes), and 0 for a class that is absent."""
    sizes = (weight * (chance.square() + truth.square())).sum(-1).clamp(min=1e-3)
    return (1 - 2 * (weight * chance * truth).sum(-1) / sizes) * (truth.amax(-1) > 0)


def mask_loss(logits: Tensor, truth: Tensor, weight: Tensor, targets: Targets) -> Tensor:
    """Dice and cross-entropy for each known class by itself."""
    entropy = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none")
    losses = 4 * _dice_loss(logits.sigmoid(), truth, weight) + 10 * (entropy * weight).mean(-1)
    return (losses * targets.known[:, 0]).sum() / targets.norm


def outline_loss(logits: Tensor, truth: Tensor, weight: Tensor, targets: Targets) -> Tensor:
    """Dice and cross-entropy over a softmax. A class that is not known counts with the background."""
    is_known = targets.known.transpose(1, 2) > 0
    background = functional.pad(logits.detach().where(~is_known, NEVER), (0, 0, 1, 0)).logsumexp(1, keepdim=True)
    log_chance = torch.cat((background, logits.where(is_known, NEVER)), 1).log_softmax(1)
    truth = truth * is_known
    truth = truth / truth.sum(1, keepdim=True).clamp(min=1)
    entropy = -(log_chance * torch.cat((1 - truth.sum(1, keepdim=True), truth), 1) * weight).sum(1).mean(-1)
    return (12 * _dice_loss(log_chance[:, 1:].exp(), truth, weight).sum() + 36 * entropy.sum()) / targets.norm
