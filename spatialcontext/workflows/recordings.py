"""The recordings in an input directory of `predict`, and the results of each, which are tied to its content."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock, Timeout

from spatialcontext.console import logger
from spatialcontext.data.digests import FileStatus, compute_file_digest, read_file_status
from spatialcontext.data.media_files import list_files
from spatialcontext.errors import DataError, Refusal
from spatialcontext.files import create_directory, read_json, write_json
from spatialcontext.inference.video.statistics import VideoStatistics

REQUEST_FILE = "request.json"
SUMMARY_FILE = "summary.json"
MANIFEST_FILE = "recordings.json"
IMAGE_DIGESTS_FILE = "image_digests.json"
SUPERSEDED_DIRECTORY = "superseded"
_RESERVED_NAMES = (
    "images",
    REQUEST_FILE,
    MANIFEST_FILE,
    IMAGE_DIGESTS_FILE,
    "summary.csv",
    "predictions.json",
    "foreign.json",
)
_RESULT_PATTERNS = (
    "annotated.mp4", "predictions.jsonl", "timeline.csv", "timeline.png", "best.csv", "best/*.jpg", "probabilities.png",
    "verdicts.csv", SUMMARY_FILE,
)  # fmt: skip


class RecordingResult(NamedTuple):
    """The content of `summary.json`: the statistics, and the identity of the file that they describe."""

    statistics: VideoStatistics
    size: int
    digest: str | None  # None if only `size` was stored.
    file_status: FileStatus | None  # While the file has this status, `digest` need not be computed again.


def supersede_results(directory: Path, paths: Sequence[Path]) -> Path:
    """Move `paths` from `directory` to the first unused `directory/superseded/N`, and return that."""
    candidates = (directory / SUPERSEDED_DIRECTORY / str(number) for number in count(1))
    destination = next(candidate for candidate in candidates if not candidate.exists())
    for path in paths:
        target = destination / path.relative_to(directory)
        create_directory(target.parent)
        path.rename(target)
    return destination


class Recording(NamedTuple):
    """An input video and the directory of its results."""

    name: str  # The path relative to the input directory.
    path: Path
    output_directory: Path

    def read_result(self) -> RecordingResult | None:
        """Return the finished result in `output_directory`, whichever content it describes."""
        if not (self.output_directory / SUMMARY_FILE).is_file():
            return None
        content = read_json(self.output_directory / SUMMARY_FILE)
        size = content.pop("bytes")
        digest = content.pop("sha256", None)
        status = content.pop("file_status", None)
        return RecordingResult(VideoStatistics(**content), size, digest, FileStatus(**status) if status else None)

    def matches_result(self, result: RecordingResult) -> bool:
        """Return whether `result` describes the current content of `path`. False if that is unreadable."""
        try:
            status = read_file_status(self.path)
            if status.size != result.size:
                return False
            if status == result.file_status or result.digest is None:
                return True
            return compute_file_digest(self.path) == result.digest
        except Refusal:
            return False

    def is_up_to_date(self) -> bool:
        """Return whether there is a result, and `path` was not touched since. Reads no content."""
        result = self.read_result()
        return result is not None and self.path.is_file() and result.file_status == read_file_status(self.path)

    def update_result(self, annotate: Callable[[], VideoStatistics]) -> VideoStatistics:
        """Call `annotate`, unless the stored result describes the content of `path`. The caller holds a lock."""
        status = read_file_status(self.path)
        result = self.read_result()
        if result and result.file_status == status:
            return result.statistics
        digest = compute_file_digest(self.path)
        if result and result.size == status.size and result.digest in (None, digest):
            statistics = result.statistics
        else:
            self._clear_results(is_finished=result is not None)
            statistics = annotate()
        final_status = read_file_status(self.path)
        if final_status != status and compute_file_digest(self.path) != digest:
            raise DataError(f"{self.path} changed while it was read. When it is complete, repeat with --resume.")
        identity = {"bytes": status.size, "sha256": digest, "file_status": final_status._asdict()}
        write_json(self.output_directory / SUMMARY_FILE, asdict(statistics) | identity)
        return statistics

    def _clear_results(self, is_finished: bool) -> None:
        paths = [path for pattern in _RESULT_PATTERNS for path in self.output_directory.glob(pattern)]
        if is_finished:
            destination = supersede_results(self.output_directory, paths)
            logger.info(f"The content of {self.name} has changed. Its previous results are now in {destination}.")
        else:
            for path in paths:
                path.unlink()

    @contextmanager
    def try_lock(self) -> Iterator[bool]:
        """Yield whether the lock on `output_directory` was acquired. If not, another process is writing there."""
        create_directory(self.output_directory.parent)
        lock = FileLock(self.output_directory.with_name(f".{self.output_directory.name}.lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()


def _is_inside_output(path: Path, root: Path) -> bool:
    return any((root / parent / REQUEST_FILE).exists() for parent in path.relative_to(root).parents[:-1])


def list_input_files(root: Path) -> list[Path]:
    """List the files under `root`, except those in an output directory of `predict`."""
    return [path for path in list_files(root) if not _is_inside_output(path, root)]


def extend_manifest(manifest: dict[str, str], names: Sequence[str]) -> dict[str, str]:
    """Append the new `names` to `manifest`, which maps each recording to its result directory.

    A directory is named like its file, without the suffix unless that would be ambiguous. Existing entries keep their
    directory and their index, which determines their `--job`.
    """
    paths = [PurePosixPath(name) for name in dict.fromkeys([*manifest, *names])]
    stem_counts = Counter(str(path.with_suffix("")).casefold() for path in paths)
    stem_counts.update({str(parent).casefold() for path in paths for parent in path.parents}.union(_RESERVED_NAMES))
    extended = dict(manifest)
    used_names = {directory.casefold() for directory in manifest.values()}
    for path in paths[len(manifest) :]:
        stem = str(path.with_suffix(""))
        is_nested = str(path.parent).casefold() in used_names
        directory = stem if stem_counts[stem.casefold()] == 1 and not is_nested else str(path)
        while directory.casefold() in used_names:
            directory += "_"
        used_names.add(directory.casefold())
        extended[str(path)] = directory
    return extended
