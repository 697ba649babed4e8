"""The second pass, on a region of interest (ROI) where the first pass finds the small structures."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .gsp_boxes import build_constant, compute_cell_centers, masks_to_boxes
from .gsp_detections import RELATIVE_MASK_THRESHOLD, PassOutput
from .gsp_mask_head import MaskResiduals
from .gsp_prior import GaussianSpatialPrior
from .gsp_proposals import is_in_classes

LARGE_CLASS_WEIGHT = 0.3  # Of the ROI pass relative to the first, for the classes that the ROI contains only in part.
BLEND_MARGIN = 1 / 8  # The ROI pass fades out over this fraction of the distance from its center to its edge.


def _compute_prior_weights(probabilities: Tensor, prior: GaussianSpatialPrior, points: Tensor) -> Tensor:
    """Return (batch_size, class_count, point_count) factors. As in attention, λ times the score is added to logits."""
    anchor_boxes = masks_to_boxes(probabilities, RELATIVE_MASK_THRESHOLD)
    points = points.expand(len(anchor_boxes), -1, -1)
    scores = prior.compute_class_scores(anchor_boxes, probabilities.amax((2, 3)), points)
    return torch.exp(prior.config.prior_strength * scores.transpose(1, 2))


def compute_roi_centers(class_probabilities: Tensor, prior: GaussianSpatialPrior, config: Any) -> Tensor:
    """Return normalized xy centers (batch_size, 2): the confidence-weighted mean of the ROI classes' centroids.

    Args:
        class_probabilities: (batch_size, class_count, height, width) from the first pass.
    """
    probabilities = class_probabilities.detach()
    device = probabilities.device
    if config.close_up_centre:
        centers = build_constant(config.close_up_centre, probabilities).expand(len(probabilities), -1)
    else:
        points = compute_cell_centers((probabilities.shape[2], probabilities.shape[3]), device)
        weights = probabilities.flatten(2).square() + 1e-12
        if config.prior_shifts_roi and prior.is_active and config.prior_pairs:
            weights = weights * _compute_prior_weights(probabilities, prior, points)
        centroids = weights @ points / weights.sum(2, keepdim=True)
        is_roi_class = is_in_classes(torch.arange(config.num_labels, device=device), config.close_up_classes)
        confidence = (probabilities.flatten(2).amax(2, keepdim=True).square() + 1e-12) * is_roi_class[:, None]
        centers = (centroids * confidence).sum(1) / confidence.sum(1)
    return centers.clamp(config.close_up / 2, 1 - config.close_up / 2)


def _build_grid(size: tuple[int, int], device: torch.device) -> Tensor:
    return compute_cell_centers(size, device).view(1, *size, 2)


def crop_and_resize(pixel_values: Tensor, centers: Tensor, roi_scale: float, size: tuple[int, int]) -> Tensor:
    """Return crops (batch_size, channels, *size) around `centers`, whose sides are `roi_scale` of the image's."""
    points = centers[:, None, None] + (_build_grid(size, centers.device) - 0.5) * roi_scale
    return functional.grid_sample(pixel_values.float(), 2 * points - 1, align_corners=False)


class _RoiGrid:
    """A grid over the whole image, at the resolution of the ROI pass."""

    def __init__(self, pass_size: torch.Size, centers: Tensor, roi_scale: float) -> None:
        self.size = (round(pass_size[0] / roi_scale), round(pass_size[1] / roi_scale))
        self.roi_points = (_build_grid(self.size, centers.device) - centers[:, None, None]) * 2 / roi_scale
        self.roi_weights = ((1 - self.roi_points.abs().amax(-1)) / BLEND_MARGIN).clamp(0, 1)[:, None]

    def resample_first_pass(self, values: Tensor) -> Tensor:
        return functional.interpolate(values, self.size, mode="bilinear")

    def resample_roi_pass(self, values: Tensor) -> Tensor:
        """The result fades to 0 at the ROI's edge."""
        resampled = functional.grid_sample(values, self.roi_points, padding_mode="border", align_corners=False)
        return resampled * self.roi_weights


def _merge_residuals(first: MaskResiduals, roi: MaskResiduals, grid: _RoiGrid) -> MaskResiduals:
    """Each query's embedding is padded with zeros, so that it meets only the pixel features of its own pass."""
    size = first.embeddings.shape[-1]
    embeddings = (functional.pad(first.embeddings, (0, size)), functional.pad(roi.embeddings, (size, 0)))
    pixel_features = (grid.resample_first_pass(first.pixel_features), grid.resample_roi_pass(roi.pixel_features))
    return MaskResiduals(torch.cat(embeddings, 1), torch.cat(pixel_features, 1))


def merge_passes(first: PassOutput, roi: PassOutput, centers: Tensor, config: Any) -> PassOutput:
    """Average the class probabilities of both passes, and concatenate their queries in image coordinates.

    Well inside the ROI, the queries of ROI classes come from the ROI pass. All others come from the first pass.
    """
    roi_scale = config.close_up
    is_roi_class = is_in_classes(torch.arange(config.num_labels, device=centers.device), config.close_up_classes)

    def is_in_roi(boxes: Tensor) -> Tensor:
        distances = (boxes[..., :2] - centers[:, None]).abs().amax(-1)
        is_roi_query = is_roi_class.repeat(boxes.shape[1] // config.num_labels)
        return (distances < roi_scale / 2 * (1 - BLEND_MARGIN)) & is_roi_query

    grid = _RoiGrid(first.class_probabilities.shape[2:], centers, roi_scale)
    class_weights = torch.where(is_roi_class, 1.0, LARGE_CLASS_WEIGHT)[:, None, None]
    total = grid.resample_first_pass(first.class_probabilities)
    total = total + class_weights * grid.resample_roi_pass(roi.class_probabilities)
    box_centers = centers[:, None] + (roi.boxes[..., :2] - 0.5) * roi_scale
    roi_boxes = torch.cat((box_centers, roi.boxes[..., 2:] * roi_scale), -1)
    residuals = None
    if first.residuals is not None and roi.residuals is not None:
        residuals = _merge_residuals(first.residuals, roi.residuals, grid)
    return PassOutput(
        class_probabilities=total / (1 + class_weights * grid.roi_weights),
        scores=torch.cat((first.scores * ~is_in_roi(first.boxes), roi.scores * is_in_roi(roi_boxes)), 1),
        boxes=torch.cat((first.boxes, roi_boxes), 1),
        residuals=residuals,
    )
