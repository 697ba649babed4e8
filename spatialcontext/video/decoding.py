"""Decode video files and streams, with frame indices and times that stay correct after corrupt data."""

import math
from collections.abc import Collection, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spatialcontext.errors import DataError, LimitError, redact_urls
from spatialcontext.limits import MAX_PIXELS
from spatialcontext.video.clock import FrameClock
from spatialcontext.video.dicom import is_dicom, open_mpeg_stream
from spatialcontext.video.frames import VideoFrame, deinterlace_frames
from spatialcontext.video.packets import decode_intact_frames
from spatialcontext.video.stereo import StereoPacking, list_eye_streams, read_stereo_packing

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

DEFAULT_FRAME_RATE = 25.0
MAX_FRAME_RATE = 300  # A higher rate in a header is the resolution of its timestamps.
MAX_REORDER_SECONDS = 2.0  # Upper bound on the distance between a frame's storage and presentation times.
STREAM_TIMEOUT_SECONDS = 15
DICOM_BUFFER_BYTES = 1 << 20
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg renders text files as videos of a terminal.
_SEEKABLE_FORMATS = ("mov,", "matroska")  # A seek ends on a keyframe, and every packet has a timestamp.
_STREAM_OPTIONS = {
    "reconnect": "1",  # Resume an interrupted HTTP download at its offset.
    "rtsp_flags": "prefer_tcp",  # Firewalls drop RTP over UDP, which remains the fallback.
}


def _open_container(source: Path | str, name: str) -> InputContainer:
    import av

    # Recorders write metadata in any encoding, on which PyAV before 19 raises by default.
    options: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        if isinstance(source, Path) and is_dicom(source):
            return av.open(open_mpeg_stream(source), "r", buffer_size=DICOM_BUFFER_BYTES, **options)
        if isinstance(source, Path):  # FFmpeg parses a relative path with a colon as a protocol.
            return av.open(str(source.absolute()), "r", **options)
        return av.open(source, "r", timeout=STREAM_TIMEOUT_SECONDS, options=dict(_STREAM_OPTIONS), **options)
    except av.FFmpegError as error:
        is_mp4 = isinstance(source, Path) and source.suffix.lower() in (".mp4", ".m4v", ".mov")
        hint = " An MP4 whose recording was interrupted has no index, and needs repair." if is_mp4 else ""
        raise DataError(f"{name} cannot be opened as a video ({error.strerror}).{hint}") from None


