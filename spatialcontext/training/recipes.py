"""The base classes of recipes, and the resolution of a recipe from options and `--overrides`."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from spatialcontext.errors import CheckpointError, OptionError
from spatialcontext.options import ClassifierOptions, DetectorOptions
from spatialcontext.schemas import validate_fields

PositiveInt = Annotated[int, Field(ge=1, strict=True)]
NonNegativeInt = Annotated[int, Field(ge=0, strict=True)]
PositiveFloat = Annotated[float, Field(gt=0, strict=True)]
NonNegativeFloat = Annotated[float, Field(ge=0, strict=True)]
UnitInterval = Annotated[float, Field(ge=0, le=1, strict=True)]
StrictBool = Annotated[bool, Field(strict=True)]

type StoredRecipe = dict[str, Any]  # The `recipe` of a run's settings.json, before its task validates it.


class RecipeSection(BaseModel):
    """An immutable group of validated recipe fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace_fields(self, **changes: object) -> Self:
        """Return a validated copy with the fields in `changes` replaced."""
        return validate_fields(type(self), self.model_dump() | changes, "the recipe")


class BaseRecipe(RecipeSection):
    """The fields of every recipe.

    The default of a field must reproduce the behavior from before the field existed, because stored recipes lack it.
    """

    name: str
    """The name that `--recipe` selects and that reports show."""
    epochs: NonNegativeInt
    """The number of passes over the training frames. Only baselines that do not train have 0."""
    max_steps: PositiveInt | None = None
    """An upper bound on the number of optimizer steps in each fold."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any] | None) -> Self | None:
        """Validate the recipe of a started run. Return None if `stored` is None."""
        return None if stored is None else validate_fields(cls, stored, "the stored recipe", error_type=CheckpointError)

    @classmethod
    def get_defaults(cls) -> StoredRecipe:
        """Return the default value of each optional field."""
        optional_fields = {name: field for name, field in cls.model_fields.items() if not field.is_required()}
        return {name: field.get_default(call_default_factory=True) for name, field in optional_fields.items()}

    def is_equivalent(self, other: Self) -> bool:
        """Return whether both recipes train the same model."""
        return self == other


class Recipe(BaseRecipe):
    """A recipe for minibatch gradient descent in `Trainer`."""

    batch_size: PositiveInt
    """The number of frames in a step, summed over all processes, so that their number does not change the result."""
    learning_rate: PositiveFloat
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 1e-4
    """The weight decay of the optimizer."""
    clip: NonNegativeFloat = 0.0
    """The maximum gradient norm. 0 disables gradient clipping."""
    decay: Literal["cosine", "step"] = "cosine"
    """The learning rate schedule. `cosine` decays to 1% of the peak; `step` drops to 10% for the last 20% of steps."""
    warmup: UnitInterval = 0.0
    """The fraction of steps over which the learning rate rises linearly."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """AdamW, or SGD with momentum 0.9."""

    def count_steps(self, frame_count: int) -> int:
        """Return the number of optimizer steps for a training set of `frame_count` frames."""
        step_count = self.epochs * max(1, frame_count // self.batch_size)
        return min(step_count, self.max_steps or step_count)

    def get_lr_scale(self, step: int, step_count: int) -> float:
        """Return the multiplier of the learning rate at the zero-based `step` of `step_count`."""
        warmup_scale = min(1.0, (step + 1) / max(1.0, self.warmup * step_count))
        if self.decay == "step":
            return warmup_scale * (1.0 if step < 0.8 * step_count else 0.1)
        return warmup_scale * (0.01 + 0.99 * (1 + math.cos(math.pi * step / step_count)) / 2)


@dataclass(frozen=True)
class Override:
    """One item of `--overrides`: the dotted path of a recipe field, and its new value."""

    path: list[str]
    value: object

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `NAME=JSON`."""
        name, _, value = text.partition("=")
        try:
            return cls(name.split("."), json.loads(value))
        except ValueError:
            raise OptionError(
                f"--overrides takes NAME=JSON, such as frozen_blocks=2 or 'decay=\"step\"', not {text!r}."
            ) from None

    def apply_to(self, recipe_fields: dict[str, Any]) -> None:
        """Set the value in the nested dictionary `recipe_fields`."""
        *section_names, name = self.path
        section = recipe_fields
        for section_name in section_names:
            if not isinstance(section.get(section_name), dict):
                raise OptionError(f"There is no field {'.'.join(self.path)!r} in the recipe.")
            section = section[section_name]
        section[name] = self.value


def resolve_recipe[R: BaseRecipe](
    recipes: Mapping[str, R], options: DetectorOptions | ClassifierOptions, stored: R | None = None
) -> R:
    """Return the recipe that `options.recipe` names, with the user's options and overrides applied.

    Args:
        recipes: The task's recipes by name. The first is the default.
        options: Each option that is not None replaces the recipe field of the same name.
        stored: The recipe of a started run. It takes precedence over the current definition of its name.
    """
    name = options.recipe or next(iter(recipes))
    if stored is not None and options.recipe in (None, stored.name):
        base = stored
    elif name in recipes:
        base = recipes[name]
    else:
        raise OptionError(f"There is no recipe {name!r}. --recipe must be one of: {', '.join(recipes)}.")
    recipe_fields = base.model_dump()
    recipe_fields |= {key: value for key, value in vars(options).items() if key in recipe_fields and value is not None}
    for text in options.overrides:
        Override.parse(text).apply_to(recipe_fields)
    recipe = validate_fields(type(base), recipe_fields, "the recipe")
    if not recipe.epochs:
        raise OptionError("The recipe field epochs must be above 0, not 0.")
    return stored if stored is not None and recipe.is_equivalent(stored) else recipe
