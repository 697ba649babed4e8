"""DAB-DETR's encoder and decoder layers on fused attention, under transformers' state-dict keys."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN


def attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, dropout: float = 0.0, weights: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Equation 8 on (batch, heads, length, width) tensors. Gives the attention weights too if they were formed."""
    query = query.expand(len(key), -1, -1, -1)
    bias = None if bias is None else bias.to(value.dtype)
    # On a CPU, plain bfloat16 matrix products reach oneDNN and beat the fused kernel.
    if not weights and not (query.is_cpu and value.dtype == torch.bfloat16):
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout), None
    logits = (query * query.shape[-1] ** -0.5) @ key.contiguous().transpose(-1, -2)
    probabilities = (logits if bias is None else logits.add_(bias)).softmax(-1)
    return functional.dropout(probabilities, dropout, dropout > 0) @ value, probabilities


def sine_embedding(values: Tensor, width: int, temperature: float, scale: float = 2 * math.pi) -> Tensor:
    """Interleaved sines and cosines of each value: (...) to (..., width)."""
    steps = torch.arange(0, width, 2, dtype=torch.float32, device=values.device)
    angles = values[..., None] * (scale / temperature ** (steps / width))
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)


def split_heads(states: Tensor, heads: int) -> Tensor:
    return states.unflatten(-1, (heads, -1)).transpose(1, 2)


def merge_heads(states: Tensor) -> Tensor:
    return states.transpose(1, 2).flatten(2)


class OutputLinear(nn.Linear):
    """A last layer that computes in float32, so that scores and boxes are not rounded. Starts at `start`."""

    def __init__(self, inputs: int, outputs: int, start: float = 0.0, std: float = 0.0) -> None:
        super().__init__(inputs, outputs)
        self.start = start
        self.std = std

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.float(), self.weight.float(), self.bias.float())


class MLP(nn.Module):
    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, states: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            states = layer(functional.relu(states) if index else states)
        return states


def two_layers(inputs: int, width: int, outputs: int) -> MLP:
    return MLP(nn.Linear(inputs, width), nn.Linear(width, outputs))


def box_head(width: int, outputs: int = 4) -> MLP:
    return MLP(nn.Linear(width, width), nn.Linear(width, width), OutputLinear(width, outputs))


class FeedForward(nn.Module):
    def __init__(self, config: Any, inner: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, inner)
        self.fc2 = nn.Linear(inner, config.hidden_size)
        self.activation_fn = ACT2FN[config.activation_function]
        self.final_layer_norm = nn.LayerNorm(config.hidden_size)
        self.drop = nn.Dropout(config.dropout)
        self.drop_inner = nn.Dropout(config.activation_dropout)

    def feed(self, states: Tensor) -> Tensor:
        inner = self.drop_inner(self.activation_fn(self.fc1(states)))
        return self.final_layer_norm(states + self.drop(self.fc2(inner)))


class EncoderLayer(FeedForward):
    def __init__(self, config: Any) -> None:
        super().__init__(config, config.encoder_ffn_dim)
        width = config.hidden_size
        self.drop_inner = self.drop  # DAB-DETR's encoder ignores `activation_dropout`.
        self.heads = config.encoder_attention_heads
        self.attention_dropout = config.attention_dropout
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in ("k", "v", "q", "out")})
        self.self_attn_layer_norm = nn.LayerNorm(width)

    def forward(
        self, states: Tensor, positions: Tensor, padding: Tensor | None, weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        placed = states + positions
        query, key, value = (
            split_heads(self.self_attn[name](source), self.heads)
            for name, source in (("q_proj", placed), ("k_proj", placed), ("v_proj", states))
        )
        mixed, attention = attend(query, key, value, padding, self.attention_dropout * self.training, weights)
        states = self.self_attn_layer_norm(states + self.drop(self.self_attn["out_proj"](merge_heads(mixed))))
        return self.feed(states), attention


class DecoderAttention(nn.Module):
    """One attention block of a decoder layer, with content and position projected separately."""

    def __init__(self, config: Any, kind: str, projections: list[str]) -> None:
        super().__init__()
        width = config.hidden_size
        self.kind = kind
        self.heads = config.decoder_attention_heads
        self.attention_dropout = config.attention_dropout
        for name in projections:
            self.add_module(f"{kind}_{name}_proj", nn.Linear(width, width))
        self.add_module(kind, nn.ModuleDict({"output_proj": nn.Linear(width, width)}))
        self.add_module(f"{kind}_layer_norm", nn.LayerNorm(width))
        self.drop = nn.Dropout(config.dropout)

    def project(self, name: str, states: Tensor) -> Tensor:
        return split_heads(getattr(self, f"{self.kind}_{name}_proj")(states), self.heads)

    def forward(
        self, states: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        mixed, attention = attend(query, key, value, bias, self.attention_dropout * self.training, weights)
        update = getattr(self, self.kind)["output_proj"](merge_heads(mixed))
        return getattr(self, f"{self.kind}_layer_norm")(states + self.drop(update)), attention


class DecoderLayer(nn.Module):
    def __init__(self, config: Any, first: bool) -> None:
        super().__init__()
        self.adds_position = first or config.keep_query_pos
        shared = ["query_content", "key_content", "key_pos", "value"]
        self.self_attn = DecoderAttention(config, "self_attn", [*shared, "query_pos"])
        self.cross_attn = DecoderAttention(
            config, "cross_attn", [*shared, "query_pos_sine", *["query_pos"] * self.adds_position]
        )
        self.mlp = FeedForward(config, config.decoder_ffn_dim)

    def forward(
        self,
        states: Tensor,
        query_positions: Tensor,
        query_sines: Tensor,
        memory: Tensor,
        positions: Tensor,
        self_bias: Tensor | None,
        cross_bias: Tensor | None,
        weights: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        project = self.self_attn.project
        query = project("query_content", states) + project("query_pos", query_positions)
        key = project("key_content", states) + project("key_pos", query_positions)
        states, self_weights = self.self_attn(states, query, key, project("value", states), self_bias, weights)

        project = self.cross_attn.project
        query = project("query_content", states)
        key = project("key_content", memory)
        key_positions = project("key_pos", positions).expand_as(key)
        if self.adds_position:
            query = query + project("query_pos", query_positions)
            key = key + key_positions
        query = torch.cat((query, project("query_pos_sine", query_sines)), -1)
        key = torch.cat((key, key_positions), -1)
        states, cross_weights = self.cross_attn(states, query, key, project("value", memory), cross_bias, weights)
        return self.mlp.feed(states), self_weights, cross_weights
