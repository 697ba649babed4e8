"""Matching folds that a user or an earlier run supplied to a dataset's video ids, and checking them for leakage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from spatialcontext.console import logger
from spatialcontext.data.case_ids import normalize_video_id
from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_natural_sort_key, get_video_ids
from spatialcontext.data.duplicates import group_linked_videos
from spatialcontext.data.frame_names import make_slug, remove_video_suffix
from spatialcontext.data.recording_cases import normalize_case_name
from spatialcontext.errors import DataError, LeakageError

MAX_LOGGED_VIDEO_COUNT = 10


def _get_lookup_key(name: str) -> str:
    return make_slug(normalize_video_id(name) or "")


class _VideoIndex:
    """Finds the dataset's videos by their id, or by the name of one of their recordings."""

    def __init__(self, dataset: AnnotatedDataset) -> None:
        self._by_id = {normalize_video_id(video): video for video in dataset.videos}
        self._by_file: dict[str, set[str]] = defaultdict(set)
        self._by_case_name: dict[str, set[str]] = defaultdict(set)
        self._by_directory: dict[str, set[str]] = defaultdict(set)
        recordings = {(frame.recording, frame.video) for frame in dataset.frames if frame.recording and frame.video}
        for recording, video in recordings:
            path = PurePosixPath(remove_video_suffix(recording))
            self._by_file[_get_lookup_key(str(path))].add(video)
            self._by_file[_get_lookup_key(path.name)].add(video)
            self._by_case_name[_get_lookup_key(normalize_case_name(path.name))].add(video)
            if path.parent.name:
                self._by_directory[_get_lookup_key(path.parent.name)].add(video)

    def find_videos(self, name: str) -> list[str]:
        """Return the ids of the videos that `name` refers to. Recordings of several cases can have one name."""
        key = _get_lookup_key(name)
        if video := self._by_id.get(normalize_video_id(name)) or self._by_id.get(key):
            return [video]
        case_key = _get_lookup_key(normalize_case_name(name))
        videos = self._by_file.get(key) or self._by_directory.get(key) or self._by_case_name.get(case_key)
        return sorted(videos or (), key=get_natural_sort_key)


def _match_video_ids(
    folds: Mapping[int, Sequence[str]], dataset: AnnotatedDataset, source: str
) -> dict[int, list[str]]:
    """Return `folds` with the dataset's ids. A name that matches no video stays as it is."""
    index = _VideoIndex(dataset)
    matched_folds: dict[int, list[str]] = {fold: [] for fold in folds}
    first_entries: dict[str, tuple[int, str]] = {}
    for fold, names in folds.items():
        for name in names:
            for video in index.find_videos(name) or [name]:
                if video not in first_entries:
                    first_entries[video] = (fold, name)
                    matched_folds[fold].append(video)
                first_fold, first_name = first_entries[video]
                if first_fold != fold:
                    raise LeakageError(
                        f"In {source}, {first_name} (fold {first_fold}) and {name} (fold {fold}) are both video "
                        f"{video}. Put them in one fold."
                    )
    return matched_folds


def _validate_patients(fold_by_video: Mapping[str, int], frames: Sequence[Frame], source: str) -> None:
    for group in group_linked_videos(frames, by_content=False):
        if len({fold_by_video.get(video) for video in group}) > 1:
            raise LeakageError(f"{source} splits one patient's videos ({', '.join(group)}). Put them in one fold.")


def validate_folds(folds: Mapping[int, Sequence[str]], dataset: AnnotatedDataset, source: str) -> dict[int, list[str]]:
    """Check supplied folds against `dataset`. No video is moved to another fold.

    Args:
        folds: Each fold's held-out videos, by video id or by the name of a recording.
        dataset: Its frames must all have a video id.
        source: Where `folds` came from, for messages.

    Returns:
        The folds with the dataset's video ids.
    """
    matched_folds = _match_video_ids(folds, dataset, source)
    fold_by_video = {video: fold for fold, videos in matched_folds.items() for video in videos}
    dataset_videos = get_video_ids(dataset.frames)
    unknown = sorted(fold_by_video.keys() - dataset_videos, key=get_natural_sort_key)
    unlisted = sorted(dataset_videos - fold_by_video.keys(), key=get_natural_sort_key)
    if unknown and unlisted:
        raise DataError(
            f"{source} names video {unknown[0]}, which is not in the data, and omits video {unlisted[0]}. Check the "
            "ids."
        )
    scored_videos = dataset.scored_videos
    for fold, videos in matched_folds.items():
        if scored_videos.isdisjoint(videos) or dataset_videos.issubset(videos):
            raise DataError(f"Fold {fold} of {source} leaves no frame to score or none to train on. Check its ids.")
    _validate_patients(fold_by_video, dataset.frames, source)
    if unlisted:
        examples = ", ".join(unlisted[:MAX_LOGGED_VIDEO_COUNT])
        logger.info(f"{len(unlisted)} video(s) are in no fold, so they always train and are never scored: {examples}")
    if unknown:
        examples = ", ".join(unknown[:MAX_LOGGED_VIDEO_COUNT])
        logger.info(f"{len(unknown)} video(s) of {source} are not in the data: {examples}")
    return matched_folds
