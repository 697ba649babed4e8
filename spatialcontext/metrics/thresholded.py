"""Sensitivity, precision, specificity and balanced accuracy of thresholded predictions."""

from collections.abc import Sequence

import numpy as np

from spatialcontext.metrics.evaluator import Metric
from spatialcontext.metrics.matches import ClassMatches, MatchesByFold, MeanStatistic, Ratio, Statistic
from spatialcontext.metrics.thresholds import apply_held_out_thresholds, fit_threshold, pool_other_folds
from spatialcontext.structures.boxes import Array


def _build_statistics(matches: ClassMatches, is_predicted: Array) -> dict[str, Statistic]:
    def count_by_case(is_selected: Array) -> Array:
        return np.bincount(matches.case_indices[is_selected], minlength=len(matches.positive_counts))

    true_positive_counts = count_by_case(is_predicted & matches.true_positives[0])
    predicted_counts = count_by_case(is_predicted & matches.is_valid[0])
    negative_counts = count_by_case(matches.is_valid[0] & ~matches.true_positives[0])
    false_positive_counts = predicted_counts - true_positive_counts
    sensitivity = Ratio(true_positive_counts, matches.positive_counts, matches.positive_counts)
    specificity = Ratio(negative_counts - false_positive_counts, negative_counts, negative_counts)
    # Precision is 0 if there are positives but no predictions. If it were undefined, that failure would raise the mean.
    precision = Ratio(true_positive_counts, predicted_counts, predicted_counts + matches.positive_counts)
    return {
        "sensitivity": sensitivity,
        "precision": precision,
        "specificity": specificity,
        "balanced_accuracy": MeanStatistic((sensitivity, specificity)),
    }


def add_thresholded_statistics(
    matches_by_fold: MatchesByFold, metrics: Sequence[Metric], thresholds: Sequence[float] = ()
) -> None:
    """Set each fold's `thresholds` and `predicted_positives`, and add its thresholded statistics, in place.

    Args:
        matches_by_fold: One seed's matched predictions.
        metrics: Only the statistics with one of these metrics' keys are added.
        thresholds: One for each class. If empty, each fold's are fitted on other videos than those it scores.
    """
    metric_keys = {metric.key for metric in metrics}
    for fold, fold_matches in matches_by_fold.items():
        if thresholds:
            fold_matches.thresholds = thresholds
            pairs = zip(fold_matches.class_matches, thresholds, strict=True)
            fold_matches.predicted_positives = [matches.scores >= threshold for matches, threshold in pairs]
        else:
            fold_matches.thresholds = [fit_threshold(matches) for matches in pool_other_folds(matches_by_fold, fold)]
            fold_matches.predicted_positives = apply_held_out_thresholds(matches_by_fold, fold)
        by_class = list(
            map(_build_statistics, fold_matches.class_matches, fold_matches.predicted_positives, strict=True)
        )
        for key in metric_keys.intersection(by_class[0]):
            fold_matches.statistics[key] = [statistics[key] for statistics in by_class]
