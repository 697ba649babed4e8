import pytest

from spatialcontext import OptionError
from spatialcontext.options import StudyDetectorOptions
from spatialcontext.tasks.detection.recipes import DETR, PAPER, QUICK, STRONG, build_baseline_recipe
from spatialcontext.tasks.detection.study import choose_strengths


@pytest.mark.parametrize(("recipe", "expected"), [(STRONG, [3]), (QUICK, [3]), (PAPER, [1, 3, 5, 7])])
def test_only_the_paper_recipe_has_a_default_sweep(recipe, expected):
    assert choose_strengths(StudyDetectorOptions(), recipe, {}) == expected


def test_started_study_keeps_its_strengths():
    recipes = [QUICK.replace_fields(prior_strength=strength) for strength in (7.0, 0.0, 1.0)]
    recipes.append(build_baseline_recipe(DETR))
    stored = {str(index): recipe.model_dump() for index, recipe in enumerate(recipes)}
    assert choose_strengths(StudyDetectorOptions(), QUICK, stored) == [1, 3, 7]
    assert choose_strengths(StudyDetectorOptions(strengths=(5,)), QUICK, stored) == (5,)


@pytest.mark.parametrize("strengths", [(), (0, 3)])
def test_strengths_must_be_positive(strengths):
    with pytest.raises(OptionError, match="--strengths must be above 0"):
        choose_strengths(StudyDetectorOptions(strengths=strengths), QUICK, {})
