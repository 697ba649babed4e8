"""Best scores beside thresholds."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from spatialcontext import Findings, load_predictor
from spatialcontext.inference.class_scores import ClassScore, list_label_scores, select_best_scores
from spatialcontext.inference.video.statistics import VideoStatistics


@pytest.mark.parametrize(
    ("score", "threshold", "expected"),
    [
        (0.31, 0.5, ("0.31", "0.50")),
        (0.979, 0.981, ("0.979", "0.981")),
        (0.98004, 0.98, ("0.98004", "0.98000")),
        (0.5, 0.5, ("0.50", "0.50")),
        (0.3, 0.004, ("0.300", "0.004")),
    ],
)
def test_distinct_values_are_formatted_distinctly(score, threshold, expected):
    assert ClassScore("c0", score, threshold).format_values() == expected


def test_rounded_probability_agrees_with_decision():
    classifier = SimpleNamespace(classes=["a", "b"], get_thresholds=lambda _: np.array([1.0, 0.5000002]))
    findings = Findings(frame_labels={"a": 1.0, "b": 0.5}, present=["b"])
    assert [score.margin >= 0 for score in list_label_scores(classifier, findings, None)] == [False, True]


def test_best_score_of_each_class():
    scores = [ClassScore("a", 0.1, 0.5), ClassScore("b", 0.2, 0.5), ClassScore("a", 0.3, 0.5)]
    assert select_best_scores(scores) == [scores[2], scores[1]]


def test_video_summary_lists_scores_only_if_nothing_is_visible():
    statistics = VideoStatistics(visible_seconds={"a": 0}, best_scores={"a": 0.25}, thresholds={"a": 0.5})
    assert "a 0.25 (threshold 0.50)" in statistics.format_summary()
    assert "0.25" not in replace(statistics, visible_seconds={"a": 1}).format_summary()


@pytest.mark.slow
def test_empty_image_result_logs_best_scores(tmp_path, cli, detector_run, phantom):
    path = min(phantom.parent.glob("images/*"))
    _, output, errors = cli("predict", detector_run, path, "--out", tmp_path / "empty", "--threshold", 1)
    candidates = load_predictor(detector_run)(path, 0)
    for label, name in enumerate(candidates.classes):
        assert f"{name} {candidates.scores[candidates.labels == label].max():.2f} (threshold 1.00)" in output + errors
    _, output, errors = cli("predict", detector_run, path, "--out", tmp_path / "full", "--threshold", 0)
    assert "(threshold" not in output + errors


@pytest.mark.slow
def test_classifier_without_positive_label_logs_scores(tmp_path, cli, classifier_run, phantom):
    path = min(phantom.parent.glob("images/*"))
    options = ["--organ", "ligament", "--point", 5, 5, "--threshold", 1]
    _, output, errors = cli("predict", classifier_run, path, "--out", tmp_path, *options)
    assert re.search(r"vessel 0\.\d+ \(threshold 1\.00", output + errors)
