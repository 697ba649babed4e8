"""External validation: a trained model's scores on annotations from outside its run, such as another hospital's."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spatialcontext.console import create_progress_bar, logger
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.issues import raise_for_issues
from spatialcontext.data.validation import assign_roles
from spatialcontext.errors import OptionError
from spatialcontext.hardware import log_device, select_device
from spatialcontext.inference.loading import ResolvedModel
from spatialcontext.metrics.class_mapping import match_classes, remap_dataset_classes, remap_labels
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.matches import compute_nanmean
from spatialcontext.metrics.scores import to_json_value
from spatialcontext.options import EvaluateOptions
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.methods import MethodResults, match_frames
from spatialcontext.runs.migrations import is_score_comparable, read_checkpoint_scores
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.registry import FRAME_LABELS, TASKS
from spatialcontext.training.leakage import check_evaluation, has_tuned_thresholds
from spatialcontext.workflows.evaluated_model import EvaluatedModel, load_evaluated_model

MAX_LOGGED_FRAMES = 10
_TUNED_THRESHOLDS_NOTE = (
    "The model's thresholds were fitted on some of these cases. So each half of the cases is scored at thresholds that "
    "are fitted on the other half."
)


class ModelAnalysis(NamedTuple):
    analysis: Analysis
    unmatched_classes: list[str]  # Those that only the model or only the data has.
    thresholds: dict[str, float]  # The model's, for the scored classes.


def _predict_frames(model: EvaluatedModel, dataset: AnnotatedDataset) -> dict[Frame, Findings]:
    """Return the predictions for each frame, restricted to the classes of `dataset`."""
    class_mapping = {name: name for name in dataset.classes}
    predictions = {}
    with create_progress_bar("predicting", len(dataset.frames), "frame") as progress_bar:
        for frame, findings in zip(dataset.frames, model.predict_dataset(dataset), strict=True):
            predictions[frame] = remap_labels(findings, class_mapping, dataset.classes)
            progress_bar.update()
    return predictions


def analyze_model(data: Any, model: ResolvedModel, options: EvaluateOptions) -> ModelAnalysis:
    """Run `model` on `data`, and match its predictions to the annotations."""
    task = TASKS[model.task]
    if options.labels and task is not FRAME_LABELS:
        raise OptionError("--labels is for a model that was trained with --labels.")
    source_dataset = task.load_dataset(data, options)
    raise_for_issues(source_dataset.issues, "error", "training")
    loaded_model = load_evaluated_model(model, options.device)
    model_classes = list(loaded_model.thresholds)

    class_mapping = match_classes(source_dataset.classes, model_classes, options.classes)
    classes = [name for name in model_classes if name in class_mapping.values()]
    dataset = remap_dataset_classes(source_dataset, class_mapping, classes)
    dataset.frames = [frame for frame in dataset.frames if not frame.augmented]
    unmatched_classes = {
        "data": [name for name in source_dataset.classes if name not in class_mapping],
        "model": [name for name in model_classes if name not in classes],
    }
    notes = [
        f"Not scored, since only the {side} has them: {', '.join(names)}. See --classes."
        for side, names in unmatched_classes.items()
        if names
    ]
    fingerprints = loaded_model.training_fingerprints
    is_held_out = check_evaluation(model.directories, fingerprints, dataset.frames, options.other_cases)

    log_device(select_device(options.device), options.device, loaded_model.precision)
    predictions = _predict_frames(loaded_model, dataset)
    if ood_names := [frame.name for frame, findings in predictions.items() if findings.foreign]:
        notes.append(f"{len(ood_names)} frame(s) are out of distribution, so their annotations are false negatives.")
        # The report shows the notes, and must not contain file names.
        logger.info(f"Out-of-distribution frames: {', '.join(ood_names[:MAX_LOGGED_FRAMES])}")

    thresholds = {name: loaded_model.thresholds[name] for name in classes}
    matches = match_frames(predictions, dataset.frames, dataset, task.evaluator)
    method = MethodResults(loaded_model.title, [{0: matches}], is_held_out=is_held_out)
    if has_tuned_thresholds(model.directories[0], dataset.frames, options.other_cases):
        notes.append(_TUNED_THRESHOLDS_NOTE)
    else:
        method.thresholds = list(thresholds.values())
    roles = assign_roles(dataset, dataset.frames, [name for name in loaded_model.anchors if name in classes])
    analysis = Analysis(task.evaluator, dataset, {0: dataset.all_videos}, roles, [method], notes=notes)
    return ModelAnalysis(analysis, [*unmatched_classes["data"], *unmatched_classes["model"]], thresholds)


def _compute_change_interval(change: float, first: Sequence[Any], second: Sequence[Any] | None) -> list[float]:
    """Combine the intervals of two scores. They come from different videos, so their errors add in quadrature."""
    if second is None or None in (*first, *second):
        return [math.nan, math.nan]
    half_width = math.hypot(first[1] - first[0], second[1] - second[0]) / 2
    return [change - half_width, change + half_width]


def compute_changes(model: ResolvedModel, analysis: Analysis, scores: Scores) -> dict[str, Scores]:
    """Return, for each aggregate metric, its cross-validated value over the same classes and the change in `scores`."""
    reference = read_checkpoint_scores(model.directories[0])
    if reference is None:
        logger.info("The model has no cross-validated scores, so the change from them is unknown.")
        return {}
    has_all_classes = len(reference["per_class"]) == len(scores["per_class"])
    changes = {}
    for aggregate in analysis.get_aggregate_metrics(analysis.methods[0]):
        key = aggregate.metric.key
        names = [analysis.dataset.classes[label] for label in aggregate.class_indices]
        names = [name for name in names if scores["per_class"][name][key] is not None]
        reference_value = compute_nanmean(np.array([reference["per_class"][name].get(key) for name in names], float))
        if np.isnan(reference_value) or not is_score_comparable(reference, key):
            continue
        change = scores[aggregate.key] - reference_value
        has_same_classes = has_all_classes and len(names) == len(aggregate.class_indices)
        reference_interval = reference["intervals"].get(aggregate.key) if has_same_classes else None
        changes[aggregate.key] = {
            "name": aggregate.name,
            "cross_validated": reference_value,
            "change": change,
            "interval": _compute_change_interval(change, scores["intervals"][aggregate.key], reference_interval),
        }
    return to_json_value(changes)
