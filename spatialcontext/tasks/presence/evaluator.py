"""Metrics of the presence classifier."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.evaluator import PRECISION, SENSITIVITY, Evaluator, Metric, Scores
from spatialcontext.metrics.matches import FoldMatches, MatchesByFold, StepAveragePrecision, compute_nanmean
from spatialcontext.metrics.matching import get_presence_scores, mask_primary_labels, match_presence
from spatialcontext.metrics.thresholds import THRESHOLD_GRID, compute_held_out_f1
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings

AVERAGE_PRECISION = Metric("ap", "AP", "map", "mAP", is_compared=True)


def match_frame_labels(
    frames: Sequence[Frame], labels: Array, predictions: Sequence[Findings], classes: Sequence[str]
) -> FoldMatches:
    """Match frame-level scores to `labels`, which has shape (frame_count, class_count) and holds 1, 0 or UNKNOWN."""
    scores = np.array([get_presence_scores(findings, classes) for findings in predictions])
    class_matches = match_presence(frames, labels, scores)
    return FoldMatches(class_matches, {"ap": [StepAveragePrecision(matches) for matches in class_matches]}, predictions)


class PresenceEvaluator(Evaluator):
    """Multi-label AP and F1, without each frame's primary organ, which is an input of the model."""

    task = "classifier"
    metrics = (AVERAGE_PRECISION, SENSITIVITY, PRECISION)
    columns: ClassVar = {
        "map": "mAP",
        "dependent_ap": "Dependent AP",
        "f1_at_half": "F1 at 0.5",
        "f1_optimal": "Optimal F1 (optimistic)",
        "f1_held_out": "F1, held-out thresholds",
    }

    def is_frame_scored(self, frame: Frame) -> bool:
        return frame.primary is not None

    def match_predictions(
        self, frames: Sequence[Frame], predictions: Sequence[Findings], classes: Sequence[str]
    ) -> FoldMatches:
        return match_frame_labels(frames, mask_primary_labels(frames), predictions, classes)

    def compute_extra_scores(self, matches_by_fold: MatchesByFold, fold: int) -> Scores:
        class_f1 = [matches.compute_f1(THRESHOLD_GRID) for matches in matches_by_fold[fold].class_matches]
        macro_f1 = compute_nanmean(class_f1, 0)
        return {
            "f1_at_half": macro_f1[THRESHOLD_GRID == 0.5][0],
            "f1_optimal": macro_f1.max(),
            "f1_held_out": compute_held_out_f1(matches_by_fold, fold),
            "f1_sweep": macro_f1,
        }

    def finalize_scores(self, scores: Scores) -> Scores:
        """Keep only the mean of the F1 sweep, together with its thresholds."""
        for nested_scores in (scores["std"], *scores["per_fold"].values()):
            del nested_scores["f1_sweep"]
        return scores | {"f1_sweep": {"thresholds": THRESHOLD_GRID, "f1": scores["f1_sweep"]}}
