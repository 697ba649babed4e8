"""Case and patient ids for every command: as the user states them, as `pick` mapped them, or safely inferred."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spatialcontext.data.case_mapping import find_case_mapping, read_recording_cases
from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.digests import compute_recording_digest
from spatialcontext.data.formats.field_values import normalize_id
from spatialcontext.data.formats.parsed import ParsedFrame, RecordingReference
from spatialcontext.data.formats.spreadsheets import (
    IMAGE_COLUMNS,
    PATIENT_COLUMNS,
    VIDEO_COLUMNS,
    MissingHeaderError,
    Row,
    find_column,
    read_table,
)
from spatialcontext.data.frame_names import parse_frame_origin, remove_video_suffix
from spatialcontext.data.path_ids import (
    OptionalIds,
    get_directory_ids,
    get_independent_id,
    infer_video_ids,
    remove_image_suffixes,
)
from spatialcontext.data.recording_cases import infer_recording_cases
from spatialcontext.errors import DataError, OptionError
from spatialcontext.video.dicom import read_study_uid

VIDEO_ID_HINT = (
    "Give them with --videos: field:NAME, folder, pattern:REGEX (its first group is the id), or a table of file and "
    "video. If every frame really is from another patient, pass --videos independent."
)
INDEPENDENT = "independent"


class CaseAssignment(NamedTuple):
    """The lists have one entry for each frame."""

    video_ids: OptionalIds
    patient_ids: OptionalIds
    source: str  # A description of where the ids came from.
    recording_digests: OptionalIds
    recording_cases: dict[str, str]  # Case ids by digest, also of recordings that `pick` listed and took no frame from.


class _Evidence(NamedTuple):
    """A frame with what its content says about its case."""

    frame: ParsedFrame
    recording_digest: str | None
    mapped_id: str | None  # From the `frames.csv` of `pick`.


class _TableEntry(NamedTuple):
    video: str | None = None
    patient: str | None = None


def normalize_video_id(value: object) -> str | None:
    """Return a key that is equal for all spellings of one id: without case, leading zeros and a video suffix."""
    text = normalize_id(value)
    if text and (stem := remove_video_suffix(text)) != text:
        text = normalize_id(stem)
    return text and text.casefold()


def build_recording_frame(name: str, root: Path, path: Path) -> ParsedFrame:
    """Return the stand-in of the whole recording `path` for `resolve_case_ids`. `name` is relative to `root`."""
    return ParsedFrame(remove_video_suffix(name), str(root), None, recording=RecordingReference(name, path))


def _get_field_ids(frames: Sequence[ParsedFrame], field_names: Sequence[str]) -> OptionalIds:
    """Return each frame's value of the first of `field_names` that it has."""
    keys = {key for frame in frames for key in frame.fields if normalize_name(str(key)) in field_names}
    sorted_keys = sorted(keys, key=lambda key: field_names.index(normalize_name(str(key))))
    return [next(filter(None, (normalize_id(frame.fields.get(key)) for key in sorted_keys)), None) for frame in frames]


def _match_pattern_ids(frames: Sequence[ParsedFrame], pattern: str) -> OptionalIds:
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise OptionError(f"--videos pattern:{pattern} is not a regular expression: {error}.") from None
    matches = (regex.search(PurePosixPath(frame.name).name) or regex.search(frame.name) for frame in frames)
    return [match and normalize_id(match[min(1, regex.groups)]) for match in matches]


def _parse_picked_id(name: str) -> str | None:
    origin = parse_frame_origin(name)
    return normalize_id(origin.video) if origin else None


def _get_stated_id(item: _Evidence, field_id: str | None) -> str | None:
    """`pick` copies a frame's id into its name and its annotation file. A correction in `frames.csv` overrides both."""
    stated_id = normalize_id(item.frame.video) or field_id
    if item.mapped_id and stated_id and stated_id == _parse_picked_id(item.frame.name):
        return item.mapped_id
    return stated_id


def _resolve_image_ids(items: Sequence[_Evidence], classes: Collection[str]) -> tuple[OptionalIds, str]:
    """Return the ids and a description of their source, like the next two functions."""
    frames = [item.frame for item in items]
    stated_ids = list(map(_get_stated_id, items, _get_field_ids(frames, VIDEO_COLUMNS), strict=True))
    picked_ids = [item.mapped_id or _parse_picked_id(item.frame.name) for item in items]
    if any(stated_ids):
        return [stated or picked for stated, picked in zip(stated_ids, picked_ids, strict=True)], "the annotations"
    if any(picked_ids):
        other_items = [item for item, video in zip(items, picked_ids, strict=True) if not video]
        other_ids = iter(_resolve_image_ids(other_items, classes)[0] if other_items else ())
        return [video or next(other_ids) for video in picked_ids], "the names that `pick` gave"
    if any(patient_ids := _get_field_ids(frames, PATIENT_COLUMNS)):
        return patient_ids, "the patient field"
    return infer_video_ids([frame.name for frame in frames], classes) or ([None] * len(frames), "none")


