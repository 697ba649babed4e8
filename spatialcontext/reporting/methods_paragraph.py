"""A paragraph for a paper's methods section, generated from the run's settings, with its references."""

import math

from spatialcontext.metrics.bootstrap import MAX_RESAMPLES
from spatialcontext.reporting.references import PACKAGE_VERSION
from spatialcontext.reporting.sections import ReportSections
from spatialcontext.reporting.summary import Analysis, Summary, join_with_and
from spatialcontext.runs.methods import MethodResults, TrainingInfo
from spatialcontext.training.recipes import BaseRecipe, Recipe

_OPTIMIZER_NAMES = {"adamw": "AdamW", "sgd": "SGD"}


def describe_initial_weights(training: TrainingInfo) -> str:
    """Return the names of the initial checkpoints, with a citation marker for one that has a reference."""
    names = dict.fromkeys((training.init_checkpoint or "random weights").split(" + "))
    return join_with_and([f"{name} [@oquab2023dinov2]" if "dinov2" in name else name for name in names])


def describe_training(recipe: BaseRecipe, training: TrainingInfo) -> str:
    """Return a sentence on the initial weights, the input size and, for a `Recipe`, the optimizer's settings."""
    sentence = f"Under the recipe '{recipe.name}', it was initialized from {describe_initial_weights(training)}"
    sentence += " and trained"
    if training.input_size is not None:
        sentence += " on frames of {}x{} pixels".format(*training.input_size)
    if training.inference_passes:
        sentence += f" ({training.inference_passes})"
    if isinstance(recipe, Recipe):
        step_limit = f", or at most {recipe.max_steps} steps," if recipe.max_steps else ""
        sentence += (
            f" for {recipe.epochs} epochs{step_limit} with {_OPTIMIZER_NAMES[recipe.optimizer]} (batch size "
            f"{recipe.batch_size}, learning rate {recipe.learning_rate:g}, {recipe.decay} decay, weight decay "
            f"{recipe.weight_decay:g})"
        )
    return f"{sentence}."


def _describe_model(method: MethodResults, analysis: Analysis, sections: ReportSections) -> str:
    training = next(iter(method.training.values()), None)
    # `compare` can score a detector as a classifier, and the classifier's sections cannot describe that model.
    if training is None or training.task != analysis.evaluator.task:
        return ""
    text = sections.describe_method(sections.recipe_type.from_stored(training.recipe_fields), method, analysis)
    return text if analysis.featured_count == 1 else f"{method.name}: {text}"


def _describe_protocol(analysis: Analysis, summary: Summary) -> str:
    dataset = analysis.dataset
    primary = analysis.methods[0]
    data = f"{summary.frames} {'synthetic ' if dataset.synthetic else ''}frames of {summary.videos} videos"
    if primary.thresholds:
        return f"A trained model was evaluated on {data}, at the thresholds saved in its checkpoint."
    if dataset.independent:
        grouping = "with frames treated as independent"
    else:
        grouping = "by patient" if any(frame.patient for frame in dataset.frames) else "by video"
    seeds = f" and {len(primary.runs)} seeds" if len(primary.runs) > 1 else ""
    if len(summary.folds) == 1:
        return (
            f"Scores are on {data}, in one split {grouping}{seeds}. Each half of the videos was scored at thresholds "
            "chosen on the other half."
        )
    return (
        f"Scores are means over {len(summary.folds)} cross-validation folds {grouping}{seeds}, on {data}. Each fold's "
        "thresholds were chosen on the other folds' predictions."
    )


def _describe_statistics(analysis: Analysis, summary: Summary) -> list[str]:
    """Return sentences on the intervals and the tests, each only if one was computed."""
    sentences = []
    if any(low is not None for scores in summary.systems.values() for low, _ in scores["intervals"].values()):
        seed_counts = {len(method.runs) for method in analysis.methods}
        units = "videos and seeds" if max(seed_counts) > 1 else "videos"
        sentence = f"The 95% intervals come from a bootstrap over {units} with up to {MAX_RESAMPLES} resamples"
        if 1 in seed_counts and len(summary.folds) > 1:
            sentence += "; with one seed, they are never narrower than Student's interval over the folds"
        sentences.append(f"{sentence}.")
    tested_metrics = [comparison.metric for comparison in summary.comparisons if not math.isnan(comparison.p)]
    if tested_metrics:
        has_correction = len(set(tested_metrics)) < len(tested_metrics)
        correction = ", with Holm's correction for each metric" if has_correction else ""
        sentences.append(f"Differences were tested by the same bootstrap, paired{correction}.")
    return sentences


def format_methods_paragraph(analysis: Analysis, summary: Summary, sections: ReportSections) -> str:
    """Describe the featured methods, the evaluation protocol and the statistical tests, with citation markers."""
    sentences = [_describe_model(method, analysis, sections) for method in analysis.featured_methods]
    sentences.append(_describe_protocol(analysis, summary))
    if not all(method.is_held_out for method in analysis.featured_methods):
        sentences.append("It was not established that the scored videos were absent from the training data.")
    sentences += _describe_statistics(analysis, summary)
    training = next(iter(analysis.methods[0].training.values()), None)
    if training and training.versions:
        libraries = join_with_and([f"{name} {version}" for name, version in training.versions.items()])
        sentences.append(f"Training used {libraries} ({training.hardware}).")
    sentences.append(f"The analysis used spatialcontext {PACKAGE_VERSION} [@spatialcontext].")
    return " ".join(filter(None, sentences))
