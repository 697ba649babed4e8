"""The detector's recipes. Settings that depend on the dataset are derived from it, and are not in a recipe."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from spatialcontext.errors import OptionError
from spatialcontext.options import DetectorOptions
from spatialcontext.training.recipes import (
    NonNegativeFloat,
    Override,
    PositiveFloat,
    PositiveInt,
    Recipe,
    RecipeSection,
    StoredRecipe,
    StrictBool,
    UnitInterval,
    resolve_recipe,
)

DAB_DETR = "IDEA-Research/dab-detr-resnet-50"
DETR = "facebook/detr-resnet-50"
SAM = "facebook/sam2.1-hiera-tiny"
MASK_BASELINE_LEARNING_RATE = 5e-4
MASK_BASELINE_BACKBONE_RATE = 0.2


class Augmentation(RecipeSection):
    """Random geometric and photometric changes of a training frame."""

    zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    """The range of the scale factor, which is sampled log-uniformly."""
    stretch: NonNegativeFloat = 0.0
    """The maximum change of the log aspect ratio."""
    shift: UnitInterval = 0.0
    """The maximum translation as a fraction of the frame, beyond the margin that zooming leaves."""
    roll: NonNegativeFloat = 0.0
    """The maximum rotation, in degrees."""
    colour: UnitInterval = 0.0
    """The maximum relative change of brightness, contrast and saturation."""


class DetectorRecipe(Recipe):
    """How a detector is initialized, built and trained."""

    init: str
    """The initial checkpoint: GSP, DAB-DETR, DETR or a backbone; for a baseline, its own."""
    timm_architecture: str | None = None
    """The timm model name of the state dict `init`. By default it is inferred from the tensor shapes."""
    family: Literal["gsp", "auto", "segmentation", "yolo"] = "gsp"
    """GSP-DAB-DETR, or a baseline: transformers' object detection (`auto`) or segmentation models, or Ultralytics."""
    pixels: tuple[PositiveInt, PositiveInt]
    """The minimum and maximum pixel count of the resized frame."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The input height and width, in place of the size that is derived from the data."""
    backbone_rate: NonNegativeFloat = 0.1
    """The learning rate of the backbone's last block, as a multiple of `learning_rate`."""
    layer_decay: UnitInterval = 1.0
    """The learning rate of each earlier block, as a multiple of the next one's."""
    frozen_blocks: Annotated[int, Field(ge=0, strict=True)] | None = 1
    """The number of frozen blocks or stages after the stem. If null, `trained_share` determines it."""
    trained_share: UnitInterval = 1 / 3
    """The fraction of the backbone's blocks that train."""
    augmentation: Augmentation
    """The data augmentation."""
    cached_views: UnitInterval = 0.0
    """If above 0, each frame has `cached_views * epochs` fixed augmentations, which the frozen blocks encode once."""
    use_masks: StrictBool = False
    """Train the mask head on the data's masks, and not on filled boxes."""
    outliner: str | None = None
    """A SAM 2 checkpoint that generates training masks for objects with only a box."""
    close_up: Literal["placed", "fixed"] | None = None
    """Add an ROI pass if the small classes are close together: centered by the first pass, or at a fixed position."""
    prior_strength: NonNegativeFloat = 3.0
    """λ, the weight of the prior in the decoder's self-attention."""
    two_sided: StrictBool = False
    """Fit two Gaussians to a pair of classes whose offsets are bimodal."""
    shuffled_prior: StrictBool = False
    """A control: rotate the mean of each Gaussian by a random angle."""
    proposals: StrictBool = False
    """Take the decoder's queries from a dense head, and not from learned anchors."""
    distilled: StrictBool = False
    """Half of the samples are frames that a teacher labelled. Only `distill` sets it."""
    architecture: dict[str, Any] = {}  # noqa: RUF012
    """The recipe's `GSPConfig` fields for a new model. A GSP `init` keeps its own."""
    model: dict[str, Any] = {}  # noqa: RUF012
    """The user's `GSPConfig` fields, which override all others."""

    def is_equivalent(self, other: Self) -> bool:
        """Return whether both recipes train the same model, wherever each states its config fields."""
        first, second = (
            recipe.model_dump() | {"architecture": recipe.architecture | recipe.model, "model": {}}
            for recipe in (self, other)
        )
        return first == second


PAPER = DetectorRecipe(
    name="paper",
    init=DAB_DETR,
    pixels=(480 * 864, 480 * 864),
    epochs=50,
    batch_size=8,
    learning_rate=1e-4,
    clip=0.1,
    decay="step",
    # DAB-DETR's random resizes and crops, on a canvas of fixed size.
    augmentation=Augmentation(zoom=(0.6, 1.6)),
)