def _resolve_recording_ids(items: Sequence[_Evidence], known_cases: Mapping[str, str]) -> tuple[OptionalIds, str]:
    names = [item.frame.recording.name for item in items if item.frame.recording]
    digests = {name: item.recording_digest for name, item in zip(names, items, strict=True)}
    paths = dict(item.frame.recording for item in items if item.frame.recording)
    study_uids = list(map(read_study_uid, paths.values()))
    inferred = infer_recording_cases(list(digests), list(digests.values()), known_cases, study_uids)
    id_by_name = dict(zip(digests, inferred.case_ids, strict=True))
    if all(_get_field_ids([item.frame for item in items], PATIENT_COLUMNS)):
        # The patient id already keeps the parts of a case together, so an ambiguous name can be its own id.
        return [normalize_id(id_by_name[name] or remove_video_suffix(name)) for name in names], "the recordings' paths"
    detail = f", where {inferred.ambiguity}" if inferred.ambiguity else ""
    return [normalize_id(id_by_name[name]) for name in names], f"the recordings' paths{detail}"


def _resolve_default_ids(
    items: Sequence[_Evidence], classes: Collection[str], known_cases: Mapping[str, str]
) -> tuple[OptionalIds, str]:
    """Resolve ids without `--videos`."""
    is_inferred = [item.frame.recording is not None and not item.frame.video for item in items]
    recordings = [item for item, flag in zip(items, is_inferred, strict=True) if flag]
    images = [item for item, flag in zip(items, is_inferred, strict=True) if not flag]
    image_ids, image_source = _resolve_image_ids(images, classes) if images else ([], "")
    recording_ids, recording_source = _resolve_recording_ids(recordings, known_cases) if recordings else ([], "")
    iterators = {False: iter(image_ids), True: iter(recording_ids)}
    source = " and ".join(filter(None, (image_source, recording_source)))
    return [next(iterators[flag]) for flag in is_inferred], source


def _is_table_header(row: Row) -> bool:
    return sum(bool(find_column(row, names)) for names in (IMAGE_COLUMNS, VIDEO_COLUMNS, PATIENT_COLUMNS)) >= 2


def _get_file_key(name: str) -> str:
    return remove_image_suffixes(remove_video_suffix(name.replace("\\", "/"))).casefold()


def _read_table_entries(path: Path) -> tuple[dict[str, _TableEntry], bool]:
    """Return the rows of a `--videos` table, and whether they are keyed by file. If not, they are keyed by video."""
    entries: dict[str, _TableEntry] = {}
    has_file_column = False
    for line, row in read_table(path, _is_table_header, "two of the columns file, video and patient").items():
        file = row.get(find_column(row, IMAGE_COLUMNS) or "")
        video = row.get(find_column(row, VIDEO_COLUMNS) or "")
        patient = row.get(find_column(row, PATIENT_COLUMNS) or "")
        has_file_column = file is not None
        key = normalize_video_id(video) if file is None else _get_file_key(file)
        if not key or "" in (video, patient):
            raise DataError(f"Line {line} of {path} has an empty cell. Fill it in on every row, or delete the row.")
        entry = _TableEntry(normalize_id(video) or normalize_id(patient), normalize_id(patient))
        first_entry = entries.setdefault(key, entry)
        if list(map(normalize_video_id, first_entry)) != list(map(normalize_video_id, entry)):
            raise DataError(f"Line {line} of {path} gives {file or video} a second video or patient. Keep one.")
    return entries, has_file_column


def _match_entries_by_file(frames: Sequence[ParsedFrame], entries: Mapping[str, _TableEntry]) -> list[_TableEntry]:
    """A frame's path and its entry's may differ in leading directories, if the match is unique."""
    keys_by_stem = defaultdict(list)
    for key in entries:
        keys_by_stem[PurePosixPath(key).name].append(key)

    def find_entry(path: str) -> _TableEntry | None:
        name = _get_file_key(path)
        candidates = keys_by_stem[PurePosixPath(name).name]
        keys = [key for key in candidates if f"/{key}".endswith(f"/{name}") or f"/{name}".endswith(f"/{key}")]
        return entries.get(name) or (entries[keys[0]] if len(keys) == 1 else None)

    return [
        (frame.recording and find_entry(frame.recording.name)) or find_entry(frame.name) or _TableEntry()
        for frame in frames
    ]


def _match_entry_by_video(
    frame: ParsedFrame, default_id: str | None, entries: Mapping[str, _TableEntry], path: Path
) -> _TableEntry:
    recording = remove_video_suffix(frame.recording.name) if frame.recording else ""
    names = [name for name in (recording, PurePosixPath(recording).name, default_id) if name]
    for name in names:
        if entry := entries.get(normalize_video_id(name) or ""):
            return _TableEntry(normalize_id(name), entry.patient)
    if names:
        example = next(iter(entries), "nothing")
        raise DataError(f"{path} has no row for video {names[-1]}; its first is for {example}. Use the same ids.")
    return _TableEntry()


