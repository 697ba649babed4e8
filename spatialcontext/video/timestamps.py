"""Convert between times and frame indices, also where the frame rate varies."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from spatialcontext.errors import DataError
from spatialcontext.video.decoding import VideoSource

TOLERANCE_SECONDS = 1e-3  # Containers and tables round times to milliseconds.


def read_frame_times(path: Path) -> list[float]:
    """Return the time in seconds of each frame index of the video at `path`. Those of lost frames are interpolated."""
    source = VideoSource(path)
    if source.has_frame_table:
        timestamps = source.read_packet_timestamps()
        times = {index: timestamp - timestamps[0] for index, timestamp in enumerate(timestamps)}
    else:
        times = {frame.frame_index: frame.time for frame in source.decode_frames()}
    if not times:
        raise DataError(f"No frame of {path} could be decoded.")
    return np.interp(np.arange(max(times) + 1), list(times), list(times.values())).tolist()


def find_frame_index(frame_times: Sequence[float], time: float) -> int:
    """Return the index of the frame that is displayed at `time`, or of the last one if the video ends before that."""
    return max(0, bisect_right(frame_times, time + TOLERANCE_SECONDS) - 1)


def find_frame_range(frame_times: Sequence[float], start: float, end: float) -> range:
    """Return the indices of the frames with `start` <= time < `end`."""
    return range(bisect_left(frame_times, start - TOLERANCE_SECONDS), bisect_left(frame_times, end - TOLERANCE_SECONDS))
