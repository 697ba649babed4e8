"""Confidence intervals and significance tests for scores that are means over classes and folds.

They come from a paired bootstrap, which resamples the cases within each fold, and the seeds, identically for both
methods. Two sources of variance are not visible to it, and are handled separately:

- Run-to-run variance of training, which all cases of a fold share. The variance between folds includes it, so with one
  seed the interval is never narrower than Student's interval over the folds.
- A class that occurs in very few cases. Its variance cannot be estimated, so the interval allows it any score.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy import special

from spatialcontext.metrics.matches import Statistic, compute_nanmean, compute_value
from spatialcontext.structures.boxes import Array

MAX_RESAMPLES = 2000
MIN_RESAMPLES = 250  # For folds of thousands of cases. The standard error is then still accurate to 5%.
MAX_WEIGHT_COUNT = 2_000_000  # Resamples times cases.
SIGNIFICANCE_LEVEL = 0.05
MIN_VIDEOS = 3  # A class in fewer scored cases is too rare to measure.

StatisticGrid = Sequence[Sequence[Sequence[Statistic]]]  # One method's statistics, indexed by fold, seed and class.
_RESAMPLE_CACHE: WeakKeyDictionary[Statistic, Array] = WeakKeyDictionary()


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float]  # 95%; NaN if there are too few cases.
    p_value: float  # Two-sided, against 0.
    per_fold: list[float]
    rare_class_indices: list[int]  # Indices into the grid's classes, of those in fewer than `MIN_VIDEOS` cases.


class _StandardError(NamedTuple):
    value: float
    degrees_of_freedom: float


@lru_cache(maxsize=16)
def _draw_weights(item_count: int, resample_count: int, seed: int) -> Array:
    """Return bootstrap weights of shape (resample_count, item_count), with a mean of 1 in each row.

    Drawing `item_count - 1` items makes the variance unbiased (Rao and Wu, 1988).
    """
    draw_count = max(1, item_count - 1)
    draws = np.random.default_rng((seed, item_count)).integers(item_count, size=(resample_count, draw_count))
    flat_indices = (draws + item_count * np.arange(resample_count)[:, None]).ravel()
    counts = np.bincount(flat_indices, minlength=resample_count * item_count).reshape(resample_count, item_count)
    return np.asfortranarray(counts * (item_count / draw_count), np.float32)


def _resample_statistic(statistic: Statistic, fold_index: int, resample_count: int) -> Array:
    """Return the observed value followed by the resampled ones. Cached, because each aggregate and pair reuses them."""
    if len(_RESAMPLE_CACHE.get(statistic, ())) != resample_count + 1:
        case_weights = _draw_weights(len(statistic.support), resample_count, 2 * fold_index)
        resampled_values = statistic.compute_weighted(case_weights)
        _RESAMPLE_CACHE[statistic] = np.concatenate(([compute_value(statistic)], resampled_values))
    return _RESAMPLE_CACHE[statistic]


def _resample_grid(grid: StatisticGrid, resample_count: int) -> Array:
    """Return means over seeds, of shape (fold_count, class_count, 1 + resample_count), the observed values first.

    Seeds are paired too, because methods that train with the same seed have correlated errors.
    """
    fold_values = []
    for fold_index, seeds in enumerate(grid):
        seed_weights = _draw_weights(len(seeds), resample_count, 2 * fold_index + 1)
        seed_weights = np.concatenate((np.ones((1, len(seeds))), seed_weights))
        values = [[_resample_statistic(statistic, fold_index, resample_count) for statistic in seed] for seed in seeds]
        fold_values.append((np.array(values) * seed_weights.T[:, None]).mean(0))
    return np.array(fold_values)


def _compute_bootstrap_error(values: Array, cell_weights: Array, case_counts: Array, max_dof: float) -> _StandardError:
    """Return the weighted mean's standard error, with Satterthwaite's degrees of freedom up to `max_dof`."""
    deviations = np.nan_to_num(values[..., 1:] - values[..., :1]) * cell_weights[..., None]
    # A class is undefined in resamples that lack it, and the others underestimate its variance, so it is inflated.
    is_ever_missing = np.isnan(values[..., 1:]).any(-1)
    deviations *= np.where(is_ever_missing, case_counts / (case_counts - 1).clip(min=1), 1)[..., None] ** 0.75
    class_variances = deviations.sum(0).var(-1)
    class_dofs = (case_counts - 1).clip(min=0).sum(0).clip(min=1)
    dof = class_variances.sum() ** 2 / (class_variances**2 / class_dofs).sum() if class_variances.any() else max_dof
    return _StandardError(float(deviations.sum((0, 1)).std(ddof=1)), min(dof, max_dof))


def _compute_standard_errors(
    values: Array, cell_weights: Array, case_counts: Array, total_case_count: int, seed_count: int
) -> list[_StandardError]:
    """Return the bootstrap's standard error and that over folds, each only if it applies.

    Args:
        values: The result of `_resample_grid`.
        cell_weights: (fold_count, class_count) weight of each value in the overall mean.
        case_counts: (fold_count, class_count) number of cases that contain the class.
        total_case_count: The number of cases in all folds.
        seed_count: The number of seeds of the method that has fewer.
    """
    is_fold_used = cell_weights.sum(1) > 0
    fold_count = int(is_fold_used.sum())
    errors = []
    if total_case_count > len(values):
        max_dof = min(total_case_count - len(values), fold_count * (seed_count - 1) or total_case_count)
        errors.append(_compute_bootstrap_error(values, cell_weights, case_counts, max_dof))
    has_single_case_cell = (case_counts[cell_weights > 0] < 2).any()
    if fold_count > 1 and (seed_count == 1 or has_single_case_cell):
        fold_means = np.nansum(values[..., 0] * cell_weights, 1)[is_fold_used] / cell_weights.sum(1)[is_fold_used]
        fold_error = cell_weights.sum() * fold_means.std(ddof=1) / math.sqrt(fold_count)
        errors.append(_StandardError(float(fold_error), fold_count - 1))
    return errors


def estimate_mean(
    grid: StatisticGrid,
    baseline: StatisticGrid | None = None,
    max_resamples: int = MAX_RESAMPLES,
    is_bounded: bool = True,
) -> Estimate:
    """Estimate the mean score over folds, seeds and classes, minus that of `baseline` if it is given.

    Of the standard errors that apply, the one with the widest interval is used. Unless the score `is_bounded` by
    0 and 1, a rare class leaves the mean without an interval.
    """
    case_counts = np.array([[(statistic.support > 0).sum() for statistic in seeds[0]] for seeds in grid])
    total_case_count = sum(len(seeds[0][0].support) for seeds in grid)
    resample_count = min(max_resamples, max(MIN_RESAMPLES, MAX_WEIGHT_COUNT // total_case_count))
    values = _resample_grid(grid, resample_count)
    seed_count = len(grid[0])
    if baseline:
        values = values - _resample_grid(baseline, resample_count)
        seed_count = min(seed_count, len(baseline[0]))
    per_fold = compute_nanmean(values[..., 0], 1)
    mean = float(compute_nanmean(per_fold))

    is_defined = ~np.isnan(values[..., 0])
    cell_weights = is_defined / is_defined.sum(1, keepdims=True).clip(min=1) / max(1, is_defined.any(1).sum())
    is_rare = is_defined.any(0) & (case_counts.sum(0) < MIN_VIDEOS)
    rare_class_indices = np.flatnonzero(is_rare).tolist()
    measured_weights = cell_weights * ~is_rare
    errors = []
    if measured_weights.any() and (is_bounded or not rare_class_indices):
        errors = _compute_standard_errors(values, measured_weights, case_counts, total_case_count, seed_count)
    if not errors:
        return Estimate(mean, (math.nan, math.nan), math.nan, per_fold.tolist(), rare_class_indices)

    center = float(np.nansum(values[..., 0] * measured_weights))
    # A rare class may have any score in [0, 1], and any difference in [-1, 1].
    rare_weight = float((cell_weights * is_rare).sum())
    half_width = max(error * special.stdtrit(dof, 1 - SIGNIFICANCE_LEVEL / 2) for error, dof in errors)
    interval = (center - half_width - (rare_weight if baseline else 0), center + half_width + rare_weight)
    distance_from_zero = max(0.0, abs(center) - rare_weight)
    p_value = max(2 * special.stdtr(dof, -distance_from_zero / max(error, 1e-12)) for error, dof in errors)
    return Estimate(mean, interval, float(p_value), per_fold.tolist(), rare_class_indices)


def compute_paired_t_tests(fold_differences: Sequence[float]) -> tuple[float, float]:
    """Return the p-value of the GSP paper's one-sided paired t-test, and that corrected for overlapping training sets.

    The correction (Nadeau and Bengio, 2003) increases the variance by the ratio of held-out to training data.
    """
    differences = np.array([difference for difference in fold_differences if not math.isnan(difference)])
    fold_count = len(differences)
    if fold_count < 2 or not differences.std():
        return math.nan, math.nan
    standard_errors = differences.std(ddof=1) * np.sqrt([1 / fold_count, 1 / fold_count + 1 / (fold_count - 1)])
    p_value, corrected_p_value = special.stdtr(fold_count - 1, -differences.mean() / standard_errors)
    return float(p_value), float(corrected_p_value)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return Holm's step-down adjusted p-values. NaN stays NaN, and does not count as a test."""
    adjusted = list(p_values)
    indices = [index for index, p_value in enumerate(p_values) if not math.isnan(p_value)]
    running_max = 0.0
    for rank, index in enumerate(sorted(indices, key=lambda index: p_values[index])):
        running_max = max(running_max, (len(indices) - rank) * p_values[index])
        adjusted[index] = min(1.0, running_max)
    return adjusted
