"""Conversion of BiomedCLIP's open_clip weights to the state dict and config of `SpatialContextModel`."""

import re

from torch import Tensor
from transformers import BertConfig, CLIPVisionConfig

from spatialcontext.models.classifier.configuration_spatialcontext import SpatialContextConfig

ATTENTION_HEAD_SIZE = 64  # In every ViT and BERT of this family. The weights do not record it.
_KEY_REPLACEMENTS = {
    r"^visual\.trunk\.blocks\.": "vision_model.encoder.layers.",
    r"\.norm([12])\.": r".layer_norm\1.",
    r"\.attn\.proj\.": ".self_attn.out_proj.",
    r"^visual\.trunk\.norm\.": "vision_model.post_layernorm.",
    r"^visual\.trunk\.patch_embed\.proj\.": "vision_model.embeddings.patch_embedding.",
    r"^visual\.head\.proj\.": "visual_projection.",
    r"^text\.transformer\.": "text_model.",
    r"^text\.proj\.": "text_projection.",
}


def convert_state_dict(open_clip_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename and reshape the weights of open_clip's timm ViT with a BERT text encoder. The outputs stay equal."""
    weights = dict(open_clip_weights)
    weights.pop("text.transformer.embeddings.position_ids", None)
    # CLIP's patch embedding has no bias, so the bias is added to the position embedding of each patch.
    position_embeddings = weights.pop("visual.trunk.pos_embed")[0].clone()
    position_embeddings[1:] += weights.pop("visual.trunk.patch_embed.proj.bias")
    converted = {
        "vision_model.embeddings.class_embedding": weights.pop("visual.trunk.cls_token").flatten(),
        "vision_model.embeddings.position_embedding.weight": position_embeddings,
    }
    for key, tensor in weights.items():
        for pattern, replacement in _KEY_REPLACEMENTS.items():
            key = re.sub(pattern, replacement, key)
        if ".attn.qkv." in key:
            for name, chunk in zip("qkv", tensor.chunk(3), strict=True):
                converted[key.replace("attn.qkv", f"self_attn.{name}_proj")] = chunk
        else:
            converted[key] = tensor
    return converted


def _infer_layer_sizes(weights: dict[str, Tensor], layer_prefix: str, mlp_name: str) -> dict[str, int]:
    """Return the size fields of an encoder's config, from the first linear layer `mlp_name` of each of its MLPs."""
    intermediate_size, hidden_size = weights[f"{layer_prefix}.0.{mlp_name}.weight"].shape
    layer_count = sum(key.startswith(layer_prefix) and key.endswith(f"{mlp_name}.weight") for key in weights)
    return {
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": max(1, hidden_size // ATTENTION_HEAD_SIZE),
    }


def infer_config(weights: dict[str, Tensor]) -> SpatialContextConfig:
    """Return the config that fits the shapes of `weights`, the output of `convert_state_dict`."""
    patch_size = weights["vision_model.embeddings.patch_embedding.weight"].shape[-1]
    patch_count = len(weights["vision_model.embeddings.position_embedding.weight"]) - 1
    vision_config = CLIPVisionConfig(
        **_infer_layer_sizes(weights, "vision_model.encoder.layers", "mlp.fc1"),
        patch_size=patch_size,
        image_size=patch_size * round(patch_count**0.5),
        hidden_act="gelu",
        layer_norm_eps=1e-6,
    )
    text_config = BertConfig(
        **_infer_layer_sizes(weights, "text_model.encoder.layer", "intermediate.dense"),
        vocab_size=len(weights["text_model.embeddings.word_embeddings.weight"]),
        max_position_embeddings=len(weights["text_model.embeddings.position_embeddings.weight"]),
    )
    projection_size, projection_hidden_size = weights["text_projection.2.weight"].shape
    return SpatialContextConfig(
        vision_config=vision_config,
        text_config=text_config,
        projection_dim=projection_size,
        text_projection_hidden=projection_hidden_size,
        vision_pre_norm=False,
    )
