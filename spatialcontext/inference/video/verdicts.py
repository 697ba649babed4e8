"""Whether and when a frame label was reached in a recording. Nothing in the rule is fitted to recordings."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from spatialcontext.structures.boxes import Array
from spatialcontext.visualization.tables import Table, format_number

ALL_LABELS = "all together"  # The verdict on all labels at once, such as the criteria of the critical view.
MIN_KEYFRAME_COUNT = 3  # In a span. At a low frame rate, a single frame would otherwise last long enough.
# Thresholds that maximize a rare label's F1 on frames can be near 0.1, which most operations exceed for some time.
MIN_PROBABILITY = 0.5
STEP_SECONDS = 0.02  # The resolution of the spans.

type Spans = list[list[float]]  # Sorted, disjoint [start, end] pairs, in seconds.


def _find_runs(is_positive: Array) -> Array:
    """Return the (run_count, 2) start and end indices of the runs of True."""
    return np.flatnonzero(np.diff(is_positive, prepend=False, append=False)).reshape(-1, 2)


class VerdictRule(NamedTuple):
    """A label holds where it is positive for most of the surrounding `min_duration`, if that lasts as long again.

    This is a moving median of its probability, then the threshold, then a minimum duration.
    """

    min_duration: float  # In seconds. 0 keeps every positive frame.
    start_time: float
    end_time: float
    keyframe_times: Sequence[float]  # Sorted.

    @property
    def is_decidable(self) -> bool:
        """Whether the recording is long enough for a label that is positive throughout to be reached."""
        return bool(self.smooth_spans([[self.start_time, self.end_time]]))

    def _rasterize(self, spans: Spans) -> Array:
        is_positive = np.zeros(math.ceil((self.end_time - self.start_time) / STEP_SECONDS), bool)
        for start, end in ((np.reshape(spans, (-1, 2)) - self.start_time) / STEP_SECONDS).round().astype(int):
            is_positive[start:end] = True
        return is_positive

    def _select_sustained(self, is_positive: Array) -> Spans:
        spans = []
        for start, end in (self.start_time + STEP_SECONDS * _find_runs(is_positive)).tolist():
            first, last = (bisect_left(self.keyframe_times, time - STEP_SECONDS) for time in (start, end))
            is_long = end - start >= self.min_duration - STEP_SECONDS and last - first >= MIN_KEYFRAME_COUNT
            if is_long or not self.min_duration:
                spans.append([start, min(end, self.end_time)])
        return spans

    def smooth_spans(self, spans: Spans) -> Spans:
        """Return the spans in which a label holds, given those of its positive frames. Lost frames are negative."""
        from scipy.ndimage import uniform_filter1d

        if not self.min_duration:
            return spans
        window_size = 2 * round(self.min_duration / STEP_SECONDS / 2) + 1
        fractions = uniform_filter1d(self._rasterize(spans).astype(float), window_size, mode="constant")
        return self._select_sustained(fractions > 0.5)

    def intersect_spans(self, label_spans: Sequence[Spans]) -> Spans:
        """Return the spans in which all labels hold, given the result of `smooth_spans` for each."""
        return self._select_sustained(np.all([self._rasterize(spans) for spans in label_spans], 0))


def build_verdict_table(spans_by_label: Mapping[str, Spans], is_conclusive: bool) -> Table:
    """Unless the recording `is_conclusive`, a label that was not reached is unknown."""
    negative_value = "no" if is_conclusive else "unknown"
    rows = []
    for name, spans in spans_by_label.items():
        longest_seconds = max((end - start for start, end in spans), default=0.0)
        first_time = format_number(spans[0][0]) if spans else ""
        rows.append([name, "yes" if spans else negative_value, first_time, format_number(longest_seconds)])
    return Table("verdicts", "", ["label", "reached", "time", "longest seconds"], rows)
