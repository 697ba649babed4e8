"""The prediction loop for one video or stream. Decoding, the model and post-processing run in separate threads."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from spatialcontext.console import create_progress_bar, logger
from spatialcontext.errors import DataError, OptionError
from spatialcontext.inference.pipelines import FrameInput, Pipeline
from spatialcontext.inference.video.prediction_writer import PredictionWriter
from spatialcontext.inference.video.propagation import PredictedFrame, PredictionPropagator
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.options import PredictOptions
from spatialcontext.signals import defer_stop_signals
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.frame_queue import QUEUE_CAPACITY, FrameQueue
from spatialcontext.video.keyframes import MAX_BATCH_FRAMES, ScheduledFrame, batch_keyframes, select_keyframes

# Receives the processed and the expected frame count, and an event that it may set to stop like SIGINT.
type ProgressCallback = Callable[[int, int | None, threading.Event], None]


def _validate_and_log(statistics: VideoStatistics, video: VideoSource) -> None:
    if not statistics.frames:
        if video.clock.frame_index < 0:
            raise DataError(f"No frame of {video.name} could be decoded.")
        raise OptionError(
            f"No frame of {video.name} lies between --start and --end: it lasts {video.clock.time:.1f} s."
        )
    if statistics.damage:
        logger.warning(
            f"{video.name} is truncated or damaged: {statistics.damage}. The {statistics.frames} frames that could be "
            "decoded are annotated."
        )
    if statistics.seen_in_training:
        logger.warning(f"The model trained on frames of {video.name}, so its results there are optimistic.")
    logger.info(statistics.format_summary())


def _predict_batch(
    pipeline: Pipeline, propagator: PredictionPropagator, batch: Sequence[ScheduledFrame]
) -> Iterator[Iterator[PredictedFrame]]:
    """Predict the keyframes in `batch`. For each frame, yield the generator that propagates the predictions to it."""
    keyframes = [FrameInput(scheduled.frame.to_rgb()) for scheduled in batch if scheduled.is_keyframe]
    results = zip(keyframes, pipeline.predict_frames(keyframes, with_masks=False), strict=True)
    for scheduled in batch:
        if scheduled.is_keyframe:
            keyframe, prediction = next(results)
            height, width = keyframe.image.shape[:2]
            yield propagator.add_keyframe(scheduled, (width, height), prediction)
        else:
            yield propagator.add_intermediate_frame(scheduled)


def annotate_video(
    pipeline: Pipeline,
    source: Path | str,
    output_directory: Path,
    options: PredictOptions,
    on_progress: ProgressCallback | None = None,
) -> VideoStatistics:
    """Write `annotated.mp4`, `predictions.jsonl` and the timeline for `source`, a file path or a stream URL.

    A stop signal ends a live source normally. For a file, it raises `KeyboardInterrupt` once the outputs are closed.
    """
    frame_queue = FrameQueue(source, options)
    propagator = PredictionPropagator(pipeline, options, frame_queue.is_live)
    writer = PredictionWriter(pipeline, output_directory, frame_queue, options)
    keyframe_rate = math.inf if options.every_frame else options.looks
    max_pending_count = QUEUE_CAPACITY if frame_queue.is_live else MAX_BATCH_FRAMES
    pending_writes: deque[Future[None]] = deque()
    with (
        defer_stop_signals() as stop,
        closing(writer),
        ThreadPoolExecutor(1) as executor,
        create_progress_bar("video", frame_queue.expected_frame_count, "frame") as progress_bar,
    ):
        schedule = select_keyframes(frame_queue.iterate_frames(stop), keyframe_rate, frame_queue.is_live)
        batches = batch_keyframes(schedule, 1 if frame_queue.is_live else pipeline.model.batch_size)
        steps = (step for batch in batches for step in _predict_batch(pipeline, propagator, batch))
        for frame_count, predicted_frames in enumerate(steps, 1):
            pending_writes.append(executor.submit(writer.write_frames, predicted_frames))
            if len(pending_writes) > max_pending_count:
                pending_writes.popleft().result()
            progress_bar.update()
            if on_progress:
                on_progress(frame_count, frame_queue.expected_frame_count, stop)
        for future in pending_writes:
            future.result()
        is_interrupted = stop.is_set() and not (frame_queue.is_live or frame_queue.can_reconnect)
        writer.is_complete = not (is_interrupted or frame_queue.video.decode_error)

    statistics = writer.statistics
    statistics.dropped = frame_queue.dropped_frame_count
    statistics.damage = frame_queue.video.decode_error or None
    if is_interrupted:
        logger.info(f"The results of the first {statistics.frames} frames are in {output_directory}.")
        raise KeyboardInterrupt
    _validate_and_log(statistics, frame_queue.video)
    return statistics
