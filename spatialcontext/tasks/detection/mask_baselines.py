"""transformers' semantic and universal segmentation models as baselines, each with its own loss."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from spatialcontext.data.dataset import Frame
from spatialcontext.errors import CheckpointError, DataError, is_out_of_memory, summarize_error
from spatialcontext.hardware import autocast
from spatialcontext.structures import masks
from spatialcontext.tasks.detection.augmentation import AugmentationParameters, augment_class_maps
from spatialcontext.tasks.detection.baselines import BaselineLearner, require_exhaustive_frames
from spatialcontext.tasks.detection.initialization import initialize_baseline
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.tasks.detection.training_module import DetectionTrainingModule, TrainingData
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.loop import Batch


class SemanticTrainingModule(DetectionTrainingModule):
    """The targets are class maps, whose value 0 is the background and 255 is ignored."""

    # These models name their encoder `backbone`, `pixel_level_module.encoder` or after themselves. EoMT is its encoder.
    backbone_pattern = r"backbone|pixel_level_module\.encoder|^(segformer|beit|data2vec|dpt|mobile|embeddings|layers)"

    def build_targets(self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]) -> dict[str, Any]:
        """Return the keyword arguments with which the model computes its loss."""
        class_maps = self.data.store.read(frames, self.model.device)[:, 3]
        return {"labels": augment_class_maps(class_maps, augmentations, self.data.size).long()}

    def compute_loss(self, model: Any, batch: Batch) -> Tensor:
        frames, augmentations = self.choose_samples(batch)
        targets = self.build_targets(frames, augmentations)
        with autocast(self.model.device):
            return model(pixel_values=self.build_images(frames, augmentations), **targets).loss.float()


class UniversalTrainingModule(SemanticTrainingModule):
    """The targets are a mask and a class for each instance."""

    def _build_instance_masks(self, frame: Frame) -> Tensor:
        """Return (instance_count, height, width) booleans: the class map within each instance's mask or box."""
        class_map = self.data.store.read([frame], self.model.device)[0, 3]
        ground_truth = frame.ground_truth
        regions = np.zeros((len(ground_truth), frame.height, frame.width), np.uint8)
        for region, box, rle in zip(regions, ground_truth.boxes, ground_truth.outlines, strict=True):
            region[:] = masks.decode(rle or masks.from_box(box, frame.width, frame.height))
        is_inside = functional.interpolate(torch.from_numpy(regions)[:, None], class_map.shape, mode="nearest-exact")
        values = torch.from_numpy(ground_truth.labels + 1).to(class_map.device)
        return (class_map == values[:, None, None]) & is_inside[:, 0].to(class_map.device, torch.bool)

    def build_targets(self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]) -> dict[str, Any]:
        mask_labels, class_labels = [], []
        for frame, augmentation in zip(frames, augmentations, strict=True):
            instance_masks = self._build_instance_masks(frame).float()
            if len(instance_masks):
                instance_masks = augment_class_maps(
                    instance_masks, [augmentation] * len(instance_masks), self.data.size
                )
            is_visible = instance_masks.flatten(1).any(1)
            mask_labels.append(instance_masks[is_visible])
            class_labels.append(torch.from_numpy(frame.ground_truth.labels).to(is_visible.device)[is_visible])
        return {"mask_labels": mask_labels, "class_labels": class_labels}


class MaskBaselineLearner(BaselineLearner):
    """A segmentation baseline, with the same frames, masks, augmentation and loop as GSP-DAB-DETR."""

    def __init__(self, experiment: Experiment, recipe: DetectorRecipe) -> None:
        super().__init__(experiment, recipe)
        if self.init_checkpoint.segmentation_kind is None:
            raise CheckpointError(f"{recipe.init} is not a semantic or universal segmentation model of transformers.")
        if not experiment.dataset.has_masks:
            raise DataError(f"{recipe.init} learns masks, and the data has only boxes. Give a detection model.")
        require_exhaustive_frames(experiment.dataset.frames, recipe.init, "leave it out of --baselines")
        self.is_semantic = self.init_checkpoint.segmentation_kind == "semantic"

    def choose_size(self, job: FoldJob) -> tuple[int, int]:
        """A plain ViT encoder has position embeddings for one square size, to which frames are stretched."""
        config = self.init_checkpoint.config
        if self.init_checkpoint.model_type in ("eomt", "eomt_dinov3", "beit", "data2vec-vision", "dpt"):
            return config["image_size"], config["image_size"]
        return super().choose_size(job)

    def _build_processor(self, size: tuple[int, int]) -> Any:
        """Return a processor that resizes as training does, and can post-process this kind of model."""
        settings = {"size": {"height": size[0], "width": size[1]}, **self.init_checkpoint.read_normalization()}
        if self.is_semantic:
            return transformers.SegformerImageProcessor(**settings)
        return transformers.Mask2FormerImageProcessor(**settings, size_divisor=1)

    def _validate_model(self, model: Any, size: tuple[int, int]) -> None:
        try:
            with torch.no_grad():
                model.eval()(pixel_values=torch.zeros(1, 3, *size, device=model.device))
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
            raise CheckpointError(
                f"{self.recipe.init} cannot segment a frame of {size[0]}x{size[1]} alone ({summarize_error(error)})."
            ) from None

    def build_training_module(self, job: FoldJob, frames: Sequence[Frame], verbose: bool) -> DetectionTrainingModule:
        size = self.choose_size(job)
        torch.manual_seed(job.seed)
        names = ["background"] * self.is_semantic + self.experiment.dataset.classes
        fields = {"id2label": dict(enumerate(names)), "label2id": {name: index for index, name in enumerate(names)}}
        initialized = initialize_baseline(self.init_checkpoint, fields | self.recipe.model)
        model = initialized.model.to(job.device)
        self._validate_model(model, size)
        if verbose:
            self.log_model(job, initialized, size)
        frames = [frame for frame in frames if frame.is_exhaustive.all()] or frames
        data = TrainingData(frames, self.load_frames(job, frames, size), size)
        module_class = SemanticTrainingModule if self.is_semantic else UniversalTrainingModule
        return module_class(model, self._build_processor(size), data, self.recipe)
