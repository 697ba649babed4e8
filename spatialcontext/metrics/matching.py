"""Matching predictions to the ground truth: boxes and masks by COCO's greedy rule, and frame labels by class."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pycocotools.mask import iou

from spatialcontext.data.dataset import UNKNOWN, Frame, get_natural_sort_key
from spatialcontext.metrics.matches import ClassMatches, index_cases
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array, xyxy_to_xywh
from spatialcontext.structures.findings import Findings

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


class Overlaps(NamedTuple):
    """The overlaps of one frame's detections with its ground truth."""

    target_labels: Array  # (target_count,)
    ious: Array  # (detection_count, target_count)
    ignored_fractions: Array  # (detection_count,) largest fraction of the box that lies in one ignored region


def _compute_ignored_fractions(
    frame: Frame, detections: Findings, regions: Sequence[tuple[int, Sequence[float]]]
) -> Array:
    """`regions` are (label, xyxy box) pairs. A class that may be present without a box is ignored everywhere."""
    if not len(detections):
        return np.zeros(0)
    fractions = frame.weak_label_mask[detections.labels].astype(float)
    if regions:
        region_labels, region_boxes = map(np.array, zip(*regions, strict=True))
        is_crowd = np.ones(len(regions), np.uint8)  # Makes `iou` divide by the detection's area.
        region_fractions = iou(xyxy_to_xywh(detections.boxes), xyxy_to_xywh(region_boxes.astype(float)), is_crowd)
        fractions = np.maximum(fractions, (region_fractions * (detections.labels[:, None] == region_labels)).max(1))
    if frame.ignore_mask:
        box_masks = [masks.from_box(box, frame.width, frame.height) for box in detections.boxes]
        fractions = np.maximum(fractions, iou(box_masks, [frame.ignore_mask], [1])[:, 0])
    return fractions


def compute_box_overlaps(frame: Frame, detections: Findings) -> Overlaps:
    targets = frame.ground_truth
    ious = np.zeros((len(detections), len(targets)))
    if ious.size:
        ious = iou(xyxy_to_xywh(detections.boxes), xyxy_to_xywh(targets.boxes), np.zeros(len(targets), np.uint8))
    return Overlaps(targets.labels, ious, _compute_ignored_fractions(frame, detections, frame.crowds))


def compute_mask_overlaps(frame: Frame, detections: Findings) -> Overlaps:
    """A target without a mask is an ignored region, and a detection without a mask matches nothing."""
    has_mask = np.array([mask is not None for mask in frame.ground_truth.outlines], bool)
    targets = frame.ground_truth.take(has_mask)
    box_only_targets = frame.ground_truth.take(~has_mask)
    ious = np.zeros((len(detections), len(targets)))
    rows = [row for row, mask in enumerate(detections.outlines) if mask]
    if rows and len(targets):
        ious[rows] = iou([detections.outlines[row] for row in rows], targets.outlines, np.zeros(len(targets), np.uint8))
    regions = [*frame.crowds, *zip(box_only_targets.labels, box_only_targets.boxes, strict=True)]
    return Overlaps(targets.labels, ious, _compute_ignored_fractions(frame, detections, regions))


def _match_greedily(detections: Findings, overlaps: Overlaps) -> Array:
    """Match each detection, by decreasing score, to the unmatched target of its class with the largest IoU.

    Returns:
        The true positives, a boolean array of shape (len(IOU_THRESHOLDS), detection_count).
    """
    # The targets are reversed, because COCO takes the last of equal IoUs.
    ious = (overlaps.ious * (detections.labels[:, None] == overlaps.target_labels))[:, ::-1]
    true_positives = np.zeros((len(IOU_THRESHOLDS), len(detections)), bool)
    is_unmatched = np.ones((len(IOU_THRESHOLDS), len(overlaps.target_labels)), bool)
    candidates = np.flatnonzero(ious.max(1, initial=0) >= IOU_THRESHOLDS[0])
    for index in candidates[np.argsort(-detections.scores[candidates], kind="stable")]:
        available_ious = ious[index] * is_unmatched
        is_match = available_ious.max(1) >= IOU_THRESHOLDS
        true_positives[:, index] = is_match
        is_unmatched[is_match, available_ious.argmax(1)[is_match]] = False
    return true_positives


