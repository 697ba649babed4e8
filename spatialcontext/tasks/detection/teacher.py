"""A fold's teacher in distillation: soft masks and boxes for unlabelled frames, cached on disk."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from safetensors.torch import load_file

from spatialcontext.console import create_progress_bar
from spatialcontext.data.dataset import Frame
from spatialcontext.hardware import get_compute_dtype
from spatialcontext.inference.backends import Outputs, RuntimeConfig
from spatialcontext.inference.detector import NO_SCORE_SHIFTS, DetectionPredictor
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.training.cache import ArrayCache, compute_cache_key
from spatialcontext.training.experiment import DeviceContext

# For unshifted scores. The fitted thresholds lie around it, but they depend on the labels of held-out videos.
MIN_BOX_SCORE = 0.4
MIN_PEAK_PROBABILITY = 0.25  # A fainter class is absent. The Dice loss would weight it like any other.
_REJECTED = np.empty(0)  # For an out-of-distribution frame, in place of the (n, 5) xyxy boxes and class indices.


def _quantize_soft_masks(member_outputs: Sequence[Outputs]) -> Array:
    """Return the ensemble's mean class probabilities, as (class_count, height, width) uint8."""
    first, *others = (outputs["class_probabilities"][0] for outputs in member_outputs)
    size = first.shape[:0:-1]
    resized = [np.stack([cv2.resize(channel, size) for channel in other]) for other in others]
    probabilities = np.mean([first, *resized], 0)
    is_present = probabilities.max((1, 2), keepdims=True) >= MIN_PEAK_PROBABILITY
    return (255 * probabilities * is_present).round().astype(np.uint8)


class Teacher:
    """One checkpoint, or an ensemble of `checkpoints`. Its weights are loaded only while there are frames to label."""

    def __init__(self, checkpoints: Sequence[Path], device_context: DeviceContext, cache_directory: Path) -> None:
        self.checkpoints = checkpoints
        self.device = device_context.device
        self.accelerator = device_context.accelerator
        weights = (tensor for path in checkpoints for tensor in load_file(path / "model.safetensors").values())
        key = compute_cache_key(weights, self.device.type, get_compute_dtype(self.device))
        self.soft_masks = ArrayCache(cache_directory / f"teacher-{key}" / "masks")
        self.instances = ArrayCache(cache_directory / f"teacher-{key}" / "instances")

    def _load_predictor(self) -> DetectionPredictor:
        runtime = RuntimeConfig(self.device)
        return DetectionPredictor(self.checkpoints, runtime, NO_SCORE_SHIFTS, extra_outputs=["class_probabilities"])

    def _select_missing(self, frames: Sequence[Frame]) -> list[Frame]:
        return [frame for frame in frames if frame.digest not in self.instances or frame.digest not in self.soft_masks]

    def _write_labels(self, predictor: DetectionPredictor, frames: Sequence[Frame], description: str) -> None:
        with create_progress_bar(description, len(frames), "frame") as progress_bar:
            for batch in predictor.load_batches(lambda frame: (frame.digest, load_rgb(frame.image)), frames):
                digests, images = zip(*batch, strict=True)
                for digest, image, outputs in zip(digests, images, predictor.run_backends(images), strict=True):
                    candidates = predictor.decode_candidates(image, outputs)
                    instances = np.column_stack((candidates.boxes, candidates.labels))
                    is_kept = candidates.scores >= MIN_BOX_SCORE
                    self.soft_masks[digest] = _quantize_soft_masks(outputs)
                    self.instances[digest] = _REJECTED if candidates.foreign else instances[is_kept]
                progress_bar.update(len(batch))

    def estimate_seconds(self, frames: Sequence[Frame]) -> float:
        """Label two batches of `frames`, and extrapolate from the second to those that are not cached."""
        if not (missing_frames := self._select_missing(frames)):
            return 0.0
        predictor = self._load_predictor()
        batch = missing_frames[: predictor.batch_size]
        self._write_labels(predictor, batch, "labelling")
        start_time = time.perf_counter()
        self._write_labels(predictor, batch, "labelling")
        frame_seconds = (time.perf_counter() - start_time) / len(batch)
        return frame_seconds * len(missing_frames) / self.accelerator.num_processes

    def label_frames(self, frames: Sequence[Frame], description: str) -> dict[Frame, Frame]:
        """Map each of `frames` that is in distribution to a copy with the teacher's boxes. Call it in every process."""
        shard = frames[self.accelerator.process_index :: self.accelerator.num_processes]
        for required_frames in (shard, frames):  # The second pass is for processes that share no file system.
            if missing_frames := self._select_missing(required_frames):
                self._write_labels(self._load_predictor(), missing_frames, description)
            self.accelerator.wait_for_everyone()
        instances = {frame: self.instances[frame.digest] for frame in frames}
        return {frame: _add_instances(frame, rows) for frame, rows in instances.items() if rows.ndim == 2}


def _add_instances(frame: Frame, instances: Array) -> Frame:
    labels = instances[:, 4].astype(np.int64)
    findings = Findings(frame.ground_truth.classes, instances[:, :4], labels, source=MODEL_SOURCE)
    presence = np.isin(np.arange(len(frame.presence)), labels).astype(np.int8)
    return replace(frame, ground_truth=findings, presence=presence)
