"""Writing predicted frames to `predictions.jsonl`, `annotated.mp4`, the timeline and the best-frame files."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.files import JsonObject, create_directory, write_text
from spatialcontext.inference.class_scores import ClassScore, select_best_scores
from spatialcontext.inference.pipelines import FramePrediction, Pipeline
from spatialcontext.inference.video.best_frames import BestFrameSelector
from spatialcontext.inference.video.propagation import PredictedFrame
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.inference.video.timeline import Timeline
from spatialcontext.inference.video.training_frames import TrainingFrameIndex
from spatialcontext.inference.video.verdicts import (
    ALL_LABELS,
    MIN_KEYFRAME_COUNT,
    MIN_PROBABILITY,
    VerdictRule,
    build_verdict_table,
)
from spatialcontext.metrics.coco_results import SEEN_IN_TRAINING_KEY, CocoResults, encode_detections
from spatialcontext.options import PredictOptions
from spatialcontext.structures.findings import Findings
from spatialcontext.video.encoding import VideoWriter
from spatialcontext.video.frame_queue import FrameQueue
from spatialcontext.visualization.drawing import LegendLayout, draw_findings


class PredictionWriter:
    """Creates `output_directory` at the first frame. Its files and `statistics` are complete after `close`."""

    def __init__(
        self, pipeline: Pipeline, output_directory: Path, frame_queue: FrameQueue, options: PredictOptions
    ) -> None:
        self.pipeline = pipeline
        self.output_directory = output_directory
        self.frame_queue = frame_queue
        self.draw = options.draw
        self.min_duration = options.min_duration
        self.is_complete = False  # The caller sets it once every frame of the source is written.
        self.keyframe_times: list[float] = []  # Only if the pipeline has verdicts.
        self.timeline = Timeline(pipeline.class_names)
        has_default_rule = pipeline.has_verdicts and options.min_duration and pipeline.threshold is None
        self.min_probability = MIN_PROBABILITY if has_default_rule else 0.0  # It raises a label's lower threshold.
        thresholds = [max(threshold, self.min_probability) for threshold in pipeline.thresholds]
        self.best_frames = BestFrameSelector(pipeline.class_names, thresholds)
        self.best_scores: list[ClassScore] = []
        self.legend_layout = LegendLayout()
        self.statistics = VideoStatistics()
        self.training_frames = TrainingFrameIndex(pipeline.training_fingerprints)
        self.start_time: float | None = None
        self.previous_frame: PredictedFrame | None = None  # Its duration depends on the next frame's time.
        self.segment_end: float | None = None  # The end of the gapless segment of the last frame in the timeline.
        self.video_writer: VideoWriter | None = None

    def write_frames(self, predicted_frames: Iterable[PredictedFrame]) -> None:
        for predicted in predicted_frames:
            self._write_frame(predicted)

    def close(self) -> None:
        if self.start_time is None:
            return
        self.jsonl_file.close()
        if self.video_writer:
            self.video_writer.close()
        if self.previous_frame:
            last_frame = self.previous_frame.scheduled.frame
            self._add_interval(self.previous_frame, last_frame.time + last_frame.duration)
        if self.pipeline.has_verdicts:
            self._write_verdicts(
                VerdictRule(self.min_duration, self.start_time, self.timeline.end_time, self.keyframe_times)
            )
        self.timeline.write_files(self.output_directory, self.start_time)
        reached_names = [name for name, spans in self.timeline.spans.items() if spans]
        self.best_frames.write_files(self.output_directory, self.draw, reached_names)
        self.statistics.foreign_seconds = round(self.statistics.foreign_seconds, 3)
        self.statistics.best_scores = {name: score for name, score, _ in self.best_scores}
        self.statistics.thresholds = {name: max(value, self.min_probability) for name, _, value in self.best_scores}
        for name, spans in self.timeline.spans.items():
            self.statistics.visible_seconds[name] = round(sum(end - start for start, end in spans), 3)
            if spans:
                self.statistics.first_seen[name] = round(spans[0][0], 3)

    def _write_verdicts(self, rule: VerdictRule) -> None:
        """Smooth the timeline, and write `verdicts.csv`."""
        self.timeline.spans = {name: rule.smooth_spans(spans) for name, spans in self.timeline.spans.items()}
        spans_by_label = dict(self.timeline.spans)
        if len(spans_by_label) > 1:
            spans_by_label[ALL_LABELS] = rule.intersect_spans(list(spans_by_label.values()))
        if self.is_complete and not rule.is_decidable:
            logger.warning(
                f"The verdicts on {self.frame_queue.video.name} are unknown: the predicted part is shorter than the "
                f"{rule.min_duration:g} s and {MIN_KEYFRAME_COUNT} keyframes that a label needs. See --min-duration."
            )
        is_conclusive = self.is_complete and rule.is_decidable
        write_text(self.output_directory / "verdicts.csv", build_verdict_table(spans_by_label, is_conclusive).to_csv())
        for name, spans in spans_by_label.items():
            if spans or is_conclusive:
                self.statistics.reached[name] = round(spans[0][0], 3) if spans else None

    def _write_frame(self, predicted: PredictedFrame) -> None:
        scheduled, _, prediction = predicted
        frame = scheduled.frame
        if self.start_time is None:
            create_directory(self.output_directory)
            self.jsonl_file = (self.output_directory / "predictions.jsonl").open("w", encoding="utf-8", buffering=1)
            self.start_time = frame.time
        line = self._build_line(predicted)
        if self.training_frames.contains_frame(frame):
            line[SEEN_IN_TRAINING_KEY] = True
            self.statistics.seen_in_training = True
        self.jsonl_file.write(json.dumps(line) + "\n")
        if self.previous_frame:
            self._add_interval(self.previous_frame, frame.time)
        self.previous_frame = predicted
        if scheduled.is_keyframe:
            self.best_scores = select_best_scores(self.best_scores + self.pipeline.list_class_scores(prediction))
        if scheduled.is_keyframe and self.pipeline.has_verdicts:
            self.keyframe_times.append(frame.time)
        if scheduled.is_keyframe and prediction.classification is not None:
            self.best_frames.add_frame(frame, prediction.classification.probabilities, prediction.detections)
        if self.draw:
            findings = self.pipeline.get_drawn_findings(prediction)
            image = draw_findings(frame.to_rgb(), findings, with_scores=False, layout=self.legend_layout)
            if self.video_writer is None:
                video_path = self.output_directory / "annotated.mp4"
                self.video_writer = VideoWriter(video_path, image, self.frame_queue.frame_rate)
            self.video_writer.write(image, frame.time - self.start_time)
        self.statistics.frames += 1
        self.statistics.looks += scheduled.is_keyframe

    def _encode_detections(self, detections: Findings) -> CocoResults:
        detector = self.pipeline.detector
        entries = encode_detections(detections, detector.category_ids) if detector else []
        for index, entry in enumerate(entries):
            entry["track"] = None if detections.track_ids is None else int(detections.track_ids[index])
        return entries

    def _build_line(self, predicted: PredictedFrame) -> JsonObject:
        scheduled, (width, height), prediction = predicted
        return {
            "frame": scheduled.frame.frame_index,
            "time": round(scheduled.frame.time, 6),
            "width": width,
            "height": height,
            "carried": not scheduled.is_keyframe,
            "foreign": prediction.is_out_of_distribution,
            "detections": self._encode_detections(prediction.detections),
            **self.pipeline.build_video_fields(prediction),
        }

    def _list_timeline_classes(self, prediction: FramePrediction) -> Collection[str]:
        names = self.pipeline.get_visible_classes(prediction)
        if not self.min_probability or prediction.classification is None:
            return names
        return [name for name in names if prediction.classification.probabilities[name] >= self.min_probability]

    def _add_interval(self, predicted: PredictedFrame, next_time: float) -> None:
        """Count the time from the frame of `predicted` to `next_time`, or to an earlier gap or end of the video."""
        assert self.start_time is not None
        frame = predicted.scheduled.frame
        follows_gap = frame.follows_gap or (self.segment_end is not None and self.segment_end <= frame.time)
        self.segment_end = self.frame_queue.get_segment_end(frame)
        end_time = min(next_time, self.segment_end)
        visible_classes = self._list_timeline_classes(predicted.prediction)
        self.timeline.add_frame(frame.time, end_time - frame.time, visible_classes, follows_gap)
        self.statistics.seconds = round(end_time - self.start_time, 3)
        if predicted.prediction.is_out_of_distribution:
            self.statistics.foreign_seconds += end_time - frame.time
