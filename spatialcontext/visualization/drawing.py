"""Draw findings on images: thin contours, translucent fills and a legend, so that the anatomy stays visible.

Every `image` is a (height, width, 3) uint8 RGB array. The `draw_*` functions modify it in place and return it.
"""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.visualization.fonts import load_font, select_font

PALETTE = (
    "#1f8fe5", "#f28e1c", "#21b573", "#d957c8", "#e6d300", "#17d4e6", "#9467e0", "#e8505b", "#8c9e3f", "#a07850",
    "#2b3fd1", "#9ef01a", "#ffb3d1", "#0b7a75", "#a9c4ff", "#8a1f8f", "#a6f5d0", "#8f8f8f", "#ffd9a0", "#b80f4a",
)  # fmt: skip
FILL_OPACITY = 0.14
LEGEND_ALPHA = 150  # Out of 255.
MAX_LEGEND_CHARACTERS = 80
LEGEND_COLUMN_COUNT = 3
BLUR_CELL_COUNT = 6  # Along the longer side.


class DrawableFindings(Protocol):
    """The attributes of `Findings` that are drawn. `Findings.plot` imports this module, so it cannot import that."""

    classes: Sequence[str]
    boxes: Array
    labels: Array
    scores: Array
    frame_labels: dict[str, float]
    foreign: bool

    @property
    def is_prediction(self) -> bool: ...

    def resolve_overlaps(self) -> list[masks.Rle | None]: ...


class LegendEntry(NamedTuple):
    text: str
    color_index: int | None = None  # An index into `PALETTE`, or None for no color swatch.
    name: str = ""  # The class or frame label, which identifies the entry while its text changes.


class LegendLayout:
    """Keeps each legend entry of a video in the row in which it first appeared."""

    def __init__(self) -> None:
        self.row_indices: dict[tuple[str, int | None], int] = {}

    def arrange_entries(self, entries: Sequence[LegendEntry]) -> list[LegendEntry | None]:
        """Return one frame's `entries` in their rows, with None in the row of an absent one."""
        rows = {}
        for entry in entries:
            rows[self.row_indices.setdefault((entry.name, entry.color_index), len(self.row_indices))] = entry
        return [rows.get(index) for index in range(len(self.row_indices))]


def get_color(index: int) -> str:
    """Return the hex color of a class index."""
    return PALETTE[index % len(PALETTE)]


@lru_cache(maxsize=4096)
def _render_legend_row(entry: LegendEntry, font_size: int) -> Image.Image:
    """Cached, because a video repeats a few entries and rendering glyphs is slow."""
    text, font_path = select_font(" ".join(entry.text.split())[:MAX_LEGEND_CHARACTERS])
    font = load_font(font_path, font_size)
    margin = font_size // 4
    indent = margin if entry.color_index is None else font_size + 2 * margin
    row = Image.new("RGBA", (int(font.getlength(text)) + indent + margin, font_size + 2 * margin))
    canvas = ImageDraw.Draw(row)
    canvas.rectangle((0, 0, *row.size), (0, 0, 0, LEGEND_ALPHA))
    if entry.color_index is not None:
        swatch = (margin, margin + 1, margin + font_size - 3, margin + font_size - 2)
        canvas.rectangle(swatch, get_color(entry.color_index))
    canvas.text((indent, row.height / 2), text, "white", font, anchor="lm")
    return row


