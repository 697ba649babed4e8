"""One fold's `GSPConfig` fields, from the recipe, the initial checkpoint and the training frames."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from huggingface_hub.errors import StrictDataclassError

from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.offsets import (
    MIN_OFFSETS,
    Gaussian,
    PairPrior,
    build_pair_priors,
    build_prior_config_fields,
    find_single_instance_classes,
)
from spatialcontext.data.validation import ClassRoles
from spatialcontext.errors import OptionError
from spatialcontext.metrics.segmentation import get_class_masks
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.tasks.detection import geometry
from spatialcontext.tasks.detection.geometry import Roi
from spatialcontext.tasks.detection.init_checkpoint import DETECTOR_MODEL_TYPES, ConfigFields, InitCheckpoint
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.training.experiment import Experiment, FoldJob

# The weights of the mask in the box and in the score, for a class whose mask determines its box.
MASK_BOX_WEIGHT = 0.9
MASK_SCORE_WEIGHT = 0.9

_DERIVED_FIELDS = {
    **dict.fromkeys(("id2label", "label2id", "category_ids", "fitted_classes", "lineage"), "is derived from the data"),
    **dict.fromkeys(("thresholds", "score_shifts"), "is chosen on out-of-fold predictions"),
    **dict.fromkeys(("familiar", "int8"), "is calibrated after training"),
    **dict.fromkeys(("close_up", "close_up_classes"), "is derived from the data and the recipe's close_up"),
    **dict.fromkeys(("prior_means", "prior_stds", "prior_pairs"), "is fitted to each fold's training frames"),
    "frozen_depth": "is set by the recipe's frozen_blocks",
    "anchor_classes": "is set by --anchors",
    "look_size": "is set by --size",
    "backbone_config": "is set by --init",
}
_DECODING_FIELDS = ("max_instances", "mask_box_weights", "mask_score_weights")
_PROPOSAL_FIELDS = (
    "merge_duplicates",
    "proposal_upscale",
    "usual_proposals",
    "lone_classes",
    "connected_classes",
    "prior_shifts_roi",
    *_DECODING_FIELDS,
)
_UNUSED_FIELDS = ("cls_loss_coefficient", "random_refpoints_xy", "init_xavier_std", "query_dim", "dilation")
_INHERITED_FIELDS = ("outlines", "query_masks", "proposals_per_class", "extra_views", "num_queries")


@dataclass(frozen=True)
class ResolvedConfig:
    fields: ConfigFields
    size: tuple[int, int]  # The height and width of one pass.
    roi: Roi | None
    prior: list[PairPrior]
    notes: list[str]  # For the log.

    def describe_passes(self) -> str | None:
        """Return the words that follow the input size in a report, if inference has more than one pass."""
        if self.roi:
            return f"and an ROI pass on {self.roi.scale:g} of its sides"
        scales = ", ".join(f"{scale:g}" for scale in self.fields.get("extra_views") or ())
        return f"predicts at 1, {scales} times that" if scales else None


def build_class_fields(dataset: AnnotatedDataset) -> ConfigFields:
    """Return the config fields that name the classes of `dataset`."""
    return {
        "id2label": dict(enumerate(dataset.classes)),
        "label2id": {name: index for index, name in enumerate(dataset.classes)},
        "category_ids": dataset.category_ids,
    }


def _validate_overrides(overrides: ConfigFields, has_proposals: bool) -> None:
    field_names = {field.name for field in fields(GSPConfig)}
    for name in overrides:
        if name not in field_names:
            raise OptionError(f"--overrides model.{name}: GSPConfig has no field {name!r}.")
        if name in _DERIVED_FIELDS:
            raise OptionError(f"model.{name} cannot be overridden: it {_DERIVED_FIELDS[name]}.")
        if name in _UNUSED_FIELDS or (name == "num_queries" if has_proposals else name in _PROPOSAL_FIELDS):
            raise OptionError(f"model.{name} has no effect on this model. Remove it from --overrides.")


def resolve_architecture(recipe: DetectorRecipe, checkpoint: InitCheckpoint) -> ConfigFields:
    """Return the architecture of the recipe or of a GSP `checkpoint`, with the user's validated overrides."""
    if checkpoint.model_type == GSPConfig.model_type:
        architecture = {name: checkpoint.config[name] for name in _INHERITED_FIELDS if name in checkpoint.config}
    elif recipe.proposals and checkpoint.model_type in DETECTOR_MODEL_TYPES:
        raise OptionError(
            f"The recipe {recipe.name} starts from a backbone or a GSP checkpoint. For a {checkpoint.model_type} "
            "checkpoint, use --recipe paper."
        )
    else:
        architecture = {"proposals_per_class": int(recipe.proposals)} | recipe.architecture
    if recipe.model.get("outlines") is False:
        architecture["query_masks"] = False
    architecture |= recipe.model
    _validate_overrides(recipe.model, bool(architecture["proposals_per_class"]))
    # Per-class fields are validated when the model is built, with the data's classes.
    class_independent = {name: value for name, value in architecture.items() if name not in _DECODING_FIELDS}
    try:
        GSPConfig(**class_independent, backbone_config={"model_type": "resnet"})
    except (StrictDataclassError, ValueError) as error:
        raise OptionError(f"The model cannot have these fields: {' '.join(str(error).split())}") from None
    return architecture


