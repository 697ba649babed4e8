import numpy as np
import pytest
import tiny

from spatialcontext.metrics.matches import FoldMatches
from spatialcontext.metrics.matching import match_presence
from spatialcontext.metrics.thresholds import (
    apply_held_out_thresholds,
    calibrate_scores,
    fit_calibration,
    fit_threshold,
    pool_other_folds,
)


def build_fold(labels, scores, case_count=6):
    """Return the matches of one class, with frame `i` in case `i % case_count`."""
    frames = [tiny.build_frame(index, index % case_count) for index in range(len(labels))]
    return FoldMatches(match_presence(frames, np.array(labels, int)[:, None], np.array(scores)[:, None]), {})


def generate_fold(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=60)
    return build_fold(labels, (0.3 * labels + 0.7 * rng.random(60)).round(1))


def test_threshold_maximizes_f1():
    (matches,) = generate_fold(0).class_matches
    assert matches.compute_f1(fit_threshold(matches)) == matches.compute_f1(np.linspace(0, 1, 201)).max()


def test_threshold_excludes_scored_fold():
    matches_by_fold = {0: build_fold([1, 0], [0.3, 0.1]), 1: build_fold([1, 0], [0.9, 0.7])}
    assert fit_threshold(pool_other_folds(matches_by_fold, 0)[0]) == pytest.approx(0.8)
    assert apply_held_out_thresholds(matches_by_fold, 0)[0].tolist() == [False, False]


def test_single_fold_thresholds_exclude_scored_half():
    fold_matches = build_fold([1, 1, 0, 0], [0.9, 0.3, 0.7, 0.1], case_count=2)
    assert apply_held_out_thresholds({0: fold_matches}, 0)[0].tolist() == [True, True, False, False]


def test_calibration_recovers_probabilities():
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.02, 0.6, 4000)
    miscalibrated_scores = calibrate_scores(probabilities, (2.0, 3.0))
    (matches,) = build_fold(rng.random(4000) < probabilities, miscalibrated_scores).class_matches
    assert calibrate_scores(miscalibrated_scores, fit_calibration(matches)) == pytest.approx(probabilities, abs=0.04)
