"""The recipe of the frame-label classifier, and the controls that each remove one input."""

import hashlib
import json
from dataclasses import replace

from spatialcontext.errors import OptionError
from spatialcontext.options import TrainClassifierOptions
from spatialcontext.runs.directory import Run
from spatialcontext.training.recipes import (
    BaseRecipe,
    NonNegativeFloat,
    NonNegativeInt,
    Override,
    PositiveInt,
    StoredRecipe,
    StrictBool,
    resolve_recipe,
)


class FrameLabelRecipe(BaseRecipe):
    """The settings of `train classifier` with `--labels` or `--context`."""

    epochs: NonNegativeInt
    """The maximum number of L-BFGS iterations, each of which uses all training frames. `max_steps` lowers it."""
    image_encoder: str = "facebook/dinov2-base"
    """A vision transformer, or a CLIP checkpoint whose image encoder is used. It is frozen."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The input height and width in pixels, rounded to whole patches. Default: derived from the encoder and data."""
    context: str | None = None
    """A hash of the settings of the `--context` run. It cannot be overridden."""
    use_image: StrictBool = True
    """Whether the head receives the pooled patch features."""
    penalty: NonNegativeFloat = 0.5
    """The strength of the L2 penalty, which is `alpha` in scikit-learn's `LogisticRegression`."""
    shape_weight: NonNegativeFloat = 0.5
    """The norm of the masks' score and size features, relative to that of the pooled patch features."""

    @property
    def max_iteration_count(self) -> int:
        return min(self.epochs, self.max_steps or self.epochs)


MASK_POOLED = FrameLabelRecipe(name="outlined", epochs=200)


def build_control_recipes(recipe: FrameLabelRecipe) -> list[FrameLabelRecipe]:
    """Return the controls of `recipe`. Without a context, the only one is the prevalence."""
    controls = [recipe.replace_fields(name="prevalence", use_image=False, context=None, epochs=0)]
    if recipe.context is not None:
        controls.append(recipe.replace_fields(name="image only", context=None))
        controls.append(recipe.replace_fields(name="outlines only", use_image=False))
    return controls


def _validate_options(options: TrainClassifierOptions) -> None:
    for flag, value, reason in (
        ("--primary", options.primary, "there is no primary organ"),
        ("--text-encoder", options.text_encoder, "there is no text prompt"),
        ("--batch-size", options.batch_size, "L-BFGS fits the head to all frames at once"),
        ("--learning-rate", options.learning_rate, "L-BFGS selects its own step size"),
    ):
        if value:
            raise OptionError(f"With --labels or --context, {reason}. Leave out {flag} {value}.")
    if any(Override.parse(text).path == ["context"] for text in options.overrides):
        raise OptionError("The recipe field context is set by --context. Leave it out of --overrides.")


def _hash_run_settings(run: Run) -> str:
    settings = [run.settings.fingerprint, run.settings.recipe, run.settings.seed, run.folds]
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]


def resolve_frame_label_recipe(
    options: TrainClassifierOptions, stored: StoredRecipe | None, detector_run: Run | None
) -> FrameLabelRecipe:
    """Return the recipe for `options` and the `--context` run. Raise an `OptionError` for an option without effect."""
    _validate_options(options)
    context = _hash_run_settings(detector_run) if detector_run else None
    options = replace(options, context=context)
    recipe = resolve_recipe({MASK_POOLED.name: MASK_POOLED}, options, FrameLabelRecipe.from_stored(stored))
    return recipe.replace_fields(context=context)  # A None option would leave the stored context in place.
