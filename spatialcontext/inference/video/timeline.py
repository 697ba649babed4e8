"""The time spans in which each class is visible, written as `timeline.csv` and `timeline.png`."""

from collections.abc import Collection, Sequence
from pathlib import Path

from spatialcontext.files import write_text
from spatialcontext.visualization.drawing import get_color
from spatialcontext.visualization.tables import Table

MAX_BRIDGED_SECONDS = 0.3  # Two spans of a class are merged if less time separates them.


class Timeline:
    def __init__(self, classes: Sequence[str]) -> None:
        self.spans: dict[str, list[list[float]]] = {name: [] for name in classes}  # [start, end] in seconds.
        self.previous_classes: Collection[str] = ()
        self.end_time = 0.0
        self.segment_start = 0.0  # The time of the first frame after the last gap in the video.

    def add_frame(
        self, time: float, duration: float, visible_classes: Collection[str], follows_gap: bool = False
    ) -> None:
        """Add a frame that lasts until the next one, or for `duration` seconds if it is the last before a gap.

        If `follows_gap`, frames were lost before this one, and no span extends across them.
        """
        if follows_gap:
            self.segment_start = time
        else:
            for name in self.previous_classes:
                self.spans[name][-1][1] = time
        for name in visible_classes:
            spans = self.spans[name]
            if not spans or time - spans[-1][1] >= MAX_BRIDGED_SECONDS or spans[-1][0] < self.segment_start:
                spans.append([time, time])
            spans[-1][1] = time + duration
        self.previous_classes = visible_classes
        self.end_time = time + duration

    def write_files(self, output_directory: Path, start_time: float = 0.0) -> None:
        rows = [
            [name, *(f"{seconds:.3f}" for seconds in (start, end, end - start))]
            for name, spans in self.spans.items()
            for start, end in spans
        ]
        table = Table("timeline", "", ["structure", "start", "end", "seconds"], rows)
        write_text(output_directory / "timeline.csv", table.to_csv())
        (output_directory / "timeline.png").write_bytes(self._render_plot(start_time))

    def _render_plot(self, start_time: float) -> bytes:
        from spatialcontext.visualization.plots import create_plot, get_text_properties

        with create_plot(panel_size=(9, 0.6 + 0.35 * len(self.spans))) as plot:
            axes = plot.axes[0]
            for row, (name, spans) in enumerate(self.spans.items()):
                bars = [(start, end - start) for start, end in spans]
                axes.broken_barh(bars, (row - 0.35, 0.7), color=get_color(row))
                label = axes.text(-0.01, row, "", transform=axes.get_yaxis_transform(), ha="right", va="center")
                label.set(**get_text_properties(name[:40]))
            axes.set_yticks([])
            axes.set(xlabel="seconds", xlim=(start_time, self.end_time or 1), ylim=(len(self.spans) - 0.5, -0.5))
        return plot.png
