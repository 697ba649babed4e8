"""Vision transformer backbones, block by block, so that training can cache the output of the frozen blocks.

Supported are transformers' DINOv2 and DINOv3, and timm's `VisionTransformer` and `Eva`. A depth counts blocks: the
embeddings have depth 0.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BackboneOutput

Block = Callable[[Tensor], Tensor]


class CachedHiddenStates(NamedTuple):
    """The hidden states at `depth` and at each earlier output depth, which training computes once."""

    states: Tensor  # (batch_size, cached_depth_count, token_count, hidden_size)
    depth: int
    size: tuple[int, int]  # The height and width of the input, in pixels.


def is_timm_vit(config: Any) -> bool:
    """Return whether `config` is that of a `TimmVitBackbone`."""
    return config.model_type == "timm_backbone" and hasattr(config, "patch_size")


def supports_caching(config: Any) -> bool:
    """Return whether `run_frozen_blocks` can run the backbone of `config`."""
    return config.model_type.startswith(("dinov2", "dinov3_vit")) or is_timm_vit(config)


class TimmVitBackbone(nn.Module):
    """A timm vision transformer at any input size, which transformers' `TimmBackbone` cannot provide.

    Its config is a `TimmBackboneConfig` with `patch_size`, `hidden_size` and timm's `model_args`.
    """

    def __init__(self, config: Any) -> None:
        import timm

        super().__init__()
        self.config = config
        self.out_indices = config.out_indices
        self.channels = [config.hidden_size] * len(config.out_indices)
        arguments = config.model_args | {"num_classes": 0, "global_pool": "", "dynamic_img_size": True}
        self.vit: Any = timm.create_model(config.backbone, **arguments)

    def forward(self, pixel_values: Tensor) -> BackboneOutput:
        size = (pixel_values.shape[2], pixel_values.shape[3])
        embeddings = CachedHiddenStates(run_frozen_blocks(self, pixel_values, 0), 0, size)
        return BackboneOutput(feature_maps=tuple(run_remaining_blocks(self, embeddings)))


def _embed_patches(backbone: Any, pixel_values: Tensor) -> Tensor:
    if not isinstance(backbone, TimmVitBackbone):
        return backbone.embeddings(pixel_values)
    tokens = backbone.vit._pos_embed(backbone.vit.patch_embed(pixel_values))
    return backbone.vit.norm_pre(tokens[0] if isinstance(tokens, tuple) else tokens)  # `Eva` adds its rotary embedding.


def _bind_blocks(backbone: Any, states: Tensor, size: Sequence[int]) -> tuple[list[Block], nn.Module]:
    """Return the blocks, with any rotary embedding of an input of `size` pixels bound, and the final norm."""
    config = backbone.config
    if config.model_type.startswith("dinov2"):
        return list(backbone.encoder.layer), backbone.layernorm
    if config.model_type == "dinov3_vit":
        # transformers has renamed this module within the supported releases.
        rotary = backbone.rotary_emb if hasattr(backbone, "rotary_emb") else backbone.rope_embeddings
        embedding = rotary(states.new_empty(1, 0, *size))
        return [partial(block, position_embeddings=embedding) for block in backbone.model.layer], backbone.norm
    vit = backbone.vit
    if getattr(vit, "rope", None) is None:
        return list(vit.blocks), vit.norm
    embedding = vit.rope.get_embed(shape=[side // config.patch_size for side in size])
    embeddings = embedding if vit.rope_mixed else [embedding] * len(vit.blocks)
    return [partial(block, rope=rope) for block, rope in zip(vit.blocks, embeddings, strict=True)], vit.norm


def _list_cached_depths(backbone: Any, depth: int) -> list[int]:
    return [*(index for index in backbone.out_indices if index < depth), depth]


def run_frozen_blocks(backbone: Any, pixel_values: Tensor, depth: int) -> Tensor:
    """Run the first `depth` blocks, and return `CachedHiddenStates.states`."""
    states = [_embed_patches(backbone, pixel_values)]
    blocks, _ = _bind_blocks(backbone, states[0], pixel_values.shape[2:])
    for block in blocks[:depth]:
        states.append(block(states[-1]))
    return torch.stack([states[index] for index in _list_cached_depths(backbone, depth)], 1)


def run_remaining_blocks(backbone: Any, cached: CachedHiddenStates) -> list[Tensor]:
    """Run the blocks after `cached.depth`, and return the backbone's (batch_size, channels, height, width) maps."""
    states = dict(zip(_list_cached_depths(backbone, cached.depth), cached.states.unbind(1), strict=True))
    blocks, norm = _bind_blocks(backbone, cached.states, cached.size)
    for depth, block in enumerate(blocks[cached.depth :], cached.depth):
        states[depth + 1] = block(states[depth])
    height, width = (side // backbone.config.patch_size for side in cached.size)
    patches = (norm(states[index])[:, -height * width :] for index in backbone.out_indices)
    return [tokens.unflatten(1, (height, width)).permute(0, 3, 1, 2) for tokens in patches]
