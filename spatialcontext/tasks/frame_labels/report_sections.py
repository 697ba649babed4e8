"""The frame-label classifier's sections of a report."""

from collections.abc import Iterable, Sequence

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import FoldMatches
from spatialcontext.reporting.baseline import build_baseline_table
from spatialcontext.reporting.methods_paragraph import describe_training
from spatialcontext.reporting.sections import Control, ErrorExample, ReportFigure, ReportSections
from spatialcontext.reporting.summary import Analysis, Summary
from spatialcontext.runs.methods import MethodResults
from spatialcontext.tasks.frame_labels.evaluator import compute_agreement
from spatialcontext.tasks.frame_labels.recipes import FrameLabelRecipe, build_control_recipes
from spatialcontext.tasks.presence.report_sections import PREVALENCE, find_classification_errors, plot_calibration
from spatialcontext.visualization.tables import Table, format_number

CONTROLS = {
    "prevalence": PREVALENCE,
    "image only": Control(
        "the image alone",
        "Gets the image, but not the detector's masks. Beating it shows that the masks help.",
        ablates_context=True,
    ),
    "outlines only": Control(
        "the masks alone",
        "Gets the scores and areas of the detector's masks, but no image. Beating it shows that the image helps.",
    ),
}  # By recipe name.


def _build_agreement_table(analysis: Analysis) -> Table:
    rows = []
    run = analysis.methods[0].runs[0]
    for label, name in enumerate(analysis.dataset.classes):
        rater_labels, predicted_positives = [], []
        for fold, frames in analysis.frames_by_fold.items():
            frame_indices = run[fold].class_matches[label].source_indices[:, 0]
            rater_labels += [frames[index].rater_labels[name] for index in frame_indices]
            predicted_positives += run[fold].predicted_positives[label].tolist()
        frame_count, *kappas = compute_agreement(rater_labels, predicted_positives)
        if frame_count:
            rows.append([name, str(frame_count), *map(format_number, kappas)])
    caption = (
        "Kappa is 0 for chance agreement and 1 for full agreement. A model that is as good as a rater agrees with the "
        "raters as well as they do with each other. Frames with a tied vote are excluded."
    )
    return Table("agreement", "Agreement", ["Label", "Frames", "Rater with rater", "Model with rater"], rows, caption)


class FrameLabelReportSections(ReportSections[FrameLabelRecipe]):
    title = "Frame label"
    recipe_type = FrameLabelRecipe
    class_noun = "label"
    prediction_verb = "recognized"
    context_subject = "Giving the model the detector's masks"
    is_classification = True
    overview_note = "It is a research result, and not for clinical decisions."
    metric_explanation = (
        "The ground truth is the raters' majority vote. AP measures how well frames are ranked; its chance level is"
        " about the fraction of frames with the label. Balanced accuracy is the mean of sensitivity and specificity;"
        " its chance level is 0.5. This model is not for clinical decisions."
    )

    def find_errors(self, frames: Sequence[Frame], fold_matches: FoldMatches) -> Iterable[ErrorExample]:
        return find_classification_errors(frames, fold_matches)

    def identify_control(self, recipe: FrameLabelRecipe, candidate: FrameLabelRecipe) -> Control | None:
        is_control = recipe.name not in CONTROLS and candidate in build_control_recipes(recipe)
        return CONTROLS[candidate.name] if is_control else None

    def describe_method(self, recipe: FrameLabelRecipe, method: MethodResults, analysis: Analysis) -> str:
        if recipe.name in CONTROLS:
            return f"The classifier was the control '{recipe.name}' of SpatialContext [@martignano_spatialcontext]."
        mask_features = " and within each mask predicted by that fold's detector, with the masks' areas and scores"
        sentences = [
            "The classifier was SpatialContext [@martignano_spatialcontext] with a different head from that paper's, "
            f"and no text prompt: logistic regression with an L2 penalty of {recipe.penalty:g} on a frozen encoder's "
            f"patch features, averaged over the frame{mask_features if recipe.context else ''}."
        ]
        if any(len(labels) > 1 for frame in analysis.dataset.frames for labels in frame.rater_labels.values()):
            sentences.append(
                "Its target was the fraction of positive ratings, and it was scored against the raters' majority "
                "vote, excluding any ties."
            )
        return " ".join([*sentences, describe_training(recipe, next(iter(method.training.values())))])

    def build_tables(self, analysis: Analysis, summary: Summary) -> Iterable[Table]:
        return [build_baseline_table(analysis, summary), _build_agreement_table(analysis)]

    def build_figures(self, analysis: Analysis, summary: Summary) -> Iterable[ReportFigure]:
        return plot_calibration(analysis.methods[0])
