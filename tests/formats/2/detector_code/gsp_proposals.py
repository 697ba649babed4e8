"""The dense proposal stage: a score and a box per cell and class, whose peaks become the decoder's queries.

Learned anchors need tens of thousands of steps to find their objects. A dense head supervises every cell at every
step, and learns from a few hundred frames.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .gsp_layers import MLP, OutputLinear, box_head

MASK_DETAIL = 2  # Mask logits per cell side.
NEVER = -30.0  # The logit of a class that a query cannot have, or of a padded cell.


class Memory(NamedTuple):
    """The feature map, flattened. Without padding, `positions` and `centres` have a batch size of 1."""

    states: Tensor  # (batch, cells, width)
    positions: Tensor  # (batch, cells, width)
    centres: Tensor  # (batch, cells, 2), xy
    padding: Tensor | None  # (batch, 1, 1, cells), added to attention logits
    grid: tuple[int, int]


class Queries(NamedTuple):
    states: Tensor  # (batch, queries, width)
    boxes: Tensor  # (batch, queries, 4)
    classes: Tensor | None = None  # (queries,): the class that proposed each
    logits: Tensor | None = None  # (batch, queries): its proposal's logit
    muting: Tensor | None = None  # (batch, 1, 1, queries), added to self-attention logits


class Dense(NamedTuple):
    logits: Tensor  # (batch, cells, classes)
    boxes: Tensor  # (batch, cells, classes, 4), cxcywh
    centres: Tensor  # (batch, cells, 2), xy
    masks: Tensor  # (batch, classes, rows * MASK_DETAIL, columns * MASK_DETAIL)
    grid: tuple[int, int]

    def to_canvas(self) -> Tensor:
        """(batch, 1, 4) factors from a share of the frame to a share of the padded canvas, which the masks cover."""
        first = self.centres[:, :1]
        return (0.5 / first / first.new_tensor(self.grid[::-1])).repeat(1, 1, 2)


def is_among(classes: Tensor, chosen: list[int]) -> Tensor:
    return (classes[..., None] == torch.tensor([-1, *chosen], device=classes.device)).any(-1)


def as_logits(scores: Tensor, classes: Tensor, count: int) -> Tensor:
    """(batch, queries) scores as (batch, queries, count) logits, where each query can only be of its own class."""
    logits = scores.clamp(min=math.exp(NEVER)).log() - (1 - scores).clamp(min=1e-7).log()
    return logits[..., None].where(classes[..., None] == torch.arange(count, device=scores.device), NEVER)


class Neck(nn.Module):
    """Residual convolutions that widen each cell's view."""

    def __init__(self, width: int, upscale: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(8, width), nn.GELU(), nn.Conv2d(width, width, 3, padding=step, dilation=step))
            for step in (1, 2, 4, 1)
        )
        self.upscale = upscale
        self.detail = nn.Conv2d(width, width * upscale**2, 1) if upscale > 1 else None
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        for block in self.blocks:
            if self.detail is not None and block is self.blocks[-1]:
                smooth = functional.interpolate(features, scale_factor=self.upscale, mode="bilinear")
                features = smooth + functional.pixel_shuffle(self.detail(features), self.upscale)
            features = features + block(features)
        return self.norm(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def decode_boxes(raw: Tensor, centres: Tensor) -> Tensor:
    """Turn the head's (batch, cells, classes, 4) output into cxcywh boxes; the shift is in box sizes."""
    sizes = (raw[..., 2:] - 1.5).sigmoid().clamp(min=1e-3)
    return torch.cat(((centres[:, :, None] + raw[..., :2] * 0.5 * sizes.detach()).clamp(0, 1), sizes), -1)


def pick_boxes(boxes: Tensor, cells: Tensor) -> Tensor:
    """The boxes (batch, k, classes, 4) that each class has at its `cells` (batch, k, classes)."""
    return boxes.gather(1, cells[..., None].expand(-1, -1, -1, 4))


def best_cells(logits: Tensor, grid: tuple[int, int], count: int) -> Tensor:
    """The `count` highest local maxima of each class, best first: (batch, count, classes) cell indices."""
    maps = logits.detach().transpose(1, 2).unflatten(2, grid)
    ranked = maps.where(maps >= functional.max_pool2d(maps, 3, 1, 1), maps - 100)
    return ranked.flatten(2).topk(min(count, logits.shape[1])).indices.transpose(1, 2)


class Proposer(nn.Module):
    """Scores every cell, and hands the best few of each class to the decoder."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        width = config.hidden_size
        classes = config.num_labels
        self.config = config
        self.score = MLP(nn.Linear(width, width), OutputLinear(width, classes, start=-4.0, std=0.01))
        self.box = box_head(width, 4 * classes)
        self.mask = OutputLinear(width, classes * MASK_DETAIL**2, start=-3.0, std=0.01)
        self.class_embedding = nn.Parameter(torch.empty(classes, width))
        self.standing = nn.Linear(2, width)

    def _muting(self, scores: Tensor) -> Tensor | None:
        """Proposals that only a crowded frame needs must not drown the others in an ordinary one."""
        usual = self.config.usual_proposals
        if usual is None or scores.shape[1] <= usual:
            return None
        is_spare = torch.arange(scores.shape[1], device=scores.device)[:, None] >= usual
        return NEVER * (is_spare & (scores.sigmoid() < 0.1)).flatten(1)[:, None, None]

    def mask_logits(self, memory: Memory) -> Tensor:
        return functional.pixel_shuffle(self.mask(memory.states).transpose(1, 2).unflatten(2, memory.grid), MASK_DETAIL)

    def forward(self, memory: Memory, count: int) -> tuple[Dense, Queries]:
        states = memory.states
        logits = self.score(states)
        boxes = decode_boxes(self.box(states).unflatten(-1, (-1, 4)), memory.centres)
        if memory.padding is not None:
            logits = logits.masked_fill(memory.padding.flatten(1)[..., None] < 0, NEVER)

        cells = best_cells(logits, memory.grid, count)
        scores = logits.detach().gather(1, cells)
        content = states.gather(1, cells.flatten(1)[..., None].expand(-1, -1, states.shape[-1]))
        # A query knows how far it trails its class's best, from which duplicates are learned in a few steps.
        standing = torch.stack((scores / 4, (scores - scores[:, :1]).clamp(min=-4)), -1).to(states.dtype)
        queries = Queries(
            states=content + (self.standing(standing) + self.class_embedding).flatten(1, 2),
            boxes=pick_boxes(boxes.detach(), cells).flatten(1, 2),
            classes=torch.arange(self.config.num_labels, device=states.device).repeat(cells.shape[1]),
            logits=scores.flatten(1),
            muting=self._muting(scores),
        )
        return Dense(logits, boxes, memory.centres, self.mask_logits(memory), memory.grid), queries
