"""Tracking of detections across keyframes, temporal smoothing, and interpolation to the frames between them."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from spatialcontext.structures.boxes import Array, box_iou
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.video.optical_flow import OpticalFlow

EMA_TIME_CONSTANT = 0.25  # Seconds, for the moving average of scores, boxes and masks.
HYSTERESIS_RATIO = 0.7  # A visible track stays visible down to this fraction of its threshold.
TRACK_INIT_RATIO = 0.3  # From this fraction of its threshold, a detection is tracked but not yet visible.
MIN_LOST_SCORE = 0.01  # An unmatched track ends at this score, even if its threshold is 0.
MIN_MATCH_IOU = 0.2  # Between a detection and the track that it continues.
MAX_CONTAINED_FRACTION = 0.75  # Two boxes of a class are duplicates if more of the smaller one lies in the other.


@dataclass(frozen=True)
class Track:
    """The state of one tracked structure in one frame."""

    label: int
    score: float
    box: Array  # (4,) normalized xyxy
    mask_logits: Array | None  # At the size of the frame's thumbnail, positive inside the mask.
    track_id: int = -1  # Assigned when the track first becomes visible.
    is_visible: bool = False

    def warp(self, flow: OpticalFlow) -> Track:
        mask_logits = None if self.mask_logits is None else flow.warp(self.mask_logits)
        return replace(self, box=flow.warp_box(self.box), mask_logits=mask_logits)

    def blend(self, other: Track, weight: float) -> Track:
        """Interpolate the box and mask linearly, from this track's at `weight` 0 to those of `other` at 1."""
        mask_logits = None
        if self.mask_logits is not None:
            mask_logits = cv2.addWeighted(self.mask_logits, 1 - weight, other.mask_logits, weight, 0)
        return replace(self, box=self.box + weight * (other.box - self.box), mask_logits=mask_logits)


@dataclass(frozen=True)
class TrackerConfig:
    classes: Sequence[str]
    thresholds: Array  # (class_count,)
    single_instance_labels: Collection[int] = ()  # At most one instance in a frame.
    semantic_labels: Collection[int] = ()  # The box is derived from the mask.
    use_smoothing: bool = True  # If False, keyframes are independent, and tracks only serve the frames between them.
    use_hysteresis: bool = True


def _is_duplicate_box(box: Array, other: Array) -> bool:
    intersection = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2])).clip(min=0).prod()
    smaller_area = min((box[2:] - box[:2]).prod(), (other[2:] - other[:2]).prod())
    return bool(intersection > MAX_CONTAINED_FRACTION * smaller_area)


