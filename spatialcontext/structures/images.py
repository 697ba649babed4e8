"""Image loading and encoding. Training and prediction share the loader, so both get upright 8-bit RGB pixels."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from os import cpu_count
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from spatialcontext.errors import DataError, LimitError
from spatialcontext.limits import MAX_PIXELS
from spatialcontext.structures.boxes import Array


@runtime_checkable
class StoredImage(Protocol):
    """An encoded image that is not a separate file, such as a row of a `datasets.Dataset`."""

    def read_bytes(self) -> bytes: ...


ImageSource = Path | bytes | StoredImage
ImageInput = str | Path | bytes | Image.Image | Array  # What the public calls accept as an image.

SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)


def _reduce_bit_depth(pixels: Array) -> Array:
    """Convert integer `pixels` to uint8. Their range is that of the smallest sensor bit depth that contains them."""
    pixels = pixels.clip(0, 65535)
    bit_depth = next(depth for depth in SENSOR_BIT_DEPTHS if int(pixels.max()) < 1 << depth)
    if bit_depth > 8 and not ((pixels % 257).any() and (pixels % 16).any()):
        bit_depth = 16  # The values are multiples, so they were already scaled from 8 or 12 bits to 16.
    return (pixels >> (bit_depth - 8)).astype(np.uint8)


def _decode_16_bit_color(image: ImageFile.ImageFile, source: Path | bytes) -> None:
    """If `image` has several 16-bit channels, decode it in place with OpenCV. Pillow drops the low byte of each."""
    if image.mode not in ("RGB", "RGBA") or not any(re.search(";16[BLN]", str(tile.args)) for tile in image.tile):
        return
    import cv2

    encoded = source if isinstance(source, bytes) else source.read_bytes()
    pixels = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError("its 16-bit data is invalid")
    channels = [_reduce_bit_depth(pixels[..., 2::-1])]
    if image.mode == "RGBA":
        channels.append(_reduce_bit_depth(pixels[..., 3:]))
    image.load()
    image.paste(Image.fromarray(np.dstack(channels)))


@contextmanager
def open_image(source: ImageSource | None) -> Iterator[Image.Image]:
    """Open `source` lazily, unless it has 16-bit color. Decoding errors inside the block are raised as `DataError`."""
    if source is None:
        raise DataError("The image is missing.")
    try:
        if not isinstance(source, Path | bytes):
            source = source.read_bytes()
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            _decode_16_bit_color(image, source)
            yield image
    except Image.DecompressionBombError:
        raise LimitError(f"The image has more than {MAX_PIXELS:,} pixels, which is the limit.") from None
    except Image.UnidentifiedImageError:
        raise DataError("The image cannot be decoded: the file is damaged, or is not an image.") from None
    except (OSError, SyntaxError) as error:
        raise DataError(f"The image cannot be decoded ({error}).") from None


def to_rgb(image: Image.Image) -> Array:
    """Apply the EXIF orientation to `image` in place, and return its (height, width, 3) uint8 pixels."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's conversion clips 16-bit grayscale to white.
        image = Image.fromarray(_reduce_bit_depth(np.asarray(image)))
    elif image.mode == "F":
        raise DataError("The image has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def load_rgb(source: ImageSource | None) -> Array:
    """Decode `source` to an upright (height, width, 3) uint8 array."""
    with open_image(source) as image:
        return to_rgb(image)


def as_rgb(image: object) -> Array:
    """Convert an `ImageInput` to a contiguous, writable (height, width, 3) uint8 array. An array may not be copied."""
    if isinstance(image, Image.Image):
        return to_rgb(image.copy())
    if isinstance(image, str | Path | bytes | StoredImage):
        return load_rgb(Path(image) if isinstance(image, str) else image)
    if not isinstance(image, np.ndarray):
        raise DataError(f"Give one frame, as a path, a PIL image or an array, not a {type(image).__name__}.")
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8:
        raise DataError(f"An array must be (height, width, 3) uint8 RGB, not {image.shape} {image.dtype}.")
    return np.require(image, requirements=["C", "W"])


def encode_image(pixels: Array, image_format: str, **save_options: int) -> bytes:
    """Return (height, width, 3) uint8 `pixels` as the content of a file. The other arguments go to `Image.save`."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **save_options)
    return buffer.getvalue()


def get_upright_size(image: Image.Image) -> tuple[int, int]:
    """Return the (width, height) after the EXIF rotation."""
    is_transposed = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if is_transposed else image.size


def map_in_threads[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` in a thread pool, for decoders, which release the GIL. It runs a bounded number of items ahead."""
    worker_count = min(cpu_count() or 1, 8)
    with ThreadPoolExecutor(worker_count) as pool:
        yield from pool.map(function, items, buffersize=4 * worker_count)
