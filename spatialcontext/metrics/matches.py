"""Predictions matched to the ground truth, and the statistics that follow from them under any weighting of the cases.

A case is a patient, or a video where the patient is unknown. Matching runs once; the bootstrap only changes weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike

from spatialcontext.data.dataset import Frame, get_natural_sort_key
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings

_COCO_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_EPSILON = 1e-12


def index_cases(frames: Sequence[Frame]) -> tuple[list[str], Array]:
    """Return the sorted case ids of `frames`, and each frame's index into them."""
    case_ids = sorted({frame.group_id for frame in frames}, key=get_natural_sort_key)
    indices = {case_id: index for index, case_id in enumerate(case_ids)}
    return case_ids, np.array([indices[frame.group_id] for frame in frames], int)


def compute_nanmean(values: ArrayLike, axis: int | None = None) -> Any:
    """Like `np.nanmean`, a scalar or an array, but without a warning if all values are NaN."""
    array = np.asarray(values, float)
    count = (~np.isnan(array)).sum(axis)
    return np.where(count > 0, np.nansum(array, axis) / np.maximum(count, 1), np.nan)[()]


@dataclass
class ClassMatches:
    """One class's predictions on one fold, by decreasing score.

    Boxes and masks have one row for each of COCO's ten IoU thresholds, starting at 0.5. Frame labels have one row.
    """

    scores: Array  # (prediction_count,)
    true_positives: Array  # (row_count, prediction_count) bool
    is_valid: Array  # (row_count, prediction_count) bool; False for an unmatched prediction on an ignored region
    case_indices: Array  # (prediction_count,) indices into `positive_counts`
    source_indices: Array  # (prediction_count, 2): the frame's index in the fold, and the prediction's in that frame
    positive_counts: Array  # (case_count,) number of ground-truth positives

    def select_predictions(self, selection: Array) -> Self:
        """Return the predictions that `selection`, indices or a boolean mask, selects."""
        return replace(
            self,
            scores=self.scores[selection],
            true_positives=self.true_positives[:, selection],
            is_valid=self.is_valid[:, selection],
            case_indices=self.case_indices[selection],
            source_indices=self.source_indices[selection],
        )

    def sort_by_score(self) -> Self:
        return self.select_predictions(np.argsort(-self.scores, kind="stable"))

    def select_cases(self, is_selected: Array) -> Self:
        """Return the predictions and positives of the cases in `is_selected`, a (case_count,) boolean mask."""
        selected = self.select_predictions(is_selected[self.case_indices])
        return replace(selected, positive_counts=self.positive_counts * is_selected)

    def compute_cumulative_counts(self, is_counted: Array, ranks: Array, weights: Array) -> Array:
        """Return the weighted number of counted predictions up to and including each rank.

        Args:
            is_counted: (prediction_count,) bool.
            ranks: (rank_count,) increasing prediction indices.
            weights: (resample_count, case_count).

        Returns:
            An array of shape (resample_count, rank_count).
        """
        if len(weights) == 1:
            return np.cumsum(weights[0, self.case_indices] * is_counted)[None, ranks]
        from scipy import sparse

        rows = np.searchsorted(ranks, np.flatnonzero(is_counted))
        columns = self.case_indices[is_counted]
        shape = (len(ranks) + 1, weights.shape[1])
        counts = sparse.csr_array((np.ones(len(rows), weights.dtype), (rows, columns)), shape)
        return (counts @ weights.T)[:-1].cumsum(0).T

    def compute_weighted_pr(self, row: int, ranks: Array, weights: Array) -> tuple[Array, Array]:
        """Return precision and recall at `ranks`, each of shape (resample_count, rank_count), for one IoU row."""
        true_positive_counts = self.compute_cumulative_counts(self.true_positives[row], ranks, weights)
        prediction_counts = self.compute_cumulative_counts(self.is_valid[row], ranks, weights)
        positive_counts = weights @ self.positive_counts.astype(weights.dtype)
        precision = true_positive_counts / prediction_counts.clip(min=_EPSILON)
        recall = true_positive_counts / positive_counts.clip(min=_EPSILON)[:, None]
        return precision, recall

    def compute_f1(self, thresholds: ArrayLike) -> Array:
        """Return F1 of the predictions with a score of at least each threshold; NaN if there are no positives."""
        kept_counts = np.searchsorted(-self.scores, -np.asarray(thresholds), side="right")
        if not self.positive_counts.any():
            return np.full(np.shape(kept_counts), np.nan)
        true_positive_counts = np.concatenate(([0], np.cumsum(self.true_positives[0])))[kept_counts]
        prediction_counts = np.concatenate(([0], np.cumsum(self.is_valid[0])))[kept_counts]
        return 2 * true_positive_counts / (prediction_counts + self.positive_counts.sum())

    def compute_pr_curve(self) -> tuple[Array, Array]:
        """Return recall and precision after each valid prediction."""
        true_positive_counts = np.cumsum(self.true_positives[0, self.is_valid[0]])
        recall = true_positive_counts / max(self.positive_counts.sum(), 1)
        precision = true_positive_counts / np.arange(1, len(true_positive_counts) + 1)
        return recall, precision


