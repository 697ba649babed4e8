"""A detector from pretrained weights: a GSP or DAB-DETR checkpoint, DETR as a warm start, or a bare backbone."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from transformers import MODEL_FOR_BACKBONE_MAPPING, AutoConfig

from spatialcontext.errors import CheckpointError, summarize_error
from spatialcontext.models.gsp.configuration_gsp import GSPConfig
from spatialcontext.models.gsp.image_processing_gsp import GSPImageProcessor
from spatialcontext.models.gsp.modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext.tasks.detection.detr_warm_start import warm_start_from_detr
from spatialcontext.tasks.detection.init_checkpoint import ConfigFields, InitCheckpoint

# A stock checkpoint's config has transformers' defaults; these are the original DAB-DETR's.
DAB_DETR_DEFAULTS = {"dropout": 0.0, "auxiliary_loss": True, "initializer_bias_prior_prob": 0.01}
_SIZE_FIELDS = [
    f"{stack}_{size}" for stack in ("encoder", "decoder") for size in ("layers", "ffn_dim", "attention_heads")
]
_DISCARDED_FIELDS = {"model_type", "label2id", "num_labels", "thresholds", "score_shifts", "custom_pipelines"}


class InitializedModel(NamedTuple):
    model: Any
    new_tensor_names: set[str]  # The tensors that the checkpoint did not provide.


def build_processor(size: tuple[int, int], **settings: Any) -> GSPImageProcessor:
    """Return the image processor that resizes to the height and width `size`."""
    return GSPImageProcessor(size={"height": size[0], "width": size[1]}, **settings)


def _load_pretrained(model_class: Any, directory: Path, **options: Any) -> InitializedModel:
    model, report = model_class.from_pretrained(
        directory,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        dtype=torch.float32,
        use_kernels=False,
        **options,
    )
    return InitializedModel(model, set(report["missing_keys"]) | {entry[0] for entry in report["mismatched_keys"]})


def _normalize_backbone_key(key: str) -> str:
    """Remove the wrappers around the backbone, which differ between releases of transformers."""
    return re.sub(r"^(model\.)?backbone\.(conv_encoder\.)?(model\.)?(_backbone\.)?", "backbone.", key)


def _load_missing_backbone(initialized: InitializedModel, directory: Path) -> InitializedModel:
    """Load the backbone tensors that are stored under other keys. A random backbone would not learn."""
    model, new_names = initialized
    missing_keys = {key for key in new_names if "backbone" in key and not key.endswith("num_batches_tracked")}
    if not missing_keys:
        return initialized
    state_dict = model.state_dict()
    stored = {
        _normalize_backbone_key(key): value
        for file in directory.glob("*.safetensors")
        for key, value in load_file(file).items()
    }
    for key in sorted(missing_keys):
        value = stored.get(_normalize_backbone_key(key))
        if value is None or value.shape != state_dict[key].shape:
            raise CheckpointError(f"The weights in {directory} lack the backbone's {key}. Use another --init.")
        state_dict[key].copy_(value)
    return InitializedModel(model, new_names - missing_keys)


def _initialize_from_dab_detr(checkpoint: InitCheckpoint, fields: ConfigFields) -> InitializedModel:
    stored_fields = {key: value for key, value in checkpoint.config.items() if key not in _DISCARDED_FIELDS}
    config = GSPConfig(**stored_fields | fields)
    loaded = _load_pretrained(GSPDabDetrForObjectDetection, checkpoint.path, config=config)
    model, new_names = _load_missing_backbone(loaded, checkpoint.path)
    anchors_key = "model.query_refpoint_embeddings.weight"
    if anchors_key in new_names and not checkpoint.config.get("proposals_per_class"):
        anchors = load_file(checkpoint.path / "model.safetensors")[anchors_key][: config.num_queries]
        model.get_parameter(anchors_key).data[: len(anchors)] = anchors
        if len(anchors) == config.num_queries:
            new_names.remove(anchors_key)
    return InitializedModel(model, new_names)


def _initialize_from_detr(checkpoint: InitCheckpoint, fields: ConfigFields) -> InitializedModel:
    """With DETR's temperatures and activation, and a position scale of 1, the encoder's output equals DETR's."""
    sizes = {key: checkpoint.config[key] for key in [*_SIZE_FIELDS, "backbone_config"]}
    sizes["hidden_size"] = checkpoint.config["d_model"]
    detr_fields = {"temperature_height": 10000, "temperature_width": 10000, "activation_function": "relu"}
    model = GSPDabDetrForObjectDetection(GSPConfig(**sizes | detr_fields | fields))
    new_names = warm_start_from_detr(model, load_file(checkpoint.path / "model.safetensors"))
    return _load_missing_backbone(InitializedModel(model, new_names), checkpoint.path)


