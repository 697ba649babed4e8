"""Distillation: GSP-DAB-DETR on human-labelled frames and on frames that the fold's teacher labels."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch

from spatialcontext.console import logger
from spatialcontext.data.dataset import Frame, get_video_ids
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import CheckpointError, DataError
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.models.gsp.gsp_loss import Labels
from spatialcontext.runs.directory import FINAL, Run, SplitId
from spatialcontext.runs.records import DistillationRecord
from spatialcontext.tasks.detection.augmentation import AugmentationParameters, augment_soft_masks
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.learner import GspLearner
from spatialcontext.tasks.detection.recipes import DetectorRecipe
from spatialcontext.tasks.detection.teacher import Teacher
from spatialcontext.tasks.detection.training_module import GspTrainingModule
from spatialcontext.training.cache import ArrayCache
from spatialcontext.training.cross_validation import FitResult
from spatialcontext.training.experiment import Experiment, FoldJob
from spatialcontext.training.loop import Trainer


def _repeat_frames(frames: Sequence[Frame], count: int) -> list[Frame]:
    return list(islice(cycle(frames), count))


class StudentTrainingModule(GspTrainingModule):
    """Trains the masks of model-labelled frames on the teacher's `soft_masks`, which are keyed by frame digest."""

    def __init__(
        self, module: GspTrainingModule, frames: Sequence[Frame], soft_masks: ArrayCache, cache_directory: Path
    ) -> None:
        data = module.data._replace(frames=frames, total_frame_count=len(frames))
        super().__init__(module.model, module.processor, data, module.recipe, cache_directory)
        self.soft_masks = soft_masks

    def build_labels(self, frames: Sequence[Frame], augmentations: Sequence[AugmentationParameters]) -> Labels:
        labels = super().build_labels(frames, augmentations)
        for label, frame, augmentation in zip(labels, frames, augmentations, strict=True):
            if frame.ground_truth.is_prediction:
                soft_masks = torch.from_numpy(self.soft_masks[frame.digest]).to(self.model.device, non_blocking=True)
                label["soft_masks"] = augment_soft_masks(soft_masks, augmentation, self.mask_size)
        return labels


class HumanLabelsLearner(GspLearner):
    """The control of a student: the same model and number of steps, with only human-labelled frames."""

    def __init__(self, experiment: Experiment, recipe: DetectorRecipe, unlabelled_frames: Sequence[Frame]) -> None:
        super().__init__(experiment, recipe)
        self.unlabelled_frames = unlabelled_frames

    def select_unlabelled_frames(self, job: FoldJob) -> list[Frame]:
        """Return the frames of the job's training videos, and of cases that have no labels."""
        excluded_videos = set(self.experiment.dataset.videos) - get_video_ids(job.training_frames)
        return [frame for frame in self.unlabelled_frames if frame.video not in excluded_videos]

    def count_samples(self, job: FoldJob) -> int:
        """Return the length of an epoch. The fewer of the two kinds of frames repeat, so that each kind is half."""
        return 2 * max(len(job.training_frames), len(self.select_unlabelled_frames(job)))

    def estimate_seconds(self, job: FoldJob) -> float:
        module = self.build_training_module(job, job.training_frames[: self.recipe.batch_size], verbose=False)
        return Trainer(module, self.recipe, job).estimate_seconds(self.count_samples(job))

    def fit(self, job: FoldJob) -> FitResult:
        frames = _repeat_frames(job.training_frames, self.count_samples(job))
        return self.train_module(job, self.build_training_module(job, frames, verbose=True))


