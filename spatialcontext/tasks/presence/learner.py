"""The learner of the presence classifier and of its controls."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from spatialcontext.data.dataset import Frame, find_frequent_primary_classes
from spatialcontext.data.offsets import Gaussian, Offsets, build_pair_priors, build_prior_config_fields
from spatialcontext.errors import DataError
from spatialcontext.inference.backends import RuntimeConfig
from spatialcontext.inference.presence_predictor import PresencePredictor, PresenceQuery
from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.modeling_spatialcontext import FusionHead
from spatialcontext.models.classifier.processing_spatialcontext import OrganLocation
from spatialcontext.options import ClassifierOptions, TrainClassifierOptions
from spatialcontext.pretrained import get_public_name
from spatialcontext.runs.records import FoldSetup
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.interface import LearnerSet
from spatialcontext.tasks.presence import context
from spatialcontext.tasks.presence.encoders import load_encoders
from spatialcontext.tasks.presence.features import FeatureExtractor
from spatialcontext.tasks.presence.recipes import RECIPES, PresenceRecipe, build_control_recipes
from spatialcontext.tasks.presence.training_module import HeadInputs, PresenceTrainingModule
from spatialcontext.training.cross_validation import FitResult, Learner
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.loop import Trainer
from spatialcontext.training.recipes import StoredRecipe, resolve_recipe

STEP_SECONDS = 0.01  # The approximate duration of a head's step on cached features, which is too short to time.
TIMED_FRAME_COUNT = 8


class FrozenEncoderLearner(Learner):
    """The base of the presence learners, which share one `FeatureExtractor` in an experiment."""

    task = "classifier"
    recipe: PresenceRecipe

    def __init__(self, experiment: Experiment, recipe: PresenceRecipe) -> None:
        self.experiment = experiment
        self.recipe = recipe
        self.classes = experiment.dataset.classes
        self.features = experiment.get_or_create("features", self._create_feature_extractor)

    def _create_feature_extractor(self) -> FeatureExtractor:
        encoders = load_encoders(self.recipe.image_encoder, self.recipe.text_encoder)
        return FeatureExtractor(encoders, self.recipe.size, self.experiment.dataset, self.experiment.cache_directory)

    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        if not context.select_frames_with_primary(job.training_frames):
            raise DataError(f"No training frame of {job.label} has a primary organ. Check --primary and --folds.")
        names = [get_public_name(name) for name in (self.recipe.image_encoder, self.recipe.text_encoder) if name]
        return FoldSetup(start=" + ".join(names), size=self.features.size)

    def encode_fold(self, job: FoldJob) -> tuple[list[Frame], list[Frame]]:
        """Encode and return the training and validation frames that have a primary organ."""
        training_frames = context.select_frames_with_primary(job.training_frames)
        validation_frames = context.select_frames_with_primary(job.validation_frames)
        self.features.encode_frames(training_frames + validation_frames, job.device)
        return training_frames, validation_frames

    def build_predictions(self, job: FoldJob, scores: Iterable[Array | None]) -> Iterator[Findings]:
        """Yield a prediction for each of `job.validation_frames`, without a score for its primary organ.

        Args:
            job: The fold.
            scores: For each validation frame that has a primary organ, its (class_count,) probabilities, or None if
                it is out of distribution.
        """
        rows = iter(scores)
        for frame in job.validation_frames:
            findings = Findings(self.classes, source=MODEL_SOURCE)
            if frame.primary is not None and (row := next(rows)) is not None:
                findings.frame_labels = dict(zip(self.classes, row.tolist(), strict=True))
                del findings.frame_labels[self.classes[frame.primary]]
            yield findings

    def estimate_seconds(self, job: FoldJob) -> float:
        """The first learner to be estimated also counts the encoding of the dataset, divided among its folds."""
        seconds = STEP_SECONDS * self.recipe.count_steps(len(job.training_frames))
        if not self.features.image_embeddings:
            start_time = time.perf_counter()
            self.features.encode_frames(job.training_frames[:TIMED_FRAME_COUNT], job.device)
            seconds_per_frame = (time.perf_counter() - start_time) / TIMED_FRAME_COUNT
            seconds += seconds_per_frame * len(self.experiment.dataset.frames) / len(self.experiment.folds)
        return seconds


class PresenceLearner(FrozenEncoderLearner):
    """Trains the fusion head of SpatialContext. A control saves no checkpoint."""

    def _locate_organs(self, frames: Sequence[Frame], seed: int) -> list[OrganLocation]:
        locations = [
            self.experiment.get_or_create(("location", frame), partial(context.locate_primary_organ, frame))
            for frame in frames
        ]
        return context.shuffle_locations(frames, locations, seed) if self.recipe.context == "shuffled" else locations

    def _fit_prior(self, job: FoldJob) -> tuple[list[Gaussian], Offsets]:
        if not (self.recipe.uses_patches and self.recipe.uses_location):
            return [], {}
        frames = context.select_frames_with_primary(job.training_frames)
        organs = set(range(len(self.classes))) - set(self.experiment.roles.instruments)
        return context.fit_prior(frames, self._locate_organs(frames, job.seed), organs)

    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        setup = super().prepare_fold(job)
        gaussians, offsets = self._fit_prior(job)
        return replace(setup, prior=build_pair_priors(gaussians, offsets, self.classes))

    def build_config(self, job: FoldJob) -> SpatialContextConfig:
        """Return the config of the fold's head, with the prior fitted to its training frames."""
        gaussians, _ = self._fit_prior(job)
        config = self.features.create_config()
        config.update(build_prior_config_fields(gaussians))
        config.patch_hidden = self.recipe.patch_hidden if self.recipe.uses_patches else 0
        return config

    def build_inputs(self, frames: Sequence[Frame], job: FoldJob) -> HeadInputs:
        """Return the head's inputs for encoded `frames`."""
        return HeadInputs(frames, self._locate_organs(frames, job.seed), self.features, self.recipe, job.device)

    def _save_checkpoint(self, head: FusionHead, training_frames: Sequence[Frame], directory: Path) -> None:
        self.features.processor.fine_prompts = self.recipe.fine_prompts
        self.features.processor.typical_sizes = context.compute_median_box_sizes(training_frames, len(self.classes))
        head.config.primary_classes = find_frequent_primary_classes(training_frames)
        self.features.save_with_head(directory, head, head.config, training_frames)

    def fit(self, job: FoldJob) -> FitResult:
        recipe = self.recipe
        training_frames, validation_frames = self.encode_fold(job)
        if not recipe.use_image and recipe.context == "none":
            positive_counts, negative_counts = context.count_labels(training_frames)
            prevalence = positive_counts / (positive_counts + negative_counts).clip(min=1)
            return FitResult(predictions=self.build_predictions(job, np.tile(prevalence, (len(validation_frames), 1))))
        config = self.build_config(job)
        torch.manual_seed(job.seed)
        head = FusionHead(config).to(job.device)
        module = PresenceTrainingModule(head, self.build_inputs(training_frames, job), recipe.box_weight)
        history = Trainer(module, recipe, job).train()
        if recipe.use_image and recipe.context == "true":
            return FitResult(history, save=partial(self._save_checkpoint, head, training_frames))
        scores: list[Array | None] = []
        if validation_frames:
            scores = list(self.build_inputs(validation_frames, job).predict_scores(head))
        if recipe.use_image:
            ood_flags = self.features.flag_out_of_distribution(training_frames, validation_frames)
            scores = [None if is_ood else row for row, is_ood in zip(scores, ood_flags, strict=True)]
        return FitResult(history, predictions=self.build_predictions(job, scores))

    def predict(self, job: FoldJob, checkpoint: Path) -> Iterable[Findings]:
        predictor = PresencePredictor([checkpoint], RuntimeConfig(job.device))
        frames = context.select_frames_with_primary(job.validation_frames)
        locations = dict(zip(frames, self._locate_organs(frames, job.seed), strict=True))

        def load_query(frame: Frame) -> PresenceQuery:
            return PresenceQuery(load_rgb(frame.image), frame.primary or 0, locations[frame])

        batches = predictor.load_batches(load_query, frames)
        return self.build_predictions(job, chain.from_iterable(map(predictor.compute_raw_scores, batches)))


def prepare_recipe(experiment: Experiment, options: ClassifierOptions, stored: StoredRecipe | None) -> PresenceRecipe:
    """Resolve the recipe, and assign the primary organs that it specifies to the experiment's frames."""
    recipe = resolve_recipe(RECIPES, options, PresenceRecipe.from_stored(stored))
    context.assign_primary_organs(experiment.dataset, experiment.roles.instruments, recipe.primary)
    return recipe


def build_learners(experiment: Experiment, options: TrainClassifierOptions, stored: StoredRecipe | None) -> LearnerSet:
    """Return the learners of the presence classifier and, if `options.controls`, of its controls."""
    recipe = prepare_recipe(experiment, options, stored)
    control_recipes = build_control_recipes(recipe) if options.controls else []
    controls = {control.name: PresenceLearner(experiment, control) for control in control_recipes}
    return LearnerSet(PresenceLearner(experiment, recipe), controls)
