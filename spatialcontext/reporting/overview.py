"""The report's non-technical overview, and its glossary."""

from collections.abc import Sequence

from spatialcontext.data.dataset import UNKNOWN
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.reporting.baseline import compute_baseline_precisions
from spatialcontext.reporting.controls import ControlComparison, describe_context_effect, describe_effect
from spatialcontext.reporting.sections import ReportSections
from spatialcontext.reporting.summary import Analysis, Summary, count_total_misses, get_scored_classes, join_with_and
from spatialcontext.runs.methods import MethodResults

MAX_LISTED_CLASSES = 6
MAX_RELIABLE_INTERVAL_WIDTH = 0.4
PARENT_RUN_NAME = "the run that it extends"
GLOSSARY = {
    "Fold": "The operations are split into groups. Each is scored by a model that trained on the others.",
    "Seed": "The random state of a training run. Another seed gives a slightly different model.",
    "95% interval": "The range in which the score would likely lie on many more such operations.",
    "Threshold": "The lowest score that counts as a positive prediction. It is chosen without the scored operations.",
    "Sensitivity": "The fraction of the annotated positives that the model finds; also called recall.",
    "Precision": "The fraction of the model's positive predictions that are correct; 0 if it finds nothing.",
    "Anchor": "A large structure that is usually in view. A dependent one is smaller, and found relative to it.",
    "GSP": "The Gaussian spatial prior: the expected position of each dependent structure relative to the anchors.",
    "λ": "The strength of that prior. At 0 it is off.",
    "Primary organ": "The one structure whose position the classifier is given. It is not scored in that frame.",
    "Recipe": "A named choice of network and training schedule. Only “paper” is the published one.",
    "Teacher": "The model that labelled additional frames for a student to train on. It is usually larger.",
    "n/a": "Undefined: there were no annotated positives, or too few videos.",
}


def _format_class_name(name: str) -> str:
    return name.replace("_", " ")


