"""A statistical model of correct labels: their deviation from the predictions, and from their typical location.

Most labels are correct, so it is fitted to the labels themselves, with robust estimators and heavy tails.
"Box parameters" are the normalized center x and y, and the logarithms of the normalized width and height.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from spatialcontext.data.dataset import Frame
from spatialcontext.structures.boxes import Array, box_iou, cxcywh_to_xyxy, xyxy_to_cxcywh
from spatialcontext.structures.findings import Findings

DEGREES_OF_FREEDOM = 4  # Of Student's t, whose heavy tails allow for atypical anatomy.
MIN_SAMPLE_COUNT = 8
MIN_CANDIDATE_SCORE = 0.05
MIN_ANCHOR_SCORE = 0.3
MIN_MATCH_IOU = 0.1
MAX_MULTI_INSTANCE_FRACTION = 0.1  # Of the frames with a class, for it to count as single-instance.
_FRAME_CENTER = np.array([0.5, 0.5, 0, 0])


class _BoxDistribution(NamedTuple):
    """Two independent bivariate t distributions: over a box's center, and over its log size."""

    median: Array  # (4,)
    scale: Array  # (4,)
    is_fitted: bool = True

    @classmethod
    def fit(cls, samples: Sequence[Array] | Array) -> Self:
        """Fit (n, 4) box parameters by their median and median absolute deviation."""
        if len(samples) < MIN_SAMPLE_COUNT:
            return cls(np.zeros(4), np.ones(4), is_fitted=False)
        median = np.median(samples, 0)
        deviation = np.median(np.abs(np.array(samples) - median), 0)
        return cls(median, np.maximum(1.35 * deviation, [0.01, 0.01, 0.08, 0.08]))

    def compute_log_densities(self, parameters: Array) -> Array:
        """Return the (2,) log densities of the center and of the size."""
        squared_distances = np.square((parameters - self.median) / self.scale).reshape(2, 2).sum(1)
        normalizers = 2 * math.pi * self.scale.reshape(2, 2).prod(1)
        return -(DEGREES_OF_FREEDOM + 2) / 2 * np.log1p(squared_distances / DEGREES_OF_FREEDOM) - np.log(normalizers)


class CandidateDetection(NamedTuple):
    """A prediction, as an example for the logistic regression that predicts whether it is labeled."""

    features: Array  # (5,) intercept, score logit, size, class frequency in the video, IoU with another class's label
    is_labeled: bool
    prediction_index: int | None = None  # None if the class is undetected.


def _compute_box_parameters(frame: Frame, xyxy: Array) -> Array:
    cxcywh = xyxy_to_cxcywh(xyxy / ([frame.width or 1, frame.height or 1] * 2))
    return np.concatenate((cxcywh[..., :2], np.log(cxcywh[..., 2:].clip(min=1e-3))), -1)


def _fit_logistic_regression(candidates: Sequence[CandidateDetection]) -> Array:
    """Return L2-regularized weights. scikit-learn rejects targets that are all equal, which are common here."""
    features = np.array([candidate.features for candidate in candidates])
    targets = np.array([candidate.is_labeled for candidate in candidates], float)

    def compute_loss_and_gradient(weights: Array) -> tuple[float, Array]:
        logits = features @ weights
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + weights @ weights / 8
        return loss, features.T @ (expit(logits) - targets) + weights / 4

    return minimize(compute_loss_and_gradient, np.zeros(features.shape[1]), jac=True, method="L-BFGS-B").x


class FrameComparison:
    """One frame's ground truth and predictions.

    Attributes:
        predictions: In descending order of score.
        class_frequencies: (class_count,) fraction of the video's other frames that have each class.
        labeled_boxes: (label_count, 4) box parameters of the ground truth.
        predicted_boxes: (prediction_count, 4) box parameters.
        ious: (prediction_count, label_count).
        anchor_boxes: The box parameters of the highest-scoring prediction of each detected anchor class.
    """

    def __init__(self, frame: Frame, predictions: Findings, anchors: Sequence[int], class_frequencies: Array) -> None:
        self.frame = frame
        self.predictions = predictions = predictions.sort_by_score()
        self.class_frequencies = class_frequencies
        self.labeled_boxes = _compute_box_parameters(frame, frame.ground_truth.boxes)
        self.predicted_boxes = _compute_box_parameters(frame, predictions.boxes)
        self.ious = box_iou(predictions.boxes, frame.ground_truth.boxes)
        is_anchor = (predictions.scores > MIN_ANCHOR_SCORE) & np.isin(predictions.labels, anchors)
        ascending = np.flatnonzero(is_anchor)[::-1]
        self.anchor_boxes = {int(predictions.labels[index]): self.predicted_boxes[index] for index in ascending}

    def match_prediction(self, label: int, box: Array) -> int | None:
        """Return the index of the prediction of class `label` that best explains `box`, by score and distance."""
        indices = np.flatnonzero(self.predictions.labels == label)
        if not len(indices):
            return None
        distances = np.linalg.norm(self.predicted_boxes[indices, :2] - box[:2], axis=1) / np.exp(box[2:]).mean()
        return int(indices[np.argmax(np.log(self.predictions.scores[indices] + 1e-6) - distances)])

    def compute_offset(self, label: int, box: Array) -> tuple[int | None, Array]:
        """Return a detected anchor class and `box` relative to its center. Without one, the frame center is used."""
        anchor = min(self.anchor_boxes.keys() - {label}, default=None)
        return anchor, box - (_FRAME_CENTER if anchor is None else self.anchor_boxes[anchor] * [1, 1, 0, 0])