def pool_matches(matches: Sequence[ClassMatches]) -> ClassMatches:
    """Concatenate `matches`, treating their cases as distinct."""
    case_offsets = np.cumsum([0] + [len(item.positive_counts) for item in matches[:-1]])
    return ClassMatches(
        np.concatenate([item.scores for item in matches]),
        np.concatenate([item.true_positives for item in matches], 1),
        np.concatenate([item.is_valid for item in matches], 1),
        np.concatenate([item.case_indices + offset for item, offset in zip(matches, case_offsets, strict=True)]),
        np.concatenate([item.source_indices for item in matches]),
        np.concatenate([item.positive_counts for item in matches]),
    ).sort_by_score()


class Statistic(Protocol):
    """One class's metric on one fold, as a function of case weights."""

    @property
    def support(self) -> Array:
        """(case_count,) number of samples in each case. The metric is undefined if their weighted sum is 0."""

    def compute_weighted(self, weights: Array) -> Array:
        """Return the metric for each row of `weights`, of shape (resample_count, case_count); NaN if undefined."""


def compute_value(statistic: Statistic) -> float:
    """Return the observed value, in which every case has weight 1."""
    return float(statistic.compute_weighted(np.ones((1, len(statistic.support))))[0])


@dataclass(eq=False)
class CocoAveragePrecision:
    """COCO's average precision: the mean of the precision envelope at 101 recall thresholds."""

    matches: ClassMatches
    iou_threshold_count: int = 1  # It is averaged over this many IoU thresholds, starting at 0.5.

    @property
    def support(self) -> Array:
        return self.matches.positive_counts

    def _compute_row(self, row: int, weights: Array) -> Array:
        ranks = np.flatnonzero(self.matches.true_positives[row])
        precision, recall = self.matches.compute_weighted_pr(row, ranks, weights)
        envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        threshold_count = len(_COCO_RECALL_THRESHOLDS)
        if len(weights) == 1:  # Rounds exactly as pycocotools does. For resamples, the arithmetic form is faster.
            reached_counts = np.searchsorted(_COCO_RECALL_THRESHOLDS, recall, side="right")
        else:
            reached_counts = np.floor(recall * (threshold_count - 1) + 1e-4) + 1
        return (envelope * np.diff(reached_counts / threshold_count, prepend=0)).sum(1)

    def compute_weighted(self, weights: Array) -> Array:
        values = np.stack([self._compute_row(row, weights) for row in range(self.iou_threshold_count)], 1).mean(1)
        return np.where(weights @ self.support.astype(weights.dtype) > 0, values, np.nan)


@dataclass(eq=False)
class StepAveragePrecision:
    """scikit-learn's average precision: no interpolation, and equal scores share a rank."""

    matches: ClassMatches

    @property
    def support(self) -> Array:
        return self.matches.positive_counts

    def compute_weighted(self, weights: Array) -> Array:
        scores = self.matches.scores
        ranks = np.unique(np.searchsorted(-scores, -scores[self.matches.true_positives[0]], side="right") - 1)
        precision, recall = self.matches.compute_weighted_pr(0, ranks, weights)
        values = (precision * np.diff(recall, prepend=0)).sum(1)
        return np.where(weights @ self.support.astype(weights.dtype) > 0, values, np.nan)


@dataclass(eq=False)
class Ratio:
    """A ratio of two sums over cases, such as Dice. All fields have shape (case_count,)."""

    numerators: Array
    denominators: Array
    support: Array

    def compute_weighted(self, weights: Array) -> Array:
        values = weights @ self.numerators / np.maximum(weights @ self.denominators, _EPSILON)
        return np.where(weights @ self.support > 0, values, np.nan)


@dataclass(eq=False)
class MeanStatistic:
    """The mean of several statistics. It is undefined if any of them is."""

    terms: Sequence[Statistic]

    @property
    def support(self) -> Array:
        return self.terms[0].support

    def compute_weighted(self, weights: Array) -> Array:
        return np.mean([term.compute_weighted(weights) for term in self.terms], 0)


@dataclass
class FoldMatches:
    """One model's matched predictions on one fold."""

    class_matches: list[ClassMatches]  # For each class. Thresholds are fitted on these.
    statistics: dict[str, Sequence[Statistic]]  # By metric key, one for each class.
    predictions: Sequence[Findings] = ()  # For each frame of the fold.
    frames: Sequence[Frame] = ()  # Those of `predictions`, if the evaluator scores masks.
    confusions: dict[tuple[int, int], Ratio] = field(default_factory=dict)  # By predicted and ground-truth label.
    thresholds: Sequence[float] = ()  # For each class, the one that is saved with the model.
    predicted_positives: Sequence[Array] = ()  # For each of `class_matches`, which predictions reach the threshold.


MatchesByFold = dict[int, FoldMatches]  # The folds of one seed.
