"""Loading annotations into an `AnnotatedDataset`, with every issue collected instead of only the first."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from spatialcontext.console import create_progress_bar
from spatialcontext.data.case_ids import INDEPENDENT, resolve_case_ids
from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_natural_sort_key
from spatialcontext.data.duplicates import mark_duplicates
from spatialcontext.data.formats.annotator_exports import merge_annotator_exports
from spatialcontext.data.formats.annotators import resolve_annotators
from spatialcontext.data.formats.discovery import read_annotations
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame
from spatialcontext.data.frame_building import FrameBuilder, probe_frame
from spatialcontext.data.path_ids import is_roboflow_export, remove_image_suffixes
from spatialcontext.data.prelabel_confirmation import filter_prelabels
from spatialcontext.data.video_frames import extract_video_frames
from spatialcontext.errors import DataError, LimitError
from spatialcontext.limits import MAX_BOXES_PER_FRAME, MAX_CLASSES, MAX_FRAMES, MAX_PIXELS
from spatialcontext.structures.images import map_in_threads

MAX_EMPTY_FRACTION = 0.1  # More frames without annotations than this suggest unfinished work.


def _validate_limits(parsed: ParsedDataset, class_count: int) -> None:
    if not parsed.frames:
        detail = f" {parsed.issues[0]}" if parsed.issues else ""
        raise DataError(f"The {parsed.format} data has no annotated frame.{detail}")
    if len(parsed.frames) > MAX_FRAMES or class_count > MAX_CLASSES:
        raise LimitError(
            f"The data has {len(parsed.frames):,} frames and {class_count} classes; "
            f"the limits are {MAX_FRAMES:,} and {MAX_CLASSES}."
        )
    for frame in parsed.frames:
        if len(frame.boxes) > MAX_BOXES_PER_FRAME:
            raise LimitError(
                f"{frame.name} has {len(frame.boxes):,} boxes; the limit is {MAX_BOXES_PER_FRAME:,} per frame."
            )
        if frame.size and math.prod(frame.size) > MAX_PIXELS:
            raise LimitError(
                f"{frame.name} is annotated as {frame.size[0]}x{frame.size[1]}; the limit is {MAX_PIXELS:,} pixels."
            )


@cache
def _clean_class_name(name: str) -> str:
    """Return `name` in Unicode NFC, with single spaces and without control characters."""
    visible = "".join(character for character in " ".join(name.split()) if unicodedata.category(character) != "Cc")
    if not visible:
        raise DataError(f"A class has no name: {name!r}. Give every class one.")
    return unicodedata.normalize("NFC", visible)


def _clean_class_names(parsed: ParsedDataset) -> None:
    parsed.classes = {_clean_class_name(name): category_id for name, category_id in parsed.classes.items()}
    for frame in parsed.frames:
        frame.primary = frame.primary and _clean_class_name(frame.primary)
        frame.presence = frame.presence and {_clean_class_name(name): flag for name, flag in frame.presence.items()}
        frame.unsupported_shape_classes = set(map(_clean_class_name, frame.unsupported_shape_classes))
        for box in frame.boxes:
            box.label = _clean_class_name(box.label)


def _assign_category_ids(parsed: ParsedDataset) -> dict[str, int]:
    """Return the category ids by class name: those in the files if all have a distinct one, or else 1, 2, ..."""
    names = {box.label for frame in parsed.frames for box in frame.boxes} | set(parsed.classes)
    category_ids = {name: category_id for name, category_id in parsed.classes.items() if category_id is not None}
    if len(set(category_ids.values())) == len(names):
        return dict(sorted(category_ids.items(), key=lambda item: item[1]))
    ordered_names = [*parsed.classes, *sorted(names - set(parsed.classes), key=get_natural_sort_key)]
    return {name: category_id for category_id, name in enumerate(ordered_names, 1)}


def _is_empty(frame: ParsedFrame) -> bool:
    return frame.presence is None and not (frame.boxes or frame.unsupported_shape_classes or frame.is_prelabel)


def _filter_empty_frames(parsed: ParsedDataset, skip_empty: bool) -> None:
    """Drop the frames without annotations if `skip_empty`, or else warn if they may be unfinished."""
    empty_frames = list(filter(_is_empty, parsed.frames))
    has_errors = any(issue.severity == "error" for issue in parsed.issues)
    may_be_unfinished = parsed.lists_unannotated_frames and not parsed.is_synthetic and not has_errors
    if skip_empty:
        parsed.frames = [frame for frame in parsed.frames if not _is_empty(frame)]
        parsed.unannotated_count += len(empty_frames)
    elif may_be_unfinished and len(empty_frames) > MAX_EMPTY_FRACTION * len(parsed.frames):
        message = (
            f"{len(empty_frames)} of {len(parsed.frames)} frames have no annotation, and will count as negatives. "
            "This format does not distinguish unfinished frames from empty ones."
        )
        hint = "If nobody annotated them, pass --skip-empty."
        names = [frame.name for frame in empty_frames]
        parsed.add_issue("warning", empty_frames[0].annotation_path, message, hint, names)
    if not parsed.frames:
        raise DataError("No frame has an annotation, so --skip-empty leaves none.")


def _has_normalized_values(frame: ParsedFrame) -> bool:
    values = [value for box in frame.boxes for value in box.xyxy]
    return any(value % 1 for value in values) and max(values) <= 1.5


def _check_box_units(parsed: ParsedDataset) -> None:
    if frames := [frame for frame in parsed.frames if not frame.is_normalized and _has_normalized_values(frame)]:
        message = (
            f"The boxes of {len(frames)} frame(s), such as {frames[0].name}, are normalized to the range 0 to 1, "
            "and may start at their corner or their center."
        )
        hint = f"{parsed.format} boxes are in pixels: convert them."
        parsed.add_issue("error", frames[0].annotation_path, message, hint, (frame.name for frame in frames))


def _check_image_files(parsed: ParsedDataset) -> None:
    """Report the images that are missing, or annotated more than once."""
    missing = [frame for frame in parsed.frames if frame.image is None]
    hint = "Put the images, or the video, in the annotation file's directory or below it, each under a unique name."
    if len(missing) == len(parsed.frames) > 1:
        message = (
            f"None of its {len(missing)} images was found, such as {missing[0].name}, or several files have its name."
        )
        parsed.add_issue("training", missing[0].annotation_path, message, hint, (frame.name for frame in missing))
    else:
        for frame in missing:
            parsed.add_issue("training", frame.annotation_path, f"The image {frame.name} was not found.", hint)
    paths = (frame.image for frame in parsed.frames if isinstance(frame.image, Path) and frame.frame_index is None)
    for path, count in Counter(paths).items():
        if count > 1:
            hint = "List each frame once; in a directory with several exports, give the path of one."
            parsed.add_issue("error", path, f"The image is annotated {count} times.", hint)


def _mark_augmented_copies(parsed: ParsedDataset) -> None:
    """Roboflow augments only training frames, and does not mark the original among a frame's copies."""
    source_names = [PurePosixPath(remove_image_suffixes(frame.name)).name for frame in parsed.frames]
    counts = Counter(source_names)
    for frame, source_name in zip(parsed.frames, source_names, strict=True):
        if counts[source_name] > 1 and is_roboflow_export(frame.name) and frame.split not in ("val", "test"):
            frame.is_augmented = True
    if names := [frame.name for frame in parsed.frames if frame.is_augmented]:
        message = (
            f"{len(names)} frames are augmented copies. They train with their source's video and are never scored."
        )
        hint = "Export without augmentation to have every frame scored."
        parsed.add_issue("warning", parsed.frames[0].annotation_path, message, hint, names)


