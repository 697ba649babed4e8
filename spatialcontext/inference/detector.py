"""The GSP-DAB-DETR predictor: from an image to boxes and masks."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Literal, overload

import numpy as np
import torch
from scipy.special import logit

from spatialcontext.errors import OptionError
from spatialcontext.files import read_json
from spatialcontext.inference.backends import (
    Inputs,
    Outputs,
    RuntimeConfig,
    TorchBackend,
    is_export,
    load_backend,
    run_batch,
)
from spatialcontext.inference.detector_module import load_detector_backend
from spatialcontext.inference.mask_upsampling import upsample_masks
from spatialcontext.inference.predictor import NO_OVERRIDES, BasePredictor, ConfigOverrides
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.models.gsp.gsp_boxes import compute_cell_centers
from spatialcontext.models.gsp.gsp_fusion import fuse_boxes
from spatialcontext.models.gsp.gsp_postprocessing import select_detections
from spatialcontext.models.gsp.gsp_prior import GaussianSpatialPrior
from spatialcontext.structures.boxes import Array, cxcywh_to_xyxy, xyxy_to_cxcywh
from spatialcontext.structures.findings import AnnotationSource, Findings, concatenate_findings
from spatialcontext.structures.images import ImageInput, as_rgb

MIN_SCORE = 1e-4  # Before the score shifts, so that they do not change which candidates exist.
DEFAULT_BOX_THRESHOLD = 0.3  # For a checkpoint without masks or fitted thresholds. Focal-loss scores are low.
NO_SCORE_SHIFTS: ConfigOverrides = {"score_shifts": None}
DETECTOR_SOURCE = AnnotationSource(is_model=True, name="GSP-DAB-DETR")


def fuse_ensemble(members: Sequence[Findings]) -> Findings:
    """Merge the candidates of an ensemble's `members` by weighted boxes fusion, sorted by descending score.

    A cluster has at most one box of each member, and a member without one contributes the score 0. The cluster keeps
    the mask of its highest-scoring box.
    """
    fused = concatenate_findings(members)
    boxes = xyxy_to_cxcywh(fused.boxes)
    membership = np.repeat(np.eye(len(members)), [len(member) for member in members], 1)  # (member_count, box_count)
    for label in np.unique(fused.labels):
        is_in_class = fused.labels == label
        arrays = (fused.scores[None, is_in_class], boxes[None, is_in_class], membership[:, is_in_class])
        fused_scores, fused_boxes = fuse_boxes(*map(torch.from_numpy, arrays))
        fused.scores[is_in_class] = fused_scores[0].numpy()
        boxes[is_in_class] = fused_boxes[0].numpy()
    fused.boxes = cxcywh_to_xyxy(boxes)
    return fused.take(fused.scores > 0).sort_by_score()


class DetectionPredictor(BasePredictor):
    """Detects and segments structures. Call it with an image.

    PyTorch backends return logits without the config's `score_shifts`, which are added once when candidates are
    selected, so the same forward pass can also give a frame-label classifier its unshifted context. The graph of an
    export has the shifts built in.

    Args:
        directories: One checkpoint or export, or the members of an ensemble.
        runtime: The device and precision.
        config_overrides: `GSPConfig` fields to replace. With `NO_SCORE_SHIFTS`, scores stay unshifted.
        extra_outputs: More fields of a checkpoint's `GSPOutput`, for `run_backends` to return.
    """

    task: ClassVar[Literal["detector"]] = "detector"
    configs: list[GSPConfig]

    def __init__(
        self,
        directories: Sequence[Path],
        runtime: RuntimeConfig,
        config_overrides: ConfigOverrides = NO_OVERRIDES,
        extra_outputs: Sequence[str] = (),
    ) -> None:
        self.configs = [GSPConfig.from_pretrained(directory) for directory in directories]
        self.config = self.configs[0]
        self.config_overrides = config_overrides
        self.backends_apply_shifts = is_export(directories[0])
        if is_export(directories[0]) and any(getattr(self.config, name) for name in config_overrides):
            raise OptionError(
                f"The passes of the export {directories[0]} are fixed. For a single pass, export its checkpoint with "
                "--no-views."
            )
        for config in self.configs:
            config.update(dict(config_overrides))

        self.classes = self.config.class_names
        self.category_ids = self.config.get_class_field("category_ids") or list(range(len(self.classes)))
        prior_anchors = {anchor for _, anchor in self.config.get_class_field("prior_pairs")}
        self.anchors = self.config.get_class_field("anchor_classes") or sorted(prior_anchors)
        defaults = [0.5 if self.config.outlines else DEFAULT_BOX_THRESHOLD] * len(self.classes)
        self.thresholds = np.mean([config.get_class_field("thresholds") or defaults for config in self.configs], 0)

        load_unshifted = partial(
            load_detector_backend, config_overrides={**config_overrides, **NO_SCORE_SHIFTS}, extra_outputs=extra_outputs
        )
        self.backends = [load_backend(directory, runtime, load_unshifted) for directory in directories]
        processor_configs = [read_json(directory / "preprocessor_config.json") for directory in directories]
        self.preprocessors = [Preprocessor(config, device=self.device) for config in processor_configs]

    @overload
    def __call__(self, image: ImageInput, threshold: float | None = None) -> Findings: ...
    @overload
    def __call__(self, image: list[ImageInput], threshold: float | None = None) -> list[Findings]: ...
    def __call__(
        self, image: ImageInput | list[ImageInput], threshold: float | None = None
    ) -> Findings | list[Findings]:
        """Return the detections in `image` by descending score, or a list of them for a list of images.

        Args:
            image: A path, a PIL image or an RGB array, or a list of them.
            threshold: The minimum score for all classes. Default: the checkpoint's threshold for each class.
        """
        if isinstance(image, list | tuple):
            return list(self.iterate_predictions(image, threshold))
        return self.apply_thresholds(self.predict_candidates([as_rgb(image)]), threshold)[0]

    def iterate_predictions(self, images: Iterable[Any], threshold: float | None = None) -> Iterator[Findings]:
        """Yield the detections in each of `images`, which are decoded in threads and predicted in batches."""
        for batch in self.load_batches(as_rgb, images):
            yield from self.apply_thresholds(self.predict_candidates(batch), threshold)

    def run_backends(self, images: Sequence[Array]) -> list[tuple[Outputs, ...]]:
        """Return, for each (height, width, 3) uint8 image of one batch, the raw outputs of every ensemble member."""
        member_batches = [
            run_batch(backend, [{"pixel_values": preprocess(image)} for image in images])
            for backend, preprocess in zip(self.backends, self.preprocessors, strict=True)
        ]
        return list(zip(*member_batches, strict=True))

    def predict_candidates(self, images: Sequence[Array]) -> list[Findings]:
        """Return all detections above `MIN_SCORE` in one batch. They have `mask_logits`, since upsampling is slow."""
        return list(map(self.decode_candidates, images, self.run_backends(images), strict=True))

    def decode_candidates(self, image: Array, member_outputs: Sequence[Outputs]) -> Findings:
        """Return the candidates of `image`, given its entry in the result of `run_backends`."""
        if self.is_out_of_distribution(member_outputs):
            return Findings(self.classes, source=DETECTOR_SOURCE, foreign=True, image=image)
        members = zip(self.configs, member_outputs, strict=True)
        candidates = [self._select_candidates(config, outputs, image) for config, outputs in members]
        return candidates[0] if len(candidates) == 1 else fuse_ensemble(candidates)

    def apply_thresholds(
        self, batch: Sequence[Findings], threshold: float | None = None, with_masks: bool = True
    ) -> list[Findings]:
        """Return the candidates in `batch` that reach `get_thresholds(threshold)`.

        Their masks get the size of their image or, without `with_masks`, stay `mask_logits`.
        """
        thresholds = self.get_thresholds(threshold)
        detections = [candidates.take(candidates.scores >= thresholds[candidates.labels]) for candidates in batch]
        if not with_masks:
            return detections
        return upsample_masks(detections, [as_rgb(candidates.image).shape[:2] for candidates in batch], self.device)

    def _select_candidates(self, config: GSPConfig, outputs: Outputs, image: Array) -> Findings:
        logits = torch.from_numpy(outputs["logits"][0])
        shifts = logits.new_tensor(config.get_class_field("score_shifts") or 0)
        if not self.backends_apply_shifts:
            logits = logits + shifts
        logits = logits.where(logits > shifts + logit(MIN_SCORE), -math.inf)
        boxes = torch.from_numpy(outputs["pred_boxes"][0])
        selected = select_detections(logits, boxes, image.shape[:2], 0, config.most_detections)
        query_indices = selected.query_indices.tolist()
        return Findings(
            self.classes,
            boxes=selected.boxes.double().numpy(),
            labels=selected.labels.numpy(),
            scores=logits[selected.query_indices, selected.labels].double().sigmoid().numpy(),  # float32 saturates.
            mask_logits=[outputs["pred_masks"][0, index] for index in query_indices] if config.outlines else [],
            source=DETECTOR_SOURCE,
            image=image,
        )

    def compute_prior_map(self, detections: Findings, width: int, height: int, rows: int = 90) -> Array:
        """Return the spatial prior of each class, given the highest-scoring box of each anchor.

        Args:
            detections: By descending score, with boxes in an image of `width` x `height` pixels.
            rows: The height of the map. Its width follows from the image's aspect ratio.

        Returns:
            (rows, columns, class_count) values from 0 to 1.
        """
        class_count = len(self.classes)
        grid_size = (rows, max(1, round(rows * width / height)))
        if not self.config.get_class_field("prior_pairs"):
            return np.zeros((*grid_size, class_count))
        boxes = torch.ones(1, class_count, 4)
        is_detected = torch.zeros(1, class_count)
        for box, label in zip(detections.boxes[::-1], detections.labels[::-1], strict=True):
            boxes[0, label] = torch.from_numpy(xyxy_to_cxcywh(box / ([width, height] * 2)))
            is_detected[0, label] = 1
        points = compute_cell_centers(grid_size, boxes.device)[None]
        scores = GaussianSpatialPrior(self.config).compute_class_scores(boxes, is_detected, points)
        return scores.view(*grid_size, class_count).numpy()

    def load_export_backend(self, directory: Path, runtime: RuntimeConfig) -> TorchBackend:
        return load_detector_backend(directory, runtime, self.config_overrides)

    def build_sample_inputs(self, images: Sequence[Array]) -> list[Inputs]:
        return [{"pixel_values": self.preprocessors[0](image)} for image in images]