STRONG = DetectorRecipe(
    name="strong",
    init="facebook/dinov2-base",
    pixels=(252 * 448, 392 * 686),
    epochs=10,
    batch_size=4,
    learning_rate=1.5e-3,
    backbone_rate=0.05,
    weight_decay=0.05,
    clip=1.0,
    warmup=0.08,
    layer_decay=0.85,
    frozen_blocks=None,
    augmentation=Augmentation(zoom=(0.8, 1.35), stretch=0.2, shift=0.05, roll=15, colour=0.25),
    cached_views=0.8,
    use_masks=True,
    outliner=SAM,
    close_up="placed",
    two_sided=True,
    proposals=True,
    architecture={
        "hidden_size": 128,
        "encoder_layers": 0,
        "decoder_layers": 2,
        "decoder_ffn_dim": 512,
        "activation_function": "relu",
        "proposal_upscale": 2,
        "outlines": True,
        "query_masks": True,
        "prior_shifts_roi": False,
    },
)

QUICK = STRONG.replace_fields(name="quick", init="facebook/dinov2-small", pixels=(224 * 392, 280 * 490), epochs=6)

_PROPOSAL_FIELDS = ("close_up", "outliner", "cached_views", "use_masks")
RECIPES = {"strong": STRONG, "quick": QUICK, "paper": PAPER}

# Late blocks have lost the position of an edge within a patch, which the boxes of very small or crowded objects
# depend on. So earlier blocks train too, in a backbone that is small enough for that.
_FINE_GRAINED_FIELDS = {"init": QUICK.init, "trained_share": 2 / 3, "epochs": STRONG.epochs}
FINE_GRAINED_RECIPES = RECIPES | {
    "strong": STRONG.replace_fields(**_FINE_GRAINED_FIELDS),
    "quick": QUICK.replace_fields(**_FINE_GRAINED_FIELDS),
}


def build_student_recipes(recipes: Mapping[str, DetectorRecipe]) -> dict[str, DetectorRecipe]:
    """Return the recipes of `distill`, given those of `train detector` for the same data.

    Human-labelled frames repeat within a student's epoch, so their augmentations are not taken from a fixed set.
    """
    fields = {"distilled": True, "cached_views": 0.0, "epochs": 5}
    single_pass = {"close_up": None, "pixels": (196 * 350, QUICK.pixels[1])}
    return {
        "student": recipes["quick"].replace_fields(name="student", **fields, **single_pass),
        "strong-student": recipes["strong"].replace_fields(name="strong-student", **fields),
    }


STUDENT, STRONG_STUDENT = build_student_recipes(RECIPES).values()


def resolve_detector_recipe(
    options: DetectorOptions, stored: StoredRecipe | None, recipes: Mapping[str, DetectorRecipe]
) -> DetectorRecipe:
    """Return the recipe that `options` select from `recipes`, or the `stored` one of a started run, with overrides."""
    # Reports read λ from the recipe, so an override of the config field is redirected there.
    overrides = tuple(text.replace("model.prior_strength=", "prior_strength=", 1) for text in options.overrides)
    recipe = resolve_recipe(recipes, replace(options, overrides=overrides), DetectorRecipe.from_stored(stored))
    for name, *_ in (Override.parse(text).path for text in overrides):
        if name == "architecture":
            raise OptionError("--overrides cannot set architecture. Set its fields as model.NAME.")
        if name == "distilled":
            raise OptionError("--overrides cannot set distilled. Use `spatialcontext distill`.")
        if name in _PROPOSAL_FIELDS and getattr(recipe, name) and not recipe.proposals:
            raise OptionError(f"{name} has no effect on the recipe {recipe.name}. Remove it from --overrides.")
    return recipe


def build_baseline_recipe(checkpoint: str, family: Literal["auto", "yolo"] = "auto") -> DetectorRecipe:
    """Return the recipe of another detector, with the paper's schedule and augmentation."""
    return PAPER.replace_fields(name="baseline", init=checkpoint, family=family, prior_strength=0.0)


def build_mask_baseline_recipe(checkpoint: str, recipe: DetectorRecipe) -> DetectorRecipe:
    """Return the recipe of a segmentation model, with the schedule, augmentation and frozen share of `recipe`."""
    return recipe.replace_fields(
        name="baseline",
        init=checkpoint,
        family="segmentation",
        learning_rate=MASK_BASELINE_LEARNING_RATE,
        backbone_rate=MASK_BASELINE_BACKBONE_RATE,
        use_masks=True,
        cached_views=0.0,
        prior_strength=0.0,
        close_up=None,
        proposals=False,
        architecture={},
        model={},
    )
