"""Class roles, and the checks on a whole dataset that training and `inspect` share."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from spatialcontext.data.case_ids import VIDEO_ID_HINT
from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_natural_sort_key, get_video_ids, normalize_name
from spatialcontext.data.issues import IssueKind, Severity, ValidationIssue
from spatialcontext.data.offsets import (
    MIN_OFFSETS,
    choose_anchors,
    collect_offsets,
    find_instruments,
    split_bimodal_offsets,
)
from spatialcontext.errors import OptionError

_WHOLE_DATASET = "the data"  # The `file` of an issue that concerns no single file.


@dataclass(frozen=True)
class ClassRoles:
    """Class indices by their role in the spatial prior. Instruments are neither anchors nor dependents."""

    anchors: list[int]
    dependents: list[int]
    instruments: list[int]


def assign_roles(
    dataset: AnnotatedDataset,
    frames: Sequence[Frame],
    anchors: Sequence[str] = (),
    instruments: Sequence[str] | None = None,
) -> ClassRoles:
    """Assign a role to each class of `dataset`. Frame labels get none.

    Args:
        dataset: Gives the class names.
        frames: The frames to choose anchors from. For a prior, these must be training frames only.
        anchors: Class names. Default: the frequent, large classes.
        instruments: Class names. Default: recognized by name.
    """
    if any(frame.rater_labels for frame in frames):
        return ClassRoles([], [], [])
    if instruments is None:
        instrument_indices = find_instruments(dataset.classes)
    else:
        instrument_indices = sorted(map(dataset.get_class_index, instruments))
    anchor_indices = sorted(set(map(dataset.get_class_index, anchors)))
    if conflicts := set(anchor_indices) & set(instrument_indices):
        raise OptionError(
            f"{dataset.classes[min(conflicts)]} counts as an instrument, so it cannot be an anchor. See --instruments."
        )
    if not anchor_indices:
        sized_frames = [frame for frame in frames if frame.width]
        anchor_indices = choose_anchors(sized_frames or frames, len(dataset.classes), instrument_indices)
    dependent_indices = sorted(set(range(len(dataset.classes))) - {*anchor_indices, *instrument_indices})
    return ClassRoles(anchor_indices, dependent_indices, instrument_indices)


def _check_video_ids(dataset: AnnotatedDataset, fold_count: int) -> Iterator[ValidationIssue]:
    if names := tuple(frame.name for frame in dataset.frames if frame.video is None):
        source = "" if dataset.grouping == "none" else f" from {dataset.grouping}"
        message = f"{len(names)} frame(s) have no video id{source}."
        yield ValidationIssue("training", names[0], message, VIDEO_ID_HINT, names, IssueKind.VIDEO_IDS)
    elif len(dataset.videos) < fold_count:
        message = (
            f"There are {len(dataset.videos)} video(s) (ids from {dataset.grouping}), too few for {fold_count} folds."
        )
        hint = f"Use fewer --folds, or add videos. Are the video ids wrong? {VIDEO_ID_HINT}"
        yield ValidationIssue("training", _WHOLE_DATASET, message, hint, kind=IssueKind.FOLDS)


def _check_duplicates_across_videos(frames: Sequence[Frame]) -> Iterator[ValidationIssue]:
    """Yield one issue for each set of videos that share images."""
    groups = defaultdict(list)
    for frame in frames:
        if frame.duplicate_group_id is not None:
            groups[frame.duplicate_group_id].append(frame)
    groups_by_videos = defaultdict(list)
    for group in groups.values():
        if len({frame.video for frame in group}) > 1:  # Frames may have been removed or renamed since loading.
            groups_by_videos[tuple(sorted(get_video_ids(group), key=get_natural_sort_key))].append(group)
    for videos, video_groups in groups_by_videos.items():
        first, *others = video_groups[-1]
        other = next(frame for frame in others if frame.video != first.video)
        relation = "identical to" if other.digest == first.digest else "a copy of"
        message = f"It is {relation} {other.name}, in another video (videos {', '.join(videos)})."
        hint = "These videos are never on both sides of a split. Check their ids."
        names = tuple(frame.name for group in video_groups for frame in group)
        yield ValidationIssue("warning", first.name, message, hint, names, IssueKind.DUPLICATE_IMAGE)


def _check_duplicates_within_videos(frames: Sequence[Frame]) -> Iterator[ValidationIssue]:
    names_by_image = defaultdict(list)
    for frame in frames:
        if frame.digest and not frame.is_blank:
            names_by_image[frame.video, frame.digest].append(frame.name)
    for first, *others in names_by_image.values():
        if others:
            message = f"It is identical to {', '.join(others[:3])}, in the same video."
            hint = "Keep one, or the image counts twice."
            yield ValidationIssue("warning", first, message, hint, (first, *others), IssueKind.DUPLICATE_IMAGE)


def _check_blank_images(frames: Sequence[Frame]) -> Iterator[ValidationIssue]:
    blank_frames = [frame for frame in frames if frame.is_blank]
    for frame in blank_frames:
        if len(frame.ground_truth):
            message = f"It is blank, and yet has boxes: {', '.join(frame.ground_truth.names[:5])}."
            hint = "Replace the image, or delete its boxes."
            yield ValidationIssue("warning", frame.name, message, hint, kind=IssueKind.BLANK_IMAGE)
    if names := tuple(frame.name for frame in blank_frames):
        message = f"{len(names)} frame(s) are blank. They are kept."
        yield ValidationIssue("note", names[0], message, "", names, IssueKind.BLANK_IMAGE)


def _check_classes(dataset: AnnotatedDataset, fold_count: int) -> Iterator[ValidationIssue]:
    if not any(len(frame.ground_truth) or frame.rater_labels for frame in dataset.frames):
        yield ValidationIssue("training", _WHOLE_DATASET, "No frame has a box.", "Check the export.")
    total_video_count = len(dataset.videos)
    spellings = defaultdict(list)
    for index, name in enumerate(dataset.classes):
        spellings[normalize_name(name) or name].append(name)
        video_count = len(get_video_ids(frame for frame in dataset.frames if frame.presence[index] == 1))
        if video_count < fold_count <= total_video_count:
            message = (
                f"The class {name} is in {video_count} video(s), too rare for {fold_count} folds: its score is "
                "undefined in some."
            )
            hint = "Annotate it in more videos, or use fewer --folds."
            yield ValidationIssue("warning", _WHOLE_DATASET, message, hint, kind=IssueKind.CLASS)
    for names in spellings.values():
        if len(names) > 1:
            message = f"The separate classes {' and '.join(map(repr, names))} differ only in case or punctuation."
            hint = "If they are one structure, give them the same name."
            yield ValidationIssue("warning", _WHOLE_DATASET, message, hint, kind=IssueKind.CLASS)


def _check_offsets(dataset: AnnotatedDataset, roles: ClassRoles) -> Iterator[ValidationIssue]:
    sized_frames = [frame for frame in dataset.frames if frame.width]
    for (dependent, anchor), offsets in collect_offsets(sized_frames, roles.anchors, roles.dependents).items():
        pair = f"{dataset.classes[dependent]} and {dataset.classes[anchor]}"
        if len(offsets) < MIN_OFFSETS:
            message = f"{pair} have boxes together {len(offsets)} time(s), too few for a prior."
            yield ValidationIssue("note", _WHOLE_DATASET, message, "", kind=IssueKind.PRIOR)
        elif len(split_bimodal_offsets(offsets)) > 1:
            message = f"The offsets between {pair} are two-sided, and one Gaussian fits them badly."
            hint = "The `paper` recipe still fits a single one; the other recipes fit one to each side."
            yield ValidationIssue("note", _WHOLE_DATASET, message, hint, kind=IssueKind.PRIOR)


def validate_dataset(dataset: AnnotatedDataset, fold_count: int, roles: ClassRoles) -> list[ValidationIssue]:
    """Return the issues from loading and those of the dataset as a whole, most severe first."""
    issues = [
        *dataset.issues,
        *_check_video_ids(dataset, fold_count),
        *_check_duplicates_across_videos(dataset.frames),
        *_check_duplicates_within_videos(dataset.frames),
        *_check_blank_images(dataset.frames),
        *_check_classes(dataset, fold_count),
        *_check_offsets(dataset, roles),
    ]
    return sorted(issues, key=lambda issue: get_args(Severity).index(issue.severity))
