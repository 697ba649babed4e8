"""The schemas of a run directory's JSON files, in the current format. `migrations` converts earlier formats.

The field names of the dataclasses, and the string keys in this module, are stored. Do not rename them.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import SkipValidation

from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.offsets import PairPrior
from spatialcontext.data.validation import ClassRoles
from spatialcontext.errors import Refusal
from spatialcontext.files import JsonObject, read_json
from spatialcontext.metrics.coco_results import CocoResults
from spatialcontext.structures.findings import Findings

FORMAT_VERSION = 3
SCORES_FILE = "scores.json"  # In each checkpoint: the cross-validated scores of its run.
REQUIRED_SETTINGS_KEYS = frozenset({"format_version", "fingerprint", "recipe"})
# These do not affect training, so they may differ between the jobs of one run.
_MUTABLE_SETTINGS = (
    "format_version",
    "source",
    "licence",
    "synthetic",
    "independent",
    "columns",
    "extends",
    "earlier_sources",
    "cases",  # `recordings` covers them.
)
_HASH_CHANGES = {
    "fingerprint": "the frames, labels or video ids differ",
    "teacher": "the teacher differs",
    "recordings": "the unlabelled files or their case ids differ",
    "distillation": "only one of them is a student",
}


@dataclass(frozen=True, kw_only=True)
class DistillationSettings:
    """The inputs of a student's run, beside its labelled data."""

    teacher: str  # A hash of the recipe and the seed of the teacher's run.
    recordings: str  # A hash of the unlabelled files and their case ids.
    count: int  # The value of --count.
    cases: tuple[str, ...]  # The case ids of the unlabelled files.


@dataclass(frozen=True, kw_only=True)
class DistillationRecord:
    """What one student learned from, beside its human-labelled frames."""

    teacher_recipe: str  # The name of the teacher's recipe.
    teacher_init: str  # The public name of the teacher's initial weights.
    teacher_count: int  # The number of checkpoints in the teacher's ensemble.
    frame_count: int  # The number of model-labelled frames.
    video_count: int  # The number of their cases.


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """`settings.json`: the resolved options of a run, and the identity of its data."""

    format_version: int = FORMAT_VERSION  # Of the run directory.
    task: str  # A key of the task registry.
    recipe: JsonObject  # The fields of the task's recipe type, which validates them.
    seed: int  # The value of --seed.
    anchors: tuple[str, ...]  # The value of --anchors.
    train_share: float  # The fraction of each fold's training videos that is used.
    official: bool  # Whether the only fold is the dataset's own test split.
    roles: ClassRoles  # Which classes are anchors, dependents and instruments.
    fingerprint: str  # See `compute_dataset_fingerprint`.
    source: str | None  # The absolute path of the data, if it is local.
    licence: str | None  # The license that the dataset states.
    synthetic: bool  # Whether the data is the phantom.
    independent: bool  # Whether the user stated that no two frames share a case.
    columns: tuple[str, ...] = ()  # The value of --columns, with which `source` is read.
    extends: str | None = None  # The dataset fingerprint of the run that this one extends.
    earlier_sources: tuple[str, ...] = ()  # The paths of the frames that `source` does not have.
    distillation: DistillationSettings | None = None  # Only in a run of `distill`.


@dataclass(frozen=True, kw_only=True)
class FoldSetup:
    """The properties of a fold's model that are known before training."""

    start: str | None  # The public name of the initial weights.
    size: tuple[int, int] | None  # The input height and width, in pixels.
    looks: str | None = None  # A description of the inference passes, if there are several.
    prior: list[PairPrior] = field(default_factory=list)  # The Gaussians, fitted to the training frames.
    is_held_out: bool = True  # Whether the initial weights are known not to have trained on the validation videos.


@dataclass(frozen=True, kw_only=True)
class TrainingStatistics:
    """The loss curve, duration and environment of one fold's training."""

    history: list[tuple[int, float]] = field(default_factory=list)  # (step, mean loss since the previous entry)
    seconds: float = 0.0  # The duration of training.
    hardware: str = "unknown"  # The device that trained the model.
    versions: dict[str, str] = field(default_factory=dict)  # By package name.
    distillation: DistillationRecord | None = None  # Only for a student.


@dataclass(frozen=True, kw_only=True)
class FoldResult(FoldSetup, TrainingStatistics):
    """`records/fold-K.json`: the result of a finished fold, or of the final model."""

    format_version: int = FORMAT_VERSION  # Of the run directory.
    training_frames: int  # The number of training frames.
    training_videos: int  # The number of training videos.
    predictions: SkipValidation[CocoResults]  # On the held-out frames.