class VideoSource:
    """An open video file (a `Path`) or stream (a URL). Each `decode_*` and `read_*` method closes it.

    Attributes:
        name: The path, or the URL without credentials.
        frame_rate: The nominal frames per second.
        has_frame_table: Whether the container lists every frame, even one whose data is corrupt.
        stereo_packing: How the frames decoded so far hold both eyes, if they are tagged as stereo.
        clock: The position of the last decoded frame.
        decode_error: After `decode_frames`, why it ended early or skipped frames. Empty if it did neither.
    """

    def __init__(self, source: Path | str) -> None:
        self.name = str(source) if isinstance(source, Path) else redact_urls(source)
        self.is_file = isinstance(source, Path) and source.is_file()
        self.container = _open_container(source, self.name)
        self._eye_streams = list_eye_streams(self.container)
        if not self._eye_streams or self.container.format.name in _TEXT_FORMATS:
            self.container.close()
            raise DataError(f"{self.name} has no video stream that can be decoded.")
        self.stream = self._eye_streams[0]
        self._stream_index: int = self.stream.index
        if self.stream.codec_context.width * self.stream.codec_context.height > MAX_PIXELS:
            self.container.close()
            raise LimitError(f"The frames of {self.name} have more than {MAX_PIXELS:,} pixels, which is the limit.")
        header_rates = (self.stream.average_rate, self.stream.guessed_rate)
        valid_rates = (float(rate) for rate in header_rates if rate and rate <= MAX_FRAME_RATE)
        self.frame_rate = next(valid_rates, DEFAULT_FRAME_RATE)
        self.clock = FrameClock(self.frame_rate)
        self.pixel_aspect = self.stream.sample_aspect_ratio
        self.has_frame_table = self.container.format.name.startswith("mov,")
        self.stereo_packing: StereoPacking | None = None
        self.decode_error = ""

    def describe_stereo(self) -> str | None:
        """Return a sentence on which part of a stereo video was decoded, or None if the video is not stereo."""
        if self.stereo_packing:
            return f"{self.name} has both eyes of a stereo pair in each frame. Only the left eye is used."
        if len(self._eye_streams) > 1:
            return (
                f"{self.name} has {len(self._eye_streams)} video streams of one size, as stereo has. Only stream "
                f"{self._stream_index} is used, as the left eye."
            )
        return None

    def _update_stereo_packing(self, av_frame: av.VideoFrame) -> StereoPacking | None:
        """H.264 tags only its keyframes, so a packing holds until the next one."""
        self.stereo_packing = read_stereo_packing(av_frame, self.name) or self.stereo_packing
        return self.stereo_packing

    def get_duration(self) -> float | None:
        """Return the duration in seconds according to the header, or None if it has none."""
        if self.stream.duration:
            return float(self.stream.duration * self.stream.time_base)
        return self.container.duration / 1e6 if self.container.duration and len(self.container.streams) == 1 else None

    def decode_frames(self, start: float = 0, end: float = math.inf) -> Generator[VideoFrame]:
        """Yield the deinterlaced frames with `start` <= time < `end`, in seconds."""
        with self.container:
            for frame in deinterlace_frames(self._decode_from(start)):
                if frame.time >= end - 1e-6:
                    return
                if frame.time >= start - 1e-6:
                    yield frame

    def _demux_timestamps(self, seconds: float) -> list[float]:
        """Return the sorted timestamps of the packets, up to the first that is over `seconds` after the start."""
        timestamps: list[float] = []
        for packet in self.container.demux(self.stream):
            if packet.pts is not None and not packet.is_discard:
                timestamps.append(float(packet.pts * self.stream.time_base))
                if timestamps[-1] - timestamps[0] > seconds:
                    break
        return sorted(timestamps)

    def read_packet_timestamps(self) -> list[float]:
        """Return the sorted timestamps of all packets in seconds, without decoding."""
        import av

        with self.container:
            try:
                return self._demux_timestamps(math.inf)
            except av.FFmpegError as error:
                raise DataError(f"The timestamps of {self.name} cannot be read ({error.strerror}).") from None

    def _seek_before(self, start: float) -> None:
        """Seek to a keyframe before `start`. The skipped packets are counted, so that frames keep their indices."""
        timestamps = self._demux_timestamps(start + MAX_REORDER_SECONDS)
        self.clock.skipped_timestamps = timestamps
        target = min(timestamps, default=0) + max(0, start - MAX_REORDER_SECONDS)
        self.container.seek(round(target / self.stream.time_base), stream=self.stream)

    def _decode_from(self, start: float) -> Iterator[VideoFrame]:
        """Yield all frames from `start` or earlier, and set `decode_error`."""
        import av

        clock = self.clock
        follows_gap = False
        try:
            if (
                start > MAX_REORDER_SECONDS
                and self.is_file
                and self.container.format.name.startswith(_SEEKABLE_FORMATS)
            ):
                self._seek_before(start)
            for decoded in decode_intact_frames(self.container, self.stream):
                if decoded is None:
                    follows_gap = clock.frame_index >= 0  # A stream can begin between two keyframes.
                    if follows_gap and not self.decode_error:
                        self.decode_error = f"frames are missing after {clock.time:.2f} s"
                    continue
                clock.advance(decoded.timestamp, follows_gap)
                yield VideoFrame(
                    clock.frame_index,
                    clock.time,
                    clock.frame_interval,
                    follows_gap,
                    decoded.av_frame,
                    self.pixel_aspect,
                    self._update_stereo_packing(decoded.av_frame),
                )
                follows_gap = False
        except av.FFmpegError as error:
            self.decode_error = f"reading stopped after {clock.time:.2f} s ({error.strerror})"
        duration = self.get_duration()
        is_truncated = duration and duration - clock.time > max(0.5, 3 * clock.frame_interval) + 0.02 * duration
        if is_truncated and not self.decode_error:
            self.decode_error = f"it ends after {clock.time:.2f} s, but its header gives {duration:.2f} s"

    def _demux_keyframes(self) -> Iterator[tuple[float, Any]]:
        """Yield the time and packet of each of the codec's keyframes, up to the first demuxing error."""
        import av

        origin = self.stream.start_time
        with self.container, suppress(av.FFmpegError):
            for packet in self.container.demux(self.stream):
                if packet.is_keyframe and packet.pts is not None and not packet.is_corrupt:
                    origin = packet.pts if origin is None else origin
                    yield float((packet.pts - origin) * self.stream.time_base), packet

    def read_keyframe_times(self) -> list[float]:
        """Return the time in seconds of each of the codec's keyframes, without decoding."""
        return [time for time, _ in self._demux_keyframes()]

    def decode_keyframes(self, times: Collection[float]) -> Iterator[VideoFrame]:
        """Yield the keyframes at `times`, a subset of `read_keyframe_times()`. No other frame is decoded."""
        import av

        codec = self.stream.codec_context
        for time, packet in self._demux_keyframes():
            if time not in times or time < 0:
                continue
            with suppress(av.InvalidDataError):
                av_frames = [*codec.decode(packet), *codec.decode(None)]
                if av_frames and not av_frames[0].is_corrupt:
                    frame_index = round(time * self.frame_rate)
                    packing = self._update_stereo_packing(av_frames[0])
                    duration = 1 / self.frame_rate
                    frame = VideoFrame(frame_index, time, duration, True, av_frames[0], self.pixel_aspect, packing)
                    yield from deinterlace_frames(iter([frame]))
            codec.flush_buffers()
