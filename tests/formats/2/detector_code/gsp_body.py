"""DAB-DETR's backbone, encoder and decoder, with the prior in the decoder's self-attention."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_gsp import GSPConfig
from .gsp_backbone import build_backbone, register_attention
from .gsp_boxes import inverse_sigmoid
from .gsp_layers import DecoderLayer, EncoderLayer, attend, box_head, sine_embedding, two_layers
from .gsp_prior import GaussianSpatialPrior
from .gsp_proposals import NEVER, Memory, Neck, Proposer, Queries

ATTENTION = "gsp"
register_attention(ATTENTION, attend)


class Decoded(NamedTuple):
    """One decoder layer's result."""

    states: Tensor  # Normalised.
    start: Tensor  # The boxes that the layer started from.
    self_attention: Tensor | None
    cross_attention: Tensor | None


class Encoder(nn.Module):
    def __init__(self, config: GSPConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        if config.encoder_layers:
            self.query_scale = two_layers(width, width, width)
        self.norm = nn.LayerNorm(width) if config.normalize_before else nn.Identity()

    def forward(self, memory: Memory, weights: bool) -> tuple[Memory, tuple[Tensor, ...]]:
        states = memory.states
        attentions: list[Any] = []
        for layer in self.layers:
            states, attention = layer(states, memory.positions * self.query_scale(states), memory.padding, weights)
            attentions.append(attention if weights else None)
        return memory._replace(states=self.norm(states)), tuple(attentions)


class Decoder(nn.Module):
    def __init__(self, config: GSPConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.config = config
        self.layers = nn.ModuleList(DecoderLayer(config, first=index == 0) for index in range(config.decoder_layers))
        self.layernorm = nn.LayerNorm(width)
        self.query_scale = two_layers(width, width, width)
        self.ref_point_head = two_layers(2 * width, width, width)
        self.ref_anchor_head = two_layers(width, width, 2)
        self.bbox_embed = box_head(width)
        self.prior = GaussianSpatialPrior(config)

    def cross_bias(self, boxes: Tensor, memory: Memory) -> Tensor | None:
        """Padding and, with local attention, a Gaussian around each box: tight in the first head, wide in the last."""
        if not self.config.local_attention:
            return memory.padding
        reach = boxes[:, :, None, 2:].clamp(min=1 / min(memory.grid))
        distance = ((memory.centres[:, None] - boxes[:, :, None, :2]) / reach).square().sum(-1)
        sharpness = torch.logspace(1, -1, self.config.decoder_attention_heads, device=boxes.device)
        bias = (-sharpness[:, None, None] * distance[:, None]).clamp(min=NEVER)
        return bias if memory.padding is None else bias + memory.padding

    def self_bias(self, boxes: Tensor, queries: Queries) -> Tensor | None:
        if not self.prior.active:
            return queries.muting
        return self.prior.bias(boxes) if queries.muting is None else self.prior.bias(boxes) + queries.muting

    def forward(self, queries: Queries, memory: Memory, weights: bool) -> list[Decoded]:
        states = queries.states
        start = boxes = queries.boxes
        half = self.config.hidden_size // 2
        results = []
        for index, layer in enumerate(self.layers):
            if index:
                start = (self.bbox_embed(states) + inverse_sigmoid(boxes)).sigmoid()
                boxes = start.detach()
            x, y, width, height = sine_embedding(boxes, half, 10000).unbind(-2)
            positions = self.ref_point_head(torch.cat((y, x, width, height), -1).to(states.dtype))
            modulation = self.ref_anchor_head(states).sigmoid() / boxes[..., 2:]
            sines = torch.cat((y * modulation[..., 1:], x * modulation[..., :1]), -1).to(states.dtype)
            states, *attentions = layer(
                states,
                positions,
                sines * self.query_scale(states) if index else sines,
                memory.states,
                memory.positions,
                self.self_bias(boxes, queries),
                self.cross_bias(boxes, memory),
                weights,
            )
            maps = [attention.expand(len(states), -1, -1, -1) if weights else None for attention in attentions]
            results.append(Decoded(self.layernorm(states), start.expand(len(states), -1, -1), maps[0], maps[1]))
        return results


class Body(nn.Module):
    """Everything but the final heads."""

    def __init__(self, config: GSPConfig) -> None:
        super().__init__()
        self.config = config
        backbone = build_backbone(config.backbone_config, ATTENTION)
        self.backbone = nn.ModuleDict({"conv_encoder": nn.ModuleDict({"model": backbone})})
        channels = sum(backbone.channels) if config.proposals_per_class else backbone.channels[-1]
        self.input_projection = nn.Conv2d(channels, config.hidden_size, 1)
        self.encoder = Encoder(config)
        self.decoder = Decoder(config)
        if config.proposals_per_class:
            self.neck = Neck(config.hidden_size, config.proposal_upscale)
            self.proposer = Proposer(config)
        else:
            self.query_refpoint_embeddings = nn.Embedding(config.num_queries, 4)

    @property
    def vision(self) -> Any:
        return self.backbone.get_submodule("conv_encoder.model")

    def feature_maps(self, pixel_values: Tensor) -> Sequence[Tensor]:
        dtype = self.input_projection.weight.dtype
        return self.vision(pixel_values.to(dtype, memory_format=torch.channels_last)).feature_maps

    def _project(self, maps: Sequence[Tensor]) -> Tensor:
        if not self.config.proposals_per_class:
            return self.input_projection(maps[-1])
        size = maps[0].shape[-2:]
        alike = [
            each if each.shape[-2:] == size else functional.interpolate(each, size, mode="bilinear") for each in maps
        ]
        return self.neck(self.input_projection(torch.cat(alike, 1).contiguous(memory_format=torch.channels_last)))

    def embed(self, maps: Sequence[Tensor], pixel_mask: Tensor | None) -> Memory:
        config = self.config
        features = self._project(maps)
        grid = (features.shape[-2], features.shape[-1])
        padding = None
        if pixel_mask is None:
            valid = torch.ones((1, *grid), device=features.device)
        else:
            valid = functional.interpolate(pixel_mask[None].float(), grid)[0]
            padding = (valid.flatten(1)[:, None, None] - 1) * 1e4
        row = valid.cumsum(1)
        column = valid.cumsum(2)
        rows = row[:, -1:] + 1e-6
        columns = column[:, :, -1:] + 1e-6
        half = config.hidden_size // 2
        scale = config.sine_position_embedding_scale or 2 * math.pi
        vertical = sine_embedding(row / rows, half, config.temperature_height, scale)
        horizontal = sine_embedding(column / columns, half, config.temperature_width, scale)
        positions = torch.cat((vertical, horizontal), -1).flatten(1, 2).to(features.dtype)
        centres = torch.stack(((column - 0.5) / columns, (row - 0.5) / rows), -1).clamp(0, 1).flatten(1, 2)
        return Memory(features.flatten(2).transpose(1, 2), positions, centres, padding, grid)

    def learned_queries(self, memory: Memory) -> Queries:
        """The same for all frames until they meet the memory, so without dropout they are computed for one."""
        frames = len(memory.states) if self.training and self.config.dropout + self.config.attention_dropout else 1
        boxes = self.query_refpoint_embeddings.weight.float().sigmoid().expand(frames, -1, -1)
        return Queries(memory.states.new_zeros(*boxes.shape[:2], self.config.hidden_size), boxes)
