"""The comparison of a run with the run that it extends, which measures the effect of new or corrected annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace

from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.folds import Folds
from spatialcontext.data.validation import ClassRoles
from spatialcontext.errors import DataError
from spatialcontext.metrics.class_mapping import match_classes, remap_dataset_classes, remap_labels
from spatialcontext.metrics.coco_results import parse_coco_results
from spatialcontext.reporting.summary import Analysis, join_with_and
from spatialcontext.runs.directory import Run
from spatialcontext.runs.methods import MethodResults, match_folds
from spatialcontext.runs.pairing import FrameMatcher, FramePairs
from spatialcontext.runs.sources import load_dataset_with_images
from spatialcontext.tasks.registry import DETECTION

_COMPARED_SETTINGS = ("recipe", "seed", "train_share", "official", "roles")


def _rescore_run(
    name: str,
    run: Run,
    run_dataset: AnnotatedDataset,
    frame_mapping: FramePairs,
    class_mapping: Mapping[str, str],
    dataset: AnnotatedDataset,
    folds: Folds,
) -> MethodResults:
    """Match the predictions of `run` to `dataset`. The mappings lead from `run_dataset` to its frames and classes."""
    results = [run.read_result(fold) for fold in folds]
    predictions = {
        frame_mapping[frame]: remap_labels(findings, class_mapping, dataset.classes)
        for result in results
        for frame, findings in parse_coco_results(result.predictions, run_dataset).items()
        if frame in frame_mapping
    }
    matches = match_folds(predictions, dataset, folds, DETECTION.evaluator)
    return MethodResults(name, [matches], is_held_out=all(result.is_held_out for result in results))


def _remap_roles(roles: ClassRoles, old_classes: Sequence[str], classes: Sequence[str]) -> ClassRoles:
    indices = {index: classes.index(name) for index, name in enumerate(old_classes) if name in classes}
    return ClassRoles(*([indices[label] for label in labels if label in indices] for labels in astuple(roles)))


def _build_notes(base_run: Run, run: Run, common_frame_count: int, base_frame_count: int) -> list[str]:
    notes = [
        f"The two runs are compared on the {common_frame_count} frames that both scored, against the newer labels."
    ]
    changed = [name for name in _COMPARED_SETTINGS if getattr(base_run.settings, name) != getattr(run.settings, name)]
    if changed:
        notes.append(
            f"The two runs also differ in their {join_with_and(changed)}, so the annotations may not be the cause."
        )
    if common_frame_count < base_frame_count:
        notes.append(f"{base_frame_count - common_frame_count} frames of the earlier run are not in the later one.")
    return notes


def analyze_extension(base_run: Run, run: Run, names: tuple[str, str], with_images: bool = False) -> Analysis:
    """Score `base_run` and `run` on the frames that both held out in the same fold, against the labels of `run`.

    `names` are those of the two methods in the analysis, and `with_images` loads the images for a gallery.
    Raises `DataError` if there is no such frame.
    """
    base_dataset = base_run.read_dataset()
    run_dataset = load_dataset_with_images(run) if with_images else run.read_dataset()
    finished_folds = [fold for fold in run.finished_folds if fold in base_run.finished_folds]
    all_pairs = FrameMatcher(base_run, base_dataset.frames).pair_frames(base_dataset.frames, run_dataset.frames)
    pairs = {
        base_frame: frame
        for base_frame, frame in all_pairs.items()
        if any(base_frame.video in base_run.folds[fold] and frame.video in run.folds[fold] for fold in finished_folds)
    }
    if not pairs:
        raise DataError("The two runs have not yet scored any frame in common.")

    base_class_mapping = match_classes(base_dataset.classes, run_dataset.classes, ())
    class_mapping = {name: name for name in run_dataset.classes if name in base_class_mapping.values()}
    dataset = replace(run_dataset, frames=list(pairs.values()))
    dataset = remap_dataset_classes(dataset, class_mapping, list(class_mapping))
    videos = set(dataset.videos)
    folds = {fold: [video for video in run.folds[fold] if video in videos] for fold in finished_folds}
    folds = {fold: held_out for fold, held_out in folds.items() if held_out}

    base_frame_mapping = dict(zip(pairs, dataset.frames, strict=True))
    frame_mapping = dict(zip(pairs.values(), dataset.frames, strict=True))
    methods = [
        _rescore_run(names[0], base_run, base_dataset, base_frame_mapping, base_class_mapping, dataset, folds),
        _rescore_run(names[1], run, run_dataset, frame_mapping, class_mapping, dataset, folds),
    ]
    roles = _remap_roles(run.settings.roles, run_dataset.classes, dataset.classes)
    base_videos = {video for fold in finished_folds for video in base_run.folds[fold]}
    base_frame_count = sum(frame.video in base_videos for frame in base_dataset.frames)
    notes = _build_notes(base_run, run, len(pairs), base_frame_count)
    return Analysis(DETECTION.evaluator, dataset, folds, roles, methods, pairs=[names], notes=notes)
