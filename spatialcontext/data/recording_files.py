"""Find the recordings among files, by suffix or content, and report the files that are left out."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.data.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from spatialcontext.data.stereo_pairs import find_left_eye_paths
from spatialcontext.errors import DataError
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.dicom import is_dicom, read_dicom_header

MAX_EYE_DURATION_DIFFERENCE = 1.0  # In seconds. Beyond it, left and right are probably sides of the body.
MAX_NAMED_FILES = 20  # Of one directory and suffix. More are logged as a pattern.
# These files are not probed, since a directory may have one for every frame.
NON_VIDEO_SUFFIXES = IMAGE_SUFFIXES | {".csv", ".json", ".txt", ".xml"}
_PLAYLIST_FORMATS = ("concat", "dash", "hls", "sdp")  # They refer to other files, which are listed themselves.


def _is_dicom_video(path: Path) -> bool:
    try:
        header = read_dicom_header(path)
    except DataError:
        return True
    return header.is_mpeg or header.frame_count > 1


def _has_several_frames(path: Path) -> bool:
    try:
        source = VideoSource(path)
        with source.container, closing(source.decode_frames()) as frames:
            return source.container.format.name not in _PLAYLIST_FORMATS and len(list(islice(frames, 2))) == 2
    except DataError:
        return False


def is_recording(path: Path) -> bool:
    """Return whether `path` is a video by its suffix or its content. A damaged one counts, so that it is reported."""
    suffix = path.suffix.lower()
    if suffix in NON_VIDEO_SUFFIXES:
        return False
    if is_dicom(path):
        return _is_dicom_video(path)
    return suffix in VIDEO_SUFFIXES or (path.is_file() and _has_several_frames(path))


def _read_duration(path: Path) -> float:
    """Return the duration in seconds, 0 if the header has none, and NaN if `path` cannot be opened."""
    try:
        source = VideoSource(path)
    except DataError:
        return math.nan
    with source.container:
        return source.get_duration() or 0


def remove_right_eyes(recordings: Sequence[Path]) -> list[Path]:
    """Return `recordings` without the right eye of each stereo pair, which has one name and one duration."""
    right_paths = set()
    for right_path, left_path in find_left_eye_paths(recordings).items():
        if abs(_read_duration(right_path) - _read_duration(left_path)) <= MAX_EYE_DURATION_DIFFERENCE:
            logger.info(f"Skipping {right_path}, the right eye of a stereo pair. The left eye is {left_path}.")
            right_paths.add(right_path)
    return [path for path in recordings if path not in right_paths]


def _log_skipped_files(root: Path, paths: Sequence[Path]) -> None:
    names_by_pattern = defaultdict(list)
    for path in paths:
        name = path.relative_to(root)
        names_by_pattern[name.with_name(f"*{name.suffix}").as_posix()].append(name.as_posix())
    entries = [
        f"{pattern} ({len(names)} files)" if len(names) > MAX_NAMED_FILES else ", ".join(names)
        for pattern, names in names_by_pattern.items()
    ]
    level = logging.INFO if all(path.suffix.lower() in NON_VIDEO_SUFFIXES for path in paths) else logging.WARNING
    if entries:
        logger.log(level, f"Skipping {len(paths)} file(s) of {root} with no decodable video: {', '.join(entries)}.")


def select_recordings(root: Path, paths: Sequence[Path]) -> list[Path]:
    """Return the recordings among `paths`, which are below `root`, and log the name of every other file."""
    flags = {path: is_recording(path) for path in paths}
    _log_skipped_files(root, [path for path in paths if not flags[path]])
    return remove_right_eyes([path for path in paths if flags[path]])
