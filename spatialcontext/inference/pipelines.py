"""A predictor bound to the options of `predict` (thresholds, classes, context), and the output format of its task."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from spatialcontext.data.dataset import find_class_index, normalize_name
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import OptionError
from spatialcontext.files import JsonObject
from spatialcontext.inference.class_scores import ClassScore, list_detection_scores, list_label_scores
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.inference.predictor import BasePredictor
from spatialcontext.metrics.coco_results import CocoResults, encode_detections
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings

if TYPE_CHECKING:  # Running a detector does not import the classifiers' code.
    from spatialcontext.inference.frame_label_predictor import FrameLabelPredictor
    from spatialcontext.inference.presence_predictor import PresencePredictor, PresenceQuery


class FrameInput(NamedTuple):
    image: Array  # (height, width, 3) uint8
    organ_mask: Array | None = None  # Only the presence classifier uses it.


class FramePrediction(NamedTuple):
    """The `Findings` of each model in a pipeline, for one frame."""

    detections: Findings  # Of the detector, whether it is the main model or provides the context.
    classification: Findings | None = None
    candidates: Findings | None = None  # The detections before thresholding, for the tracker.

    @property
    def is_out_of_distribution(self) -> bool:
        return self.detections.foreign


def _keep_labels(findings: Findings, names: Collection[str]) -> Findings:
    frame_labels = {name: probability for name, probability in findings.frame_labels.items() if name in names}
    return replace(findings, frame_labels=frame_labels, present=[name for name in findings.present if name in names])


def _encode_labels(findings: Findings) -> JsonObject:
    return {"probabilities": findings.probabilities, "present": findings.present}


class Pipeline(ABC):
    """Predicts frames without further input.

    Args:
        model: The predictor whose classes are reported.
        detector: `model` itself, the detector that provides its context, or None.
        threshold: Replaces the thresholds of `model`. A context detector keeps its own.
    """

    has_verdicts = False  # Whether a recording gets a verdict for each of `class_names`.

    def __init__(self, model: BasePredictor, detector: DetectionPredictor | None, threshold: float | None) -> None:
        self.model = model
        self.detector = detector
        self.threshold = threshold
        self.detector_threshold = threshold if detector is model else None
        self.class_names = model.classes
        self.predictors = [model] if detector is None or detector in model.components else [model, detector]

    @property
    def thresholds(self) -> list[float]:
        """The effective threshold of each of `class_names`."""
        thresholds = self.model.get_thresholds(self.threshold)
        return [float(thresholds[self.model.classes.index(name)]) for name in self.class_names]

    @property
    def training_fingerprints(self) -> list[TrainingFingerprints]:
        return [fingerprints for predictor in self.predictors for fingerprints in predictor.training_fingerprints]

    def select_classes(self, names: Sequence[str]) -> None:
        """Report only the classes in `names`, or all if it is empty."""
        classes = self.model.classes
        indices = sorted({find_class_index(name, classes) for name in names})
        self.class_names = [classes[index] for index in indices] or classes

    @property
    def detected_names(self) -> Collection[str]:
        """The classes of `detector` that the result depends on."""
        return self.class_names

    def list_class_scores(self, prediction: FramePrediction) -> list[ClassScore]:
        """Return the classifier's scores or, if none ran, the detector's. An out-of-distribution frame has none."""
        if prediction.classification is not None:
            return list_label_scores(self.model, prediction.classification, self.threshold)
        if self.detector is None or prediction.candidates is None or prediction.is_out_of_distribution:
            return []
        scores = list_detection_scores(self.detector, prediction.candidates, self.detector_threshold)
        return [score for score in scores if score.name in self.detected_names]

    @abstractmethod
    def predict_frames(self, frames: Sequence[FrameInput], with_masks: bool = True) -> list[FramePrediction]:
        """Predict one batch of `frames`. Without `with_masks`, detections keep their low-resolution `mask_logits`."""

    @abstractmethod
    def get_drawn_findings(self, prediction: FramePrediction) -> Findings:
        """Return what to draw on the frame."""

    @abstractmethod
    def get_visible_classes(self, prediction: FramePrediction) -> Collection[str]:
        """Return the `class_names` that the timeline marks as visible."""

    @abstractmethod
    def build_image_entries(self, prediction: FramePrediction) -> CocoResults:
        """Return an image's entries in `predictions.json`."""

    def build_video_fields(self, prediction: FramePrediction) -> JsonObject:
        """Return the fields that follow `detections` in a line of `predictions.jsonl`."""
        return {}


class DetectionPipeline(Pipeline):
    detector: DetectionPredictor

    def __init__(self, detector: DetectionPredictor, threshold: float | None = None) -> None:
        super().__init__(detector, detector, threshold)

    def predict_frames(self, frames: Sequence[FrameInput], with_masks: bool = True) -> list[FramePrediction]:
        is_selected = np.isin(self.detector.classes, self.class_names)
        batch = self.detector.predict_candidates([frame.image for frame in frames])
        batch = [candidates.take(is_selected[candidates.labels]) for candidates in batch]
        pairs = zip(self.detector.apply_thresholds(batch, self.threshold, with_masks), batch, strict=True)
        return [FramePrediction(detections, None, candidates) for detections, candidates in pairs]

    def get_drawn_findings(self, prediction: FramePrediction) -> Findings:
        return prediction.detections

    def get_visible_classes(self, prediction: FramePrediction) -> Collection[str]:
        return set(prediction.detections.names)

    def build_image_entries(self, prediction: FramePrediction) -> CocoResults:
        return encode_detections(prediction.detections, self.detector.category_ids)


