"""`train detector` and `train classifier`: cross-validation into a run directory, with checkpoints and a report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from spatialcontext.console import logger, silence_transformers
from spatialcontext.data.case_alignment import restore_case_ids
from spatialcontext.errors import OptionError, OutputConflictError
from spatialcontext.files import JsonObject, read_json
from spatialcontext.hub.uploader import HubUploader
from spatialcontext.options import RunOptions, TrainClassifierOptions, TrainDetectorOptions
from spatialcontext.runs.directory import FINAL, Run, SplitId, get_split_name
from spatialcontext.schemas import expand_options
from spatialcontext.tasks.interface import LearnerSet, Task
from spatialcontext.tasks.registry import DETECTION, FRAME_LABELS, PRESENCE, TASKS
from spatialcontext.training.cross_validation import Learner, cross_validate, run_on_main_process
from spatialcontext.training.experiment import DeviceContext, prepare_experiment
from spatialcontext.training.loop import create_device_context
from spatialcontext.training.recipes import Recipe
from spatialcontext.workflows.finalize import finalize_run, log_summary

TrainOptions = TrainDetectorOptions | TrainClassifierOptions


def _build_learners(task: Task, data: Any, run: Run, options: TrainOptions) -> LearnerSet:
    """Load and validate the data. A run that has started keeps its case ids, folds and recipe."""
    run.validate_output_directory()
    is_started = run.is_started
    if is_started and run.settings.task != task.name:
        raise OutputConflictError(f"{run.path} has a {run.settings.task} run. Choose another --out.")
    base_run = task.get_base_run(options)
    if base_run and base_run.path.resolve() == run.path.resolve():
        raise OutputConflictError(f"{run.path} is the run that this one builds on. Choose another --out.")
    if base_run and base_run.settings.task == task.name:
        options = replace(options, anchors=options.anchors or base_run.settings.anchors)
    dataset = task.load_dataset(data, options)
    if is_started and options.videos is None:
        restore_case_ids(dataset, run.read_dataset())
    experiment = prepare_experiment(data, dataset, options, run.path, run.folds if is_started else None, base_run)
    return task.build_learners(experiment, options, run.settings.recipe if is_started else None)


def select_splits(learner: Learner, options: RunOptions) -> list[SplitId]:
    folds = learner.experiment.folds
    if options.fold is not None:
        if options.fold != FINAL and options.fold not in folds:
            raise OptionError(
                f"--fold: there is no fold {options.fold}. The folds are: {', '.join(map(str, folds))} and final."
            )
        return [options.fold]
    requested: list[SplitId] = [*folds, FINAL] if options.final else [*folds]
    trainable = [split_id for split_id in requested if learner.can_train(split_id)]
    if skipped := [get_split_name(split_id) for split_id in requested if split_id not in trainable]:
        logger.info(f"Skipped until the run that this one builds on has them: {', '.join(skipped)}.")
    return trainable or requested  # If none is trainable, the learner raises an error that names the cause.


def get_control_run(run: Run, name: str) -> Run:
    return Run(run.path / "controls" / name.replace(" ", "-"))


def train_learners(
    learners: LearnerSet,
    run: Run,
    options: RunOptions,
    device_context: DeviceContext,
    reference_runs: Mapping[str, Run] = MappingProxyType({}),
) -> JsonObject:
    """Cross-validate the model and its controls into `run`, publish them, and return the content of `metrics.json`.

    The report also compares the model with the finished `reference_runs`, by name.
    """
    learner, controls = learners
    experiment = learner.experiment
    split_ids = select_splits(learner, options)
    accelerator = device_context.accelerator
    if isinstance(learner.recipe, Recipe) and learner.recipe.batch_size < accelerator.num_processes:
        raise OptionError(
            f"--batch-size must be at least the number of processes, {accelerator.num_processes}, "
            f"not {learner.recipe.batch_size}."
        )
    uploader = HubUploader(options.push_to_hub, options.public) if options.push_to_hub else None
    if uploader:
        run_on_main_process(accelerator, lambda: uploader.ensure_repositories(split_ids))

    def start_trackers() -> None:
        if options.log_with:
            accelerator.init_trackers(run.path.resolve().name)

    def publish_split(split_id: SplitId) -> None:
        logger.info(f"{get_split_name(split_id)} is finished: {run.get_checkpoint_path(split_id)}")
        if uploader:
            finalize_run(run, experiment.dataset, with_report=False)
            uploader.try_push_checkpoints(run, [split_id])

    cross_validate(
        learner,
        run,
        split_ids,
        options.seed,
        device_context,
        options.resume,
        on_start=start_trackers,
        on_fold_end=publish_split,
    )
    folds = [split_id for split_id in split_ids if split_id != FINAL]
    control_runs = {name: get_control_run(run, name) for name in controls}
    for name, control in controls.items():
        cross_validate(control, control_runs[name], folds, options.seed, device_context, resume=True, name=name)
    for tracker in accelerator.trackers:
        tracker.finish()

    def publish_run() -> JsonObject:
        summary = finalize_run(
            run, experiment.dataset, {**reference_runs, **control_runs}, base_run=experiment.extended_run
        )
        if uploader:
            uploader.try_push_checkpoints(run, list(run.checkpoints))
        if summary is None:
            return {}
        task = TASKS[learner.task]
        log_summary(summary, task.evaluator, run.path)
        if not task.is_baseline(run.settings.recipe):
            logger.info(f"Next: spatialcontext predict {run.path} IMAGES_OR_VIDEO --out DIR")
        return read_json(run.path / "metrics.json")

    return run_on_main_process(accelerator, publish_run)


@silence_transformers()
def _train_run(task: Task, data: Any, run: Run, options: TrainOptions) -> JsonObject:
    learners = _build_learners(task, data, run, options)
    device_context = create_device_context(options.device, options.log_with, run.path / "logs")
    return train_learners(learners, run, options, device_context)


@expand_options(TrainDetectorOptions)
def train_detector(data: Any, out: Path | str, options: TrainDetectorOptions) -> JsonObject:
    """Cross-validate GSP-DAB-DETR, train a final model on all videos, and write scores and a report.

    Args:
        data: An annotation file, a directory, a Hub dataset id, or a `Dataset` or `DatasetDict`.
        out: The run directory. It must be new or empty, or be a run with equal settings.
        **options: The options of `spatialcontext train detector`, as keyword arguments.

    Returns:
        The content of the run's `metrics.json`, or an empty dictionary if no fold is finished.

    Raises:
        OptionError: An option is invalid.
        DataError: The data cannot be read or trained on.
        LeakageError: A case might be on both sides of a split, or `init` has trained on it.
        CheckpointError: The initial weights cannot be fetched or loaded.
        OutputConflictError: `out` has other files or settings, or has results and `resume` is not set.
        ResourceError: The device is unavailable.
    """
    return _train_run(DETECTION, data, Run(out), options)


@expand_options(TrainClassifierOptions)
def train_classifier(data: Any, out: Path | str, options: TrainClassifierOptions) -> JsonObject:
    """Cross-validate SpatialContext and its controls, train a final model, and write scores and a report.

    The classifier learns which classes are visible or, with `labels` or `context`, frame labels.

    Args:
        data: An annotation file, a directory, a Hub dataset id, or a `Dataset` or `DatasetDict`.
        out: The run directory. It must be new or empty, or be a run with equal settings.
        **options: The options of `spatialcontext train classifier`, as keyword arguments.

    Returns:
        The content of the run's `metrics.json`, or an empty dictionary if no fold is finished.

    Raises:
        OptionError: An option is invalid.
        DataError: The data or the labels cannot be read or trained on.
        LeakageError: A case might be on both sides of a split.
        CheckpointError: An encoder or the `context` run cannot be fetched or loaded.
        OutputConflictError: `out` has other files or settings, or has results and `resume` is not set.
        ResourceError: The device is unavailable.
    """
    task = FRAME_LABELS if options.labels or options.context else PRESENCE
    return _train_run(task, data, Run(out), options)
