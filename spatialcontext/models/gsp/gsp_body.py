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
from .gsp_layers import (
    DecoderLayer,
    EncoderLayer,
    build_box_head,
    build_mlp,
    compute_attention,
    compute_sine_embedding,
)
from .gsp_prior import GaussianSpatialPrior
from .gsp_proposals import MASKED_LOGIT, Memory, Neck, ProposalHead, Queries

ATTENTION = "gsp"
register_attention(ATTENTION, compute_attention)


class DecoderLayerOutput(NamedTuple):
    states: Tensor  # (batch_size, query_count, hidden_size), after the final norm
    reference_boxes: Tensor  # (batch_size, query_count, 4) the layer's input boxes
    self_attention: Tensor | None
    cross_attention: Tensor | None


class Encoder(nn.Module):
    """DAB-DETR's encoder, which may have no layers."""

    def __init__(self, config: GSPConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.layers = nn.ModuleList(EncoderLayer(config) for _ in range(config.encoder_layers))
        if config.encoder_layers:
            self.query_scale = build_mlp(hidden_size, hidden_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size) if config.normalize_before else nn.Identity()

    def forward(self, memory: Memory, output_attentions: bool) -> tuple[Memory, tuple[Tensor, ...]]:
        states = memory.states
        attentions: list[Any] = []
        for layer in self.layers:
            positions = memory.positions * self.query_scale(states)
            states, attention = layer(states, positions, memory.padding_mask, output_attentions)
            attentions.append(attention if output_attentions else None)
        return memory._replace(states=self.norm(states)), tuple(attentions)


class Decoder(nn.Module):
    """DAB-DETR's decoder. Each layer refines the anchor boxes, and the prior's bias is recomputed from them."""

    def __init__(self, config: GSPConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.config = config
        self.layers = nn.ModuleList(DecoderLayer(config, is_first=index == 0) for index in range(config.decoder_layers))
        self.layernorm = nn.LayerNorm(hidden_size)
        self.query_scale = build_mlp(hidden_size, hidden_size, hidden_size)
        self.ref_point_head = build_mlp(2 * hidden_size, hidden_size, hidden_size)
        self.ref_anchor_head = build_mlp(hidden_size, hidden_size, 2)
        self.bbox_embed = build_box_head(hidden_size)
        self.prior = GaussianSpatialPrior(config)

    def _compute_cross_attention_bias(self, boxes: Tensor, memory: Memory) -> Tensor | None:
        """Mask padding. `local_attention` adds a Gaussian at each box: narrow in the first head, wide in the last."""
        if not self.config.local_attention:
            return memory.padding_mask
        sizes = boxes[:, :, None, 2:].clamp(min=1 / min(memory.grid_size))
        distances = ((memory.centers[:, None] - boxes[:, :, None, :2]) / sizes).square().sum(-1)
        precisions = torch.logspace(1, -1, self.config.decoder_attention_heads, device=boxes.device)
        bias = (-precisions[:, None, None] * distances[:, None]).clamp(min=MASKED_LOGIT)
        return bias if memory.padding_mask is None else bias + memory.padding_mask

    def _compute_self_attention_bias(self, boxes: Tensor, queries: Queries) -> Tensor | None:
        if not self.prior.is_active:
            return queries.attention_mask
        bias = self.prior.compute_bias(boxes)
        return bias if queries.attention_mask is None else bias + queries.attention_mask

    def forward(self, queries: Queries, memory: Memory, output_attentions: bool) -> list[DecoderLayerOutput]:
        states = queries.states
        reference_boxes = boxes = queries.boxes
        outputs = []
        for index, layer in enumerate(self.layers):
            if index:
                reference_boxes = (self.bbox_embed(states) + inverse_sigmoid(boxes)).sigmoid()
                boxes = reference_boxes.detach()
            x, y, width, height = compute_sine_embedding(boxes, self.config.hidden_size // 2, 10000).unbind(-2)
            positions = self.ref_point_head(torch.cat((y, x, width, height), -1).to(states.dtype))
            modulation = self.ref_anchor_head(states).sigmoid() / boxes[..., 2:]
            sines = torch.cat((y * modulation[..., 1:], x * modulation[..., :1]), -1).to(states.dtype)
            states, *attentions = layer(
                states,
                positions,
                sines * self.query_scale(states) if index else sines,
                memory.states,
                memory.positions,
                self._compute_self_attention_bias(boxes, queries),
                self._compute_cross_attention_bias(boxes, memory),
                output_attentions,
            )
            batch_size = len(states)
            self_attention, cross_attention = (
                attention.expand(batch_size, -1, -1, -1) if output_attentions else None for attention in attentions
            )
            layer_boxes = reference_boxes.expand(batch_size, -1, -1)
            outputs.append(DecoderLayerOutput(self.layernorm(states), layer_boxes, self_attention, cross_attention))
        return outputs


class GSPBody(nn.Module):
    """The model without its output heads."""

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
            self.proposer = ProposalHead(config)
        else:
            self.query_refpoint_embeddings = nn.Embedding(config.num_queries, 4)

    @property
    def vision_model(self) -> Any:
        """The backbone, without the wrappers that give it DAB-DETR's state-dict keys."""
        return self.backbone.get_submodule("conv_encoder.model")

    def compute_feature_maps(self, pixel_values: Tensor) -> Sequence[Tensor]:
        """Run the backbone. Each feature map has the shape (batch_size, channels, height, width)."""
        dtype = self.input_projection.weight.dtype
        return self.vision_model(pixel_values.to(dtype, memory_format=torch.channels_last)).feature_maps

    def _project_features(self, feature_maps: Sequence[Tensor]) -> Tensor:
        if not self.config.proposals_per_class:
            return self.input_projection(feature_maps[-1])
        size = feature_maps[0].shape[-2:]
        resized = [
            features if features.shape[-2:] == size else functional.interpolate(features, size, mode="bilinear")
            for features in feature_maps
        ]
        return self.neck(self.input_projection(torch.cat(resized, 1).contiguous(memory_format=torch.channels_last)))

    def build_memory(self, feature_maps: Sequence[Tensor], pixel_mask: Tensor | None) -> Memory:
        """Project and flatten `feature_maps`. `pixel_mask` (batch_size, height, width) is 0 for padding."""
        config = self.config
        features = self._project_features(feature_maps)
        grid_size = (features.shape[-2], features.shape[-1])
        padding_mask = None
        if pixel_mask is None:
            is_valid = torch.ones((1, *grid_size), device=features.device)
        else:
            is_valid = functional.interpolate(pixel_mask[None].float(), grid_size)[0]
            padding_mask = (is_valid.flatten(1)[:, None, None] - 1) * 1e4
        row = is_valid.cumsum(1)
        column = is_valid.cumsum(2)
        row_count = row[:, -1:] + 1e-6
        column_count = column[:, :, -1:] + 1e-6
        size = config.hidden_size // 2
        scale = config.sine_position_embedding_scale or 2 * math.pi
        vertical = compute_sine_embedding(row / row_count, size, config.temperature_height, scale)
        horizontal = compute_sine_embedding(column / column_count, size, config.temperature_width, scale)
        positions = torch.cat((vertical, horizontal), -1).flatten(1, 2).to(features.dtype)
        centers = torch.stack(((column - 0.5) / column_count, (row - 0.5) / row_count), -1).clamp(0, 1).flatten(1, 2)
        return Memory(features.flatten(2).transpose(1, 2), positions, centers, padding_mask, grid_size)

    def build_learned_queries(self, memory: Memory) -> Queries:
        """Return DAB-DETR's learned anchors. Without dropout, all images share them until the first cross-attention."""
        has_dropout = self.training and self.config.dropout + self.config.attention_dropout > 0
        batch_size = len(memory.states) if has_dropout else 1
        boxes = self.query_refpoint_embeddings.weight.float().sigmoid().expand(batch_size, -1, -1)
        return Queries(memory.states.new_zeros(*boxes.shape[:2], self.config.hidden_size), boxes)