class ClassLabelModel:
    """The distribution of one class's labels.

    Attributes:
        is_single_instance: Whether the class is rarely labeled twice in a frame.
        offset_distributions: Of a label's offset from each anchor class, and with the key None from the frame center.
        error_distributions: Of a label's difference from its prediction, by whether that reaches `median_score`.
        weights: Of the logistic regression over `CandidateDetection.features`, or None without any candidate.
    """

    def __init__(self, label: int, comparisons: Sequence[FrameComparison]) -> None:
        self.label = label
        examples = []
        instance_counts = np.zeros(len(comparisons), int)
        for index, comparison in enumerate(comparisons):
            boxes = comparison.labeled_boxes[comparison.frame.ground_truth.labels == label]
            examples += [(comparison, box) for box in boxes]
            instance_counts[index] = len(boxes)
        multi_instance_count = (instance_counts > 1).sum()
        self.is_single_instance = multi_instance_count <= MAX_MULTI_INSTANCE_FRACTION * (instance_counts > 0).sum()

        offsets = [comparison.compute_offset(label, box) for comparison, box in examples]
        self.offset_distributions: dict[int | None, _BoxDistribution] = {
            anchor: _BoxDistribution.fit([offset for offset_anchor, offset in offsets if offset_anchor == anchor])
            for anchor in {anchor for comparison in comparisons for anchor in comparison.anchor_boxes}
        }
        self.offset_distributions[None] = _BoxDistribution.fit([box - _FRAME_CENTER for _, box in examples])

        scores = []
        errors = []
        for comparison, box in examples:
            if (match := comparison.match_prediction(label, box)) is not None:
                scores.append(comparison.predictions.scores[match])
                errors.append(box - comparison.predicted_boxes[match])
        self.median_score = np.median(scores) if scores else 1.0
        is_confident = np.array(scores) >= self.median_score
        self.error_distributions = {
            value: _BoxDistribution.fit(np.reshape(errors, (-1, 4))[is_confident == value]) for value in (False, True)
        }

        exhaustive = [comparison for comparison in comparisons if comparison.frame.is_exhaustive[label]]
        candidates = [candidate for comparison in exhaustive for candidate in self.list_candidates(comparison)]
        self.weights = _fit_logistic_regression(candidates) if candidates else None

    def list_candidates(self, comparison: FrameComparison) -> list[CandidateDetection]:
        """Return the frame's predictions of this class. A single-instance class has exactly one, even if undetected."""
        predictions = comparison.predictions
        frequency = comparison.class_frequencies[self.label]
        has_class = comparison.frame.ground_truth.labels == self.label
        indices = np.flatnonzero((predictions.labels == self.label) & (predictions.scores >= MIN_CANDIDATE_SCORE))
        if self.is_single_instance and not len(indices):
            return [CandidateDetection(np.array([1, logit(MIN_CANDIDATE_SCORE), 0, frequency, 0]), has_class.any())]
        candidates = []
        for index in indices[: 1 if self.is_single_instance else None]:
            score_logit = logit(min(predictions.scores[index], 0.99))
            size = np.exp(comparison.predicted_boxes[index, 2:].mean())
            other_class_iou = comparison.ious[index, ~has_class].max(initial=0)
            is_matched = comparison.ious[index, has_class].max(initial=0) > MIN_MATCH_IOU
            features = np.array([1, score_logit, 4 * size, frequency, 4 * other_class_iou])
            is_labeled = has_class.any() if self.is_single_instance else is_matched
            candidates.append(CandidateDetection(features, is_labeled, int(index)))
        return candidates

    def compute_typical_box(self, comparison: FrameComparison) -> Array | None:
        """Return the xyxy box in pixels at the median offset and size, or None if there are too few labels for that."""
        anchor, negated_origin = comparison.compute_offset(self.label, np.zeros(4))
        for distribution, origin in (
            (self.offset_distributions[anchor], -negated_origin),
            (self.offset_distributions[None], _FRAME_CENTER),
        ):
            if distribution.is_fitted:
                center, log_size = np.split(origin + distribution.median, 2)
                xyxy = cxcywh_to_xyxy(np.concatenate((center, np.exp(log_size)))).clip(0, 1)
                return xyxy * ([comparison.frame.width, comparison.frame.height] * 2)
        return None

    def compute_presence_log_odds(self, comparison: FrameComparison) -> float:
        """Return the log odds that a single-instance class is in the frame, ignoring other labels. Else return 0."""
        if not self.is_single_instance or self.weights is None:
            return 0.0
        return float(self.list_candidates(comparison)[0].features[:-1] @ self.weights[:-1])

    def compute_log_likelihoods(self, comparison: FrameComparison, box: Array) -> tuple[float, float]:
        """Return the log density of the parameters `box` if it is correct, and if its center is uniformly random.

        The density is a mixture of the offset distribution and, if there is a prediction, the error distribution.
        """
        anchor, offset = comparison.compute_offset(self.label, box)
        components = [self.offset_distributions[anchor].compute_log_densities(offset)]
        mixture_weights = [1.0]
        if (match := comparison.match_prediction(self.label, box)) is not None:
            is_confident = bool(comparison.predictions.scores[match] >= self.median_score)
            error = box - comparison.predicted_boxes[match]
            components.append(self.error_distributions[is_confident].compute_log_densities(error))
            mixture_weights = [0.03, 0.97] if is_confident else [0.2, 0.8]
        center_densities, size_densities = np.array(components).T
        weighted_sizes = size_densities + np.log(mixture_weights)
        return float(np.logaddexp.reduce(center_densities + weighted_sizes)), float(np.logaddexp.reduce(weighted_sizes))
