"""Paired significance tests between methods, and their conclusions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from spatialcontext.metrics.bootstrap import (
    MIN_VIDEOS,
    SIGNIFICANCE_LEVEL,
    Estimate,
    apply_holm_correction,
    compute_paired_t_tests,
    estimate_mean,
)
from spatialcontext.metrics.evaluator import AggregateMetric
from spatialcontext.runs.methods import MethodResults

MAX_LISTED_RARE_CLASSES = 5
Conclusion = Literal["better", "worse", "no_difference", "too_few_videos"]


@dataclass
class Comparison:
    """The score of method `b` minus that of method `a`. The field names are the keys in `results.json`."""

    a: str
    b: str
    metric: str  # JSON key of the aggregate metric.
    measure: str  # Its display name.
    difference: float
    interval: tuple[float, float]
    per_fold: list[float]
    p: float
    p_holm: float
    p_paired_t: float
    p_corrected_t: float
    verdict: str = ""  # The conclusion as a sentence.
    conclusion: Conclusion | None = None  # None if the file that it was read from lacks the key.


def reverse_conclusion(conclusion: Conclusion | None) -> Conclusion | None:
    """Return the conclusion with the two methods exchanged."""
    if conclusion == "better":
        return "worse"
    return "better" if conclusion == "worse" else conclusion


def _draw_conclusion(estimate: Estimate, p_holm: float) -> Conclusion:
    if p_holm < SIGNIFICANCE_LEVEL:
        return "better" if estimate.interval[0] > 0 else "worse"
    if estimate.rare_class_indices or math.isnan(estimate.interval[0]):
        return "too_few_videos"
    return "no_difference"


def _format_conclusion(comparison: Comparison, rare_classes: Sequence[str], is_single_model: bool) -> str:
    baseline, method, metric_name = comparison.a, comparison.b, comparison.measure
    low, high = comparison.interval
    effect = f"{comparison.difference:+.3f}, 95% interval {low:+.3f} to {high:+.3f}"
    match comparison.conclusion:
        case "too_few_videos":
            class_names = ", ".join(rare_classes[:MAX_LISTED_RARE_CLASSES])
            cause = f": {class_names} must be in at least {MIN_VIDEOS}" if rare_classes else ""
            return f"There are too few videos to compare {method} with {baseline} on {metric_name}{cause}."
        case "no_difference":
            if low > 0 or high < 0:
                effect += ", which is not significant after correction for multiple comparisons"
            return f"No measurable difference in {metric_name} between {method} and {baseline} ({effect})."
        case _:
            sentence = f"{method} is {comparison.conclusion} than {baseline} on {metric_name} ({effect})."
            if is_single_model:
                sentence += " That holds for these two models: one run each cannot show it for their methods."
            return sentence


def compare_methods(
    methods: Mapping[str, MethodResults],
    pairs: Sequence[tuple[str, str]],
    aggregate: AggregateMetric,
    classes: Sequence[str],
) -> list[Comparison]:
    """Test the difference in `aggregate` for each pair, with Holm's correction over the pairs.

    Args:
        methods: The methods that have this metric, by name. Pairs with any other method are skipped.
        pairs: (baseline, method) names.
        aggregate: The metric to compare.
        classes: The dataset's class names.
    """
    grids = {name: method.get_statistic_grid(aggregate) for name, method in methods.items()}
    estimates = {(a, b): estimate_mean(grids[b], grids[a]) for a, b in pairs if a in grids and b in grids}
    adjusted_p_values = apply_holm_correction([estimate.p_value for estimate in estimates.values()])
    comparisons = []
    for ((a, b), estimate), p_holm in zip(estimates.items(), adjusted_p_values, strict=True):
        p_paired_t, p_corrected_t = compute_paired_t_tests(estimate.per_fold)
        comparison = Comparison(
            a=a,
            b=b,
            metric=aggregate.key,
            measure=aggregate.name,
            difference=estimate.value,
            interval=(max(estimate.interval[0], -1.0), min(estimate.interval[1], 1.0)),
            per_fold=estimate.per_fold,
            p=estimate.p_value,
            p_holm=p_holm,
            p_paired_t=p_paired_t,
            p_corrected_t=p_corrected_t,
            conclusion=_draw_conclusion(estimate, p_holm),
        )
        rare_classes = [classes[aggregate.class_indices[index]] for index in estimate.rare_class_indices]
        is_single_model = len(estimate.per_fold) == 1 and min(len(methods[a].runs), len(methods[b].runs)) == 1
        comparison.verdict = _format_conclusion(comparison, rare_classes, is_single_model)
        comparisons.append(comparison)
    return comparisons
