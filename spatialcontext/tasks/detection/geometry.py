"""Settings that are derived from a fold's training frames: the input size, the ROI, the proposals and the prior."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.data.offsets import (
    Gaussian,
    Offsets,
    collect_offsets,
    compute_median_areas,
    find_single_instance_classes,
    fit_gaussians,
)
from spatialcontext.data.validation import ClassRoles
from spatialcontext.limits import MAX_BOXES_PER_FRAME
from spatialcontext.models.gsp.gsp_backbone import scale_size
from spatialcontext.structures.boxes import Array, cxcywh_to_xyxy
from spatialcontext.tasks.detection.recipes import DetectorRecipe

MIN_OBJECT_SIDE = 20  # Pixels. The smallest class's median box should have this side after resizing.
MAX_ROI_CLASS_AREA = 0.06  # A class whose median box covers more of the frame gains nothing from the ROI pass.
MAX_ROI_ANCHOR_AREA = 0.02
ROI_SCALES = (0.55, 0.7)  # Few values, so that folds agree and share their cached features.
SIZE_STEP = 1.4  # The ratio between candidate pixel counts, for the same reason.
MIN_ROI_COVERAGE = 0.9
MIN_MASK_WIDTH = 1.5  # Patches. The mask of a narrower object is blurred.
MIN_COARSE_SIDE = 0.09  # Normalized. It is about `MIN_MASK_WIDTH` at the recipes' input sizes.
TWO_PASS_PIXEL_FRACTION = 0.78  # With an ROI pass, each pass may have this fraction of the recipe's minimum pixels.


@dataclass(frozen=True)
class Roi:
    """The region of interest: a window whose sides are `scale` of the frame's, centered on the objects of `classes`."""

    scale: float
    classes: list[int]

    def select_boxes(self, frame: Frame) -> Array:
        """Return the normalized xyxy boxes of the ROI's classes in `frame`."""
        return cxcywh_to_xyxy(frame.normalized_boxes[np.isin(frame.ground_truth.labels, self.classes)])

    def compute_center(self, frame: Frame) -> Array | None:
        """Return the normalized xy center of those boxes' hull, or None if there are none."""
        boxes = self.select_boxes(frame)
        return (boxes[:, :2].min(0) + boxes[:, 2:].max(0)) / 2 if len(boxes) else None

    def clip_center(self, center: Array) -> Array:
        """Move `center` so that the window is inside the frame."""
        return center.clip(self.scale / 2, 1 - self.scale / 2)

    def compute_mean_center(self, frames: Sequence[Frame]) -> list[float]:
        """Return the mean center over the `frames` that have one."""
        return np.mean([center for frame in frames if (center := self.compute_center(frame)) is not None], 0).tolist()

    def compute_coverage(self, frames: Sequence[Frame]) -> float:
        """Return the mean fraction of a box's area that a correctly centered window contains."""
        fractions = []
        for frame in frames:
            if (center := self.compute_center(frame)) is not None:
                boxes = self.select_boxes(frame)
                window_center = np.tile(self.clip_center(center), 2)
                clipped = boxes.clip(window_center - self.scale / 2, window_center + self.scale / 2)
                fractions += list((clipped[:, 2:] - clipped[:, :2]).prod(1) / (boxes[:, 2:] - boxes[:, :2]).prod(1))
        return float(np.mean(fractions))


def choose_roi(frames: Sequence[Frame], roles: ClassRoles, class_count: int) -> Roi | None:
    """Return the smallest ROI that covers the small classes, or None if there are none or they are too far apart."""
    areas = compute_median_areas(frames, class_count)
    small_dependents = [label for label in roles.dependents if areas[label] < MAX_ROI_CLASS_AREA]
    if not small_dependents:
        return None
    classes = sorted(small_dependents + [label for label in roles.anchors if areas[label] < MAX_ROI_ANCHOR_AREA])
    candidates = (Roi(scale, classes) for scale in ROI_SCALES)
    return next((roi for roi in candidates if roi.compute_coverage(frames) >= MIN_ROI_COVERAGE), None)


