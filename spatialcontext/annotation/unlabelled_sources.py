"""The recordings or images that a student learns from, each with its case in the ids of the teacher's run."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from spatialcontext.data.case_alignment import get_recording_cases
from spatialcontext.data.case_ids import (
    VIDEO_ID_HINT,
    CaseAssignment,
    build_recording_frame,
    normalize_video_id,
    resolve_case_ids,
)
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.folds import Folds
from spatialcontext.data.formats.parsed import ParsedFrame
from spatialcontext.data.frame_names import make_slug
from spatialcontext.data.media_files import IMAGE_SUFFIXES
from spatialcontext.errors import LeakageError
from spatialcontext.options import DistillOptions

type CaseKey = tuple[
    str, str
]  # The kind of an identifier ("video", "patient" or "recording"), and its normalized value.


class UnlabelledSource(NamedTuple):
    path: Path
    name: str  # The path relative to the input directory.
    case_id: str  # One of the run's video ids, if the run has that case.
    recording_digest: str | None  # None for an image, unless `pick` sampled it.

    @property
    def is_image(self) -> bool:
        return self.path.suffix.lower() in IMAGE_SUFFIXES


def _normalize_id(value: str) -> str:
    """Recordings' inferred ids are slugs, and stated ones are not."""
    return normalize_video_id(make_slug(normalize_video_id(value) or "")) or ""


def _build_keys(video_id: str | None, patient_id: str | None = None, digest: str | None = None) -> list[CaseKey]:
    values = {"video": video_id and _normalize_id(video_id), "patient": patient_id and _normalize_id(patient_id)}
    return [(kind, value) for kind, value in (values | {"recording": digest}).items() if value]


def _get_id_pattern(video_id: str) -> str:
    return re.sub(r"\d+", "0", _normalize_id(video_id))


def _link_keys(groups: Sequence[Sequence[CaseKey]]) -> DisjointSet:
    links = DisjointSet(key for group in groups for key in group)
    for first, *others in groups:
        for other in others:
            links.merge(first, other)
    return links


def _resolve_ids(root: Path, names: Mapping[Path, str], dataset: AnnotatedDataset, rule: str | None) -> CaseAssignment:
    frames = [
        ParsedFrame(name, root, path)
        if path.suffix.lower() in IMAGE_SUFFIXES
        else build_recording_frame(name, root, path)
        for path, name in names.items()
    ]
    known_cases = {digest: min(ids) for digest, ids in get_recording_cases(dataset).items()}
    cases = resolve_case_ids(frames, rule, dataset.classes, known_cases=known_cases)
    for name, video_id in zip(names.values(), cases.video_ids, strict=True):
        if video_id is None:
            source = "" if cases.source == "none" else f" from {cases.source}"
            raise LeakageError(f"{name} has no case id{source}, so it could be of a held-out case. {VIDEO_ID_HINT}")
    return cases


def _validate_one_fold(name: str, video_ids: Sequence[str], folds: Folds) -> None:
    videos_by_fold = {fold: video for video in video_ids for fold, videos in folds.items() if video in videos}
    if len(videos_by_fold) > 1:
        first, second, *_ = videos_by_fold.values()
        raise LeakageError(
            f"By its id or its content, {name} is of the same case as the videos {first} and {second}, which the run "
            "has in different folds. Correct the ids with --videos, or train the run with one id for each case."
        )


