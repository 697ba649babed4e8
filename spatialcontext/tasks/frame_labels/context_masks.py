"""The context of each fold: the masks that the same fold's detector predicts, on the training frames too.

The detectors of other folds trained on this fold's validation videos, so their masks would leak those into training.
"""

import shutil
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from spatialcontext.console import create_progress_bar
from spatialcontext.data.dataset import Frame
from spatialcontext.hardware import get_compute_dtype
from spatialcontext.inference.backends import RuntimeConfig
from spatialcontext.inference.detector import NO_SCORE_SHIFTS, DetectionPredictor
from spatialcontext.inference.frame_label_predictor import compute_context_masks
from spatialcontext.inference.loading import resolve_model
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.pretrained import CONTEXT_DIRECTORY, list_checkpoint_files
from spatialcontext.runs.directory import Run
from spatialcontext.structures.images import load_rgb
from spatialcontext.training.cache import ArrayCache, compute_cache_key
from spatialcontext.training.experiment import FoldJob


class _OutputCaches(NamedTuple):
    """One detector's outputs, by the frame's digest."""

    masks: ArrayCache
    ood_flags: ArrayCache


class ContextMaskProvider:
    """Predicts and caches context masks with the detectors of the `--context` run."""

    def __init__(self, run: Run, cache_directory: Path) -> None:
        resolve_model(next(iter(run.checkpoints.values())))  # Refuses the run of a baseline.
        self.run = run
        self.cache_directory = cache_directory
        self.classes = run.read_dataset().classes

    def _load_detector(self, job: FoldJob) -> DetectionPredictor:
        checkpoint = self.run.get_checkpoint_path(job.split_id)
        return DetectionPredictor([checkpoint], RuntimeConfig(job.device), NO_SCORE_SHIFTS)

    def _compute_cache_key(self, job: FoldJob) -> str:
        checkpoint = self.run.get_checkpoint_path(job.split_id)
        weights = load_file(checkpoint / "model.safetensors").values()
        ood_classifier = GSPConfig.from_pretrained(checkpoint).familiar
        return compute_cache_key(weights, ood_classifier, job.device.type, get_compute_dtype(job.device))

    def _fill_caches(self, job: FoldJob, frames: Sequence[Frame]) -> _OutputCaches:
        """Run the detector of the job's fold on those of `frames` whose outputs are not cached."""
        directory = self.cache_directory / self._compute_cache_key(job)
        caches = _OutputCaches(ArrayCache(directory / "masks"), ArrayCache(directory / "ood_flags"))
        if missing_frames := [frame for frame in frames if not all(frame.digest in cache for cache in caches)]:
            detector = self._load_detector(job)
            batches = detector.load_batches(load_rgb, [frame.image for frame in missing_frames])
            frame_outputs = chain.from_iterable(map(detector.run_backends, batches))
            with create_progress_bar(f"{job.label}: context masks", len(missing_frames), "frame") as progress_bar:
                for frame, outputs in zip(missing_frames, frame_outputs, strict=True):
                    caches.masks[frame.digest] = compute_context_masks(detector, outputs)[0].half().numpy()
                    caches.ood_flags[frame.digest] = np.array([detector.is_out_of_distribution(outputs)])
                    progress_bar.update()
        return caches

    def predict_masks(self, job: FoldJob, frames: Sequence[Frame]) -> list[Tensor]:
        """Return float16 score-weighted masks of shape (class_count, *CONTEXT_GRID_SIZE) for each of `frames`."""
        masks = self._fill_caches(job, frames).masks
        return [torch.from_numpy(masks[frame.digest]) for frame in frames]

    def flag_out_of_distribution(self, job: FoldJob, frames: Sequence[Frame]) -> list[bool]:
        """Return, for each of `frames`, whether the detector of the job's fold rejects it."""
        ood_flags = self._fill_caches(job, frames).ood_flags
        return [ood_flags[frame.digest].item() for frame in frames]

    def copy_detector(self, job: FoldJob, checkpoint: Path) -> None:
        """Copy the detector of the job's fold into the classifier's `checkpoint`."""
        directory = checkpoint / CONTEXT_DIRECTORY
        directory.mkdir()
        for path in list_checkpoint_files(self.run.get_checkpoint_path(job.split_id)):
            shutil.copyfile(path, directory / path.name)
