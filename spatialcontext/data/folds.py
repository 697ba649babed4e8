"""Video-level cross-validation folds. No video or patient is ever on both sides of a split."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from spatialcontext.console import logger
from spatialcontext.data.case_ids import VIDEO_ID_HINT, normalize_video_id
from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_natural_sort_key, get_video_ids
from spatialcontext.data.duplicates import group_linked_videos
from spatialcontext.data.fold_validation import validate_folds
from spatialcontext.data.formats.field_values import normalize_id
from spatialcontext.data.formats.spreadsheets import TABLE_SUFFIXES, VIDEO_COLUMNS, find_column, read_table
from spatialcontext.data.predefined_folds import find_predefined_folds
from spatialcontext.data.recording_cases import normalize_case_name
from spatialcontext.errors import DataError, LeakageError, OptionError
from spatialcontext.files import read_json
from spatialcontext.structures.boxes import Array

Folds = dict[int, list[str]]  # Each fold's held-out video ids.
FoldsOption = int | str | Path | Mapping[int, Sequence[int | str]]  # A count, "official", a file, or the folds.
DEFAULT_FOLD_COUNT = 5
OFFICIAL = "official"
SWAP_ATTEMPT_COUNT = 5000


def _count_scored_frames(dataset: AnnotatedDataset, groups: Sequence[Sequence[str]]) -> Array:
    """Count each group of videos' scored frames, and those with each class. Shape: (group_count, 1 + class_count)."""
    row_by_video = {video: row for row, videos in enumerate(groups) for video in videos}
    counts = np.zeros((len(groups), 1 + len(dataset.classes)))
    for frame in dataset.frames:
        if frame.video in row_by_video and not frame.augmented:
            counts[row_by_video[frame.video]] += [1, *(frame.presence == 1)]
    return counts


def _assign_balanced_folds(fractions: Array, fold_count: int, generator: np.random.Generator) -> Array:
    """Return a fold for each row of `fractions`, so that the column sums of the folds are about equal.

    A greedy assignment is improved by random swaps that lower the sum of squares.
    """
    order = generator.permutation(len(fractions))
    order = order[np.argsort(-fractions[order].max(1), kind="stable")]
    folds = np.zeros(len(fractions), int)
    totals = np.zeros((fold_count, fractions.shape[1]))
    for rank, row in enumerate(order):
        folds[row] = rank if rank < fold_count else (totals @ fractions[row]).argmin()
        totals[folds[row]] += fractions[row]
    for first, second in generator.integers(len(fractions), size=(SWAP_ATTEMPT_COUNT, 2)):
        change = fractions[second] - fractions[first]
        gain = (totals[folds[second]] - totals[folds[first]] - change) @ change
        if gain > 1e-12 and folds[first] != folds[second]:
            totals[folds[first]] += change
            totals[folds[second]] -= change
            folds[[first, second]] = folds[[second, first]]
    return folds


def make_folds(dataset: AnnotatedDataset, fold_count: int, seed: int = 0) -> Folds:
    """Divide the videos into folds with about equal numbers of frames, and of frames with each class.

    A video with nothing to score, such as one of augmented copies only, is in no fold and so always trains.
    """
    if fold_count < 2:
        raise OptionError(f"Cross-validation needs at least 2 folds, but --folds is {fold_count}.")
    scored_videos = dataset.scored_videos
    groups = [videos for videos in group_linked_videos(dataset.frames) if scored_videos.intersection(videos)]
    if len(groups) < fold_count:
        duplicate = next((frame for frame in dataset.frames if frame.duplicate_group_id is not None), None)
        link = f" Videos that share an image, such as {duplicate.name}, count as one." if duplicate else ""
        raise DataError(
            f"{fold_count} folds need {fold_count} independent videos, and there are {len(groups)} (ids from "
            f"{dataset.grouping}).{link} Use fewer --folds, or add videos. Are the video ids wrong? {VIDEO_ID_HINT}"
        )
    counts = _count_scored_frames(dataset, groups)
    group_folds = _assign_balanced_folds(counts / counts.sum(0).clip(min=1), fold_count, np.random.default_rng(seed))
    folds: Folds = {fold: [] for fold in range(fold_count)}
    for videos, fold in zip(groups, group_folds.tolist(), strict=True):
        folds[fold] += videos
    return {fold: sorted(videos, key=get_natural_sort_key) for fold, videos in folds.items()}


def _list_case_keys(frame: Frame) -> list[tuple[str, str]]:
    """Return the keys that identify the frame's case in another dataset, most specific first."""
    case_name = normalize_case_name((frame.video or "").replace("/", "_"))
    values = {"video": frame.video, "patient": frame.patient, "case": case_name}
    return [(kind, key) for kind, value in values.items() if (key := normalize_video_id(value))]


