"""A detector with its training data and loss, as the training loop uses it."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from spatialcontext.data.dataset import Frame
from spatialcontext.hardware import autocast, get_compute_dtype
from spatialcontext.models.gsp.gsp_backbone import freeze_backbone, get_backbone_depths
from spatialcontext.models.gsp.gsp_loss import Labels
from spatialcontext.models.gsp.gsp_vit import CachedHiddenStates, run_frozen_blocks, supports_caching
from spatialcontext.structures.boxes import Array
from spatialcontext.tasks.detection.augmentation import (
    AugmentationParameters,
    augment_class_maps,
    augment_images,
    sample_augmentation,
    transform_boxes,
)
from spatialcontext.tasks.detection.frame_store import FrameStore
from spatialcontext.tasks.detection.geometry import Roi, compute_proposal_count, count_max_instances
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.training.cache import ArrayCache, compute_cache_key
from spatialcontext.training.loop import Batch

MAX_CACHE_BYTES = 20 << 30  # Beyond it, augmentations are sampled and encoded at every step.


class TrainingData(NamedTuple):
    frames: Sequence[Frame]
    store: FrameStore
    size: tuple[int, int]  # The height and width of an augmented image.
    roi: Roi | None = None
    total_frame_count: int = 0  # Of the whole dataset, so that all folds decide equally whether to cache.


def normalize_images(images: Tensor, processor: Any) -> Tensor:
    """Normalize (batch_size, 3, height, width) `images`, with values from 0 to 1, as `processor` does."""
    if not processor.do_normalize:
        return images
    mean, std = (images.new_tensor(values)[:, None, None] for values in (processor.image_mean, processor.image_std))
    return (images - mean) / std


class DetectionTrainingModule(ABC):
    """Freezing, learning rates and augmentation, which GSP-DAB-DETR and the baselines share."""

    is_data_parallel = True
    backbone_pattern = "backbone"  # Matches the names of the backbone's parameters.

    def __init__(self, model: Any, processor: Any, data: TrainingData, recipe: DetectorRecipe) -> None:
        self.model = model
        self.processor = processor
        self.data = data
        self.recipe = recipe
        self.frame_names: Sequence[str] = [frame.name for frame in data.frames]
        self.depths = get_backbone_depths(model, self.backbone_pattern)
        self.max_depth = max((depth or 0 for depth in self.depths.values()), default=0)
        default_count = int(self.max_depth * (1 - recipe.trained_share) + 1e-6)
        self.frozen_depth = min(default_count if recipe.frozen_blocks is None else recipe.frozen_blocks, self.max_depth)
        freeze_backbone(model, self.frozen_depth, self.backbone_pattern)

    @abstractmethod
    def compute_loss(self, model: Any, batch: Batch) -> Tensor:
        """Return the scalar loss of `batch`. `model` is `self.model`, wrapped in distributed training."""

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's groups, with layer-wise learning rate decay in the backbone."""
        recipe = self.recipe
        groups: dict[float, list[Tensor]] = {}
        for name, parameter in self.model.named_parameters():
            learning_rate = recipe.learning_rate
            if name in self.depths:
                later_block_count = self.max_depth - (self.depths[name] or self.max_depth)
                learning_rate *= recipe.backbone_rate * recipe.layer_decay**later_block_count
            if parameter.requires_grad:
                groups.setdefault(learning_rate, []).append(parameter)
        return [{"params": parameters, "lr": learning_rate} for learning_rate, parameters in groups.items()]

    def choose_augmentation(self, frame: Frame, index: int, seed: int | Sequence[int]) -> AugmentationParameters:
        """Sample the augmentation number `index` of `frame`. With an ROI, every odd one is an ROI crop."""
        roi = self.data.roi if index % 2 else None
        return sample_augmentation(frame, self.recipe.augmentation, self.data.size, roi, seed)

    def choose_samples(self, batch: Batch) -> tuple[list[Frame], list[AugmentationParameters]]:
        """Return the frames of `batch`, and an augmentation for each."""
        frames = [self.data.frames[index] for index in batch.indices]
        augmentation_indices = (batch.epoch + batch.indices).tolist()
        seeds = batch.seeds.tolist()
        return frames, list(map(self.choose_augmentation, frames, augmentation_indices, seeds, strict=True))

    def build_images(self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]) -> Tensor:
        """Return the augmented `pixel_values`, on the model's device."""
        images = self.data.store.read(frames, self.model.device)[:, :3]
        return normalize_images(augment_images(images, augmentations, self.data.size), self.processor)

    def build_labels(self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]) -> Labels:
        """Return the augmented boxes, in transformers' `labels` format."""
        labels = []
        for frame, augmentation in zip(frames, augmentations, strict=True):
            boxes, is_visible = transform_boxes(self.data.store.boundary_points[frame], augmentation.transform)
            arrays = {
                "boxes": boxes.astype(np.float32),
                "class_labels": frame.ground_truth.labels[is_visible],
                "annotated_classes": frame.is_exhaustive.astype(np.float32),
            }
            labels.append({name: torch.from_numpy(values) for name, values in arrays.items()})
        return labels


