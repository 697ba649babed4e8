"""A validated dataset with its folds, and the training job of each fold."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from spatialcontext.console import logger
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.folds import (
    DEFAULT_FOLD_COUNT,
    OFFICIAL,
    Folds,
    choose_folds,
    extend_folds,
    resolve_folds,
    split_frames,
    subsample_videos,
)
from spatialcontext.data.issues import log_warnings, raise_for_issues
from spatialcontext.data.validation import ClassRoles, assign_roles, validate_dataset
from spatialcontext.errors import DataError, OptionError
from spatialcontext.options import TrainDetectorOptions, TrainingOptions
from spatialcontext.runs.directory import FINAL, Run, SplitId, get_split_name
from spatialcontext.runs.records import DistillationSettings, RunSettings, compute_dataset_fingerprint
from spatialcontext.runs.sources import get_data_sources
from spatialcontext.training.recipes import BaseRecipe


@dataclass(frozen=True)
class DeviceContext:
    """The accelerator of this process, and the device that it computes on."""

    accelerator: Accelerator
    device: torch.device


@dataclass(frozen=True, eq=False)
class FoldJob:
    """The training of one fold, or of the final model.

    Attributes:
        label: The job's name in log and error messages.
        training_frames: The frames to train on.
        validation_frames: The held-out frames. Empty for the final model.
        seed: The seed of the initialization and of the frame order.
        device_context: The accelerator and the device.
        split_id: The fold number, or `FINAL`.
        state_path: The file that training resumes from. None disables resuming.
    """

    label: str
    training_frames: list[Frame]
    validation_frames: list[Frame]
    seed: int
    device_context: DeviceContext
    split_id: SplitId = FINAL
    state_path: Path | None = None

    @property
    def device(self) -> torch.device:
        return self.device_context.device

    @property
    def temporary_directory(self) -> Path | None:
        return self.state_path and self.state_path.parent


@dataclass
class Experiment:
    """The data, folds and options that a run and its controls, or all runs of a study, share.

    Attributes:
        dataset: The validated dataset.
        folds: The held-out videos of each fold.
        roles: The anchor and instrument classes of the whole dataset.
        options: The user's options.
        source: The absolute path of the annotations, or None if they are not a local path.
        cache_directory: The directory for encoded frames and other reusable arrays.
        extended_run: The run that `--extends` names.
        earlier_sources: The paths of the frames that `source` does not have.
        distillation: The inputs of a student's run.
    """

    dataset: AnnotatedDataset
    folds: Folds
    roles: ClassRoles
    options: TrainingOptions
    source: str | None
    cache_directory: Path
    extended_run: Run | None = None
    earlier_sources: tuple[str, ...] = ()
    distillation: DistillationSettings | None = None
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def get_or_create[T](self, key: Hashable, create: Callable[[], T]) -> T:
        """Return an object that all learners of this process share, such as decoded frames."""
        if key not in self._shared:
            self._shared[key] = create()
        return self._shared[key]

    def assign_fold_roles(self, training_frames: Sequence[Frame]) -> ClassRoles:
        """Return the class roles that follow from `training_frames` alone."""
        return assign_roles(self.dataset, training_frames, self.options.anchors, self.options.instruments)

    @cached_property
    def fingerprint(self) -> str:
        return compute_dataset_fingerprint(self.dataset)

    def build_settings(self, task: str, recipe: BaseRecipe, seed: int) -> RunSettings:
        """Return the content of a run's settings.json."""
        return RunSettings(
            task=task,
            recipe=recipe.model_dump(mode="json"),
            seed=seed,
            anchors=self.options.anchors,
            train_share=self.options.train_share,
            official=self.options.folds == OFFICIAL,
            roles=self.roles,
            fingerprint=self.fingerprint,
            source=self.source,
            licence=self.dataset.licence,
            synthetic=self.dataset.synthetic,
            independent=self.dataset.independent,
            columns=self.options.columns,
            extends=self.extended_run.settings.fingerprint if self.extended_run else None,
            earlier_sources=self.earlier_sources,
            distillation=self.distillation,
        )

    def create_job(
        self, split_id: SplitId, seed: int, device_context: DeviceContext, state_path: Path | None, name: str = ""
    ) -> FoldJob:
        """Split the frames for `split_id`. `name` is a prefix for the job's label."""
        held_out_videos = [] if split_id == FINAL else self.folds[int(split_id)]
        is_official = self.options.folds == OFFICIAL and split_id != FINAL
        training_frames, validation_frames = split_frames(self.dataset.frames, held_out_videos, is_official)
        training_frames = subsample_videos(training_frames, self.options.train_share, seed)
        split_name = get_split_name(split_id)
        if not any(len(frame.ground_truth) or frame.rater_labels for frame in training_frames):
            raise DataError(
                f"The training videos of {split_name} have no box or label. Use other --folds, or annotate more videos."
            )
        label = f"{name} {split_name}".strip()
        return FoldJob(label, training_frames, validation_frames, seed, device_context, split_id, state_path)


