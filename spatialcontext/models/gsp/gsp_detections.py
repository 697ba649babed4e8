"""From decoder queries to detections with masks. Every class takes the same steps:

1. Queries on one structure are merged, and each class keeps at most its `max_instances`.
2. A query's mask is its class's mask with the query's residual, restricted to the pixels of that instance: by its
   box or, in `connected_classes`, by the components that it claims.
3. Its box and score are the decoder's, blended with those of its mask by the class's `mask_box_weights` and
   `mask_score_weights`. Soft tissue has vague edges, where a mask gives a more accurate box than regression does.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import boxes_to_masks, build_constant, clip_boxes, compute_iou_and_giou, masks_to_boxes
from .gsp_components import assign_components_to_queries
from .gsp_fusion import average_clusters, group_by_class, interleave_classes
from .gsp_mask_head import MaskResiduals, add_residual
from .gsp_proposals import MASKED_LOGIT, is_in_classes

RELATIVE_MASK_THRESHOLD = 0.3  # A mask is thresholded at this fraction of its maximum probability.
BACKGROUND_LOGIT = -4.0  # The output mask logit at probability 0.
DILATION_STEPS = 10
AFFINITY_FALLOFF = 8  # That of a Gaussian whose standard deviation is a quarter of the box's side.
MIN_AFFINITY = -1e4


class PassOutput(NamedTuple):
    """The result of one forward pass, in coordinates normalized to its input. Queries are interleaved by class."""

    class_probabilities: Tensor  # (batch_size, class_count, height, width)
    scores: Tensor  # (batch_size, query_count)
    boxes: Tensor  # (batch_size, query_count, 4)
    residuals: MaskResiduals | None = None


class DetectionTensors(NamedTuple):
    scores: Tensor  # (batch_size, detection_count)
    labels: Tensor  # (batch_size, detection_count)
    boxes: Tensor  # (batch_size, detection_count, 4)
    mask_logits: Tensor  # (batch_size, detection_count, height, width), positive inside the mask


def _compute_maxima(probabilities: Tensor) -> Tensor:
    return probabilities.amax((-2, -1), keepdim=True)


def _gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Index (batch_size, n, ...) `values` with (batch_size, k) `indices`."""
    return values[torch.arange(len(values), device=values.device)[:, None], indices]


def merge_duplicate_queries(output: PassOutput, single_instance_classes: list[int]) -> PassOutput:
    """Merge each query into the best overlapping one of its class, and leave it with a score of 0.

    A fine grid has several peaks on one structure, and the decoder divides the score among them. The merged score is
    the probability that any of them is correct; boxes and mask embeddings are averaged.
    """
    batch_size, class_count = output.class_probabilities.shape[:2]
    device = output.scores.device
    evidence = group_by_class(-torch.log1p(-output.scores.clamp(max=1 - 1e-6)), class_count)
    boxes = group_by_class(output.boxes, class_count)
    is_single = is_in_classes(torch.arange(class_count, device=device), single_instance_classes).repeat(batch_size)
    min_iou = torch.where(is_single, 0.5, 0.65)[:, None, None]  # Distinct instances of one class may overlap.
    overlaps = compute_iou_and_giou(boxes[:, :, None], boxes[:, None])[0] >= min_iou
    overlaps = overlaps | torch.eye(boxes.shape[1], dtype=torch.bool, device=device)
    cluster_indices = (overlaps * (evidence[:, None] + 1e-12)).argmax(2)

    total_evidence, boxes = average_clusters(evidence, boxes, cluster_indices)
    residuals = output.residuals
    if residuals is not None:
        _, embeddings = average_clusters(evidence, group_by_class(residuals.embeddings, class_count), cluster_indices)
        residuals = residuals._replace(embeddings=interleave_classes(embeddings, class_count))
    scores = interleave_classes(1 - torch.exp(-total_evidence), class_count)
    return PassOutput(output.class_probabilities, scores, interleave_classes(boxes, class_count), residuals)


def select_queries(scores: Tensor, max_instances: list[int], score_exponents: Tensor, max_count: int) -> Tensor:
    """Return the indices (batch_size, detection_count) of the queries that become detections.

    Args:
        scores: (batch_size, query_count) the decoder's scores.
        max_instances: The most queries to keep of each class.
        score_exponents: (class_count,) the exponent of the decoder's score in a detection's score.
        max_count: The most queries to keep in all.
    """
    class_count = len(max_instances)
    scores = scores.unflatten(1, (-1, class_count))
    kept_indices, upper_bounds = [], []
    for label, limit in enumerate(max_instances):
        top_scores, ranks = scores[..., label].topk(min(limit, scores.shape[1]))
        kept_indices.append(ranks * class_count + label)
        upper_bounds.append(top_scores ** score_exponents[label])
    indices = torch.cat(kept_indices, 1)
    if indices.shape[1] <= max_count:
        return indices
    return indices.gather(1, torch.cat(upper_bounds, 1).topk(max_count).indices)


def keep_main_components(probabilities: Tensor) -> Tensor:
    """Zero the regions of (batch_size, n, height, width) maps that are not connected to their highest values.

    The seeds are dilated for a fixed number of steps on a coarser grid, so that it exports to ONNX. One step crosses
    a thin gap, such as an instrument.
    """
    coarse = functional.max_pool2d(probabilities.detach(), 2, ceil_mode=True)
    foreground = (coarse > 0.8 * RELATIVE_MASK_THRESHOLD * _compute_maxima(coarse)).float()
    connected = (coarse >= 0.9 * _compute_maxima(coarse)).float()
    for _ in range(DILATION_STEPS):
        dilated = functional.max_pool2d(connected, (1, 5), 1, (0, 2))
        connected = functional.max_pool2d(dilated, (5, 1), 1, (2, 0)) * foreground
    return probabilities * functional.interpolate(functional.max_pool2d(connected, 3, 1, 1), probabilities.shape[-2:])