class GspTrainingModule(DetectionTrainingModule):
    """With `cached_views`, a frame's augmentations are seeded by its content, so that all runs share their encoding."""

    def __init__(
        self, model: Any, processor: Any, data: TrainingData, recipe: DetectorRecipe, cache_directory: Path
    ) -> None:
        super().__init__(model, processor, data, recipe)
        model.config.frozen_depth = self.frozen_depth
        self.mask_size = (data.size[0] // 2, data.size[1] // 2)  # Of the targets. It is finer than the mask head.
        self.augmentation_count = 2 * math.ceil(recipe.cached_views * recipe.epochs / 2)
        self.cache = ArrayCache(cache_directory / self._compute_cache_key()) if self._can_cache() else None

    def _can_cache(self) -> bool:
        backbone_config = self.model.config.backbone_config
        if not (self.augmentation_count and self.frozen_depth and supports_caching(backbone_config)):
            return False
        sample_bytes = 2 * backbone_config.hidden_size * math.prod(self.data.size) / backbone_config.patch_size**2
        return self.data.total_frame_count * self.augmentation_count * sample_bytes <= MAX_CACHE_BYTES

    def _compute_cache_key(self) -> str:
        frozen = (parameter for parameter in self.model.model.vision_model.parameters() if not parameter.requires_grad)
        sizes = (self.data.size, self.data.store.size, self.model.config.backbone_config.out_indices)
        return compute_cache_key(frozen, sizes, get_compute_dtype(self.model.device))

    def choose_augmentation(self, frame: Frame, index: int, seed: int | Sequence[int]) -> AugmentationParameters:
        if self.cache is not None:
            seed = (int(frame.digest, 16), index % self.augmentation_count)
        return super().choose_augmentation(frame, index, seed)

    @torch.no_grad()
    def _encode_sample(self, frame: Frame, augmentation: AugmentationParameters) -> Array:
        """Encode one sample alone, so that the result does not depend on the batch that first needs it."""
        with autocast(self.model.device):
            images = self.build_images([frame], [augmentation])
            states = run_frozen_blocks(self.model.model.vision_model, images, self.frozen_depth)
        return states[0].half().cpu().numpy()

    def build_inputs(
        self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]
    ) -> Tensor | CachedHiddenStates:
        """Return the model's input: cached hidden states where possible, else images."""
        if self.cache is None:
            return self.build_images(frames, augmentations)
        states = []
        for frame, augmentation in zip(frames, augmentations, strict=True):
            content = frame.digest.encode() + augmentation.transform.tobytes() + augmentation.color_factors.tobytes()
            key = hashlib.sha256(content).hexdigest()[:32]
            states.append(self.cache.get_or_compute(key, partial(self._encode_sample, frame, augmentation)))
        batch_states = torch.from_numpy(np.stack(states)).to(self.model.device)
        return CachedHiddenStates(batch_states.float(), self.frozen_depth, self.data.size)

    def _count_proposals(self, batch: Batch) -> int | None:
        """Return the proposals for each class in `batch`. Only a batch with a crowded frame gets the extra ones."""
        config = self.model.config
        if not config.usual_proposals:
            return None
        instance_count = max(count_max_instances(self.data.frames[index]) for index in batch.global_indices)
        return min(config.proposals_per_class, max(config.usual_proposals, compute_proposal_count(instance_count)))

    def build_labels(self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]) -> Labels:
        labels = super().build_labels(frames, augmentations)
        store = self.data.store
        if self.recipe.use_masks:
            class_maps = augment_class_maps(store.read(frames, self.model.device)[:, 3], augmentations, self.mask_size)
            for label, frame, class_map in zip(labels, frames, class_maps, strict=True):
                label |= {"class_map": class_map, "has_mask": torch.from_numpy(store.has_mask[frame]).float()}
        return labels

    def compute_loss(self, model: Any, batch: Batch) -> Tensor:
        frames, augmentations = self.choose_samples(batch)
        labels = self.build_labels(frames, augmentations)
        inputs = self.build_inputs(frames, augmentations)
        proposal_count = self._count_proposals(batch)
        with autocast(self.model.device):
            return model(pixel_values=inputs, labels=labels, proposals_per_class=proposal_count).loss.float()
