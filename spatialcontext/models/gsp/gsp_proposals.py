"""The dense proposal stage: a score and a box for each cell and class, whose peaks become the decoder's queries.

Learned anchors need tens of thousands of steps to converge. A dense head supervises every cell at every step, and
learns from a few hundred frames. Queries are interleaved by class: query `i` has the class `i % class_count`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .gsp_boxes import build_constant
from .gsp_layers import MLP, OutputLinear, build_box_head

MASK_UPSCALE = 2  # Mask pixels along each side of a cell.
MASKED_LOGIT = -30.0  # The logit of a class that a query cannot have, or of a padded cell.


class Memory(NamedTuple):
    """The flattened feature map. Without padding, `positions` and `centers` have a batch size of 1."""

    states: Tensor  # (batch_size, cell_count, hidden_size)
    positions: Tensor  # (batch_size, cell_count, hidden_size) sine embeddings
    centers: Tensor  # (batch_size, cell_count, 2) normalized xy
    padding_mask: Tensor | None  # (batch_size, 1, 1, cell_count), added to attention logits
    grid_size: tuple[int, int]


class Queries(NamedTuple):
    """The decoder's input. Learned queries have only `states` and `boxes`."""

    states: Tensor  # (batch_size, query_count, hidden_size)
    boxes: Tensor  # (batch_size, query_count, 4)
    labels: Tensor | None = None  # (query_count,) the class of each proposal
    logits: Tensor | None = None  # (batch_size, query_count) the logit of each proposal
    attention_mask: Tensor | None = None  # (batch_size, 1, 1, query_count), added to self-attention logits


class DenseOutput(NamedTuple):
    """The proposal head's predictions for every cell."""

    logits: Tensor  # (batch_size, cell_count, class_count)
    boxes: Tensor  # (batch_size, cell_count, class_count, 4)
    centers: Tensor  # (batch_size, cell_count, 2)
    mask_logits: Tensor  # (batch_size, class_count, MASK_UPSCALE * grid height, MASK_UPSCALE * grid width)
    grid_size: tuple[int, int]

    def compute_canvas_scale(self) -> Tensor:
        """Return (batch_size, 1, 4) factors that normalize boxes to the padded image, which the masks cover."""
        first_center = self.centers[:, :1]
        return (0.5 / first_center / build_constant(self.grid_size[::-1], first_center)).repeat(1, 1, 2)


def is_in_classes(labels: Tensor, classes: list[int]) -> Tensor:
    """Return `torch.isin(labels, classes)`, in operators that export to ONNX."""
    return (labels[..., None] == build_constant([-1, *classes], labels)).any(-1)


