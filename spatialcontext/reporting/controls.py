"""The controls among a report's methods, and what the comparisons with them show."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from spatialcontext.reporting.comparisons import Conclusion, reverse_conclusion
from spatialcontext.reporting.sections import Control, ReportSections
from spatialcontext.reporting.summary import Analysis, Summary, join_with_and
from spatialcontext.runs.methods import MethodResults


class ControlComparison(NamedTuple):
    """The comparison of a model with one of its controls, on one metric."""

    control_name: str
    control: Control
    conclusion: Conclusion | None  # "better" if the model is better, whichever of the two was the baseline.


def _identify_control(
    model: MethodResults, candidate: MethodResults, sections: ReportSections, task: str
) -> Control | None:
    """Return the control of `model` that `candidate` is. Both must be of `task`, with equal training set sizes."""
    if not model.training or not candidate.training:
        return None
    fold = min(model.training)
    first, second = model.training[fold], candidate.training[fold]
    if {first.task, second.task} != {task} or first.training_video_count != second.training_video_count:
        return None
    model_recipe = sections.recipe_type.from_stored(first.recipe_fields)
    candidate_recipe = sections.recipe_type.from_stored(second.recipe_fields)
    return sections.identify_control(model_recipe, candidate_recipe)


def find_control_comparisons(
    analysis: Analysis, summary: Summary, sections: ReportSections
) -> Iterator[ControlComparison]:
    """Yield the comparisons in which one method is a control of the other, judged by their recipes."""
    methods = {method.name: method for method in analysis.methods}
    for comparison in summary.comparisons:
        if (comparison.a, comparison.b) not in analysis.pairs:
            continue
        for model_name, control_name, conclusion in (
            (comparison.b, comparison.a, comparison.conclusion),
            (comparison.a, comparison.b, reverse_conclusion(comparison.conclusion)),
        ):
            if control := _identify_control(methods[model_name], methods[control_name], sections, summary.task):
                yield ControlComparison(control_name, control, conclusion)


def describe_effect(conclusions: Collection[Conclusion | None]) -> str:
    """Summarize the `conclusions` of one or more comparisons as the predicate of a sentence."""
    distinct = set(conclusions)
    qualifier = " on some but not all measures" if len(distinct) > 1 else ""
    if {"better", "worse"} <= distinct:
        return "helped on one measure and did harm on another"
    if "better" in distinct:
        return f"measurably helped{qualifier}"
    if "worse" in distinct:
        return f"measurably did harm{qualifier}"
    if "no_difference" in distinct:
        return "made no measurable difference"
    return "could not be judged on so few operations"


def describe_context_effect(subject: str, comparisons: Sequence[ControlComparison]) -> str:
    """Return a sentence on the effect of `subject` that says when the controls disagree, or "" without a control."""
    conclusions_by_control = defaultdict(list)
    for comparison in comparisons:
        if comparison.control.ablates_context:
            conclusions_by_control[comparison.control.phrase].append(comparison.conclusion)
    phrases_by_effect = defaultdict(list)
    for phrase, conclusions in conclusions_by_control.items():
        phrases_by_effect[describe_effect(conclusions)].append(phrase)
    clauses = [f"{effect} compared with {join_with_and(phrases)}" for effect, phrases in phrases_by_effect.items()]
    if not clauses:
        return ""
    disagreement = " The controls disagree, so its effect is not established." if len(clauses) > 1 else ""
    return f"{subject} {'; it '.join(clauses)}.{disagreement}"
