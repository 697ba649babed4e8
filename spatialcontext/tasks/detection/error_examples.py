"""The detector's confusions, false negatives and false positives, each with its cause."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import FoldMatches
from spatialcontext.metrics.thresholds import calibrate_scores, compute_logit_shift
from spatialcontext.reporting.sections import ErrorExample, ErrorKind
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array, box_iou
from spatialcontext.structures.findings import Findings, concatenate_findings

MATCH_IOU = 0.5
LOCALIZATION_ERROR_IOU = 0.1  # An unmatched box with a larger IoU is on the structure, but poorly localized.
MIN_CONFUSION_OVERLAP = 0.3  # See `_compute_overlaps`.


def shift_scores(scores: Array | float, threshold: float) -> Array:
    """Return raw `scores` as the saved checkpoint outputs them: shifted so that `threshold` becomes 0.5."""
    return calibrate_scores(scores, (1, compute_logit_shift(threshold)))


def _format_below_half(value: float) -> str:
    """Format a `value` under 0.5 so that it never rounds up to that threshold."""
    return f"{min(value, 0.49):.2f}"


def _compute_overlaps(detection: Findings, targets: Findings) -> Array:
    """Return the fraction of one detection's mask that lies in each target's, or the box IoU if either has no mask."""
    overlaps = box_iou(detection.boxes, targets.boxes)[0]
    mask = detection.outlines[0]
    if mask and (area := masks.get_area(mask)):
        for index, target_mask in enumerate(targets.outlines):
            if target_mask:
                overlaps[index] = masks.get_intersection_area(mask, target_mask) / area
    return overlaps


def _find_confused_target(detection: Findings, targets: Findings) -> int | None:
    """Return the index of the target of another class that `detection` lies on more than on its own class."""
    overlaps = _compute_overlaps(detection, targets)
    own_overlap = overlaps[targets.labels == detection.labels[0]].max(initial=0)
    best_overlap = overlaps.max(initial=0)
    return int(overlaps.argmax()) if best_overlap > own_overlap and best_overlap >= MIN_CONFUSION_OVERLAP else None


def _explain_false_positive(frame: Frame, detection: Findings, threshold: float) -> ErrorExample:
    ground_truth = frame.ground_truth
    label = int(detection.labels[0])
    targets = ground_truth.take(ground_truth.labels == label)
    max_iou = box_iou(detection.boxes, targets.boxes).max(initial=0)
    severity = score = float(shift_scores(detection.scores[0], threshold))
    if (index := _find_confused_target(detection, ground_truth)) is not None:
        confused_target = ground_truth.take([index])
        kind, cause = ErrorKind.CONFUSION, f"drawn on the labelled {confused_target.names[0]}"
        # Taking a whole structure for another is worse than lying on a small part of a large one.
        severity *= box_iou(detection.boxes, confused_target.boxes).item()
        targets = concatenate_findings([targets, confused_target])
    elif max_iou >= MATCH_IOU:
        kind, cause = ErrorKind.DUPLICATE, "a second box on one structure"
    elif max_iou > LOCALIZATION_ERROR_IOU:
        kind, cause = ErrorKind.MISLOCALIZED_PREDICTION, f"its box has an IoU of only {_format_below_half(max_iou)}"
        severity = -max_iou
    else:
        kind, cause = ErrorKind.SPURIOUS, f"no {detection.names[0]} is labelled there"
    text = f"{detection.names[0]} at {score:.2f}: {cause}"
    return ErrorExample(kind, label, severity, frame, text, targets, detection)


def _find_confusing_detection(frame: Frame, target_index: int, detections: Findings) -> Findings | None:
    """Return the highest-scoring of `detections` that takes the target at `target_index` for another class."""
    for index in np.argsort(-detections.scores).tolist():
        if _find_confused_target(detections.take([index]), frame.ground_truth) == target_index:
            return detections.take([index])
    return None


def _explain_false_negative(
    frame: Frame, target_index: int, predictions: Findings, unmatched: Findings, thresholds: Array
) -> ErrorExample:
    """`predictions` are unthresholded, and `unmatched` are the false positives of the target's class."""
    target = frame.ground_truth.take([target_index])
    label, name = int(target.labels[0]), target.names[0]
    is_kept = predictions.scores >= thresholds[predictions.labels]
    detections = predictions.take(is_kept & (predictions.labels == label))
    max_iou = box_iou(unmatched.boxes, target.boxes).max(initial=0)
    if max_iou > LOCALIZATION_ERROR_IOU:
        text = f"{name} missed: the predicted box has an IoU of only {_format_below_half(max_iou)}"
        return ErrorExample(ErrorKind.MISLOCALIZED_TARGET, label, -max_iou, frame, text, target, detections)

    is_match = (predictions.labels == label) & (box_iou(predictions.boxes, target.boxes)[:, 0] >= MATCH_IOU)
    rejected_scores = shift_scores(predictions.scores[is_match & ~is_kept], thresholds[label])
    score = rejected_scores.max(initial=0)
    cause = f"below the threshold, at {_format_below_half(score)}" if score else "no prediction matches it"
    if confusing_detection := _find_confusing_detection(frame, target_index, predictions.take(is_kept)):
        cause = f"{confusing_detection.names[0]} is predicted on it"
        detections = concatenate_findings([detections, confusing_detection])
    box_area = np.prod(target.boxes[0, 2:] - target.boxes[0, :2]) / max(frame.width * frame.height, 1)
    severity = box_area * (1 - 2 * score)  # Large and far below the threshold.
    return ErrorExample(ErrorKind.MISS, label, severity, frame, f"{name} missed: {cause}", target, detections)


def _find_unmatched_targets(targets: Findings, label: int, true_positives: Findings) -> list[int]:
    """Return the indices of the `targets` of class `label` that none of `true_positives` matches, in COCO's order."""
    indices = np.flatnonzero(targets.labels == label).tolist()
    for ious in box_iou(true_positives.sort_by_score().boxes, targets.boxes):
        del indices[ious[indices].argmax()]
    return indices


def find_class_errors(frames: Sequence[Frame], fold_matches: FoldMatches, label: int) -> Iterator[ErrorExample]:
    """Yield an example for each false positive and each false negative of the class `label`, at its threshold."""
    matches = fold_matches.class_matches[label]
    thresholds = np.array(fold_matches.thresholds)
    threshold = thresholds[label]
    matches = matches.select_predictions(matches.is_valid[0] & (matches.scores >= threshold))
    detection_indices = defaultdict(list)  # By frame index, and whether they are true positives.
    for (frame_index, index), is_correct in zip(
        matches.source_indices.tolist(), matches.true_positives[0], strict=True
    ):
        detection_indices[frame_index, is_correct].append(index)
    for frame_index, (frame, predictions) in enumerate(zip(frames, fold_matches.predictions, strict=True)):
        false_indices = detection_indices[frame_index, False]
        for index in false_indices:
            yield _explain_false_positive(frame, predictions.take([index]), threshold)
        true_positives = predictions.take(detection_indices[frame_index, True])
        for index in _find_unmatched_targets(frame.ground_truth, label, true_positives):
            yield _explain_false_negative(frame, index, predictions, predictions.take(false_indices), thresholds)
