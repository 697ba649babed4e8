"""The run directory: its files, and the locks with which several jobs fill it without overwriting anything.

settings.json      the format version, resolved settings, and dataset fingerprint
folds.json         the held-out videos of each fold
labels.json        the ground truth, so that the run can be compared without the data
digests.json       the hashes of those frames' images
fold-K/, final/    checkpoints
records/           one file for each finished fold, written last: its predictions, prior and loss curve
state/             locks, and the training state from which an interrupted fold resumes
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.folds import Folds, read_folds, serialize_folds
from spatialcontext.errors import CheckpointError, OutputConflictError
from spatialcontext.files import JsonObject, create_directory, list_directory, read_json, write_atomically, write_json
from spatialcontext.metrics.coco_results import CocoResults, parse_coco_results
from spatialcontext.metrics.evaluator import Evaluator
from spatialcontext.runs import migrations
from spatialcontext.runs.digests import restore_digests, write_digests
from spatialcontext.runs.methods import MethodResults, TrainingInfo, match_folds
from spatialcontext.runs.records import (
    REQUIRED_SETTINGS_KEYS,
    FoldResult,
    RunSettings,
    describe_settings_changes,
    is_run_directory,
    labels_from_json,
    labels_to_json,
)
from spatialcontext.schemas import validate_fields

FINAL = "final"
SplitId = int | str  # The index of a fold, or FINAL for the model that trains on all videos.
_MAX_REPORTED_CHANGES = 4


class FoldLockedError(OutputConflictError):
    """Another job holds the lock of a fold."""


def get_split_name(split_id: SplitId) -> str:
    """Return the directory name of a split: `fold-K` or `final`."""
    return FINAL if split_id == FINAL else f"fold-{split_id}"


def _is_locked(lock_path: Path) -> bool:
    try:
        with FileLock(lock_path, timeout=0):
            return False
    except Timeout:
        return True


def _build_training_info(result: FoldResult, settings: RunSettings) -> TrainingInfo:
    recipe = settings.recipe
    return TrainingInfo(
        task=settings.task,
        recipe_name=recipe["name"],
        recipe_fields=recipe,
        epochs=recipe["epochs"],
        init_checkpoint=result.start,
        input_size=result.size,
        inference_passes=result.looks,
        seconds=result.seconds,
        hardware=result.hardware,
        loss_history=result.history,
        prior=result.prior,
        training_video_count=result.training_videos,
        training_frame_count=result.training_frames,
        versions=result.versions,
        distillation=result.distillation,
    )


class Run:
    """The run directory at `path`, which need not exist yet. Files of earlier formats are migrated when read."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)

    @property
    def exists(self) -> bool:
        return is_run_directory(self.path)

    @cached_property
    def settings(self) -> RunSettings:
        path = self.path / "settings.json"
        if not path.is_file():
            raise CheckpointError(f"{self.path} is not a run directory: it has no settings.json.")
        content = migrations.read_versioned_json(path, REQUIRED_SETTINGS_KEYS)
        content = migrations.migrate_settings(content, self._read_labels)
        return validate_fields(RunSettings, content, str(path), CheckpointError)

    @cached_property
    def folds(self) -> Folds:
        return read_folds(self.path / "folds.json")

    def _read_labels(self) -> JsonObject:
        return migrations.migrate_labels(read_json(self.path / "labels.json", limit_size=False))

    def read_dataset(self) -> AnnotatedDataset:
        """Return the ground truth, without images. The frames have digests if the run recorded them."""
        dataset = labels_from_json(self._read_labels(), self.settings)
        if (path := self.path / "digests.json").is_file():
            restore_digests(path, dataset.frames)
        return dataset

    def get_checkpoint_path(self, split_id: SplitId) -> Path:
        return self.path / get_split_name(split_id)

    def get_result_path(self, split_id: SplitId) -> Path:
        return self.path / "records" / f"{get_split_name(split_id)}.json"

    def get_state_path(self, split_id: SplitId) -> Path:
        return self.path / "state" / f"{get_split_name(split_id)}.pt"

    def read_result(self, split_id: SplitId) -> FoldResult:
        path = self.get_result_path(split_id)
        content = migrations.migrate_result(read_json(path, limit_size=False))
        return validate_fields(FoldResult, content, str(path), CheckpointError)

    def write_result(self, split_id: SplitId, result: FoldResult) -> None:
        """Store `result`, which marks the split as finished."""
        content = asdict(replace(result, predictions=[]))  # `asdict` would copy every prediction.
        content["predictions"] = result.predictions
        write_json(self.get_result_path(split_id), content, indent=None)

    def is_finished(self, split_id: SplitId) -> bool:
        return self.get_result_path(split_id).is_file()

    @property
    def finished_folds(self) -> list[int]:
        return [fold for fold in self.folds if self.is_finished(fold)]

    @property
    def checkpoints(self) -> dict[SplitId, Path]:
        """The checkpoint directories that exist. Each is complete, because it is written atomically."""
        split_ids: list[SplitId] = [*self.folds, FINAL]
        paths = {split_id: self.get_checkpoint_path(split_id) for split_id in split_ids}
        return {split_id: path for split_id, path in paths.items() if path.is_dir()}

    def select_checkpoints(self) -> list[Path]:
        """Return the checkpoints that predict: the final one if it exists, and otherwise those of the folds."""
        checkpoints = self.checkpoints if self.settings else {}  # Reading the settings validates the run's format.
        if not checkpoints:
            raise CheckpointError(
                f"The run {self.path} has no finished checkpoint. Continue its training with --resume."
            )
        return [checkpoints[FINAL]] if FINAL in checkpoints else list(checkpoints.values())

    def build_method(self, dataset: AnnotatedDataset, name: str, evaluator: Evaluator) -> MethodResults:
        """Match the predictions of the finished folds to the ground truth of `dataset`."""
        recipe = self.settings.recipe
        method = MethodResults(name, [{}], is_held_out=True)
        method.prior_strength = None if recipe.get("shuffled_prior") else recipe.get("prior_strength")
        for fold in self.finished_folds:
            result = self.read_result(fold)
            predictions = parse_coco_results(result.predictions, dataset)
            method.runs[0] |= match_folds(predictions, dataset, {fold: self.folds[fold]}, evaluator)
            method.training[fold] = _build_training_info(result, self.settings)
            method.is_held_out &= result.is_held_out
        return method

    def write_predictions(self, results_by_fold: Iterable[CocoResults]) -> None:
        """Write `predictions.json` one fold at a time, since all folds together may not fit in memory."""
        with write_atomically(self.path / "predictions.json") as temporary_path, temporary_path.open("w") as file:
            file.write("[")
            for index, results in enumerate(filter(None, results_by_fold)):
                file.write(", " if index else "")
                file.write(json.dumps(results)[1:-1])
            file.write("]\n")

    def get_lock(self, name: str) -> FileLock:
        """Return the lock `name`. The operating system releases it when its process dies, so it is never stale."""
        create_directory(self.path / "state")
        return FileLock(self.path / "state" / f"{name}.lock")

    def _has_progress(self) -> bool:
        """Requires the run lock: otherwise, probing a fold's lock could make another job fail to acquire it."""
        patterns = ("records/*.json", "state/*.pt", "fold-*", FINAL)
        has_results = any(any(self.path.glob(pattern)) for pattern in patterns)
        return has_results or any(map(_is_locked, self.path.glob("state/f*.lock")))

    @property
    def is_started(self) -> bool:
        """Whether any split has results or saved state, or is being trained."""
        if not self.exists:
            return False
        with self.get_lock("run"):
            return self._has_progress()

    def validate_output_directory(self) -> None:
        """Raise `OutputConflictError` if `path` has other content than a run."""
        if not self.path.exists():
            return
        # A run has only these until its settings are written.
        allowed = {self.path / "state", self.path / ".settings.json.partial", *self.path.glob("state/*.lock")}
        is_unused = self.path.is_dir() and allowed >= {*list_directory(self.path), *self.path.glob("state/*")}
        if not is_unused and not self.exists:
            raise OutputConflictError(
                f"{self.path} exists and is not a run directory. Nothing is overwritten: choose another --out."
            )

    def _validate_settings(self, settings: RunSettings, folds: Folds, recipe_defaults: Mapping[str, Any]) -> None:
        stored = replace(self.settings, recipe={**recipe_defaults, **self.settings.recipe})
        changes = describe_settings_changes(stored, settings)
        if self.folds != folds:
            changes.append("the folds differ")
        if changes:
            description = "; ".join(changes[:_MAX_REPORTED_CHANGES])
            raise OutputConflictError(
                f"{self.path} has a run with other settings: {description}. Choose another --out."
            )

    def _write_metadata(self, settings: RunSettings, dataset: AnnotatedDataset, folds: Folds) -> None:
        write_json(self.path / "settings.json", asdict(settings))
        write_json(self.path / "folds.json", serialize_folds(folds), indent=None)
        write_json(self.path / "labels.json", labels_to_json(dataset), indent=None)
        write_digests(self.path / "digests.json", dataset.frames)

    def _acquire_lock(self, split_id: SplitId) -> AcquireReturnProxy:
        name = get_split_name(split_id)
        try:
            return self.get_lock(name).acquire(timeout=0)
        except Timeout:
            raise FoldLockedError(
                f"Another job is training {name} of {self.path}. Wait for it, or use --fold."
            ) from None

    def _validate_split_is_new(self, split_id: SplitId) -> None:
        paths = (self.get_result_path(split_id), self.get_state_path(split_id), self.get_checkpoint_path(split_id))
        if any(path.exists() for path in paths):
            raise OutputConflictError(
                f"{self.path} already has {get_split_name(split_id)}. Nothing is overwritten: "
                "add --resume to continue the run, or choose another --out."
            )

    @contextmanager
    def acquire_fold_locks(
        self,
        split_ids: Sequence[SplitId],
        settings: RunSettings,
        dataset: AnnotatedDataset,
        folds: Folds,
        resume: bool,
        recipe_defaults: Mapping[str, Any],
    ) -> Iterator[list[SplitId]]:
        """Create or join the run, hold the locks of `split_ids`, and yield those that are not finished.

        `recipe_defaults` supply the recipe fields that the stored settings do not have.

        Raises:
            FoldLockedError: Another job holds one of the locks.
            OutputConflictError: The directory has other files, a run with other settings, or, unless `resume` is set,
                results for one of `split_ids`.
        """
        self.validate_output_directory()
        with ExitStack() as locks:
            with self.get_lock("run"):
                # Another job may have created the run since these were cached.
                vars(self).pop("settings", None)
                vars(self).pop("folds", None)
                if self.exists and self._has_progress():
                    self._validate_settings(settings, folds, recipe_defaults)
                else:
                    self._write_metadata(settings, dataset, folds)
                for split_id in split_ids:
                    locks.enter_context(self._acquire_lock(split_id))
                    if not resume:
                        self._validate_split_is_new(split_id)
            yield [split_id for split_id in split_ids if not self.is_finished(split_id)]
