"""The mask of a decoder query: its class's mask, plus a residual logit that the query predicts.

As in Mask2Former, the residual is the dot product of a query embedding with per-pixel features. It starts at zero,
because a few hundred frames are enough to learn class masks, but not to learn query masks from scratch.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .gsp_layers import MLP, OutputLinear
from .gsp_proposals import MASK_UPSCALE, Memory, cells_to_pixels

MASK_EMBEDDING_SIZE = 16
MAX_RESIDUAL = 10.0


class MaskResiduals(NamedTuple):
    """The two factors of the queries' residual mask logits."""

    embeddings: Tensor  # (batch_size, query_count, embedding_size)
    pixel_features: Tensor  # (batch_size, embedding_size, height, width)

    def compute_logits(self) -> Tensor:
        """Return the residual logits, of shape (batch_size, query_count, height, width)."""
        logits = self.embeddings @ self.pixel_features.flatten(2)
        return logits.unflatten(2, self.pixel_features.shape[2:]).clamp(-MAX_RESIDUAL, MAX_RESIDUAL)


class QueryMaskHead(nn.Module):
    """Projects the decoder's output and the feature map into one embedding space."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.query_projection = MLP(nn.Linear(hidden_size, hidden_size), OutputLinear(hidden_size, MASK_EMBEDDING_SIZE))
        self.pixel_projection = OutputLinear(hidden_size, MASK_EMBEDDING_SIZE * MASK_UPSCALE**2, std=0.02)

    def forward(self, query_states: Tensor, memory: Memory) -> MaskResiduals:
        pixel_features = cells_to_pixels(self.pixel_projection(memory.states), memory.grid_size)
        return MaskResiduals(self.query_projection(query_states) / MASK_EMBEDDING_SIZE**0.5, pixel_features)


def compute_class_probabilities(mask_logits: Tensor) -> Tensor:
    """Apply a softmax to (batch_size, class_count, height, width) logits and a background whose logit is 0."""
    return functional.pad(mask_logits, (0, 0, 0, 0, 1, 0)).softmax(1)[:, 1:]


def add_residual(probabilities: Tensor, residual_logits: Tensor) -> Tensor:
    """Return `sigmoid(logit(probabilities) + residual_logits)`, in a form that is exact at 0 and 1."""
    scaled = probabilities * torch.exp(residual_logits)
    return scaled / (1 - probabilities + scaled)
