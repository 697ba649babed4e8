"""Load a mask file as one integer for each pixel, independently of its bit depth, color mode and compression."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from spatialcontext.data.formats.mask_denoising import (
    JPEG_NOISE,
    find_foreground,
    has_compression_noise,
    remove_antialiasing,
    remove_jpeg_noise,
)
from spatialcontext.data.formats.nifti import is_nifti, load_nifti
from spatialcontext.data.formats.pixel_values import (
    VOC_VOID_COLOR,
    WHITE,
    Color,
    find_unique_values,
    is_packed_color,
    pack_color,
    pack_pixels,
)
from spatialcontext.errors import DataError, Refusal
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import SENSOR_BIT_DEPTHS, open_image

_WHITE_LEVELS = {2**depth - 1 for depth in SENSOR_BIT_DEPTHS}
_WEB_COLOR_TABLE = Image.new("RGB", (1, 1)).convert("P").getpalette()  # Pillow's default, whose indices are not ids.


class MaskEncoding(NamedTuple):
    """What the label map and the other masks imply about the values in a mask."""

    ids: Collection[int] = ()
    colors: Collection[Color] = ()  # Blurred pixels are assigned to these.
    has_id_color_table: bool = True  # Palette indices may be class ids.


class _StoredMask(NamedTuple):
    pixels: Array  # (height, width, 1 or 3) int32
    is_lossy: bool = False
    has_ids: bool = False  # The pixels are ids, which cannot have been blended.


def _read_color_table(image: Image.Image) -> list[int]:
    """Return the packed color of each index."""
    return pack_pixels(np.array(image.getpalette(), np.int32).reshape(1, -1, 3))[0].tolist()


def have_consistent_color_tables(paths: Iterable[Path]) -> bool:
    """Return whether each color has one index in all `paths`. It does not if each file has its own palette."""
    indices_by_color: dict[int, int] = {}
    for path in paths:
        try:
            with open_image(path) as image:
                color_table = _read_color_table(image) if image.mode == "P" else []
        except Refusal:
            continue  # It is reported when its pixels are read.
        for color in filter(is_packed_color, set(color_table)):
            if indices_by_color.setdefault(color, color_table.index(color)) != color_table.index(color):
                return False
    return True


def _has_id_indices(image: Image.Image, encoding: MaskEncoding) -> bool:
    """Return whether the indices of a palette image are class ids. Otherwise, its colors have the meaning."""
    color_table = _read_color_table(image)
    used_colors = [color_table[index] for index in np.flatnonzero(image.histogram()) if index < len(color_table)]
    if len(set(used_colors)) < np.count_nonzero(image.histogram()):
        return True
    listed_colors = {0, WHITE, *map(pack_color, [VOC_VOID_COLOR, *encoding.colors])}
    if encoding.colors and listed_colors.issuperset(used_colors):
        return False
    if not any(map(is_packed_color, color_table)):
        levels = set(color_table) - {0}
        return bool(encoding.ids and levels - {WHITE}) and levels.isdisjoint(encoding.ids)
    is_black_reordered = color_table[0] != 0 and 0 in used_colors and not encoding.ids
    return encoding.has_id_color_table and not is_black_reordered and image.getpalette() != _WEB_COLOR_TABLE


def _convert_to_integers(values: Array) -> Array:
    """Convert (height, width) `values` to (height, width, 1) int32."""
    if values.dtype.kind == "f" and not np.allclose(values, values.round(), rtol=0, atol=0.01):
        raise DataError("The mask has fractional values. Save it with an integer class id for each pixel.")
    return np.ascontiguousarray(values.round()[..., None], np.int32)


def _read_colors(image: Image.Image) -> Array:
    """Return (height, width, 3) pixels. Transparency becomes black, and black strokes on it become white."""
    has_alpha = image.mode == "P" or "A" in image.mode
    pixels = np.asarray(image.convert("RGBA" if has_alpha else "RGB")).astype(np.int32)
    colors, alpha = pixels[..., :3], pixels[..., -1]
    if not has_alpha or alpha.min() > JPEG_NOISE:
        return colors
    if not alpha.any():  # The channel is unused, unless the image is an empty layer of one color.
        return colors * np.ptp(colors, axis=(0, 1)).any()
    is_opaque = find_foreground(alpha)
    colors[~is_opaque] = 0
    if not colors.any():
        colors[is_opaque] = WHITE
    return colors


def _read_image(image: Image.Image, encoding: MaskEncoding) -> _StoredMask:
    is_jpeg = image.format in ("JPEG", "MPO")
    if not is_jpeg and getattr(image, "is_animated", False):
        raise DataError("The mask file has several pages. Save one mask for each frame, under the frame's name.")
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "P" and _has_id_indices(image, encoding):
        return _StoredMask(_convert_to_integers(np.asarray(image)), has_ids=True)
    if image.mode == "1":
        image = image.convert("L")
    is_gray = image.mode in ("L", "F") or image.mode.startswith("I")
    pixels = _convert_to_integers(np.asarray(image)) if is_gray else _read_colors(image)
    return _StoredMask(pixels, is_jpeg or has_compression_noise(pixels))


def _read_mask(source: Path | bytes, encoding: MaskEncoding) -> _StoredMask:
    if isinstance(source, Path) and is_nifti(source):
        return _StoredMask(_convert_to_integers(load_nifti(source)), has_ids=True)
    with open_image(source) as image:
        return _read_image(image, encoding)


def _scale_to_8_bits(values: Array, ids: Collection[int]) -> Array:
    """Undo the scaling of 8-bit levels to a larger bit depth. Values among `ids` are kept."""
    for value in find_unique_values(values):
        if WHITE < value < 1 << 16 and value not in ids:
            if value in _WHITE_LEVELS:
                values[values == value] = WHITE
            elif value % 257 == 0 or value % 256 == 0:
                values[values == value] = value >> 8
    return values


def load_mask(source: Path | bytes, encoding: MaskEncoding | None = None, is_exact: bool = False) -> Array:
    """Load a semantic or instance mask.

    Args:
        source: An image or NIfTI file, or an image's bytes.
        encoding: The listed ids and colors, if there is a label map.
        is_exact: Keep the values as stored, without removing JPEG noise or antialiasing.

    Returns:
        (height, width) integers: class ids, or packed colors where the channels differ.
    """
    encoding = encoding or MaskEncoding()
    mask = _read_mask(source, encoding)
    if is_exact:
        return pack_pixels(mask.pixels)
    if mask.is_lossy:
        return remove_jpeg_noise(mask.pixels, encoding.colors)
    values = pack_pixels(mask.pixels) if mask.has_ids else remove_antialiasing(mask.pixels, encoding.colors)
    return _scale_to_8_bits(values, encoding.ids) if mask.pixels.max() > WHITE else values


def load_binary_mask(source: Path | bytes, is_inverted: bool = False) -> Array:
    """Return the boolean (height, width) foreground: every level or color but black, or but white if `is_inverted`."""
    mask = _read_mask(source, MaskEncoding(has_id_color_table=False))
    pixels = (mask.pixels.max() or WHITE) - mask.pixels if is_inverted else mask.pixels
    return find_foreground(pixels.max(2), mask.is_lossy)