def _compute_axis_distances(pixel_count: int, centers: Tensor, sides: Tensor) -> Tensor:
    """Return the squared distances (batch_size, n, pixel_count) from each box center along one axis, in box sides."""
    coordinates = (torch.arange(pixel_count, device=centers.device) + 0.5) / pixel_count
    return ((coordinates - centers[..., None]) / sides[..., None].clamp(min=1e-3)).square()


def assign_pixels_to_instances(
    scores: Tensor, labels: Tensor, boxes: Tensor, class_count: int, grid_size: tuple[int, int]
) -> Tensor:
    """Split each class's pixels among its boxes, by `scores` and by the distance to the box center.

    Returns a boolean tensor of shape (batch_size, detection_count, height, width).
    """
    height, width = grid_size
    is_inside = boxes_to_masks(boxes, grid_size)
    x_distances = _compute_axis_distances(width, boxes[..., 0], boxes[..., 2])
    y_distances = _compute_axis_distances(height, boxes[..., 1], boxes[..., 3])
    distances = x_distances[..., None, :] + y_distances[..., None]
    affinity = scores.clamp(min=1e-12).log()[..., None, None] - AFFINITY_FALLOFF * distances
    affinity = affinity.detach().where(is_inside, MIN_AFFINITY)
    class_indices = labels[..., None, None].expand_as(affinity)
    max_affinity = affinity.new_full((len(boxes), class_count, height, width), MIN_AFFINITY)
    max_affinity = max_affinity.scatter_reduce(1, class_indices, affinity, "amax")
    return is_inside & (affinity >= _gather_rows(max_affinity, labels))


def _restrict_to_instances(
    probabilities: Tensor, scores: Tensor, labels: Tensor, boxes: Tensor, max_instances: list[int]
) -> Tensor:
    """Instances of one class share its pixels by their boxes. A sole instance has no competitor, so no box clips it."""
    sole_classes = [label for label, limit in enumerate(max_instances) if limit == 1]
    if len(sole_classes) == len(max_instances):
        return keep_main_components(probabilities)
    grid_size = (probabilities.shape[2], probabilities.shape[3])
    assigned = probabilities * assign_pixels_to_instances(scores, labels, boxes, len(max_instances), grid_size)
    if not sole_classes:
        return assigned
    return keep_main_components(probabilities).where(is_in_classes(labels, sole_classes)[..., None, None], assigned)


def _compute_mask_scores(probabilities: Tensor, class_probabilities: Tensor) -> Tensor:
    """Return the mean class probability in the core of each mask.

    It excludes the residual, which is supervised only where the class is present.
    """
    core = probabilities > _compute_maxima(probabilities) / 2
    return (class_probabilities * core).sum((-2, -1)) / core.sum((-2, -1)).clamp(min=1)


def decode_detections(output: PassOutput, config: Any) -> DetectionTensors:
    """Turn the queries of `output` into at most `config.most_detections` detections."""
    class_count = config.num_labels
    max_instances = config.get_class_field("max_instances") or [config.most_detections] * class_count
    box_weights = build_constant(config.get_class_field("mask_box_weights") or [0] * class_count, output.scores)
    score_weights = build_constant(config.get_class_field("mask_score_weights") or [0] * class_count, output.scores)

    output = merge_duplicate_queries(output, config.get_class_field("lone_classes"))
    indices = select_queries(output.scores, max_instances, 1 - score_weights, config.most_detections)
    labels = indices % class_count
    query_scores = _gather_rows(output.scores, indices)
    query_boxes = clip_boxes(_gather_rows(output.boxes, indices))

    class_probabilities = probabilities = _gather_rows(output.class_probabilities, labels)
    if output.residuals is not None:
        residuals = output.residuals._replace(embeddings=_gather_rows(output.residuals.embeddings, indices))
        probabilities = add_residual(probabilities, residuals.compute_logits())
    instances = _restrict_to_instances(probabilities, query_scores, labels, query_boxes, max_instances)
    for label in config.get_class_field("connected_classes"):
        is_in_class = labels == label
        class_map = output.class_probabilities[:, label, None]
        claims = query_scores.where(is_in_class, -1)
        is_owned = assign_components_to_queries(class_map, claims, query_boxes, RELATIVE_MASK_THRESHOLD)
        instances = (probabilities * is_owned).where(is_in_class[..., None, None], instances)

    mask_boxes = masks_to_boxes(instances, RELATIVE_MASK_THRESHOLD)
    boxes = query_boxes + box_weights[labels, None] * (mask_boxes - query_boxes)
    mask_scores = _compute_mask_scores(instances, class_probabilities)
    min_score = math.exp(MASKED_LOGIT)
    scores = query_scores.clamp(min=min_score) ** (1 - score_weights[labels])
    scores = scores * mask_scores.clamp(min=min_score) ** score_weights[labels]
    thresholds = (RELATIVE_MASK_THRESHOLD * _compute_maxima(instances)).clamp(min=1e-12)
    mask_logits = -BACKGROUND_LOGIT * (instances / thresholds - 1).clamp(max=2)
    return DetectionTensors(scores, labels, boxes, mask_logits)
