import numpy as np
import pytest
import tiny
from sklearn.metrics import average_precision_score, f1_score

from spatialcontext.data.dataset import UNKNOWN
from spatialcontext.metrics.scores import score_runs
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.presence.evaluator import PresenceEvaluator

CLASSES = ["a", "b", "c"]


def test_masked_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice([UNKNOWN, 0, 1], (60, 3), p=[0.1, 0.5, 0.4]).astype(np.int8)
    probabilities = (0.3 * (labels == 1) + 0.7 * rng.random(labels.shape)).round(1)
    primary_labels = rng.integers(3, size=60)
    frames = [tiny.build_frame(index, index % 6, primary=label) for index, label in enumerate(primary_labels.tolist())]
    for frame, frame_labels in zip(frames, labels, strict=True):
        frame.presence = frame_labels
    predictions = [Findings(CLASSES, frame_labels=dict(zip(CLASSES, row, strict=True))) for row in probabilities]
    evaluator = PresenceEvaluator()

    scores = score_runs([{0: evaluator.match_predictions(frames, predictions, CLASSES)}], evaluator, CLASSES, [1])

    f1_scores = []
    for label, name in enumerate(CLASSES):
        is_scored = (primary_labels != label) & (labels[:, label] != UNKNOWN)
        targets, class_probabilities = labels[is_scored, label], probabilities[is_scored, label]
        assert scores["per_class"][name]["ap"] == pytest.approx(average_precision_score(targets, class_probabilities))
        f1_scores.append(f1_score(targets, class_probabilities >= 0.5))
    assert scores["f1_at_half"] == pytest.approx(np.mean(f1_scores))
    assert scores["f1_optimal"] == max(scores["f1_sweep"]["f1"])
    assert scores["f1_sweep"]["thresholds"][0] == 0.001
    assert scores["f1_sweep"]["thresholds"][-1] == 0.99
