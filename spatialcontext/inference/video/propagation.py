"""Propagation of the predictions at keyframes to every frame of a video."""

from collections.abc import Iterator
from typing import NamedTuple

from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.inference.mask_upsampling import upsample_masks
from spatialcontext.inference.pipelines import FramePrediction, Pipeline
from spatialcontext.inference.preprocessing import CPU
from spatialcontext.options import PredictOptions
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.video.keyframes import ScheduledFrame
from spatialcontext.video.optical_flow import OpticalFlow
from spatialcontext.video.tracking import Track, Tracker, TrackerConfig, interpolate_tracks


class PredictedFrame(NamedTuple):
    scheduled: ScheduledFrame
    size: tuple[int, int]  # Width and height in pixels.
    prediction: FramePrediction


class _Keyframe(NamedTuple):
    scheduled: ScheduledFrame
    size: tuple[int, int]
    prediction: FramePrediction
    tracks: list[Track]


def _build_tracker(detector: DetectionPredictor, threshold: float | None, use_smoothing: bool) -> Tracker:
    mask_box_weights = detector.config.get_class_field("mask_box_weights")
    config = TrackerConfig(
        detector.classes,
        detector.get_thresholds(threshold),
        single_instance_labels=set(detector.config.get_class_field("lone_classes")),
        semantic_labels={label for label, weight in enumerate(mask_box_weights) if weight > 0.5},
        use_smoothing=use_smoothing,
        use_hysteresis=use_smoothing and threshold is None,  # An explicit threshold is strict.
    )
    return Tracker(config)


class PredictionPropagator:
    """Interpolates between the surrounding keyframes of a file, or extrapolates from the last one of a live source.

    The `add_*` methods are generators, so the thread that iterates them does the work. Iterate them in frame order.
    """

    def __init__(self, pipeline: Pipeline, options: PredictOptions, is_live: bool) -> None:
        detector = pipeline.detector
        self.tracker = _build_tracker(detector, pipeline.detector_threshold, options.track) if detector else None
        self.for_drawing = options.draw
        self.is_live = is_live
        self.previous_keyframe: _Keyframe | None = None
        self.buffered_frames: list[ScheduledFrame] = []

    def add_intermediate_frame(self, scheduled: ScheduledFrame) -> Iterator[PredictedFrame]:
        """Yield the frame of a live source at once. A file's frame is buffered until the next keyframe."""
        keyframe = self.previous_keyframe
        assert keyframe is not None
        assert scheduled.motion is not None
        if self.is_live:
            yield self._build_frame(scheduled, keyframe, interpolate_tracks(keyframe.tracks, scheduled.motion))
        else:
            self.buffered_frames.append(scheduled)

    def add_keyframe(
        self, scheduled: ScheduledFrame, size: tuple[int, int], prediction: FramePrediction
    ) -> Iterator[PredictedFrame]:
        """Yield the buffered frames, then the keyframe, whose `size` is its width and height."""
        previous = self.previous_keyframe
        tracks = []
        if self.tracker and prediction.candidates is not None:
            elapsed_seconds = scheduled.frame.time - previous.scheduled.frame.time if previous else 0.0
            is_new_scene = (
                previous is None or previous.prediction.is_out_of_distribution or prediction.is_out_of_distribution
            )
            flow = None if is_new_scene else scheduled.motion
            tracks = self.tracker.update(prediction.candidates, size, scheduled.thumbnail.shape, flow, elapsed_seconds)
        keyframe = _Keyframe(scheduled, size, prediction, tracks)
        self.previous_keyframe = keyframe
        buffered_frames, self.buffered_frames = self.buffered_frames, []
        if previous:
            yield from (self._interpolate_frame(frame, previous, keyframe) for frame in buffered_frames)
        yield self._build_frame(scheduled, keyframe, tracks)

    def _build_frame(self, scheduled: ScheduledFrame, keyframe: _Keyframe, tracks: list[Track]) -> PredictedFrame:
        """Return the prediction of `keyframe`, with `tracks` as its detections."""
        prediction = keyframe.prediction
        if self.tracker and not prediction.is_out_of_distribution:
            detections = self.tracker.build_findings(tracks, keyframe.size)
            width, height = keyframe.size
            (detections,) = upsample_masks([detections], [(height, width)], CPU, self.for_drawing)
            prediction = prediction._replace(detections=detections)
        return PredictedFrame(scheduled, keyframe.size, prediction)

    def _interpolate_frame(self, scheduled: ScheduledFrame, before: _Keyframe, after: _Keyframe) -> PredictedFrame:
        if before.prediction.is_out_of_distribution or after.prediction.is_out_of_distribution:
            # The transition could be at any frame between the two keyframes.
            return PredictedFrame(scheduled, before.size, FramePrediction(Findings(source=MODEL_SOURCE, foreign=True)))
        forward_flow = scheduled.motion
        assert forward_flow is not None
        backward_flow = forward_flow  # Unused unless a track is visible.
        if any(track.is_visible for track in before.tracks + after.tracks):
            backward_flow = OpticalFlow(after.scheduled.thumbnail, scheduled.thumbnail)
        start_time = before.scheduled.frame.time
        fraction = (scheduled.frame.time - start_time) / (after.scheduled.frame.time - start_time)
        if fraction <= 0.5:
            tracks = interpolate_tracks(before.tracks, forward_flow, after.tracks, backward_flow, fraction)
            return self._build_frame(scheduled, before, tracks)
        tracks = interpolate_tracks(after.tracks, backward_flow, before.tracks, forward_flow, 1 - fraction)
        return self._build_frame(scheduled, after, tracks)
