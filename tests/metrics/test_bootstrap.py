import numpy as np
import pytest
from scipy import stats

from spatialcontext.metrics.bootstrap import apply_holm_correction, compute_paired_t_tests, estimate_mean
from spatialcontext.metrics.evaluator import AggregateMetric
from spatialcontext.metrics.matches import ClassMatches, CocoAveragePrecision, FoldMatches
from spatialcontext.runs.methods import MethodResults
from spatialcontext.tasks.detection.evaluator import DetectionEvaluator
from spatialcontext.tasks.detection.study import choose_per_fold

MAX_TYPE_I_ERROR_RATE = 0.07  # The nominal 0.05, plus the sampling error of the simulation.


def simulate_class(rng, seed_count, run_std, effect, case_count, positive_case_count):
    """Return one class's AP on one fold, by method and seed, with random effects of case, method by case, and run."""
    case_indices = np.repeat(np.arange(case_count), 6)
    prediction_count = len(case_indices)
    true_positives = (rng.random(prediction_count) < 0.5) & (case_indices < positive_case_count)
    positive_counts = (np.bincount(case_indices, true_positives) + 1) * (np.arange(case_count) < positive_case_count)
    is_valid = np.ones((1, prediction_count), bool)
    case_margins = rng.normal(1, 0.5, case_count)
    shared_noise = rng.normal(size=prediction_count)
    statistics = ([], [])
    for method_index, seeds in enumerate(statistics):
        margins = case_margins + method_index * effect + rng.normal(0, 0.3, case_count)
        for _ in range(seed_count):
            run_margins = margins[case_indices] + rng.normal(0, run_std)
            scores = true_positives * run_margins + shared_noise + rng.normal(0, 0.4, prediction_count)
            matches = ClassMatches(scores, true_positives[None], is_valid, case_indices, case_indices, positive_counts)
            seeds.append(CocoAveragePrecision(matches.sort_by_score()))
    return statistics


def simulate_grids(rng, seed_count=1, run_std=0.0, effect=0.0, fold_count=5, case_count=8, class_case_counts=(8,)):
    """Return the grids of a baseline and a method. `class_case_counts` has each class's number of cases in a fold."""
    grids = ([], [])
    for _ in range(fold_count):
        classes = [simulate_class(rng, seed_count, run_std, effect, case_count, count) for count in class_case_counts]
        for method_index, grid in enumerate(grids):
            grid.append([[statistics[method_index][seed] for statistics in classes] for seed in range(seed_count)])
    return grids


def compute_rejection_rate(trial_count, **design):
    rng = np.random.default_rng(0)
    rejections = []
    for _ in range(trial_count):
        baseline, method = simulate_grids(rng, **design)
        estimate = estimate_mean(method, baseline, max_resamples=200)
        excludes_zero = estimate.interval[0] > 0 or estimate.interval[1] < 0
        rejections.append(estimate.p_value < 0.05)
        assert rejections[-1] == excludes_zero
    return np.mean(rejections)


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "run_std"), [(1, 0.0), (1, 0.3), (1, 1.0), (3, 0.3), (2, 1.0)])
def test_type_i_error_five_folds(seed_count, run_std):
    assert compute_rejection_rate(400, seed_count=seed_count, run_std=run_std) <= MAX_TYPE_I_ERROR_RATE


@pytest.mark.slow
@pytest.mark.parametrize("class_case_counts", [(1,), (2,), (3,), (4,), (4, 1), (4, 2), (4, 3), (4, 4, 1, 2)])
@pytest.mark.parametrize(
    "design",
    [
        {"fold_count": 1, "case_count": 4},
        {"fold_count": 1, "case_count": 10},
        {"fold_count": 1, "case_count": 4, "seed_count": 3, "run_std": 0.5},
        {"fold_count": 3, "case_count": 4, "run_std": 0.3},
    ],
)
def test_type_i_error_rare_classes(design, class_case_counts):
    assert compute_rejection_rate(300, class_case_counts=class_case_counts, **design) <= MAX_TYPE_I_ERROR_RATE


@pytest.mark.slow
def test_type_i_error_one_case_per_fold():
    assert compute_rejection_rate(300, seed_count=2, class_case_counts=(1,)) <= MAX_TYPE_I_ERROR_RATE


@pytest.mark.parametrize(
    "design", [{"run_std": 0.2}, {"fold_count": 1, "case_count": 10, "class_case_counts": (10, 10)}]
)
def test_power(design):
    assert compute_rejection_rate(50, effect=1.0, **design) >= 0.9


def test_rare_class_widens_interval():
    baseline, method = simulate_grids(np.random.default_rng(0), fold_count=1, case_count=4, class_case_counts=(4, 1))
    estimate = estimate_mean(method, baseline)
    assert estimate.rare_class_indices == [1]
    assert estimate.interval[0] < -0.4
    assert estimate.interval[1] > 0.4


def test_rare_class_leaves_an_unbounded_score_without_interval():
    grid, _ = simulate_grids(np.random.default_rng(0), fold_count=1, case_count=4, class_case_counts=(4, 1))
    assert np.isnan(estimate_mean(grid, is_bounded=False).interval).all()
    assert np.isfinite(estimate_mean([[grid[0][0][:1]]], is_bounded=False).interval).all()


def test_no_interval_for_only_rare_classes():
    grid, _ = simulate_grids(np.random.default_rng(0), fold_count=1, case_count=4, class_case_counts=(1,))
    assert np.isnan(estimate_mean(grid).interval).all()


def test_paired_t_tests():
    differences = [0.02, 0.05, 0.01, 0.04, -0.01]
    p_value, corrected_p_value = compute_paired_t_tests(differences)
    expected = stats.ttest_rel(differences, np.zeros(5), alternative="greater")
    assert p_value == pytest.approx(expected.pvalue)
    correction = np.sqrt((1 / 5 + 1 / 4) / (1 / 5))
    assert corrected_p_value == pytest.approx(stats.t.sf(expected.statistic / correction, 4))


def test_holm_correction():
    adjusted = apply_holm_correction([0.04, 0.01, np.nan, 0.03])
    assert adjusted == pytest.approx([0.06, 0.03, np.nan, 0.06], nan_ok=True)


def test_strength_selection_excludes_scored_fold():
    weak, strong = simulate_grids(np.random.default_rng(0), effect=3, fold_count=2)

    def build_method(name, *folds):
        return MethodResults(name, [{fold: FoldMatches([], {"ap_50": seeds[0]}) for fold, seeds in enumerate(folds)}])

    candidates = [build_method("a", strong[0], weak[1]), build_method("b", weak[0], strong[1])]
    selected = choose_per_fold(candidates, AggregateMetric("map_50", "mAP50", DetectionEvaluator.metrics[1], [0]))
    assert {fold: method.name for fold, method in selected.items()} == {0: "b", 1: "a"}
