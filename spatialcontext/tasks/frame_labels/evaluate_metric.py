"""Multi-label AP and thresholded scores as an `evaluate` metric. AP equals scikit-learn's."""

from collections.abc import Sequence

import datasets
import evaluate
import numpy as np

from spatialcontext.data.dataset import UNKNOWN, Frame
from spatialcontext.errors import DataError, OptionError
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.scores import score_fold, to_json_value
from spatialcontext.metrics.thresholded import add_thresholded_statistics
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.frame_labels.evaluator import FrameLabelEvaluator
from spatialcontext.tasks.presence.evaluator import match_frame_labels

_INPUTS_DESCRIPTION = """
Args:
    predictions: Probabilities of shape (frame_count, class_count).
    references: Labels of the same shape: 1 for present, 0 for absent, -1 for unknown. Unknown labels are not scored.
        To score as `train classifier` does, set the label of each frame's primary organ to -1.
    classes: The name of each class.
    threshold: The lowest probability that counts as positive: one value, or one for each class. The default is 0.5.

Returns:
    `map`, `balanced_accuracy`, `sensitivity`, `specificity` and `precision`, which are means over the classes for which
    they are defined, and `per_class`, in which an undefined score is None.
"""


def _validate_inputs(predictions: list[list[float]], references: list[list[float]], class_count: int) -> None:
    if lengths := {len(row) for row in predictions + references} - {class_count}:
        raise DataError(f"Each prediction and reference must have {class_count} values, but one has {min(lengths)}.")
    if invalid_scores := [score for row in predictions for score in row if not 0 <= score <= 1]:
        raise DataError(
            f"predictions must be probabilities, but one is {invalid_scores[0]}. Apply a sigmoid to logits."
        )
    if invalid_labels := {label for row in references for label in row} - {1, 0, UNKNOWN}:
        raise DataError(f"references must be 1, 0 or {UNKNOWN} (unknown), but one is {min(invalid_labels):g}.")


class PresenceAP(evaluate.Metric):
    """Average precision, and scores at a threshold, of presence labels or any other frame labels."""

    def _info(self) -> evaluate.MetricInfo:
        floats = datasets.List(datasets.Value("float64"))  # An integer feature would silently truncate soft labels.
        features = datasets.Features({"predictions": floats, "references": floats})
        return evaluate.MetricInfo(
            description=__doc__, citation="", inputs_description=_INPUTS_DESCRIPTION, features=features
        )

    def _compute(
        self,
        predictions: list[list[float]],
        references: list[list[float]],
        classes: Sequence[str] | None = None,
        threshold: float | Sequence[float] = 0.5,
    ) -> Scores:
        classes = classes or [str(label) for label in range(len(references[0]))]
        if len(set(classes)) < len(classes):
            raise OptionError(f"classes must be distinct, but they are {list(classes)}.")
        if np.shape(threshold) not in ((), (len(classes),)):
            raise OptionError(f"threshold must be one number, or {len(classes)} numbers, but it is {threshold}.")
        _validate_inputs(predictions, references, len(classes))
        frames = [
            Frame(index, "", None, 0, 0, Findings(classes), np.array(labels, np.int8))
            for index, labels in enumerate(references)
        ]
        findings = [Findings(classes, frame_labels=dict(zip(classes, scores, strict=True))) for scores in predictions]
        metrics = FrameLabelEvaluator.metrics
        fold_matches = match_frame_labels(frames, np.array(references, np.int8), findings, classes)
        thresholds = np.broadcast_to(threshold, len(classes)).tolist()
        add_thresholded_statistics({0: fold_matches}, metrics, thresholds)
        return to_json_value(score_fold(fold_matches, metrics, classes))
