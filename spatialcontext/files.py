"""Size-limited reading, and atomic writing: after a crash, a file or directory has its old or its new content."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from spatialcontext.errors import DataError, LimitError, OutputConflictError
from spatialcontext.limits import MAX_FILE_BYTES

JsonObject = dict[str, Any]

WRITER_LOCK = ".writer.lock"
_TEMPORARY_DIRECTORY = ".spatialcontext-partial"
_IGNORED_NAMES = {_TEMPORARY_DIRECTORY, WRITER_LOCK, ".lock", "lost+found", ".DS_Store", "Thumbs.db", "desktop.ini"}


def validate_file_size(path: Path) -> None:
    """Raise `DataError` if `path` is not a file, and `LimitError` if it is larger than `MAX_FILE_BYTES`."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Check the path.")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise LimitError(
            f"{path} has {size >> 20} MiB; the limit is {MAX_FILE_BYTES >> 20} MiB. Split it into several files."
        )


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    validate_file_size(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start}). Save it again with UTF-8 encoding.") from None


def read_json(path: Path, limit_size: bool = True) -> Any:
    """Parse a JSON file. Set `limit_size=False` only for files that this package wrote."""
    if limit_size:
        validate_file_size(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid UTF-8 JSON: {error}. Export it again.") from None


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _sync_to_disk(path: Path) -> None:
    for file_path in filter(Path.is_file, [path, *path.rglob("*")]):
        with file_path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path, flush: bool = True) -> Iterator[Path]:
    """Yield a temporary path for a file or a new directory, and rename it to `path` on success.

    Args:
        path: The destination.
        flush: Call `fsync` before the rename. That is too slow for thousands of files that can be regenerated.
    """
    create_directory(path.parent)
    temporary_path = path.with_name(f".{path.name}.partial")
    _remove_path(temporary_path)
    try:
        yield temporary_path
        if flush:
            _sync_to_disk(temporary_path)
        temporary_path.replace(path)
    finally:
        _remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically, without translating newlines."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    """Write strict JSON atomically. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of `directory`, except lock files and the metadata of file systems and file managers."""
    return [path for path in directory.iterdir() if path.name not in _IGNORED_NAMES]


def validate_empty_directory(path: Path) -> None:
    """Raise `OutputConflictError` unless `path` is an empty directory or does not exist."""
    if path.exists() and (not path.is_dir() or list_directory(path)):
        raise OutputConflictError(
            f"{path} exists and is not an empty directory. Nothing is overwritten: choose another --out."
        )


def create_directory(path: Path) -> None:
    """Create `path` and its parents. If `path` is a dangling symbolic link, create its target."""
    path.resolve().mkdir(parents=True, exist_ok=True)


@contextmanager
def populate_directory_atomically(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory, and on success move its entries into the empty `directory`.

    `directory` is not replaced, so it may be the working directory, a symbolic link or a mount point.
    """
    validate_empty_directory(directory)
    is_new = not directory.exists()
    create_directory(directory)
    temporary_directory = directory / _TEMPORARY_DIRECTORY
    _remove_path(temporary_directory)
    temporary_directory.mkdir()
    try:
        yield temporary_directory
        for path in sorted(temporary_directory.iterdir()):
            path.rename(directory / path.name)
    finally:
        _remove_path(temporary_directory)
        if is_new and not any(directory.iterdir()):
            directory.resolve().rmdir()
