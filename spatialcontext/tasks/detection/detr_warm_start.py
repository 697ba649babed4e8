"""DAB-DETR's initial weights from those of DETR.

DETR has no anchors and no spatial cross-attention, and a few thousand steps are too few to learn them from random
weights. So they are constructed: the anchors cover all positions and sizes, and each query attends around its anchor.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from spatialcontext.models.gsp.gsp_boxes import inverse_sigmoid

ANCHOR_SIZE_RANGE = (0.05, 0.6)  # As fractions of the frame's sides.
MAX_HEAD_GAIN = 2**1.5  # The first head's attention is this much narrower than the last head's.
_DECODER_KEYS_FROM_DETR = {
    "self_attn.q_proj": "self_attn.self_attn_query_content_proj",
    "self_attn.k_proj": "self_attn.self_attn_key_content_proj",
    "self_attn.v_proj": "self_attn.self_attn_value_proj",
    "self_attn.out_proj": "self_attn.self_attn.output_proj",
    "self_attn_layer_norm": "self_attn.self_attn_layer_norm",
    "encoder_attn.q_proj": "cross_attn.cross_attn_query_content_proj",
    "encoder_attn.k_proj": "cross_attn.cross_attn_key_content_proj",
    "encoder_attn.v_proj": "cross_attn.cross_attn_value_proj",
    "encoder_attn.out_proj": "cross_attn.cross_attn.output_proj",
    "encoder_attn_layer_norm": "cross_attn.cross_attn_layer_norm",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
    "final_layer_norm": "mlp.final_layer_norm",
}


def _convert_key(key: str) -> str:
    """Return DAB-DETR's state-dict key for DETR's `key`."""
    if match := re.fullmatch(r"(model\.decoder\.layers\.\d+\.)(.+)(\.\w+)", key):
        return match[1] + _DECODER_KEYS_FROM_DETR.get(match[2], match[2]) + match[3]
    return key


def _disable_position_scale(stack: Any) -> None:
    """Make the `query_scale` of the encoder or decoder `stack` output 1."""
    output_layer = stack.query_scale.layers[-1]
    nn.init.zeros_(output_layer.weight)
    nn.init.ones_(output_layer.bias)


def _sample_anchors(count: int) -> Tensor:
    """Return (count, 4) normalized cxcywh boxes, with uniform centers and log-uniform sides."""
    centers = torch.rand(count, 2)
    log_sizes = torch.empty(count, 2).uniform_(*map(math.log, ANCHOR_SIZE_RANGE))
    return torch.cat((centers, log_sizes.exp()), 1)


def _build_position_projection(hidden_size: int, head_count: int) -> Tensor:
    """Return the (hidden_size, hidden_size) weight that gives each head the highest frequencies of the y and x sines.

    The dot product of two projected sine embeddings is a sum of cosines of their offset, which peaks at 0.
    """
    rows_by_axis = torch.eye(hidden_size).unflatten(0, (2, -1))
    head_weight = rows_by_axis[:, : hidden_size // head_count // 2].flatten(0, 1)
    gains = torch.logspace(1, 0, head_count, base=MAX_HEAD_GAIN)
    return (gains[:, None, None] * head_weight).flatten(0, 1)


def _localize_cross_attention(decoder: Any) -> None:
    """Make the spatial term of each layer's cross-attention peak at the center of the query's anchor."""
    _disable_position_scale(decoder)
    projection = _build_position_projection(decoder.config.hidden_size, decoder.config.decoder_attention_heads)
    for layer in decoder.layers:
        layer.cross_attn.cross_attn_query_pos_sine_proj.weight.copy_(projection)
        layer.cross_attn.cross_attn_key_pos_proj.weight.copy_(projection)
        if layer.adds_position:
            nn.init.zeros_(layer.cross_attn.cross_attn_query_pos_proj.weight)


@torch.no_grad()
def warm_start_from_detr(model: Any, detr_weights: Mapping[str, Tensor]) -> set[str]:
    """Initialize the new GSP-DAB-DETR `model` in place. Return the keys that `detr_weights` did not provide."""
    state_dict = model.state_dict()
    converted = {_convert_key(key): value for key, value in detr_weights.items()}
    transferred = {
        key: value
        for key, value in converted.items()
        # DETR's box head predicts absolute boxes, not corrections.
        if key in state_dict and state_dict[key].shape == value.shape and not key.startswith("bbox_predictor")
    }
    model.load_state_dict(transferred, strict=False)
    body = model.model
    if model.config.encoder_layers:
        _disable_position_scale(body.encoder)
    _localize_cross_attention(body.decoder)
    if not model.config.proposals_per_class:
        body.query_refpoint_embeddings.weight.copy_(inverse_sigmoid(_sample_anchors(model.config.num_queries)))
    return set(state_dict) - set(transferred)