def compute_max_detections(frames: Sequence[Frame]) -> int:
    """Return a detection limit that exceeds the box count of the most crowded frame by half."""
    return max(GSPConfig.most_detections, math.ceil(1.5 * max(len(frame.ground_truth) for frame in frames)))


def _build_capacity_fields(frames: Sequence[Frame], architecture: ConfigFields) -> ConfigFields:
    """Return query and detection counts that suffice for the most crowded frame."""
    max_detections = compute_max_detections(frames)
    if architecture["proposals_per_class"]:
        max_instances = max(map(geometry.count_max_instances, frames))
        return {
            "most_detections": max_detections,
            "proposals_per_class": geometry.compute_proposal_count(max_instances),
            "usual_proposals": geometry.compute_default_proposal_count(frames),
        }
    box_count = max(len(frame.ground_truth) for frame in frames)
    query_count = architecture.get("num_queries") or GSPConfig.num_queries
    if box_count > query_count:
        raise OptionError(
            f"A frame has {box_count} boxes, but the model has {query_count} queries. Use another recipe, or "
            f"--overrides model.num_queries={max_detections}."
        )
    return {"most_detections": max_detections}


def _build_decoding_fields(
    frames: Sequence[Frame], roles: ClassRoles, size: tuple[int, int], stride: int, has_query_masks: bool
) -> ConfigFields:
    """Return the per-class decoding fields. The mask determines the box of a wide single instance or instrument."""
    class_count = len(frames[0].presence)
    wide_classes = geometry.find_wide_classes(frames, size, stride)
    single_classes = set(find_single_instance_classes(frames, class_count, tolerance=0.01)).intersection(wide_classes)
    segmented_instruments = {
        label for label in roles.instruments if any(get_class_masks(frame.ground_truth, label) for frame in frames)
    }
    connected_classes = sorted(segmented_instruments.intersection(wide_classes) - single_classes)
    is_from_mask = [label in (*single_classes, *connected_classes) for label in range(class_count)]
    box_weight, score_weight = (MASK_BOX_WEIGHT, MASK_SCORE_WEIGHT) if has_query_masks else (1.0, 1.0)
    max_detections = compute_max_detections(frames)
    return {
        "max_instances": [1 if label in single_classes else max_detections for label in range(class_count)],
        "connected_classes": connected_classes,
        "mask_box_weights": [box_weight * flag for flag in is_from_mask],
        "mask_score_weights": [score_weight * flag for flag in is_from_mask],
    }


def _list_notes(experiment: Experiment, roles: ClassRoles, gaussians: list[Gaussian], roi: Roi | None) -> list[str]:
    classes = experiment.dataset.classes
    notes = [f"Anchors: {', '.join(classes[index] for index in roles.anchors)}; {len(gaussians)} Gaussian(s)."]
    if roles.anchors != experiment.roles.anchors:
        notes.append("They differ from the whole dataset's, by which the report groups classes: see --anchors.")
    fitted_pairs = {(gaussian.dependent, gaussian.anchor) for gaussian in gaussians}
    rare_pairs = [
        f"{classes[dependent]} from {classes[anchor]}"
        for dependent in roles.dependents
        for anchor in roles.anchors
        if (dependent, anchor) not in fitted_pairs
    ]
    if rare_pairs:
        notes.append(f"No prior, with under {MIN_OFFSETS} co-occurrences, for: {', '.join(rare_pairs)}.")
    if roi:
        notes.append(f"The ROI is centered on: {', '.join(classes[index] for index in roi.classes)}.")
    return notes


def resolve_config(
    experiment: Experiment, recipe: DetectorRecipe, checkpoint: InitCheckpoint, job: FoldJob
) -> ResolvedConfig:
    """Derive the config of `job` from its training frames alone."""
    frames = job.training_frames
    classes = experiment.dataset.classes
    roles = experiment.assign_fold_roles(frames)
    architecture = resolve_architecture(recipe, checkpoint)
    has_masks = architecture.get("outlines", False)
    roi = geometry.choose_roi(frames, roles, len(classes)) if recipe.close_up and has_masks else None
    size = geometry.choose_size(frames, len(classes), recipe, checkpoint.size_divisor, roi)
    gaussians, offsets = geometry.fit_prior(frames, roles, recipe, job.seed)

    derived = build_class_fields(experiment.dataset) | build_prior_config_fields(gaussians)
    derived |= _build_capacity_fields(frames, checkpoint.config | architecture)
    derived |= {
        "fitted_classes": classes,
        "prior_strength": recipe.prior_strength,
        "anchor_classes": roles.anchors,
        "lone_classes": find_single_instance_classes(frames, len(classes)),
        "look_size": list(size) if roi else None,
        "close_up": roi and roi.scale,
        "close_up_classes": roi and roi.classes,
        "close_up_centre": roi.compute_mean_center(frames) if roi and recipe.close_up == "fixed" else None,
    }
    if has_masks:
        has_query_masks = architecture.get("query_masks", False)
        derived |= _build_decoding_fields(frames, roles, size, checkpoint.size_divisor, has_query_masks)
    if "proposals_per_class" in recipe.model:
        derived["usual_proposals"] = None
    for name in _DECODING_FIELDS:
        if len(recipe.model.get(name) or classes) != len(classes):
            raise OptionError(f"model.{name} is {recipe.model[name]}, but needs one value for each of {classes}.")
    prior = build_pair_priors(gaussians, offsets, classes)
    notes = _list_notes(experiment, roles, gaussians, roi)
    return ResolvedConfig(architecture | derived | recipe.model, size, roi, prior, notes)
