"""Near-duplicate detection with perceptual hashes, which identify an image after resizing or recompression."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image

from spatialcontext.data.dataset import Frame, ImageFingerprint, get_natural_sort_key, get_video_ids
from spatialcontext.structures.boxes import Array

HASH_BYTES = 16
HASH_BITS = 8 * HASH_BYTES
# In bits. Compression and resizing moved the hashes of real frames by up to 6; other videos' were 28 or more away.
MAX_DUPLICATE_DISTANCE = 10
MAX_DUPLICATE_VIDEO_COUNT = 3  # An image in more videos than this is a title card or a test pattern.
MAX_QUERY_COUNT = 10_000
MAX_BATCH_PAIR_COUNT = 4_000_000
_COSINES = np.cos(np.pi * np.outer(np.arange(1, 13), np.arange(32) + 0.5) / 32)


def compute_fingerprint(pixels: Array) -> ImageFingerprint:
    small = np.asarray(Image.fromarray(pixels).resize((32, 32), Image.Resampling.BOX), float)
    frequencies = _COSINES @ small.mean(2) @ _COSINES.T
    return ImageFingerprint(np.packbits(frequencies.ravel()[:HASH_BITS] > 0).tobytes())


def pack_hashes(hashes: Iterable[bytes]) -> Array:
    """Return a uint64 array of shape (hash_count, 2), for `count_differing_bits`."""
    return np.frombuffer(b"".join(hashes), np.uint64).reshape(-1, HASH_BYTES // 8)


def count_differing_bits(packed_hashes: Array, packed_hash: Array) -> Array:
    """Return the Hamming distance of each of the (hash_count, 2) `packed_hashes` from the (2,) `packed_hash`."""
    first_words, second_words = packed_hashes.T
    return np.bitwise_count(first_words ^ packed_hash[0]) + np.bitwise_count(second_words ^ packed_hash[1])


def _unpack_signs(hashes: Sequence[bytes]) -> Array:
    """Return the bits as -1 or 1, of shape (hash_count, HASH_BITS), so that a dot product compares two hashes."""
    bits = np.unpackbits(np.frombuffer(b"".join(hashes), np.uint8)).reshape(-1, HASH_BITS)
    return 2 * bits.astype(np.float32) - 1


def compute_hamming_distances(first: Sequence[bytes], second: Sequence[bytes]) -> Array:
    """Return the number of differing bits for each pair of hashes, of shape (len(first), len(second))."""
    return (HASH_BITS - _unpack_signs(first) @ _unpack_signs(second).T) / 2


def find_near_duplicates(queries: Sequence[bytes], candidates: Sequence[bytes]) -> Iterator[Array]:
    """For each hash in `queries`, yield the indices of the `candidates` within `MAX_DUPLICATE_DISTANCE`."""
    query_signs = _unpack_signs(queries)
    candidate_signs = _unpack_signs(candidates)
    batch_size = max(1, MAX_BATCH_PAIR_COUNT // max(1, len(candidates)))
    for start in range(0, len(queries), batch_size):
        similarities = query_signs[start : start + batch_size] @ candidate_signs.T
        yield from map(np.flatnonzero, similarities >= HASH_BITS - 2 * MAX_DUPLICATE_DISTANCE)


def get_distinctive_hashes(frames: Sequence[Frame]) -> dict[Frame, bytes]:
    """Return each frame's perceptual hash. Empty if all videos have one layout, where equal hashes prove nothing."""
    hashes = {frame: frame.fingerprint.perceptual_hash for frame in frames if frame.fingerprint}
    sample = list(hashes)[:: len(hashes) // 200 + 1]
    videos = np.array([str(frame.video) for frame in sample])
    sample_hashes = [hashes[frame] for frame in sample]
    distances = compute_hamming_distances(sample_hashes, sample_hashes)[videos[:, None] != videos]
    is_uniform = len(distances) > 0 and np.percentile(distances, 60) < 3 * MAX_DUPLICATE_DISTANCE
    return {} if is_uniform else hashes


def _count_videos(frames: Sequence[Frame]) -> int:
    return len({frame.video for frame in frames})


def _find_identical_groups(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Group the frames with equal pixels. An image in many videos links only those that consist mostly of such images.

    These videos are copies of each other, whereas the others share a title card.
    """
    frames_by_digest = defaultdict(list)
    for frame in frames:
        if frame.fingerprint or (frame.digest and len(frame.ground_truth) and not frame.is_blank):
            frames_by_digest[frame.digest].append(frame)
    groups, widespread_groups = [], []
    for group in frames_by_digest.values():
        if _count_videos(group) > MAX_DUPLICATE_VIDEO_COUNT:
            widespread_groups.append(group)
        else:
            groups.append(group)
    frame_counts = Counter(frame.video for frame in frames)
    widespread_counts = Counter(frame.video for group in widespread_groups for frame in group)
    copied_videos = {video for video, count in widespread_counts.items() if 2 * count > frame_counts[video]}
    return groups + [[frame for frame in group if frame.video in copied_videos] for group in widespread_groups]


def _find_duplicate_groups(frames: Sequence[Frame]) -> list[list[Frame]]:
    """Return groups of frames that have the same image and span several videos. Groups may overlap."""
    groups = _find_identical_groups(frames)
    hashes = get_distinctive_hashes(frames)
    candidates = list(hashes)
    queries = list(hashes.values())[:: len(hashes) // MAX_QUERY_COUNT + 1]
    for indices in find_near_duplicates(queries, list(hashes.values())):
        group = [candidates[index] for index in indices]
        if _count_videos(group) <= MAX_DUPLICATE_VIDEO_COUNT:
            groups.append(group)
    return [group for group in groups if _count_videos(group) > 1]


def mark_duplicates(frames: Sequence[Frame]) -> None:
    """Give one `duplicate_group_id` to frames of different videos whose images are equal or near-duplicates.

    The groups depend on the video ids, so call it again after changing those.
    """
    for frame in frames:
        frame.duplicate_group_id = None
    groups = _find_duplicate_groups(frames)
    if not groups:
        return
    from scipy.cluster.hierarchy import DisjointSet  # Slow to import, and most data has no duplicates.

    links = DisjointSet(frame for group in groups for frame in group)
    for first, *others in groups:
        for other in others:
            links.merge(first, other)
    for group_id, subset in enumerate(links.subsets()):
        for frame in subset:
            frame.duplicate_group_id = group_id


def group_linked_videos(frames: Sequence[Frame], by_content: bool = True) -> list[list[str]]:
    """Group the video ids that must share a fold: they have a patient or, with `by_content`, an image in common."""
    from scipy.cluster.hierarchy import DisjointSet

    links = DisjointSet(sorted(get_video_ids(frames), key=get_natural_sort_key))
    first_videos: dict[str | int, str] = {}
    for frame in frames:
        for key in (frame.patient, frame.duplicate_group_id if by_content else None):
            if key is not None and frame.video is not None:
                links.merge(frame.video, first_videos.setdefault(key, frame.video))
    return [sorted(group, key=get_natural_sort_key) for group in links.subsets()]
