"""Cross-validation of any learner: train each fold, predict with the saved checkpoint, and store the result."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from spatialcontext.console import create_progress_bar, logger
from spatialcontext.data.dataset import AnnotatedDataset, get_video_ids
from spatialcontext.errors import CheckpointError, OutputConflictError, Refusal
from spatialcontext.files import read_json, write_atomically, write_json
from spatialcontext.hardware import describe_device
from spatialcontext.metrics.coco_results import CocoResults, encode_frame_results
from spatialcontext.runs.directory import Run, SplitId
from spatialcontext.runs.records import DistillationRecord, FoldResult, FoldSetup, TrainingStatistics
from spatialcontext.schemas import validate_fields
from spatialcontext.structures.findings import Findings
from spatialcontext.training.experiment import DeviceContext, Experiment, FoldJob
from spatialcontext.training.recipes import BaseRecipe

RECORDED_PACKAGES = ("spatialcontext", "torch", "transformers")


@dataclass
class FitResult:
    """The result of `Learner.fit`.

    Attributes:
        history: (step, mean loss) pairs.
        save: Writes the checkpoint to a directory. None for a method that has no checkpoint.
        predictions: For a method that has no checkpoint, its predictions on each validation frame.
        distillation: For a student, its teacher and its model-labelled frames.
    """

    history: list[tuple[int, float]] = field(default_factory=list)
    save: Callable[[Path], None] | None = None
    predictions: Iterable[Findings] = ()
    distillation: DistillationRecord | None = None


class Learner(ABC):
    """A method that can be cross-validated: a model, a control or a baseline."""

    task: str
    experiment: Experiment
    recipe: BaseRecipe

    def can_train(self, split_id: SplitId) -> bool:
        """Return whether the prerequisites of a fold, or of the final model, exist."""
        return True

    @abstractmethod
    def prepare_fold(self, job: FoldJob) -> FoldSetup:
        """Return the metadata that is known before training. Raise a `Refusal` if `job` must not train."""

    @abstractmethod
    def fit(self, job: FoldJob) -> FitResult:
        """Train on `job.training_frames`."""

    def predict(self, job: FoldJob, checkpoint: Path) -> Iterable[Findings]:
        """Return the predictions of the saved `checkpoint` on each of `job.validation_frames`."""
        raise OutputConflictError(f"{checkpoint} exists, but this method writes no checkpoint. Move it out of the run.")

    @abstractmethod
    def estimate_seconds(self, job: FoldJob) -> float:
        """Return the approximate duration of `fit`."""


def run_on_main_process[T](accelerator: Accelerator, action: Callable[[], T]) -> T:
    """Call `action` in the main process only. Return its result, or raise its `Refusal`, in every process."""
    outcome: T | Refusal | None = None
    if accelerator.is_main_process:
        try:
            outcome = action()
        except Refusal as refusal:
            outcome = refusal
    (result,) = broadcast_object_list([outcome])
    if isinstance(result, Refusal):
        raise result
    return result


def _encode_predictions(predictions: Iterable[Findings], job: FoldJob, dataset: AnnotatedDataset) -> CocoResults:
    entries = []
    with create_progress_bar(f"{job.label}: predicting", len(job.validation_frames), "frame") as progress_bar:
        for frame, findings in zip(job.validation_frames, predictions, strict=True):
            entries += encode_frame_results(frame, findings, dataset)
            progress_bar.update()
    return entries


def _fit_with_statistics(learner: Learner, job: FoldJob) -> tuple[FitResult, TrainingStatistics]:
    start_time = time.monotonic()
    fit_result = learner.fit(job)
    statistics = TrainingStatistics(
        history=fit_result.history,
        seconds=time.monotonic() - start_time,
        hardware=describe_device(job.device),
        versions={name: import_module(name).__version__ for name in RECORDED_PACKAGES},
        distillation=fit_result.distillation,
    )
    return fit_result, statistics


def _read_statistics(path: Path) -> TrainingStatistics:
    if not path.exists():
        return TrainingStatistics()
    return validate_fields(TrainingStatistics, read_json(path), str(path), error_type=CheckpointError)


def _train_fold(learner: Learner, run: Run, job: FoldJob, setup: FoldSetup) -> None:
    """Train and store one fold. A checkpoint that exists without a result is evaluated, and never replaced."""
    accelerator = job.device_context.accelerator
    checkpoint = run.get_checkpoint_path(job.split_id)
    state_path = run.get_state_path(job.split_id)
    statistics_path = state_path.with_suffix(".json")
    if run_on_main_process(accelerator, checkpoint.exists):
        logger.info(f"The checkpoint of {job.label} already exists. It is evaluated again without training.")
        fit_result, statistics = FitResult(), _read_statistics(statistics_path)
    else:
        fit_result, statistics = _fit_with_statistics(learner, job)
    if not accelerator.is_main_process:
        return

    if fit_result.save is not None:
        write_json(statistics_path, asdict(statistics))
        with write_atomically(checkpoint) as temporary_path:
            fit_result.save(temporary_path)
        fit_result.save = None  # Frees the trained model before the predictor loads its own copy.
    predictions = fit_result.predictions
    if checkpoint.exists() and job.validation_frames:
        predictions = learner.predict(job, checkpoint)
    result = FoldResult(
        **vars(setup),
        **vars(statistics),
        training_frames=len(job.training_frames),
        training_videos=len(get_video_ids(job.training_frames)),
        predictions=_encode_predictions(predictions, job, learner.experiment.dataset),
    )
    run.write_result(job.split_id, result)
    state_path.unlink(missing_ok=True)
    statistics_path.unlink(missing_ok=True)


def acquire_fold_locks(
    learner: Learner, run: Run, split_ids: Sequence[SplitId], seed: int, resume: bool
) -> AbstractContextManager[list[SplitId]]:
    """Return a context that creates or joins `run`, locks `split_ids`, and yields the unfinished ones."""
    experiment = learner.experiment
    settings = experiment.build_settings(learner.task, learner.recipe, seed)
    defaults = learner.recipe.get_defaults()
    return run.acquire_fold_locks(split_ids, settings, experiment.dataset, experiment.folds, resume, defaults)


def cross_validate(
    learner: Learner,
    run: Run,
    split_ids: Sequence[SplitId],
    seed: int,
    device_context: DeviceContext,
    resume: bool,
    name: str = "",
    on_start: Callable[[], None] = lambda: None,
    on_fold_end: Callable[[SplitId], None] = lambda split_id: None,
) -> None:
    """Train each of `split_ids` that `run` has not finished.

    Args:
        learner: The method to train.
        run: The run directory, which is created if it does not exist.
        split_ids: Fold numbers, or `FINAL` for the model that trains on all videos.
        seed: The seed of the initialization and of the frame order.
        device_context: The accelerator and the device.
        resume: Whether `run` may already have results or training state for `split_ids`.
        name: A prefix for log messages.
        on_start: Called in every process once the locks are held.
        on_fold_end: Called in the main process after each result is stored.
    """
    accelerator = device_context.accelerator
    jobs = {
        split_id: learner.experiment.create_job(split_id, seed, device_context, run.get_state_path(split_id), name)
        for split_id in split_ids
    }
    # All folds are prepared first, so that no refusal comes after hours of training.
    setups = {split_id: learner.prepare_fold(job) for split_id, job in jobs.items()}
    with ExitStack() as stack:
        locks = acquire_fold_locks(learner, run, split_ids, seed, resume)
        pending_ids = run_on_main_process(accelerator, lambda: stack.enter_context(locks))
        on_start()
        for split_id in pending_ids:
            _train_fold(learner, run, jobs[split_id], setups[split_id])
            if accelerator.is_main_process:
                on_fold_end(split_id)
            accelerator.wait_for_everyone()
