"""Interpolate the rectangles of a Label Studio video track between its keyframes, as the editor displays them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spatialcontext.data.formats.field_values import InvalidValueError, Size, parse_number
from spatialcontext.errors import Refusal
from spatialcontext.limits import MAX_FRAMES
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.timestamps import find_frame_index, find_frame_range, read_frame_times

Rectangle = dict[str, float]  # `_RECTANGLE_KEYS`, in percent of the frame and in degrees.
_RECTANGLE_KEYS = ("x", "y", "width", "height", "rotation")
MAX_CONSTANT_RATE_ERROR = 0.1  # In frames. Rounded timestamps deviate less from the nominal frame rate.


class VideoMetadata(NamedTuple):
    size: Size | None = None
    frame_rate: float | None = None
    frame_times: Sequence[float] = ()  # Seconds, by frame index. Empty if the frame rate is constant.


def read_video_metadata(path: Path | None) -> VideoMetadata:
    """Read the frame size and true frame rate, which the export omits. Validation reports an unreadable video."""
    if path is not None:
        with suppress(Refusal):
            source = VideoSource(path)
            for frame in source.decode_frames():
                height, width, _ = frame.to_rgb(square_pixels=False).shape
                frame_times = read_frame_times(path)
                frame_errors = np.multiply(frame_times, source.frame_rate) - np.arange(len(frame_times))
                is_variable = np.abs(frame_errors).max() > MAX_CONSTANT_RATE_ERROR
                return VideoMetadata((width, height), source.frame_rate, frame_times if is_variable else ())
    return VideoMetadata()


def _interpolate_rectangle(first: dict[str, Any], second: dict[str, Any], weight: float) -> Rectangle:
    start = {key: parse_number(first.get(key) or 0) for key in _RECTANGLE_KEYS}
    delta = {key: parse_number(second.get(key) or 0) - start[key] for key in _RECTANGLE_KEYS}
    delta["rotation"] = (delta["rotation"] + 180) % 360 - 180
    return {key: start[key] + weight * delta[key] for key in _RECTANGLE_KEYS}


def _compute_frame_scale(keyframe: dict[str, Any], frame_rate: float | None) -> float:
    """Return the video frames per editor frame, or 1 if the two differ by under half a frame at `keyframe`."""
    frame_number = parse_number(keyframe["frame"])
    if not frame_rate or not keyframe.get("time"):
        return 1
    scale = frame_rate * parse_number(keyframe["time"]) / frame_number
    return 1 if abs(scale - 1) * frame_number < 0.5 else scale


def _get_editor_interval(track: dict[str, Any], keyframe: dict[str, Any]) -> float | None:
    """Return the seconds per editor frame, or None if the export has no times."""
    for seconds, count in (
        (keyframe.get("time"), keyframe["frame"]),
        (track.get("duration"), track.get("framesCount")),
    ):
        if seconds and count:
            return parse_number(seconds) / parse_number(count)
    return None


def _convert_frame_numbers(track: dict[str, Any], keyframes: list[dict[str, Any]], video: VideoMetadata) -> list[int]:
    """Return the video's frame index for each of `keyframes`, and then for the end of the editor's timeline."""
    positions = [parse_number(keyframe["frame"]) - 1 for keyframe in keyframes]
    frame_count = parse_number(track.get("framesCount") or 0)
    if video.frame_times and (interval := _get_editor_interval(track, keyframes[-1])):
        starts = [find_frame_index(video.frame_times, position * interval) for position in positions]
        return [*starts, find_frame_range(video.frame_times, 0, frame_count * interval).stop]
    scale = _compute_frame_scale(keyframes[-1], video.frame_rate)
    return [*(math.floor(position * scale + 1e-3) for position in positions), math.floor(frame_count * scale)]


def interpolate_track(track: dict[str, Any], video: VideoMetadata) -> Iterator[tuple[int, Rectangle]]:
    """Yield the 0-based index of each video frame in which `track` is visible, with its rectangle.

    The editor numbers frames from 1 at its configured rate, which is 24 by default and may differ from the video's.
    """
    keyframes = sorted(track["sequence"], key=lambda keyframe: parse_number(keyframe["frame"]))
    if not keyframes:
        return
    *starts, end = _convert_frame_numbers(track, keyframes, video)
    end = max(end, starts[-1] + 1)
    if end - starts[0] > MAX_FRAMES:
        raise InvalidValueError(f"a track is longer than the limit of {MAX_FRAMES:,} frames")
    next_keyframes = [*keyframes[1:], keyframes[-1]]
    stops = [*starts[1:], end]
    for keyframe, next_keyframe, start, stop in zip(keyframes, next_keyframes, starts, stops, strict=True):
        visible_stop = stop if keyframe.get("enabled", True) else min(stop, start + 1)
        times = video.frame_times[start : stop + 1] or range(start, stop + 1)
        for frame_index, time in zip(range(start, visible_stop), times, strict=False):
            weight = (time - times[0]) / (times[-1] - times[0] or 1)
            yield frame_index, _interpolate_rectangle(keyframe, next_keyframe, weight)
