"""The highest-scoring frame of each frame label, and the label's probability over time."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from spatialcontext.files import create_directory, write_text
from spatialcontext.structures.findings import Findings
from spatialcontext.video.frames import VideoFrame
from spatialcontext.visualization.drawing import draw_findings, get_color
from spatialcontext.visualization.tables import Table, format_number


class _BestFrame(NamedTuple):
    probability: float
    is_present: bool
    frame: VideoFrame
    detections: Findings


def _save_drawing(name: str, best: _BestFrame, path: Path) -> None:
    caption = name if best.is_present else f"{name}: below threshold, maximum"
    image = draw_findings(best.frame.to_rgb(), replace(best.detections, frame_labels={caption: best.probability}))
    create_directory(path.parent)
    Image.fromarray(image).save(path, quality=92)


class BestFrameSelector:
    def __init__(self, label_names: Sequence[str], thresholds: Sequence[float]) -> None:
        self.label_names = label_names
        self.thresholds = thresholds
        self.best_frames: dict[str, _BestFrame] = {}
        self.maxima_by_second: dict[int, list[float]] = {}  # The highest probability of each label.

    def add_frame(self, frame: VideoFrame, probabilities: dict[str, float], detections: Findings) -> None:
        values = [probabilities.get(name, np.nan) for name in self.label_names]
        second = int(frame.time)
        self.maxima_by_second[second] = np.fmax(values, self.maxima_by_second.get(second, values)).tolist()
        for name, value, threshold in zip(self.label_names, values, self.thresholds, strict=True):
            if value > (self.best_frames[name].probability if name in self.best_frames else -1):
                self.best_frames[name] = _BestFrame(value, value >= threshold, frame, detections)

    def write_files(self, output_directory: Path, draw: bool, reached_names: Collection[str]) -> None:
        """Write `best.csv`, `probabilities.png` and, if `draw`, the images in `best/`. Without frames, nothing."""
        if not self.best_frames:
            return
        rows = []
        for number, (name, best) in enumerate(self.best_frames.items(), 1):
            file_name = ""
            if draw:
                file_name = f"best/{number}-{re.sub(r'[^-_0-9A-Za-z]+', '_', name)[:60]}.jpg"
                _save_drawing(name, best, output_directory / file_name)
            row = [name, "yes" if name in reached_names else "no", format_number(best.probability)]
            rows.append([*row, str(best.frame.frame_index), format_number(best.frame.time), file_name])
        header = ["label", "reached", "probability", "frame", "time", "picture"]
        write_text(output_directory / "best.csv", Table("best", "", header, rows).to_csv())
        (output_directory / "probabilities.png").write_bytes(self._render_plot())

    def _render_plot(self) -> bytes:
        from spatialcontext.visualization.plots import create_plot, get_text_properties

        seconds = np.arange(min(self.maxima_by_second), max(self.maxima_by_second) + 1)
        missing = [np.nan] * len(self.label_names)
        curves = np.array([self.maxima_by_second.get(second, missing) for second in seconds.tolist()]).T
        with create_plot(len(self.label_names), (9, 1.3), column_count=1) as plot:
            for index, (axes, name) in enumerate(zip(plot.axes, self.label_names, strict=True)):
                axes.plot(seconds + 0.5, curves[index], ".-", color=get_color(index), lw=1, ms=2)
                axes.axhline(self.thresholds[index], color="#888888", lw=0.8, ls="--")
                axes.title.set(**get_text_properties(name[:80]))
                axes.set(ylim=(0, 1), ylabel="probability")
            plot.axes[-1].set(
                xlabel="seconds (each point is the maximum of a second; the dashed line is the threshold)"
            )
        return plot.png
