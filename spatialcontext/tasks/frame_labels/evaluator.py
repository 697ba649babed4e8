"""Metrics of the frame-label classifier."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from spatialcontext.data.dataset import UNKNOWN, Frame
from spatialcontext.metrics.evaluator import PRECISION, SENSITIVITY, Evaluator, Metric, Scores
from spatialcontext.metrics.matches import ClassMatches, FoldMatches, MatchesByFold, Ratio, Statistic, compute_nanmean
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.presence.evaluator import AVERAGE_PRECISION, match_frame_labels


def _require_negatives(average_precision: Statistic, matches: ClassMatches) -> Statistic:
    """Return an undefined statistic if `matches` has no negative frame, since every ranking then has an AP of 1."""
    if not matches.true_positives[0].all():
        return average_precision
    zeros = np.zeros_like(matches.positive_counts)
    return Ratio(zeros, zeros, zeros)


class FrameLabelEvaluator(Evaluator):
    """Multi-label AP and balanced accuracy, over all known labels."""

    task = "labeller"
    metrics = (
        AVERAGE_PRECISION,
        Metric("balanced_accuracy", "balanced accuracy", "balanced_accuracy", "balanced accuracy", is_compared=True),
        SENSITIVITY,
        Metric("specificity", "specificity", "specificity", "specificity", is_per_class=True),
        PRECISION,
    )
    columns: ClassVar = {"map": "mAP", "balanced_accuracy": "Balanced accuracy"}

    def is_frame_scored(self, frame: Frame) -> bool:
        return bool((frame.presence != UNKNOWN).any())

    def match_predictions(
        self, frames: Sequence[Frame], predictions: Sequence[Findings], classes: Sequence[str]
    ) -> FoldMatches:
        matches = match_frame_labels(frames, np.stack([frame.presence for frame in frames]), predictions, classes)
        pairs = zip(matches.statistics["ap"], matches.class_matches, strict=True)
        matches.statistics["ap"] = [_require_negatives(*pair) for pair in pairs]
        return matches

    def compute_extra_scores(self, matches_by_fold: MatchesByFold, fold: int) -> Scores:
        prevalences = [compute_nanmean(matches.true_positives[0]) for matches in matches_by_fold[fold].class_matches]
        return {"prevalence": compute_nanmean(prevalences)}


class Agreement(NamedTuple):
    frames: int  # The number of frames with at least two raters.
    among_raters: float
    with_model: float


def _compute_kappa(observed_agreement: float, first_positive_rate: float, second_positive_rate: float) -> float:
    expected_agreement = first_positive_rate * second_positive_rate
    expected_agreement += (1 - first_positive_rate) * (1 - second_positive_rate)
    return (observed_agreement - expected_agreement) / (1 - expected_agreement) if expected_agreement < 1 else np.nan


def compute_agreement(rater_labels: Sequence[Sequence[float]], predicted_positives: Sequence[bool]) -> Agreement:
    """Return kappa between two random raters of a frame, and between the model and one random rater.

    Args:
        rater_labels: For each frame, each rater's binary label. Frames with fewer than two are skipped.
        predicted_positives: For each frame, the model's decision.
    """
    indices = [index for index, labels in enumerate(rater_labels) if len(labels) > 1]
    if not indices:
        return Agreement(0, np.nan, np.nan)
    rater_counts = np.array([len(rater_labels[index]) for index in indices])
    positive_counts = np.array([sum(rater_labels[index]) for index in indices])
    negative_counts = rater_counts - positive_counts
    decisions = np.array(predicted_positives)[indices]
    rater_agreement = 1 - 2 * positive_counts * negative_counts / (rater_counts * (rater_counts - 1))
    model_agreement = np.where(decisions, positive_counts, negative_counts) / rater_counts
    positive_rate = float(np.mean(positive_counts / rater_counts))
    return Agreement(
        len(indices),
        _compute_kappa(rater_agreement.mean(), positive_rate, positive_rate),
        _compute_kappa(model_agreement.mean(), positive_rate, decisions.mean()),
    )
