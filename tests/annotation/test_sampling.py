from collections import Counter
from pathlib import Path

import numpy as np

from spatialcontext.annotation.sampling import CandidateFrame, allocate_frames, select_frames


def make_candidates(case_key, count):
    """Return one candidate per second, with unrelated perceptual hashes."""
    random = np.random.default_rng(list(case_key.encode()))
    return [
        CandidateFrame(case_key, case_key, time, time, Path(f"{case_key}{time:03}.jpg"), (64, 48), random.bytes(16), 1)
        for time in range(count)
    ]


def test_allocation_counts_annotated_frames():
    assert allocate_frames(["a", "b"], 7, {"a": 3}) == {"a": 2, "b": 5}


def test_exhausted_case_leaves_its_quota_to_others():
    frames = select_frames(make_candidates("a", 2) + make_candidates("b", 20), 8, {}, [])
    assert Counter(frame.case_key for frame in frames) == {"a": 2, "b": 6}


def test_frames_are_spaced_in_time():
    frames = select_frames(make_candidates("a", 41), 4, {}, [])
    assert [frame.time for frame in frames] == [0, 10, 20, 30]


def test_higher_quality_is_preferred():
    candidates = make_candidates("a", 5)
    candidates[3].quality_score = 2
    assert select_frames(candidates, 1, {}, []) == [candidates[3]]


def test_near_duplicates_are_excluded():
    annotated, original, duplicate = make_candidates("a", 3)
    duplicate.perceptual_hash = original.perceptual_hash
    assert select_frames([annotated, original, duplicate], 3, {}, [annotated.perceptual_hash]) == [original]
