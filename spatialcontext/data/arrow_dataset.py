"""`load_dataset`: any annotation format as a `datasets` object, in one schema that every command accepts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from datasets import ClassLabel, Features, Image, List, Value

from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.folds import OFFICIAL, Folds, FoldsOption, resolve_folds, split_frames
from spatialcontext.data.formats.hub_dataset import SYNTHETIC_DESCRIPTION
from spatialcontext.data.issues import raise_for_issues
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.predefined_folds import (
    ALWAYS_TRAIN_KEY,
    FOLD_COLUMN,
    TRAIN_KEY,
    VALIDATION_KEY,
    format_fold_key,
)
from spatialcontext.errors import OptionError
from spatialcontext.structures.boxes import xyxy_to_xywh


def build_features(classes: list[str]) -> Features:
    string_columns = ("image_id", "file_name", "video_id", "patient_id", "split", "ignored")
    return Features(
        {
            "image": Image(),
            **{name: Value("string") for name in string_columns},
            **{name: Value("int32") for name in ("width", "height", "primary")},
            "objects": {
                "bbox": List(List(Value("float64"), length=4)),  # xywh in pixels
                "category": List(ClassLabel(names=classes)),
                "segmentation": List(Value("string")),  # COCO's compressed run lengths, or null
                "iscrowd": List(Value("bool")),
            },
            "presence": List(Value("int8")),
            "category_ids": List(Value("int64")),
            "augmented": Value("bool"),
            "frame_labels": {"name": List(Value("string")), "value": List(Value("float64"))},
        }
    )


def _encode_image(frame: Frame, dataset: AnnotatedDataset) -> dict[str, str | bytes] | None:
    """Refer to an image file by its path, unless the file is temporary."""
    if frame.image is None:
        return None
    if isinstance(frame.image, Path) and dataset.temporary_directory is None:
        return {"path": str(frame.image)}
    return {"bytes": frame.image if isinstance(frame.image, bytes) else frame.image.read_bytes()}


def _build_row(frame: Frame, dataset: AnnotatedDataset) -> dict[str, Any]:
    ground_truth = frame.ground_truth
    crowd_boxes = np.reshape([box for _, box in frame.crowds], (-1, 4))
    return {
        "image": _encode_image(frame, dataset),
        "image_id": str(frame.id),
        "file_name": frame.name,
        "video_id": frame.video,
        "patient_id": frame.patient,
        "split": frame.split,
        "ignored": frame.ignore_mask and frame.ignore_mask["counts"],
        "width": frame.width,
        "height": frame.height,
        "primary": frame.primary,
        "objects": {
            "bbox": xyxy_to_xywh(np.concatenate((ground_truth.boxes, crowd_boxes))).tolist(),
            "category": ground_truth.labels.tolist() + [label for label, _ in frame.crowds],
            "segmentation": [mask and mask["counts"] for mask in ground_truth.outlines] + [None] * len(frame.crowds),
            "iscrowd": [False] * len(ground_truth) + [True] * len(frame.crowds),
        },
        "presence": frame.presence.tolist(),
        "category_ids": dataset.category_ids,
        "augmented": frame.augmented,
        "frame_labels": {"name": list(ground_truth.frame_labels), "value": list(ground_truth.frame_labels.values())},
    }


def _build_split(frames: Sequence[Frame], dataset: AnnotatedDataset, folds: Folds | None = None) -> datasets.Dataset:
    """With `folds`, a column gives the fold that holds out each row's video, or null."""
    features = build_features(dataset.classes)
    rows = [_build_row(frame, dataset) for frame in frames]
    if folds:
        features[FOLD_COLUMN] = Value("int32")
        fold_by_video = {video: fold for fold, videos in folds.items() for video in videos}
        rows = [row | {FOLD_COLUMN: fold_by_video.get(row["video_id"])} for row in rows]
    description = SYNTHETIC_DESCRIPTION if dataset.synthetic else ""
    info = datasets.DatasetInfo(description, features=features, license=dataset.licence or "")
    return datasets.Dataset.from_list(rows, features, info)


def _partition_frames(frames: Sequence[Frame], folds: Folds) -> dict[str, list[Frame]]:
    """Return the frames by split key. Each frame is in exactly one split."""
    splits: dict[str, list[Frame]] = {format_fold_key(fold): [] for fold in folds}
    key_by_video = {video: format_fold_key(fold) for fold, videos in folds.items() for video in videos}
    for frame in frames:
        splits.setdefault(key_by_video.get(frame.video or "", ALWAYS_TRAIN_KEY), []).append(frame)
    return splits


def load_dataset(
    data: Any,
    videos: str | Path | None = None,
    columns: Sequence[str] = (),
    skip_empty: bool = False,
    *,
    folds: FoldsOption | None = None,
    fold: int | None = None,
) -> datasets.Dataset | datasets.DatasetDict:
    """Load annotations in any supported format. Image files are referenced by path, not copied.

    Args:
        data: An annotation file, a directory, a Hub dataset id, a `Dataset` or a `DatasetDict`.
        videos: Where the video ids come from, as in `--videos`.
        columns: Renames a table's columns, as in `--columns`.
        skip_empty: Omit frames without any annotation, which otherwise are negatives.
        folds: The number of folds, a folds file, a mapping from fold number to video ids, or "official". The folds
            are those that training makes with the same value.
        fold: Return only the two sides of this fold. `folds` then has the same default as in training.

    Returns:
        Without `folds` and `fold`, a `Dataset`.

        With `folds` alone, a `DatasetDict` with a split `fold_K` of each fold's videos, and `always_train` if some
        videos are in no fold. Augmented copies stay with their video, and are marked in the `augmented` column.

        With `fold`, a `DatasetDict` with `train` and `validation`. Neither has the augmented copies of validation
        frames.

        Training on either `DatasetDict` uses its splits, unless it is given `folds`.
    """
    dataset = load_annotated_dataset(data, videos, columns=columns, skip_empty=skip_empty)
    raise_for_issues(dataset.issues, "error")
    if folds is None and fold is None:
        return _build_split(dataset.frames, dataset)
    resolved_folds = resolve_folds(dataset, folds)
    if fold is None:
        splits = _partition_frames(dataset.frames, resolved_folds)
    elif fold in resolved_folds:
        training_frames, validation_frames = split_frames(dataset.frames, resolved_folds[fold], folds == OFFICIAL)
        splits = {TRAIN_KEY: training_frames, VALIDATION_KEY: validation_frames}
    else:
        raise OptionError(f"There is no fold {fold!r}. The folds are: {', '.join(map(str, resolved_folds))}.")
    return datasets.DatasetDict({key: _build_split(frames, dataset, resolved_folds) for key, frames in splits.items()})
