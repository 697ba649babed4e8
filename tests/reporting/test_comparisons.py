from pathlib import Path

import numpy as np
import pytest
import tiny

from spatialcontext.metrics.evaluator import SENSITIVITY, AggregateMetric
from spatialcontext.metrics.matches import FoldMatches, Ratio
from spatialcontext.reporting.comparisons import compare_methods
from spatialcontext.reporting.controls import describe_effect
from spatialcontext.reporting.summary import Summary
from spatialcontext.reporting.tables import build_overall_table
from spatialcontext.runs.methods import MethodResults
from spatialcontext.tasks.registry import TASKS

SCORES_DIRECTORY = Path(__file__).parents[2] / "docs" / "scores"


def build_method(name, true_positive_counts):
    """Return a method on one fold, whose cases have ten positives each."""
    positive_counts = np.full(len(true_positive_counts), 10)
    sensitivity = Ratio(np.array(true_positive_counts), positive_counts, positive_counts)
    return MethodResults(name, [{0: FoldMatches([], {SENSITIVITY.key: [sensitivity]})}])


@pytest.mark.parametrize(
    ("true_positive_counts", "conclusion", "effect"),
    [
        ([9, 10, 9, 8, 9], "better", "measurably helped"),
        ([1, 0, 1, 2, 1], "worse", "measurably did harm"),
        ([4, 6, 5, 7, 4], "no_difference", "made no measurable difference"),
        ([9, 10], "too_few_videos", "could not be judged on so few operations"),
    ],
)
def test_conclusion(true_positive_counts, conclusion, effect):
    methods = {"a": build_method("a", [5] * len(true_positive_counts)), "b": build_method("b", true_positive_counts)}
    aggregate = AggregateMetric("sensitivity", "sensitivity", SENSITIVITY, [0])
    (comparison,) = compare_methods(methods, [("a", "b")], aggregate, ["duct"])
    assert comparison.conclusion == conclusion
    assert describe_effect([comparison.conclusion]) == effect


def test_effect_is_qualified_if_measures_disagree():
    assert describe_effect(["better", "no_difference"]) == "measurably helped on some but not all measures"


@pytest.mark.parametrize("file_name", ["recipes.json", "classifier_study.json"])
def test_saved_results_render(file_name):
    content = tiny.read_json(SCORES_DIRECTORY / file_name)
    table = build_overall_table(Summary.from_json(content), TASKS[content["task"]].evaluator)
    expected = [[name, f"{scores['map']:.3f}"] for name, scores in content["systems"].items()]
    assert [[row[0], row[1][:5]] for row in table.rows] == expected
