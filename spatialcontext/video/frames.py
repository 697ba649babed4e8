"""Decoded video frames, and their conversion to the image that a player shows."""

import math
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from spatialcontext.errors import DataError
from spatialcontext.structures.boxes import Array
from spatialcontext.video.stereo import StereoPacking

if TYPE_CHECKING:
    import av

BT709, UNSPECIFIED, RESERVED, BT601 = 1, 2, 3, 6  # FFmpeg's AVColorSpace values.


class VideoFrame(NamedTuple):
    frame_index: int  # From 0. Frames lost to corruption are counted.
    time: float  # Seconds since the first frame.
    duration: float  # The median of the recent frame intervals, in seconds.
    follows_gap: bool  # Whether frames were lost just before this one.
    av_frame: av.VideoFrame
    pixel_aspect: Fraction | None = None
    stereo_packing: StereoPacking | None = None

    def to_rgb(self, max_side: int | None = None, square_pixels: bool = True) -> Array:
        """Return the upright (height, width, 3) uint8 image.

        Args:
            max_side: Downscale so that neither side exceeds this number of pixels.
            square_pixels: Apply `pixel_aspect`, and crop a stereo frame to its left eye. Otherwise return all stored
                pixels, to which annotation tools' coordinates refer.
        """
        return self._convert("rgb24", max_side, square_pixels, self.stereo_packing if square_pixels else None)

    def to_stored_left_eye(self) -> Array:
        """Like `to_rgb(square_pixels=False)`, but a stereo frame is cropped to its left eye."""
        return self._convert("rgb24", None, False, self.stereo_packing)

    def to_grayscale(self, max_side: int) -> Array:
        """Return the upright (height, width) uint8 image, with square pixels and no side over `max_side`."""
        return self._convert("gray", max_side, True, self.stereo_packing)

    def _get_display_size(self, packing: StereoPacking | None, square_pixels: bool) -> tuple[Fraction | int, int]:
        stored_size = self.av_frame.width, self.av_frame.height
        width, height = packing.get_eye_size(*stored_size) if packing else stored_size
        if not square_pixels:
            return width, height
        display_width = width * (self.pixel_aspect or 1)
        return packing.restore_eye_size(display_width, height) if packing else (display_width, height)

    def _convert(
        self, pixel_format: str, max_side: int | None, square_pixels: bool, packing: StereoPacking | None
    ) -> Array:
        import av

        frame = self.av_frame
        display_size = self._get_display_size(packing, square_pixels)
        scale = min(1, (max_side or np.inf) / max(display_size))
        width, height = (max(1, round(side * scale)) for side in display_size)
        if packing:
            width, height = packing.get_frame_size(width, height)
        try:
            image = frame.to_ndarray(
                format=pixel_format,
                width=width,
                height=height,
                interpolation="AREA" if scale < 1 else None,
                src_colorspace=_select_color_matrix(frame, pixel_format),
            )
        except av.FFmpegError as error:
            raise DataError(
                f"Frame {self.frame_index} (pixel format {frame.format.name}, color matrix {frame.colorspace}) cannot "
                f"be converted to RGB ({error.strerror}). Re-encode the video with the BT.709 matrix."
            ) from None
        if packing:
            image = packing.crop_left_eye(image)
        return np.ascontiguousarray(_apply_display_matrix(image, frame))


def is_hd(width: int, height: int) -> bool:
    """Return whether players assume BT.709 for an untagged video of this size. Otherwise they assume BT.601."""
    return width >= 1280 or height > 576


def _select_color_matrix(frame: av.VideoFrame, pixel_format: str) -> str | None:
    """Return the matrix that players assume if the frame's tag names none, or None for FFmpeg's default."""
    is_hd_frame = is_hd(frame.width, frame.height)
    if frame.colorspace == RESERVED:
        return "ITU709" if is_hd_frame else "ITU601"
    return "ITU709" if frame.colorspace == UNSPECIFIED and is_hd_frame and pixel_format == "rgb24" else None


def _apply_display_matrix(image: Array, frame: av.VideoFrame) -> Array:
    """Rotate and mirror `image`: the stored pixel (x, y) is displayed at (a x + c y, b x + d y)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return image
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5]
    if abs(b) > abs(a):
        image, a, d = image.swapaxes(0, 1), c, b
    return image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def resample_frames(frames: Iterator[VideoFrame], frame_rate: float | None) -> Iterator[VideoFrame]:
    """Yield the first frame of each interval of 1 / `frame_rate` seconds, or all frames if it is None."""
    if frame_rate is None:
        yield from frames
        return
    last_interval = -1
    follows_gap = False
    for frame in frames:
        follows_gap |= frame.follows_gap
        interval = math.floor((frame.time + frame.duration / 4) * frame_rate)
        if interval > last_interval:
            yield frame._replace(duration=max(frame.duration, 1 / frame_rate), follows_gap=follows_gap)
            last_interval = interval
            follows_gap = False


def _get_geometry(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


class _Deinterlacer:
    """FFmpeg's yadif filter, which has a delay of one frame."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        import av

        self.geometry = _get_geometry(first_frame)
        self.graph: Any = av.filter.Graph()
        source = self.graph.add_buffer(
            width=first_frame.width, height=first_frame.height, format=first_frame.format, time_base=Fraction(1, 1000)
        )
        self.graph.link_nodes(source, self.graph.add("yadif", "deint=interlaced"), self.graph.add("buffersink"))
        self.graph.configure()
        self.pending_frames: deque[VideoFrame] = deque()

    def filter_frame(self, frame: VideoFrame | None) -> Iterator[VideoFrame]:
        """Push `frame`, and yield the frames that are ready. None flushes the filter."""
        if frame is not None:
            self.pending_frames.append(frame)
        self.graph.vpush(frame and frame.av_frame)
        while self.pending_frames:
            try:
                av_frame = self.graph.vpull()
            except BlockingIOError, EOFError:
                return
            yield self.pending_frames.popleft()._replace(av_frame=av_frame)


def deinterlace_frames(frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
    """Deinterlace the frames that are flagged as interlaced. The filter restarts at a gap or a change of format."""
    deinterlacer = None
    for frame in frames:
        if deinterlacer and (frame.follows_gap or deinterlacer.geometry != _get_geometry(frame.av_frame)):
            yield from deinterlacer.filter_frame(None)
            deinterlacer = None
        if deinterlacer is None and frame.av_frame.interlaced_frame:
            deinterlacer = _Deinterlacer(frame.av_frame)
        yield from deinterlacer.filter_frame(frame) if deinterlacer else [frame]
    if deinterlacer:
        yield from deinterlacer.filter_frame(None)
