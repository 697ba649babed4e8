"""`digests.json` of a run directory: the hashes that identify each frame's image, in the order of `labels.json`."""

from collections.abc import Sequence
from pathlib import Path

from spatialcontext.data.dataset import Frame, ImageFingerprint
from spatialcontext.files import read_json, write_json


def write_digests(path: Path, frames: Sequence[Frame]) -> None:
    """Write the content digest and the perceptual hash of each of `frames` to `path`."""
    entries = [
        {
            "digest": frame.digest,
            "blank": frame.is_blank,
            "sketch": frame.fingerprint and frame.fingerprint.perceptual_hash.hex(),
        }
        for frame in frames
    ]
    write_json(path, entries, indent=None)


def restore_digests(path: Path, frames: Sequence[Frame]) -> None:
    """Set `digest`, `is_blank` and `fingerprint` of each of `frames` from the file at `path`."""
    for frame, entry in zip(frames, read_json(path, limit_size=False), strict=True):
        frame.digest = entry["digest"]
        frame.is_blank = entry["blank"]
        frame.fingerprint = ImageFingerprint(bytes.fromhex(entry["sketch"])) if entry["sketch"] else None