class Tracker:
    """Matches each keyframe's detections by IoU to the previous tracks, which are warped by optical flow."""

    def __init__(self, config: TrackerConfig) -> None:
        self.config = config
        self.min_scores = TRACK_INIT_RATIO * config.thresholds
        self.tracks: list[Track] = []
        self.track_ids = itertools.count()

    def update(
        self,
        candidates: Findings,
        frame_size: tuple[int, int],
        thumbnail_shape: Sequence[int],
        flow: OpticalFlow | None,
        elapsed_seconds: float,
    ) -> list[Track]:
        """Advance to a keyframe, and return its tracks by descending score.

        Args:
            candidates: The keyframe's detections before thresholding, with `mask_logits` if the model has masks.
            frame_size: The frame's width and height in pixels.
            thumbnail_shape: The height and width at which `flow` is computed.
            flow: From the previous keyframe to this one. None ends all previous tracks.
            elapsed_seconds: Since the previous keyframe.
        """
        previous_tracks = [track.warp(flow) for track in self.tracks] if flow else []
        decay = math.exp(-elapsed_seconds / EMA_TIME_CONSTANT) if flow and self.config.use_smoothing else 0.0
        detections = self._build_tracks(candidates, frame_size, thumbnail_shape)
        matches = self._match_tracks(detections, previous_tracks)
        tracks = []
        for index, detection in enumerate(detections):
            if index in matches:
                previous = previous_tracks[matches[index]]
                score = detection.score + decay * (previous.score - detection.score)
                tracks.append(replace(previous.blend(detection, 1 - decay), score=score))
            else:
                tracks.append(replace(detection, score=detection.score * (1 - decay)))
        for index, previous in enumerate(previous_tracks):
            score = previous.score * decay
            if index not in matches.values() and score > max(self.min_scores[previous.label], MIN_LOST_SCORE):
                tracks.append(replace(previous, score=score))
        self.tracks = [self._update_visibility(track) for track in self._remove_duplicates(tracks)]
        return self.tracks

    def build_findings(self, tracks: Sequence[Track], frame_size: tuple[int, int]) -> Findings:
        """Return the visible `tracks` that are inside a frame of this width and height, with their `mask_logits`."""
        visible = [track for track in tracks if track.is_visible and (track.box[2:] > track.box[:2]).all()]
        return Findings(
            self.config.classes,
            boxes=np.reshape([self._compute_box(track) for track in visible], (-1, 4)) * (frame_size * 2),
            labels=np.array([track.label for track in visible], np.int64),
            scores=np.array([track.score for track in visible]),
            track_ids=np.array([track.track_id for track in visible], int) if self.config.use_smoothing else None,
            mask_logits=[track.mask_logits for track in visible if track.mask_logits is not None],
            source=MODEL_SOURCE,
        )

    def _build_tracks(
        self, candidates: Findings, frame_size: tuple[int, int], thumbnail_shape: Sequence[int]
    ) -> list[Track]:
        candidates = candidates.take(candidates.scores >= self.min_scores[candidates.labels])
        boxes = candidates.boxes / (frame_size * 2)
        resized = [cv2.resize(logits, thumbnail_shape[::-1]) for logits in candidates.mask_logits]
        mask_logits = resized or [None] * len(candidates)
        rows = zip(candidates.labels.tolist(), candidates.scores.tolist(), boxes, mask_logits, strict=True)
        return self._remove_duplicates([Track(*row) for row in rows])

    def _remove_duplicates(self, tracks: Sequence[Track]) -> list[Track]:
        """Sort by descending score, and suppress duplicates. Masks are already disjoint, so they need no box test."""
        kept: list[Track] = []
        for track in sorted(tracks, key=lambda track: -track.score):
            same_class = [other for other in kept if other.label == track.label] if self.config.use_smoothing else []
            if same_class and track.label in self.config.single_instance_labels:
                continue
            if track.mask_logits is None and any(_is_duplicate_box(track.box, other.box) for other in same_class):
                continue
            kept.append(track)
        return kept

    def _match_tracks(self, detections: Sequence[Track], tracks: Sequence[Track]) -> dict[int, int]:
        """Map indices of `detections` to indices of `tracks`. For a single-instance class, any overlap is a match."""
        if not detections or not tracks:
            return {}
        ious = box_iou(np.array([track.box for track in detections]), np.array([track.box for track in tracks]))
        is_single_instance = np.array([track.label in self.config.single_instance_labels for track in detections])
        ious += MIN_MATCH_IOU * is_single_instance[:, None] * (ious > 0)
        ious *= np.equal.outer([track.label for track in detections], [track.label for track in tracks])
        pairs = zip(*linear_sum_assignment(ious, maximize=True), strict=True)
        return {int(row): int(column) for row, column in pairs if ious[row, column] >= MIN_MATCH_IOU}

    def _update_visibility(self, track: Track) -> Track:
        ratio = HYSTERESIS_RATIO if track.is_visible and self.config.use_hysteresis else 1
        is_visible = bool(track.score >= self.config.thresholds[track.label] * ratio)
        track_id = next(self.track_ids) if is_visible and track.track_id < 0 else track.track_id
        return replace(track, is_visible=is_visible, track_id=track_id)

    def _compute_box(self, track: Track) -> Array:
        """Return the normalized box. For a semantic class, it is the bounding box of the mask."""
        if track.mask_logits is None or track.label not in self.config.semantic_labels:
            return track.box
        left, top, width, height = cv2.boundingRect((track.mask_logits > 0).view(np.uint8))
        mask_box = np.divide([left, top, left + width, top + height], track.mask_logits.shape[::-1] * 2)
        return mask_box if width else track.box


def interpolate_tracks(
    near_tracks: Sequence[Track],
    near_flow: OpticalFlow,
    far_tracks: Sequence[Track] = (),
    far_flow: OpticalFlow | None = None,
    far_weight: float = 0.0,
) -> list[Track]:
    """Return the tracks of a frame between two keyframes. The nearer keyframe determines which are visible.

    Args:
        near_tracks: The tracks of the nearer keyframe.
        near_flow: From the nearer keyframe to the frame.
        far_tracks: The tracks of the farther keyframe, if it is known.
        far_flow: From the farther keyframe to the frame.
        far_weight: The farther keyframe's weight in the box and mask of a track that both keyframes have.
    """
    far_tracks_by_id = {track.track_id: track for track in far_tracks}
    tracks = [track.warp(near_flow) for track in near_tracks if track.is_visible]
    for index, track in enumerate(tracks):
        if far_flow and track.track_id in far_tracks_by_id:
            tracks[index] = track.blend(far_tracks_by_id[track.track_id].warp(far_flow), far_weight)
    return tracks
