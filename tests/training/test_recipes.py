import pytest

from spatialcontext.errors import OptionError
from spatialcontext.options import TrainClassifierOptions, TrainDetectorOptions
from spatialcontext.tasks.detection import recipes as detector_recipes
from spatialcontext.tasks.presence.recipes import PAPER, POOLED, RECIPES
from spatialcontext.training.recipes import resolve_recipe


def test_first_recipe_is_default():
    assert resolve_recipe(RECIPES, TrainClassifierOptions()) == POOLED


@pytest.mark.parametrize(
    "fields", [{"epochs": 3}, {"batch_size": 3}, {"learning_rate": 0.01}, {"max_steps": 2}, {"size": (32, 64)}]
)
def test_option_sets_field(fields):
    assert resolve_recipe(RECIPES, TrainClassifierOptions(**fields)) == POOLED.replace_fields(**fields)


def test_override_sets_nested_field():
    options = TrainDetectorOptions(overrides=("augmentation.roll=7",))
    assert resolve_recipe(detector_recipes.RECIPES, options).augmentation.roll == 7


@pytest.mark.parametrize(("name", "expected_epochs"), [(None, 99), ("pooled", 99), ("paper", PAPER.epochs)])
def test_stored_recipe_takes_precedence_for_its_name(name, expected_epochs):
    stored = POOLED.replace_fields(epochs=99)
    assert resolve_recipe(RECIPES, TrainClassifierOptions(recipe=name), stored).epochs == expected_epochs


@pytest.mark.parametrize(
    ("override", "name"), [("decay=step", "decay=step"), ("epochs.x=1", r"epochs\.x"), ("epochs=0", "epochs")]
)
def test_invalid_override_is_refused(override, name):
    with pytest.raises(OptionError, match=name):
        resolve_recipe(RECIPES, TrainClassifierOptions(overrides=(override,)))
