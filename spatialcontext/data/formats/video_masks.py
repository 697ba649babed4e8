"""Find the video frame of each mask that is named by its frame number, as in SAR-RARP50."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from spatialcontext.data.formats.file_index import normalize_file_name
from spatialcontext.data.formats.mask_layout import MASK_AFFIX, MaskLayout
from spatialcontext.data.formats.nifti import get_stem
from spatialcontext.data.stereo_pairs import find_left_eye_paths
from spatialcontext.errors import DataError
from spatialcontext.video.timestamps import read_frame_times

_FRAME_NAME = re.compile(r"(?P<video>.*?)_?(?:(?<![^_])frame_)?(?P<number>\d{1,18})")  # Matches normalized stems.


def _find_video(mask: Path, video_name: str, root: Path, videos: Sequence[Path]) -> Path | None:
    """Return the video that `video_name` or a directory of `mask` names, or else the only one beside its directory."""
    directories = [directory for directory in mask.parents if directory.is_relative_to(root)]
    names = [video_name] if video_name else [normalize_file_name(directory.name) for directory in directories]
    named_videos = [video for video in videos if normalize_file_name(video.stem) in names]
    for directory in directories:
        if matches := [video for video in named_videos if video.is_relative_to(directory)]:
            return matches[0] if len(matches) == 1 else None
        if not video_name and (matches := [video for video in videos if video.parent == directory]):
            may_name_other_video = re.search(r"\d", mask.parent.relative_to(directory).as_posix())
            return matches[0] if len(matches) == 1 and not may_name_other_video else None
    return None


def _validate_numbers(video: Path, numbers: set[int]) -> None:
    """Consecutive numbers from 0 or 1 may count sampled frames, unless there is one for every frame of `video`."""
    is_counter = len(numbers) > 1 and min(numbers) <= 1 and max(numbers) - min(numbers) + 1 == len(numbers)
    if is_counter and (0 not in numbers or len(numbers) != len(read_frame_times(video))):
        raise DataError(
            f"The masks of {video} have no images, and their numbers {min(numbers)} to {max(numbers)} may not be its "
            "frame indices from 0. Extract each mask's frame as an image of the same name."
        )


def find_video_frames(layout: MaskLayout, mask_paths: Sequence[Path]) -> dict[Path, tuple[Path, int]]:
    """Return the video and the 0-based frame index of those of `mask_paths` that have one. Stereo is the left eye."""
    right_eye_paths = find_left_eye_paths(layout.video_paths)
    videos = [path for path in layout.video_paths if path not in right_eye_paths]
    videos_by_source: dict[tuple[Path, str], Path | None] = {}
    numbers_by_video = defaultdict(set)
    frames = {}
    for mask in mask_paths:
        if match := _FRAME_NAME.fullmatch(normalize_file_name(MASK_AFFIX.sub("", get_stem(mask)))):
            source = (mask.parent, match["video"])
            if source not in videos_by_source:
                videos_by_source[source] = _find_video(mask, match["video"], layout.root, videos)
            if video := videos_by_source[source]:
                frames[mask] = (video, int(match["number"]))
                numbers_by_video[video].add(int(match["number"]))
    for video, numbers in numbers_by_video.items():
        _validate_numbers(video, numbers)
    return frames
