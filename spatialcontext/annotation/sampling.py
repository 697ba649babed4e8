"""Select frames for annotation: balanced over cases, spaced in time, and without near-duplicates."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spatialcontext.data.duplicates import count_differing_bits, pack_hashes
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings

NEAR_DUPLICATE_BITS = 18  # The maximum Hamming distance between the perceptual hashes of near-duplicates.


@dataclass(eq=False)
class CandidateFrame:
    case_key: str  # The normalized case id.
    recording: str  # The name of its recording.
    time: float  # Seconds into the recording.
    case_time: float  # Seconds into the concatenated recordings of the case.
    path: Path  # The saved image.
    size: tuple[int, int]  # (width, height)
    perceptual_hash: bytes
    sharpness: float
    quality_score: float = 1.0  # Higher is preferred.
    prelabels: Findings | None = None


def allocate_frames(case_keys: Sequence[str], frame_count: int, annotated_counts: Mapping[str, int]) -> Counter[str]:
    """Divide `frame_count` among the cases. Each frame goes to the one with the fewest, counting `annotated_counts`."""
    quotas = Counter[str]()
    for _ in range(frame_count):
        quotas[min(case_keys, key=lambda key: quotas[key] + annotated_counts.get(key, 0))] += 1
    return quotas


def _flag_near_duplicates(packed_hashes: Array, packed_hash: Array) -> Array:
    return count_differing_bits(packed_hashes, packed_hash) <= NEAR_DUPLICATE_BITS


def select_frames(
    candidates: Sequence[CandidateFrame],
    frame_count: int,
    annotated_counts: Mapping[str, int],
    excluded_hashes: Sequence[bytes],
) -> list[CandidateFrame]:
    """Greedily select up to `frame_count` candidates, and return them sorted by file name.

    Each step takes the case with the fewest frames, and its candidate with the highest quality score, which is
    discounted near the frames already selected.

    Args:
        annotated_counts: The number of frames that each case already has.
        excluded_hashes: The perceptual hashes of frames whose near-duplicates must not be selected.
    """
    if not candidates:
        return []
    indices_by_case: dict[str, list[int]] = defaultdict(list)
    for index, candidate in enumerate(candidates):
        indices_by_case[candidate.case_key].append(index)
    pools = {case_key: np.array(indices) for case_key, indices in indices_by_case.items()}
    quotas = allocate_frames(list(pools), frame_count, annotated_counts)
    times = np.array([candidate.case_time for candidate in candidates])
    quality_scores = np.array([candidate.quality_score for candidate in candidates])
    hashes = pack_hashes(candidate.perceptual_hash for candidate in candidates)
    is_available = np.ones(len(candidates), bool)
    for excluded_hash in pack_hashes(excluded_hashes):
        is_available &= ~_flag_near_duplicates(hashes, excluded_hash)

    gaps = np.full(len(candidates), np.inf)  # To the nearest selected frame of the same case, in seconds.
    frame_counts = {case_key: annotated_counts.get(case_key, 0) for case_key in pools}
    selected: list[CandidateFrame] = []
    while frame_counts and len(selected) < frame_count:
        case_key = min(frame_counts, key=frame_counts.__getitem__)
        pool = pools[case_key]
        available = pool[is_available[pool]]
        if not len(available):
            del frame_counts[case_key]
            continue
        target_gap = max(np.ptp(times[pool]) / max(1, quotas[case_key]), 1e-9)
        best = available[np.argmax(quality_scores[available] * np.minimum(1, gaps[available] / target_gap) ** 2)]
        selected.append(candidates[best])
        frame_counts[case_key] += 1
        gaps[pool] = np.minimum(gaps[pool], np.abs(times[pool] - times[best]))
        is_available &= ~_flag_near_duplicates(hashes, hashes[best])
    return sorted(selected, key=lambda frame: frame.path.name)
