"""Features of the frozen encoders. Each frame is encoded once, and cached by its content and the encoder's weights."""

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import CLIPImageProcessor

from spatialcontext.console import create_progress_bar
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.hardware import autocast, get_compute_dtype
from spatialcontext.inference.out_of_distribution import OodClassifier, fit_ood_classifier
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.inference.presence_predictor import set_fast_attention
from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.processing_spatialcontext import SpatialContextProcessor
from spatialcontext.pretrained import save_checkpoint
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.detection.geometry import compute_input_size
from spatialcontext.tasks.presence.encoders import Encoders
from spatialcontext.training.cache import ArrayCache, compute_cache_key

DINO_PIXEL_COUNT = 224 * 392  # DINO trains at many resolutions. Other encoders default to their square training size.


class FeatureExtractor:
    """Encodes frames and prompts with the frozen encoders.

    Embeddings stay in memory. Patch features, which are about 100 times larger, are read from disk for each batch.

    Args:
        encoders: The frozen model, with its tokenizer and image normalization.
        size: The input height and width in pixels, which are rounded to whole patches. None selects the default.
        dataset: Gives the class names, and the aspect ratio of the default size.
        cache_directory: The parent of the feature cache.
    """

    def __init__(
        self, encoders: Encoders, size: tuple[int, int] | None, dataset: AnnotatedDataset, cache_directory: Path
    ) -> None:
        self.model, tokenizer, normalization = encoders
        self.classes = dataset.classes
        config = self.model.vision_model.config
        patch_size = config.patch_size
        if size is None and config.model_type.startswith("dino"):
            size = compute_input_size(dataset.frames, DINO_PIXEL_COUNT, patch_size)
        height, width = size or (config.image_size, config.image_size)
        self.grid_size = (max(1, round(height / patch_size)), max(1, round(width / patch_size)))
        self.size = (self.grid_size[0] * patch_size, self.grid_size[1] * patch_size)
        settings = {"size": {"height": self.size[0], "width": self.size[1]}, **normalization}
        self.preprocess = Preprocessor(settings, "bicubic")
        self.processor: Any = CLIPImageProcessor(**settings, do_center_crop=False)
        if tokenizer is not None:
            self.processor = SpatialContextProcessor(self.processor, tokenizer, self.classes)
        self.embedding_size = self.model.config.projection_dim if self.model.config.aligned else config.hidden_size
        set_fast_attention(self.model.vision_model)
        modules = (self.model.vision_model, self.model.visual_projection)
        weights = (tensor for module in modules for tensor in module.state_dict().values())
        self.cache_key = compute_cache_key(weights, (self.size, normalization, config.model_type))
        self.cache_directory = cache_directory
        self.image_embeddings: dict[str, Tensor] = {}  # By frame digest.
        self.prompt_embeddings: dict[str, Tensor] = {}

    @torch.no_grad()
    def _encode_image(self, image: Array) -> Array:
        """Return the embedding and the flattened patch features of an RGB `image`, as one float16 vector."""
        device = self.model.device
        with autocast(device):
            embeddings, patches = self.model.encode_image(self.preprocess(image).to(device))
        return torch.cat((embeddings[0], patches.flatten())).half().cpu().numpy()

    def _read_features(self, frame: Frame) -> Array:
        precision = str(get_compute_dtype(self.model.device)).removeprefix("torch.")
        cache = ArrayCache(self.cache_directory / f"{self.cache_key}-{precision}")
        return cache.get_or_compute(frame.digest, lambda: self._encode_image(load_rgb(frame.image)))

    def encode_frames(self, frames: Sequence[Frame], device: torch.device) -> None:
        """Move the model to `device`, and load or compute the features of `frames`."""
        self.model.to(device)
        new_frames = {frame.digest: frame for frame in frames if frame.digest not in self.image_embeddings}
        with create_progress_bar("encoding", len(new_frames), "frame") as progress_bar:
            for digest, frame in new_frames.items():
                embedding = self._read_features(frame)[: self.embedding_size]
                self.image_embeddings[digest] = torch.from_numpy(embedding.astype(np.float32))
                progress_bar.update()

    def get_image_embeddings(self, frames: Sequence[Frame]) -> Tensor:
        """Return (frame_count, embedding_size) unit vectors, for frames that `encode_frames` has received."""
        return torch.stack([self.image_embeddings[frame.digest] for frame in frames])

    def read_patch_features(self, frames: Sequence[Frame]) -> Tensor:
        """Return (frame_count, row_count, column_count, hidden_size) float16 features."""
        features = np.stack([self._read_features(frame)[self.embedding_size :] for frame in frames])
        return torch.from_numpy(features).view(len(frames), *self.grid_size, -1)

    def tokenize_prompts(self, prompts: Sequence[str]) -> dict[str, Tensor]:
        """Return the text encoder's inputs, on the model's device."""
        return {name: tensor.to(self.model.device) for name, tensor in self.processor.tokenize_prompts(prompts).items()}

    @torch.no_grad()
    def encode_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return (prompt_count, embedding_size) unit vectors on the CPU."""
        # Without batching, so that an embedding does not depend on the padding of other prompts.
        for prompt in set(prompts) - set(self.prompt_embeddings):
            self.prompt_embeddings[prompt] = self.model.encode_text(**self.tokenize_prompts([prompt]))[0].cpu()
        return torch.stack([self.prompt_embeddings[prompt] for prompt in prompts])

    def _fit_ood_field(self, training_frames: Sequence[Frame]) -> dict[str, Any] | None:
        """Return the out-of-distribution classifier as the config stores it, with rounded weights."""
        classifier = fit_ood_classifier(
            self.get_image_embeddings(training_frames).numpy(),
            lambda image: self._encode_image(image)[: self.embedding_size].astype(float),
        )
        return None if classifier is None else classifier.to_json()

    def flag_out_of_distribution(self, training_frames: Sequence[Frame], frames: Sequence[Frame]) -> list[bool]:
        """Return, for each of `frames`, whether the filter of a checkpoint trained on `training_frames` rejects it."""
        classifier = OodClassifier.from_json(self._fit_ood_field(training_frames))
        if classifier is None:
            return [False] * len(frames)
        return [classifier.is_out_of_distribution(self.image_embeddings[frame.digest].numpy()) for frame in frames]

    def create_config(self) -> SpatialContextConfig:
        """Return a copy of the encoders' config, with the dataset's classes as its labels."""
        config = deepcopy(self.model.config)
        config.id2label = dict(enumerate(self.classes))
        config.label2id = {name: label for label, name in enumerate(self.classes)}
        return config

    def save_with_head(
        self, directory: Path, head: nn.Module, config: SpatialContextConfig, training_frames: Sequence[Frame]
    ) -> None:
        """Save the encoders and `head` as a checkpoint, adding the fingerprints and the filter to `config`."""
        config.lineage = TrainingFingerprints().merge_frames(training_frames).to_json()
        config.familiar = self._fit_ood_field(training_frames)
        encoder_config = self.model.config
        self.model.config = config
        self.model.head = head
        try:
            save_checkpoint(directory, self.model, self.processor)
        finally:
            self.model.config = encoder_config
