"""Encode RGB images as an H.264 video."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.video.reformatter import VideoReformatter

from spatialcontext.structures.boxes import Array
from spatialcontext.video.frames import BT601, BT709, is_hd

TICKS_PER_SECOND = 90_000
MIN_FRAME_RATE = 1  # The nominal frame rate sets only the duration of the last frame.


class VideoWriter:
    """Writes a variable-frame-rate MP4 of the size of `first_image`. It is fragmented, so a truncated file plays."""

    def __init__(self, path: Path, first_image: Array, frame_rate: float) -> None:
        # FFmpeg parses a relative path with a colon as a protocol.
        self.container = av.open(str(path.absolute()), "w", options={"movflags": "frag_keyframe+empty_moov"})
        self.stream: Any = self.container.add_stream(
            "libx264",
            Fraction(max(frame_rate, MIN_FRAME_RATE)).limit_denominator(1001),
            {"preset": "ultrafast", "crf": "20", "g": "50"},
        )
        codec = self.codec = self.stream.codec_context
        codec.height, codec.width = (side + side % 2 for side in first_image.shape[:2])
        codec.pix_fmt = "yuv420p"
        codec.thread_type = "FRAME"  # The default, threads for slices, takes 40% more processor time.
        codec.time_base = self.stream.time_base = Fraction(1, TICKS_PER_SECOND)
        # The matrix that players assume for this size, so that those which ignore the tag are also correct.
        codec.colorspace, self.matrix = (BT709, "ITU709") if is_hd(codec.width, codec.height) else (BT601, "ITU601")
        self.reformatter = VideoReformatter()
        self.last_pts = -1

    def write(self, image: Array, time: float) -> None:
        """Append a (height, width, 3) uint8 RGB `image` with the presentation `time` in seconds."""
        frame = av.VideoFrame.from_numpy_buffer(image, "rgb24")
        frame = self.reformatter.reformat(
            frame,
            self.codec.width,
            self.codec.height,
            "yuv420p",
            interpolation="POINT",  # Only the chroma is resampled, which takes 70% longer with a filter.
            dst_colorspace=self.matrix,
            dst_color_range="MPEG",
        )
        self.last_pts = max(self.last_pts + 1, round(time * TICKS_PER_SECOND))
        frame.pts = self.last_pts
        frame.time_base = Fraction(1, TICKS_PER_SECOND)
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        with self.container:
            self.container.mux(self.stream.encode())
