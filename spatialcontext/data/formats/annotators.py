"""Frames with several annotators: select whose boxes are the ground truth, and measure their agreement."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations

import numpy as np

from spatialcontext.data.dataset import AnnotatorAgreement, normalize_name
from spatialcontext.data.formats.field_values import normalize_id
from spatialcontext.data.formats.parsed import ParsedBox, ParsedDataset, ParsedFrame
from spatialcontext.data.issues import IssueKind
from spatialcontext.structures.boxes import Array, box_iou

ANNOTATOR_COLUMNS = (
    "annotator", "annotatorid", "annotatorname", "rater", "raterid", "reader", "readerid", "observer", "labeler",
    "labeller", "createdby", "completedby", "user", "userid", "username", "surgeon", "expert", "doctor", "author",
)  # fmt: skip
# These mark the reference annotation, as a column name or as an annotator's name.
REFERENCE_NAMES = ("groundtruth", "isgroundtruth", "consensus", "gold", "adjudicated")
MIN_MATCH_IOU = 0.5  # Two annotators' boxes agree from this IoU.
MIN_REPEAT_IOU = 0.6  # If most frames' boxes form pairs with this IoU, two unnamed annotators drew them.
MAX_REPEAT_BOX_COUNT = 40  # In a frame with more boxes, such pairs occur by chance.
MIN_DUPLICATE_IOU = 0.95

_normalize_column = lru_cache(normalize_name)


@dataclass
class _AgreementCounts:
    """The agreement on one class, accumulated over frames and pairs of annotators."""

    frame_count: int = 0
    box_count: int = 0
    matched_ious: list[float] = field(default_factory=list)

    def summarize_agreement(self, label: str) -> AnnotatorAgreement:
        matched_fraction = 2 * len(self.matched_ious) / self.box_count
        mean_iou = float(np.mean(self.matched_ious)) if self.matched_ious else None
        return AnnotatorAgreement(label, self.frame_count, matched_fraction, mean_iou)


def register_annotator(frame: ParsedFrame, fields: Mapping[str, object]) -> str | None:
    """Return the annotator that the `fields` of a row or entry name, if any.

    The annotator is added to `frame.annotators`, and becomes its `reference_annotator` if marked as ground truth.
    """
    cells = {_normalize_column(key): value for key, value in fields.items()}
    if cells.keys().isdisjoint(ANNOTATOR_COLUMNS + REFERENCE_NAMES):
        return None
    annotator = next(filter(None, (normalize_id(cells.get(key)) for key in ANNOTATOR_COLUMNS)), None)
    is_reference = any(str(cells.get(key)).lower() in ("1", "1.0", "true", "yes", "x") for key in REFERENCE_NAMES)
    if is_reference or normalize_name(annotator or "") in REFERENCE_NAMES:
        annotator = frame.reference_annotator = annotator or "ground truth"
    if annotator is not None and annotator not in frame.annotators:
        frame.annotators.append(annotator)
    return annotator


def compute_ious(first: Sequence[ParsedBox], second: Sequence[ParsedBox]) -> Array:
    """Return the (len(first), len(second)) IoU matrix, with 0 for invalid boxes."""
    corners = (np.reshape([box.xyxy for box in boxes], (-1, 4)) for boxes in (first, second))
    return np.nan_to_num(box_iou(*corners))


def _match_boxes(first: Sequence[ParsedBox], second: Sequence[ParsedBox]) -> list[float]:
    """Match boxes one to one, greedily by IoU, and return the IoU of each match."""
    ious = compute_ious(first, second)
    matched_ious = []
    while ious.size and ious.max() >= MIN_MATCH_IOU:
        row, column = np.unravel_index(ious.argmax(), ious.shape)
        matched_ious.append(float(ious[row, column]))
        ious[row] = ious[:, column] = 0
    return matched_ious


def _group_by_class(frame: ParsedFrame) -> dict[str, list[ParsedBox]]:
    boxes_by_class = defaultdict(list)
    for box in frame.boxes:
        boxes_by_class[box.label].append(box)
    return boxes_by_class


def _iter_repeat_ious(frame: ParsedFrame) -> Iterator[tuple[ParsedBox, float]]:
    """Yield each box that follows another of its class, with its maximum IoU with an earlier one."""
    for boxes in _group_by_class(frame).values():
        instances = [box for box in boxes if not box.is_crowd]
        if len(instances) > 1:
            max_ious = np.tril(compute_ious(instances, instances), -1).max(1)
            yield from zip(instances[1:], max_ious[1:], strict=True)


def _resolve_repeated_boxes(parsed: ParsedDataset) -> None:
    """Drop repeated boxes if most frames have them in pairs, as from unnamed annotators. Else warn of duplicates."""
    candidates = [(frame, box, iou) for frame in parsed.frames for box, iou in _iter_repeat_ious(frame)]
    repeats = [(frame, box) for frame, box, iou in candidates if iou >= MIN_REPEAT_IOU]
    repeat_counts = Counter(id(frame) for frame, _ in repeats)
    is_paired = [
        len(frame.boxes) <= min(MAX_REPEAT_BOX_COUNT, 2.5 * repeat_counts[id(frame)])
        for frame in parsed.frames
        if frame.boxes
    ]
    if sum(is_paired) > max(2, len(is_paired) / 2):
        for frame, repeat in repeats:
            frame.boxes = [box for box in frame.boxes if box is not repeat]
        message = f"{len(repeats)} boxes repeat another box, as if several annotators drew them. The first is used."
        hint = "To choose between the annotators, name them in an `annotator` field."
        parsed.add_issue("warning", repeats[0][0].annotation_path, message, hint, kind=IssueKind.BOX)
        return
    for frame, box, iou in candidates:
        if iou >= MIN_DUPLICATE_IOU:
            message = f"{frame.name} has a duplicate {box.label} box ({box.location})."
            hint = "Delete one, unless they are two structures."
            parsed.add_issue("warning", frame.annotation_path, message, hint, kind=IssueKind.BOX)


def resolve_annotators(parsed: ParsedDataset) -> list[AnnotatorAgreement]:
    """Keep one annotator's boxes for each class in each frame, and return the agreement on each class.

    Annotators may divide the classes among them as well as repeat each other's work. So the candidates for a class are
    those who drew it in any frame, and the reference annotator. The reference annotator is kept, or else the first.
    """
    annotated_classes = {(box.annotator, box.label) for frame in parsed.frames for box in frame.boxes}
    counts: dict[str, _AgreementCounts] = defaultdict(_AgreementCounts)
    unresolved_count = 0
    for frame in parsed.frames:
        annotators = list(dict.fromkeys([*frame.annotators, *(box.annotator for box in frame.boxes)]))
        if len(annotators) < 2:
            continue
        reference = frame.reference_annotator
        if reference is not None:
            annotators.sort(key=lambda name: name != reference)
        selected_annotators = {}
        has_overlap = False
        for label, boxes in _group_by_class(frame).items():
            candidates = [name for name in annotators if (name, label) in annotated_classes or name == reference]
            selected_annotators[label] = candidates[0]
            if len(candidates) > 1:
                counts[label].frame_count += 1
                has_overlap = True
            for pair in combinations(candidates, 2):
                first, second = ([box for box in boxes if box.annotator == name] for name in pair)
                counts[label].box_count += len(first) + len(second)
                counts[label].matched_ious += _match_boxes(first, second)
        unresolved_count += has_overlap and reference is None
        frame.boxes = [box for box in frame.boxes if box.annotator == selected_annotators[box.label]]
    if unresolved_count:
        message = f"{unresolved_count} frame(s) have several annotations, none marked as ground truth."
        hint = "The first is used. To use another, mark it as ground truth, or name its file or directory consensus."
        parsed.add_issue("warning", parsed.frames[0].annotation_path, message, hint)
    _resolve_repeated_boxes(parsed)
    return [class_counts.summarize_agreement(label) for label, class_counts in counts.items()]