def match_detections(
    frames: Sequence[Frame],
    predictions: Sequence[Findings],
    class_count: int,
    compute_overlaps: Callable[[Frame, Findings], Overlaps] = compute_box_overlaps,
) -> list[ClassMatches]:
    """Return each class's matches. All detections count, whereas COCO keeps at most 100 in a frame."""
    case_ids, case_indices = index_cases(frames)
    positive_counts = np.zeros((class_count, len(case_ids)), int)
    # COCO breaks ties between scores by image id.
    frame_order = sorted(range(len(frames)), key=lambda index: get_natural_sort_key(str(frames[index].id)))
    frame_true_positives, ignored_fractions = [], []
    for index in frame_order:
        overlaps = compute_overlaps(frames[index], predictions[index])
        positive_counts[:, case_indices[index]] += np.bincount(overlaps.target_labels, minlength=class_count)
        frame_true_positives.append(_match_greedily(predictions[index], overlaps))
        ignored_fractions.append(overlaps.ignored_fractions)

    detection_counts = [len(predictions[index]) for index in frame_order]
    frame_indices = np.repeat(frame_order, detection_counts)
    frame_starts = np.cumsum(detection_counts) - detection_counts
    detection_indices = np.arange(len(frame_indices)) - np.repeat(frame_starts, detection_counts)
    true_positives = np.concatenate(frame_true_positives, 1)
    all_matches = ClassMatches(
        scores=np.concatenate([predictions[index].scores for index in frame_order]),
        true_positives=true_positives,
        is_valid=true_positives | (np.concatenate(ignored_fractions) < IOU_THRESHOLDS[:, None]),
        case_indices=case_indices[frame_indices],
        source_indices=np.stack((frame_indices, detection_indices), 1),
        positive_counts=positive_counts.sum(0),
    )
    labels = np.concatenate([predictions[index].labels for index in frame_order])
    return [
        replace(all_matches.select_predictions(labels == label), positive_counts=class_counts).sort_by_score()
        for label, class_counts in enumerate(positive_counts)
    ]


def mask_primary_labels(frames: Sequence[Frame]) -> Array:
    """Return (frame_count, class_count) presence labels: UNKNOWN for the primary organ, and in frames without one."""
    labels = np.stack([frame.presence for frame in frames])
    for frame_labels, frame in zip(labels, frames, strict=True):
        frame_labels[slice(None) if frame.primary is None else frame.primary] = UNKNOWN
    return labels


def get_presence_scores(predictions: Findings, classes: Sequence[str]) -> Array:
    """Return (class_count,) scores: a classifier's, or a detector's maximum for each class, or 0 without a box."""
    scores = np.array([predictions.frame_labels.get(name, 0.0) for name in classes])
    np.maximum.at(scores, predictions.labels, predictions.scores)
    return scores


def match_presence(frames: Sequence[Frame], labels: Array, scores: Array) -> list[ClassMatches]:
    """Return each class's matches from (frame_count, class_count) `labels` and `scores`. UNKNOWN labels are skipped."""
    case_ids, case_indices = index_cases(frames)
    class_matches = []
    for class_labels, class_scores in zip(labels.T, scores.T, strict=True):
        frame_indices = np.flatnonzero(class_labels != UNKNOWN)
        is_positive = class_labels[frame_indices] == 1
        matches = ClassMatches(
            scores=class_scores[frame_indices],
            true_positives=is_positive[None],
            is_valid=np.ones((1, len(frame_indices)), bool),
            case_indices=case_indices[frame_indices],
            source_indices=np.stack((frame_indices, np.zeros_like(frame_indices)), 1),
            positive_counts=np.bincount(case_indices[frame_indices[is_positive]], minlength=len(case_ids)),
        )
        class_matches.append(matches.sort_by_score())
    return class_matches
