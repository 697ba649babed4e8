"""The content of the app's Image tab: one frame's predictions as images, tables, messages and downloads."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from spatialcontext.app.markup import format_detection_table, format_label_table, join_names
from spatialcontext.app.models import DISPLAY_SIZE, INVALID_THRESHOLD_MESSAGE, AppModels, Click, Controls
from spatialcontext.app.overlays import draw_click, draw_prior_map
from spatialcontext.data.dataset import normalize_name
from spatialcontext.errors import DataError, LimitError, Refusal
from spatialcontext.files import JsonObject
from spatialcontext.hub.examples import is_clip
from spatialcontext.inference.class_scores import ClassScore, list_detection_scores, list_label_scores
from spatialcontext.inference.pipelines import PresencePipeline
from spatialcontext.inference.predictor import BasePredictor
from spatialcontext.metrics.coco_results import SEEN_IN_TRAINING_KEY, encode_detections
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import encode_image, get_upright_size, load_rgb, open_image
from spatialcontext.visualization.drawing import draw_findings, resize_with_findings

CACHED_FRAME_COUNT = 4
OOD_MESSAGE = (
    "This image is unlike those that the model was trained on, so it has no result. "
    "Try a frame of the same kind of surgery."
)


@dataclass
class FrameView:
    """The values of the Image tab's outputs."""

    messages: list[str] = field(default_factory=list)
    image: Array | None = None
    prior_map: Array | None = None
    html_tables: list[str] = field(default_factory=list)
    downloads: dict[str, bytes] = field(default_factory=dict)  # By file name.


class _LoadedFrame(NamedTuple):
    """What does not depend on the controls."""

    image: Array
    candidates: Findings
    is_training_frame: bool


@dataclass
class _FrameResult:
    detections: Findings
    presence: Findings | None = None
    is_ood: bool = False
    scores: dict[BasePredictor, list[ClassScore]] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    html_tables: list[str] = field(default_factory=list)


@lru_cache(CACHED_FRAME_COUNT)
def _load_frame(models: AppModels, path: Path) -> _LoadedFrame:
    """Cached, so that moving the slider does not run the detector. An upload's path contains its content's hash."""
    image = load_rgb(path)
    (candidates,) = models.detector.predict_candidates([image]) if models.detector else [Findings(source=MODEL_SOURCE)]
    return _LoadedFrame(image, candidates, any(predictor.has_trained_on(path) for predictor in models.predictors))


def list_names_at(detections: Findings, x: int, y: int) -> list[str]:
    """Return the classes whose drawn mask contains the pixel. A detection without a mask is tested by its box."""
    names = []
    instances = zip(detections.names, detections.boxes, detections.resolve_overlaps(), strict=True)
    for name, (left, top, right, bottom), rle in instances:
        if left <= x <= right and top <= y <= bottom and (rle is None or masks.decode(rle)[y, x]):
            names.append(name)
    return names


def _classify_presence(
    models: AppModels, image: Array, detections: Findings, controls: Controls, click: Click | None
) -> tuple[Findings | None, str]:
    """Locate the primary organ by `click`, or else by `detections`. Return the prediction, if any, and a message."""
    classifier = models.presence_classifier
    assert classifier is not None
    organ = join_names([controls.organ])
    if click is not None:
        point = click.to_image_point(image)
        clicked_names = list_names_at(detections, *point)
        if clicked_names and normalize_name(controls.organ) not in map(normalize_name, clicked_names):
            return None, f"The click is on the detected {join_names(clicked_names[:1])}. Click the {organ} instead."
        presence = classifier(image, controls.organ, point=point, threshold=controls.threshold)
        return presence, f'From your click, the classifier is told: "{presence.prompt}".'
    if models.detector is not None:
        with suppress(Refusal):  # The detector may not have this class.
            pipeline = PresencePipeline(classifier, models.detector, controls.threshold, controls.organ)
            if query := pipeline.build_detected_query(detections):
                (prediction,) = classifier.predict_frames([query], controls.threshold)
                message = f'From the detector, the classifier is told: "{prediction.prompt}".'
                return prediction, f"{message} To correct that, click the {organ}."
    return None, f"Click the {organ} in the image, so that the classifier can run."