class _CaseLinks:
    """Links sources to each other and to the cases of `dataset`, by video id, patient id and recording digest."""

    def __init__(self, cases: CaseAssignment, dataset: AnnotatedDataset) -> None:
        recording_cases = [(case_id, digest) for digest, ids in get_recording_cases(dataset).items() for case_id in ids]
        run_keys = [_build_keys(frame.video, frame.patient) for frame in dataset.frames]
        run_keys += [_build_keys(case_id, digest=digest) for case_id, digest in recording_cases]
        known_keys = {key for keys in run_keys for key in keys}
        source_keys = list(map(_build_keys, cases.video_ids, cases.patient_ids, cases.recording_digests, strict=True))
        for keys in source_keys:  # A file may be named after its patient.
            if keys[0] not in known_keys and (patient_key := ("patient", keys[0][1])) in known_keys:
                keys.append(patient_key)
        links = _link_keys(source_keys + run_keys)
        self.source_cases: list[CaseKey] = [links[keys[0]] for keys in source_keys]
        self.labelled_cases: set[CaseKey] = {links[_build_keys(video_id)[0]] for video_id in dataset.videos}
        self.run_ids: dict[CaseKey, list[str]] = {}  # Also of the recordings from which `pick` took no frame.
        for video_id in [*dataset.videos, *(case_id for case_id, _ in recording_cases)]:
            self.run_ids.setdefault(links[_build_keys(video_id)[0]], []).append(video_id)


def _find_uncertain_source(
    cases: CaseAssignment, links: _CaseLinks, dataset: AnnotatedDataset, has_table: bool
) -> tuple[int, str] | None:
    """Return the index of a source that may or may not be of a labelled case, and the reason.

    A new id shows that a case is new only if the sources are known to use the run's ids: a table gives some of them
    those ids, or they include all of the run's cases and the new id has the same form.
    """
    has_patients = any(frame.patient for frame in dataset.frames)
    has_run_ids = has_table and not links.labelled_cases.isdisjoint(links.source_cases)
    has_all_cases = links.labelled_cases <= set(links.source_cases)
    rows = list(zip(links.source_cases, cases.video_ids, cases.patient_ids, strict=True))
    patterns = {_get_id_pattern(video_id or "") for case, video_id, _ in rows if case in links.labelled_cases}
    for index, (case, video_id, patient_id) in enumerate(rows):
        if case in links.labelled_cases:
            continue
        if has_patients and not patient_id:
            return index, "the run groups videos by patient, and it has no patient id"
        if not (
            case in links.run_ids or has_run_ids or (has_all_cases and _get_id_pattern(video_id or "") in patterns)
        ):
            first_ids = ", ".join(dataset.videos[:3])
            return index, f"neither its content nor its id, {video_id}, is in the run, whose first ids are {first_ids}"
    return None


def assign_cases(
    root: Path, paths: Sequence[Path], dataset: AnnotatedDataset, folds: Folds, options: DistillOptions
) -> list[UnlabelledSource]:
    """Give each of `paths` the id of its case in `dataset`, or else an id of its own.

    Args:
        root: The directory that contains `paths`, or the only path.
        dataset: The labelled data of the teacher's run, whose `folds` the student gets.

    Raises:
        LeakageError: The case of a source is uncertain.
    """
    names = [path.relative_to(root).as_posix() if root.is_dir() else path.name for path in paths]
    cases = _resolve_ids(root, dict(zip(paths, names, strict=True)), dataset, options.videos)
    links = _CaseLinks(cases, dataset)
    has_table = Path(options.videos or "").is_file()
    if not options.other_cases and (uncertain := _find_uncertain_source(cases, links, dataset, has_table)):
        index, reason = uncertain
        raise LeakageError(
            f"It cannot be established whether {names[index]} is of a held-out case: {reason}. Give --videos a table "
            "of file, video and any patient, with the run's ids for its cases. If all files without such an id are of "
            "other patients, pass --other-cases."
        )
    case_ids = {case: video_ids[0] for case, video_ids in links.run_ids.items()}
    for case, name in dict(zip(links.source_cases, names, strict=True)).items():
        _validate_one_fold(name, links.run_ids.get(case, []), folds)
    sources = []
    for index, case in enumerate(links.source_cases):
        case_id = case_ids.setdefault(case, cases.video_ids[index] or "")
        sources.append(UnlabelledSource(paths[index], names[index], case_id, cases.recording_digests[index]))
    return sources
