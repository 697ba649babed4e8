"""`AnnotatedDataset` and `Frame`: the validated form into which every annotation format is loaded."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from spatialcontext.data.issues import ValidationIssue
from spatialcontext.errors import OptionError
from spatialcontext.structures.boxes import Array, xyxy_to_cxcywh
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import ImageSource
from spatialcontext.structures.masks import Rle

MIN_PRIMARY_FRAME_COUNT = 10
UNKNOWN = -1  # The presence label of a class that was not annotated.

# `verified`: the frame's case is known to be inside, or known to be outside, the `--context` run. Otherwise it is
# `unverified`, so that its scores are not reported as held out, or `unresolved`, which stops training.
CaseStatus = Literal["verified", "unverified", "unresolved"]


class ImageFingerprint(NamedTuple):
    """What identifies an image after resizing or recompression."""

    perceptual_hash: bytes  # 128 bits of its coarse layout.


@dataclass(frozen=True)
class AnnotatorAgreement:
    """Inter-annotator agreement on one class. The field names are keys in the output of `inspect`."""

    name: str
    frames: int  # The number of frames with several annotators, in which at least one of them drew the class.
    matched: float  # The fraction of their boxes that another annotator also drew.
    iou: float | None  # The mean IoU of the matched boxes.


@dataclass(slots=True, eq=False)
class Frame:
    """One annotated frame. A frame without boxes is a negative; unannotated frames never become a `Frame`."""

    id: int | str
    name: str
    image: ImageSource | None
    width: int  # In pixels, like `height`. Both are 0 if the size is unknown.
    height: int
    ground_truth: Findings  # Its boxes are clipped to the frame.
    presence: Array  # (class_count,): 1, 0 or UNKNOWN.
    crowds: list[tuple[int, list[float]]] = field(default_factory=list)  # Class index and xyxy of each ignored region.
    ignore_mask: Rle | None = None  # Unlabeled pixels.
    video: str | None = None  # The case id, which all recordings of one operation share.
    time: float | None = None  # Seconds from the start of its recording, if `name` encodes that.
    patient: str | None = None
    primary: int | None = None  # The class index of the organ that the annotations name as the frame's subject.
    split: str | None = None  # The official split: "train", "val" or "test".
    split_key: str | None = None  # The key of its split, if the data is a `DatasetDict`.
    fold: int | None = None  # Its value in the `fold` column that `load_dataset` writes.
    augmented: bool = False  # An augmented copy of another frame, which trains and is never scored.
    digest: str = ""  # Of the image's content. Empty if the image was not decoded.
    fingerprint: ImageFingerprint | None = None  # None if the image is blank, only an overlay, or not decoded.
    duplicate_group_id: int | None = None  # Shared with the frames of other videos that have the same image.
    is_blank: bool = False
    rater_labels: dict[str, list[float]] = field(default_factory=dict)  # For each frame label, each rater's value.
    recording: str | None = None  # The path of the video file that it is decoded from, relative to the data.
    recording_digest: str | None = None  # Of that file, or of the one that `pick` sampled the frame from.
    case_status: CaseStatus = "verified"

    @property
    def weak_label_mask(self) -> Array:
        """(class_count,) True for a class that is or may be in the frame without a box, as with DSAD's weak labels."""
        mask = self.presence != 0
        mask[[*self.ground_truth.labels, *(label for label, _ in self.crowds)]] = False
        return mask

    @property
    def is_exhaustive(self) -> Array:
        """(class_count,) True for a class whose instances all have boxes, so that the rest of the frame is negative."""
        mask = ~self.weak_label_mask
        mask[[label for label, _ in self.crowds]] = False
        return mask

    @property
    def normalized_boxes(self) -> Array:
        """(box_count, 4) cxcywh, divided by the frame's size. In pixels if the size is unknown."""
        return xyxy_to_cxcywh(self.ground_truth.boxes / ([self.width or 1, self.height or 1] * 2))

    @property
    def group_id(self) -> str:
        """The unit that the bootstrap resamples: the patient, or else the video."""
        return self.patient or self.video or ""


@dataclass
class AnnotatedDataset:
    """Validated frames with their classes, and the issues that loading found."""

    frames: list[Frame]
    classes: list[str]
    category_ids: list[int]  # The ids that the classes have in the user's files, and in exported results.
    format: str = "frames"
    grouping: str = "none"  # A description of where the video ids came from.
    independent: bool = False  # The user stated that no two frames share a patient.
    synthetic: bool = False
    licence: str | None = None
    unannotated_count: int = 0
    dropped_box_counts: dict[str, int] = field(default_factory=dict)  # Invalid boxes, by class name.
    agreement: list[AnnotatorAgreement] = field(default_factory=list)
    issues: list[ValidationIssue] = field(default_factory=list)
    temporary_directory: Any = None  # Holds the images that were decoded from videos, for as long as it is referenced.
    has_source_ids: bool = True  # Whether the frame ids come from the files. If not, results must name their frames.
    recording_cases: dict[str, str] = field(default_factory=dict)  # Case ids by digest, also without any frame.

    @property
    def videos(self) -> list[str]:
        """The distinct video ids, in natural order."""
        return sorted(get_video_ids(self.frames), key=get_natural_sort_key)

    @property
    def all_videos(self) -> list[str]:
        """Like `videos`, with "" for the frames that have no id."""
        return sorted({frame.video or "" for frame in self.frames}, key=get_natural_sort_key)

    @property
    def scored_videos(self) -> set[str]:
        """The ids of the videos that have a frame to score, which an augmented copy is not."""
        return get_video_ids(frame for frame in self.frames if not frame.augmented)

    @property
    def has_masks(self) -> bool:
        return any(any(frame.ground_truth.outlines) for frame in self.frames)

    def get_class_index(self, name: str) -> int:
        return find_class_index(name, self.classes)


def find_class_index(name: str, classes: Sequence[str]) -> int:
    """Return the index of `name` in `classes`. Without an exact match, case and punctuation are ignored."""
    matches = [index for index, class_name in enumerate(classes) if class_name == name]
    if not matches:
        key = normalize_name(name)
        matches = [index for index, class_name in enumerate(classes) if normalize_name(class_name) == key]
    if len(matches) != 1:
        raise OptionError(f"There is no class {name!r}. The classes are: {', '.join(classes)}.")
    return matches[0]


def normalize_name(name: str) -> str:
    """Return `name` without letter case, spaces and punctuation, for matching user input."""
    return "".join(character for character in unicodedata.normalize("NFKC", name).casefold() if character.isalnum())


def get_natural_sort_key(name: str) -> tuple[bool, int, str]:
    """Return a key that sorts numbers by value, before all other names."""
    return (not name.isdecimal(), len(name) if name.isdecimal() else 0, name)


def get_export_stem(frame: Frame) -> str:
    """Return the frame's file stem in exported folds. It is valid on any file system, and encodes the frame's id."""
    return f"frame-{quote(str(frame.id), safe='').replace('.', '%2E')}"


def get_video_ids(frames: Iterable[Frame]) -> set[str]:
    return {frame.video for frame in frames if frame.video is not None}


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return at most `count` evenly spaced elements of `items`."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


def find_frequent_primary_classes(frames: Iterable[Frame]) -> list[int]:
    """Return the indices of the classes that are the primary organ often enough to train on, most frequent first."""
    counts = Counter(frame.primary for frame in frames if frame.primary is not None)
    min_count = min(MIN_PRIMARY_FRAME_COUNT, max(counts.values(), default=0) / 5)
    return [class_index for class_index, count in counts.most_common() if count >= min_count]
