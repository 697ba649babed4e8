"""What the three predictors share: thresholds, the out-of-distribution filter and training fingerprints."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch

from spatialcontext.data.image_probe import probe_image
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import OptionError
from spatialcontext.inference.backends import (
    CPU_BATCH_SIZE,
    GPU_BATCH_SIZE,
    Backend,
    Inputs,
    Outputs,
    RuntimeConfig,
    TorchBackend,
    run_batch,
)
from spatialcontext.inference.out_of_distribution import OodClassifier
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import map_in_threads

if TYPE_CHECKING:  # Loading one model does not import the code of the other.
    from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
    from spatialcontext.models.gsp.configuration_gsp import GSPConfig

type ConfigOverrides = Mapping[str, object]  # Fields of a detector's `GSPConfig`.

NO_OVERRIDES: ConfigOverrides = MappingProxyType({})


class BasePredictor(ABC):
    """One checkpoint or export, or an ensemble with one config and one backend for each member."""

    task: ClassVar[str]
    classes: list[str]
    thresholds: Array  # (class_count,)
    configs: Sequence[GSPConfig | SpatialContextConfig]
    backends: list[Backend]
    filter_ood = True  # An out-of-distribution frame gets empty `Findings` with `foreign` set.

    @abstractmethod
    def load_export_backend(self, directory: Path, runtime: RuntimeConfig) -> TorchBackend:
        """Load the checkpoint in `directory` as a traceable module with the documented outputs of an export."""

    @abstractmethod
    def build_sample_inputs(self, images: Sequence[Array]) -> list[Inputs]:
        """Return valid backend inputs for each of `images`, to trace and verify an export with."""

    def get_export_metadata(self) -> dict[str, list[str]]:
        """Return the model-specific entries of `export.json`."""
        return {}

    @property
    def components(self) -> list[BasePredictor]:
        """This predictor, then the context detector that its checkpoint contains, if any."""
        return [self]

    @property
    def precision(self) -> str:
        return self.backends[0].precision

    @property
    def device(self) -> torch.device:
        """Where images are preprocessed and masks are upsampled."""
        return self.backends[0].device

    @property
    def batch_size(self) -> int:
        """The number of frames that a list, a dataset or a video is predicted in at a time."""
        return CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE

    def load_batches[T, U](self, load: Callable[[T], U], sources: Iterable[T]) -> Iterator[tuple[U, ...]]:
        """Yield batches of `load(source)`. Threads load the next batch while the caller predicts the current one."""
        return batched(map_in_threads(load, sources), self.batch_size, strict=False)

    def run_members(self, samples: Sequence[Inputs]) -> list[tuple[Outputs, ...]]:
        """Run `samples` as one batch. Return, for each, the outputs of every ensemble member."""
        return list(zip(*(run_batch(backend, samples) for backend in self.backends), strict=True))

    def get_thresholds(self, threshold: float | None) -> Array:
        """Return (class_count,) thresholds: `threshold` for every class, or the checkpoint's if it is None."""
        if threshold is None:
            return self.thresholds
        if not 0 <= threshold <= 1:
            raise OptionError(f"--threshold must be from 0 to 1, not {threshold}.")
        return np.full(len(self.classes), threshold)

    @cached_property
    def training_fingerprints(self) -> list[TrainingFingerprints]:
        configs = [config for component in self.components for config in component.configs]
        return [TrainingFingerprints.from_json(config.lineage) for config in configs]

    def has_trained_on(self, path: Path) -> bool:
        """Return whether the image file matches a training frame. False is no evidence that it was held out."""
        if not any(fingerprints.digests for fingerprints in self.training_fingerprints):
            return False
        probe = probe_image(path)
        return any(
            fingerprints.match_images([probe.digest], [probe.fingerprint])[0]
            for fingerprints in self.training_fingerprints
        )

    @cached_property
    def ood_classifiers(self) -> list[OodClassifier | None]:
        return [OodClassifier.from_json(config.familiar) for config in self.configs]

    @property
    def has_ood_filter(self) -> bool:
        """Whether any of the `components` has an out-of-distribution classifier."""
        return any(any(component.ood_classifiers) for component in self.components)

    def is_out_of_distribution(self, member_outputs: Sequence[Outputs]) -> bool:
        """Return whether a majority of the members that have an out-of-distribution classifier reject the frame."""
        rejections = [
            classifier.is_out_of_distribution(outputs["frame_features"][0])
            for classifier, outputs in zip(self.ood_classifiers, member_outputs, strict=True)
            if classifier
        ]
        return self.filter_ood and 2 * sum(rejections) > len(rejections)

    def rejects_image(self, image: Array) -> bool:
        """Return whether any of the `components` finds the (height, width, 3) uint8 `image` out of distribution."""
        (member_outputs,) = self.run_members(self.build_sample_inputs([image]))
        return self.is_out_of_distribution(member_outputs)