class StudentLearner(HumanLabelsLearner):
    """A fold's student sees only the same fold's checkpoint of `teacher_run`, and no frame of a held-out case."""

    def __init__(
        self, experiment: Experiment, recipe: DetectorRecipe, unlabelled_frames: Sequence[Frame], teacher_run: Run
    ) -> None:
        super().__init__(experiment, recipe, unlabelled_frames)
        self.teacher_run = teacher_run

    def _list_teacher_splits(self, split_id: SplitId) -> list[SplitId]:
        """Without a final teacher, the folds' teachers label the final student's frames as an ensemble."""
        if self.teacher_run.is_finished(split_id):
            return [split_id]
        return [*self.teacher_run.finished_folds] if split_id == FINAL else []

    def _load_teacher(self, job: FoldJob) -> Teacher:
        checkpoints = list(map(self.teacher_run.get_checkpoint_path, self._list_teacher_splits(job.split_id)))
        return Teacher(checkpoints, job.device_context, self.experiment.cache_directory)

    def can_train(self, split_id: SplitId) -> bool:
        return bool(self._list_teacher_splits(split_id))

    def verify_held_out(self, job: FoldJob) -> bool:
        if not self.can_train(job.split_id):
            raise CheckpointError(f"The run {self.teacher_run.path} has no {job.label} yet. Train that fold first.")
        if not self.select_unlabelled_frames(job):
            raise DataError(f"{job.label} holds out the cases of all unlabelled frames. Add recordings of other cases.")
        results = map(self.teacher_run.read_result, self._list_teacher_splits(job.split_id))
        return super().verify_held_out(job) and all(result.is_held_out for result in results)

    def estimate_seconds(self, job: FoldJob) -> float:
        labelling_seconds = self._load_teacher(job).estimate_seconds(self.select_unlabelled_frames(job))
        return super().estimate_seconds(job) + labelling_seconds

    def _describe_teacher(self, job: FoldJob, frames: Sequence[Frame]) -> DistillationRecord:
        split_ids = self._list_teacher_splits(job.split_id)
        return DistillationRecord(
            teacher_recipe=self.teacher_run.settings.recipe["name"],
            teacher_init=self.teacher_run.read_result(split_ids[0]).start or "",
            teacher_count=len(split_ids),
            frame_count=len(frames),
            video_count=len(get_video_ids(frames)),
        )

    def fit(self, job: FoldJob) -> FitResult:
        teacher = self._load_teacher(job)
        unlabelled_frames = self.select_unlabelled_frames(job)
        labelled_copies = teacher.label_frames(unlabelled_frames, f"{job.label}: labelling")
        model_labelled = list(labelled_copies.values())
        if not model_labelled:
            raise DataError(f"The teacher of {job.label} rejects every unlabelled frame as out of distribution.")
        rejected_count = len(unlabelled_frames) - len(model_labelled)
        logger.info(f"{job.label}: {len(model_labelled)} model-labelled frames; {rejected_count} out of distribution.")

        module = self.build_training_module(job, job.training_frames, verbose=True)
        module.data.store.add_labelled_copies(labelled_copies)
        half_count = self.count_samples(job) // 2
        frames = _repeat_frames(job.training_frames, half_count) + _repeat_frames(model_labelled, half_count)
        module = StudentTrainingModule(module, frames, teacher.soft_masks, self.experiment.cache_directory)
        result = self.train_module(job, module)
        _inherit_provenance(module.model.config, teacher.checkpoints, model_labelled)
        return replace(result, distillation=self._describe_teacher(job, model_labelled))


def _inherit_provenance(config: GSPConfig, teacher_checkpoints: Sequence[Path], frames: Sequence[Frame]) -> None:
    """Add the model-labelled `frames`, and the teachers' training frames and licenses, to the student's `config`."""
    fingerprints = TrainingFingerprints.from_json(config.lineage).merge_frames(frames)
    licenses = [config.init_license]
    for checkpoint in teacher_checkpoints:
        fingerprints = fingerprints.merge_fingerprints(TrainingFingerprints.from_checkpoint(checkpoint))
        licenses.append(InitCheckpoint.fetch(str(checkpoint)).read_license())
    config.lineage = fingerprints.to_json()
    config.init_license = " + ".join(dict.fromkeys(filter(None, licenses))) or None
