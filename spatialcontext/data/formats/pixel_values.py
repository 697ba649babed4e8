"""A mask pixel as one integer: its class id or gray level, or else its packed color."""

import numpy as np

from spatialcontext.structures.boxes import Array

Color = tuple[int, int, int]

WHITE = 255
VOC_VOID_COLOR = (224, 224, 192)
_COLOR_OFFSET = 1 << 24  # Added to packed RGB values, to distinguish them from class ids.


def pack_color(color: Color) -> int:
    """Return the pixel value of `color`. That of a gray is its level."""
    return color[0] if len(set(color)) == 1 else _COLOR_OFFSET + int.from_bytes(bytes(color))


def unpack_color(value: int) -> Color:
    red, green, blue = (value - _COLOR_OFFSET).to_bytes(3) if is_packed_color(value) else [value] * 3
    return red, green, blue


def is_packed_color(value: int) -> bool:
    return value >= _COLOR_OFFSET


def find_unique_values(values: Array) -> list[int]:
    """Return the sorted unique values of a (height, width) mask. Only the first pixel of each run is sorted."""
    is_run_start = values[:, 1:] != values[:, :-1]
    return np.union1d(values[:, 1:][is_run_start], values[:, 0]).tolist()


def pack_pixels(pixels: Array) -> Array:
    """Convert (height, width, 1 or 3) `pixels` to (height, width) values."""
    if pixels.shape[2] == 1:
        return pixels[..., 0]
    red, green, blue = np.moveaxis(pixels, 2, 0)
    return np.where((red == green) & (green == blue), red, _COLOR_OFFSET + (red << 16) + (green << 8) + blue)
