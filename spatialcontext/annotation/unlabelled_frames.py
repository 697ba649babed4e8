"""Sample the frames that a teacher labels, with the filters and the selection of `pick`, into a cache."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from PIL import Image

from spatialcontext.annotation.candidates import (
    ANALYSIS_SIDE,
    compute_sharpness,
    extract_candidates,
    is_in_body,
    select_sharp_candidates,
)
from spatialcontext.annotation.recordings import SourceRecording
from spatialcontext.annotation.sampling import CandidateFrame, select_frames
from spatialcontext.annotation.unlabelled_sources import UnlabelledSource
from spatialcontext.console import create_progress_bar, logger
from spatialcontext.data.dataset import UNKNOWN, AnnotatedDataset, Frame, ImageFingerprint, sample_evenly
from spatialcontext.data.duplicates import compute_fingerprint, find_near_duplicates, get_distinctive_hashes
from spatialcontext.data.folds import Folds
from spatialcontext.data.image_probe import probe_image
from spatialcontext.errors import DataError, LeakageError
from spatialcontext.files import create_directory, read_json, write_atomically, write_json
from spatialcontext.schemas import validate_fields
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb, map_in_threads

OVERSAMPLING_FACTOR = 2  # Lower than for `pick`, since a mediocre frame wastes no annotator's time.
MANIFEST_FILE = "frames.json"


@dataclass(frozen=True)
class _SampledFrame:
    """An entry of the manifest."""

    image: str  # The name of a decoded frame beside the manifest, or the absolute path of a source image.
    name: str
    case_id: str
    size: tuple[int, int]  # (width, height)
    digest: str
    perceptual_hash: str  # Hexadecimal. Empty for a blank image.


def compute_sources_digest(sources: Sequence[UnlabelledSource]) -> str:
    """Return a hash of the names, cases and content of `sources`. An image is identified by its size and not read."""
    entries = [(source.name, source.case_id, source.recording_digest, source.path.stat().st_size) for source in sources]
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:16]


def _extract_from_recordings(sources: Sequence[UnlabelledSource], count: int, directory: Path) -> list[CandidateFrame]:
    distinct_sources = {source.recording_digest: source for source in sources}.values()
    case_ids = list(dict.fromkeys(source.case_id for source in sources))
    recordings = [
        SourceRecording(source.path, source.name, f"{case_ids.index(source.case_id)}__{index}", "", source.name)
        for index, source in enumerate(distinct_sources)
    ]
    return extract_candidates(recordings, count, {}, directory, OVERSAMPLING_FACTOR)


def _score_image(source: UnlabelledSource, index: int) -> CandidateFrame | None:
    """Return None for an image that is unreadable or outside the body. Its `index` in the case stands for its time."""
    try:
        image = Image.fromarray(load_rgb(source.path))
    except DataError as error:
        logger.warning(f"{source.name}: {error} It is skipped.")
        return None
    size = image.size
    image.thumbnail((ANALYSIS_SIDE, ANALYSIS_SIDE))
    thumbnail = np.asarray(image)
    if not is_in_body(thumbnail):
        return None
    return CandidateFrame(
        case_key=source.case_id,
        recording=source.name,
        time=index,
        case_time=index,
        path=source.path.absolute(),
        size=size,
        perceptual_hash=compute_fingerprint(thumbnail).perceptual_hash,
        sharpness=compute_sharpness(thumbnail),
    )


def _extract_from_images(sources: Sequence[UnlabelledSource], count: int) -> list[CandidateFrame]:
    sources_by_case = defaultdict(list)
    for source in sources:
        sources_by_case[source.case_id].append(source)
    max_count = OVERSAMPLING_FACTOR * math.ceil(count / len(sources_by_case))
    candidates = []
    with create_progress_bar("reading", len(sources_by_case), "case") as progress_bar:
        for case_sources in sources_by_case.values():
            sample = enumerate(sample_evenly(case_sources, max_count))
            scored = map_in_threads(lambda item: _score_image(item[1], item[0]), sample)
            candidates += select_sharp_candidates(list(filter(None, scored)))
            progress_bar.update()
    return candidates


def _describe_candidate(candidate: CandidateFrame, source: UnlabelledSource) -> _SampledFrame:
    probe = probe_image(candidate.path)
    return _SampledFrame(
        image=str(candidate.path) if source.is_image else candidate.path.name,
        name=source.name if source.is_image else f"{source.name} at {candidate.time:.1f} s",
        case_id=source.case_id,
        size=probe.size,
        digest=probe.digest,
        perceptual_hash=probe.fingerprint.perceptual_hash.hex() if probe.fingerprint else "",
    )


def _validate_content(frames: Sequence[_SampledFrame], dataset: AnnotatedDataset, folds: Folds) -> None:
    """Raise `LeakageError` if one of `frames` repeats a labelled frame of a fold that its case is not in."""
    fold_by_video = {video: fold for fold, videos in folds.items() for video in videos}
    frames = [frame for frame in frames if frame.perceptual_hash]
    labelled_hashes = get_distinctive_hashes(dataset.frames)
    hashed_frames = list(labelled_hashes)
    frames_by_digest = {frame.digest: [frame] for frame in dataset.frames}
    hashes = [bytes.fromhex(frame.perceptual_hash) for frame in frames]
    for frame, indices in zip(frames, find_near_duplicates(hashes, list(labelled_hashes.values())), strict=True):
        for match in frames_by_digest.get(frame.digest) or [hashed_frames[index] for index in indices]:
            if match.video in fold_by_video and fold_by_video[match.video] != fold_by_video.get(frame.case_id):
                raise LeakageError(
                    f"{frame.name} has the case id {frame.case_id}, but the image of the labelled frame {match.name}, "
                    f"which is of video {match.video}. Give it that id with --videos, or leave it out."
                )


def _write_sample(
    sources: Sequence[UnlabelledSource], count: int, dataset: AnnotatedDataset, folds: Folds, directory: Path
) -> None:
    directory.mkdir()
    if sources[0].is_image:
        candidates = _extract_from_images(sources, count)
    else:
        candidates = _extract_from_recordings(sources, count, directory)
    sources_by_name = {source.name: source for source in sources}
    entries = list(
        map_in_threads(lambda frame: _describe_candidate(frame, sources_by_name[frame.recording]), candidates)
    )
    _validate_content(entries, dataset, folds)
    labelled_hashes = list(get_distinctive_hashes(dataset.frames).values())
    selected = set(select_frames(candidates, count, {}, labelled_hashes))
    if not selected:
        raise DataError("No unlabelled frame is sharp, in the body, and different from the labelled frames.")
    for path in set(directory.iterdir()) - {frame.path for frame in selected}:
        path.unlink()
    pairs = zip(candidates, entries, strict=True)
    write_json(directory / MANIFEST_FILE, [asdict(entry) for frame, entry in pairs if frame in selected], indent=None)


def _build_frame(entry: _SampledFrame, directory: Path, classes: list[str]) -> Frame:
    return Frame(
        id=entry.digest,
        name=entry.name,
        image=directory / entry.image,
        width=entry.size[0],
        height=entry.size[1],
        ground_truth=Findings(classes, source=MODEL_SOURCE),
        presence=np.full(len(classes), UNKNOWN, np.int8),
        video=entry.case_id,
        digest=entry.digest,
        fingerprint=ImageFingerprint(bytes.fromhex(entry.perceptual_hash)) if entry.perceptual_hash else None,
    )


def sample_unlabelled_frames(
    sources: Sequence[UnlabelledSource], count: int, dataset: AnnotatedDataset, folds: Folds, cache_directory: Path
) -> list[Frame]:
    """Return up to `count` frames without labels. They are sampled only if `cache_directory` does not have them.

    Args:
        sources: Only recordings, or only images.
        dataset: The labelled frames, whose near-duplicates are left out.
        folds: The folds of `dataset`.

    Raises:
        LeakageError: A frame's content contradicts its case id.
    """
    labelled_frames = [(frame.digest, frame.video) for frame in dataset.frames]
    key = (compute_sources_digest(sources), sources[0].path.absolute(), count, labelled_frames, folds)
    directory = cache_directory / f"unlabelled-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    create_directory(cache_directory)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            with write_atomically(directory, flush=False) as temporary_directory:
                _write_sample(sources, count, dataset, folds, temporary_directory)
    manifest_path = directory / MANIFEST_FILE
    entries = validate_fields(list[_SampledFrame], read_json(manifest_path), str(manifest_path), DataError)
    return [_build_frame(entry, directory, dataset.classes) for entry in entries]
