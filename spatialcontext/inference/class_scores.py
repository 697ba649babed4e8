"""The best score of each class beside its threshold, which shows how near a model was to finding it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spatialcontext.structures.findings import Findings

if TYPE_CHECKING:  # Reading a recording's statistics does not import torch.
    from spatialcontext.inference.predictor import BasePredictor

PROBABILITY_STEP = 1e-6  # The classifiers round their probabilities to it.
_MAX_DECIMALS = 9


class ClassScore(NamedTuple):
    name: str
    score: float
    threshold: float

    @property
    def margin(self) -> float:
        """At least 0 if the score reaches the threshold."""
        return self.score - self.threshold

    def format_values(self) -> tuple[str, str]:
        """Return the score and the threshold, with enough decimals to tell them apart, and the threshold from 0."""
        for decimals in range(2, _MAX_DECIMALS + 1):
            score, threshold = (f"{value:.{decimals}f}" for value in (self.score, self.threshold))
            if (score != threshold or not self.margin) and (float(threshold) or not self.threshold):
                break
        return score, threshold

    def __str__(self) -> str:
        score, threshold = self.format_values()
        return f"{self.name} {score} (threshold {threshold})"


def list_detection_scores(detector: BasePredictor, candidates: Findings, threshold: float | None) -> list[ClassScore]:
    """Return each class's highest score among the unthresholded `candidates`, or 0 if it has none."""
    scores = np.zeros(len(detector.classes))
    np.maximum.at(scores, candidates.labels, candidates.scores)
    thresholds = detector.get_thresholds(threshold)
    return list(map(ClassScore, detector.classes, scores.tolist(), thresholds.tolist(), strict=True))


def list_label_scores(classifier: BasePredictor, findings: Findings, threshold: float | None) -> list[ClassScore]:
    """Return the probabilities in `findings`. One that rounding took across its threshold is moved back."""
    thresholds = dict(zip(classifier.classes, classifier.get_thresholds(threshold).tolist(), strict=True))
    scores = []
    for name, probability in findings.probabilities.items():
        if name in findings.present:
            score = max(probability, thresholds[name])
        else:
            score = min(probability, thresholds[name] - PROBABILITY_STEP)
        scores.append(ClassScore(name, score, thresholds[name]))
    return scores


def select_best_scores(scores: Iterable[ClassScore]) -> list[ClassScore]:
    """Return the item with the highest margin for each name, in order of first occurrence."""
    best_scores: dict[str, ClassScore] = {}
    for score in scores:
        if score.name not in best_scores or score.margin > best_scores[score.name].margin:
            best_scores[score.name] = score
    return list(best_scores.values())


def format_best_scores(scores: Iterable[ClassScore]) -> str:
    """Return a sentence that lists `scores`."""
    return f"Best scores: {', '.join(map(str, scores))}."
