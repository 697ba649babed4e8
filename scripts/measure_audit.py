"""Inject errors into a run's labels, and measure the fraction that `audit` ranks in its top 10% of frames.

The errors are injected after training, and masks are removed, so that no mask reveals a shifted box.
"""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro

from spatialcontext.annotation.label_issues import rank_frames_by_label_error
from spatialcontext.data.dataset import Frame
from spatialcontext.runs.directory import Run
from spatialcontext.runs.sources import load_dataset_with_images
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.visualization.tables import Table, format_number
from spatialcontext.workflows.audit import read_out_of_fold_predictions

ERROR_TYPES = ("missing", "swapped", "doubled", "misplaced")
CORRUPTED_FRAME_FRACTION = 0.05


def shift_box(box: Array, frame: Frame, rng: np.random.Generator) -> Array:
    """Shift the xyxy `box` by 1 to 2 times its size, and clip it to `frame`.

    If under a quarter of a side remains, retry with a shorter shift.
    """
    size = box[2:] - box[:2]
    distance = rng.uniform(1, 2)
    while True:
        angle = rng.uniform(0, 2 * np.pi)
        shift = distance * size * [np.cos(angle), np.sin(angle)]
        shifted = (box + np.tile(shift, 2)).clip(0, [frame.width, frame.height] * 2)
        if (shifted[2:] - shifted[:2] > size / 4).all():
            return shifted
        distance *= 0.95


def inject_error(frame: Frame, error_type: str, rng: np.random.Generator) -> Frame:
    """Return a copy of `frame` in which a random box is deleted, relabeled, duplicated or shifted."""
    boxes = frame.ground_truth.boxes.copy()
    labels = frame.ground_truth.labels.copy()
    classes = frame.ground_truth.classes
    index = rng.integers(len(labels))
    if error_type == "missing":
        boxes = np.delete(boxes, index, 0)
        labels = np.delete(labels, index)
    elif error_type == "swapped":
        old_label = labels[index]
        new_label = (old_label + rng.integers(1, len(classes))) % len(classes)
        labels[labels == new_label] = old_label
        labels[index] = new_label
    elif error_type == "doubled":
        size = boxes[index, 2:] - boxes[index, :2]
        boxes = np.vstack((boxes, boxes[index] + rng.normal(0, 0.05, 4) * np.tile(size, 2)))
        labels = np.append(labels, labels[index])
    else:
        boxes[index] = shift_box(boxes[index], frame, rng)
    presence = np.isin(np.arange(len(classes)), labels).astype(frame.presence.dtype)
    return replace(frame, ground_truth=Findings(classes, boxes, labels), presence=presence)


def main(run: Path, /, draws: int = 20, only_folds: tuple[int, ...] = ()) -> None:
    """Print the recall for each type of error.

    Args:
        run: A run of `train detector`.
        draws: The number of independent repetitions.
        only_folds: Audit only these folds' frames.
    """
    detector_run = Run(run)
    video_ids = {video for fold in only_folds or detector_run.finished_folds for video in detector_run.folds[fold]}
    all_predictions = read_out_of_fold_predictions(detector_run, load_dataset_with_images(detector_run, None))
    predictions = {frame: findings for frame, findings in all_predictions.items() if frame.video in video_ids}
    annotated_frames = [frame for frame in predictions if len(frame.ground_truth)]
    error_count = round(CORRUPTED_FRAME_FRACTION * len(predictions))
    is_detected: dict[str, list[bool]] = defaultdict(list)
    for seed in range(draws):
        rng = np.random.default_rng(seed)
        corrupted_predictions = dict(predictions)
        error_types = {}
        for type_index, frame_index in enumerate(rng.choice(len(annotated_frames), error_count, replace=False), seed):
            error_type = ERROR_TYPES[type_index % len(ERROR_TYPES)]
            corrupted_frame = inject_error(annotated_frames[frame_index], error_type, rng)
            corrupted_predictions[corrupted_frame] = corrupted_predictions.pop(annotated_frames[frame_index])
            error_types[corrupted_frame] = error_type
        ranking = rank_frames_by_label_error(corrupted_predictions, detector_run.settings.roles.anchors)
        top_frames = {audited.frame for audited in ranking[: len(ranking) // 10]}
        for frame, error_type in error_types.items():
            is_detected[error_type].append(frame in top_frames)
            is_detected["all"].append(frame in top_frames)
    header = [*ERROR_TYPES, "all"]
    recalls: list[str] = [format_number(float(np.mean(is_detected[name]))) for name in header]
    print(Table("", "", header, [recalls]).to_markdown(str))


if __name__ == "__main__":
    tyro.cli(main)
