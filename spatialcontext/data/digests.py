"""Content digests, which identify a file whatever its name, location and timestamps.

There are two, because they answer different questions:

- `compute_file_digest`: is this exactly the file that a result was computed from? It reads every byte, because a
  preallocated, partial copy has the size of the original and can share any sample with it.
- `compute_recording_digest`: which case does this recording belong to? It reads 4 MiB, because `pick` and training ask
  that of every recording in a directory, and a partial copy that matches is of the same case anyway.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from spatialcontext.errors import DataError

DIGEST_PREFIX = "sha-"  # Keeps a spreadsheet from parsing a digest as a number.
# Recording digests are stored in tables and runs, so these must not change.
BLOCK_COUNT = 64
BLOCK_BYTES = 1 << 16


class FileStatus(NamedTuple):
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{path} cannot be read ({error.strerror}).") from None


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the whole file at `path`."""
    with _convert_read_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_recording_digest(path: Path) -> str:
    """Return `DIGEST_PREFIX` and a hash of the file's size and of `BLOCK_COUNT` evenly spaced blocks."""
    with _convert_read_errors(path), path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for index in range(BLOCK_COUNT):
            file.seek(index * max(0, size - BLOCK_BYTES) // (BLOCK_COUNT - 1))
            digest.update(file.read(BLOCK_BYTES))
    return DIGEST_PREFIX + digest.hexdigest()[:32]


def read_file_status(path: Path) -> FileStatus:
    """Return metadata that changes when the file at `path` is written or replaced, even if its mtime is restored."""
    with _convert_read_errors(path):
        status = path.stat()
    return FileStatus(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
