"""Any `AutoModelForObjectDetection` checkpoint as a baseline, with its own loss and post-processing."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoImageProcessor

from spatialcontext.data.dataset import Frame
from spatialcontext.errors import CheckpointError, DataError
from spatialcontext.hardware import autocast
from spatialcontext.models.gsp.gsp_proposals import MASKED_LOGIT
from spatialcontext.pretrained import get_public_name
from spatialcontext.runs.records import FoldSetup
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.detection import geometry
from spatialcontext.tasks.detection.baseline_predictor import BaselinePredictor
from spatialcontext.tasks.detection.initialization import initialize_baseline
from spatialcontext.tasks.detection.learner import TransformersLearner
from spatialcontext.tasks.detection.model_config import build_class_fields
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.tasks.detection.training_module import DetectionTrainingModule, TrainingData
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.loop import Batch

MIN_EXHAUSTIVE_FRACTION = 0.9  # Of the frames, which a baseline must be able to train on for a fair comparison.


def require_exhaustive_frames(frames: Sequence[Frame], baseline_name: str, hint: str) -> None:
    """Raise `DataError` if too many `frames` have an unknown class, for a baseline that must leave those out."""
    if (usable_count := sum(frame.is_exhaustive.all() for frame in frames)) < MIN_EXHAUSTIVE_FRACTION * len(frames):
        raise DataError(
            f"In {len(frames) - usable_count} of {len(frames)} frames a class is unknown, which {baseline_name} would "
            f"learn as absent. That would favor the other methods: {hint}."
        )


def mask_unannotated_classes(logits: Tensor, annotated_classes: Tensor) -> Tensor:
    """Mask the logits of the classes that are not annotated in an image, so that they are not learned as negatives.

    Args:
        logits: (batch_size, query_count, class_count), optionally with a layer dimension. A softmax has one more
            logit, for "no object", which absorbs the probability of the masked classes.
        annotated_classes: (batch_size, class_count), 0 for a class that may be present without a box.
    """
    batch_size, class_count = annotated_classes.shape
    batch_axis = logits.dim() - 3 if logits.shape[-3] == batch_size else 0
    is_annotated = annotated_classes.bool().view(batch_size, *[1] * (logits.dim() - batch_axis - 2), class_count)
    masked = logits[..., :class_count].where(is_annotated, MASKED_LOGIT)
    if logits.shape[-1] == class_count:
        return masked
    unannotated = logits[..., :class_count].detach().where(~is_annotated, MASKED_LOGIT)
    no_object = torch.cat((unannotated, logits[..., class_count:]), -1).logsumexp(-1, keepdim=True)
    return torch.cat((masked, no_object), -1)


class BaselineTrainingModule(DetectionTrainingModule):
    """Trains with the model's own loss. Hooks on its class heads mask the classes that are not annotated."""

    def compute_loss(self, model: Any, batch: Batch) -> Tensor:
        frames, augmentations = self.choose_samples(batch)
        device = self.model.device
        labels = [
            {name: value.to(device) for name, value in label.items()}
            for label in self.build_labels(frames, augmentations)
        ]
        annotated_classes = torch.stack([label.pop("annotated_classes") for label in labels])
        heads = () if all(frame.is_exhaustive.all() for frame in frames) else self._find_class_heads()
        with ExitStack() as hooks, autocast(device):
            for head in heads:
                hook = head.register_forward_hook(
                    lambda _, __, logits: mask_unannotated_classes(logits, annotated_classes)
                )
                hooks.callback(hook.remove)
            return model(pixel_values=self.build_images(frames, augmentations), labels=labels).loss.float()

    def _find_class_heads(self) -> list[torch.nn.Module]:
        class_count = self.model.config.num_labels
        heads: list[torch.nn.Module] = [
            module
            for name, module in self.model.named_modules()
            if isinstance(module, torch.nn.Linear)
            and module.out_features in (class_count, class_count + 1)
            and ("class" in name or "score_head" in name)
        ]
        if not heads:
            raise CheckpointError(
                f"{self.recipe.init} has no recognizable class head, so it would learn the classes that are unknown in "
                "a frame as absent."
            )
        return heads


class BaselineLearner(TransformersLearner):
    """A baseline detector, with the same frames, augmentation and loop as GSP-DAB-DETR."""

    def __init__(self, experiment: Experiment, recipe: DetectorRecipe) -> None:
        super().__init__(experiment, recipe)
        if recipe.family == "auto" and self.init_checkpoint.segmentation_kind:
            raise CheckpointError(f"{recipe.init} is a segmentation model. Pass --overrides 'family=\"segmentation\"'.")

    def choose_size(self, job: FoldJob) -> tuple[int, int]:
        class_count = len(self.experiment.dataset.classes)
        return geometry.choose_size(job.training_frames, class_count, self.recipe, self.init_checkpoint.size_divisor)

    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        name = get_public_name(self.recipe.init, f"{self.init_checkpoint.model_type} checkpoint")
        return FoldSetup(start=name, size=self.choose_size(job), is_held_out=self.verify_held_out(job))

    def build_training_module(self, job: FoldJob, frames: Sequence[Frame], verbose: bool) -> DetectionTrainingModule:
        height, width = size = self.choose_size(job)
        torch.manual_seed(job.seed)
        fields = build_class_fields(self.experiment.dataset) | self.recipe.model
        initialized = initialize_baseline(self.init_checkpoint, fields)
        processor = AutoImageProcessor.from_pretrained(
            self.init_checkpoint.path, size={"height": height, "width": width}
        )
        if verbose:
            self.log_model(job, initialized, size)
        model = initialized.model.to(job.device, memory_format=torch.channels_last)
        data = TrainingData(frames, self.load_frames(job, frames, size), size)
        return BaselineTrainingModule(model, processor, data, self.recipe)

    def predict(self, job: FoldJob, checkpoint: Path) -> Iterable[Findings]:
        predictor = BaselinePredictor(checkpoint, self.experiment.dataset.classes, job.training_frames, job.device)
        return predictor.predict_frames(job.validation_frames)
