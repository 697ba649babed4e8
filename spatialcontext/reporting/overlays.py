"""JPEGs of a frame with annotations and predictions drawn on it, for the gallery and the audit."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from spatialcontext.data.dataset import Frame
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import encode_image, load_rgb
from spatialcontext.visualization.drawing import (
    LegendEntry,
    build_legend,
    draw_findings,
    draw_instances,
    draw_legend,
    resize_with_findings,
)

IMAGE_SIDE = 840  # The longer side in pixels, which is also the unit of the next two.
LINE_THICKNESS = 3
HIGHLIGHT_MARGIN = 10
JPEG_QUALITY = 80


class Overlay(NamedTuple):
    """Instances that are drawn in one style."""

    findings: Findings
    legend_prefix: str = ""
    color_index: int | None = None  # In the drawing palette. By default each instance has the color of its class.
    with_boxes: bool = False  # Draw the box of an instance also if it has a mask.
    is_highlighted: bool = False  # Surround each instance with a white box.


def _draw_highlights(image: Array, boxes: Array) -> None:
    """Draw a white box with a black border around each of the (n, 4) xyxy `boxes`, inside the image."""
    canvas = Image.fromarray(image)
    padded_boxes = boxes + HIGHLIGHT_MARGIN * np.array([-1, -1, 1, 1])
    for box in padded_boxes.clip(0, [canvas.width - 1, canvas.height - 1] * 2).tolist():
        ImageDraw.Draw(canvas).rectangle(box, outline="black", width=LINE_THICKNESS + 2)
        ImageDraw.Draw(canvas).rectangle(box, outline="white", width=LINE_THICKNESS)
    image[:] = canvas


def encode_blurred(frame: Frame) -> bytes:
    """Return a JPEG of `frame`, blurred and captioned as out of distribution."""
    image, _ = resize_with_findings(load_rgb(frame.image), IMAGE_SIDE)
    return encode_image(draw_findings(image, Findings(foreign=True)), "JPEG", quality=JPEG_QUALITY)


def encode_overlays(frame: Frame, overlays: Sequence[Overlay]) -> bytes:
    """Return a JPEG of `frame` with `overlays` drawn in order, and a legend that names their classes."""
    image, layers = resize_with_findings(load_rgb(frame.image), IMAGE_SIDE, *(overlay.findings for overlay in overlays))
    legend = []
    for overlay, findings in zip(overlays, layers, strict=True):
        draw_instances(image, findings, overlay.color_index, LINE_THICKNESS)
        if overlay.with_boxes:
            draw_instances(image, replace(findings, outlines=[]), overlay.color_index, LINE_THICKNESS)
        if overlay.is_highlighted:
            _draw_highlights(image, findings.boxes)
        for entry in build_legend(replace(findings, frame_labels={}), with_scores=False):
            color_index = entry.color_index if overlay.color_index is None else overlay.color_index
            legend.append(LegendEntry(overlay.legend_prefix + entry.text, color_index))
    return encode_image(draw_legend(image, legend), "JPEG", quality=JPEG_QUALITY)
