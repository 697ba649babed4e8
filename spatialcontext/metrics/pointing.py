"""Pointing accuracy: whether the center of a class's top-scoring mask lies on that class."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import Ratio, index_cases
from spatialcontext.metrics.segmentation import get_class_masks, is_fully_segmented
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings


def _find_pointed_label(frame: Frame, predictions: Findings, label: int) -> int | None:
    """Return the ground-truth class at the central pixel of the top-scoring mask of `label`; `label` wins overlaps."""
    class_masks = get_class_masks(predictions.sort_by_score(), label)
    center = masks.find_central_pixel(class_masks[0]) if class_masks else None
    if center is None:
        return None
    x, y = center
    pixel = masks.from_box((x, y, x + 1, y + 1), frame.width, frame.height)
    targets = zip(frame.ground_truth.labels.tolist(), frame.ground_truth.outlines, strict=True)
    pixel_labels = [target_label for target_label, mask in targets if mask and masks.get_intersection_area(mask, pixel)]
    return label if label in pixel_labels else next(iter(pixel_labels), None)


def compute_pointing_rates(frames: Sequence[Frame], predictions: Sequence[Findings], label: int) -> dict[int, Ratio]:
    """Return, by ground-truth class, the fraction of the frames with `label` in which its prediction points at it.

    `label` is always a key, and its rate is the pointing accuracy. The other keys are confusions.
    """
    case_ids, case_indices = index_cases(frames)
    frame_counts = np.zeros(len(case_ids))
    counts: dict[int, Array] = defaultdict(lambda: np.zeros(len(case_ids)), {label: np.zeros(len(case_ids))})
    for frame, detections, case_index in zip(frames, predictions, case_indices, strict=True):
        if label in frame.ground_truth.labels and is_fully_segmented(frame, label):
            frame_counts[case_index] += 1
            if (pointed_label := _find_pointed_label(frame, detections, label)) is not None:
                counts[pointed_label][case_index] += 1
    return {pointed_label: Ratio(count, frame_counts, frame_counts) for pointed_label, count in counts.items()}
