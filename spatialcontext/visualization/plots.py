"""Matplotlib figures in the package's style, without global state. Labels are never parsed as math text."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties

from spatialcontext.visualization.fonts import select_font

FONT_SIZE = 9
MAX_LEGEND_COLUMN_COUNT = 4
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": FONT_SIZE,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.fonttype": "none",  # The browser renders the text, in any script.
    "svg.hashsalt": "spatialcontext",
    "pdf.fonttype": 42,  # Journals reject Type 3 fonts.
}


@contextmanager
def _apply_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def get_text_properties(text: str) -> dict[str, Any]:
    """Return the keyword arguments of `matplotlib.text.Text.set` that show `text` in a font with its glyphs."""
    renderable_text, font_path = select_font(text)
    return {"text": renderable_text, "fontproperties": FontProperties(fname=font_path, size=FONT_SIZE)}


@dataclass(eq=False)
class Plot:
    """A figure. Draw on `axes` inside the `create_plot` block, and read `png`, `svg` or `pdf` after it."""

    figure: Figure
    axes: list[Any]

    def _encode(self, file_format: str, *omitted_metadata: str) -> bytes:
        """Versions and dates are omitted from the metadata, so that the bytes are reproducible."""
        buffer = io.BytesIO()
        with _apply_style():
            self.figure.savefig(buffer, format=file_format, metadata=dict.fromkeys(omitted_metadata))
        self.figure.set_layout_engine("none")  # The layout is slow, and the other formats can reuse it.
        return buffer.getvalue()

    @cached_property
    def png(self) -> bytes:
        return self._encode("png", "Software")

    @cached_property
    def svg(self) -> bytes:
        return self._encode("svg", "Creator", "Date")

    @cached_property
    def pdf(self) -> bytes:
        return self._encode("pdf", "Creator", "Producer", "CreationDate")

    def add_legend(self, handles: Sequence[Any], labels: Sequence[str]) -> None:
        """Add one legend below all panels, in as many columns as fit the figure's width."""
        texts = [f" {label[:40]}" for label in labels]  # Matplotlib hides a label that starts with an underscore.
        for column_count in range(min(MAX_LEGEND_COLUMN_COUNT, len(labels)), 0, -1):
            legend = self.figure.legend(handles, texts, loc="outside lower center", ncols=column_count)
            if column_count == 1 or legend.get_window_extent().width <= self.figure.bbox.width:
                return
            legend.remove()


@contextmanager
def create_plot(
    panel_count: int = 1, panel_size: tuple[float, float] = (3.0, 2.6), column_count: int = 3
) -> Iterator[Plot]:
    """Yield a `Plot` with a grid of panels, each with the (width, height) `panel_size` in inches."""
    column_count = min(column_count, panel_count)
    row_count = math.ceil(panel_count / column_count)
    figure_size = (max(5.0, panel_size[0] * column_count), panel_size[1] * row_count + 0.4)
    with _apply_style():
        figure = Figure(figure_size, dpi=110, layout="constrained")
        yield Plot(figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)])
