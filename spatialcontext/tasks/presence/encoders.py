"""Loading of the frozen encoders: BiomedCLIP's open_clip files, a transformers CLIP, or two unaligned encoders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, BertTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from spatialcontext.errors import CheckpointError, OptionError
from spatialcontext.files import read_json
from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel
from spatialcontext.pretrained import (
    PROCESSOR_CONFIG_FILES,
    VOCABULARY_FILES,
    fetch_checkpoint,
    read_license,
    validate_vocabulary,
)
from spatialcontext.tasks.presence.open_clip_conversion import convert_state_dict, infer_config

OPEN_CLIP_CONFIG_FILE = "open_clip_config.json"
_FETCH_HINT = (
    "Download it and pass its directory as --image-encoder, or use separate encoders: "
    "--image-encoder facebook/dinov2-small --text-encoder sentence-transformers/all-MiniLM-L6-v2."
)

type Normalization = dict[str, list[float]]  # The `image_mean` and `image_std` arguments of an image processor.


class Encoders(NamedTuple):
    """A frozen `SpatialContextModel` with an untrained head, its tokenizer if it has one, and its normalization."""

    model: Any
    tokenizer: PreTrainedTokenizerBase | None
    normalization: Normalization


def _build_frozen_model(config: SpatialContextConfig, weights: dict[str, Tensor]) -> Any:
    model = SpatialContextModel(config)
    initial_weights = {
        key: tensor for key, tensor in model.state_dict().items() if key.startswith("head.") or key == "logit_scale"
    }
    model.load_state_dict(initial_weights | {key: tensor for key, tensor in weights.items() if ".pooler." not in key})
    return model.eval().requires_grad_(False)


def convert_open_clip(open_clip_weights: dict[str, Tensor]) -> Any:
    """Return a frozen `SpatialContextModel` that equals open_clip's timm ViT with a BERT text encoder."""
    weights = convert_state_dict(open_clip_weights)
    return _build_frozen_model(infer_config(weights), weights)


def _build_normalization(mean: Sequence[float] | None, std: Sequence[float] | None) -> Normalization:
    return {"image_mean": list(mean or OPENAI_CLIP_MEAN), "image_std": list(std or OPENAI_CLIP_STD)}


def _read_normalization(directory: Path) -> Normalization:
    for name in PROCESSOR_CONFIG_FILES:
        if (directory / name).is_file():
            content = read_json(directory / name)
            settings = content.get("image_processor", content)
            return _build_normalization(settings.get("image_mean"), settings.get("image_std"))
    raise CheckpointError(f"{directory} has no preprocessor_config.json, so its image normalization is unknown.")


def _load_tokenizer(directory: Path, tokenizer_class: Any = AutoTokenizer) -> PreTrainedTokenizerBase:
    validate_vocabulary(directory)
    return tokenizer_class.from_pretrained(directory)


def _load_complete_model(directory: Path) -> Any:
    """Refuse missing tensors, which transformers would initialize randomly. The pooler and mask token are unused."""
    model, report = AutoModel.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True, use_kernels=False
    )
    if missing_keys := [key for key in report["missing_keys"] if "pooler" not in key and "mask_token" not in key]:
        raise CheckpointError(f"The weights in {directory} lack {min(missing_keys)}. Download the whole checkpoint.")
    return model


def _load_open_clip(directory: Path) -> Encoders:
    if (path := directory / "open_clip_model.safetensors").exists():
        weights = load_file(path)
    else:
        weights = torch.load(directory / "open_clip_pytorch_model.bin", "cpu", weights_only=True)
    config = read_json(directory / OPEN_CLIP_CONFIG_FILE)
    try:
        if config["model_cfg"]["text_cfg"].get("hf_pooler_type") != "cls_last_hidden_state_pooler":
            raise KeyError("a text encoder that pools its first token")
        model = convert_open_clip(weights)
    except (KeyError, RuntimeError) as error:
        raise CheckpointError(
            f"{directory} is an open_clip model with another architecture than BiomedCLIP: it lacks {error}."
        ) from None
    preprocessing = config.get("preprocess_cfg", {})
    normalization = _build_normalization(preprocessing.get("mean"), preprocessing.get("std"))
    return Encoders(model, _load_tokenizer(directory, BertTokenizer), normalization)


