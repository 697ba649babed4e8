"""A grid of sample frames with their ground truth."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from spatialcontext.data.dataset import Frame, sample_evenly
from spatialcontext.structures.images import load_rgb
from spatialcontext.visualization.drawing import LegendEntry, draw_findings, draw_legend, resize_with_findings

MAX_TILE_COUNT = 40
COLUMN_COUNT = 5
TILE_SIDE = 380  # In pixels, like `CAPTION_HEIGHT`.
CAPTION_HEIGHT = 18
MAX_CAPTION_LENGTH = 44


def _render_tile(frame: Frame) -> Image.Image:
    image, (ground_truth,) = resize_with_findings(load_rgb(frame.image), TILE_SIDE, frame.ground_truth)
    draw_findings(image, ground_truth, with_scores=False)
    name = frame.name if len(frame.name) <= MAX_CAPTION_LENGTH else f"…{frame.name[1 - MAX_CAPTION_LENGTH :]}"
    caption = draw_legend(np.zeros((CAPTION_HEIGHT, image.shape[1], 3), np.uint8), [LegendEntry(name)])
    return Image.fromarray(np.vstack((image, caption)))


def render_contact_sheet(frames: Sequence[Frame]) -> Image.Image | None:
    """Render an even sample of the `frames` whose images were decoded. Returns None if there is none."""
    decoded_frames = [frame for frame in frames if frame.digest]
    tiles = [_render_tile(frame) for frame in sample_evenly(decoded_frames, MAX_TILE_COUNT)]
    if not tiles:
        return None
    row_height = max(tile.height for tile in tiles)
    sheet = Image.new("RGB", (COLUMN_COUNT * TILE_SIDE, math.ceil(len(tiles) / COLUMN_COUNT) * row_height))
    for index, tile in enumerate(tiles):
        row, column = divmod(index, COLUMN_COUNT)
        sheet.paste(tile, (column * TILE_SIDE, row * row_height))
    return sheet
