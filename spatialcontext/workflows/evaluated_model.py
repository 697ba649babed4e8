"""The model that `evaluate` runs: one of the package's own, or a transformers baseline in its run directory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from spatialcontext.console import silence_transformers
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import CheckpointError
from spatialcontext.hardware import select_device
from spatialcontext.inference.loading import ResolvedModel, resolve_model
from spatialcontext.metrics.thresholds import DEFAULT_THRESHOLD, fit_threshold, pool_other_folds
from spatialcontext.runs.directory import FINAL, Run, SplitId
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.interface import BASELINE_TITLE
from spatialcontext.tasks.registry import DETECTION, TASKS
from spatialcontext.training.leakage import read_training_split


class EvaluatedModel(NamedTuple):
    title: str
    thresholds: dict[str, float]  # By class name, in the model's order.
    anchors: list[str]
    training_fingerprints: Sequence[TrainingFingerprints]
    precision: str
    predict_dataset: Callable[[AnnotatedDataset], Iterator[Findings]]


def _is_baseline_run(run: Run) -> bool:
    return run.exists and run.settings.task == DETECTION.name and DETECTION.is_baseline(run.settings.recipe)


def _find_baseline_split(checkpoint: Path) -> SplitId | None:
    """Return the split of `checkpoint` in the run that contains it, or None if that is no baseline's run."""
    checkpoint = checkpoint.resolve()
    run = Run(checkpoint.parent)
    checkpoints = run.checkpoints if _is_baseline_run(run) else {}
    return next((split_id for split_id, path in checkpoints.items() if path == checkpoint), None)


def _select_baseline_checkpoint(run: Run) -> Path:
    if run.settings.recipe["family"] == "yolo":
        raise CheckpointError(f"{run.path} is a YOLO run, which stores no weights. See its report.")
    return ResolvedModel(DETECTION.name, run.select_checkpoints()).get_single_directory("Evaluating a baseline")


def resolve_evaluated_model(source: Path | str) -> ResolvedModel:
    """Resolve `source` as `resolve_model` does, or as a baseline's run or checkpoint."""
    if _is_baseline_run(Run(source)):
        return ResolvedModel(DETECTION.name, [_select_baseline_checkpoint(Run(source))])
    if _find_baseline_split(Path(source)) is not None:
        return ResolvedModel(DETECTION.name, [Path(source)])
    return resolve_model(source)


def _fit_baseline_thresholds(run: Run, dataset: AnnotatedDataset, split_id: SplitId) -> dict[str, float]:
    """Fit the thresholds on the run's other folds, as those of the package's own checkpoints are."""
    if not run.finished_folds:
        return dict.fromkeys(dataset.classes, DEFAULT_THRESHOLD)
    matches = run.build_method(dataset, BASELINE_TITLE, DETECTION.evaluator).runs[0]
    class_matches = pool_other_folds(matches, None if split_id == FINAL else int(split_id))
    return dict(zip(dataset.classes, map(fit_threshold, class_matches), strict=True))


@silence_transformers()
def _load_baseline(checkpoint: Path, split_id: SplitId, device: str | None) -> EvaluatedModel:
    # This imports transformers' model mappings, which the package's own checkpoints do not need.
    from spatialcontext.tasks.detection.baseline_predictor import BaselinePredictor

    run = Run(checkpoint.resolve().parent)
    run_dataset = run.read_dataset()
    training_frames = read_training_split(checkpoint).training_frames
    predictor = BaselinePredictor(checkpoint, run_dataset.classes, training_frames, select_device(device))
    return EvaluatedModel(
        title=BASELINE_TITLE,
        thresholds=_fit_baseline_thresholds(run, run_dataset, split_id),
        anchors=[run_dataset.classes[index] for index in run.settings.roles.anchors],
        training_fingerprints=[TrainingFingerprints.from_checkpoint(checkpoint)],
        precision="float32",
        predict_dataset=lambda dataset: predictor.predict_frames(dataset.frames),
    )


def load_evaluated_model(model: ResolvedModel, device: str | None) -> EvaluatedModel:
    """Load the weights of the result of `resolve_evaluated_model` on `device`."""
    if (split_id := _find_baseline_split(model.directories[0])) is not None:
        return _load_baseline(model.directories[0], split_id, device)
    task = TASKS[model.task]
    predictor = model.load_predictor(device=device)
    return EvaluatedModel(
        title=task.title,
        thresholds=dict(zip(predictor.classes, map(float, predictor.thresholds), strict=True)),
        anchors=[predictor.classes[index] for index in getattr(predictor, "anchors", ())],
        training_fingerprints=predictor.training_fingerprints,
        precision=predictor.precision,
        predict_dataset=partial(task.predict_dataset, predictor),
    )