class PresencePipeline(Pipeline):
    """Takes the primary organ's location from `detector`, or else from `organ_location`.

    Args:
        organ: The primary organ's class. With a detector, the default is its highest-scoring anchor.
        organ_location: A fixed `mask`, `box` or `point`, as a keyword argument of `model`.
    """

    model: PresencePredictor

    def __init__(
        self,
        model: PresencePredictor,
        detector: DetectionPredictor | None = None,
        threshold: float | None = None,
        organ: str | None = None,
        organ_location: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, detector, threshold)
        self.organ = model.resolve_primary(organ) if organ else None
        self.organ_location = organ_location or {}
        self.organs_by_label = self._match_organs(detector) if detector else {}

    @property
    def detected_names(self) -> Collection[str]:
        return [self.detector.classes[label] for label in self.organs_by_label] if self.detector else []

    def _match_organs(self, detector: DetectionPredictor) -> dict[int, str]:
        """Map each label of `detector` that can be the primary organ to the classifier's name for it."""
        allowed_organs = [self.organ] if self.organ else self.model.primaries
        organs_by_name = {normalize_name(organ): organ for organ in allowed_organs}
        names = enumerate(map(normalize_name, detector.classes))
        organs = {label: organs_by_name[name] for label, name in names if name in organs_by_name}
        if not organs:
            raise OptionError(
                f"The --context detector has no class that can be the primary organ ({', '.join(allowed_organs)})."
            )
        return {label: organ for label, organ in organs.items() if label in detector.anchors} or organs

    def predict_frames(self, frames: Sequence[FrameInput], with_masks: bool = True) -> list[FramePrediction]:
        """The `classification` is None if the detector found no primary organ."""
        queries: list[PresenceQuery | None]
        if self.detector:
            batch = self.detector.predict_candidates([frame.image for frame in frames])
            pairs = zip(self.detector.apply_thresholds(batch, with_masks=with_masks), batch, strict=True)
            predictions = [FramePrediction(detections, None, candidates) for detections, candidates in pairs]
            queries = [self.build_detected_query(prediction.detections) for prediction in predictions]
        else:
            predictions = [FramePrediction(Findings(source=MODEL_SOURCE)) for _ in frames]
            queries = list(map(self._build_given_query, frames))
        classifications = iter(self.model.predict_frames(list(filter(None, queries)), self.threshold))
        return [
            self._add_classification(prediction, next(classifications)) if query else prediction
            for prediction, query in zip(predictions, queries, strict=True)
        ]

    def _build_given_query(self, frame: FrameInput) -> PresenceQuery:
        location = self.organ_location if frame.organ_mask is None else {"mask": frame.organ_mask}
        return self.model.build_query(frame.image, self.organ or "", **location)

    def build_detected_query(self, detections: Findings) -> PresenceQuery | None:
        """Return the query for the first of `detections` that can be the primary organ, if there is one."""
        assert detections.image is not None
        for box, label in zip(detections.boxes, detections.labels.tolist(), strict=True):
            if label in self.organs_by_label and (box[2:] > box[:2]).all():
                return self.model.build_query(detections.image, self.organs_by_label[label], box=box)
        return None

    def _add_classification(self, prediction: FramePrediction, classification: Findings) -> FramePrediction:
        if classification.foreign:
            return FramePrediction(Findings(source=MODEL_SOURCE, foreign=True))
        return prediction._replace(classification=_keep_labels(classification, self.class_names))

    def get_drawn_findings(self, prediction: FramePrediction) -> Findings:
        if prediction.classification is None:
            return Findings(source=MODEL_SOURCE, foreign=prediction.is_out_of_distribution)
        return _keep_labels(prediction.classification, prediction.classification.present)

    def get_visible_classes(self, prediction: FramePrediction) -> Collection[str]:
        findings = self.get_drawn_findings(prediction)
        return {*findings.names, *findings.present}.intersection(self.class_names)

    def build_image_entries(self, prediction: FramePrediction) -> CocoResults:
        return [self.build_video_fields(prediction)["presence"] or {"primary": None}]

    def build_video_fields(self, prediction: FramePrediction) -> JsonObject:
        findings = prediction.classification
        if findings is None:
            return {"presence": None}
        return {"presence": {"primary": findings.names[0], "prompt": findings.prompt} | _encode_labels(findings)}


class FrameLabelPipeline(Pipeline):
    model: FrameLabelPredictor
    has_verdicts = True

    def __init__(self, model: FrameLabelPredictor, threshold: float | None = None) -> None:
        super().__init__(model, model.detector, threshold)

    def predict_frames(self, frames: Sequence[FrameInput], with_masks: bool = True) -> list[FramePrediction]:
        predictions = self.model.predict_frames([frame.image for frame in frames], self.threshold, with_masks)
        return [
            FramePrediction(
                findings, None if findings.foreign else _keep_labels(findings, self.class_names), candidates
            )
            for findings, candidates in predictions
        ]

    def get_drawn_findings(self, prediction: FramePrediction) -> Findings:
        if prediction.classification is None:
            return prediction.detections
        present = _keep_labels(prediction.classification, prediction.classification.present)
        return replace(prediction.detections, frame_labels=present.frame_labels)

    def get_visible_classes(self, prediction: FramePrediction) -> Collection[str]:
        return [] if prediction.classification is None else prediction.classification.present

    def build_image_entries(self, prediction: FramePrediction) -> CocoResults:
        if prediction.classification is None:
            return [{"probabilities": None, "present": []}]
        detections = encode_detections(prediction.detections, self.detector.category_ids) if self.detector else []
        return [_encode_labels(prediction.classification) | {"detections": detections}]

    def build_video_fields(self, prediction: FramePrediction) -> JsonObject:
        return {"presence": None if prediction.classification is None else _encode_labels(prediction.classification)}
