"""An on-disk cache of arrays, which all folds, seeds, methods and jobs share."""

import hashlib
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch

from spatialcontext.files import create_directory
from spatialcontext.structures.boxes import Array


def compute_cache_key(tensors: Iterable[torch.Tensor], *settings: object) -> str:
    """Return a hash of the weights and settings that the cached arrays depend on."""
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()[:16]


class ArrayCache:
    """A directory with one `.npy` file for each key. Several processes can use it concurrently."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key}.npy"

    def __contains__(self, key: str) -> bool:
        """Return False if the file of `key` is missing or truncated."""
        try:
            np.load(self._get_path(key), mmap_mode="r")
        except FileNotFoundError, ValueError, EOFError:
            return False
        return True

    def __getitem__(self, key: str) -> Array:
        return np.load(self._get_path(key))

    def __setitem__(self, key: str, array: Array) -> None:
        create_directory(self.directory)
        temporary_path = self._get_path(f".{uuid.uuid4().hex}")  # Another job may be writing the same key.
        try:
            np.save(temporary_path, array)
            temporary_path.replace(self._get_path(key))
        finally:
            temporary_path.unlink(missing_ok=True)

    def get_or_compute(self, key: str, compute: Callable[[], Array]) -> Array:
        """Return the cached array, or compute and store it."""
        if key in self:
            return self[key]
        self[key] = array = compute()
        return array
