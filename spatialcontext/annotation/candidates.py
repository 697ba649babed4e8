"""Extract candidate frames from recordings, and score them by image quality and by a detector's predictions."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from spatialcontext.annotation.recordings import SourceRecording
from spatialcontext.annotation.sampling import CandidateFrame, allocate_frames
from spatialcontext.console import create_progress_bar, logger
from spatialcontext.data.dataset import sample_evenly
from spatialcontext.data.duplicates import compute_fingerprint
from spatialcontext.data.frame_names import format_frame_name
from spatialcontext.errors import DataError
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import load_rgb, map_in_threads
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.frames import VideoFrame, resample_frames

if TYPE_CHECKING:
    from spatialcontext.inference.detector import DetectionPredictor

OVERSAMPLING_FACTOR = 8  # Frames decoded for each one requested.
SHORT_RECORDING_SECONDS = 120  # A shorter recording is fast to decode completely.
ANALYSIS_SIDE = 480  # The longer side at which frames are scored, in pixels.
MIN_LIT_FRACTION = 0.2  # Of the frame. An endoscope's circular image fills about 0.4 of a wide frame.
MIN_TISSUE_FRACTION = 0.5  # Of the lit pixels.
REFERENCE_SHARPNESS_QUANTILE = 0.8  # Of a recording's frames.
MIN_RELATIVE_SHARPNESS = 0.45  # As a fraction of that reference.
BASE_DETECTION_WEIGHT = 0.1  # The weight of a frame without detections. Detecting every class adds 1.


def sample_video_frames(path: Path, frame_count: int, oversampling: int = OVERSAMPLING_FACTOR) -> Iterator[VideoFrame]:
    """Yield up to about `oversampling * frame_count` evenly spaced frames: codec keyframes, if enough exist."""
    source = VideoSource(path)
    header_duration = source.get_duration()
    keyframe_times = source.read_keyframe_times()
    duration = header_duration or max(keyframe_times, default=0) + 1
    is_increasing = keyframe_times == sorted(set(keyframe_times))  # False if the timestamps restart.
    min_keyframe_count = frame_count * (oversampling if duration < SHORT_RECORDING_SECONDS else 1.5)
    sample_count = oversampling * frame_count
    source = VideoSource(path)
    if is_increasing and len(keyframe_times) >= min_keyframe_count:
        yield from source.decode_keyframes(set(sample_evenly(keyframe_times, sample_count)))
    else:
        yield from resample_frames(source.decode_frames(), sample_count / duration)
    if description := source.describe_stereo():
        logger.info(description)


def is_in_body(image: Array) -> bool:
    """Return whether the RGB `image` is mostly red, pink or yellow, unlike a room, a drape or a title card."""
    red, green, blue = image[::4, ::4].reshape(-1, 3).astype(np.float32).T
    is_lit = np.maximum(red, np.maximum(green, blue)) > 30
    is_tissue = is_lit & (red > 1.08 * green) & (red > 0.95 * blue)
    has_tissue_color = is_tissue.sum() >= MIN_TISSUE_FRACTION * is_lit.sum()
    return bool(is_lit.mean() >= MIN_LIT_FRACTION and has_tissue_color and red.std() > 4)


def compute_sharpness(image: Array) -> float:
    """Return the mean absolute Laplacian of the RGB `image`'s center, relative to its brightness."""
    import cv2

    height, width = image.shape[:2]
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    center = gray[height // 6 : height - height // 6, width // 4 : width - width // 4]
    edges = np.abs(cv2.Laplacian(cv2.GaussianBlur(center.astype(np.float32), (0, 0), 0.8), cv2.CV_32F))
    edges = np.minimum(edges, np.quantile(edges, 0.95))  # The strongest edges are specular highlights.
    return float(edges.mean() / (center.mean() + 20))


def select_sharp_candidates(candidates: Sequence[CandidateFrame]) -> list[CandidateFrame]:
    """Score the `candidates` of one recording by their relative sharpness, and return those that are not blurred."""
    reference = np.quantile([candidate.sharpness for candidate in candidates] or [0], REFERENCE_SHARPNESS_QUANTILE)
    for candidate in candidates:
        candidate.quality_score = min(1.0, candidate.sharpness / max(float(reference), 1e-9))
    return [candidate for candidate in candidates if candidate.quality_score >= MIN_RELATIVE_SHARPNESS]


def _extract_from_recording(
    recording: SourceRecording, frame_count: int, oversampling: int, directory: Path
) -> list[CandidateFrame]:
    """Save the sampled in-body frames in `directory`, and return the sharp ones, scored by relative sharpness."""
    candidates = []
    for frame in sample_video_frames(recording.path, frame_count, oversampling):
        thumbnail = frame.to_rgb(ANALYSIS_SIDE)
        if not is_in_body(thumbnail):
            continue
        image = Image.fromarray(frame.to_rgb())
        path = directory / format_frame_name(recording.frame_prefix, frame.time)
        image.save(path, quality=95)
        candidate = CandidateFrame(
            case_key=recording.case_key,
            recording=recording.name,
            time=frame.time,
            case_time=frame.time,
            path=path,
            size=image.size,
            perceptual_hash=compute_fingerprint(thumbnail).perceptual_hash,
            sharpness=compute_sharpness(thumbnail),
        )
        candidates.append(candidate)
    return select_sharp_candidates(candidates)


def _allocate_to_recordings(
    recordings: Sequence[SourceRecording], frame_count: int, annotated_counts: Mapping[str, int]
) -> dict[SourceRecording, int]:
    """Divide each case's quota among its recordings by file size.

    Every case gets at least an equal part of `frame_count`, since other cases may have no usable frames.
    """
    file_sizes = {recording: max(1, recording.path.stat().st_size) for recording in recordings}
    case_sizes = Counter[str]()
    for recording, size in file_sizes.items():
        case_sizes[recording.case_key] += size
    quotas = allocate_frames(list(case_sizes), frame_count, annotated_counts)
    frame_counts = {}
    for recording, size in file_sizes.items():
        case_quota = max(quotas[recording.case_key], frame_count / len(case_sizes))
        frame_counts[recording] = math.ceil(case_quota * size / case_sizes[recording.case_key])
    return frame_counts


def extract_candidates(
    recordings: Sequence[SourceRecording],
    frame_count: int,
    annotated_counts: Mapping[str, int],
    directory: Path,
    oversampling: int = OVERSAMPLING_FACTOR,
) -> list[CandidateFrame]:
    """Return the sharp in-body frames from which `frame_count` can be selected. Unusable recordings are skipped.

    Args:
        annotated_counts: The number of frames that each case already has.
        directory: Receives the images, including those of blurred frames.
        oversampling: The number of frames to decode for each one requested.
    """
    frame_counts = _allocate_to_recordings(recordings, frame_count, annotated_counts)

    def extract_or_return_error(recording: SourceRecording) -> list[CandidateFrame] | DataError:
        try:
            return _extract_from_recording(recording, frame_counts[recording], oversampling, directory)
        except DataError as error:
            return error

    candidates: list[CandidateFrame] = []
    elapsed_by_case: dict[str, float] = {}
    with create_progress_bar("reading", len(recordings), "recording") as bar:
        for recording, result in zip(recordings, map_in_threads(extract_or_return_error, recordings), strict=True):
            if isinstance(result, DataError):
                logger.warning(f"{result} It is skipped.")
            elif not result:
                logger.warning(f"{recording.name} has no sharp frame with the color of tissue. It is skipped.")
            else:
                for candidate in result:
                    candidate.case_time += elapsed_by_case.get(recording.case_key, 0)
                elapsed_by_case[recording.case_key] = result[-1].case_time
                candidates += result
            bar.update()
    return candidates


def _iterate_detections(frames: Sequence[CandidateFrame], detector: DetectionPredictor) -> Iterator[Findings]:
    for images in detector.load_batches(load_rgb, [frame.path for frame in frames]):
        yield from detector.predict_candidates(images)


def prelabel_candidates(candidates: Sequence[CandidateFrame], detector: DetectionPredictor) -> list[CandidateFrame]:
    """Set each candidate's `prelabels`, and weight its quality score by the classes that `detector` finds.

    Returns the candidates that are not out of distribution.
    """
    in_distribution = []
    with create_progress_bar("predicting", len(candidates), "frame") as bar:
        for candidate, detections in zip(candidates, _iterate_detections(candidates, detector), strict=True):
            if not detections.foreign:
                max_scores = np.zeros(len(detector.classes))
                np.maximum.at(max_scores, detections.labels, detections.scores)
                class_coverage = np.minimum(1, max_scores / detector.thresholds).mean()
                candidate.quality_score *= BASE_DETECTION_WEIGHT + class_coverage
                (candidate.prelabels,) = detector.apply_thresholds([detections])
                candidate.prelabels.image = None  # The candidates' pixels would not fit in memory.
                in_distribution.append(candidate)
            bar.update()
    return in_distribution