def _build_frames(builder: FrameBuilder, parsed_frames: Sequence[ParsedFrame], decode: bool) -> list[Frame]:
    probe = partial(probe_frame, decode=decode)
    results = map_in_threads(probe, parsed_frames) if decode else map(probe, parsed_frames)
    frames = []
    with create_progress_bar("checking", len(parsed_frames), "frame") as progress_bar:
        for parsed_frame, result in zip(parsed_frames, results, strict=True):
            frames.append(builder.build_frame(parsed_frame, result))
            progress_bar.update()
    return frames


def build_dataset(
    parsed: ParsedDataset, videos: str | Path | None, decode: bool = True, skip_empty: bool = False
) -> AnnotatedDataset:
    """Validate `parsed`, which is modified. The other arguments are those of `load_annotated_dataset`."""
    _clean_class_names(parsed)
    category_ids = _assign_category_ids(parsed)
    classes = list(category_ids)
    _validate_limits(parsed, len(classes))
    agreement = resolve_annotators(parsed)
    _filter_empty_frames(parsed, skip_empty)
    _check_box_units(parsed)
    _check_image_files(parsed)
    needs_images = decode or any(frame.size is None for frame in parsed.frames)
    temporary_directory = extract_video_frames(parsed) if needs_images else None
    _mark_augmented_copies(parsed)

    builder = FrameBuilder(classes)
    frames = _build_frames(builder, parsed.frames, decode)
    cases = resolve_case_ids(parsed.frames, videos, classes, image_digests=[frame.digest for frame in frames])
    source_ids = [frame.id for frame in parsed.frames if frame.id is not None]
    has_source_ids = len(set(source_ids)) == len(frames)
    for index, frame in enumerate(frames):
        frame.id = source_ids[index] if has_source_ids else index + 1
        frame.video = cases.video_ids[index]
        frame.patient = cases.patient_ids[index]
        frame.recording_digest = cases.recording_digests[index]
    mark_duplicates(frames)
    return AnnotatedDataset(
        frames,
        classes=classes,
        category_ids=list(category_ids.values()),
        format=parsed.format,
        grouping=cases.source,
        recording_cases=cases.recording_cases,
        independent=videos == INDEPENDENT,
        synthetic=parsed.is_synthetic,
        licence=parsed.license,
        unannotated_count=parsed.unannotated_count,
        dropped_box_counts=dict(builder.dropped_box_counts),
        agreement=agreement,
        issues=[*parsed.issues, *builder.iterate_issues()],
        temporary_directory=temporary_directory,
        has_source_ids=has_source_ids,
    )


def load_annotated_dataset(
    data: Any,
    videos: str | Path | None = None,
    decode: bool = True,
    columns: Sequence[str] = (),
    skip_empty: bool = False,
    keep_prelabels: bool = False,
) -> AnnotatedDataset:
    """Read and validate annotations. Issues of single frames are returned in `issues`, not raised.

    Args:
        data: An annotation file, a directory, a Hub dataset id, a `Dataset` or a `DatasetDict`. An `AnnotatedDataset`
            is returned as it is.
        videos: Where the video ids come from, as in `--videos`.
        decode: Decode every image, to check it and to detect duplicates. Scoring results does not need that.
        columns: Renames a table's columns, as in `--columns`.
        skip_empty: Omit frames without any annotation, which otherwise are negatives.
        keep_prelabels: Keep the frames that have only a model's unconfirmed labels.
    """
    if isinstance(data, AnnotatedDataset):
        return data
    parsed = read_annotations(data, columns)
    filter_prelabels(parsed, keep_prelabels)
    merge_annotator_exports(parsed)
    return build_dataset(parsed, videos, decode, skip_empty)
