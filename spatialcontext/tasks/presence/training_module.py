"""The training module of the fusion head, which trains on cached features."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from spatialcontext.data.dataset import Frame
from spatialcontext.hardware import autocast, get_compute_dtype
from spatialcontext.models.classifier.modeling_spatialcontext import (
    FusionHead,
    compute_cell_centers,
    compute_conditional_loss,
)
from spatialcontext.models.classifier.processing_spatialcontext import OrganLocation, build_prompt
from spatialcontext.structures.boxes import Array
from spatialcontext.tasks.presence.context import compute_positive_weights
from spatialcontext.tasks.presence.features import FeatureExtractor
from spatialcontext.tasks.presence.recipes import PresenceRecipe
from spatialcontext.training.loop import Batch

PATCH_LOGIT_OFFSET = 3.0  # A patch is rarely inside a box, whereas a class is often somewhere in the frame.
PREDICTION_BATCH_SIZE = 32


class HeadInputs:
    """The head's inputs for `frames`, on `device`. The inputs that a control's `recipe` removes are zero."""

    def __init__(
        self,
        frames: Sequence[Frame],
        locations: Sequence[OrganLocation],
        features: FeatureExtractor,
        recipe: PresenceRecipe,
        device: torch.device,
    ) -> None:
        self.frames = frames
        self.features = features
        self.device = device
        self.uses_patches = recipe.uses_patches
        organ_names = [features.classes[frame.primary or 0] for frame in frames]
        prompts = [
            build_prompt(name, location if recipe.uses_location else None, recipe.fine_prompts)
            for name, location in zip(organ_names, locations, strict=True)
        ]
        self.image_embeddings = (features.get_image_embeddings(frames) * recipe.use_image).to(device)
        self.text_embeddings = (features.encode_prompts(prompts) * (recipe.context != "none")).to(device)
        self.primaries = torch.tensor([frame.primary for frame in frames], device=device)
        self.primary_boxes = torch.tensor([location.box for location in locations], device=device)

    def run_head(self, head: nn.Module, indices: Array) -> tuple[Tensor, Tensor | None]:
        """Run `head` on the frames at `indices`.

        Returns:
            The logits (batch_size, class_count), and the patch logits (batch_size, patch_count, class_count) if the
            head has a patch classifier.
        """
        patches = None
        if self.uses_patches:
            patches = self.features.read_patch_features([self.frames[index] for index in indices])
            patches = patches.to(self.device, get_compute_dtype(self.device))
        embeddings = (self.image_embeddings[indices], self.text_embeddings[indices])
        with autocast(self.device, self.uses_patches):
            return head(*embeddings, self.primaries[indices], patches, self.primary_boxes[indices])

    @torch.no_grad()
    def predict_scores(self, head: nn.Module) -> Array:
        """Return the (frame_count, class_count) uncalibrated probabilities of `head`."""
        batches = np.array_split(np.arange(len(self.frames)), math.ceil(len(self.frames) / PREDICTION_BATCH_SIZE))
        return torch.cat([self.run_head(head, indices)[0].cpu().double().sigmoid() for indices in batches]).numpy()


class PresenceTrainingModule:
    """Weighted cross-entropy on the frame labels, plus `box_weight` times a cross-entropy on each patch."""

    is_data_parallel = False

    def __init__(self, head: FusionHead, inputs: HeadInputs, box_weight: float) -> None:
        frames = inputs.frames
        self.model = head
        self.inputs = inputs
        self.box_weight = box_weight
        self.frame_names: Sequence[str] = [frame.name for frame in frames]
        self.labels = torch.from_numpy(np.stack([frame.presence for frame in frames])).to(inputs.device)
        self.positive_weights = torch.from_numpy(compute_positive_weights(frames)).float().to(inputs.device)
        self.patch_centers = compute_cell_centers(inputs.features.grid_size, torch.device("cpu")).numpy()
        box_labels = [label for frame in frames for label in frame.ground_truth.labels if label != frame.primary]
        self.has_boxes = torch.from_numpy(np.isin(np.arange(self.labels.shape[1]), box_labels)).to(inputs.device)
        head.image_norm.fit(inputs.image_embeddings)
        head.text_norm.fit(inputs.text_embeddings)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.model.parameters())}]

    def _build_patch_labels(self, frame: Frame) -> Array:
        """Return (patch_count, class_count) labels: 1 in the central two thirds of a box, and 0 elsewhere.

        The primary organ, and any class that is present without a box, are -1.
        """
        boxes = frame.normalized_boxes
        radii = np.maximum(boxes[:, 2:] / 3, self.patch_centers[0])  # At least half a patch.
        is_inside = (np.abs(self.patch_centers - boxes[:, None, :2]) <= radii[:, None]).all(-1)
        labels = np.zeros((len(self.patch_centers), len(frame.presence)), np.float32)
        np.maximum.at(labels.T, frame.ground_truth.labels, is_inside)
        labels[:, frame.weak_label_mask] = -1
        labels[:, frame.primary] = -1
        return labels

    def _compute_patch_loss(self, patch_logits: Tensor, indices: Array) -> Tensor:
        patch_labels = np.stack([self._build_patch_labels(self.inputs.frames[index]) for index in indices])
        labels = torch.from_numpy(patch_labels).to(patch_logits.device)
        # A class without any training box, as in DSAD, would otherwise learn that no patch ever shows it.
        is_valid = (labels >= 0) & self.has_boxes
        logits = patch_logits - PATCH_LOGIT_OFFSET
        losses = functional.binary_cross_entropy_with_logits(logits, labels.clamp(min=0), reduction="none")
        return (losses * is_valid).mean()

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        indices = batch.indices
        logits, patch_logits = self.inputs.run_head(model, indices)
        loss = compute_conditional_loss(
            logits, self.labels[indices], self.inputs.primaries[indices], self.positive_weights
        )
        if patch_logits is None or not self.box_weight:
            return loss
        return loss + self.box_weight * self._compute_patch_loss(patch_logits, indices)
