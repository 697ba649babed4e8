"""The learner of the frame-label classifier and of its controls."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spatialcontext.data.dataset import Frame
from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.modeling_mask_pooling import CONTEXT_GRID_SIZE, MaskPoolingHead
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel
from spatialcontext.options import TrainClassifierOptions
from spatialcontext.pretrained import get_public_name, load_checkpoint
from spatialcontext.runs.directory import Run, SplitId
from spatialcontext.runs.records import FoldSetup
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.tasks.frame_labels.context_masks import ContextMaskProvider
from spatialcontext.tasks.frame_labels.recipes import (
    FrameLabelRecipe,
    build_control_recipes,
    resolve_frame_label_recipe,
)
from spatialcontext.tasks.frame_labels.regression import fit_head
from spatialcontext.tasks.interface import LearnerSet
from spatialcontext.tasks.presence.encoders import load_image_encoder
from spatialcontext.tasks.presence.features import FeatureExtractor
from spatialcontext.tasks.presence.learner import STEP_SECONDS
from spatialcontext.training.cross_validation import FitResult, Learner
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.leakage import check_context
from spatialcontext.training.recipes import StoredRecipe


def _get_soft_targets(frames: Sequence[Frame], classes: Sequence[str]) -> Array:
    """Return the (frame_count, class_count) fractions of positive raters, and NaN where a label is unknown."""
    return np.array(
        [[frame.ground_truth.frame_labels.get(name, np.nan) for name in classes] for frame in frames], float
    )


class FrameLabelLearner(Learner):
    """Fits the mask-pooling head of SpatialContext. A control saves no checkpoint."""

    task = "labeller"
    recipe: FrameLabelRecipe

    def __init__(
        self, experiment: Experiment, recipe: FrameLabelRecipe, context: ContextMaskProvider | None, is_control: bool
    ) -> None:
        self.experiment = experiment
        self.recipe = recipe
        self.context = context if recipe.context else None
        self.is_control = is_control
        self.classes = experiment.dataset.classes
        self.features = experiment.get_or_create("features", self._create_feature_extractor)

    def _create_feature_extractor(self) -> FeatureExtractor:
        encoders = load_image_encoder(self.recipe.image_encoder)
        return FeatureExtractor(encoders, self.recipe.size, self.experiment.dataset, self.experiment.cache_directory)

    def can_train(self, split_id: SplitId) -> bool:
        return self.context is None or self.context.run.is_finished(split_id)

    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        encoder_name = get_public_name(self.recipe.image_encoder) if self.recipe.use_image else None
        if self.context is None:
            return FoldSetup(start=encoder_name, size=self.features.size)
        return FoldSetup(
            start=encoder_name,
            size=self.features.size,
            looks=f"with the masks of the detector '{self.context.run.settings.recipe['name']}'",
            is_held_out=check_context(self.context.run, job),
        )

    def _extract_features(self, job: FoldJob, frames: Sequence[Frame]) -> Tensor:
        """Return the head's (frame_count, feature_count) inputs, on the CPU."""
        self.features.encode_frames(frames, job.device)
        if self.context:
            masks = self.context.predict_masks(job, frames)
        else:
            masks = [torch.zeros(0, *CONTEXT_GRID_SIZE)] * len(frames)
        rows = [
            MaskPoolingHead.extract_features(self.features.read_patch_features([frame]), frame_masks[None])
            for frame, frame_masks in zip(frames, masks, strict=True)
        ]
        return torch.cat(rows)

    def _flag_ood_frames(self, job: FoldJob) -> list[bool]:
        """Return, for each validation frame, whether the filter of the image encoder or of the detector rejects it."""
        frames = job.validation_frames
        ood_flags = np.zeros(len(frames), bool)
        if self.recipe.use_image or not self.is_control:  # Every checkpoint has the encoder's filter.
            self.features.encode_frames([*job.training_frames, *frames], job.device)
            ood_flags |= self.features.flag_out_of_distribution(job.training_frames, frames)
        if self.context:
            ood_flags |= self.context.flag_out_of_distribution(job, frames)
        return ood_flags.tolist()

    @torch.no_grad()
    def _predict_with_head(self, head: MaskPoolingHead, job: FoldJob) -> list[Findings]:
        """Return uncalibrated probabilities for each validation frame, and no labels if it is out of distribution."""
        scores = head(self._extract_features(job, job.validation_frames)).double().sigmoid().tolist()
        predictions = []
        for row, is_ood in zip(scores, self._flag_ood_frames(job), strict=True):
            frame_labels = {} if is_ood else dict(zip(self.classes, row, strict=True))
            predictions.append(Findings(self.classes, frame_labels=frame_labels, source=MODEL_SOURCE))
        return predictions

    def _save_checkpoint(
        self, head: MaskPoolingHead, config: SpatialContextConfig, job: FoldJob, directory: Path
    ) -> None:
        self.features.save_with_head(directory, head, config, job.training_frames)
        if self.context:
            self.context.copy_detector(job, directory)

    def fit(self, job: FoldJob) -> FitResult:
        config = self.features.create_config()
        config.context_classes = self.context.classes if self.context else []
        head = MaskPoolingHead(config)
        features = self._extract_features(job, job.training_frames)
        fit_head(head, features, _get_soft_targets(job.training_frames, self.classes), self.recipe)
        if self.is_control:
            return FitResult(predictions=self._predict_with_head(head, job))
        return FitResult(save=partial(self._save_checkpoint, head, config, job))

    def predict(self, job: FoldJob, checkpoint: Path) -> Iterable[Findings]:
        """Run the saved head on the cached features of the validation frames."""
        return self._predict_with_head(load_checkpoint(SpatialContextModel, checkpoint).head, job)

    def estimate_seconds(self, job: FoldJob) -> float:
        return STEP_SECONDS * self.recipe.max_iteration_count


def build_learners(
    experiment: Experiment, options: TrainClassifierOptions, stored: StoredRecipe | None, detector_run: Run | None
) -> LearnerSet:
    """Return the learners of the frame-label classifier and, if `options.controls`, of its controls."""
    recipe = resolve_frame_label_recipe(options, stored, detector_run)
    context = ContextMaskProvider(detector_run, experiment.cache_directory) if detector_run else None
    control_recipes = build_control_recipes(recipe) if options.controls else []
    controls = {
        control.name: FrameLabelLearner(experiment, control, context, is_control=True) for control in control_recipes
    }
    return LearnerSet(FrameLabelLearner(experiment, recipe, context, is_control=False), controls)
