"""Frame indices and times from a container's timestamps, which may be missing, restart or have gaps."""

from bisect import bisect_left
from collections import deque
from statistics import median


class FrameClock:
    """The position of the latest frame in presentation order. All times are in seconds.

    Attributes:
        frame_index: From 0, or -1 before the first frame. Lost frames are counted.
        time: The time since the first frame.
        frame_interval: The median of the recent intervals between frames.
        has_constant_rate: Whether every interval so far was within 25% of that median.
        skipped_timestamps: After a seek, the sorted timestamps from the first frame to beyond the seek target.
    """

    def __init__(self, frame_rate: float) -> None:
        self.frame_index = -1
        self.time = 0.0
        self.frame_interval = 1 / frame_rate
        self.has_constant_rate = True
        self.skipped_timestamps: list[float] = []
        self._recent_intervals: deque[float] = deque(maxlen=15)
        self._origin: float | None = None  # The timestamp that corresponds to time 0.

    def _finish_seek(self, timestamp: float) -> None:
        self._origin = self.skipped_timestamps[0]
        self.frame_index = bisect_left(self.skipped_timestamps, timestamp)
        self.time = timestamp - self._origin
        self.skipped_timestamps = []

    def advance(self, timestamp: float | None, follows_gap: bool) -> None:
        """Move to the next decoded frame. If it `follows_gap`, the lost frames are counted from the elapsed time."""
        if self.skipped_timestamps and timestamp is not None:
            return self._finish_seek(timestamp)
        expected_time = self.time + self.frame_interval if self.frame_index >= 0 else 0.0
        if timestamp is not None and (self._origin is None or timestamp - self._origin <= self.time):
            self._origin = timestamp - expected_time  # The first frame, or a restart of the timestamps.
        time = expected_time if timestamp is None or self._origin is None else timestamp - self._origin
        interval = time - self.time
        if follows_gap:
            # The mean and not the median, since millisecond timestamps round every single interval.
            mean_interval = self.time / self.frame_index if self.frame_index > 0 else self.frame_interval
            self.frame_index += max(1, round(interval / mean_interval))
        else:
            if self.frame_index >= 0:
                self._recent_intervals.append(interval)
                self.frame_interval = median(self._recent_intervals)
                self.has_constant_rate &= abs(interval - self.frame_interval) < 0.25 * self.frame_interval
            self.frame_index += 1
        self.time = time