def scores_to_logits(scores: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Convert (batch_size, n) `scores` to (batch_size, n, class_count) logits, masked for all classes but `labels`."""
    logits = scores.clamp(min=math.exp(MASKED_LOGIT)).log() - (1 - scores).clamp(min=1e-7).log()
    return logits[..., None].where(labels[..., None] == torch.arange(class_count, device=scores.device), MASKED_LOGIT)


def cells_to_pixels(values: Tensor, grid_size: tuple[int, int]) -> Tensor:
    """Rearrange (batch_size, cell_count, channels * MASK_UPSCALE**2) to (batch_size, channels, height, width)."""
    return functional.pixel_shuffle(values.transpose(1, 2).unflatten(2, grid_size), MASK_UPSCALE)


class Neck(nn.Module):
    """Dilated residual convolutions that enlarge the receptive field, and upsample the feature map by `upscale`."""

    def __init__(self, hidden_size: int, upscale: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.GroupNorm(8, hidden_size),
                nn.GELU(),
                nn.Conv2d(hidden_size, hidden_size, 3, padding=dilation, dilation=dilation),
            )
            for dilation in (1, 2, 4, 1)
        )
        self.upscale = upscale
        self.detail = nn.Conv2d(hidden_size, hidden_size * upscale**2, 1) if upscale > 1 else None
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, features: Tensor) -> Tensor:
        for block in self.blocks:
            if self.detail is not None and block is self.blocks[-1]:
                upsampled = functional.interpolate(features, scale_factor=self.upscale, mode="bilinear")
                features = upsampled + functional.pixel_shuffle(self.detail(features), self.upscale)
            features = features + block(features)
        return self.norm(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def decode_boxes(deltas: Tensor, centers: Tensor) -> Tensor:
    """Convert (batch_size, cell_count, class_count, 4) `deltas` to boxes. Center offsets are in half box sizes."""
    sizes = (deltas[..., 2:] - 1.5).sigmoid().clamp(min=1e-3)
    return torch.cat(((centers[:, :, None] + deltas[..., :2] * 0.5 * sizes.detach()).clamp(0, 1), sizes), -1)


def find_peaks(logits: Tensor, grid_size: tuple[int, int], count: int) -> Tensor:
    """Return the cell indices (batch_size, count, class_count) of each class's highest local maxima, in order."""
    heatmaps = logits.detach().transpose(1, 2).unflatten(2, grid_size)
    ranked = heatmaps.where(heatmaps >= functional.max_pool2d(heatmaps, 3, 1, 1), heatmaps - 100)
    return ranked.flatten(2).topk(min(count, logits.shape[1])).indices.transpose(1, 2)


class ProposalHead(nn.Module):
    """Scores every cell, predicts the class masks, and selects the decoder's queries."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        class_count = config.num_labels
        self.config = config
        self.score = MLP(
            nn.Linear(hidden_size, hidden_size), OutputLinear(hidden_size, class_count, initial_bias=-4.0, std=0.01)
        )
        self.box = build_box_head(hidden_size, 4 * class_count)
        self.mask = OutputLinear(hidden_size, class_count * MASK_UPSCALE**2, initial_bias=-3.0, std=0.01)
        self.class_embedding = nn.Parameter(torch.empty(class_count, hidden_size))
        self.standing = nn.Linear(2, hidden_size)  # The score embedding, under its state-dict key.

    def _build_attention_mask(self, logits: Tensor) -> Tensor | None:
        """Mask the low-scoring proposals beyond `usual_proposals`, which only crowded frames need."""
        default_count = self.config.usual_proposals
        if default_count is None or logits.shape[1] <= default_count:
            return None
        is_extra = torch.arange(logits.shape[1], device=logits.device)[:, None] >= default_count
        return MASKED_LOGIT * (is_extra & (logits.sigmoid() < 0.1)).flatten(1)[:, None, None]

    def forward(self, memory: Memory, proposals_per_class: int) -> tuple[DenseOutput, Queries]:
        states = memory.states
        logits = self.score(states)
        boxes = decode_boxes(self.box(states).unflatten(-1, (-1, 4)), memory.centers)
        if memory.padding_mask is not None:
            logits = logits.masked_fill(memory.padding_mask.flatten(1)[..., None] < 0, MASKED_LOGIT)

        peaks = find_peaks(logits, memory.grid_size, proposals_per_class)
        peak_logits = logits.detach().gather(1, peaks)
        content = states.gather(1, peaks.flatten(1)[..., None].expand(-1, -1, states.shape[-1]))
        # With the margin to its class's best proposal as an input, duplicate suppression is learned in a few steps.
        margins = (peak_logits - peak_logits[:, :1]).clamp(min=-4)
        score_embedding = self.standing(torch.stack((peak_logits / 4, margins), -1).to(states.dtype))
        queries = Queries(
            states=content + (score_embedding + self.class_embedding).flatten(1, 2),
            boxes=boxes.detach().gather(1, peaks[..., None].expand(-1, -1, -1, 4)).flatten(1, 2),
            labels=torch.arange(self.config.num_labels, device=states.device).repeat(peaks.shape[1]),
            logits=peak_logits.flatten(1),
            attention_mask=self._build_attention_mask(peak_logits),
        )
        mask_logits = cells_to_pixels(self.mask(states), memory.grid_size)
        return DenseOutput(logits, boxes, memory.centers, mask_logits, memory.grid_size), queries
