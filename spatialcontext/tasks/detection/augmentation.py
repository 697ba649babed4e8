"""Data augmentation, on the training device.

There are no flips, mosaics or mixup, because the prior must describe the geometry that training sees.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from spatialcontext.data.dataset import Frame
from spatialcontext.structures.boxes import Array, xyxy_to_cxcywh
from spatialcontext.tasks.detection.geometry import Roi
from spatialcontext.tasks.detection.recipes import Augmentation

MIN_VISIBLE_FRACTION = 0.2  # A box with less of its area inside the image is dropped.
ROI_CENTER_STD = 0.05  # The typical normalized error of the ROI center that the first pass predicts.


class AugmentationParameters(NamedTuple):
    transform: Array  # (3, 3) affine map from frame to augmented coordinates, both from -1 to 1
    color_factors: Array  # (6,) as `jitter_colors` takes them


def sample_transform(settings: Augmentation, size: tuple[int, int], random: np.random.Generator) -> Array:
    """Sample a (3, 3) zoom, rotation and shift for an image of the height and width `size`."""
    log_scale = random.uniform(*np.log(settings.zoom))
    stretch = random.uniform(-0.5, 0.5) * settings.stretch
    zoom = np.exp([log_scale + stretch, log_scale - stretch])
    angle = np.radians(random.uniform(-settings.roll, settings.roll))
    aspect = size[1] / size[0]
    rotation = np.array([[np.cos(angle), -np.sin(angle) / aspect], [np.sin(angle) * aspect, np.cos(angle)]])
    transform = np.eye(3)
    transform[:2, :2] = zoom[:, None] * rotation
    transform[:2, 2] = random.uniform(-1, 1, 2) * (np.abs(zoom - 1) + 2 * settings.shift)
    return transform


def _sample_roi_transform(frame: Frame, roi: Roi, random: np.random.Generator) -> Array:
    """Center the ROI on the frame's annotations, with an error like that of the first pass."""
    center = roi.compute_center(frame)
    center = random.uniform(0.3, 0.7, 2) if center is None else center + random.normal(0, ROI_CENTER_STD, 2)
    transform = np.diag([1 / roi.scale, 1 / roi.scale, 1])
    transform[:2, 2] = (1 - 2 * roi.clip_center(center)) / roi.scale
    return transform


def sample_augmentation(
    frame: Frame, settings: Augmentation, size: tuple[int, int], roi: Roi | None, seed: int | Sequence[int]
) -> AugmentationParameters:
    """Sample an augmentation of the whole `frame` or, with `roi`, of its region of interest."""
    random = np.random.default_rng(seed)
    if roi is None:
        transform = sample_transform(settings, size, random)
    else:  # The ROI has its own shift, and less zoom.
        roi_settings = settings.model_copy(update={"zoom": tuple(np.power(settings.zoom, 0.65)), "shift": 0.0})
        transform = sample_transform(roi_settings, size, random) @ _sample_roi_transform(frame, roi, random)
    return AugmentationParameters(transform, random.uniform(-settings.colour, settings.colour, 6))


def transform_boxes(boundary_points: Array, transform: Array) -> tuple[Array, Array]:
    """Transform objects that are given by (n, point_count, 2) normalized boundary points.

    Returns the normalized cxcywh boxes of those that stay visible, and the (n,) boolean mask that selects them.
    """
    points = ((boundary_points * 2 - 1) @ transform[:2, :2].T + transform[:2, 2] + 1) / 2
    unclipped = np.concatenate((points.min(1), points.max(1)), -1)
    boxes = xyxy_to_cxcywh(unclipped.clip(0, 1))
    is_visible = boxes[:, 2:].prod(1) > MIN_VISIBLE_FRACTION * xyxy_to_cxcywh(unclipped)[:, 2:].prod(1)
    return boxes[is_visible], is_visible


def jitter_colors(images: Tensor, factors: Tensor) -> Tensor:
    """Change brightness, contrast, saturation and the RGB gains by (batch_size, 6) `factors`, where 0 is no change."""
    brightness, contrast, saturation = (1 + factors[:, :3, None, None, None]).unbind(1)
    gray = images.mean(1, keepdim=True)
    images = torch.lerp(gray, images, saturation)
    images = torch.lerp(gray.mean((2, 3), keepdim=True), images, contrast)
    return (images * (brightness * (1 + 0.3 * factors[:, 3:, None, None]))).clamp_(0, 1)


def _build_sampling_grid(
    augmentations: Sequence[AugmentationParameters], size: tuple[int, int], device: torch.device
) -> Tensor:
    inverse = np.linalg.inv(np.stack([augmentation.transform for augmentation in augmentations]))[:, :2]
    return functional.affine_grid(torch.from_numpy(inverse).float().to(device), [len(augmentations), 1, *size], False)


def augment_images(images: Tensor, augmentations: Sequence[AugmentationParameters], size: tuple[int, int]) -> Tensor:
    """Turn (batch_size, 3, height, width) uint8 `images` into augmented ones of `size`, with values from 0 to 1."""
    images = images / 255
    factors = np.stack([augmentation.color_factors for augmentation in augmentations])
    if factors.any():
        images = jitter_colors(images, torch.from_numpy(factors).float().to(images.device))
    grid = _build_sampling_grid(augmentations, size, images.device)
    return functional.grid_sample(images, grid, align_corners=False)


def augment_class_maps(
    class_maps: Tensor, augmentations: Sequence[AugmentationParameters], size: tuple[int, int]
) -> Tensor:
    """Resample (batch_size, height, width) `class_maps` to `size`, without blending their values."""
    grid = _build_sampling_grid(augmentations, size, class_maps.device)
    return functional.grid_sample(class_maps[:, None].float(), grid, "nearest", align_corners=False)[:, 0]


def augment_soft_masks(soft_masks: Tensor, augmentation: AugmentationParameters, size: tuple[int, int]) -> Tensor:
    """Resample (class_count, height, width) uint8 `soft_masks` to probabilities of `size`."""
    grid = _build_sampling_grid([augmentation], size, soft_masks.device)
    return functional.grid_sample(soft_masks[None] / 255, grid, align_corners=False)[0]
