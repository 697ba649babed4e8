"""The output directory of `predict`, which several jobs may write to concurrently, and a later one may resume.

request.json         the model, options and input
recordings.json      each recording's result directory, in order of arrival
image_digests.json   the content digests of the images in `predictions.json`
summary.csv          a row for each recording
NAME/                a recording's results. `summary.json` is written last, and marks it as finished.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from spatialcontext.console import logger
from spatialcontext.data.digests import compute_file_digest
from spatialcontext.errors import OutputConflictError, Refusal
from spatialcontext.files import (
    WRITER_LOCK,
    create_directory,
    list_directory,
    read_json,
    validate_empty_directory,
    write_json,
    write_text,
)
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.visualization.tables import Table, format_number
from spatialcontext.workflows.predict_request import LOCATION_KEY, Request, validate_request
from spatialcontext.workflows.recordings import (
    IMAGE_DIGESTS_FILE,
    MANIFEST_FILE,
    REQUEST_FILE,
    SUMMARY_FILE,
    Recording,
    extend_manifest,
    supersede_results,
)


class Registration(NamedTuple):
    recordings: list[Recording]  # All that were ever registered, in order of arrival.
    late_arrivals: list[Recording]  # Those that no earlier job has listed, if there was one.


@contextmanager
def lock_output(directory: Path) -> Iterator[None]:
    """Acquire the exclusive lock for writing results directly into `directory`, waiting for any other process."""
    create_directory(directory)
    lock = FileLock(directory / WRITER_LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info(f"Waiting for another process that writes to {directory}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_empty_output(directory: Path) -> Iterator[None]:
    """`lock_output` for results that cannot be resumed. A new `directory` that stays empty is removed."""
    is_new = not directory.exists()
    with lock_output(directory):
        validate_empty_directory(directory)
        try:
            yield
        finally:
            if is_new and not list_directory(directory):
                shutil.rmtree(directory.resolve(), ignore_errors=True)


def _read_mapping(path: Path) -> dict[str, str]:
    return read_json(path, limit_size=False) if path.is_file() else {}


def _list_recordings(root: Path, manifest: dict[str, str], output_directory: Path) -> list[Recording]:
    return [
        Recording(name, (root / name).absolute(), output_directory / directory) for name, directory in manifest.items()
    ]


def _compute_image_digests(root: Path, paths: Sequence[Path]) -> dict[str, str]:
    digests = {}
    for path in paths:
        with suppress(Refusal):  # An unreadable image is reported when it is loaded.
            digests[path.relative_to(root).as_posix()] = compute_file_digest(path)
    return digests


def _validate_moved_input(output_directory: Path, source: Path, recordings: Sequence[Recording]) -> None:
    """Refuse a `source` at another path than before, unless its content shows that it is the same input."""
    matches = {
        recording.output_directory: recording.matches_result(result)
        for recording in recordings
        if recording.path.exists() and (result := recording.read_result())
    }
    stored_digests = _read_mapping(output_directory / IMAGE_DIGESTS_FILE)
    digests = _compute_image_digests(source, [source / name for name in stored_digests])
    matches |= {output_directory / "images" / name: digest == stored_digests[name] for name, digest in digests.items()}
    if conflicts := [path for path, is_match in matches.items() if not is_match]:
        raise OutputConflictError(
            f"{conflicts[0]} holds results for a file whose content differs from that in {source}. "
            "Nothing is overwritten: choose another --out."
        )
    if not matches and (stored_digests or any(output_directory.rglob(SUMMARY_FILE))):
        raise OutputConflictError(
            f"{output_directory} holds results for files that are not in {source}. Choose another --out."
        )


def _has_results(output_directory: Path) -> bool:
    return any(not path.name.endswith(".partial") for path in list_directory(output_directory))


def _validate_output(output_directory: Path, can_join: bool) -> None:
    is_occupied = output_directory.exists() and (not output_directory.is_dir() or _has_results(output_directory))
    has_request = (output_directory / REQUEST_FILE).is_file()
    if is_occupied and not (can_join and has_request):
        hint = "add --resume to continue the same input, or choose" if has_request else "choose"
        raise OutputConflictError(
            f"{output_directory} exists and is not an empty directory. Nothing is overwritten: {hint} another --out."
        )


def open_output(
    output_directory: Path, request: Request, source: Path, videos: Sequence[Path], can_join: bool
) -> Registration:
    """Initialize `output_directory`, or join it if `can_join` and it has the same `request`. Registers `videos`.

    `source` is the directory of `videos`, or the only video, whose results then get no subdirectory.
    """
    _validate_output(output_directory, can_join)
    create_directory(output_directory)
    with FileLock(output_directory / ".lock"):
        _validate_output(output_directory, can_join)  # Another process may have initialized it since.
        previous_manifest = _read_mapping(output_directory / MANIFEST_FILE)
        if source.is_dir():
            manifest = extend_manifest(previous_manifest, [path.relative_to(source).as_posix() for path in videos])
            recordings = _list_recordings(source, manifest, output_directory)
        else:
            manifest = {}
            recordings = [Recording(source.name, source, output_directory)]
        request_path = output_directory / REQUEST_FILE
        stored = read_json(request_path) if request_path.is_file() else {}
        validate_request(request, stored, output_directory)
        if stored.get(LOCATION_KEY) != request[LOCATION_KEY]:
            _validate_moved_input(output_directory, source, recordings)
        if stored != request:
            write_json(request_path, request)
        if manifest != previous_manifest:
            write_json(output_directory / MANIFEST_FILE, manifest)
    return Registration(recordings, recordings[len(previous_manifest) :] if previous_manifest else [])


def register_images(output_directory: Path, root: Path, images: Sequence[Path]) -> None:
    """Store the digests of `images`. The previous image results are kept if predicting `images` would lose any."""
    digests = _compute_image_digests(root, images)
    stored_digests = _read_mapping(output_directory / IMAGE_DIGESTS_FILE)
    is_superset = bool(stored_digests) and stored_digests.items() <= digests.items()
    if (output_directory / "predictions.json").exists() and not is_superset:
        manifest = _read_mapping(output_directory / MANIFEST_FILE)
        recording_directories = {output_directory / directory for directory in manifest.values()}
        drawings = [
            path for path in output_directory.glob("images/**/*") if recording_directories.isdisjoint(path.parents)
        ]
        candidates = drawings + [
            output_directory / name for name in ("foreign.json", IMAGE_DIGESTS_FILE, "predictions.json")
        ]
        destination = supersede_results(output_directory, [path for path in candidates if path.is_file()])
        logger.info(f"The images may have changed. Their previous results are now in {destination}.")
    write_json(output_directory / IMAGE_DIGESTS_FILE, digests)


def _read_statistics(root: Path, output_directory: Path) -> dict[str, VideoStatistics | None]:
    """None marks an unfinished recording. A finished one is listed even after its file was removed."""
    statistics: dict[str, VideoStatistics | None] = {}
    for recording in _list_recordings(root, _read_mapping(output_directory / MANIFEST_FILE), output_directory):
        result = recording.read_result()
        if recording.path.exists(follow_symlinks=False):
            statistics[recording.name] = result.statistics if result and recording.matches_result(result) else None
        elif result:
            statistics[recording.name] = result.statistics
    return statistics


def _format_row(
    name: str, statistics: VideoStatistics, classes: Sequence[str], verdict_names: Sequence[str]
) -> list[str]:
    row = [name, f"damaged: {statistics.damage}" if statistics.damage else "done", format_number(statistics.seconds)]
    row += [str(statistics.frames), str(statistics.looks), format_number(statistics.foreign_seconds)]
    for class_name in classes:
        row.append(format_number(statistics.visible_seconds[class_name]))
        row.append(format_number(statistics.first_seen[class_name]) if class_name in statistics.first_seen else "")
    row.append("yes" if statistics.seen_in_training else "")
    for verdict_name in verdict_names:
        time = statistics.reached.get(verdict_name)
        is_known = verdict_name in statistics.reached  # Not after damage, nor in the results of an earlier version.
        row += ["no" * is_known, ""] if time is None else ["yes", format_number(time)]
    return row


def write_summary(output_directory: Path, root: Path, failures: dict[str, str]) -> list[VideoStatistics | None]:
    """Write `summary.csv` for the recordings of all jobs. Returns the statistics of each row, or None if unfinished.

    `failures` has the error message of each failed recording, by name.
    """
    with FileLock(output_directory / ".lock"):
        statistics_by_name = _read_statistics(root, output_directory)
        finished = list(filter(None, statistics_by_name.values()))
        classes = list(finished[0].visible_seconds) if finished else []
        verdict_names = list(dict.fromkeys(name for statistics in finished for name in statistics.reached))
        header = ["recording", "status", "seconds", "frames", "looks", "foreign seconds"]
        header += [f"{name} {column}" for name in classes for column in ("seconds", "first seen")]
        header += ["seen in training"]
        header += [f"{name} {column}" for name in verdict_names for column in ("reached", "reached at")]
        rows = []
        for name, statistics in statistics_by_name.items():
            if statistics:
                rows.append(_format_row(name, statistics, classes, verdict_names))
            else:
                status = f"failed: {failures[name]}" if name in failures else "unfinished"
                rows.append([name, status, *[""] * (len(header) - 2)])
        write_text(output_directory / "summary.csv", Table("summary", "", header, rows).to_csv())
    return list(statistics_by_name.values())
