"""Read the tables of `--labels`, and convert their rows, times and intervals to the ratings of single frames."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from spatialcontext.console import logger
from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.label_table import LABEL_TABLE_SUFFIXES, FrameReference, LabelRow, read_label_table
from spatialcontext.data.formats.label_times import Interval
from spatialcontext.data.formats.spreadsheets import MissingHeaderError
from spatialcontext.data.label_matching import FrameIndex
from spatialcontext.data.media_files import list_files
from spatialcontext.data.video_index import VideoIndex
from spatialcontext.errors import DataError
from spatialcontext.video.timestamps import find_frame_index, find_frame_range, read_frame_times

MAX_INTERVAL_FRAMES = 10_000  # Intervals that cover more frames of recordings are subsampled to about this many.
END_TOLERANCE_SECONDS = 1.0  # A player shows a video's duration rounded to seconds.


class FrameRatings(NamedTuple):
    """The rows of one frame."""

    first_row: LabelRow
    rater_labels: dict[str, list[float]]  # Each rater's value, by label.


def list_label_tables(path: Path) -> list[Path]:
    """Return `path` if it has the suffix of a table, or the tables in it if it is a directory."""
    if path.is_dir():
        return list_files(path, LABEL_TABLE_SUFFIXES)
    return [path] if path.suffix.lower() in LABEL_TABLE_SUFFIXES else []


def _read_table_rows(path: Path, index: FrameIndex, default_video: str | None) -> list[LabelRow]:
    rows = read_label_table(path, index.is_video_name)
    if all(row.reference.file or row.reference.video for row in rows):
        return rows
    if not (video := index.videos.find_table_video(path) or default_video):
        raise DataError(
            f"{path} has no column video, and its name is not that of a video in the data. Add the column, or name "
            "the table after its video, as in video01-labels.csv."
        )
    return [row._replace(reference=row.reference._replace(video=video)) for row in rows]


def _read_rows(table_paths: Sequence[Path], index: FrameIndex, default_video: str | None) -> list[LabelRow]:
    rows = []
    errors = []
    for path in table_paths:
        try:
            rows += _read_table_rows(path, index, default_video if len(table_paths) == 1 else None)
        except MissingHeaderError as error:
            errors.append(error)
    if not rows:
        raise errors[0] if errors else DataError(f"{table_paths[0]} has no row below its header.")
    for header_error in errors:
        logger.warning(f"{header_error} It is skipped.")
    return rows


def _convert_phases_to_labels(rows: Sequence[LabelRow]) -> list[LabelRow]:
    """Give each phase a label, which is negative in the rows of the other phases."""
    phases = {normalize_name(row.phase): row.phase for row in rows if row.phase}
    return [
        row._replace(values={title: float(key == normalize_name(row.phase)) for key, title in phases.items()})
        if row.phase
        else row
        for row in rows
    ]


class _IntervalResolver:
    """Converts the intervals of `rows` to frame numbers."""

    def __init__(self, rows: Sequence[LabelRow], videos: VideoIndex) -> None:
        self._videos = videos
        self._read_frame_times = cache(read_frame_times)
        self._starts = {(row.reference, row.rater, row.interval.start) for row in rows if row.interval}

    def _resolve_frame_numbers(self, row: LabelRow, interval: Interval) -> Sequence[int]:
        """The last frame is included, unless the rater's next interval starts with it."""
        is_end_shared = interval.start < interval.end and (row.reference, row.rater, interval.end) in self._starts
        numbers = range(int(interval.start), int(interval.end) + (not is_end_shared))
        video = row.reference.video or ""
        if self._videos.find_recording(video):
            return numbers
        images = self._videos.find_images(video)
        return sorted(number for number in images if number in numbers) if images else [numbers[0]]

    def _resolve_times(self, row: LabelRow, interval: Interval) -> Sequence[int]:
        video = row.reference.video or ""
        location = f"Line {row.line} of {row.table_path}"
        if not (path := self._videos.find_recording(video)):
            if self._videos.find_images(video):
                raise DataError(
                    f"{location} gives a time in {video}, of which the data has only images. Add its video file, or "
                    "give frame numbers."
                )
            return [0]  # It is reported as a frame that was not found.
        times = self._read_frame_times(path)
        if interval.start > times[-1] + END_TOLERANCE_SECONDS:
            raise DataError(
                f"{location} gives {interval.start:g} s, but {path.name} ends at {times[-1]:.1f} s. Write times from "
                "the start of that file, as seconds, MM:SS or HH:MM:SS."
            )
        return find_frame_range(times, interval.start, interval.end) or [find_frame_index(times, interval.start)]

    def resolve_row(self, row: LabelRow) -> Sequence[int]:
        """Return the frame numbers in the interval of `row`: a range if they are consecutive frames of a recording."""
        if row.interval is None:
            return []
        resolve = self._resolve_frame_numbers if row.interval.is_in_frames else self._resolve_times
        return resolve(row, row.interval)


def _subsample_range(numbers: range, stride: int) -> Sequence[int]:
    """Return the multiples of `stride`, on which overlapping intervals agree, or else the middle of `numbers`."""
    return numbers[-numbers.start % stride :: stride] or [numbers[len(numbers) // 2]]


def _expand_intervals(rows: Sequence[LabelRow], videos: VideoIndex) -> Iterator[tuple[FrameReference, LabelRow]]:
    numbers_by_row = list(map(_IntervalResolver(rows, videos).resolve_row, rows))
    frame_count = sum(len(numbers) for numbers in numbers_by_row if isinstance(numbers, range))
    stride = max(1, math.ceil(frame_count / MAX_INTERVAL_FRAMES))
    if stride > 1:
        logger.info(f"The intervals cover {frame_count:,} frames. One in {stride} is used.")
    for row, numbers in zip(rows, numbers_by_row, strict=True):
        if row.interval is None:
            yield row.reference, row
            continue
        for number in _subsample_range(numbers, stride) if isinstance(numbers, range) else numbers:
            yield row.reference._replace(frame=number, is_from_time=not row.interval.is_in_frames), row


def read_frame_ratings(
    table_paths: Sequence[Path], index: FrameIndex, default_video: str | None = None
) -> dict[FrameReference, FrameRatings]:
    """Read the labels of each frame. Several rows for one frame are from several raters.

    Args:
        table_paths: Of several tables, those without a header are skipped.
        index: Finds the videos that the rows name.
        default_video: The video of a single table that names none.
    """
    rows = _convert_phases_to_labels(_read_rows(table_paths, index, default_video))
    labels_by_key: dict[str, str] = {}
    titles = dict.fromkeys(title for row in rows for title in row.values)
    labels = {title: labels_by_key.setdefault(normalize_name(title), title) for title in titles}
    ratings: dict[FrameReference, FrameRatings] = {}
    named_values: dict[tuple[FrameReference, str, str], float] = {}  # By frame, rater and label.
    for reference, row in _expand_intervals(rows, index.videos):
        if reference not in ratings:
            ratings[reference] = FrameRatings(row, {label: [] for label in labels.values()})
        for title, value in row.values.items():
            if value is None:
                continue
            key = (reference, row.rater.casefold(), labels[title]) if row.rater else None
            if key not in named_values:
                ratings[reference].rater_labels[labels[title]].append(value)
            if key and named_values.setdefault(key, value) != value:
                raise DataError(
                    f"Line {row.line} of {row.table_path} gives rater {row.rater} a conflicting label for {title}. "
                    "Keep one."
                )
    return ratings
