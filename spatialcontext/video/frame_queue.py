"""Decode a file or a stream in a background thread, with reconnection."""

import math
import queue
import threading
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.errors import DataError
from spatialcontext.options import PredictOptions
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.frames import VideoFrame, resample_frames

QUEUE_CAPACITY = 12  # In frames: about as many as arrive during one forward pass.
RECONNECT_INTERVAL_SECONDS = 1.0
POLL_INTERVAL_SECONDS = 0.1
_FILE_URL_PREFIXES = ("http://", "https://", "file://")  # These can be files, so by default no frame is dropped.


class FrameQueue:
    """A bounded queue of the frames that `options` select from `source`.

    Attributes:
        video: The open source. A reconnection replaces it.
        is_live: Whether a full queue drops its oldest frame, so that the output does not lag. If not, decoding blocks.
        can_reconnect: Whether the source is a stream without a duration, which is reopened when it ends.
        frame_rate: The frames per second after resampling.
        expected_frame_count: From the header's duration, or None if it is unknown.
    """

    def __init__(self, source: Path | str, options: PredictOptions) -> None:
        self._source = source
        self._options = options
        self.video = VideoSource(source)
        duration = self.video.get_duration()
        is_stream = not source.is_file() if isinstance(source, Path) else not source.startswith(_FILE_URL_PREFIXES)
        self.is_live = is_stream if options.live is None else options.live
        is_camera = is_stream or self.video.container.format.name == "mpjpeg"
        self.can_reconnect = isinstance(source, str) and is_camera and not duration
        self.frame_rate = min(self.video.frame_rate, options.fps or math.inf)
        self.start, self.end = options.time_range
        seconds = min(duration or math.inf, self.end) - self.start
        self.expected_frame_count = max(0, round(seconds * self.frame_rate)) if seconds < math.inf else None
        self.dropped_frame_count = 0
        self._segment_ends: list[float] = []  # End time of each gapless sequence of frames decoded so far.
        self._queue: queue.Queue[VideoFrame | Exception | None] = queue.Queue(QUEUE_CAPACITY)  # None is the end.
        self._is_closed = threading.Event()

    def _reconnect(self) -> bool:
        """Try to reopen the source until the timeout, and return whether it succeeded."""
        timeout = self._options.reconnect
        logger.info(f"{self.video.name} has disconnected. Trying to reconnect for up to {timeout:g} s.")
        deadline = time.monotonic() + timeout
        while not self._is_closed.wait(RECONNECT_INTERVAL_SECONDS) and time.monotonic() < deadline:
            with suppress(DataError):
                self.video = VideoSource(self._source)
                return True
        return False

    def _decode_with_reconnection(self) -> Iterator[VideoFrame]:
        """Yield frames on one timeline. Timestamps can restart, so each outage is measured by the wall clock."""
        last_frame = None
        last_arrival = 0.0
        while True:
            time_offset = index_offset = None
            with closing(self.video.decode_frames()) as frames:
                for frame in frames:
                    if time_offset is None or index_offset is None:
                        time_offset, index_offset = 0.0, 0
                        if last_frame:
                            outage = max(time.monotonic() - last_arrival, frame.duration)
                            time_offset = last_frame.time + outage
                            index_offset = last_frame.frame_index + max(1, round(outage / frame.duration))
                        frame = frame._replace(follows_gap=last_frame is not None)
                    last_frame = frame._replace(
                        frame_index=frame.frame_index + index_offset, time=frame.time + time_offset
                    )
                    last_arrival = time.monotonic()
                    if last_frame.time >= self.end:
                        return
                    if last_frame.time >= self.start:
                        yield last_frame
            if time_offset is None or not self._options.reconnect or not self._reconnect():
                return

    def _track_segments(self, frames: Iterator[VideoFrame]) -> Iterator[VideoFrame]:
        for frame in frames:
            end = min(frame.time + frame.duration, self.end)
            if frame.follows_gap or not self._segment_ends:
                self._segment_ends.append(end)
            else:
                self._segment_ends[-1] = end
            yield frame

    def get_segment_end(self, frame: VideoFrame) -> float:
        """Return the time at which the decoded video after `frame` ends or has a gap, regardless of `--fps`."""
        return self._segment_ends[bisect_right(self._segment_ends, frame.time, hi=len(self._segment_ends) - 1)]

    def _put_item(self, item: VideoFrame | Exception | None) -> None:
        while not self._is_closed.is_set():
            with suppress(queue.Full):
                return self._queue.put(item, timeout=POLL_INTERVAL_SECONDS)

    def _fill_queue(self) -> None:
        try:
            frames: Iterator[VideoFrame]
            if self.can_reconnect:
                frames = self._decode_with_reconnection()
            else:
                frames = self.video.decode_frames(self.start, self.end)
            for frame in resample_frames(self._track_segments(frames), self._options.fps):
                if self._is_closed.is_set():
                    return
                if self.is_live and self._queue.full():
                    with suppress(queue.Empty):
                        self._queue.get_nowait()
                        self.dropped_frame_count += 1
                self._put_item(frame)
            self._put_item(None)
        except Exception as error:
            self._put_item(error)

    def iterate_frames(self, stop: threading.Event) -> Iterator[VideoFrame]:
        """Start decoding, and yield frames until the source ends or `stop` is set. Decoding errors are re-raised."""
        thread = threading.Thread(target=self._fill_queue, daemon=True)
        thread.start()
        try:
            while not stop.is_set():
                with suppress(queue.Empty):
                    item = self._queue.get(timeout=POLL_INTERVAL_SECONDS)
                    if item is None:
                        return
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            self._is_closed.set()
            thread.join(2)
            if description := self.video.describe_stereo():
                logger.info(description)
