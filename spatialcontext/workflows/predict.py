"""`predict`: run a model on an image, a video, a directory of either, or a stream."""

import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from spatialcontext.console import logger
from spatialcontext.data.media_files import IMAGE_SUFFIXES, list_files
from spatialcontext.data.recording_files import select_recordings
from spatialcontext.errors import DataError, OptionError, Refusal, summarize_error
from spatialcontext.files import list_directory, read_json, validate_empty_directory
from spatialcontext.hardware import log_device, select_device
from spatialcontext.inference.images import annotate_images
from spatialcontext.inference.loading import load_predictor
from spatialcontext.inference.pipelines import Pipeline
from spatialcontext.inference.video.annotate import annotate_video
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.options import PredictOptions, get_shard
from spatialcontext.schemas import expand_options
from spatialcontext.tasks.registry import TASKS
from spatialcontext.video.decoding import VideoSource
from spatialcontext.workflows.predict_output import (
    lock_empty_output,
    lock_output,
    open_output,
    register_images,
    write_summary,
)
from spatialcontext.workflows.predict_request import build_request, validate_request
from spatialcontext.workflows.recordings import REQUEST_FILE, Recording, list_input_files
from spatialcontext.workflows.workers import count_available_gpus, run_in_workers

type Failures = dict[str, str]  # Error messages by recording name.


def load_pipeline(model: Path | str, options: PredictOptions) -> Pipeline:
    """Load `model` and its context detector, and validate `options` against them."""
    predictor = load_predictor(model, views=options.views, device=options.device, screen=options.screen)
    predictor.get_thresholds(options.threshold)  # Validates it.
    pipeline = TASKS[predictor.task].build_pipeline(predictor, options)
    pipeline.select_classes(options.classes)
    log_device(select_device(options.device), options.device, predictor.precision)
    if options.screen and not any(predictor.has_ood_filter for predictor in pipeline.predictors):
        logger.info("This checkpoint has no out-of-distribution filter, so no frame is blurred.")
    return pipeline


def _load_requested_pipeline(
    model: Path | str, root: Path, output_directory: Path, options: PredictOptions
) -> Pipeline:
    """Refuses a `model` that changed after `open_output`, such as a run that has finished another fold."""
    pipeline = load_pipeline(model, options)
    stored_request = read_json(output_directory / REQUEST_FILE)
    validate_request(build_request(model, root, options), stored_request, output_directory)
    return pipeline


def _annotate_recording(pipeline: Pipeline, recording: Recording, options: PredictOptions) -> VideoStatistics:
    annotate = partial(annotate_video, pipeline, recording.path, recording.output_directory, options)
    return recording.update_result(annotate)


def _annotate_recordings(pipeline: Pipeline, recordings: Sequence[Recording], options: PredictOptions) -> Failures:
    """Annotate the `recordings` that no other process has locked. A failure does not stop the others."""
    failures = {}
    for number, recording in enumerate(recordings, 1):
        with recording.try_lock() as is_acquired:
            if not is_acquired or recording.is_up_to_date():
                continue
            logger.info(f"{recording.name} ({number} of {len(recordings)})")
            try:
                _annotate_recording(pipeline, recording, options)
            except Refusal as error:
                failures[recording.name] = str(error)
            except Exception as error:
                failures[recording.name] = f"{type(error).__name__}: {summarize_error(error)}"
    return failures


def _run_worker(
    model: Path | str,
    root: Path,
    output_directory: Path,
    recordings: Sequence[Recording],
    options: PredictOptions,
    device: str,
) -> Failures:
    pipeline = _load_requested_pipeline(model, root, output_directory, replace(options, device=device))
    return _annotate_recordings(pipeline, recordings, options)


def _predict_video_directory(
    model: Path | str, root: Path, videos: list[Path], output_directory: Path, options: PredictOptions
) -> dict[str, int]:
    device = select_device(options.device)
    # Loading validates the options before anything is written. A resumed request is already valid.
    pipeline = None if (output_directory / REQUEST_FILE).exists() else load_pipeline(model, options)
    request = build_request(model, root, options)
    registration = open_output(output_directory, request, root, videos, _can_join(options))
    # The job that a late arrival is assigned to may have ended, so the job that finds it takes it too.
    assigned = dict.fromkeys(get_shard(registration.recordings, options.job) + registration.late_arrivals)
    video_paths = {path.absolute() for path in videos}
    pending = [recording for recording in assigned if recording.path in video_paths and not recording.is_up_to_date()]
    worker_count = min(options.workers or max(1, count_available_gpus(device)), len(pending))
    failures: Failures = {}
    try:
        if worker_count > 1:
            task = partial(_run_worker, model, root, output_directory, pending, options)
            for worker_failures in run_in_workers(task, worker_count, device, "Continue with --resume."):
                failures |= worker_failures
        elif pending:
            pipeline = pipeline or _load_requested_pipeline(model, root, output_directory, options)
            failures = _annotate_recordings(pipeline, pending, options)
    finally:
        rows = write_summary(output_directory, root, failures)
    finished = [statistics for statistics in rows if statistics]
    frame_count = sum(statistics.frames for statistics in finished)
    logger.info(f"{len(finished)} of {len(rows)} recording(s) are finished: see {output_directory / 'summary.csv'}.")

    images = [path for path in list_input_files(root) if path.suffix.lower() in IMAGE_SUFFIXES]
    is_first_job = options.job is None or options.job.startswith("0/")
    if images and is_first_job:
        pipeline = pipeline or _load_requested_pipeline(model, root, output_directory, options)
        with lock_output(output_directory):
            register_images(output_directory, root, images)
            frame_count += annotate_images(pipeline, root, images, output_directory, options)["frames"]
    if failures:
        messages = [f"{name}: {message}" for name, message in failures.items()]
        raise DataError(f"{len(failures)} recording(s) could not be used. {' '.join(messages[:3])}")
    return {"recordings": len(finished), "frames": frame_count}


