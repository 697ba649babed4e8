"""Prediction on image files. The results so far are written even after an interrupt or an error."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from spatialcontext.console import create_progress_bar, logger
from spatialcontext.data.formats.mask_values import load_mask
from spatialcontext.errors import DataError, Refusal
from spatialcontext.files import write_atomically, write_json
from spatialcontext.inference.class_scores import ClassScore, format_best_scores, select_best_scores
from spatialcontext.inference.pipelines import FrameInput, FramePrediction, Pipeline
from spatialcontext.metrics.coco_results import SEEN_IN_TRAINING_KEY, CocoResults
from spatialcontext.options import PredictOptions
from spatialcontext.signals import defer_stop_signals
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.visualization.drawing import draw_findings

MAX_PENDING_DRAWINGS = 4


class _LoadedImage(NamedTuple):
    frame: FrameInput
    is_training_frame: bool


def _load_image(pipeline: Pipeline, root: Path, options: PredictOptions, path: Path) -> _LoadedImage | Refusal:
    """Return the error instead of raising it, which would end the iteration over the other images."""
    try:
        frame = FrameInput(load_rgb(path))
        if options.mask is not None and Path(options.mask).is_dir():
            mask_path = Path(options.mask) / path.relative_to(root).with_suffix(".png")
            frame = frame._replace(organ_mask=load_mask(mask_path))
        return _LoadedImage(frame, any(predictor.has_trained_on(path) for predictor in pipeline.predictors))
    except Refusal as error:
        return error


def _predict_batch(pipeline: Pipeline, images: Sequence[_LoadedImage]) -> list[FramePrediction | Refusal]:
    """If the batch is refused, predict each of `images` alone, so that only the invalid ones fail."""
    try:
        return [*pipeline.predict_frames([image.frame for image in images])]
    except Refusal as error:
        return [error] if len(images) == 1 else [_predict_batch(pipeline, [image])[0] for image in images]


def _iterate_predictions(
    pipeline: Pipeline, root: Path, paths: Sequence[Path], options: PredictOptions
) -> Iterator[tuple[_LoadedImage, FramePrediction] | Refusal]:
    for batch in pipeline.model.load_batches(partial(_load_image, pipeline, root, options), paths):
        predictions = iter(_predict_batch(pipeline, [image for image in batch if isinstance(image, _LoadedImage)]))
        for image in batch:
            if isinstance(image, Refusal):
                yield image
            else:
                prediction = next(predictions)
                yield prediction if isinstance(prediction, Refusal) else (image, prediction)


def _list_missed_scores(pipeline: Pipeline, prediction: FramePrediction) -> list[ClassScore]:
    """Return the score of each class if none reaches its threshold, and else an empty list."""
    scores = pipeline.list_class_scores(prediction)
    return scores if all(score.margin < 0 for score in scores) else []


def _save_drawing(image: Array, findings: Findings, missed_scores: list[ClassScore], path: Path) -> None:
    """Save a JPEG. Any other suffix of `path` stays in the name, so that a.png and a.jpg do not collide."""
    if path.suffix.lower() not in (".jpg", ".jpeg"):
        path = path.with_name(f"{path.name}.jpg")
    notes = ["Nothing reaches its threshold. Best scores:", *map(str, missed_scores)] if missed_scores else []
    with write_atomically(path, flush=False) as temporary_path:
        Image.fromarray(draw_findings(image, findings, notes=notes)).save(temporary_path, "JPEG", quality=90)


def annotate_images(
    pipeline: Pipeline, root: Path, paths: list[Path], output_directory: Path, options: PredictOptions
) -> dict[str, int]:
    """Write `predictions.json`, `foreign.json` and `images/` for `paths`, which are named relative to `root`.

    Returns:
        The numbers of images (`frames`), entries (`results`) and out-of-distribution images (`foreign`).

    Raises:
        DataError: Some images could not be used. The results of the others are written.
    """
    entries: CocoResults = []
    failures = []
    ood_names = []
    predicted_count = 0
    empty_count = 0
    best_missed_scores: list[ClassScore] = []
    pending_drawings: deque[Future[None]] = deque()
    with (
        defer_stop_signals() as stop,
        ThreadPoolExecutor(1) as executor,
        create_progress_bar("images", len(paths), "image") as progress_bar,
    ):
        try:
            results = _iterate_predictions(pipeline, root, paths, options)
            for index, path in enumerate(paths):
                if stop.is_set():
                    logger.info(f"The results of the first {index} of {len(paths)} images are in {output_directory}.")
                    raise KeyboardInterrupt
                result = next(results)
                if isinstance(result, Refusal):
                    failures.append(f"{path}: {result}")
                    continue
                image, prediction = result
                name = path.relative_to(root)
                image_fields = {"image_id": index + 1, "file_name": name.as_posix()}
                if image.is_training_frame:
                    image_fields[SEEN_IN_TRAINING_KEY] = True
                entries += [image_fields | entry for entry in pipeline.build_image_entries(prediction)]
                predicted_count += 1
                if prediction.is_out_of_distribution:
                    ood_names.append(name.as_posix())
                if missed_scores := _list_missed_scores(pipeline, prediction):
                    empty_count += 1
                    best_missed_scores = select_best_scores(best_missed_scores + missed_scores)
                if options.draw:
                    findings = pipeline.get_drawn_findings(prediction)
                    save_drawing = partial(_save_drawing, image.frame.image, findings, missed_scores)
                    pending_drawings.append(executor.submit(save_drawing, output_directory / "images" / name))
                if len(pending_drawings) > MAX_PENDING_DRAWINGS:
                    pending_drawings.popleft().result()
                progress_bar.update()
        finally:
            if predicted_count:
                write_json(output_directory / "predictions.json", entries, indent=None)
            if ood_names:
                write_json(output_directory / "foreign.json", ood_names)
                logger.info(f"{len(ood_names)} image(s) are out of distribution, and are listed in foreign.json.")
        for future in pending_drawings:
            future.result()
    if empty_count:
        counts = f"{empty_count} of {predicted_count} image(s)"
        logger.info(f"Nothing was found in {counts}. {format_best_scores(best_missed_scores)}")
    if failures:
        saved = f" The results of the other {predicted_count} image(s) are in {output_directory}."
        raise DataError(
            f"{len(failures)} image(s) could not be used. {' '.join(failures[:3])}{saved if predicted_count else ''}"
        )
    return {"frames": len(paths), "results": len(entries), "foreign": len(ood_names)}
