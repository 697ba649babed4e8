"""File names for the frames that `pick` samples, which encode the case id and the time."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from spatialcontext.data.formats.file_index import UPLOAD_PREFIX
from spatialcontext.data.media_files import VIDEO_SUFFIXES

_PICKED_NAME = re.compile(r"(?P<video>[\w-]+?)(?:__[\w-]+?)?__t(?P<time>\d{8,})ms")


class FrameOrigin(NamedTuple):
    video: str
    time: float  # Seconds from the start of its recording.


def make_slug(text: str) -> str:
    """Return `text` in characters that uploads and file systems keep, without the `__` that separates name fields."""
    return re.sub(r"(?:[^\w-]|_)+", "_", unicodedata.normalize("NFC", text)).strip("_") or "video"


def remove_video_suffix(path: str) -> str:
    return path.rpartition(".")[0] if PurePosixPath(path).suffix.lower() in VIDEO_SUFFIXES else path


def build_frame_prefixes(case_ids: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Return a distinct frame name prefix for each recording: its case id, and its file name if that differs."""
    prefixes: list[str] = []
    for case_id, path in zip(case_ids, paths, strict=True):
        file = PurePosixPath(path)
        case_slug = make_slug(case_id)
        candidates = [f"{case_slug}__{make_slug(text)}" for text in (file.stem, path, f"{file.stem} {len(prefixes)}")]
        if make_slug(str(file.with_suffix(""))) == case_slug:
            candidates.insert(0, case_slug)
        used_prefixes = set(map(str.casefold, prefixes))
        prefixes.append(next(prefix for prefix in candidates if prefix.casefold() not in used_prefixes))
    return prefixes


def format_frame_name(prefix: str, time: float) -> str:
    """Return the file name of the frame at `time`, in seconds."""
    return f"{prefix}__t{round(1000 * time):08d}ms.jpg"


def _match_picked_name(name: str) -> re.Match[str] | None:
    return _PICKED_NAME.match(UPLOAD_PREFIX.sub("", PurePosixPath(name).name))


def get_picked_stem(name: str) -> str | None:
    """Return the stem that `pick` gave a frame, without what an annotation tool added to `name`."""
    match = _match_picked_name(name)
    return match[0] if match else None


def parse_frame_origin(name: str) -> FrameOrigin | None:
    """Return the case id and time in a name that `pick` gave, or None for any other name."""
    match = _match_picked_name(name)
    return FrameOrigin(match["video"], int(match["time"]) / 1000) if match else None
