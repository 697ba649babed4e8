"""The app's predictors, and the values of the page's controls."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from spatialcontext.errors import OptionError
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.inference.frame_label_predictor import FrameLabelPredictor
from spatialcontext.inference.loading import load_predictor
from spatialcontext.inference.predictor import BasePredictor
from spatialcontext.inference.presence_predictor import PresencePredictor
from spatialcontext.structures.boxes import Array

DISPLAY_SIZE = 760  # The longer side of a displayed image: about its size on the page, so that text stays legible.
INVALID_THRESHOLD_MESSAGE = "The threshold must be a number from 0 to 1."
_MODEL_KINDS = {"detector": "detector", "classifier": "classifier", "labeller": "frame-label model"}


class Click(NamedTuple):
    """A click that locates `organ` in the image file `path`. `x` and `y` are fractions of its width and height."""

    path: str
    organ: str
    x: float
    y: float

    def to_image_point(self, image: Array) -> tuple[int, int]:
        """Return the column and row of the clicked pixel in `image`, which may have any size."""
        height, width = image.shape[:2]
        return min(max(int(self.x * width), 0), width - 1), min(max(int(self.y * height), 0), height - 1)


class Controls(NamedTuple):
    """The values of the controls that both tabs share."""

    use_class_thresholds: bool
    slider_value: float | None  # As typed: None if the field is empty, and possibly out of range.
    organ: str

    @property
    def is_valid(self) -> bool:
        return self.use_class_thresholds or (self.slider_value is not None and 0 <= self.slider_value <= 1)

    @property
    def threshold(self) -> float | None:
        """The threshold of all classes, or None for the model's own, which also replace an invalid value."""
        return self.slider_value if self.is_valid and not self.use_class_thresholds else None


class AppModels:
    """At most one predictor of each kind. Without a detector, that of the frame-label model is used."""

    def __init__(self, models: Sequence[Path | str], device: str | None = None) -> None:
        self.predictors = [load_predictor(model, device=device) for model in models]
        if not models or len({predictor.task for predictor in self.predictors}) != len(models):
            raise OptionError("The app takes a detector, a classifier, a frame-label model, or one of each.")
        self.presence_classifier = self._find_predictor(PresencePredictor)
        self.frame_classifier = self._find_predictor(FrameLabelPredictor)
        context_detector = self.frame_classifier.detector if self.frame_classifier else None
        self.detector = self._find_predictor(DetectionPredictor) or context_detector
        self._names = {
            component: Path(model).absolute().name
            for model, predictor in zip(models, self.predictors, strict=True)
            for component in predictor.components
        }

    def _find_predictor[T](self, predictor_type: type[T]) -> T | None:
        return next((predictor for predictor in self.predictors if isinstance(predictor, predictor_type)), None)

    def describe_model(self, predictor: BasePredictor) -> str:
        """Return the kind of `predictor` and the last part of its path or Hub id, such as `the detector "run"`."""
        name = self._names[predictor]
        kind = _MODEL_KINDS[predictor.task]
        return f"the {kind}" if name == predictor.task else f'the {kind} "{name}"'

    @property
    def primary_organs(self) -> list[str]:
        return self.presence_classifier.primaries if self.presence_classifier else []

    @property
    def dependent_classes(self) -> list[str]:
        """The detector's classes that have a prior."""
        if self.detector is None:
            return []
        pairs = self.detector.config.get_class_field("prior_pairs")
        return list(dict.fromkeys(self.detector.classes[dependent] for dependent, _ in pairs))
