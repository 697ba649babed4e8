"""The presence classifier's sections of a report."""

from collections.abc import Iterator, Sequence

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import FoldMatches, pool_matches
from spatialcontext.metrics.matching import mask_primary_labels
from spatialcontext.metrics.thresholds import THRESHOLD_GRID, calibrate_scores, fit_calibration, pool_other_folds
from spatialcontext.reporting.baseline import build_baseline_table
from spatialcontext.reporting.methods_paragraph import describe_initial_weights, describe_training
from spatialcontext.reporting.sections import Control, ErrorExample, ErrorKind, ReportFigure, ReportSections
from spatialcontext.reporting.summary import Analysis, Summary
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.presence.recipes import RECIPES, PresenceRecipe, build_control_recipes
from spatialcontext.visualization.tables import Table

PREVALENCE = Control(
    "ignoring the frame",
    "Ignores the frame, and scores each class by how often it occurs in training. A model that does not beat it has "
    "not been shown to learn anything.",
)
CONTROLS = {
    "prevalence": PREVALENCE,
    "prompt only": Control(
        "no image", "Gets the primary organ's name and position, but no image. Beating it shows that the image helps."
    ),
    "image only": Control(
        "the image alone",
        "Gets the image, and nothing about the primary organ. Beating it shows that the name or the position helps.",
        ablates_context=True,
    ),
    "name without position": Control(
        "only naming the organ",
        "Gets the image and the primary organ's name. Beating it shows that the position adds to the name.",
        ablates_context=True,
    ),
    "shuffled position": Control(
        "giving another frame's position",
        "Gets the image and the organ's position in another frame. Beating it shows that the true position matters.",
        ablates_context=True,
    ),
}  # By recipe name.


def find_classification_errors(frames: Sequence[Frame], fold_matches: FoldMatches) -> Iterator[ErrorExample]:
    """Yield the misclassified (frame, class) pairs. Severity is the distance from score to threshold."""
    for label, (matches, threshold) in enumerate(zip(fold_matches.class_matches, fold_matches.thresholds, strict=True)):
        for index in np.flatnonzero(matches.true_positives[0] != (matches.scores >= threshold)):
            frame = frames[matches.source_indices[index, 0]]
            score = matches.scores[index]
            is_present = matches.true_positives[0, index]
            text = (
                f"{frame.ground_truth.classes[label]} is {'present' if is_present else 'absent'}, and its raw score is "
                f"{score:.2f} against a raw threshold of {threshold:.2f}"
            )
            targets = frame.ground_truth.take(frame.ground_truth.labels == label)
            kind = ErrorKind.MISS if is_present else ErrorKind.SPURIOUS
            yield ErrorExample(kind, label, abs(score - threshold), frame, text, targets, Findings())


def plot_calibration(method: MethodResults) -> Iterator[ReportFigure]:
    """Plot the first seed's reliability diagram, before and after calibration on the other folds."""
    from spatialcontext.reporting.figures import plot_reliability

    run = method.runs[0]
    pooled = pool_matches([matches for fold_matches in run.values() for matches in fold_matches.class_matches])
    curves = {"raw scores": (pooled.scores, pooled.true_positives[0])}
    if len(run) > 1:
        scores, true_positives = [], []
        for fold, fold_matches in run.items():
            for matches, other_folds in zip(fold_matches.class_matches, pool_other_folds(run, fold), strict=True):
                scores.append(calibrate_scores(matches.scores, fit_calibration(other_folds)))
                true_positives.append(matches.true_positives[0])
        curves["calibrated on the other folds"] = (np.concatenate(scores), np.concatenate(true_positives))
    return plot_reliability(method.name, curves)


def _plot_threshold_sweep(summary: Summary) -> ReportFigure:
    from spatialcontext.visualization.drawing import get_color
    from spatialcontext.visualization.plots import create_plot

    with create_plot(panel_size=(7, 3)) as plot:
        axes = plot.axes[0]
        lines = []
        for index, scores in enumerate(summary.systems.values()):
            lines += axes.plot(THRESHOLD_GRID, np.array(scores["f1_sweep"]["f1"], float), color=get_color(index))
        axes.set(xlabel="threshold", ylabel="F1", ylim=(0, 1))
        plot.add_legend(lines, list(summary.systems))
    return ReportFigure("Threshold sweep", "One threshold on the raw scores of all classes, from 0.001 to 0.99.", plot)


class PresenceReportSections(ReportSections[PresenceRecipe]):
    title = "Classifier"
    recipe_type = PresenceRecipe
    prediction_verb = "recognized"
    context_subject = "Telling the model where the primary organ lies"
    is_classification = True
    metric_explanation = (
        "AP and F1 range from 0 to 1, and higher is better. The primary organ is excluded. F1 is the mean over classes."
        " Optimal F1 tunes its threshold on the scored frames, as the paper does, and is therefore optimistic; held-out"
        " F1 tunes a threshold for each class on other frames."
    )

    def find_errors(self, frames: Sequence[Frame], fold_matches: FoldMatches) -> Iterator[ErrorExample]:
        return find_classification_errors(frames, fold_matches)

    def identify_control(self, recipe: PresenceRecipe, candidate: PresenceRecipe) -> Control | None:
        is_control = recipe.name not in CONTROLS and candidate in build_control_recipes(recipe)
        return CONTROLS[candidate.name] if is_control else None

    def describe_untested_context(self, analysis: Analysis) -> str:
        return f"{self.context_subject} was not tested here."

    def describe_method(self, recipe: PresenceRecipe, method: MethodResults, analysis: Analysis) -> str:
        training = next(iter(method.training.values()))
        if recipe.name in CONTROLS:
            return f"The classifier was the control '{recipe.name}' of SpatialContext [@martignano_spatialcontext]."
        if recipe.name not in RECIPES:
            return f"The classifier was the baseline '{recipe.name}' on {describe_initial_weights(training)}."
        deviations = ["frames were resized without cropping", "embeddings were standardized"]
        if "BiomedCLIP" not in (training.init_checkpoint or ""):
            deviations.append("its encoders were not BiomedCLIP's")
        if recipe.uses_patches:
            has_prior = any(fold.prior for fold in method.training.values())
            pooling = "where a Gaussian prior expects each class" if has_prior else "uniformly"
            deviations.append(f"patches were also scored, and pooled {pooling}")
        if recipe.fine_prompts:
            deviations.append("prompts also gave the organ's size and shape")
        return (
            "The classifier was SpatialContext [@martignano_spatialcontext], with frozen encoders of the frame and of "
            "a prompt that gives the location of the annotated primary organ, which was excluded from the scores. It "
            f"departs from that paper in that {'; '.join(deviations)}. {describe_training(recipe, training)}"
        )

    def get_scored_labels(self, frames: Sequence[Frame]) -> Array:
        return mask_primary_labels(frames)

    def build_tables(self, analysis: Analysis, summary: Summary) -> list[Table]:
        return [build_baseline_table(analysis, summary)]

    def build_figures(self, analysis: Analysis, summary: Summary) -> Iterator[ReportFigure]:
        yield from plot_calibration(analysis.methods[0])
        yield _plot_threshold_sweep(summary)