def draw_legend(image: Array, entries: Sequence[LegendEntry | None]) -> Array:
    """Draw one row for each entry, from the top left corner and in columns. None leaves its row empty."""
    font_size = max(11, round(max(image.shape[:2]) / 50))
    for index, entry in enumerate(entries):
        if entry is None:
            continue
        row = _render_legend_row(entry, font_size)
        column_index, row_index = divmod(index, max(1, len(image) // row.height))
        top = row_index * row.height
        left = column_index * image.shape[1] // LEGEND_COLUMN_COUNT
        region = image[top : top + row.height, left : left + row.width]
        if region.size:
            background = Image.fromarray(region)
            background.paste(row, mask=row)
            region[:] = background
    return image


def build_legend(findings: DrawableFindings, with_scores: bool = True) -> list[LegendEntry]:
    """Return an entry for each class and frame label. Classes are in index order."""
    entries = []
    for label, instance_count in sorted(Counter(findings.labels.tolist()).items()):
        text = findings.classes[label]
        if instance_count > 1:
            text += f" ({instance_count})"
        elif findings.is_prediction and with_scores:
            text += f" {findings.scores[findings.labels == label][0]:.2f}"
        entries.append(LegendEntry(text, label, findings.classes[label]))
    entries += [LegendEntry(f"{name} {value:.2f}", name=name) for name, value in findings.frame_labels.items()]
    if findings.frame_labels and findings.is_prediction:
        entries.append(LegendEntry("Not for clinical decisions"))
    return entries


def _draw_mask(image: Array, rle: masks.Rle, color: tuple[int, ...], thickness: int) -> None:
    """Draw the fill and contour of a mask, which is resized to `image` if necessary."""
    import cv2

    height, width = image.shape[:2]
    if rle["size"] != [height, width]:
        mask = Image.fromarray(masks.decode(rle).view(np.uint8))
        rle = masks.encode(np.asarray(mask.resize((width, height), Image.Resampling.NEAREST)))
    left, top, right, bottom = masks.get_box(rle)
    rows = slice(max(0, int(top) - thickness), int(bottom) + thickness + 1)
    columns = slice(max(0, int(left) - thickness), int(right) + thickness + 1)
    region = image[rows, columns]
    # Decoded masks are column-major, and OpenCV converts them to row-major faster than NumPy does.
    region_mask = cv2.transpose(masks.decode_patch(rle, rows, columns).view(np.uint8).T)
    blend_matrix = np.hstack((np.eye(3) * (1 - FILL_OPACITY), np.multiply(color, FILL_OPACITY)[:, None]))
    cv2.copyTo(cv2.transform(region, blend_matrix), region_mask, region)
    contours, _ = cv2.findContours(region_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_TC89_KCOS)
    cv2.polylines(region, contours, True, color, thickness, cv2.LINE_AA)


def draw_instances(
    image: Array, findings: DrawableFindings, color_index: int | None = None, min_thickness: int = 1
) -> Array:
    """Draw each instance's mask, or its box if it has none.

    Args:
        color_index: The palette index for all instances. By default each has the color of its class.
        min_thickness: The minimum line width in pixels.
    """
    import cv2

    thickness = max(min_thickness, round(max(image.shape[:2]) / 600))
    instances = list(zip(findings.boxes, findings.labels.tolist(), findings.resolve_overlaps(), strict=True))
    for box, label, rle in reversed(instances):
        color = ImageColor.getrgb(get_color(label if color_index is None else color_index))
        if rle is not None and masks.get_area(rle):
            _draw_mask(image, rle, color, thickness)
        else:
            corners = box.round().astype(int).tolist()
            cv2.rectangle(image, corners[:2], corners[2:], color, thickness)
    return image


def blur_image(image: Array) -> Array:
    """Anonymize `image` in place, by interpolating between the mean colors of a coarse grid."""
    import cv2

    height, width = image.shape[:2]
    grid_size = [max(1, round(BLUR_CELL_COUNT * side / max(height, width))) for side in (width, height)]
    image[:] = cv2.resize(cv2.resize(image, grid_size, interpolation=cv2.INTER_AREA), (width, height))
    return image


def draw_findings(
    image: Array,
    findings: DrawableFindings,
    with_scores: bool = True,
    notes: Sequence[str] = (),
    layout: LegendLayout | None = None,
) -> Array:
    """Draw the instances and their legend. An out-of-distribution frame is blurred instead.

    Args:
        with_scores: Show the score of each class that has one instance.
        notes: More rows for the legend.
        layout: Shared by the frames of a video, to keep the legend's rows in position.
    """
    if findings.foreign:
        return draw_legend(blur_image(image), [LegendEntry("Nothing like the training frames")])
    entries = build_legend(findings, with_scores) + [LegendEntry(note, name=note) for note in notes]
    return draw_legend(draw_instances(image, findings), layout.arrange_entries(entries) if layout else entries)


def resize_with_findings[T: DrawableFindings](image: Array, long_side: int, *layers: T) -> tuple[Array, list[T]]:
    """Return `image` with its longer side at `long_side` pixels, and copies of `layers` with their boxes scaled.

    Drawing after resizing keeps lines and text legible. Masks are resized when they are drawn.
    """
    scale = long_side / max(image.shape[:2])
    size = (max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale)))
    scaled_layers = [copy(layer) for layer in layers]
    for layer in scaled_layers:
        layer.boxes = layer.boxes * scale
    return np.array(Image.fromarray(image).resize(size, reducing_gap=2)), scaled_layers
