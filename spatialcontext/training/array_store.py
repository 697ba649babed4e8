"""Arrays of one shape in an anonymous temporary file, so that memory use does not grow with the dataset."""

import math
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from spatialcontext.structures.boxes import Array


class ArrayStore:
    """An append-only list of arrays. The operating system caches the file, and deletes it when the process exits."""

    def __init__(self, shape: tuple[int, ...], dtype: type, directory: Path | None) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.stride = math.prod(shape) * self.dtype.itemsize
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self.length = 0

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.raw.close()

    def append(self, array: Array) -> int:
        """Store `array`, and return its index."""
        self.file.seek(self.length * self.stride)
        self.file.write(np.ascontiguousarray(array, self.dtype).reshape(self.shape).data)
        self.length += 1
        return self.length - 1

    def read(self, indices: Iterable[int]) -> Array:
        """Return the arrays at `indices`, stacked to (index_count, *shape)."""
        indices = list(indices)
        batch = np.empty((len(indices), *self.shape), self.dtype)
        for target, index in zip(batch, indices, strict=True):
            self.file.seek(int(index) * self.stride)
            self.file.readinto(target.reshape(-1).view(np.uint8).data)
        return batch