def _predict_video_file(
    model: Path | str, path: Path, output_directory: Path, options: PredictOptions
) -> VideoStatistics:
    VideoSource(path).container.close()  # Refuses a file that is not a video before anything is written.
    pipeline = load_pipeline(model, options)
    request = build_request(model, path, options)
    [recording] = open_output(output_directory, request, path, [path], _can_join(options)).recordings
    with lock_output(output_directory):
        try:
            return _annotate_recording(pipeline, recording, options)
        except Refusal:
            request_path = output_directory / REQUEST_FILE
            if list_directory(output_directory) == [request_path]:
                request_path.unlink()
            raise


def _predict_images(model: Path | str, path: Path, output_directory: Path, options: PredictOptions) -> dict[str, int]:
    validate_empty_directory(output_directory)
    images = list_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
    if not images:
        raise DataError(f"{path} contains no image or video.")
    pipeline = load_pipeline(model, options)
    with lock_empty_output(output_directory):
        return annotate_images(pipeline, path if path.is_dir() else path.parent, images, output_directory, options)


def _predict_stream(
    model: Path | str, source: Path | str, output_directory: Path, options: PredictOptions
) -> VideoStatistics:
    validate_empty_directory(output_directory)
    pipeline = load_pipeline(model, options)
    with lock_empty_output(output_directory):
        return annotate_video(pipeline, source, output_directory, options)


def _can_join(options: PredictOptions) -> bool:
    return options.resume or options.job is not None


def _list_videos(root: Path) -> list[Path]:
    paths = [path for path in list_input_files(root) if path.suffix.lower() not in IMAGE_SUFFIXES]
    return select_recordings(root, paths)


def _predict_source(
    model: Path | str, source: Path | str, output_directory: Path, options: PredictOptions
) -> dict[str, Any]:
    path = Path(source)
    is_url = bool(re.match(r"[a-z][a-z0-9+]+://", str(source), re.I))
    if not is_url and not path.exists():
        redacted = str(source).rpartition("@")[2]  # It may be a mistyped URL with a password.
        raise DataError(f"{redacted} does not exist. Give an image, a video, a directory of them, or a stream URL.")
    videos = _list_videos(path) if path.is_dir() else []
    if not videos and not is_url and (path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES):
        return _predict_images(model, path, output_directory, options)
    if options.mask is not None and Path(options.mask).is_dir():
        raise OptionError(
            f"--mask {options.mask} is a directory, which needs a directory of images. For video, give --context."
        )
    if videos:
        return _predict_video_directory(model, path, videos, output_directory, options)
    if not is_url and path.is_file():
        return asdict(_predict_video_file(model, path.absolute(), output_directory, options))
    return asdict(_predict_stream(model, str(source) if is_url else path.absolute(), output_directory, options))


@expand_options(PredictOptions)
def predict(model: Path | str, source: Path | str, out: Path | str, options: PredictOptions) -> dict[str, Any]:
    """Run a model on images or video, and write its predictions and annotated copies.

    The keyword arguments are the fields of `PredictOptions`.

    Args:
        model: A run, a checkpoint, an export or a Hub id.
        source: An image, a video, a directory of either, a device or a stream URL.
        out: The output directory. It must be new or empty, unless `resume` or `job` is set.

    Returns:
        The number of `frames`, and also: for images, the numbers of `results` and of out-of-distribution images
        (`foreign`); for a directory of videos, the number of finished `recordings`; for one video or stream, the
        fields of `VideoStatistics`.
    """
    counts = _predict_source(model, source, Path(out), options)
    dropped = f"; {counts['dropped']} stale frames were dropped" if counts.get("dropped") else ""
    logger.info(f"The results of {counts['frames']} frame(s) are in {out}{dropped}.")
    return counts