def compute_input_size(frames: Sequence[Frame], pixels: float, stride: int) -> tuple[int, int]:
    """Return a height and width of about `pixels` pixels, in the median aspect ratio and in multiples of `stride`."""
    aspect = float(np.median([frame.width / frame.height for frame in frames]))
    row_count = max(2, round(math.sqrt(pixels / aspect) / stride))
    return row_count * stride, max(2, round(row_count * aspect)) * stride


def choose_size(
    frames: Sequence[Frame], class_count: int, recipe: DetectorRecipe, stride: int, roi: Roi | None = None
) -> tuple[int, int]:
    """Return the smallest input size in the recipe's range at which the smallest class has `MIN_OBJECT_SIDE`."""
    if recipe.size:
        return scale_size(recipe.size, 1, stride)
    min_pixels = recipe.pixels[0] * (TWO_PASS_PIXEL_FRACTION if roi else 1)
    required_pixels = MIN_OBJECT_SIDE**2 / np.nanmin(compute_median_areas(frames, class_count))
    if recipe.cached_views:
        required_pixels = min_pixels * SIZE_STEP ** round(math.log(required_pixels / min_pixels, SIZE_STEP))
    return compute_input_size(frames, min(max(required_pixels, min_pixels), recipe.pixels[1]), stride)


def compute_processor_size(size: tuple[int, int], roi: Roi | None) -> tuple[int, int]:
    """Return the size that the image processor resizes to, at which the ROI has `size` without upsampling."""
    scale = roi.scale if roi else 1
    return round(size[0] / scale), round(size[1] / scale)


def count_max_instances(frame: Frame) -> int:
    """Return the instance count of the most frequent class in `frame`."""
    return int(np.bincount(frame.ground_truth.labels, minlength=1).max())


def compute_proposal_count(instance_count: float) -> int:
    """Return the proposals for each class that `instance_count` instances need, with a margin."""
    count = math.ceil(instance_count)
    return count + min(max(4, count // 2), MAX_BOXES_PER_FRAME // 10)


def compute_default_proposal_count(frames: Sequence[Frame]) -> int:
    """Return the proposals for each class that suffice for 95% of `frames`."""
    return compute_proposal_count(np.percentile([count_max_instances(frame) for frame in frames], 95, method="lower"))


def find_wide_classes(frames: Sequence[Frame], size: tuple[int, int], stride: int) -> list[int]:
    """Return the classes whose mask can determine their box: it is typically `MIN_MASK_WIDTH` patches at `size`."""
    labels = np.concatenate([frame.ground_truth.labels for frame in frames])
    widths = (np.concatenate([frame.normalized_boxes[:, 2:] for frame in frames]) * size[::-1]).min(1)
    return [
        label for label in np.unique(labels).tolist() if np.median(widths[labels == label]) >= MIN_MASK_WIDTH * stride
    ]


def is_fine_grained(frames: Sequence[Frame], roles: ClassRoles, class_count: int) -> bool:
    """Return whether most anatomical classes are very small or have several instances."""
    sides = np.sqrt(compute_median_areas(frames, class_count))
    single_instance_classes = find_single_instance_classes(frames, class_count)
    anatomy = [label for label in (*roles.anchors, *roles.dependents) if sides[label] > 0]
    coarse_count = sum(label in single_instance_classes and sides[label] >= MIN_COARSE_SIDE for label in anatomy)
    return coarse_count < len(anatomy) / 2


def _rotate_mean(gaussian: Gaussian, angle: float) -> Gaussian:
    x, y = gaussian.mean
    cos, sin = math.cos(angle), math.sin(angle)
    return replace(gaussian, mean=[x * cos - y * sin, x * sin + y * cos])


def fit_prior(
    frames: Sequence[Frame], roles: ClassRoles, recipe: DetectorRecipe, seed: int
) -> tuple[list[Gaussian], Offsets]:
    """Return the Gaussians, and the offsets that they were fitted to. A shuffled prior is rotated by 90° to 270°."""
    offsets = collect_offsets(frames, roles.anchors, roles.dependents)
    gaussians = fit_gaussians(offsets, recipe.two_sided)
    if recipe.shuffled_prior:
        random = np.random.default_rng(seed)
        gaussians = [_rotate_mean(gaussian, random.uniform(0.5, 1.5) * math.pi) for gaussian in gaussians]
    return gaussians, offsets
