"""Aligning the case ids of a dataset with those of an existing run, by the content of their recordings."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.data.case_ids import normalize_video_id
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.digests import compute_recording_digest
from spatialcontext.data.duplicates import mark_duplicates
from spatialcontext.data.media_files import list_files
from spatialcontext.data.recording_cases import infer_recording_cases
from spatialcontext.data.recording_files import is_recording
from spatialcontext.errors import LeakageError
from spatialcontext.video.dicom import read_study_uid


def get_recording_cases(dataset: AnnotatedDataset) -> dict[str, set[str]]:
    """Return the case ids by recording digest. A recording has several only if `--videos` divided its frames."""
    cases = defaultdict(set)
    for frame in dataset.frames:
        if frame.recording_digest and frame.video:
            cases[frame.recording_digest].add(frame.video)
    return {digest: {case_id} for digest, case_id in dataset.recording_cases.items()} | cases


def adopt_case_ids(dataset: AnnotatedDataset, run_dataset: AnnotatedDataset, is_stated: bool) -> None:
    """Rename each case of `dataset` that has a recording of `run_dataset` to the id that it has there.

    `is_stated` says that the user gave the ids. A stated case that spans several of the run's becomes their patient.
    """
    known_cases = get_recording_cases(run_dataset)
    run_ids = set(run_dataset.videos)
    matches: dict[str | None, set[str]] = defaultdict(set)
    run_case_ids: dict[Frame, str] = {}
    for frame in dataset.frames:
        case_ids = known_cases.get(frame.recording_digest or "", set())
        if len(case_ids) > 1 and frame.video not in case_ids:
            raise LeakageError(
                f"The earlier run divides the recording of {frame.name} among several video ids, so no fold holds it "
                "out. Train that run with one id for each case."
            )
        if len(case_ids) == 1 and (not is_stated or case_ids <= run_ids):
            run_case_ids[frame] = min(case_ids)
            matches[frame.video] |= case_ids
    for frame in dataset.frames:
        candidates = matches[frame.video] if frame.video else set()
        if len(candidates) > 1 and (is_stated or frame not in run_case_ids):
            frame.patient = frame.patient or frame.video
        frame.video = run_case_ids.get(frame) or min(candidates, default=frame.video)
    dataset.recording_cases |= {digest: min(case_ids) for digest, case_ids in known_cases.items()}
    if run_case_ids:
        mark_duplicates(dataset.frames)


def _infer_new_recordings(directory: Path, run_dataset: AnnotatedDataset) -> dict[str, str | None]:
    """Return case ids by digest for the recordings in `directory`, as if the run's `pick` had seen them.

    Empty unless all of the run's recordings are there: an unknown file could be a converted copy of a missing one.
    """
    known_cases = {digest: min(case_ids) for digest, case_ids in get_recording_cases(run_dataset).items()}
    if not all(frame.recording_digest for frame in run_dataset.frames):
        return {}
    paths = list(filter(is_recording, list_files(directory)))
    digests = [compute_recording_digest(path) for path in paths]
    if not known_cases.keys() <= set(digests):
        return {}
    names = [path.relative_to(directory).as_posix() for path in paths]
    inferred = infer_recording_cases(names, digests, known_cases, list(map(read_study_uid, paths)))
    return dict(zip(digests, inferred.case_ids, strict=True))


def verify_case_ids(dataset: AnnotatedDataset, run_dataset: AnnotatedDataset, directory: Path | None) -> None:
    """Set `case_status` of the frames whose case is not known to be inside or outside `run_dataset`.

    Call it after `adopt_case_ids`. `directory` holds the data's recordings.
    """
    run_keys = set(map(normalize_video_id, run_dataset.videos))
    new_frames = [
        frame
        for frame in dataset.frames
        if normalize_video_id(frame.video) not in run_keys and frame.recording_digest not in run_dataset.recording_cases
    ]
    has_all_run_ids = run_keys <= set(map(normalize_video_id, dataset.videos))
    has_recordings = any(frame.recording for frame in new_frames)
    inferred_ids = _infer_new_recordings(directory, run_dataset) if directory and has_recordings else {}
    for frame in new_frames:
        if frame.recording is None:
            frame.case_status = "verified" if has_all_run_ids else "unverified"
        elif case_id := inferred_ids.get(frame.recording_digest or ""):
            frame.video = case_id
        else:
            frame.case_status = "unresolved"
    if inferred_ids:
        mark_duplicates(dataset.frames)


def check_case_status(frames: Sequence[Frame], run_path: Path) -> bool:
    """Return whether every case is verified against the run at `run_path`. An unresolved recording is refused."""
    if unresolved := [frame.recording for frame in frames if frame.case_status == "unresolved"]:
        raise LeakageError(
            f"It cannot be established whether {unresolved[0]} is one of the cases of {run_path}: neither its content "
            "nor its id is in that run. Give --videos a table of file and video, with the run's ids (in "
            f"{run_path / 'folds.json'}) for its cases and new ids for other cases."
        )
    if unverified := [frame.video for frame in frames if frame.case_status == "unverified"]:
        logger.warning(
            f"It is unknown whether {run_path} has video {unverified[0]} under another id, so the scores are "
            "not reported as held out. State the ids with --videos."
        )
    return not unverified


def restore_case_ids(dataset: AnnotatedDataset, saved_dataset: AnnotatedDataset) -> None:
    """Give frames from recordings the inferred ids that a started run saved, so that its fingerprint still matches.

    Inferred ids depend on the other files in the directory. The fingerprint still covers the pixels and labels.
    """
    if len(dataset.frames) != len(saved_dataset.frames) or not any(frame.recording for frame in dataset.frames):
        return
    for frame, saved_frame in zip(dataset.frames, saved_dataset.frames, strict=True):
        if frame.recording is None:
            continue
        if frame.video != saved_frame.video or frame.case_status == "unresolved":
            frame.case_status = "unverified"
        frame.name = saved_frame.name
        frame.video = saved_frame.video
    mark_duplicates(dataset.frames)
