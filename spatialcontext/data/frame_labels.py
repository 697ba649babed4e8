"""Datasets whose classes are binary labels of whole frames. Their frames need no boxes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from spatialcontext.console import logger
from spatialcontext.data.dataset import UNKNOWN, AnnotatedDataset, Frame, normalize_name
from spatialcontext.data.duplicates import mark_duplicates
from spatialcontext.data.formats.annotator_exports import merge_annotator_exports
from spatialcontext.data.formats.discovery import UnknownFormatError, read_annotations
from spatialcontext.data.formats.label_table import FrameReference
from spatialcontext.data.formats.label_values import parse_label_value
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame
from spatialcontext.data.label_matching import FrameIndex
from spatialcontext.data.label_rows import FrameRatings, list_label_tables, read_frame_ratings
from spatialcontext.data.loading import build_dataset
from spatialcontext.data.path_ids import infer_video_ids
from spatialcontext.data.recording_files import is_recording
from spatialcontext.errors import DataError, OptionError
from spatialcontext.structures.findings import Findings

TAGS = "tags"
SAFETY_CRITERIA = ("two_structures", "hepatocystic_triangle", "cystic_plate_exposed")  # Endoscapes' `ds`.
ENDOSCAPES_RATER_COUNT = 3
MAX_MISSING_FRACTION = 0.5  # Of a table's frames. If more are missing, the table is for other data.

RaterLabels = dict[str, list[float]]  # For each label, each rater's value from 0 to 1.


def _apply_table_labels(
    parsed: ParsedDataset, index: FrameIndex, ratings: Mapping[FrameReference, FrameRatings], table_path: Path
) -> None:
    matches = index.match_rows(ratings, table_path)
    missing = []
    for reference, (row, rater_labels) in ratings.items():
        frame = matches.get(reference)
        if frame is None:
            position = "" if reference.is_from_time else f"frame {reference.frame} of "
            name = reference.file or f"{position}video {reference.video}"
            missing.append(f"{name} (line {row.line} of {row.table_path.name})")
            continue
        frame.rater_labels = {
            label: frame.rater_labels.get(label, []) + values for label, values in rater_labels.items()
        }
        if row.patient:
            frame.fields = {"patient": row.patient} | frame.fields
    if len(missing) > MAX_MISSING_FRACTION * len(ratings):
        raise DataError(
            f"{len(missing)} of the {len(ratings)} frames in {table_path} were not found, such as {missing[0]}. Put "
            "their images or videos in the directory of the data or of the table."
        )
    if missing:
        message = f"{len(missing)} frame(s) were not found, such as {missing[0]}, and are left out."
        parsed.add_issue("warning", table_path, message, "Put their images or videos in the data's directory.")


def _expand_endoscapes_criteria(fractions: Sequence[float]) -> RaterLabels:
    """Endoscapes stores the fraction of its raters who found each criterion achieved."""
    labels = {}
    for name, fraction in zip(SAFETY_CRITERIA, fractions, strict=True):
        positive_count = round(fraction * ENDOSCAPES_RATER_COUNT)
        labels[name] = [float(rater < positive_count) for rater in range(ENDOSCAPES_RATER_COUNT)]
    return labels


def _parse_field_labels(frame: ParsedFrame, field_name: str) -> RaterLabels:
    """Parse a field that holds one value, a list of values, or values by label."""
    fields = {normalize_name(str(key)): (str(key), value) for key, value in (frame.fields | frame.frame_labels).items()}
    if normalize_name(field_name) not in fields:
        return {}
    name, content = fields[normalize_name(field_name)]
    if name == "ds" and isinstance(content, list) and len(content) == len(SAFETY_CRITERIA):
        # Other frames only repeat the labels of an earlier keyframe.
        return _expand_endoscapes_criteria(content) if frame.fields.get("is_ds_keyframe", True) else {}
    if isinstance(content, list):
        cells = {f"{name} {number}": cell for number, cell in enumerate(content, 1)}
    else:
        cells = content if isinstance(content, dict) else {name: content}
    try:
        values = {str(label): parse_label_value("" if cell is None else str(cell)) for label, cell in cells.items()}
    except ValueError:
        raise DataError(
            f"The field {name} of {frame.name} is {str(content)[:40]}. It must be yes, no, or from 0 to 1."
        ) from None
    return {label: [] if value is None else [value] for label, value in values.items()}


def _apply_field_labels(parsed: ParsedDataset, index: FrameIndex, field_name: str) -> None:
    for frame in [*parsed.frames, *parsed.label_only_frames]:
        if frame.is_prelabel and not any(frame.frame_labels.values()):  # No annotator has reviewed it.
            continue
        tags = {name: [value] for name, value in frame.frame_labels.items()}
        labels = tags if field_name == TAGS and tags else _parse_field_labels(frame, field_name)
        if labels and (frame_with_image := index.attach_image(frame)):
            frame_with_image.rater_labels = labels
    if not any(frame.rater_labels for frame in parsed.frames):
        names = dict.fromkeys(
            str(name) for frame in parsed.frames[:50] for name in (*frame.frame_labels, *frame.fields)
        )
        raise OptionError(
            f"--labels {field_name} is neither a table nor a field of the frames, which have: "
            f"{', '.join(names) or 'none'}. `{TAGS}` takes all of an export's tags and choices."
        )


def _infer_missing_video_ids(frames: Sequence[Frame]) -> None:
    """Infer the ids of images that only the table lists, if the inferred ids map one-to-one to the known ones."""
    if all(frame.video or frame.recording for frame in frames):
        return
    inferred = infer_video_ids([frame.name for frame in frames])
    if inferred is None:
        return
    pairs = list(zip(inferred[0], frames, strict=True))
    known_pairs = {(inferred_id, frame.video) for inferred_id, frame in pairs if frame.video}
    known_ids = dict(known_pairs)
    if len(known_pairs) == len(known_ids) == len(set(known_ids.values())):
        for inferred_id, frame in pairs:
            if frame.recording is None:
                frame.video = frame.video or known_ids.get(inferred_id, inferred_id)
        mark_duplicates(frames)


def _compute_majority(values: Sequence[float]) -> int:
    return UNKNOWN if not values or np.isclose(np.mean(values), 0.5) else int(np.mean(values) > 0.5)


def build_label_dataset(dataset: AnnotatedDataset) -> AnnotatedDataset:
    """Return the rated frames, without boxes and with the frame labels as classes. A tie gives `UNKNOWN`."""
    classes = list(dict.fromkeys(name for frame in dataset.frames for name in frame.rater_labels))
    frames = []
    for frame in dataset.frames:
        means = {name: float(np.mean(values)) for name, values in frame.rater_labels.items() if values}
        if not means:
            continue
        presence = np.array([_compute_majority(frame.rater_labels.get(name, ())) for name in classes], np.int8)
        labels = Findings(classes, frame_labels=means)
        frames.append(replace(frame, ground_truth=labels, presence=presence, crowds=[], ignore_mask=None, primary=None))
    return replace(dataset, frames=frames, classes=classes, category_ids=list(range(1, len(classes) + 1)))


def remove_positive_only_labels(dataset: AnnotatedDataset) -> AnnotatedDataset:
    """Return `dataset` without the labels that have positive frames and no negative one. Modifies `rater_labels`."""
    names = [
        name
        for index, name in enumerate(dataset.classes)
        if {int(frame.presence[index]) for frame in dataset.frames} - {UNKNOWN} == {1}
    ]
    if not names:
        return dataset
    cause = f"No frame is negative for {', '.join(names)}, and such a label can be neither learned nor scored."
    hint = "A blank cell is unknown: write no or 0 where a label is absent."
    if len(names) == len(dataset.classes):
        raise DataError(f"{cause} {hint}")
    logger.warning(f"{cause} It is left out. {hint}")
    for frame in dataset.frames:
        frame.rater_labels = {name: values for name, values in frame.rater_labels.items() if name not in names}
    return build_label_dataset(dataset)


def convert_presence_to_labels(dataset: AnnotatedDataset) -> AnnotatedDataset:
    """Return a label dataset with one label for the presence of each class. Sets the `rater_labels` of `dataset`."""
    for frame in dataset.frames:
        flags = zip(dataset.classes, frame.presence.tolist(), strict=True)
        frame.rater_labels = {name: [] if flag == UNKNOWN else [float(flag)] for name, flag in flags}
    return build_label_dataset(dataset)


def load_frame_labels(
    data: Any, labels: str, videos: str | Path | None = None, columns: Sequence[str] = ()
) -> AnnotatedDataset:
    """Load the frames that have frame labels, with these labels as classes.

    Args:
        data: As in `load_annotated_dataset`. If `labels` is a table, it may also be images or videos alone.
        labels: The path of a table or a directory of tables, the name of a field of the frames, or "tags".
        videos: Where the video ids come from, as in `--videos`.
        columns: Renames the columns of a table of boxes, as in `--columns`.
    """
    labels_path = Path(labels).expanduser().absolute()
    table_paths = [] if labels == TAGS else list_label_tables(labels_path)
    data_path = Path(data).expanduser().absolute() if isinstance(data, str | Path) else None
    video_name = data_path.name if data_path and data_path.is_file() and is_recording(data_path) else None
    try:
        parsed = read_annotations(data, columns)
        merge_annotator_exports(parsed)
    except UnknownFormatError:
        if not table_paths or data_path is None or not (data_path.is_dir() or data_path == labels_path or video_name):
            raise
        parsed = ParsedDataset("frames with labels")
    paths = [path for path in (data_path, labels_path if table_paths else None) if path and path.exists()]
    index = FrameIndex(parsed, [path if path.is_dir() else path.parent for path in paths], videos)
    if table_paths:
        # A number in the table's name that is not the video's suggests another video.
        default_video = None if any(map(str.isdecimal, labels_path.stem)) else video_name
        _apply_table_labels(parsed, index, read_frame_ratings(table_paths, index, default_video), labels_path)
    else:
        _apply_field_labels(parsed, index, labels)
    rated_frames = [frame for frame in parsed.frames if any(frame.rater_labels.values())]
    parsed.unannotated_count += len(parsed.frames) - len(rated_frames)
    parsed.frames = [
        replace(frame, boxes=[], presence={}, primary=None, unsupported_shape_classes=set(), is_prelabel=False)
        for frame in rated_frames
    ]
    dataset = build_dataset(parsed, videos)
    _infer_missing_video_ids(dataset.frames)
    return build_label_dataset(dataset)
