"""Fingerprints of the images that a checkpoint was trained on, in a form that may leave the hospital.

They are hashes of pixels, which nobody can guess without the image. They hold no id or name, nor any hash of one.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from spatialcontext.data.dataset import Frame, ImageFingerprint
from spatialcontext.data.duplicates import HASH_BYTES, find_near_duplicates, get_distinctive_hashes
from spatialcontext.files import read_json

DIGEST_BYTES = 8


def _encode_hashes(hashes: Sequence[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(hashes))).decode()


def _decode_hashes(text: str, byte_count: int) -> list[bytes]:
    content = base64.b64decode(text)
    return [content[start : start + byte_count] for start in range(0, len(content), byte_count)]


def _truncate_digest(digest: str) -> bytes:
    return bytes.fromhex(digest)[:DIGEST_BYTES]


@dataclass
class TrainingFingerprints:
    """Exact and perceptual hashes of the training images. A checkpoint's config stores them as `lineage`."""

    digests: list[bytes] = field(default_factory=list)
    perceptual_hashes: list[bytes] = field(default_factory=list)
    is_complete: bool = True  # False if some earlier training recorded no fingerprints.

    @classmethod
    def from_json(cls, content: dict[str, Any] | None) -> Self:
        if content is None:
            return cls(is_complete=False)
        digests = _decode_hashes(content["digests"], DIGEST_BYTES)
        return cls(digests, _decode_hashes(content["sketches"], HASH_BYTES), content["complete"])

    @classmethod
    def from_checkpoint(cls, checkpoint: Path) -> Self:
        return cls.from_json(read_json(checkpoint / "config.json").get("lineage"))

    def to_json(self) -> dict[str, Any]:
        return {
            "digests": _encode_hashes(self.digests),
            "sketches": _encode_hashes(self.perceptual_hashes),
            "complete": self.is_complete,
        }

    def merge_frames(self, frames: Sequence[Frame]) -> TrainingFingerprints:
        """Return the fingerprints after further training on `frames`."""
        digests = [_truncate_digest(frame.digest) for frame in frames if frame.fingerprint]
        return self.merge_fingerprints(TrainingFingerprints(digests, list(get_distinctive_hashes(frames).values())))

    def merge_fingerprints(self, other: TrainingFingerprints) -> TrainingFingerprints:
        """Return the fingerprints of a model that depends on the images of both."""
        digests = {*self.digests, *other.digests}
        perceptual_hashes = {*self.perceptual_hashes, *other.perceptual_hashes}
        return TrainingFingerprints(list(digests), list(perceptual_hashes), self.is_complete and other.is_complete)

    @cached_property
    def _digest_set(self) -> set[bytes]:
        return set(self.digests)

    def match_images(self, digests: Sequence[str], fingerprints: Sequence[ImageFingerprint | None]) -> list[bool]:
        """Return whether each image is a training image or a near-duplicate of one.

        A blank image, whose fingerprint is None, never matches.
        """
        hashes = [fingerprint.perceptual_hash for fingerprint in fingerprints if fingerprint]
        matches = find_near_duplicates(hashes, self.perceptual_hashes)
        return [
            fingerprint is not None and (len(next(matches)) > 0 or _truncate_digest(digest) in self._digest_set)
            for digest, fingerprint in zip(digests, fingerprints, strict=True)
        ]

    def find_training_frames(self, frames: Sequence[Frame]) -> list[Frame]:
        """Return those of `frames` that the checkpoint was trained on."""
        flags = self.match_images([frame.digest for frame in frames], [frame.fingerprint for frame in frames])
        return [frame for frame, flag in zip(frames, flags, strict=True) if flag]

    def is_subset_of(self, frames: Sequence[Frame]) -> bool:
        """Return whether every image that the checkpoint was ever trained on is known to be among `frames`."""
        return self.is_complete and self._digest_set <= {_truncate_digest(frame.digest) for frame in frames}
