"""Rank frames by the probability of a label error.

The log odds of each possible error are its prior log odds plus the log likelihood ratio of the labels under it.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import expit

from spatialcontext.annotation.label_evidence import Evidence, find_supporting_prediction, locate_evidence
from spatialcontext.annotation.label_model import ClassLabelModel, FrameComparison
from spatialcontext.data.dataset import Frame
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import box_iou
from spatialcontext.structures.findings import Findings

PRIOR_LOG_ODDS = math.log(0.004)  # Of one kind of error on one label.
CERTAIN_LOG_ODDS = 6.0  # Of an error that a rule detects.
DUPLICATE_IOU = 0.6  # From which two boxes of one class are one structure.
IDENTICAL_IOU = 0.95  # The same for boxes of different classes.
MIN_MASK_BOX_IOU = 0.3  # Between an instance's box and the bounding box of its mask.


class LabelIssue(NamedTuple):
    log_odds: float
    kind: Literal["missing", "swapped", "doubled", "misplaced", "blank", "none"]
    label: int  # The class index, or -1 for the kind "none".
    message: str
    instance_indices: Sequence[int] = ()  # Of the suspect instances in the ground truth.
    # For each class that `message` expects somewhere: its index, and that of the prediction that supports it, if any.
    expectations: Sequence[tuple[int, int | None]] = ()


class AuditedFrame(NamedTuple):
    frame: Frame
    error_probability: float  # That any of its labels is wrong.
    top_issue: LabelIssue
    evidence: list[Evidence]  # The instances of `top_issue.expectations` that can be located.


def _find_rule_violations(frame: Frame) -> Iterator[LabelIssue]:
    """Yield the issues that the ground truth alone reveals."""
    ground_truth = frame.ground_truth
    names = ground_truth.names
    if frame.is_blank and len(ground_truth):
        message = f"The frame is blank, but has labels: {', '.join(names[:5])}."
        yield LabelIssue(2 * CERTAIN_LOG_ODDS, "blank", ground_truth.labels[0], message, range(len(ground_truth)))
    ious = np.triu(box_iou(ground_truth.boxes, ground_truth.boxes), 1)
    for first, second in np.argwhere(ious >= DUPLICATE_IOU).tolist():
        label = ground_truth.labels[first]
        if names[first] == names[second]:
            message = f"{names[first]} has two overlapping boxes."
            yield LabelIssue(CERTAIN_LOG_ODDS * ious[first, second], "doubled", label, message, (first, second))
        elif ious[first, second] > IDENTICAL_IOU:
            message = f"{names[first]} and {names[second]} have the same box."
            yield LabelIssue(CERTAIN_LOG_ODDS, "doubled", label, message, (first, second))
    for index, (box, rle) in enumerate(zip(ground_truth.boxes, ground_truth.outlines, strict=True)):
        if rle and masks.get_area(rle) and box_iou(box[None], np.array([masks.get_box(rle)]))[0, 0] < MIN_MASK_BOX_IOU:
            message = f"The box of {names[index]} does not enclose its mask."
            yield LabelIssue(CERTAIN_LOG_ODDS, "misplaced", ground_truth.labels[index], message, [index])


def _find_wrong_labels(comparison: FrameComparison, models: Sequence[ClassLabelModel]) -> Iterator[LabelIssue]:
    """Yield, for each label, the hypotheses that it is misplaced, repeated, or of another class."""
    classes = comparison.frame.ground_truth.classes
    labels = comparison.frame.ground_truth.labels.tolist()
    likelihoods = [
        [model.compute_log_likelihoods(comparison, box) for model in models] for box in comparison.labeled_boxes
    ]
    # Each is (label_count, class_count).
    if_correct, if_misplaced = np.moveaxis(np.reshape(likelihoods, (len(labels), len(models), 2)), -1, 0)
    relabel_gains = if_correct - if_correct[np.arange(len(labels)), labels][:, None]
    presence_log_odds = [model.compute_presence_log_odds(comparison) for model in models]

    def build_expectation(label: int, instance_index: int) -> tuple[int, int | None]:
        return label, find_supporting_prediction(comparison, label, instance_index)

    for index, label in enumerate(labels):
        name = classes[label]
        gain = if_misplaced[index, label] - if_correct[index, label]
        message = f"{name} is far from its expected location."
        yield LabelIssue(PRIOR_LOG_ODDS + gain, "misplaced", label, message, [index], [build_expectation(label, index)])
        is_repeated = models[label].is_single_instance and labels.count(label) > 1
        if is_repeated:
            message = f"{name} usually has one instance, but has {labels.count(label)}."
            yield LabelIssue(1.0, "doubled", label, message, np.flatnonzero(np.equal(labels, label)).tolist())
        keep_log_odds = -CERTAIN_LOG_ODDS if is_repeated else presence_log_odds[label]
        for other, model in enumerate(models):
            if other != label and not (model.is_single_instance and other in labels):
                gain = (
                    relabel_gains[index, other] + presence_log_odds[other] - keep_log_odds - math.log(len(models) - 1)
                )
                message = f"{name} may be {classes[other]}."
                expectations = [build_expectation(other, index)]
                yield LabelIssue(PRIOR_LOG_ODDS + gain, "swapped", label, message, [index], expectations)
    for (first, label), (second, other) in combinations(enumerate(labels), 2):
        if label != other:
            gain = relabel_gains[first, other] + relabel_gains[second, label] - math.log(len(labels) - 1)
            message = f"{classes[label]} and {classes[other]} may be swapped."
            expectations = [build_expectation(other, first), build_expectation(label, second)]
            yield LabelIssue(PRIOR_LOG_ODDS + gain, "swapped", label, message, (first, second), expectations)


def _find_missing_labels(comparison: FrameComparison, models: Sequence[ClassLabelModel]) -> Iterator[LabelIssue]:
    for model in models:
        if model.weights is None or not comparison.frame.is_exhaustive[model.label]:
            continue
        message = f"{comparison.frame.ground_truth.classes[model.label]} may be missing."
        for candidate in model.list_candidates(comparison):
            if not candidate.is_labeled:
                log_odds = PRIOR_LOG_ODDS + candidate.features @ model.weights
                expectations = [(model.label, candidate.prediction_index)]
                yield LabelIssue(log_odds, "missing", model.label, message, expectations=expectations)


def _build_comparisons(predictions: Mapping[Frame, Findings], anchors: Sequence[int]) -> Iterator[FrameComparison]:
    frames_by_video = defaultdict(list)
    for frame in predictions:
        frames_by_video[frame.video].append(frame)
    for frames in frames_by_video.values():
        is_present = np.array([frame.presence == 1 for frame in frames])
        # Leave-one-out, with Laplace smoothing.
        frequencies = (is_present.sum(0) - is_present + 1) / (len(frames) + 1)
        for frame, class_frequencies in zip(frames, frequencies, strict=True):
            yield FrameComparison(frame, predictions[frame], anchors, class_frequencies)


def rank_frames_by_label_error(predictions: Mapping[Frame, Findings], anchors: Sequence[int]) -> list[AuditedFrame]:
    """Return every frame with its most probable issue, in descending order of error probability.

    Args:
        predictions: Each frame's out-of-fold predictions, without a score threshold.
        anchors: The indices of the anchor classes.
    """
    comparisons = list(_build_comparisons(predictions, anchors))
    non_blank = [comparison for comparison in comparisons if not comparison.frame.is_blank] or comparisons
    models = [ClassLabelModel(label, non_blank) for label in range(len(comparisons[0].frame.presence))]
    scored_frames = []
    for comparison in comparisons:
        issues = list(_find_rule_violations(comparison.frame))
        if not comparison.frame.is_blank:
            issues += _find_wrong_labels(comparison, models)
            issues += _find_missing_labels(comparison, models)
        issues = issues or [LabelIssue(-math.inf, "none", -1, "No issue was found.")]
        log_odds = float(np.logaddexp.reduce([issue.log_odds for issue in issues]))
        top_issue = max(issues, key=lambda issue: issue.log_odds)
        located = (locate_evidence(comparison, models[label], index) for label, index in top_issue.expectations)
        audited = AuditedFrame(comparison.frame, float(expit(log_odds)), top_issue, list(filter(None, located)))
        scored_frames.append((log_odds, audited))
    # By log odds, since high probabilities round to 1.
    return [audited for _, audited in sorted(scored_frames, key=lambda pair: -pair[0])]
