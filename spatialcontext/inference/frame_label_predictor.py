"""The frame-label predictor: from an image to the probability of each label, with a detector's masks as context."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from spatialcontext.errors import CheckpointError
from spatialcontext.files import read_json
from spatialcontext.inference.backends import Inputs, Outputs, RuntimeConfig, TorchBackend, load_backend
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.inference.predictor import NO_OVERRIDES, BasePredictor, ConfigOverrides
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.inference.presence_predictor import CLASSIFIER_SOURCE, ClassifierModule
from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.modeling_mask_pooling import outline_maps
from spatialcontext.pretrained import CONTEXT_DIRECTORY
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import ImageInput, as_rgb


class FrameLabelPrediction(NamedTuple):
    findings: Findings  # The frame labels, with the detections of the context detector.
    candidates: Findings | None  # That detector's detections before thresholding.


class FrameLabelModule(ClassifierModule):
    def forward(self, pixel_values: Tensor, context_maps: Tensor | None = None) -> dict[str, Tensor]:
        output = self.model.classify_frame(pixel_values.to(self.model.vision_model.dtype), context_maps)
        return {name: output[name] for name in self.output_names}


def compute_context_masks(detector: DetectionPredictor, member_outputs: Sequence[Outputs]) -> Tensor:
    """Return (1, class_count, rows, columns) masks weighted by unshifted scores, averaged over the ensemble.

    `member_outputs` is an entry of `detector.run_backends`. Only an export has shifts that must be subtracted.
    """
    member_masks = []
    for outputs, config in zip(member_outputs, detector.configs, strict=True):
        applied_shifts = config.get_class_field("score_shifts") if detector.backends_apply_shifts else None
        member_masks.append(outline_maps(outputs, applied_shifts))
    return torch.stack(member_masks).mean(0)


def _find_context_detector(checkpoint: Path) -> Path:
    directory = checkpoint / CONTEXT_DIRECTORY
    if not (directory / "config.json").is_file():
        raise CheckpointError(f"{checkpoint} lacks its context detector, {directory}. Copy the whole checkpoint.")
    return directory


class FrameLabelPredictor(BasePredictor):
    """Predicts labels of the whole frame, using the detector that its checkpoint contains. Call it with an image.

    Args:
        directories: One checkpoint or export, or the members of an ensemble.
        runtime: The device and precision.
        config_overrides: Fields to replace in the config of the context detector.
    """

    task: ClassVar[Literal["labeller"]] = "labeller"
    configs: list[SpatialContextConfig]

    def __init__(
        self, directories: Sequence[Path], runtime: RuntimeConfig, config_overrides: ConfigOverrides = NO_OVERRIDES
    ) -> None:
        self.configs = [SpatialContextConfig.from_pretrained(directory) for directory in directories]
        self.config = self.configs[0]
        self.classes = [self.config.id2label[index] for index in range(self.config.num_labels)]
        self.thresholds = np.mean([config.thresholds or [0.5] * len(self.classes) for config in self.configs], 0)
        self.detector: DetectionPredictor | None = None
        if self.config.context_classes:
            detector_directories = [_find_context_detector(directory) for directory in directories]
            self.detector = DetectionPredictor(detector_directories, runtime, config_overrides)
        self.backends = [load_backend(directory, runtime, self.load_export_backend) for directory in directories]
        self.preprocess = Preprocessor(read_json(directories[0] / "preprocessor_config.json"), "bicubic", self.device)

    @property
    def components(self) -> list[BasePredictor]:
        return [self, self.detector] if self.detector else [self]

    @overload
    def __call__(self, image: ImageInput, threshold: float | None = None) -> Findings: ...
    @overload
    def __call__(self, image: list[ImageInput], threshold: float | None = None) -> list[Findings]: ...
    def __call__(
        self, image: ImageInput | list[ImageInput], threshold: float | None = None
    ) -> Findings | list[Findings]:
        """Return `Findings` with the labels' `probabilities` and the context detections, or a list for a list.

        Args:
            image: A path, a PIL image or an RGB array, or a list of them.
            threshold: The minimum probability for `present`. Default: the checkpoint's threshold for each label.
        """
        if isinstance(image, list | tuple):
            return list(self.iterate_predictions(image, threshold))
        return self.predict_frames([as_rgb(image)], threshold)[0].findings

    def iterate_predictions(self, images: Iterable[Any], threshold: float | None = None) -> Iterator[Findings]:
        """Yield the findings in each of `images`, which are decoded in threads and predicted in batches."""
        for batch in self.load_batches(as_rgb, images):
            yield from (prediction.findings for prediction in self.predict_frames(batch, threshold))

    def predict_frames(
        self, images: Sequence[Array], threshold: float | None = None, with_masks: bool = True
    ) -> list[FrameLabelPrediction]:
        """Predict one batch of (height, width, 3) uint8 `images`. `with_masks` is that of the detector."""
        detector_outputs = self._run_detector(images)
        candidates = detections = [Findings(image=image) for image in images]
        if self.detector:
            candidates = list(map(self.detector.decode_candidates, images, detector_outputs, strict=True))
            detections = self.detector.apply_thresholds(candidates, with_masks=with_masks)
        classifier_outputs = self.run_members(list(map(self._build_inputs, images, detector_outputs, strict=True)))
        predictions = []
        for index, member_outputs in enumerate(classifier_outputs):
            if detections[index].foreign or self.is_out_of_distribution(member_outputs):
                rejected = Findings(source=CLASSIFIER_SOURCE, foreign=True, image=images[index])
                predictions.append(FrameLabelPrediction(rejected, None))
            else:
                findings = self._add_frame_labels(detections[index], member_outputs, threshold)
                predictions.append(FrameLabelPrediction(findings, candidates[index] if self.detector else None))
        return predictions

    def rejects_image(self, image: Array) -> bool:
        (prediction,) = self.predict_frames([image], with_masks=False)
        return prediction.findings.foreign

    def _run_detector(self, images: Sequence[Array]) -> list[tuple[Outputs, ...]]:
        return self.detector.run_backends(images) if self.detector else [()] * len(images)

    def _add_frame_labels(
        self, detections: Findings, member_outputs: Sequence[Outputs], threshold: float | None
    ) -> Findings:
        probabilities = np.mean([outputs["probabilities"][0] for outputs in member_outputs], 0)
        frame_labels = dict(zip(self.classes, probabilities.astype(float).round(6).tolist(), strict=True))
        present = [self.classes[index] for index in np.flatnonzero(probabilities >= self.get_thresholds(threshold))]
        return replace(detections, frame_labels=frame_labels, present=present, source=CLASSIFIER_SOURCE)

    def _build_inputs(self, image: Array, detector_outputs: Sequence[Outputs]) -> Inputs:
        inputs = {"pixel_values": self.preprocess(image)}
        if self.detector:
            inputs["context_maps"] = compute_context_masks(self.detector, detector_outputs)
        return inputs

    def load_export_backend(self, directory: Path, runtime: RuntimeConfig) -> TorchBackend:
        return TorchBackend(FrameLabelModule(directory, runtime), runtime)

    def build_sample_inputs(self, images: Sequence[Array]) -> list[Inputs]:
        return list(map(self._build_inputs, images, self._run_detector(images), strict=True))
