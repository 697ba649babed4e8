"""Undo the blur that JPEG compression and antialiasing add to a mask. Pixels are (height, width, 1 or 3) integers."""

from collections.abc import Collection, Iterable

import numpy as np

from spatialcontext.data.formats.pixel_values import (
    WHITE,
    Color,
    find_unique_values,
    pack_color,
    pack_pixels,
    unpack_color,
)
from spatialcontext.errors import DataError
from spatialcontext.structures.boxes import Array

JPEG_NOISE = 24  # The largest expected compression error in a channel.
MIN_NOISE_LEVEL_COUNT = 4  # This many levels that occur only as scattered peaks are compression noise.
MAX_PLATEAU_RANGE = 4  # The variation in a 3x3 neighborhood inside a region of a compressed mask.
# An exact mask has at most this fraction of blended edge pixels, which occur where three classes meet.
MAX_BLENDED_FRACTION = 0.1
EDGE_WINDOW_SIZE = 9  # Pixels.


def _reduce_neighborhood(values: Array, reduce: np.ufunc) -> Array:
    """Apply `np.minimum` (erosion) or `np.maximum` (dilation) over each pixel's 3x3 neighborhood."""
    padded = np.pad(values, [(1, 1), (1, 1)] + [(0, 0)] * (values.ndim - 2), "edge")
    rows = reduce(reduce(padded[:-2], padded[1:-1]), padded[2:])
    return reduce(reduce(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def _quantize_pixels(pixels: Array, levels: Iterable[int], tolerance: int) -> Array:
    """Assign each pixel to the nearest of `levels`. On an edge, only the levels that meet there are candidates."""
    from scipy.ndimage import maximum_filter

    levels = sorted(levels)
    channel_count = pixels.shape[2]
    distances = np.stack([np.abs(pixels - unpack_color(level)[:channel_count]).max(2) for level in levels])
    interiors = (_reduce_neighborhood(distance <= tolerance, np.minimum) for distance in distances)
    is_nearby = np.stack([maximum_filter(interior, EDGE_WINDOW_SIZE) for interior in interiors])
    distances[~is_nearby & (is_nearby.sum(0) > 1)] = np.iinfo(distances.dtype).max
    return np.array(levels)[distances.argmin(0)]


def remove_jpeg_noise(pixels: Array, colors: Collection[Color]) -> Array:
    levels = {0, *map(pack_color, colors)} if colors else {0, WHITE}
    pixels = np.broadcast_to(pixels, (*pixels.shape[:2], 3))
    values = _quantize_pixels(pixels, levels, JPEG_NOISE)
    is_outlier = np.zeros(values.shape, bool)
    for level in find_unique_values(values):
        is_outlier |= (values == level) & (np.abs(pixels - unpack_color(level)).max(2) > 2 * JPEG_NOISE)
    has_unlisted_color = _reduce_neighborhood(_reduce_neighborhood(is_outlier, np.minimum), np.minimum).any()
    has_class_ids = 0 < pixels.max() <= JPEG_NOISE
    if has_class_ids or has_unlisted_color:
        raise DataError(
            "The mask has JPEG noise, which blurs class values. Export it as PNG, or list its colors in labelmap.txt."
        )
    return values


def remove_antialiasing(pixels: Array, colors: Collection[Color]) -> Array:
    values = pack_pixels(pixels)
    unique_values = find_unique_values(values)
    if len(unique_values) <= 2:
        return values
    minima = _reduce_neighborhood(pixels, np.minimum)
    maxima = _reduce_neighborhood(pixels, np.maximum)
    is_uniform = (minima == maxima).all(2)
    is_blended = ((minima < pixels) & (pixels < maxima)).any(2) & ~_reduce_neighborhood(is_uniform, np.maximum)
    if is_blended.sum() <= MAX_BLENDED_FRACTION * (~is_uniform).sum():
        return values
    levels = set(np.unique(values[is_uniform]).tolist())
    # A thin structure has no uniform region, but its local extrema are close to its color.
    extrema = np.array([unpack_color(value) for value in np.unique(values[~is_blended]).tolist()])
    for color in colors or [unpack_color(WHITE)]:
        if np.abs(extrema - color).max(1).min() <= 2 * JPEG_NOISE:
            levels.add(pack_color(color))
    if len(levels) < 2:
        levels |= {unique_values[0], unique_values[-1]}
    return _quantize_pixels(pixels, levels, tolerance=0)


def has_compression_noise(pixels: Array) -> bool:
    """Return whether `pixels` have the ringing of lossy compression, which remains when a JPEG is saved as PNG."""
    brightness = pixels[..., 0]
    if not 2 * JPEG_NOISE < brightness.max() <= WHITE:
        return False
    if len(find_unique_values(brightness)) <= 2 * MIN_NOISE_LEVEL_COUNT:
        return False
    minima = _reduce_neighborhood(brightness, np.minimum)
    maxima = _reduce_neighborhood(brightness, np.maximum)
    is_faint_peak = (brightness == maxima) & (brightness <= JPEG_NOISE)
    return len(np.setdiff1d(brightness[is_faint_peak], brightness[minima == maxima])) >= MIN_NOISE_LEVEL_COUNT


def find_foreground(brightness: Array, is_lossy: bool = False) -> Array:
    """Return where (height, width) `brightness` has any level above the background's, without noise and blur."""
    if is_lossy and brightness.max() > JPEG_NOISE:
        minima = _reduce_neighborhood(brightness, np.minimum)
        is_plateau = _reduce_neighborhood(brightness, np.maximum) - minima <= MAX_PLATEAU_RANGE
        background = brightness[is_plateau].min() if is_plateau.any() else 0
        background = background if brightness.max() - background > JPEG_NOISE else 0
        is_interior = _reduce_neighborhood(is_plateau & (minima > background + JPEG_NOISE), np.minimum)
        return brightness > (background + brightness[is_interior].min(initial=brightness.max())) // 2
    levels = remove_antialiasing(brightness[..., None], ())
    return levels > (levels.min() if np.ptp(levels) else 0)
