"""The frame-label head, which pools image patches under a detector's masks. Copied into checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT_GRID_SIZE = (48, 84)  # The height and width of the context maps, for any aspect ratio of the frame.
SHAPE_FEATURE_COUNT = 4


def compute_cell_centers(grid_size: tuple[int, int], device: torch.device) -> Tensor:
    """Return the normalized xy centers (height * width, 2) of a grid's cells, in row-major order."""
    rows, columns = ((torch.arange(count, device=device) + 0.5) / count for count in grid_size)
    return torch.cartesian_prod(rows, columns).flip(-1)


class Standardizer(nn.Module):
    """Standardizes features with fixed training statistics.

    Prompts that differ in one word have almost equal embeddings, which a head cannot separate otherwise.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("scale", torch.ones(feature_count))

    def fit(self, features: Tensor) -> None:
        """Set the statistics from `features` (sample_count, feature_count)."""
        std = features.std(0, correction=0)
        self.mean = features.mean(0)
        self.scale = (std + 0.05 * std.mean()).clamp(min=1e-4).reciprocal()

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.scale


def outline_maps(detections: Mapping[str, Any], score_shifts: Sequence[float] | None = None) -> Tensor:
    """Convert a detector's output to `context_maps`: each class's masks, or else boxes, weighted by their scores.

    Args:
        detections: The detector's `logits`, `pred_boxes` and, if it has them, `pred_masks`.
        score_shifts: The shifts that the detector added to its logits. They are subtracted, because they were fitted
            on the predictions of models that trained on this detector's validation videos.

    Returns:
        (batch_size, class_count, *CONTEXT_GRID_SIZE) values from 0 to 1.
    """
    logits = torch.as_tensor(detections["logits"]).float()
    scores = (logits - logits.new_tensor(score_shifts or [0.0])).sigmoid()
    if detections.get("pred_masks") is not None:
        mask_logits = torch.as_tensor(detections["pred_masks"]).float()
        soft_masks = (mask_logits / 12 + 1 / 3).clamp(0, 1)  # Mask logits range from -4 to 8.
        regions = functional.adaptive_avg_pool2d(soft_masks, CONTEXT_GRID_SIZE)
    else:
        boxes = torch.as_tensor(detections["pred_boxes"]).float()[:, :, None]
        distances = (compute_cell_centers(CONTEXT_GRID_SIZE, boxes.device) - boxes[..., :2]).abs()
        regions = (distances <= boxes[..., 2:] / 2).all(-1).unflatten(-1, CONTEXT_GRID_SIZE)
    return torch.stack([(class_scores[..., None, None] * regions).amax(1) for class_scores in scores.unbind(-1)], 1)


def compute_shape_features(context_maps: Tensor) -> Tensor:
    """Return each map's maximum and three soft measures of its area: (batch_size, SHAPE_FEATURE_COUNT * classes)."""
    values = context_maps.flatten(2)
    sizes = [values.pow(power).mean(2).add(1e-8).sqrt() for power in (1, 2, 4)]
    return torch.cat((values.amax(2), *sizes), 1)


def pool_patches(patches: Tensor, context_maps: Tensor) -> Tensor:
    """Average `patches` (batch_size, rows, columns, hidden_size) over the frame, and then weighted by each map.

    Returns:
        (batch_size, (1 + class_count) * hidden_size)
    """
    means = [patches.mean((1, 2))]
    if context_maps.shape[1]:
        weights = functional.interpolate(context_maps, patches.shape[1:3], mode="bilinear").flatten(2) + 1e-4
        weights = weights / weights.sum(2, keepdim=True)
        means.append((weights @ patches.flatten(1, 2)).flatten(1))
    return torch.cat(means, 1)


class MaskPoolingHead(nn.Module):
    """Logistic regression on pooled patches and shape features. A larger head would overfit a few hundred frames."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        class_count = len(config.context_classes)
        self.pooled_feature_count = config.vision_config.hidden_size * (1 + class_count)
        feature_count = self.pooled_feature_count + class_count * SHAPE_FEATURE_COUNT
        self.norm = Standardizer(feature_count)
        self.linear = nn.Linear(feature_count, config.num_labels)

    @staticmethod
    def extract_features(patches: Tensor, context_maps: Tensor) -> Tensor:
        """Return the input of `forward`: `pooled_feature_count` pooled features, followed by the shape features."""
        context_maps = context_maps.float()
        return torch.cat((pool_patches(patches.float(), context_maps), compute_shape_features(context_maps)), 1)

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits (batch_size, label_count)."""
        return self.linear(self.norm(features).to(self.linear.weight.dtype)).float()
