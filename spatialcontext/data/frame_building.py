"""Converting a parsed frame to a `Frame`: its size, boxes and masks are validated against its image."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spatialcontext.data.dataset import UNKNOWN, Frame
from spatialcontext.data.formats.field_values import PARSE_ERRORS
from spatialcontext.data.formats.nifti import is_nifti
from spatialcontext.data.formats.parsed import ParsedBox, ParsedFrame
from spatialcontext.data.frame_names import parse_frame_origin
from spatialcontext.data.image_probe import ImageProbe, probe_image
from spatialcontext.data.issues import IssueKind, Severity, ValidationIssue
from spatialcontext.data.predefined_folds import FOLD_COLUMN
from spatialcontext.errors import Refusal
from spatialcontext.structures import masks
from spatialcontext.structures.findings import HUMAN_SOURCE, MODEL_SOURCE, Findings
from spatialcontext.structures.images import get_upright_size, open_image
from spatialcontext.structures.masks import Rle

# How far a box may extend past the edge, as a fraction of the frame. More suggests another box format or frame size.
MAX_OVERSHOOT_FRACTION = 0.15
ProbeResult = ImageProbe | Refusal | None


def probe_frame(parsed: ParsedFrame, decode: bool) -> ProbeResult:
    """Return the probe of the frame's image, the error that reading it raised, or None if it was not read.

    Without `decode`, only the header is read, and only if the annotations do not state the size.
    """
    if parsed.image is None or (parsed.size and not decode):
        return None
    try:
        if decode:
            return probe_image(parsed.image)
        with open_image(parsed.image) as image:
            return ImageProbe(get_upright_size(image), "", False)
    except Refusal as error:
        return error


class FrameBuilder:
    """Builds the frames of one dataset, and collects their issues."""

    def __init__(self, classes: list[str]) -> None:
        self.dropped_box_counts = Counter[str]()
        self._classes = classes
        self._class_indices = {name: index for index, name in enumerate(classes)}
        self._issues: list[ValidationIssue] = []
        self._clipped_names: dict[str, list[str]] = defaultdict(list)  # Each clipped box's frame, by annotation file.

    def _add_issue(self, severity: Severity, kind: IssueKind, file: Path | str, message: str, hint: str) -> None:
        self._issues.append(ValidationIssue(severity, str(file), message, hint, kind=kind))

    def iterate_issues(self) -> Iterator[ValidationIssue]:
        """Yield the issues of all frames that were built."""
        yield from self._issues
        for file, names in self._clipped_names.items():
            message = f"{len(names)} box(es) passed the frame's edge slightly, and were clipped."
            yield ValidationIssue("note", file, message, "", tuple(dict.fromkeys(names)), IssueKind.BOX)

    def _resolve_size(self, parsed: ParsedFrame, probe: ProbeResult) -> tuple[int, int]:
        """Return the (width, height) that the boxes refer to, or (0, 0) if it is unknown."""
        if isinstance(probe, Refusal):
            file = parsed.image if isinstance(parsed.image, Path) else parsed.name
            self._add_issue("training", IssueKind.IMAGE, file, str(probe), "Replace the file.")
        image_size = probe.size if isinstance(probe, ImageProbe) else None
        if image_size and parsed.size and image_size != parsed.size:
            message = "The image is {}x{}, but is annotated as {}x{}.".format(*image_size, *parsed.size)
            hint = "Use the image that was annotated."
            if image_size == parsed.size[::-1]:
                hint = "Images are rotated by their EXIF orientation: remove the tag, or annotate the upright image."
                if is_nifti(Path(parsed.annotation_path)):
                    hint = "Transpose the NIfTI mask: its first axis must be the image's width."
            self._add_issue("training", IssueKind.IMAGE, parsed.name, message, hint)
        size = parsed.size or image_size
        if size is None and parsed.is_normalized and parsed.boxes:
            message = "Its boxes are normalized, and its size is unknown."
            self._add_issue("error", IssueKind.IMAGE, parsed.name, message, "Add the image.")
        return size or (0, 0)

    def _clip_box(self, parsed: ParsedFrame, box: ParsedBox, width: int, height: int) -> list[float] | None:
        """Return the box as xyxy in pixels, clipped to the frame, or None if it is invalid."""
        sides = (width, height, width, height)
        xyxy = list(box.xyxy)
        if parsed.is_normalized:
            xyxy = [value * side for value, side in zip(xyxy, sides, strict=True)]
        clipped = [min(max(value, 0.0), side or math.inf) for value, side in zip(xyxy, sides, strict=True)]
        has_area = clipped[2] > clipped[0] and clipped[3] > clipped[1]
        is_finite = all(map(math.isfinite, xyxy))
        if has_area and is_finite and clipped == xyxy:
            return clipped
        overshoots = [abs(value - limit) for value, limit in zip(xyxy, clipped, strict=True)]
        limits = [max(2, MAX_OVERSHOOT_FRACTION * side) if side else math.inf for side in sides]
        severity: Severity = "error"
        if not is_finite or xyxy[2] < xyxy[0] or xyxy[3] < xyxy[1]:
            defect = "has no valid size"
            hint = "Check the box format: xyxy or xywh?"
        elif any(overshoot > limit for overshoot, limit in zip(overshoots, limits, strict=True)):
            defect = f"lies far outside the {width}x{height} frame"
            hint = "Check the box format (xyxy or xywh, in pixels or normalized) and the frame size."
        elif not has_area:
            severity = "warning"
            defect = "has no area, and is left out"
            hint = "Redraw or delete it."
        else:
            if max(overshoots) > 0.01:
                self._clipped_names[str(parsed.annotation_path)].append(parsed.name)
            return clipped
        message = f"The {box.label} box {[round(value, 2) for value in xyxy]} ({box.location}, {parsed.name}) {defect}."
        self._add_issue(severity, IssueKind.BOX, parsed.annotation_path, message, hint)
        self.dropped_box_counts[box.label] += 1
        return None

    def _encode_mask(self, parsed: ParsedFrame, box: ParsedBox, width: int, height: int) -> Rle | None:
        if not box.segmentation or not width:
            return None
        try:
            segmentation = box.segmentation
            if parsed.is_normalized:
                segmentation = [(np.reshape(polygon, (-1, 2)) * [width, height]).ravel() for polygon in segmentation]
            return masks.from_segmentation(segmentation, width, height)
        except PARSE_ERRORS:
            message = f"The mask of {box.location} cannot be read; its box is used."
            self._add_issue("warning", IssueKind.MASK, parsed.annotation_path, message, "Redraw it.")
            return None

    def build_frame(self, parsed: ParsedFrame, probe: ProbeResult) -> Frame:
        """Return the frame without its invalid boxes. Its frame and case ids are left to the caller."""
        width, height = self._resolve_size(parsed, probe)
        indices = self._class_indices
        valid_boxes = [(box, xyxy) for box in parsed.boxes if (xyxy := self._clip_box(parsed, box, width, height))]
        instances = [(box, xyxy) for box, xyxy in valid_boxes if not box.is_crowd]
        ground_truth = Findings(
            self._classes,
            boxes=np.array([xyxy for _, xyxy in instances], np.float64).reshape(-1, 4),
            labels=np.array([indices[box.label] for box, _ in instances], np.int64),
            outlines=[self._encode_mask(parsed, box, width, height) for box, _ in instances],
            frame_labels=parsed.frame_labels,
            source=MODEL_SOURCE if parsed.is_prelabel else HUMAN_SOURCE,
        )

        presence = np.full(len(indices), 0 if parsed.presence is None else UNKNOWN, np.int8)
        for name, flag in (parsed.presence or {}).items():
            presence[indices[name]] = flag
        unsupported_labels = sorted(indices[name] for name in parsed.unsupported_shape_classes if name in indices)
        presence[unsupported_labels] = UNKNOWN
        presence[[indices[box.label] for box, _ in valid_boxes]] = 1

        crowds = [(indices[box.label], xyxy) for box, xyxy in valid_boxes if box.is_crowd]
        # A line or a point may mark one more instance of a class that has boxes, anywhere in the frame.
        crowds += [(label, [0.0, 0.0, width, height]) for label in unsupported_labels if presence[label] == 1 and width]

        origin = parse_frame_origin(parsed.name)
        fold = parsed.fields.get(FOLD_COLUMN)
        frame = Frame(
            id=0,
            name=parsed.name,
            image=parsed.image,
            width=width,
            height=height,
            ground_truth=ground_truth,
            presence=presence,
            crowds=crowds,
            ignore_mask=parsed.ignore_mask,
            time=origin.time if origin else None,
            primary=None if parsed.primary is None else indices[parsed.primary],
            split=parsed.split,
            split_key=parsed.split_key,
            fold=fold if isinstance(fold, int) else None,
            augmented=parsed.is_augmented,
            rater_labels=parsed.rater_labels,
            recording=parsed.recording.name if parsed.recording else None,
        )
        if isinstance(probe, ImageProbe):
            frame.digest = probe.digest
            frame.is_blank = probe.is_blank
            frame.fingerprint = probe.fingerprint
        return frame
