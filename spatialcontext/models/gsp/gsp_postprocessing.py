"""From the model's output to detections and masks in pixels. The image processor and the package's predictor use it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .gsp_boxes import compute_cell_centers, compute_corners

NO_OBJECT = -1  # In a segmentation map.


class SelectedDetections(NamedTuple):
    """The detections of one image, by descending score."""

    scores: Tensor  # (n,)
    labels: Tensor  # (n,)
    boxes: Tensor  # (n, 4) xyxy, in pixels
    query_indices: Tensor  # (n,) into the model's output


class MaskCrop(NamedTuple):
    """A detection's mask logits inside its box, at the image's resolution."""

    logits: Tensor  # (box height, box width)
    left: int
    top: int

    @property
    def region(self) -> tuple[slice, slice]:
        """The index of the crop in a (height, width) tensor."""
        height, width = self.logits.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)


def select_detections(
    logits: Tensor, boxes: Tensor, size: tuple[int, int], threshold: float, max_count: int
) -> SelectedDetections:
    """Return the `max_count` best pairs of a query and a class whose score is at least `threshold`.

    Args:
        logits: (query_count, class_count).
        boxes: (query_count, 4) normalized cxcywh. They are clipped to the image.
        size: The image's height and width.
    """
    class_count = logits.shape[1]
    sorted_logits, indices = logits.float().flatten().sort(descending=True, stable=True)
    scores = sorted_logits[:max_count].sigmoid()
    is_kept = (scores >= threshold) & (scores > 1e-9)  # Masked logits are no detections, even at threshold 0.
    indices = indices[:max_count][is_kept]
    query_indices = indices // class_count
    corners = torch.cat(compute_corners(boxes[query_indices].float()), -1).clamp(0, 1)
    pixel_boxes = corners * corners.new_tensor([size[1], size[0]] * 2)
    return SelectedDetections(scores[is_kept], indices % class_count, pixel_boxes, query_indices)


def _interpolate_rows(values: Tensor, start: int, stop: int, size: int) -> Tensor:
    """Return the rows from `start` to `stop` of the 2D `values`, after linear interpolation to `size` rows."""
    coordinates = (torch.arange(start, stop, device=values.device) + 0.5) * (len(values) / size) - 0.5
    coordinates = coordinates.clamp(0, len(values) - 1)
    lower = values.index_select(0, coordinates.long())
    upper = values.index_select(0, coordinates.ceil().long())
    return lower.lerp_(upper, coordinates.frac()[:, None])


def upsample_mask(mask_logits: Tensor, box: list[float], size: tuple[int, int]) -> MaskCrop:
    """Upsample `mask_logits` bilinearly to the image's height and width `size`, only inside the xyxy pixel `box`.

    An object that is too small to have a positive pixel gets the ellipse inscribed in its box.
    """
    height, width = size
    left = min(round(box[0]), width - 1)
    top = min(round(box[1]), height - 1)
    right = max(round(box[2]), left + 1)
    bottom = max(round(box[3]), top + 1)
    columns = _interpolate_rows(mask_logits.float().T, left, right, width)
    logits = _interpolate_rows(columns.T.contiguous(), top, bottom, height)
    has_foreground = logits.max() > 0
    if logits.is_cpu and has_foreground:  # On another device, the condition would synchronize the host.
        return MaskCrop(logits, left, top)
    centers = compute_cell_centers((bottom - top, right - left), logits.device)
    ellipse = 4 - 16 * (centers - 0.5).square().sum(-1)
    return MaskCrop(logits.where(has_foreground, ellipse.view_as(logits)), left, top)


def paint_instances(
    crops: list[MaskCrop], size: tuple[int, int], logit_threshold: float, device: torch.device
) -> Tensor:
    """Return a map (height, width) of indices into `crops`, or `NO_OBJECT`. The highest logit wins an overlap."""
    indices = torch.full(size, NO_OBJECT, device=device)
    max_logits = torch.full(size, logit_threshold, device=device)
    for index, crop in enumerate(crops):
        indices[crop.region].masked_fill_(crop.logits > max_logits[crop.region], index)
        max_logits[crop.region] = torch.maximum(max_logits[crop.region], crop.logits)
    return indices