def _select_listed_classes(scores: Scores) -> list[str]:
    """Return the scored classes by decreasing sensitivity. Of many, only the best and the worst are kept."""
    names = sorted(get_scored_classes(scores), key=lambda name: -scores["per_class"][name]["sensitivity"])
    if len(names) > MAX_LISTED_CLASSES:
        del names[MAX_LISTED_CLASSES // 2 : -MAX_LISTED_CLASSES // 2]
    return names


def _describe_sensitivity(subject: str, scores: Scores, analysis: Analysis, sections: ReportSections) -> str:
    names = _select_listed_classes(scores)
    rates = [f"{_format_class_name(name)} {scores['per_class'][name]['sensitivity']:.0%}" for name in names]
    class_count = len(get_scored_classes(scores))
    sentence = (
        f"{subject} {sections.prediction_verb} each {sections.class_noun} this often when it was there: "
        f"{join_with_and(rates)}"
    )
    if class_count > len(names):
        sentence += f" (the best and the worst of {class_count})"
    if sections.is_classification:
        sentence += ", against 100% for always answering yes"
    low, high = scores["intervals"][analysis.compared_metrics[0].key]
    if low is None or high - low > MAX_RELIABLE_INTERVAL_WIDTH:
        sentence += ", but these are too few operations to rely on"
    return f"{sentence}."


def _describe_precision(scores: Scores, analysis: Analysis, sections: ReportSections) -> str:
    class_scores = scores["per_class"]
    names = _select_listed_classes(scores)
    rates = [f"{_format_class_name(name)} {class_scores[name]['precision']:.0%}" for name in names]
    if sections.is_classification:
        baselines = compute_baseline_precisions(analysis)
        rates = [f"{rate} (always yes: {baselines[name]:.0%})" for rate, name in zip(rates, names, strict=True)]
    sentence = f"Its positive predictions were correct this often: {join_with_and(rates)}"
    key = analysis.compared_metrics[0].metric.key
    ranked_classes = [name for name in get_scored_classes(scores) if class_scores[name][key] is not None]
    if len(ranked_classes) > 1:
        weakest_class = min(ranked_classes, key=lambda name: class_scores[name][key])
        sentence += f"; counting both kinds of error, it is weakest on {_format_class_name(weakest_class)}"
    return f"{sentence}."


def _describe_total_misses(method: MethodResults, analysis: Analysis, sections: ReportSections) -> str:
    counts = count_total_misses(method, analysis.dataset.classes)
    if not counts:
        return ""
    model_count = len(method.runs) * len(analysis.folds)
    misses = [
        f"no {_format_class_name(name)} at all" + (f" in {counts[name]}" if model_count > 1 else "")
        for name in sorted(counts, key=lambda name: -counts[name])[:MAX_LISTED_CLASSES]
    ]
    if len(counts) > len(misses):
        misses.append(f"none of {len(counts) - len(misses)} more")
    clause = f"{sections.prediction_verb} {join_with_and(misses)}"
    if model_count == 1:
        return f"It {clause}."
    return f"It was trained and tested {model_count} times, and {clause} of them, which counts as 0% in both figures."


def _describe_method(method: MethodResults, analysis: Analysis, summary: Summary, sections: ReportSections) -> str:
    scores = summary.systems[method.name]
    held_out = " that it never trained on" if scores["held_out"] else ""
    name = "the model" if analysis.featured_count == 1 else f"“{method.name}”"
    scope = f"On {summary.frames} frames of {summary.videos} operation(s){held_out}"
    if not get_scored_classes(scores):
        return f"{scope}, there was nothing for {name} to find."
    sentences = [
        _describe_sensitivity(f"{scope}, {name}", scores, analysis, sections),
        _describe_precision(scores, analysis, sections),
        _describe_total_misses(method, analysis, sections),
    ]
    return " ".join(filter(None, sentences))


def _describe_frame_counts(analysis: Analysis, summary: Summary, sections: ReportSections) -> str:
    """Return a sentence on the listed classes that are scored on only some of the frames, if there are any."""
    frame_counts = (sections.get_scored_labels(analysis.held_out_frames) != UNKNOWN).sum(0).tolist()
    counts_by_class = dict(zip(summary.classes, frame_counts, strict=True))
    counts = [
        f"{_format_class_name(name)} on {counts_by_class[name]}"
        for name in _select_listed_classes(summary.primary_scores)
        if counts_by_class[name] < summary.frames
    ]
    if not counts:
        return ""
    return f"Not every {sections.class_noun} is scored on all {summary.frames} frames: {join_with_and(counts)}."


def _describe_distillation(method: MethodResults, control_comparisons: Sequence[ControlComparison]) -> str:
    if not any(fold.distillation for fold in method.training.values()):
        return ""
    sentence = "It is a student: it also learned from frames that another model, its teacher, had labelled"
    if conclusions := [item.conclusion for item in control_comparisons if not item.control.ablates_context]:
        sentence += f", which {describe_effect(conclusions)} compared with the human labels alone"
    return f"{sentence}."


def format_overview(
    analysis: Analysis, summary: Summary, sections: ReportSections, control_comparisons: Sequence[ControlComparison]
) -> list[str]:
    """Return a paragraph on each featured method and one on the comparisons, for a clinician: no technical term.

    Each percentage is a cell of a table in the report.
    """
    paragraphs = [_describe_method(method, analysis, summary, sections) for method in analysis.featured_methods]
    sentences = [
        _describe_distillation(analysis.methods[0], control_comparisons) if analysis.featured_count == 1 else "",
        _describe_frame_counts(analysis, summary, sections),
        describe_context_effect(sections.context_subject, control_comparisons)
        or sections.describe_untested_context(analysis),
    ]
    if conclusions := [comparison.conclusion for comparison in summary.comparisons if comparison.a == PARENT_RUN_NAME]:
        sentences.append(f"The new annotations {describe_effect(conclusions)}.")
    sentences.append(sections.overview_note)
    return list(filter(None, [*paragraphs, " ".join(filter(None, sentences))]))


def select_glossary_terms(text: str) -> dict[str, str]:
    """Return the glossary entries whose term occurs in `text`."""
    return {term: definition for term, definition in GLOSSARY.items() if term.lower() in text.lower()}
