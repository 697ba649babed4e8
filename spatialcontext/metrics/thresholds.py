"""Decision thresholds and score calibration, fitted on other cases than those that they are scored on."""

import numpy as np
from scipy.special import expit, logit

from spatialcontext.metrics.matches import ClassMatches, MatchesByFold, compute_nanmean, pool_matches
from spatialcontext.structures.boxes import Array

THRESHOLD_GRID = np.round(np.concatenate((np.arange(1, 10) / 1000, np.arange(1, 100) / 100)), 3)  # 0.001 to 0.99
# The score of a frame without a result, such as an out-of-distribution one. No threshold makes it a positive.
MISSING_SCORE = 0.0
DEFAULT_THRESHOLD = 0.5


def fit_threshold(matches: ClassMatches) -> float:
    """Return the midpoint of the score that maximizes F1 and the next lower one; 0.5 without any true positive."""
    has_score = matches.scores != MISSING_SCORE
    if not matches.true_positives[0][has_score].any():
        return DEFAULT_THRESHOLD
    candidates = matches.scores[has_score]
    best_score = candidates[matches.compute_f1(candidates).argmax()]
    next_score = matches.scores[matches.scores < best_score].max(initial=0.0)
    return float(best_score + next_score) / 2


def pool_other_folds(matches_by_fold: MatchesByFold, fold: int | None) -> list[ClassMatches]:
    """Return each class's matches pooled over all folds except `fold`, or those of `fold` if it is the only one."""
    other_folds = [fold_matches for other_fold, fold_matches in matches_by_fold.items() if other_fold != fold]
    class_matches = [fold_matches.class_matches for fold_matches in other_folds or matches_by_fold.values()]
    return [pool_matches(matches) for matches in zip(*class_matches, strict=True)]


def _split_cases(matches: ClassMatches) -> tuple[ClassMatches, ClassMatches]:
    """Return the matches of the cases with an even index, and of those with an odd one."""
    is_even = np.arange(len(matches.positive_counts)) % 2 == 0
    return matches.select_cases(is_even), matches.select_cases(~is_even)


def compute_held_out_f1(matches_by_fold: MatchesByFold, fold: int) -> float:
    """Return macro F1 at thresholds fitted on the other folds or, with a single fold, on its other half."""
    class_matches = matches_by_fold[fold].class_matches
    if len(matches_by_fold) > 1:
        splits = list(zip(class_matches, pool_other_folds(matches_by_fold, fold), strict=True))
    else:
        splits = [split for even, odd in map(_split_cases, class_matches) for split in ((even, odd), (odd, even))]
    return float(compute_nanmean([scored.compute_f1(fit_threshold(tuning)) for scored, tuning in splits]))


def apply_held_out_thresholds(matches_by_fold: MatchesByFold, fold: int) -> list[Array]:
    """Return, for each class, which predictions of `fold` reach a threshold that was fitted without their case."""
    class_matches = matches_by_fold[fold].class_matches
    if len(matches_by_fold) > 1:
        splits = zip(class_matches, pool_other_folds(matches_by_fold, fold), strict=True)
        return [scored.scores >= fit_threshold(tuning) for scored, tuning in splits]
    predicted_positives = []
    for matches in class_matches:
        even, odd = _split_cases(matches)
        thresholds = np.where(matches.case_indices % 2 == 0, fit_threshold(odd), fit_threshold(even))
        predicted_positives.append(matches.scores >= thresholds)
    return predicted_positives


def _compute_logits(scores: Array | float) -> Array:
    return logit(np.clip(scores, 1e-7, 1 - 1e-7))


def fit_calibration(matches: ClassMatches) -> tuple[float, float]:
    """Return the logit scale and shift of Platt scaling, with smoothed targets. A positive scale keeps the ranking."""
    from scipy.optimize import minimize

    has_score = matches.scores != MISSING_SCORE
    is_positive = matches.true_positives[0][has_score]
    logits = _compute_logits(matches.scores[has_score])
    positive_count, negative_count = is_positive.sum(), (~is_positive).sum()
    targets = np.where(is_positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))

    def compute_loss(parameters: Array) -> float:
        calibrated_logits = parameters[0] * logits + parameters[1]
        cross_entropy = (np.logaddexp(0, calibrated_logits) - targets * calibrated_logits).sum()
        return float(cross_entropy + 1e-3 * ((parameters - [1, 0]) ** 2).sum())

    scale, shift = minimize(compute_loss, [1.0, 0.0], bounds=[(0.01, None), (None, None)]).x
    return float(scale), float(shift)


def compute_logit_shift(threshold: float) -> float:
    """Return the logit offset that maps `threshold` to 0.5, the default threshold of transformers' pipeline."""
    return -float(_compute_logits(threshold))


def calibrate_scores(scores: Array | float, calibration: tuple[float, float]) -> Array:
    """Return `sigmoid(scale * logit(scores) + shift)`, where `calibration` is (scale, shift)."""
    scale, shift = calibration
    return expit(scale * _compute_logits(scores) + shift)