def is_run_directory(path: Path) -> bool:
    """Return whether `path` has the `settings.json` of a run. Many other programs write a file of that name."""
    try:
        content = read_json(path / "settings.json")
    except Refusal:
        return False
    return isinstance(content, dict) and set(content) >= REQUIRED_SETTINGS_KEYS


def _describe_changes(old: Any, new: Any, name: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            yield from _describe_changes(old.get(key), new.get(key), key)
    elif old != new and name in _HASH_CHANGES:
        yield _HASH_CHANGES[name]
    elif old != new and name not in _MUTABLE_SETTINGS:
        yield f"{name} was {old}, and is now {new}"


def describe_settings_changes(stored: RunSettings, requested: RunSettings) -> list[str]:
    """Return a phrase for each difference that prevents a run with `stored` settings from resuming."""
    old, new = json.loads(json.dumps([asdict(stored), asdict(requested)]))  # Tuples must equal the stored lists.
    return list(_describe_changes(old, new))


def _serialize_dataset_fields(dataset: AnnotatedDataset) -> JsonObject:
    """The keys and their order enter the dataset fingerprint."""
    return {
        "classes": dataset.classes,
        "category_ids": dataset.category_ids,
        "grouping": dataset.grouping,
        "own_ids": dataset.has_source_ids,
    }


def _serialize_frame_fields(frame: Frame) -> JsonObject:
    """The keys and their order enter the dataset fingerprint."""
    content: JsonObject = {
        "id": frame.id,
        "name": frame.name,
        "width": frame.width,
        "height": frame.height,
        "crowds": frame.crowds,
        "video": frame.video,
        "patient": frame.patient,
        "primary": frame.primary,
        "augmented": frame.augmented,
        "boxes": frame.ground_truth.boxes.tolist(),
        "labels": frame.ground_truth.labels.tolist(),
        "presence": frame.presence.tolist(),
    }
    if frame.rater_labels:
        content["votes"] = frame.rater_labels
    return content


def _frame_to_json(frame: Frame) -> JsonObject:
    return _serialize_frame_fields(frame) | {
        "outlines": frame.ground_truth.outlines,
        "ignored": frame.ignore_mask,
        "recording_digest": frame.recording_digest,
    }


def _frame_from_json(entry: JsonObject, classes: list[str]) -> Frame:
    boxes = np.reshape(entry["boxes"], (-1, 4))
    return Frame(
        id=entry["id"],
        name=entry["name"],
        image=None,
        width=entry["width"],
        height=entry["height"],
        ground_truth=Findings(classes, boxes, np.array(entry["labels"], np.int64), outlines=entry["outlines"]),
        presence=np.array(entry["presence"], np.int8),
        crowds=entry["crowds"],
        ignore_mask=entry["ignored"],
        video=entry["video"],
        patient=entry["patient"],
        primary=entry["primary"],
        augmented=entry["augmented"],
        rater_labels=entry.get("votes", {}),
        recording_digest=entry["recording_digest"],
    )


def labels_to_json(dataset: AnnotatedDataset) -> JsonObject:
    """Return the content of `labels.json`."""
    frames = [_frame_to_json(frame) for frame in dataset.frames]
    return _serialize_dataset_fields(dataset) | {"frames": frames, "recording_cases": dataset.recording_cases}


def labels_from_json(content: JsonObject, settings: RunSettings) -> AnnotatedDataset:
    """Return the dataset in the `content` of `labels.json`. Its frames have no images."""
    return AnnotatedDataset(
        frames=[_frame_from_json(entry, content["classes"]) for entry in content["frames"]],
        classes=content["classes"],
        category_ids=content["category_ids"],
        grouping=content["grouping"],
        has_source_ids=content["own_ids"],
        recording_cases=content["recording_cases"],
        licence=settings.licence,
        synthetic=settings.synthetic,
        independent=settings.independent,
    )


def compute_dataset_fingerprint(dataset: AnnotatedDataset) -> str:
    """Return a SHA-256 hash of the labels, video ids, images and masks.

    A saved run resumes only if the hash is equal, so what is hashed must never change.
    """
    content = _serialize_dataset_fields(dataset) | {
        "grouping": None,
        "frames": [_serialize_frame_fields(frame) for frame in dataset.frames],
        "images": [(frame.digest, frame.ground_truth.outlines, frame.split) for frame in dataset.frames],
    }
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _list_boxes(dataset: AnnotatedDataset) -> list[tuple[str, list[list[float]], list[int]]]:
    return [
        (frame.name, frame.ground_truth.boxes.tolist(), frame.ground_truth.labels.tolist()) for frame in dataset.frames
    ]


def have_same_boxes(first: AnnotatedDataset, second: AnnotatedDataset) -> bool:
    """Return whether two datasets have equal classes, frame names, boxes and box labels."""
    return first.classes == second.classes and _list_boxes(first) == _list_boxes(second)