def _find_earlier_folds(
    earlier_folds: Folds, earlier_frames: Sequence[Frame], frames: Sequence[Frame]
) -> dict[str, int | None]:
    """Return the earlier fold of each video of `frames` whose case is in `earlier_frames`. None means no fold."""
    fold_by_video = {video: fold for fold, videos in earlier_folds.items() for video in videos}
    fold_by_key = {
        key: fold_by_video.get(frame.video or "") for frame in earlier_frames for key in _list_case_keys(frame)
    }
    matches: dict[str, int | None] = {}
    for frame in frames:
        if keys := [key for key in _list_case_keys(frame) if key in fold_by_key]:
            matches.setdefault(frame.video or "", fold_by_key[keys[0]])
    return matches


def _add_balanced_groups(folds: Folds, groups: Sequence[Sequence[str]], dataset: AnnotatedDataset) -> None:
    """Add each of `groups`, the largest first, to the fold that has the least of its frames and classes."""
    totals = _count_scored_frames(dataset, [dataset.videos])[0].clip(min=1)
    fold_counts = dict(zip(folds, _count_scored_frames(dataset, list(folds.values())), strict=True))
    group_counts = _count_scored_frames(dataset, groups)
    for row in np.argsort(-(group_counts / totals).max(1), kind="stable"):
        overlaps = {fold: (counts / totals) @ (group_counts[row] / totals) for fold, counts in fold_counts.items()}
        fold = min(overlaps, key=overlaps.__getitem__)
        fold_counts[fold] += group_counts[row]
        folds[fold] += groups[row]


def extend_folds(earlier_folds: Folds, earlier_frames: Sequence[Frame], dataset: AnnotatedDataset) -> Folds:
    """Return folds for `dataset` in which the cases of an earlier run keep their fold, or stay in none.

    Each new case goes to the fold where it best balances the frames and classes.
    """
    require_video_ids(dataset)
    fold_by_video = _find_earlier_folds(earlier_folds, earlier_frames, dataset.frames)
    folds: Folds = {fold: [] for fold in earlier_folds}
    new_groups = []
    for group in group_linked_videos(dataset.frames):
        group_folds = [fold_by_video[video] for video in group if video in fold_by_video]
        if not group_folds:
            new_groups.append(group)
            continue
        for video in group:
            if (fold := fold_by_video.get(video, group_folds[0])) is not None:
                folds[fold].append(video)
    if len(folds) > 1:  # A single fold is a test split, which must not grow.
        _add_balanced_groups(folds, new_groups, dataset)
    scored_videos = dataset.scored_videos
    scored_folds = {
        fold: sorted(videos, key=get_natural_sort_key)
        for fold, videos in folds.items()
        if scored_videos.intersection(videos)
    }
    if not scored_folds:
        raise DataError("None of the earlier run's held-out videos is in this data. Give both the same video ids.")
    return validate_folds(scored_folds, dataset, "the earlier run's folds")


def _read_fold_entries(path: Path) -> list[tuple[object, object]]:
    """Return the (fold, video) pairs as the file has them. Empty if a JSON file has another structure."""
    if path.suffix.lower() in TABLE_SUFFIXES:
        rows = read_table(
            path, lambda row: "fold" in row and find_column(row, VIDEO_COLUMNS), "the columns fold and video"
        )
        return [(row["fold"], row[find_column(row, VIDEO_COLUMNS) or ""]) for row in rows.values()]
    content = read_json(path)
    if isinstance(content, dict) and all(isinstance(videos, list) and videos for videos in content.values()):
        return [(fold, video) for fold, videos in content.items() for video in videos]
    return []


def read_folds(path: Path) -> Folds:
    """Read a JSON object from fold number to video ids, or a table with the columns fold and video."""
    entries = _read_fold_entries(path)
    if not entries:
        raise DataError(f'{path} must give each fold\'s held-out videos, as in {{"0": [1, 2], "1": [3, 4]}}.')
    folds = defaultdict(list)
    fold_by_video: dict[str | None, int] = {}
    for fold_value, video_value in entries:
        number = normalize_id(str(fold_value).lower().removeprefix("fold").strip(" -_"))
        video = normalize_id(video_value)
        if not (number and number.isdecimal() and video) or isinstance(video_value, list | dict):
            raise DataError(
                f"{path} has the fold {fold_value!r} with the video {json.dumps(video_value)}. A fold must be a "
                "number, and a video an id."
            )
        key = normalize_video_id(video)
        if key not in fold_by_video:
            fold_by_video[key] = int(number)
            folds[int(number)].append(video)
        if fold_by_video[key] != int(number):
            raise LeakageError(f"{path} puts video {video} in folds {fold_by_video[key]} and {number}. Keep it in one.")
    return dict(sorted(folds.items()))


