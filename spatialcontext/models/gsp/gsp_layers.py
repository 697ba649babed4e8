"""DAB-DETR's encoder and decoder layers on fused attention, under transformers' state-dict keys."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: float = 0.0,
    output_attentions: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute equation 8 on (batch_size, head_count, length, head_size) tensors, with `bias` added to the logits.

    Returns the output and the attention probabilities, which are None if the fused kernel ran.
    """
    query = query.expand(len(key), -1, -1, -1)
    bias = None if bias is None else bias.to(value.dtype)
    # On a CPU, plain bfloat16 matrix products reach oneDNN and beat the fused kernel.
    if not output_attentions and not (query.is_cpu and value.dtype == torch.bfloat16):
        return functional.scaled_dot_product_attention(query, key, value, bias, dropout), None
    logits = (query * query.shape[-1] ** -0.5) @ key.contiguous().transpose(-1, -2)
    probabilities = (logits if bias is None else logits.add_(bias)).softmax(-1)
    return functional.dropout(probabilities, dropout, dropout > 0) @ value, probabilities


def compute_sine_embedding(values: Tensor, size: int, temperature: float, scale: float = 2 * math.pi) -> Tensor:
    """Return interleaved sines and cosines of each value, of shape (..., size)."""
    steps = torch.arange(0, size, 2, dtype=torch.float32, device=values.device)
    angles = values[..., None] * (scale / temperature ** (steps / size))
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)


def split_heads(states: Tensor, head_count: int) -> Tensor:
    """Rearrange (batch_size, length, hidden_size) to (batch_size, head_count, length, head_size)."""
    return states.unflatten(-1, (head_count, -1)).transpose(1, 2)


def merge_heads(states: Tensor) -> Tensor:
    """Invert `split_heads`."""
    return states.transpose(1, 2).flatten(2)


class OutputLinear(nn.Linear):
    """An output layer that computes in float32, so that scores and boxes are not rounded.

    Its weights are initialized with the standard deviation `std`, and its biases to `initial_bias`.
    """

    def __init__(self, input_size: int, output_size: int, initial_bias: float = 0.0, std: float = 0.0) -> None:
        super().__init__(input_size, output_size)
        self.initial_bias = initial_bias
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


def build_mlp(input_size: int, hidden_size: int, output_size: int) -> MLP:
    """Return a two-layer MLP."""
    return MLP(nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, output_size))


def build_box_head(hidden_size: int, output_size: int = 4) -> MLP:
    """Return a three-layer MLP whose output is initially 0."""
    return MLP(
        nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, hidden_size), OutputLinear(hidden_size, output_size)
    )


class FeedForward(nn.Module):
    def __init__(self, config: Any, intermediate_size: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.hidden_size, intermediate_size)
        self.fc2 = nn.Linear(intermediate_size, config.hidden_size)
        self.activation_fn = ACT2FN[config.activation_function]
        self.final_layer_norm = nn.LayerNorm(config.hidden_size)
        self.residual_dropout = nn.Dropout(config.dropout)
        self.activation_dropout = nn.Dropout(config.activation_dropout)

    def apply_feed_forward(self, states: Tensor) -> Tensor:
        intermediate = self.activation_dropout(self.activation_fn(self.fc1(states)))
        return self.final_layer_norm(states + self.residual_dropout(self.fc2(intermediate)))


class EncoderLayer(FeedForward):
    def __init__(self, config: Any) -> None:
        super().__init__(config, config.encoder_ffn_dim)
        hidden_size = config.hidden_size
        self.activation_dropout = self.residual_dropout  # DAB-DETR's encoder ignores `activation_dropout`.
        self.head_count = config.encoder_attention_heads
        self.attention_dropout = config.attention_dropout
        self.self_attn = nn.ModuleDict(
            {f"{name}_proj": nn.Linear(hidden_size, hidden_size) for name in ("k", "v", "q", "out")}
        )
        self.self_attn_layer_norm = nn.LayerNorm(hidden_size)

    def forward(
        self, states: Tensor, positions: Tensor, padding_mask: Tensor | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        positioned = states + positions
        query, key, value = (
            split_heads(self.self_attn[name](source), self.head_count)
            for name, source in (("q_proj", positioned), ("k_proj", positioned), ("v_proj", states))
        )
        attended, attention = compute_attention(
            query, key, value, padding_mask, self.attention_dropout * self.training, output_attentions
        )
        states = self.self_attn_layer_norm(
            states + self.residual_dropout(self.self_attn["out_proj"](merge_heads(attended)))
        )
        return self.apply_feed_forward(states), attention


class DecoderAttention(nn.Module):
    """One attention block of a decoder layer, with content and position projected separately."""

    def __init__(self, config: Any, prefix: str, projections: list[str]) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.prefix = prefix
        self.head_count = config.decoder_attention_heads
        self.attention_dropout = config.attention_dropout
        for name in projections:
            self.add_module(f"{prefix}_{name}_proj", nn.Linear(hidden_size, hidden_size))
        self.add_module(prefix, nn.ModuleDict({"output_proj": nn.Linear(hidden_size, hidden_size)}))
        self.add_module(f"{prefix}_layer_norm", nn.LayerNorm(hidden_size))
        self.residual_dropout = nn.Dropout(config.dropout)

    def project_heads(self, name: str, states: Tensor) -> Tensor:
        return split_heads(getattr(self, f"{self.prefix}_{name}_proj")(states), self.head_count)

    def forward(
        self, states: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, output_attentions: bool
    ) -> tuple[Tensor, Tensor | None]:
        attended, attention = compute_attention(
            query, key, value, bias, self.attention_dropout * self.training, output_attentions
        )
        update = getattr(self, self.prefix)["output_proj"](merge_heads(attended))
        return getattr(self, f"{self.prefix}_layer_norm")(states + self.residual_dropout(update)), attention


class DecoderLayer(nn.Module):
    def __init__(self, config: Any, is_first: bool) -> None:
        super().__init__()
        self.adds_position = is_first or config.keep_query_pos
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
        output_attentions: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        project = self.self_attn.project_heads
        query = project("query_content", states) + project("query_pos", query_positions)
        key = project("key_content", states) + project("key_pos", query_positions)
        states, self_attention = self.self_attn(
            states, query, key, project("value", states), self_bias, output_attentions
        )

        project = self.cross_attn.project_heads
        query = project("query_content", states)
        key = project("key_content", memory)
        key_positions = project("key_pos", positions).expand_as(key)
        if self.adds_position:
            query = query + project("query_pos", query_positions)
            key = key + key_positions
        query = torch.cat((query, project("query_pos_sine", query_sines)), -1)
        key = torch.cat((key, key_positions), -1)
        states, cross_attention = self.cross_attn(
            states, query, key, project("value", memory), cross_bias, output_attentions
        )
        return self.mlp.apply_feed_forward(states), self_attention, cross_attention
