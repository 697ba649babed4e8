"""Dice, IoU, surface Dice and HD95 of the masks that reach their threshold. A class's instances form one mask."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import FoldMatches, Ratio, index_cases
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.masks import Rle

SURFACE_TOLERANCE = 0.01  # As a fraction of the frame's diagonal.


class MaskAgreement(NamedTuple):
    """The agreement of two masks of which at least one has a pixel."""

    intersection: int  # In pixels.
    area_sum: int
    surface_dice: float
    hd95: float  # In pixels.


def get_class_masks(findings: Findings, label: int) -> list[Rle]:
    return [mask for mask in findings.take(findings.labels == label).outlines if mask]


def is_fully_segmented(frame: Frame, label: int) -> bool:
    """Return whether every pixel of the class is annotated, which includes a class that is known to be absent."""
    instance_count = (frame.ground_truth.labels == label).sum()
    return frame.is_exhaustive[label] and len(get_class_masks(frame.ground_truth, label)) == instance_count


def _find_boundary_pixels(mask: Rle) -> Array:
    """Return the (pixel_count, 2) coordinates of the pixels that have a background pixel among their 4 neighbors."""
    left, top, right, bottom = map(int, masks.get_box(mask))
    padded = np.pad(masks.decode(mask)[top:bottom, left:right], 1)
    is_interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    return np.argwhere(padded[1:-1, 1:-1] & ~is_interior) + np.array([top, left])


def compare_masks(predicted: Rle | None, target: Rle | None) -> MaskAgreement | None:
    """Return the agreement of two masks of one frame, or None if both are empty.

    If only one is empty, HD95 is the frame's diagonal, so that a miss is worse than any prediction.
    """
    from scipy.spatial import KDTree

    nonempty = [mask for mask in (predicted, target) if mask and masks.get_area(mask)]
    if not nonempty:
        return None
    area_sum = sum(map(masks.get_area, nonempty))
    diagonal = math.hypot(*nonempty[0]["size"])
    if len(nonempty) == 1:
        return MaskAgreement(0, area_sum, 0.0, diagonal)
    first, second = map(_find_boundary_pixels, nonempty)
    distances = [KDTree(first).query(second)[0], KDTree(second).query(first)[0]]
    surface_dice = np.mean(np.concatenate(distances) <= SURFACE_TOLERANCE * diagonal)
    hd95 = max(np.percentile(directed, 95) for directed in distances)
    return MaskAgreement(masks.get_intersection_area(*nonempty), area_sum, float(surface_dice), float(hd95))


def _merge_masks(instance_masks: Sequence[Rle], ignore_mask: Rle | None) -> Rle | None:
    if not instance_masks:
        return None
    merged = masks.union(instance_masks)
    return masks.encode(masks.decode(merged) & ~masks.decode(ignore_mask)) if ignore_mask else merged


def _group_predicted_masks(fold_matches: FoldMatches, label: int) -> dict[int, list[Rle]]:
    """Return, by frame index, the masks of `label` that reach its threshold."""
    source_indices = fold_matches.class_matches[label].source_indices[fold_matches.predicted_positives[label]]
    masks_by_frame = defaultdict(list)
    for frame_index, detection_index in source_indices.tolist():
        if mask := fold_matches.predictions[frame_index].outlines[detection_index]:
            masks_by_frame[frame_index].append(mask)
    return masks_by_frame


def build_segmentation_statistics(fold_matches: FoldMatches, label: int) -> dict[str, Ratio]:
    """Return one class's statistics by metric key. `fold_matches` must have its `frames` and `predicted_positives`.

    Dice and IoU are pooled over pixels. Surface Dice and HD95 are means over the frames in which the class is
    annotated or predicted.
    """
    case_ids, case_indices = index_cases(fold_matches.frames)
    predicted_masks = _group_predicted_masks(fold_matches, label)
    agreement_sums = np.zeros((len(case_ids), len(MaskAgreement._fields)))
    frame_counts, support = np.zeros((2, len(case_ids)))
    for frame_index, (frame, case_index) in enumerate(zip(fold_matches.frames, case_indices, strict=True)):
        if not is_fully_segmented(frame, label):
            continue
        target = _merge_masks(get_class_masks(frame.ground_truth, label), frame.ignore_mask)
        predicted = _merge_masks(predicted_masks.get(frame_index, []), frame.ignore_mask)
        if agreement := compare_masks(predicted, target):
            agreement_sums[case_index] += agreement
            frame_counts[case_index] += 1
            support[case_index] += target is not None
    intersections, area_sums, surface_dice_sums, hd95_sums = agreement_sums.T
    return {
        "dice": Ratio(2 * intersections, area_sums, support),
        "iou": Ratio(intersections, area_sums - intersections, support),
        "surface_dice": Ratio(surface_dice_sums, frame_counts, support),
        "hd95": Ratio(hd95_sums, frame_counts, support),
    }
