"""Pairing of a run's frames with the frames of other data that have the same image."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import PurePosixPath

from spatialcontext.data.case_ids import normalize_video_id
from spatialcontext.data.dataset import Frame, get_video_ids
from spatialcontext.data.duplicates import MAX_DUPLICATE_DISTANCE, compute_hamming_distances, get_distinctive_hashes
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.runs.directory import Run
from spatialcontext.runs.migrations import recover_video_fingerprints

FramePairs = dict[Frame, Frame]  # From a run's frame to its counterpart.


def get_frame_key(frame: Frame) -> tuple[str | None, str]:
    """Return the video id and file stem, which a frame keeps from one export to the next."""
    return normalize_video_id(frame.video), PurePosixPath(frame.name).stem


def have_similar_hashes(first: Frame, second: Frame) -> bool:
    """Return whether the perceptual hashes of two frames are those of near-duplicates."""
    if first.fingerprint is None or second.fingerprint is None:
        return False
    distances = compute_hamming_distances([first.fingerprint.perceptual_hash], [second.fingerprint.perceptual_hash])
    return bool(distances[0, 0] <= MAX_DUPLICATE_DISTANCE)


def _pair_by_key(
    frames: Sequence[Frame],
    candidates: Sequence[Frame],
    get_key: Callable[[Frame], Hashable],
    is_match: Callable[[Frame, Frame], bool],
) -> FramePairs:
    """Pair each of `frames` with the one matching candidate that has its key. Each candidate is used once."""
    by_key = defaultdict(list)
    for candidate in candidates:
        by_key[get_key(candidate)].append(candidate)
    pairs = {}
    for frame in frames:
        available = by_key[get_key(frame)]
        matches = [candidate for candidate in available if is_match(frame, candidate)]
        if len(matches) == 1:
            pairs[frame] = matches[0]
            available.remove(matches[0])
    return pairs


class FrameMatcher:
    """Finds the images of `run_frames`, the frames of `run`, among other frames."""

    def __init__(self, run: Run, run_frames: Sequence[Frame]) -> None:
        self.run = run
        self.distinctive_hashes = get_distinctive_hashes(run_frames)

    @cached_property
    def _fingerprints_by_video(self) -> dict[str, TrainingFingerprints]:
        run = self.run
        video_ids = get_video_ids(run.read_dataset().frames)
        return recover_video_fingerprints(run.checkpoints, run.folds, run.settings, video_ids)

    def _is_identical(self, frame: Frame, candidate: Frame) -> bool:
        """Compare the digests or, if one is unknown, the sizes and the checkpoints' training fingerprints."""
        if frame.digest and candidate.digest:
            return frame.digest == candidate.digest
        if (frame.width, frame.height) != (candidate.width, candidate.height):
            return False
        fingerprints = self._fingerprints_by_video.get(frame.video or "")
        if fingerprints is None or candidate.fingerprint is None:
            return True
        return bool(fingerprints.find_training_frames([candidate]))

    def _is_copy(self, frame: Frame, candidate: Frame) -> bool:
        """Return whether `candidate` is identical to `frame`, or a resized or recompressed copy."""
        is_similar = frame in self.distinctive_hashes and have_similar_hashes(frame, candidate)
        return is_similar or self._is_identical(frame, candidate)

    def pair_frames(self, frames: Sequence[Frame], candidates: Sequence[Frame], exact: bool = False) -> FramePairs:
        """Pair `frames` of the run with `candidates`, one to one. Names only break ties among equal images.

        Unless `exact` is set, a resized or recompressed copy with the same `get_frame_key` also matches.
        """
        is_match = self._is_identical if exact else self._is_copy
        passes: list[tuple[Callable[[Frame], Hashable], Callable[[Frame, Frame], bool]]] = [
            (lambda frame: frame.name, self._is_identical),
            (lambda frame: (normalize_video_id(frame.video), frame.name), is_match),
            (get_frame_key, is_match),
            (lambda frame: frame.digest, lambda frame, _: bool(frame.digest) and not frame.is_blank),
        ]
        pairs: FramePairs = {}
        for get_key, matches in passes:
            used = set(pairs.values())
            unpaired = [frame for frame in frames if frame not in pairs]
            unused = [candidate for candidate in candidates if candidate not in used]
            pairs |= _pair_by_key(unpaired, unused, get_key, matches)
        return {frame: pairs[frame] for frame in frames if frame in pairs}