def serialize_folds(folds: Folds) -> dict[str, list[int | str]]:
    """Return the content of a folds file. An id becomes a number if any JSON parser reads it back unchanged."""

    def serialize_id(video: str) -> int | str:
        is_number = video.isdecimal() and len(video) < 16 and str(int(video)) == video
        return int(video) if is_number else video

    return {str(fold): list(map(serialize_id, videos)) for fold, videos in folds.items()}


def require_video_ids(dataset: AnnotatedDataset) -> None:
    """Raise a `DataError` unless every frame has a video id."""
    if names := [frame.name for frame in dataset.frames if frame.video is None]:
        source = "" if dataset.grouping == "none" else f" from {dataset.grouping}"
        raise DataError(f"{len(names)} frame(s) have no video id{source}, such as {names[0]}. {VIDEO_ID_HINT}")


def _find_official_test_videos(frames: Sequence[Frame]) -> list[str]:
    test_videos = get_video_ids(frame for frame in frames if frame.split == "test")
    if not test_videos:
        raise DataError("--folds official cannot be used: the data has no test split. Give --folds a number.")
    if shared_videos := test_videos & get_video_ids(frame for frame in frames if frame.split != "test"):
        raise LeakageError(
            f"--folds official cannot be used: the test split shares video {min(shared_videos)} with another split. "
            "Give --folds a number."
        )
    return sorted(test_videos, key=get_natural_sort_key)


def choose_folds(dataset: AnnotatedDataset, folds: FoldsOption | None) -> FoldsOption:
    """Return `folds`, or its default: the folds that the dataset's splits define, or else `DEFAULT_FOLD_COUNT`."""
    if folds is not None:
        return folds
    if predefined_folds := find_predefined_folds(dataset.frames):
        return predefined_folds
    split_keys = sorted({frame.split_key for frame in dataset.frames if frame.split_key})
    if len(split_keys) > 1:
        logger.info(f"The splits {', '.join(split_keys)} are joined and divided into folds by video. See --folds.")
    return DEFAULT_FOLD_COUNT


def resolve_folds(dataset: AnnotatedDataset, folds: FoldsOption | None) -> Folds:
    """Return each fold's held-out video ids.

    Args:
        dataset: Its frames must all have a video id.
        folds: The number of folds; a folds file; a mapping from fold number to video ids; "official", which makes the
            data's test split fold 0; or None for the default of `choose_folds`.
    """
    require_video_ids(dataset)
    folds = choose_folds(dataset, folds)
    if isinstance(folds, Mapping):
        listed_folds = {int(fold): [normalize_id(video) or "" for video in videos] for fold, videos in folds.items()}
        return validate_folds(listed_folds, dataset, "the folds")
    if str(folds).lstrip("-").isdecimal():
        return make_folds(dataset, int(str(folds)))
    if folds == OFFICIAL:
        return validate_folds({0: _find_official_test_videos(dataset.frames)}, dataset, "the official split")
    return validate_folds(read_folds(Path(str(folds))), dataset, str(folds))


def split_frames(
    frames: Sequence[Frame], held_out: Sequence[str], is_official: bool = False
) -> tuple[list[Frame], list[Frame]]:
    """Return the training frames and the validation frames of the fold that holds out the videos `held_out`.

    Neither has the augmented copies of held-out frames, nor a video that shares an image with a held-out one, which
    makes it the same recording. With `is_official`, neither has the `val` split, as in published results.
    """
    held_out_videos = set(held_out)
    held_out_frames = [frame for frame in frames if frame.video in held_out_videos]
    duplicate_group_ids = {frame.duplicate_group_id for frame in held_out_frames} - {None}
    duplicate_videos = get_video_ids(frame for frame in frames if frame.duplicate_group_id in duplicate_group_ids)
    excluded_videos = held_out_videos | duplicate_videos
    training_frames = [frame for frame in frames if frame.video not in excluded_videos]
    if is_official:
        training_frames = [frame for frame in training_frames if frame.split != "val"]
    return training_frames, [frame for frame in held_out_frames if not frame.augmented]


def subsample_videos(frames: Sequence[Frame], fraction: float, seed: int) -> list[Frame]:
    """Return the frames of a random `fraction` of the videos, and of at least one."""
    videos = sorted(get_video_ids(frames), key=get_natural_sort_key)
    count = max(1, round(fraction * len(videos)))
    indices = np.random.default_rng(seed).permutation(len(videos))[:count]
    kept_videos = {videos[index] for index in indices}
    return [frame for frame in frames if frame.video in kept_videos]
