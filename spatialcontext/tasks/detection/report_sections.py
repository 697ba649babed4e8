"""The detector's sections of a report."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from spatialcontext.data.dataset import UNKNOWN, Frame
from spatialcontext.metrics.bootstrap import estimate_mean
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.matches import FoldMatches, Ratio, compute_nanmean, compute_value
from spatialcontext.reporting.sections import Control, ErrorExample, ReportFigure, ReportSections
from spatialcontext.reporting.summary import Analysis, Summary
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures.boxes import Array
from spatialcontext.tasks.detection.error_examples import find_class_errors, shift_scores
from spatialcontext.tasks.detection.methods_paragraph import describe_detector
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.visualization.tables import Table, format_interval, format_number

MAX_CONFUSION_ROWS = 12
NO_PRIOR = Control(
    "no prior", "Trained without the prior. Beating it shows that the prior helps.", ablates_context=True
)
SHUFFLED_PRIOR = Control(
    "a prior that points the wrong way",
    "Trained with each expected position rotated about its anchor. Beating it shows that the true positions matter.",
    ablates_context=True,
)
HUMAN_LABELS = Control(
    "the human labels alone",
    "The same model and number of steps, without model-labelled frames. Beating it shows that distillation helps.",
)


def _get_confusion_rate(fold_matches: FoldMatches, pair: tuple[int, int]) -> Ratio:
    """Return how often the class `pair[0]` is predicted on the class `pair[1]`, which may be never."""
    frame_counts = fold_matches.statistics["pointing"][pair[0]].support
    return fold_matches.confusions.get(pair) or Ratio(0 * frame_counts, frame_counts, frame_counts)


def _build_confusion_table(method: MethodResults, classes: Sequence[str]) -> Table:
    pairs = sorted({pair for run in method.runs for fold_matches in run.values() for pair in fold_matches.confusions})
    grids = {
        pair: [[[_get_confusion_rate(run[fold], pair)] for run in method.runs] for fold in method.runs[0]]
        for pair in pairs
    }
    rates = {pair: compute_nanmean([compute_value(seed[0]) for fold in grids[pair] for seed in fold]) for pair in pairs}
    rows = []
    for pair in sorted(pairs, key=lambda pair: -rates[pair])[:MAX_CONFUSION_ROWS]:
        interval = np.clip(estimate_mean(grids[pair]).interval, 0, 1).tolist()
        rows.append([classes[pair[0]], classes[pair[1]], format_number(rates[pair]), format_interval(interval)])
    header = ["Structure", "Predicted on", "Fraction", "95% interval"]
    caption = "Of the frames with a structure, the fraction in which its top-scoring mask lies on another structure."
    return Table("confusions", "Confusions", header, rows, caption, key_column_count=2)


def _get_scores_by_strength(summary: Summary) -> dict[float, Scores]:
    """Return the scores of the methods that differ only in λ, by increasing λ."""
    sweep_scores = [summary.systems[name] for name in summary.sweep]
    return dict(sorted((scores["prior_strength"], scores) for scores in sweep_scores))


def _build_strength_table(summary: Summary) -> Table:
    rows = []
    for strength, scores in _get_scores_by_strength(summary).items():
        anchor_ap_50 = compute_nanmean([scores["per_class"][name]["ap_50"] for name in summary.anchors])
        means = [scores[key] for key in ("dependent_ap", "dependent_ap_50", "map", "map_50")]
        rows.append([f"{strength:g}", format_number(anchor_ap_50), *map(format_number, means)])
    header = ["λ", "Anchor AP50", "Dependent AP", "Dependent AP50", "mAP", "mAP50"]
    caption = "Means over folds. The best row is optimistic, because it is selected on these folds."
    return Table("strength", "Prior strength", header, rows, caption)


class DetectionReportSections(ReportSections[DetectorRecipe]):
    title = "Detector"
    recipe_type = DetectorRecipe
    overview_note = "A structure counts as found only if its box overlaps the annotated one by half."
    context_subject = "The spatial prior, which tells the model where small structures usually lie beside large ones,"
    metric_explanation = (
        "Except for HD95, scores range from 0 to 1, and higher is better. AP50 counts a box as correct if its"
        " intersection over union (IoU) with the ground truth is at least 0.5; AP averages over the IoU thresholds from"
        " 0.5 to 0.95. Mask AP is the same for masks, and pointing is how often the center of the top-scoring mask lies"
        " on the correct structure. The other mask metrics use the masks that reach the model's thresholds. Dice and"
        " IoU are their overlap with the ground truth, pooled over all pixels of a fold. Surface Dice is the fraction"
        " of both boundaries that lies within 1% of the frame's diagonal of the other boundary. HD95 is the 95th"
        " percentile of the distance between the boundaries, in pixels; lower is better. Those two are means over the"
        " frames in which the class is annotated or predicted. If it is only one of the two, surface Dice is 0 and HD95"
        " is the frame's diagonal."
    )

    def find_errors(self, frames: Sequence[Frame], fold_matches: FoldMatches) -> Iterator[ErrorExample]:
        for label in range(len(fold_matches.class_matches)):
            yield from find_class_errors(frames, fold_matches, label)

    def identify_control(self, recipe: DetectorRecipe, candidate: DetectorRecipe) -> Control | None:
        if recipe.distilled and candidate == recipe.replace_fields(distilled=False):
            return HUMAN_LABELS
        restored = candidate.replace_fields(prior_strength=recipe.prior_strength, shuffled_prior=False)
        if not recipe.prior_strength or not restored.is_equivalent(recipe):
            return None
        if not candidate.prior_strength:
            return NO_PRIOR
        return SHUFFLED_PRIOR if candidate.shuffled_prior else None

    def describe_untested_context(self, analysis: Analysis) -> str:
        folds = [fold for method in analysis.methods for fold in method.training.values()]
        strengths = [fold.recipe_fields["prior_strength"] for fold in folds if fold.prior]
        if not any(strengths):
            return ""
        if len(set(strengths)) > 1:
            reason = "no two compared models differ only in having it"
            return f"{self.context_subject} cannot be judged from these results alone: {reason}."
        return f"{self.context_subject} was not tested here: the command “study detector” trains with and without it."

    def describe_method(self, recipe: DetectorRecipe, method: MethodResults, analysis: Analysis) -> str:
        text = describe_detector(recipe, method, analysis.training_frames)
        for other in analysis.methods[analysis.featured_count :]:
            training = next(iter(other.training.values()), None)
            candidate = DetectorRecipe.from_stored(training.recipe_fields) if recipe.distilled and training else None
            if candidate and self.identify_control(recipe, candidate) is HUMAN_LABELS:
                text += f" The control '{other.name}' had equally many steps, and only the human-labelled frames."
        return text

    def get_scored_labels(self, frames: Sequence[Frame]) -> Array:
        return np.stack([np.where(frame.weak_label_mask, UNKNOWN, frame.presence) for frame in frames])

    def build_tables(self, analysis: Analysis, summary: Summary) -> Iterable[Table]:
        return _build_confusion_table(analysis.methods[0], summary.classes), _build_strength_table(summary)

    def build_figures(self, analysis: Analysis, summary: Summary) -> Iterator[ReportFigure]:
        from spatialcontext.reporting.figures import plot_reliability, plot_score_curves

        if len(summary.sweep) > 1:
            scores_by_strength = _get_scores_by_strength(summary)
            plot = plot_score_curves(summary, list(scores_by_strength), list(scores_by_strength.values()), "λ")
            caption = "Each score with its 95% interval. Overlapping intervals are not a test: see the differences."
            yield ReportFigure("Prior strength", caption, plot)

        primary = analysis.methods[0]
        scores, true_positives = [], []
        for fold_matches in primary.runs[0].values():
            for matches, threshold in zip(fold_matches.class_matches, fold_matches.thresholds, strict=True):
                scores.append(shift_scores(matches.scores[matches.is_valid[0]], threshold))
                true_positives.append(matches.true_positives[0, matches.is_valid[0]])
        curve = (np.concatenate(scores), np.concatenate(true_positives))
        yield from plot_reliability(primary.name, {"scores of the saved model": curve})