def _run_models(models: AppModels, frame: _LoadedFrame, controls: Controls, click: Click | None) -> _FrameResult:
    threshold = controls.threshold
    result = _FrameResult(frame.candidates, is_ood=frame.candidates.foreign)
    if result.is_ood:
        return result
    if detector := models.detector:
        detections = result.detections = detector.apply_thresholds([frame.candidates], threshold)[0]
        scores = result.scores[detector] = list_detection_scores(detector, frame.candidates, threshold)
        result.html_tables.append(format_detection_table(scores, detections))
        if len(detections):
            result.messages.append(f"Found {len(detections)} structure{'s' if len(detections) > 1 else ''}.")
        else:
            result.messages.append("Nothing was found. The table has each class's best score beside its threshold.")
    if frame_classifier := models.frame_classifier:
        frame_labels = frame_classifier(frame.image, threshold)
        result.is_ood |= frame_labels.foreign
        scores = result.scores[frame_classifier] = list_label_scores(frame_classifier, frame_labels, threshold)
        result.html_tables.append(format_label_table("Frame label", "Does each label apply to this image?", scores))
    if classifier := models.presence_classifier:
        result.presence, message = _classify_presence(models, frame.image, result.detections, controls, click)
        result.messages.append(message)
        if result.presence is not None:
            result.is_ood |= result.presence.foreign
            scores = result.scores[classifier] = list_label_scores(classifier, result.presence, threshold)
            question = f"Given where the {join_names([controls.organ])} is, is each structure visible in this image?"
            result.html_tables.append(format_label_table("Classifier", question, scores))
    return result


def _encode_downloads(models: AppModels, path: Path, frame: _LoadedFrame, result: _FrameResult) -> dict[str, bytes]:
    """Return the annotated image at its full size, and the predictions as JSON."""
    jpeg = encode_image(draw_findings(frame.image.copy(), result.detections), "JPEG", quality=90)
    content: JsonObject = {"file_name": path.name, SEEN_IN_TRAINING_KEY: frame.is_training_frame}
    content["models"] = [
        {"model": models.describe_model(predictor), "scores": [score._asdict() for score in scores]}
        for predictor, scores in result.scores.items()
    ]
    if models.detector:
        content["detections"] = encode_detections(result.detections, models.detector.category_ids)
    if result.presence is not None:
        content["prompt"] = result.presence.prompt
    return {"annotated.jpg": jpeg, "predictions.json": json.dumps(content, indent=2).encode()}


def build_click(path: str, organ: str, column: float, row: float) -> Click:
    """Return the click at a pixel of the displayed image, whose longer side is `DISPLAY_SIZE`."""
    with open_image(Path(path)) as image:
        width, height = get_upright_size(image)
    scale = max(width, height) / DISPLAY_SIZE
    return Click(path, organ, column * scale / width, row * scale / height)


def _list_caveats(models: AppModels, frame: _LoadedFrame, controls: Controls) -> list[str]:
    caveats = []
    if not controls.is_valid:
        caveats.append(f"{INVALID_THRESHOLD_MESSAGE} Until it is, the model's own thresholds apply.")
    if frame.is_training_frame:
        caveats.append("The model trained on this frame, so its results are optimistic.")
    if not any(predictor.has_ood_filter for predictor in models.predictors):
        caveats.append("These models give a result for any image, even one that is not of surgery.")
    return caveats


def build_frame_view(
    models: AppModels, path: str | None, controls: Controls, prior_class: str | None, click: Click | None
) -> FrameView:
    """Run all of `models` on the image file `path`. `prior_class` is the class whose prior map is drawn."""
    if path is None:
        return FrameView(["Choose an image."])
    try:
        frame = _load_frame(models, Path(path))
    except LimitError as error:
        return FrameView([str(error)])
    except DataError:
        hint = " For a video, use the Clip tab." if is_clip(Path(path)) else ""
        return FrameView([f"{Path(path).name} cannot be read as an image.{hint}"])

    # The event that resets a stale click may not have run yet.
    click = click if click and (click.path, click.organ) == (path, controls.organ) else None
    result = _run_models(models, frame, controls, click)
    image, (detections,) = resize_with_findings(frame.image, DISPLAY_SIZE, result.detections)
    if result.is_ood:
        return FrameView([OOD_MESSAGE], image)
    view = FrameView(result.messages + _list_caveats(models, frame, controls), html_tables=result.html_tables)
    if models.detector and prior_class:
        view.prior_map = draw_prior_map(models.detector, image, detections, prior_class)
    view.image = draw_findings(image, detections)
    if click:
        draw_click(view.image, click)
    if result.scores:
        view.downloads = _encode_downloads(models, Path(path), frame, result)
    return view
