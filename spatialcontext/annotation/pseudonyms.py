"""Random case ids, and the key file that maps them to recordings."""

import secrets
import string
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from spatialcontext.data.case_mapping import parse_case_id, read_mapping_rows
from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.spreadsheets import Row
from spatialcontext.errors import DataError, OptionError
from spatialcontext.files import create_directory, write_text
from spatialcontext.visualization.tables import Table

KEY_COLUMNS = {normalize_name(name): name for name in ("video", "original_video", "recording", "recording_digest")}
PSEUDONYM_LETTER_COUNT = 10


class CaseRecording(NamedTuple):
    case_id: str
    name: str
    digest: str


def validate_key_path(key_path: Path, output_directory: Path) -> None:
    """Raise `OptionError` unless `key_path` is a CSV file outside `output_directory`."""
    if key_path.resolve().is_relative_to(output_directory.resolve()):
        raise OptionError(
            f"--pseudonym-key {key_path} is inside --out, which goes to annotators. Give a path outside it."
        )
    if key_path.suffix.lower() != ".csv" or key_path.is_dir():
        raise OptionError(f"--pseudonym-key must be a .csv file, not {key_path}.")


def _read_key(key_path: Path) -> tuple[list[Row], dict[str, str]]:
    """Return the rows, and the spelling of each column, including those that the user added."""
    if not key_path.exists():
        return [], KEY_COLUMNS
    rows = read_mapping_rows(key_path, list(KEY_COLUMNS))
    return list(rows.values()), rows.column_titles


def read_original_cases(key_path: Path) -> dict[str, str]:
    """Read the original case ids by recording digest. Empty if `key_path` does not exist yet."""
    rows, _ = _read_key(key_path)
    return {row["recordingdigest"].lower(): parse_case_id(row["originalvideo"]) or "" for row in rows}


def _generate_pseudonym() -> str:
    """Return a random id. It has only letters, since `case-12` in a name is parsed as a case number."""
    return "case-" + "".join(secrets.choice(string.ascii_lowercase) for _ in range(PSEUDONYM_LETTER_COUNT))


def assign_pseudonyms(key_path: Path, recordings: Sequence[CaseRecording]) -> list[str]:
    """Return each recording's pseudonym, and add new recordings to the key. Existing rows keep their values."""
    key_path = key_path.resolve()
    create_directory(key_path.parent)
    with FileLock(key_path.with_name(f".{key_path.name}.lock")):
        rows, columns = _read_key(key_path)
        pseudonyms_by_digest = {row["recordingdigest"].lower(): row["video"] for row in rows}
        pseudonyms_by_case = {(parse_case_id(row["originalvideo"]) or "").casefold(): row["video"] for row in rows}
        existing_pseudonyms = defaultdict(set)
        for recording in recordings:
            if recording.digest in pseudonyms_by_digest:
                existing_pseudonyms[recording.case_id].add(pseudonyms_by_digest[recording.digest])
        for case_id, pseudonyms in existing_pseudonyms.items():
            if len(pseudonyms) > 1:
                raise DataError(
                    f"The recordings of {case_id} have several ids in {key_path}: {', '.join(sorted(pseudonyms))}. If "
                    "they are one case, give their rows one `video` value."
                )
            pseudonyms_by_case[case_id.casefold()] = min(pseudonyms)
        saved_count = len(rows)
        for case_id, name, digest in recordings:
            if digest not in pseudonyms_by_digest:
                pseudonyms_by_digest[digest] = pseudonyms_by_case.setdefault(case_id.casefold(), _generate_pseudonym())
                rows.append(dict(zip(KEY_COLUMNS, (pseudonyms_by_digest[digest], case_id, name, digest), strict=True)))
        if len(rows) > saved_count:
            cells = [[row.get(column, "") for column in columns] for row in rows]
            write_text(key_path, Table("key", "", list(columns.values()), cells).to_csv())
    return [pseudonyms_by_digest[recording.digest] for recording in recordings]
