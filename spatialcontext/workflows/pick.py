"""`pick`: sample frames for annotation from recordings, optionally with a detector's pre-labels."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spatialcontext.annotation.candidates import extract_candidates, prelabel_candidates
from spatialcontext.annotation.prelabels import FORMAT_WRITERS, AnnotationBatch, write_saved_prelabels
from spatialcontext.annotation.pseudonyms import read_original_cases, validate_key_path
from spatialcontext.annotation.recordings import (
    SourceRecording,
    assign_output_names,
    resolve_recording_cases,
    write_mapping_tables,
)
from spatialcontext.annotation.sampling import CandidateFrame, select_frames
from spatialcontext.console import logger
from spatialcontext.data.case_alignment import get_recording_cases
from spatialcontext.data.case_ids import normalize_video_id
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.recording_files import select_recordings
from spatialcontext.errors import CheckpointError, DataError
from spatialcontext.files import populate_directory_atomically, validate_empty_directory
from spatialcontext.options import PickOptions
from spatialcontext.runs.directory import Run
from spatialcontext.schemas import expand_options
from spatialcontext.workflows.recordings import list_input_files

if TYPE_CHECKING:
    from spatialcontext.inference.detector import DetectionPredictor


def _collect_known_cases(datasets: Sequence[AnnotatedDataset], options: PickOptions) -> dict[str, str]:
    """Return case ids by recording digest, from `datasets`, the run of `options.model` and the pseudonym key."""
    runs = [Run(path) for path in (Path(options.model), Path(options.model).parent)] if options.model else []
    known_cases: dict[str, str] = {}
    for dataset in [*datasets, *(run.read_dataset() for run in runs if run.exists)]:
        known_cases |= {digest: min(ids) for digest, ids in get_recording_cases(dataset).items() if len(ids) == 1}
    return known_cases | (read_original_cases(options.pseudonym_key) if options.pseudonym_key else {})


def _find_recordings(root: Path, datasets: Sequence[AnnotatedDataset], options: PickOptions) -> list[SourceRecording]:
    if not root.exists():
        raise DataError(f"{root} does not exist. Give a recording, or a directory of recordings.")
    paths = select_recordings(root, list_input_files(root)) if root.is_dir() else [root]
    if not paths:
        raise DataError(f"{root} contains no recording.")
    cases = resolve_recording_cases(root, paths, options.videos, _collect_known_cases(datasets, options))
    recordings = assign_output_names(cases, options.pseudonym_key)
    case_count = len({recording.case_key for recording in recordings})
    logger.info(f"Found {len(recordings)} recording(s) of {case_count} case(s). If that is wrong, set --videos.")
    return recordings


def _load_detector(model: str, device: str | None) -> DetectionPredictor:
    from spatialcontext.hardware import log_device, select_device
    from spatialcontext.inference.detector import DetectionPredictor
    from spatialcontext.inference.loading import load_predictor

    detector = load_predictor(model, device=device)
    if not isinstance(detector, DetectionPredictor):
        raise CheckpointError(f"--model must be a detector, and {model} is not.")
    log_device(select_device(device), device, detector.precision)
    if not detector.has_ood_filter:
        logger.info(f"{model} has no out-of-distribution filter, so only their color excludes non-surgical frames.")
    return detector


def _log_summary(frames: Sequence[CandidateFrame], case_count: int, directory: Path, options: PickOptions) -> None:
    if len(frames) < options.count:
        logger.warning(
            f"--count is {options.count}, but only {len(frames)} frames are sharp, in the body and distinct."
        )
    logger.info(f"Wrote {len(frames)} frames of {case_count} case(s) to {directory}.")
    if options.model:
        prelabeled_count = sum(bool(frame.prelabels) for frame in frames)
        logger.info(f"{prelabeled_count} of them have pre-labels, which are used only after a person confirms them.")
    if options.pseudonym_key:
        key_path = options.pseudonym_key.absolute()
        logger.info(f"The case ids are pseudonyms. Their key is {key_path}: keep it, and do not share it.")
    else:
        logger.info(
            "The file names and tables derive from the recordings' paths. If those name patients, use --pseudonym-key."
        )


@expand_options(PickOptions)
def pick(recordings: Path | str, out: Path | str, options: PickOptions) -> dict[str, Any]:
    """Sample `count` frames for annotation, and write them with an annotation tool's import files.

    Args:
        recordings: A video file, or a directory of them.
        out: The output directory, which must be new or empty.

    Returns:
        `frames` and `videos`, the numbers of frames and of their cases, and `files`, the names in `out/images`.
    """
    output_directory = Path(out)
    validate_empty_directory(output_directory)
    if options.pseudonym_key:
        validate_key_path(options.pseudonym_key, output_directory)
    datasets = [load_annotated_dataset(data) for data in options.annotated]
    sources = _find_recordings(Path(recordings), datasets, options)
    annotated_frames = [frame for dataset in datasets for frame in dataset.frames]
    annotated_counts = Counter(normalize_video_id(frame.video) or "" for frame in annotated_frames)
    excluded_hashes = [frame.fingerprint.perceptual_hash for frame in annotated_frames if frame.fingerprint]
    classes = options.classes or list(dict.fromkeys(name for dataset in datasets for name in dataset.classes))
    detector = _load_detector(options.model, options.device) if options.model else None
    if detector:
        classes = list(dict.fromkeys([*detector.classes, *options.classes]))
        for fingerprints in detector.training_fingerprints:
            excluded_hashes += fingerprints.perceptual_hashes

    with populate_directory_atomically(output_directory) as directory:
        image_directory = directory / "images"
        image_directory.mkdir()
        candidates = extract_candidates(sources, options.count, annotated_counts, image_directory)
        if detector:
            candidates = prelabel_candidates(candidates, detector)
        frames = select_frames(candidates, options.count, annotated_counts, excluded_hashes)
        if not frames:
            raise DataError(f"No frame of {recordings} is sharp, in the body and new. Check it, and any --model.")
        for path in set(image_directory.iterdir()) - {frame.path for frame in frames}:
            path.unlink()
        has_masks = not options.boxes and (detector is None or detector.config.outlines)
        batch = AnnotationBatch(frames, classes, has_masks)
        FORMAT_WRITERS[options.format](directory, batch)
        write_saved_prelabels(directory, batch)
        write_mapping_tables(directory, frames, sources)
    case_count = len({frame.case_key for frame in frames})
    _log_summary(frames, case_count, output_directory, options)
    return {"frames": len(frames), "videos": case_count, "files": [frame.path.name for frame in frames]}