def _load_clip(directory: Path) -> Encoders:
    clip = _load_complete_model(directory)
    config = SpatialContextConfig(
        vision_config=clip.config.vision_config,
        text_config=clip.config.text_config,
        projection_dim=clip.config.projection_dim,
    )
    model = _build_frozen_model(config, clip.state_dict())
    return Encoders(model, _load_tokenizer(directory), _read_normalization(directory))


def _load_vision_transformer(directory: Path) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
    model = _load_complete_model(directory)
    if not all(isinstance(getattr(model.config, name, None), int) for name in ("patch_size", "hidden_size")):
        raise CheckpointError(f"--image-encoder {directory} is not a plain vision transformer, such as ViT or DINOv2.")
    return model.config, model.state_dict(prefix="vision_model.")


def _load_unaligned_encoders(image_directory: Path, text_directory: Path) -> Encoders:
    tokenizer = _load_tokenizer(text_directory)
    vision_config, weights = _load_vision_transformer(image_directory)
    text_model = _load_complete_model(text_directory)
    weights |= text_model.state_dict(prefix="text_model.")
    config = SpatialContextConfig(vision_config=vision_config, text_config=text_model.config, aligned=False)
    return Encoders(_build_frozen_model(config, weights), tokenizer, _read_normalization(image_directory))


def _is_open_clip(directory: Path) -> bool:
    return (directory / OPEN_CLIP_CONFIG_FILE).is_file()


def _has_text_encoder(directory: Path) -> bool:
    return _is_open_clip(directory) or read_json(directory / "config.json").get("model_type") == "clip"


def _record_licenses(encoders: Encoders, *directories: Path) -> Encoders:
    """Store the license of each of `directories` in the model's config, for the model card."""
    licenses = [read_license(directory) for directory in directories]
    if any(licenses):
        encoders.model.config.init_license = " + ".join(name or "not stated" for name in licenses)
    return encoders


def load_encoders(image_encoder: str, text_encoder: str | None) -> Encoders:
    """Load a CLIP checkpoint, or a vision transformer with a `text_encoder`. Each is a Hub id or a directory."""
    required_files = PROCESSOR_CONFIG_FILES if text_encoder else VOCABULARY_FILES
    directory = fetch_checkpoint(image_encoder, _FETCH_HINT, required_files=required_files)
    has_text_encoder = _has_text_encoder(directory)
    if text_encoder is not None:
        if has_text_encoder:
            raise OptionError(f"--image-encoder {image_encoder} includes a text encoder: leave out --text-encoder.")
        text_directory = fetch_checkpoint(text_encoder, required_files=VOCABULARY_FILES)
        return _record_licenses(_load_unaligned_encoders(directory, text_directory), directory, text_directory)
    if not has_text_encoder:
        raise OptionError(f"--image-encoder {image_encoder} includes no text encoder: add --text-encoder.")
    encoders = _load_open_clip(directory) if _is_open_clip(directory) else _load_clip(directory)
    return _record_licenses(encoders, directory)


def load_image_encoder(image_encoder: str) -> Encoders:
    """Load a vision transformer, or the image encoder of a CLIP checkpoint, for a model without text prompts."""
    directory = fetch_checkpoint(image_encoder, required_files=(*PROCESSOR_CONFIG_FILES, OPEN_CLIP_CONFIG_FILE))
    if not _has_text_encoder(directory):
        vision_config, weights = _load_vision_transformer(directory)
        config = SpatialContextConfig(vision_config=vision_config, aligned=False, context_classes=[])
        encoders = Encoders(_build_frozen_model(config, weights), None, _read_normalization(directory))
        return _record_licenses(encoders, directory)
    model, _, normalization = load_encoders(image_encoder, None)
    model.config.context_classes = []
    weights = {key: tensor for key, tensor in model.state_dict().items() if key.startswith(("vision_", "visual_"))}
    return Encoders(_build_frozen_model(model.config, weights), None, normalization)
