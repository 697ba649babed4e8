"""The recipes of the presence classifier, and the controls that each remove one input."""

from typing import Literal

from spatialcontext.training.recipes import NonNegativeFloat, NonNegativeInt, PositiveInt, Recipe, StrictBool

BIOMEDCLIP = "microsoft/BiomedCLIP-PubMedBERT_256-vit_base_patch16_224"


class PresenceRecipe(Recipe):
    """The settings of `train classifier` and `study classifier` with a primary organ."""

    image_encoder: str = BIOMEDCLIP
    """A CLIP checkpoint, or a vision transformer. It is frozen."""
    text_encoder: str | None = None
    """A text encoder, for an image encoder that is not a CLIP checkpoint. It is frozen."""
    size: tuple[PositiveInt, PositiveInt] | None = None
    """The input height and width in pixels, rounded to whole patches. Default: derived from the encoder and data."""
    primary: str | None = None
    """The class that is the primary organ of every frame. Default: the one that the data names, or else the largest."""
    fine_prompts: StrictBool = False
    """Whether the prompt also describes the size and shape of the primary organ."""
    patch_hidden: NonNegativeInt = 0
    """The width of a patch classifier whose logits are pooled under the spatial prior. 0 disables it."""
    box_weight: NonNegativeFloat = 0.0
    """The weight of an auxiliary loss on whether each patch lies in a class's box. It needs `patch_hidden`."""
    use_image: StrictBool = True
    """Whether the head receives the image features. Without them it is a control, and saves no checkpoint."""
    context: Literal["true", "shuffled", "name", "none"] = "true"
    """The prompt: the organ with its true position or another frame's, its name alone, or none. The last three are
    controls, and save no checkpoint."""

    @property
    def uses_location(self) -> bool:
        """Whether the head receives a position of the primary organ."""
        return self.context in ("true", "shuffled")

    @property
    def uses_patches(self) -> bool:
        """Whether the head has a patch classifier."""
        return self.use_image and self.patch_hidden > 0


PAPER = PresenceRecipe(name="paper", epochs=12, batch_size=16, learning_rate=2e-3, weight_decay=0.05, warmup=0.1)
POOLED = PAPER.replace_fields(name="pooled", patch_hidden=64, box_weight=30.0)
RECIPES = {"pooled": POOLED, "paper": PAPER}


def build_control_recipes(recipe: PresenceRecipe) -> list[PresenceRecipe]:
    """Return the controls of `recipe`."""
    return [
        recipe.replace_fields(name="prevalence", use_image=False, context="none", epochs=0),
        recipe.replace_fields(name="prompt only", use_image=False),
        recipe.replace_fields(name="image only", context="none"),
        recipe.replace_fields(name="name without position", context="name"),
        recipe.replace_fields(name="shuffled position", context="shuffled"),
    ]
