"""The content of the app's Clip tab: a cancelable job that annotates a clip and reports its progress."""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from spatialcontext.app.markup import join_names
from spatialcontext.app.models import INVALID_THRESHOLD_MESSAGE, AppModels, Click, Controls
from spatialcontext.errors import DataError, OptionError, Refusal
from spatialcontext.inference.pipelines import DetectionPipeline, FrameLabelPipeline, Pipeline, PresencePipeline
from spatialcontext.inference.video.annotate import annotate_video
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.options import PredictOptions
from spatialcontext.structures.boxes import Array
from spatialcontext.video.decoding import VideoSource

REFRESH_INTERVAL_SECONDS = 0.3
_DOWNLOAD_NAMES = ("annotated.mp4", "predictions.jsonl", "timeline.csv", "best.csv", "verdicts.csv", "summary.txt")


@dataclass
class ClipResult:
    """A finished clip. All fields but `summary` are file paths."""

    summary: list[str]
    video: str
    timeline: str
    gallery: list[str]
    downloads: list[str]


@dataclass
class ClipView:
    """An update of the Clip tab. Without a `result`, the previous one stays on the page."""

    status: str
    is_running: bool = False
    result: ClipResult | None = None


def _read_first_frame(clip: Path) -> Array:
    """Raises `DataError` unless `clip` has at least two frames. FFmpeg opens a still image as a video of one."""
    try:
        with closing(VideoSource(clip).decode_frames()) as frames:
            images = [frame.to_rgb() for frame in islice(frames, 2)]
    except DataError:
        images = []
    if not images:
        raise DataError(f"{clip.name} cannot be read as a video.")
    if len(images) == 1:
        raise DataError(f"{clip.name} is a still image. Use the Image tab.")
    return images[0]


def _build_pipeline(models: AppModels, controls: Controls, click: Click | None, first_frame: Array) -> Pipeline:
    if not controls.is_valid:
        raise OptionError(INVALID_THRESHOLD_MESSAGE)
    if models.frame_classifier:
        return FrameLabelPipeline(models.frame_classifier, controls.threshold)
    if models.detector:
        return DetectionPipeline(models.detector, controls.threshold)
    if models.presence_classifier and click:
        location = {"point": click.to_image_point(first_frame)}
        return PresencePipeline(models.presence_classifier, None, controls.threshold, click.organ, location)
    raise OptionError("Without a detector, first click the primary organ on a frame of this clip, in the Image tab.")


def describe_pipeline(models: AppModels, pipeline: Pipeline) -> str:
    """Return which of `models` are in `pipeline` and which are not, and its thresholds."""
    values = zip(pipeline.class_names, pipeline.thresholds, strict=True)
    thresholds = f"its own thresholds ({', '.join(f'{join_names([name])} {value:.3g}' for name, value in values)})"
    if pipeline.threshold is not None:
        thresholds = f"the threshold {pipeline.threshold:g}"
    sentences = [f"Model: {models.describe_model(pipeline.model)}, with {thresholds}."]
    if pipeline.detector and pipeline.detector is not pipeline.model:
        sentences.append("Its built-in detector keeps its own thresholds.")
    if isinstance(pipeline, PresencePipeline):
        sentences.append(f"In every frame, the {pipeline.organ} is assumed to be where you clicked in the Image tab.")
    if unused := [models.describe_model(other) for other in models.predictors if other is not pipeline.model]:
        sentences.append(f"Not run on clips: {' and '.join(unused)}.")
    return " ".join(sentences)


def _build_result(statistics: VideoStatistics, description: str, directory: Path) -> ClipResult:
    summary = [statistics.format_summary(), description]
    if statistics.damage:
        summary.append(f"The clip is truncated: {statistics.damage}.")
    if statistics.seen_in_training:
        summary.append("The model trained on frames of this clip, so its results are optimistic.")
    (directory / "summary.txt").write_text("".join(f"{line}\n" for line in summary), encoding="utf-8")
    return ClipResult(
        summary=summary,
        video=str(directory / "annotated.mp4"),
        timeline=str(directory / "timeline.png"),
        gallery=[str(path) for path in (*directory.glob("probabilities.png"), *sorted(directory.glob("best/*.jpg")))],
        downloads=[str(directory / name) for name in _DOWNLOAD_NAMES if (directory / name).exists()],
    )


class ClipJob:
    """The annotation of one clip, in a worker thread. Set `stopped` to cancel it. It is also set at the end."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.status = "Starting."

    def _update_progress(self, frame_count: int, expected_count: int | None, stop: threading.Event) -> None:
        total = f" of {max(frame_count, expected_count)}" if expected_count else ""
        self.status = f"Frame {frame_count}{total}."
        if self.stopped.is_set():
            stop.set()

    def _run_pipeline(
        self, pipeline: Pipeline, description: str, clip: Path, temporary_directory: Path
    ) -> Iterator[ClipView]:
        with tempfile.TemporaryDirectory(dir=temporary_directory) as name, ThreadPoolExecutor(1) as executor:
            directory = Path(name)
            future = executor.submit(annotate_video, pipeline, clip, directory, PredictOptions(), self._update_progress)
            try:
                while not self.stopped.is_set() and not future.done():
                    yield ClipView(f"{self.status} {description}", is_running=True)
                    wait([future], REFRESH_INTERVAL_SECONDS)
                is_canceled = self.stopped.is_set()
            finally:
                self.stopped.set()
            if not is_canceled:
                statistics = future.result()
                result = _build_result(statistics, description, directory)
                yield ClipView(f"{statistics.frames} frames annotated.", result=result)

    def annotate_clip(
        self, models: AppModels, path: str | None, controls: Controls, click: Click | None, temporary_directory: Path
    ) -> Iterator[ClipView]:
        """Yield the progress on the video file `path`, and then the result. Yield nothing after a cancellation.

        The result's files, under `temporary_directory`, are deleted when the iteration continues past it.
        """
        if path is None:
            self.stopped.set()
            yield ClipView("Choose a clip first.")
            return
        clip = Path(path)
        try:
            pipeline = _build_pipeline(models, controls, click, _read_first_frame(clip))
            yield from self._run_pipeline(pipeline, describe_pipeline(models, pipeline), clip, temporary_directory)
        except Refusal as error:
            self.stopped.set()
            yield ClipView(str(error).replace(path, clip.name))
