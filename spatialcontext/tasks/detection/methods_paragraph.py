"""The detector's sentences in a paper's methods section, from the recipe that it trained with."""

from collections.abc import Sequence

from spatialcontext.data.dataset import Frame
from spatialcontext.reporting.methods_paragraph import describe_initial_weights, describe_training
from spatialcontext.reporting.summary import join_with_and
from spatialcontext.runs.methods import MethodResults
from spatialcontext.tasks.detection.recipes import DAB_DETR, PAPER, SAM, STRONG_STUDENT, STUDENT, DetectorRecipe
from spatialcontext.tasks.detection.unmasked_objects import find_unmasked_objects


def _describe_mask_targets(recipe: DetectorRecipe, frames: Sequence[Frame]) -> list[str]:
    """Return the source of the training masks of those objects in `frames` that have only a box, if there are any."""
    unmasked_count = sum(rle is None for frame in frames for rle in frame.ground_truth.outlines)
    generated_count = sum(len(find_unmasked_objects(frame)) for frame in frames) if recipe.outliner else 0
    phrases = []
    if generated_count:
        model_name = SAM if recipe.outliner == SAM else "SAM 2"  # Another value may be a local path.
        phrases.append(f"structures with only a box got training masks from {model_name}")
    if unmasked_count > generated_count:
        subject = "those too small for that" if generated_count else "structures with only a box"
        phrases.append(f"{subject} were learned as filled rectangles")
    return phrases


def _list_departures(recipe: DetectorRecipe, method: MethodResults, frames: Sequence[Frame]) -> list[str]:
    training = next(iter(method.training.values()))
    architecture = recipe.architecture | recipe.model
    departures = []
    if training.init_checkpoint != DAB_DETR:
        departures.append("it did not start from DAB-DETR's weights")
    if recipe.proposals:
        departures.append("its queries came from a dense proposal head and not from learned anchors")
    if "decoder_layers" in architecture:
        departures.append(f"its decoder had {architecture['decoder_layers']} layers")
    if architecture.get("outlines") and architecture.get("query_masks"):
        departures.append(
            "each query predicted a mask as a residual to a per-class segmentation, and for a single-instance class "
            "the box and score came mostly from that mask"
        )
    elif architecture.get("outlines"):
        departures.append(
            "it predicted a per-class segmentation, from which alone, without the decoder, came the mask, box and "
            "score of a single-instance class"
        )
    if training.inference_passes:
        departures.append("it made more than one forward pass on each frame")
    pair_priors = [pair for fold in method.training.values() for pair in fold.prior]
    if recipe.prior_strength and any(len(pair.gaussians) > 1 for pair in pair_priors):
        departures.append("a pair of classes with bimodal offsets had two Gaussians")
    if recipe.use_masks:
        departures += _describe_mask_targets(recipe, frames)
    if recipe.epochs != PAPER.epochs or recipe.max_steps:
        departures.append(f"its schedule was not the paper's {PAPER.epochs} epochs")
    return [*departures, "frames were never flipped"]


def _describe_prior(recipe: DetectorRecipe, method: MethodResults) -> str:
    if not recipe.prior_strength:
        return "that was turned off"
    if not any(fold.prior for fold in method.training.values()):
        return "that had no effect, because no pair of classes could be fitted"
    strengths = [f"{fold.recipe_fields['prior_strength']:g}" for fold in method.training.values()]
    strength = strengths[0] if len(set(strengths)) == 1 else f"{join_with_and(strengths)} in the respective folds"
    shuffling = ", and then rotated at random as a control" if recipe.shuffled_prior else ""
    return f"of strength λ = {strength}, fitted on the training videos{shuffling}"


def _format_range(counts: Sequence[int]) -> str:
    return str(counts[0]) if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"


def _describe_distillation(recipe: DetectorRecipe, method: MethodResults) -> str:
    records = [fold.distillation for fold in method.training.values() if fold.distillation]
    if not records:
        is_control = recipe.name in (STUDENT.name, STRONG_STUDENT.name)
        return " As a student's control, it repeated its frames to fill the student's epochs." if is_control else ""
    human_count = _format_range([fold.training_frame_count for fold in method.training.values()])
    model_count = _format_range([record.frame_count for record in records])
    return (
        f" Half of its samples were from {human_count} human-labelled frames, and half from {model_count} "
        "model-labelled frames for each fold, none of a held-out case. The soft masks and boxes of those came from "
        "the same fold's teacher, a GSP-DAB-DETR under the recipe "
        f"'{records[0].teacher_recipe}' from {records[0].teacher_init}. It was scored against human labels only."
    )


def describe_detector(recipe: DetectorRecipe, method: MethodResults, frames: Sequence[Frame]) -> str:
    """Describe the model and its training on `frames`, with every departure from the GSP paper."""
    training = next(iter(method.training.values()))
    if recipe.family == "yolo":
        return (
            f"The detector was a baseline, trained from {describe_initial_weights(training)} for {recipe.epochs} "
            f"epochs with batch size {recipe.batch_size}, by Ultralytics' trainer with its own optimizer."
        )
    if recipe.family != "gsp":
        kind = "segmentation baseline" if recipe.family == "segmentation" else "baseline"
        return f"The detector was a {kind} without a spatial prior. {describe_training(recipe, training)}"
    return (
        "The detector was GSP-DAB-DETR [@li2026gsp], a DAB-DETR [@liu2022dabdetr] with a Gaussian spatial prior "
        f"{_describe_prior(recipe, method)}. It departs from that paper in that "
        f"{'; '.join(_list_departures(recipe, method, frames))}. {describe_training(recipe, training)}"
        f"{_describe_distillation(recipe, method)}"
    )
