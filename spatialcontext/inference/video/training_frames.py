"""Matching video frames against a model's training frames, by perceptual hash."""

from collections.abc import Sequence

import numpy as np

from spatialcontext.data import duplicates
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.video.frames import VideoFrame

THUMBNAIL_SIDE = 256
MAX_BLANK_RANGE = 8  # Gray levels. The perceptual hash of a uniform frame is rounding noise.


class TrainingFrameIndex:
    """The training frames' perceptual hashes, packed once so that a query costs one XOR and bit count for each."""

    def __init__(self, training_fingerprints: Sequence[TrainingFingerprints]) -> None:
        self.hashes = duplicates.pack_hashes(set().union(*(item.perceptual_hashes for item in training_fingerprints)))

    def contains_frame(self, frame: VideoFrame) -> bool:
        if not len(self.hashes):
            return False
        thumbnail = frame.to_rgb(THUMBNAIL_SIDE)
        (query,) = duplicates.pack_hashes([duplicates.compute_fingerprint(thumbnail).perceptual_hash])
        if duplicates.count_differing_bits(self.hashes, query).min() > duplicates.MAX_DUPLICATE_DISTANCE:
            return False
        return bool(np.ptp(thumbnail, axis=(0, 1)).max() > MAX_BLANK_RANGE)
