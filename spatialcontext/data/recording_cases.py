"""Case ids of recordings, inferred from their paths and content. Commands call it through `resolve_case_ids`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from spatialcontext.data.frame_names import make_slug, remove_video_suffix

_CASE_PATTERNS = [
    re.compile(rf"(?<![a-z])(?:{words})[ _-]?\d+(?!\d|-\d\d-)", re.I) for words in ("patient", "case|surgery|procedure")
]
_OPERATION_NUMBER = re.compile(r"(?<![a-z])(?:op|operation)[ _-]?\d", re.I)
_PART_TOKEN = (
    r"(?:part|pt|seg|segment|chunk|clip|chapter|day|ch|channel|view)[ _-]?\d+"
    r"|(?:cam|camera)(?:[ _-]?\d+|[ _-]?[a-d])?|(?:left|right)(?:[ _-]?eye)?|(?:copy|kopie|copie|copia)(?: \d+)?"
)
_PART_NAME = re.compile(rf"{_PART_TOKEN}|[lr]", re.I)
_PART_AFFIX = re.compile(
    rf"[ _.-]*(?:(?<![a-z])(?:{_PART_TOKEN})|\(\d+\))$|(?<=\d)[ _-]?[a-dlr]$|^copy of |^(?:left|right)[ _-]+(?=\D)",
    re.I,
)
_FILE_COUNTER = re.compile(r"(?<=\d)_0\d\d$")  # op7_001
_GOPRO_CHAPTER = re.compile(r"^(?:GOPR|G[HXPLS]\d\d)(\d{4})$", re.I)
_RECORDER_NAME = re.compile(r"(?:ch\d|vid|video|mov|clip|rec|part|vts|[\d _.-])*[a-d]?|video_ts", re.I)  # Ch1_001
_CONTAINER_DIRECTORY = re.compile(
    r"videos?|recordings?|films?|clips|movies|raw|data|media|train|val|test"
    r"|dcim|dicom|video_ts|\d{3}(?:gopro|media)",
    re.I,
)
_SITE_DIRECTORY = re.compile(r"(?:site|hospital|clinic|cent(?:er|re)).*", re.I)
_YEAR_DIRECTORY = re.compile(r"(?:19|20)\d\d")
_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)")


class InferredCases(NamedTuple):
    case_ids: list[str | None]  # None where the paths are ambiguous.
    ambiguity: str | None  # Names two recordings that may or may not be one case.


class _ParsedPath(NamedTuple):
    case_path: tuple[str, ...]  # Equal for the recordings of one case. The last element is its name.
    similarity_keys: list[tuple[str, ...]]  # Recordings of different cases that share a key are ambiguous.
    file_key: tuple[str, ...] | None = None  # The directory, if it must not hold different `file_name` values.
    file_name: str = ""


def _remove_part_affixes(name: str) -> str:
    while (shorter := _PART_AFFIX.sub("", name)) != name:
        name = shorter
    return name


def _normalize_stem(stem: str) -> str:
    """Return `stem` without part, eye, camera and copy markers. Empty if it has nothing else."""
    name = _remove_part_affixes(_FILE_COUNTER.sub("", _remove_part_affixes(stem)))
    return "" if _PART_NAME.fullmatch(name) else _GOPRO_CHAPTER.sub(r"GoPro\1", name)


def normalize_case_name(name: str) -> str:
    """Return the case id that one file or directory name gives by itself."""
    stem = remove_video_suffix(name)
    return make_slug(_find_case_number(stem) or _normalize_stem(stem) or stem)


def _find_case_number(path: str) -> str | None:
    return next((match[0] for pattern in _CASE_PATTERNS if (match := pattern.search(path))), None)


def _get_name_root(name: str) -> str:
    """Return what names of one case would share: the text up to the first number, or else the first word."""
    text = re.sub(r"^(?:left|right|[lr])[ _-]?(?=\d)", "", _DATE.sub(r"\1\2\3", name).casefold())
    if match := re.match(r"(\D*)(\d{1,18})", text):
        return re.sub(r"[\W_]", "", match[1]) + str(int(match[2]))
    return re.split(r"[\W_]+", text)[0]


def _parse_path(path: str) -> _ParsedPath:
    *directories, stem = remove_video_suffix(path).split("/")
    sites = tuple(name for name in directories if _SITE_DIRECTORY.fullmatch(name))
    if case_number := _find_case_number(path):
        return _ParsedPath((*sites, case_number), [])
    file_name = _normalize_stem(stem)
    is_recorder_name = bool(_RECORDER_NAME.fullmatch(file_name) or _RECORDER_NAME.fullmatch(stem))
    names = [name for name in directories if not _CONTAINER_DIRECTORY.fullmatch(name)]
    has_part_directory = any(map(_PART_NAME.fullmatch, names))
    names = [_remove_part_affixes(name) or name for name in names if not _PART_NAME.fullmatch(name)]
    # `clips/op1.mp4` is named by the file, but `op7/op7_notes.mp4` by the directory.
    is_numbered_file = bool(_OPERATION_NUMBER.search(file_name))
    while len(names) + is_numbered_file > 1 and (names[0] in sites or _YEAR_DIRECTORY.fullmatch(names[0])):
        names.pop(0)
    if not names:
        if not file_name or (has_part_directory and is_recorder_name):
            return _ParsedPath((*directories, stem), [(*sites, "")])
        return _ParsedPath((*sites, file_name), [(*sites, _get_name_root(file_name))])
    sites = tuple(name for name in sites if name not in names)
    file_name = "" if is_recorder_name else file_name
    for index, name in enumerate(names):
        if _OPERATION_NUMBER.search(name):
            keys = [(*sites, _get_name_root(name))]
            return _ParsedPath((*sites, *names[: index + 1]), keys, tuple(directories), file_name)
    keys = [(*sites, _get_name_root(name)) for name in (names[0], *[file_name] * is_numbered_file)]
    return _ParsedPath((*sites, *names), keys, (*sites, *names), file_name)


def _get_comparison_key(parts: Sequence[str]) -> tuple[str, ...]:
    return tuple(re.sub(r"\d{1,18}", lambda match: str(int(match[0])), make_slug(part).casefold()) for part in parts)


def _name_cases(parsed_paths: Sequence[_ParsedPath]) -> list[str]:
    """Return the last element of each `case_path`, or all of its elements where two cases share the last one."""
    spellings: dict[tuple[str, ...], tuple[str, ...]] = {}
    case_paths = [
        spellings.setdefault(_get_comparison_key(parsed.case_path), parsed.case_path) for parsed in parsed_paths
    ]
    paths_by_name = defaultdict(set)
    for case_path in case_paths:
        paths_by_name[_get_comparison_key(case_path[-1:])].add(case_path)
    return [
        make_slug("_".join(case_path) if len(paths_by_name[_get_comparison_key(case_path[-1:])]) > 1 else case_path[-1])
        for case_path in case_paths
    ]


def _list_ambiguous_groups(parsed_paths: Sequence[_ParsedPath], case_ids: Sequence[str]) -> list[list[int]]:
    """Return groups of indices, each of recordings that may be one case or several."""
    by_similarity = defaultdict(list)
    by_directory = defaultdict(list)
    for index, parsed in enumerate(parsed_paths):
        for key in parsed.similarity_keys:
            by_similarity[key].append(index)
        if parsed.file_key:
            by_directory[parsed.file_key].append(index)
    for key, indices in list(by_similarity.items()):  # `anna2` may be a part of `anna`.
        if (unnumbered := (*key[:-1], key[-1].rstrip("0123456789"))) != key and unnumbered in by_similarity:
            by_similarity[unnumbered] += indices
    groups = [group for group in by_similarity.values() if len({case_ids[index] for index in group}) > 1]
    return groups + [
        group for group in by_directory.values() if len({parsed_paths[index].file_name for index in group}) > 1
    ]


def infer_recording_cases(
    paths: Sequence[str],
    digests: Sequence[str | None],
    known_cases: Mapping[str, str],
    study_uids: Sequence[str | None] = (),
) -> InferredCases:
    """Infer the case id of each of `paths`, which are distinct and relative to one directory.

    A recording whose entry in `digests` is in `known_cases` keeps that id, and passes it to the other parts of its
    case. Recordings with equal digests are one case, and so are those with equal DICOM `study_uids`.
    """
    from scipy.cluster.hierarchy import DisjointSet

    parsed_paths = [_parse_path(PurePosixPath(path).as_posix()) for path in paths]
    names = _name_cases(parsed_paths)
    links = DisjointSet(range(len(paths)))
    first_indices: dict[tuple[str, str], int] = {}
    for index, (name, digest) in enumerate(zip(names, digests, strict=True)):
        links.merge(index, first_indices.setdefault(("name", name), index))
        if digest:
            links.merge(index, first_indices.setdefault(("digest", digest), index))
    for index, study_uid in enumerate(study_uids):
        if study_uid:
            links.merge(index, first_indices.setdefault(("study", study_uid), index))
    known_ids = [known_cases.get(digest or "") for digest in digests]
    case_ids = list(names)
    groups = []
    for subset in map(sorted, links.subsets()):
        candidates = sorted(set(filter(None, (known_ids[index] for index in subset))))
        if len(candidates) > 1:
            groups.append(subset)
        default_id = min(candidates or [names[index] for index in subset], key=len)
        for index in subset:
            case_ids[index] = known_ids[index] or default_id
    groups += _list_ambiguous_groups(parsed_paths, case_ids)
    groups = [group for group in groups if not all(known_ids[index] for index in group)]
    ambiguous = {index for group in groups for index in group if not known_ids[index]}
    resolved = [None if index in ambiguous else case_id for index, case_id in enumerate(case_ids)]
    if not groups:
        return InferredCases(resolved, None)
    first = next(index for index in groups[0] if index in ambiguous)
    others = [index for index in groups[0] if index != first]
    second = next((index for index in others if case_ids[index] != case_ids[first]), others[-1])
    return InferredCases(resolved, f"{paths[first]} and {paths[second]} may be one operation or two")
