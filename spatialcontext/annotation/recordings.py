"""The recordings that frames are sampled from: their case ids, their names in the output, and the mapping tables."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from spatialcontext.annotation.pseudonyms import CaseRecording, assign_pseudonyms
from spatialcontext.annotation.sampling import CandidateFrame
from spatialcontext.console import logger
from spatialcontext.data import case_mapping
from spatialcontext.data.case_ids import build_recording_frame, normalize_video_id, resolve_case_ids
from spatialcontext.data.digests import DIGEST_PREFIX
from spatialcontext.data.frame_names import build_frame_prefixes, make_slug
from spatialcontext.data.image_probe import probe_image
from spatialcontext.errors import DataError
from spatialcontext.files import write_text
from spatialcontext.visualization.tables import Table, format_number


class SourceRecording(NamedTuple):
    path: Path
    name: str  # The path relative to the input directory.
    frame_prefix: str  # Of its frames' file names.
    digest: str
    public_name: str  # Its name in the output: `name`, or a pseudonym.

    @property
    def case_id(self) -> str:
        return self.frame_prefix.partition("__")[0]

    @property
    def case_key(self) -> str:
        """The normalized `case_id`."""
        return normalize_video_id(self.case_id) or ""


def resolve_recording_cases(
    root: Path, paths: Sequence[Path], rule: str | None, known_cases: dict[str, str]
) -> dict[Path, CaseRecording]:
    """Return the case of each recording, by absolute path. Of identical files, the shortest name is kept.

    Args:
        root: The directory that contains `paths`, or the single recording.
        rule: The value of `--videos`.
        known_cases: Case ids by recording digest.
    """
    names = [path.relative_to(root).as_posix() if root.is_dir() else path.name for path in paths]
    frames = [build_recording_frame(name, root, path) for name, path in zip(names, paths, strict=True)]
    cases = resolve_case_ids(frames, rule, known_cases=known_cases)
    recordings: dict[Path, CaseRecording] = {}
    for path, name, patient_id, video_id, digest in zip(
        paths, names, cases.patient_ids, cases.video_ids, cases.recording_digests, strict=True
    ):
        if not (case_id := patient_id or video_id):
            raise DataError(
                f"{name} has no case id from {cases.source}. Set --videos to `independent` if each file is of a "
                "different patient, to `folder`, to pattern:REGEX, or to a table with the columns file and video."
            )
        recordings[path.absolute()] = CaseRecording(make_slug(case_id), name, digest or "")
    return _remove_duplicates(recordings)


def _remove_duplicates(recordings: dict[Path, CaseRecording]) -> dict[Path, CaseRecording]:
    originals: dict[str, CaseRecording] = {}
    for recording in sorted(recordings.values(), key=lambda recording: len(recording.name)):
        original = originals.setdefault(recording.digest, recording)
        if original is not recording:
            logger.info(f"{recording.name} is identical to {original.name}, and is skipped.")
    return {path: recording for path, recording in recordings.items() if originals[recording.digest] is recording}


def assign_output_names(recordings: Mapping[Path, CaseRecording], key_path: Path | None) -> list[SourceRecording]:
    """Name the recordings after their paths, or by the pseudonyms in `key_path`, to which new cases are added."""
    case_ids, names, digests = zip(*recordings.values(), strict=True)
    if key_path is None:
        prefixes = build_frame_prefixes(case_ids, names)
    else:
        pseudonyms = assign_pseudonyms(key_path, list(recordings.values()))
        prefixes = [f"{make_slug(name)}__{digest[-8:]}" for name, digest in zip(pseudonyms, digests, strict=True)]
    public_names = names if key_path is None else prefixes
    return list(map(SourceRecording, recordings, names, prefixes, digests, public_names, strict=True))


def write_mapping_tables(
    output_directory: Path, frames: Sequence[CandidateFrame], recordings: Sequence[SourceRecording]
) -> None:
    """Write `frames.csv` and `recordings.csv`, from which later commands read the case ids."""
    recordings_by_name = {recording.name: recording for recording in recordings}
    frame_rows = []
    for frame in frames:
        recording = recordings_by_name[frame.recording]
        image_digest = DIGEST_PREFIX + probe_image(frame.path).digest
        origin = [recording.case_id, recording.public_name, format_number(frame.time), recording.digest]
        frame_rows.append([frame.path.name, *origin, image_digest])
    recording_rows = sorted([recording.public_name, recording.case_id, recording.digest] for recording in recordings)
    for name, columns, rows in (
        (case_mapping.FRAMES_FILE, case_mapping.FRAME_COLUMNS, frame_rows),
        (case_mapping.RECORDINGS_FILE, case_mapping.RECORDING_COLUMNS, recording_rows),
    ):
        write_text(output_directory / name, Table(name, "", columns, rows).to_csv())