def _build_with_new_heads(backbone_config: Any, fields: ConfigFields) -> InitializedModel:
    model = GSPDabDetrForObjectDetection(GSPConfig(backbone_config=backbone_config, **fields))
    return InitializedModel(model, {key for key in model.state_dict() if "backbone" not in key})


def _initialize_from_timm(checkpoint: InitCheckpoint, fields: ConfigFields) -> InitializedModel:
    from spatialcontext.tasks.detection.timm_checkpoint import load_timm_weights

    backbone_config = {key: value for key, value in checkpoint.config.items() if key != "pretrained_cfg"}
    initialized = _build_with_new_heads(backbone_config, fields)
    load_timm_weights(initialized.model.model.vision_model, checkpoint.path)
    return initialized


def _initialize_from_backbone(checkpoint: InitCheckpoint, fields: ConfigFields) -> InitializedModel:
    try:
        config = AutoConfig.from_pretrained(checkpoint.path)
        model_class = MODEL_FOR_BACKBONE_MAPPING[type(config)]  # `AutoBackbone` queries the Hub even for a directory.
        last_index = len(config.stage_names) - 1
    except ValueError, KeyError, AttributeError:
        raise CheckpointError(
            f"--init {checkpoint.name} has the model_type {checkpoint.model_type!r}, which cannot start this detector. "
            "Pass a GSP, DAB-DETR or DETR checkpoint, or a transformers or timm backbone."
        ) from None
    # A ViT's middle blocks retain more spatial detail; a convolutional network's last but one stage is finer.
    is_vit = checkpoint.model_type.startswith(("dinov2", "dinov3_vit"))
    out_indices = sorted({last_index * 2 // 3 if is_vit else last_index - 1, last_index})
    backbone, new_names = _load_pretrained(model_class, checkpoint.path, out_indices=out_indices)
    # A backbone class adds its own norms to the stages that it outputs.
    if missing_keys := [key for key in new_names if "norm" not in key.lower() and not key.endswith("mask_token")]:
        raise CheckpointError(f"The weights in {checkpoint.path} lack {min(missing_keys)}. Use another --init.")
    backbone.config.name_or_path = ""
    if checkpoint.model_type == "dinov3_vit":  # Cached and trained blocks must see the same rotary embedding.
        backbone.config.update({"pos_embed_shift": None, "pos_embed_jitter": None, "pos_embed_rescale": None})
    initialized = _build_with_new_heads(backbone.config, fields)
    weights = {key: value for key, value in backbone.state_dict().items() if "num_batches_tracked" not in key}
    initialized.model.model.vision_model.load_state_dict(weights)
    return initialized


def initialize_gsp(checkpoint: InitCheckpoint, fields: ConfigFields) -> InitializedModel:
    """Build GSP-DAB-DETR from `checkpoint`. The `GSPConfig` `fields` override those of the checkpoint."""
    initializers = {
        GSPConfig.model_type: _initialize_from_dab_detr,
        "dab-detr": _initialize_from_dab_detr,
        "detr": _initialize_from_detr,
        "timm_backbone": _initialize_from_timm,
    }
    initialize = initializers.get(checkpoint.model_type, _initialize_from_backbone)
    return initialize(checkpoint, DAB_DETR_DEFAULTS | {"init_license": checkpoint.read_license()} | fields)


def initialize_baseline(checkpoint: InitCheckpoint, fields: ConfigFields) -> InitializedModel:
    """Load `checkpoint` with its transformers auto class, and with `fields` overriding its config."""
    auto_class = checkpoint.auto_class
    stored_fields = {key: value for key, value in checkpoint.config.items() if key not in ("label2id", "num_labels")}
    try:
        config = AutoConfig.for_model(**stored_fields | fields)
        loaded = _load_pretrained(auto_class, checkpoint.path, config=config)
    except ValueError as error:
        raise CheckpointError(
            f"{checkpoint.name} is not an `{auto_class.__name__}` checkpoint: {summarize_error(error)}"
        ) from None
    return _load_missing_backbone(loaded, checkpoint.path)
