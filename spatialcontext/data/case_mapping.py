"""Reading `frames.csv` and `recordings.csv`, in which `pick` maps frames and recordings to cases."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spatialcontext.data.digests import DIGEST_PREFIX
from spatialcontext.data.formats.field_values import normalize_id
from spatialcontext.data.formats.parsed import ParsedFrame
from spatialcontext.data.formats.spreadsheets import MissingHeaderError, ParsedTable, read_table
from spatialcontext.data.frame_names import get_picked_stem
from spatialcontext.errors import DataError

FRAMES_FILE = "frames.csv"
RECORDINGS_FILE = "recordings.csv"
FRAME_COLUMNS = ["file", "video", "recording", "time", "recording_digest", "image_digest"]
RECORDING_COLUMNS = ["recording", "video", "recording_digest"]


class MappedFrame(NamedTuple):
    case_id: str
    recording_digest: str | None


@dataclass
class CaseMapping:
    frames: list[MappedFrame | None]  # One for each parsed frame. None if no table lists it.
    recording_cases: dict[str, str] = field(default_factory=dict)  # Case ids by recording digest.


def parse_case_id(cell: str) -> str | None:
    """Parse an id, without the apostrophe that escapes a leading hyphen in a spreadsheet."""
    return normalize_id(cell.removeprefix("'"))


def read_mapping_rows(path: Path, columns: Sequence[str] = ("video", "recordingdigest")) -> ParsedTable:
    """Read a table that has `columns`, which must be filled in every row."""
    rows = read_table(path, lambda row: set(columns) <= row.keys(), f"the columns {', '.join(columns)}")
    for line, row in rows.items():
        if empty_columns := [rows.column_titles[name] for name in columns if not row[name]]:
            raise DataError(f"Line {line} of {path} has no {empty_columns[0]}. Fill it in, or delete the row.")
    return rows


def read_recording_cases(path: Path) -> dict[str, str]:
    """Read case ids by recording digest from `recordings.csv`, `frames.csv` or a pseudonym key."""
    cases: dict[str, str] = {}
    for line, row in read_mapping_rows(path).items():
        case_id = parse_case_id(row["video"]) or ""
        first_case_id = cases.setdefault(row["recordingdigest"].lower(), case_id)
        if first_case_id.casefold() != case_id.casefold():
            raise DataError(f"Line {line} of {path} gives a recording a second video id, {case_id}. Keep one.")
    return cases


def _read_recordings_file(path: Path) -> dict[str, str]:
    """Return nothing unless `path` is beside a `frames.csv` and has the columns that `pick` writes."""
    if not (path.is_file() and path.with_name(FRAMES_FILE).is_file()):
        return {}
    try:
        return read_recording_cases(path)
    except MissingHeaderError:
        return {}


def _read_frames_file(path: Path) -> dict[str, MappedFrame]:
    """Index the rows by file stem and by image digest."""
    try:
        rows = read_mapping_rows(path, ("file", "video", "recording", "time"))
    except MissingHeaderError:  # Another program's table.
        return {}
    frames = {}
    for row in rows.values():
        frame = MappedFrame(parse_case_id(row["video"]) or "", row.get("recordingdigest", "").lower() or None)
        frames[get_picked_stem(row["file"].removeprefix("'")) or row["file"]] = frame
        if image_digest := row.get("imagedigest"):
            frames[image_digest.lower()] = frame
    return frames


def iterate_nearby_directories(frame: ParsedFrame) -> Iterator[Path]:
    """Yield the two directories above the frame's image and the two above its annotation file."""
    for path in (frame.image, frame.annotation_path):
        if isinstance(path, Path):
            yield from path.parents[:2]


def find_case_mapping(frames: Sequence[ParsedFrame], image_digests: Iterable[str]) -> CaseMapping:
    """Look up each frame in the tables near it, by its entry in `image_digests` or else by its file name."""
    mapping = CaseMapping([])
    indexes: dict[Path, dict[str, MappedFrame]] = {}
    has_picked_names = any(get_picked_stem(frame.name) for frame in frames)
    for frame, image_digest in zip(frames, image_digests, strict=True):
        directories = list(iterate_nearby_directories(frame))
        for directory in directories:
            if directory in indexes:
                continue
            indexes[directory] = {}
            recording_cases = _read_recordings_file(directory / RECORDINGS_FILE)
            mapping.recording_cases |= recording_cases
            if (recording_cases or has_picked_names) and (directory / FRAMES_FILE).is_file():
                indexes[directory] = _read_frames_file(directory / FRAMES_FILE)
        keys = (DIGEST_PREFIX + image_digest, get_picked_stem(frame.name) or PurePosixPath(frame.name).name)
        matches = (indexes[directory].get(key) for key in keys for directory in directories)
        mapping.frames.append(next(filter(None, matches), None))
    for index in indexes.values():
        mapping.recording_cases |= {digest: case_id for case_id, digest in index.values() if digest}
    return mapping
