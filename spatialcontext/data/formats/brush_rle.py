"""Decode the bit-packed run-length encoding of Label Studio's brush masks."""

from collections.abc import Sequence

import numpy as np

from spatialcontext.data.formats.field_values import InvalidValueError, Size
from spatialcontext.data.formats.shapes import validate_mask_size
from spatialcontext.structures.boxes import Array


class _BitReader:
    def __init__(self, data: Sequence[int]) -> None:
        self.bits = format(int.from_bytes(bytes(data)), f"0{8 * len(data)}b")
        self.offset = 0

    def read(self, bit_count: int) -> int:
        self.offset += bit_count
        if self.offset > len(self.bits):
            raise InvalidValueError("a brush mask is truncated")
        return int(self.bits[self.offset - bit_count : self.offset], 2)


def decode_brush_rle(rle: Sequence[int], frame_size: Size) -> Array:
    """Return a boolean (height, width) mask from `rle`, the bytes that encode an RGBA image of `frame_size`.

    Each run either repeats one channel value or lists several. The mask is where alpha exceeds half of its maximum.
    """
    width, height = frame_size
    validate_mask_size(width, height)
    reader = _BitReader(rle)
    if reader.read(32) != 4 * width * height:
        raise InvalidValueError(f"a brush mask does not have its frame's size, {width}x{height}")
    value_bit_count = reader.read(5) + 1
    length_bit_counts = [reader.read(4) + 1 for _ in range(4)]
    channels = np.zeros(4 * width * height, np.uint8)
    start = 0
    while start < len(channels):
        is_repeat = reader.read(1)
        length = reader.read(length_bit_counts[reader.read(2)]) + 1
        values = reader.read(value_bit_count) if is_repeat else [reader.read(value_bit_count) for _ in range(length)]
        channels[start : start + length] = values
        start += length
    alpha = channels[3::4].reshape(height, width)
    return alpha > alpha.max() // 2