def _contains_folds(folds: Folds, subset: Folds) -> bool:
    return all(set(videos) <= set(folds.get(fold, ())) for fold, videos in subset.items())


def _select_folds(
    dataset: AnnotatedDataset, options: TrainingOptions, stored_folds: Folds | None, base_run: Run | None
) -> Folds:
    requested = choose_folds(dataset, options.folds)
    if base_run is None:
        # A started run keeps its folds, even if the same count would now give another assignment.
        if stored_folds and str(requested) == str(len(stored_folds)):
            return stored_folds
        return resolve_folds(dataset, requested)
    folds = extend_folds(base_run.folds, base_run.read_dataset().frames, dataset)
    if str(requested) in (str(DEFAULT_FOLD_COUNT), str(len(base_run.folds))):
        return folds
    if str(requested).isdecimal() or not _contains_folds(folds, resolve_folds(dataset, requested)):
        raise OptionError(
            f"The folds must extend those of {base_run.path}. Leave out --folds, and any predefined splits."
        )
    return folds


def prepare_experiment(
    data: object,
    dataset: AnnotatedDataset,
    options: TrainingOptions,
    output_directory: Path,
    stored_folds: Folds | None,
    base_run: Run | None = None,
) -> Experiment:
    """Select the folds, run the checks of `inspect`, and raise a `Refusal` for data that training cannot use.

    Args:
        data: The user's DATA argument. It is recorded in the settings if it is a local path.
        dataset: The dataset that was loaded from `data`.
        options: The user's options.
        output_directory: The run or study directory, which holds the default cache directory.
        stored_folds: The folds of a run or study that has already started.
        base_run: The run of `--extends` or `--context`, whose folds the new ones must extend.
    """
    dataset.licence = options.licence or dataset.licence
    raise_for_issues(dataset.issues, "error", "training")
    folds = _select_folds(dataset, options, stored_folds, base_run)
    roles = assign_roles(dataset, dataset.frames, options.anchors, options.instruments)
    issues = validate_dataset(dataset, len(folds), roles)
    raise_for_issues(issues, "training")
    logger.info(
        f"{len(dataset.frames)} frames of {len(dataset.videos)} videos (ids from {dataset.grouping}), "
        f"in {len(folds)} fold(s)."
    )
    log_warnings(issues)
    data_path = Path(data).expanduser().absolute() if isinstance(data, str | Path) else None
    source = str(data_path) if data_path and data_path.exists() else None
    cache_directory = Path(options.cache or output_directory / "cache")
    extended_run = base_run if isinstance(options, TrainDetectorOptions) else None
    earlier_sources = get_data_sources(extended_run) if extended_run else ()
    return Experiment(dataset, folds, roles, options, source, cache_directory, extended_run, earlier_sources)
