"""Decode an image to detect corruption, duplicates and blank frames."""

import hashlib
from typing import NamedTuple

import numpy as np

from spatialcontext.data.dataset import ImageFingerprint
from spatialcontext.data.duplicates import compute_fingerprint
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import ImageSource, get_upright_size, open_image, to_rgb

MAX_BLANK_DEVIATION = 8  # In 8-bit levels, from the first pixel.
MAX_BLACK_LEVEL = 24  # Above 16, which is black in video levels.
MAX_OVERLAY_FRACTION = 0.3  # Of the image.
MAX_CENTER_OVERLAY_FRACTION = 0.1  # Of the central half of its width and height.


class ImageProbe(NamedTuple):
    size: tuple[int, int]  # (width, height) after the EXIF rotation.
    digest: str  # Of the size and the decoded pixels.
    is_blank: bool
    fingerprint: ImageFingerprint | None = None  # None if it is blank or only an overlay, which identify no video.


def _is_overlay_on_black(pixels: Array) -> bool:
    """Return whether the RGB image is black except for a recorder's bar, logo or text."""
    is_lit = pixels.max(2) > MAX_BLACK_LEVEL
    height, width = is_lit.shape
    center = is_lit[height // 4 : height - height // 4, width // 4 : width - width // 4]
    return bool(is_lit.mean() < MAX_OVERLAY_FRACTION and center.mean() < MAX_CENTER_OVERLAY_FRACTION)


def probe_image(source: ImageSource) -> ImageProbe:
    """Decode the whole image, at a reduced resolution if its format allows. Raises `DataError` if it is corrupt."""
    with open_image(source) as image:
        size = get_upright_size(image)
        image.draft("RGB", (256, 144))
        pixels = to_rgb(image)
    sample = pixels[::4, ::4].reshape(-1, 3)
    is_blank = bool(np.abs(sample.astype(np.int16) - sample[0]).max() <= MAX_BLANK_DEVIATION)
    digest = hashlib.sha256(repr(size).encode() + pixels.tobytes()).hexdigest()[:32]
    has_content = not (is_blank or _is_overlay_on_black(pixels[::2, ::2]))
    return ImageProbe(size, digest, is_blank, compute_fingerprint(pixels) if has_content else None)
