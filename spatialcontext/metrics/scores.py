"""The scores in `metrics.json` and in the output of `evaluate`. An undefined score is None, and excluded from means."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from spatialcontext.metrics.evaluator import Evaluator, Metric, Scores
from spatialcontext.metrics.matches import FoldMatches, MatchesByFold, compute_nanmean, compute_value
from spatialcontext.structures.boxes import Array


def to_json_value(value: Any) -> Any:
    """Convert NumPy values and tuples to JSON types recursively, with None for NaN and infinity."""
    if isinstance(value, dict):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return [to_json_value(item) for item in value]
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    return None if isinstance(value, float) and not np.isfinite(value) else value


def score_fold(
    fold_matches: FoldMatches,
    metrics: Sequence[Metric],
    classes: Sequence[str],
    dependents: Sequence[int] | None = None,
) -> Scores:
    """Return each available metric's mean over all classes and over `dependents`, and its values in `per_class`."""
    class_values = {
        metric: np.array([compute_value(statistic) for statistic in fold_matches.statistics[metric.key]])
        for metric in metrics
        if metric.key in fold_matches.statistics
    }
    scores: Scores = {metric.mean_key: compute_nanmean(values) for metric, values in class_values.items()}
    if dependents is not None:
        for metric, values in class_values.items():
            scores[metric.dependent_key] = compute_nanmean(values[list(dependents)])
    scores["per_class"] = {
        name: {metric.key: values[label] for metric, values in class_values.items()}
        for label, name in enumerate(classes)
    }
    return scores


def _reduce_scores(all_scores: Sequence[Scores], reduce: Callable[[ArrayLike, int], Array]) -> Scores:
    """Apply `reduce` to each score across `all_scores`, which have the same nested keys."""
    reduced = {}
    for key, first_value in all_scores[0].items():
        values = [scores[key] for scores in all_scores]
        reduced[key] = _reduce_scores(values, reduce) if isinstance(first_value, dict) else reduce(values, 0)
    return reduced


def _compute_nanstd(values: ArrayLike, axis: int) -> Array:
    """Like `np.nanstd` with `ddof=1`, but without a warning if fewer than two values are defined."""
    array = np.asarray(values, float)
    count = (~np.isnan(array)).sum(axis)
    variance = compute_nanmean((array - compute_nanmean(array, axis)) ** 2, axis)
    return np.sqrt(variance * count / np.where(count > 1, count - 1, np.nan))


def score_runs(
    runs: Sequence[MatchesByFold], evaluator: Evaluator, classes: Sequence[str], dependents: Sequence[int]
) -> Scores:
    """Return means over folds, with `std` and `per_fold`. A fold's score is its mean over `runs`, one for each seed."""
    per_fold = {}
    for fold in runs[0]:
        seed_scores = [
            score_fold(run[fold], evaluator.metrics, classes, dependents) | evaluator.compute_extra_scores(run, fold)
            for run in runs
        ]
        per_fold[str(fold)] = _reduce_scores(seed_scores, compute_nanmean)
    fold_scores = list(per_fold.values())
    means = _reduce_scores(fold_scores, compute_nanmean)
    stds = _reduce_scores(fold_scores, _compute_nanstd)
    return to_json_value(evaluator.finalize_scores(means | {"std": stds, "per_fold": per_fold}))