def _resolve_table_ids(
    items: Sequence[_Evidence], path: Path, classes: Collection[str], known_cases: Mapping[str, str]
) -> list[_TableEntry]:
    frames = [item.frame for item in items]
    if any(frame.recording for frame in frames):
        with suppress(MissingHeaderError):  # Only the tables that `pick` writes have digests.
            cases = read_recording_cases(path)
            return [_TableEntry(cases.get(item.recording_digest or "")) for item in items]
    entries, has_file_column = _read_table_entries(path)
    if has_file_column:
        return _match_entries_by_file(frames, entries)
    default_ids, _ = _resolve_default_ids(items, classes, known_cases)
    return [
        _match_entry_by_video(frame, default_id, entries, path)
        for frame, default_id in zip(frames, default_ids, strict=True)
    ]


def _unify_spellings(ids: OptionalIds) -> OptionalIds:
    spellings: dict[str | None, str | None] = {}
    return [spellings.setdefault(normalize_video_id(value), value) for value in ids]


def _collect_evidence(
    frames: Sequence[ParsedFrame], image_digests: Sequence[str]
) -> tuple[list[_Evidence], dict[str, str]]:
    """Also return the case ids by recording digest that `pick` wrote near the frames."""
    mapping = find_case_mapping(frames, image_digests or [""] * len(frames))
    compute_digest = cache(compute_recording_digest)
    items = []
    for frame, mapped in zip(frames, mapping.frames, strict=True):
        if frame.recording and frame.recording.path:
            items.append(_Evidence(frame, compute_digest(frame.recording.path), None))
        else:
            items.append(_Evidence(frame, mapped and mapped.recording_digest, mapped and mapped.case_id))
    return items, mapping.recording_cases


def _map_recordings(digests: OptionalIds, video_ids: OptionalIds, mapped_cases: Mapping[str, str]) -> dict[str, str]:
    """Return case ids by digest. A recording without frames follows the other recordings of its mapped case."""
    cases = {digest: video for digest, video in zip(digests, video_ids, strict=True) if digest and video}
    new_ids = {mapped_cases[digest]: video for digest, video in cases.items() if digest in mapped_cases}
    return {digest: new_ids.get(case_id, case_id) for digest, case_id in mapped_cases.items()} | cases


def resolve_case_ids(
    frames: Sequence[ParsedFrame],
    rule: str | Path | None,
    classes: Collection[str] = (),
    image_digests: Sequence[str] = (),
    known_cases: Mapping[str, str] | None = None,
) -> CaseAssignment:
    """Resolve each frame's case and patient id. An id is None where it is ambiguous.

    Args:
        frames: All frames of the dataset, since inferred ids depend on the other names.
        rule: The value of `--videos`.
        classes: Class names, which are never taken for ids.
        image_digests: One for each frame, or none. They identify frames that were renamed after `pick`.
        known_cases: Earlier case ids by recording digest.
    """
    items, mapped_cases = _collect_evidence(frames, image_digests)
    known_cases = {**mapped_cases, **(known_cases or {})}
    patient_ids = _get_field_ids(frames, PATIENT_COLUMNS)
    kind, _, argument = str(rule).partition(":")
    if rule is None:
        video_ids, source = _resolve_default_ids(items, classes, known_cases)
    elif kind == "field":
        video_ids, source = _get_field_ids(frames, [normalize_name(argument)]), f"the field {argument}"
        if not any(video_ids):
            field_names = ", ".join(map(str, frames[0].fields)) or "none"
            raise OptionError(f"No frame has a field {argument!r} for --videos. The frames' fields are: {field_names}.")
    elif kind == "pattern":
        video_ids, source = _match_pattern_ids(frames, argument), "the pattern"
    elif rule == "folder":
        video_ids, source = get_directory_ids([frame.name for frame in frames]), "the folders"
    elif rule == INDEPENDENT:
        video_ids = [get_independent_id(frame.name) for frame in frames]
        source = "nowhere: frames are treated as independent"
    elif Path(rule).is_file():
        entries = _resolve_table_ids(items, Path(rule), classes, known_cases)
        video_ids = [entry.video for entry in entries]
        has_patients = any(entry.patient for entry in entries)
        source = "the table" if has_patients else "the table, which has no patient column"
        patient_ids = [entry.patient or patient for entry, patient in zip(entries, patient_ids, strict=True)]
    else:
        raise OptionError(f"--videos {rule} is neither a file nor a rule. {VIDEO_ID_HINT}")
    video_ids = _unify_spellings(video_ids)
    digests = [item.recording_digest for item in items]
    recording_cases = _map_recordings(digests, video_ids, mapped_cases)
    return CaseAssignment(video_ids, _unify_spellings(patient_ids), source, digests, recording_cases)
