"""The unvalidated boxes, frames and datasets that every reader returns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from spatialcontext.data.formats.field_values import Size
from spatialcontext.data.issues import IssueKind, Severity, ValidationIssue
from spatialcontext.structures.images import ImageSource
from spatialcontext.structures.masks import Rle

Corners = tuple[float, float, float, float]  # (left, top, right, bottom)

SPLIT_ALIASES = {
    "train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test",
}  # fmt: skip
CHECKED_TAG = "checked"  # The tag with which an annotator confirms a frame's pre-labels without editing them.


class RecordingReference(NamedTuple):
    name: str  # The path relative to the data directory, or as written in the annotations.
    path: Path | None  # None if the file was not found.


@dataclass(slots=True)
class ParsedBox:
    label: str
    xyxy: Corners  # In pixels, unless the frame `is_normalized`.
    location: str  # Where the annotation file defines it, such as "annotation 7" or "line 3".
    segmentation: Any = None  # COCO polygons or RLE.
    is_crowd: bool = False  # A region in which this class is ignored in training and scoring.
    annotator: str | None = None


@dataclass(slots=True)
class ParsedFrame:
    """One frame as its annotation file describes it."""

    name: str
    annotation_path: Path | str
    image: ImageSource | None
    size: Size | None = None  # None if the file does not state it.
    boxes: list[ParsedBox] = field(default_factory=list)
    is_normalized: bool = False  # Coordinates are fractions of the frame's size.
    frame_index: int | None = None  # If set, `image` is a video file, and this is the frame's index in it.
    id: int | str | None = None
    video: int | str | None = None  # The case id, if the file states it.
    recording: RecordingReference | None = None  # The video file that the frame is from.
    fields: dict[str, Any] = field(default_factory=dict)  # The raw fields, which may identify the video or patient.
    presence: dict[str, int] | None = None  # Weak labels; unlisted classes are unknown. None: the boxes are exhaustive.
    unsupported_shape_classes: set[str] = field(default_factory=set)  # Classes marked by a line or a point.
    ignore_mask: Rle | None = None  # Unlabeled pixels.
    frame_labels: dict[str, float] = field(default_factory=dict)
    rater_labels: dict[str, list[float]] = field(default_factory=dict)  # Each rater's value for each training label.
    annotators: list[str] = field(default_factory=list)  # All who completed the frame, if the file states it.
    reference_annotator: str | None = None  # The annotator whom the file marks as ground truth.
    primary: str | None = None  # The class of the primary organ.
    split: str | None = None
    split_key: str | None = None  # The key of its split in a `DatasetDict`, such as "fold_0".
    is_augmented: bool = False
    is_prelabel: bool = False  # The boxes are a model's unconfirmed predictions.
    is_confirmed: bool = False  # The file states that a person edited or confirmed the frame.
    is_imported: bool = False  # The shapes were uploaded to the annotation tool, which does not know their author.


@dataclass
class ParsedDataset:
    """The frames of one annotation source, and the issues found while reading it."""

    format: str
    frames: list[ParsedFrame] = field(default_factory=list)
    classes: dict[str, int | None] = field(default_factory=dict)  # The declared classes, with their ids if any.
    unannotated_count: int = 0
    label_only_frames: list[ParsedFrame] = field(default_factory=list)  # Unannotated, but may have frame labels.
    lists_unannotated_frames: bool = False  # The format does not distinguish unannotated frames from empty ones.
    issues: list[ValidationIssue] = field(default_factory=list)
    license: str | None = None
    is_synthetic: bool = False

    def add_issue(
        self,
        severity: Severity,
        file: Path | str,
        message: str,
        hint: str = "",
        files: Iterable[str] = (),
        kind: IssueKind = IssueKind.ANNOTATIONS,
    ) -> None:
        self.issues.append(ValidationIssue(severity, str(file), message, hint, tuple(files), kind))

    def warn_unsupported_shapes(self, file: Path, shape_types: Iterable[str]) -> None:
        """Add one warning that lists `shape_types`, if there are any."""
        if names := ", ".join(sorted(set(shape_types))):
            message = f"These shape types have no area, so their class is unknown in their frames: {names}."
            self.add_issue("warning", file, message, "To train on such a structure, draw a box, polygon or mask.")


def merge_datasets(datasets: Sequence[ParsedDataset]) -> ParsedDataset:
    """Append datasets of one format to the first, and return it. Classes are matched by name."""
    merged, *others = datasets
    for dataset in others:
        merged.frames += dataset.frames
        merged.label_only_frames += dataset.label_only_frames
        merged.issues += dataset.issues
        merged.unannotated_count += dataset.unannotated_count
        for name, category_id in dataset.classes.items():
            merged.classes.setdefault(name, category_id)
    return merged


def format_video_frame_name(video_name: str, frame_index: int) -> str:
    return f"{video_name}/frame_{frame_index:06d}"


def qualify_frame_names(frames: Sequence[ParsedFrame]) -> None:
    """Add the recording's directories to frame names (`STEM/frame_N`) where several recordings share a stem."""
    recording_names = defaultdict(set)
    video_frames = [(frame, frame.recording.name) for frame in frames if frame.recording]
    for frame, recording_name in video_frames:
        recording_names[PurePosixPath(frame.name).parent].add(recording_name)
    for frame, recording_name in video_frames:
        path = PurePosixPath(frame.name)
        if len(recording_names[path.parent]) > 1:
            frame.name = f"{PurePosixPath(recording_name).with_suffix('')}/{path.name}"


def infer_split(path: Path) -> str | None:
    """Return "train", "val" or "test" if one of the last three components of `path` names a split."""
    names = (part.lower().removesuffix("_seg") for part in reversed(path.parts[-3:]))
    return next((SPLIT_ALIASES[name] for name in names if name in SPLIT_ALIASES), None)
