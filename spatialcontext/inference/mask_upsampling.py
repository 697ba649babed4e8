"""From the low-resolution `mask_logits` of detections to run-length encoded masks at the size of their image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from spatialcontext.inference.backends import copy_to_host
from spatialcontext.models.gsp.gsp_postprocessing import MaskCrop, upsample_mask
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings

type ImageSize = tuple[int, int]  # The height and width, in pixels.


def _upsample_crops(detections: Findings, size: ImageSize, device: torch.device) -> list[MaskCrop]:
    if not detections.mask_logits:
        return []
    mask_logits = torch.from_numpy(np.stack(detections.mask_logits)).to(device, non_blocking=True)
    instances = zip(mask_logits, detections.boxes.tolist(), strict=True)
    return [upsample_mask(logits, box, size) for logits, box in instances]


def _find_winning_pixels(crops: Sequence[MaskCrop], labels: Sequence[int], size: ImageSize) -> list[Tensor]:
    """Return, for each crop, where its class has the highest logit."""
    max_logits = crops[0].logits.new_zeros(size)
    top_labels = torch.zeros(size, dtype=torch.uint8, device=max_logits.device)  # `MAX_CLASSES` fits.
    for crop, label in zip(crops, labels, strict=True):
        top_labels[crop.region].masked_fill_(crop.logits > max_logits[crop.region], label)
        max_logits[crop.region].clamp_(min=crop.logits)
    return [top_labels[crop.region] == label for crop, label in zip(crops, labels, strict=True)]


def _encode_masks(
    detections: Findings, size: ImageSize, crops: Sequence[MaskCrop], patches: Sequence[Array]
) -> Findings:
    """`patches` has the foreground of each of `crops`, optionally followed by the winning pixels of each."""
    if not crops:
        return replace(detections)
    height, width = size
    encoders = [partial(masks.encode_patch, left=crop.left, top=crop.top, width=width, height=height) for crop in crops]
    rles: list[masks.Rle | None] = [encode(patch) for encode, patch in zip(encoders, patches, strict=False)]
    disjoint_rles = []
    for index, is_winning in enumerate(patches[len(crops) :]):
        disjoint = patches[index] & is_winning
        disjoint_rles.append(rles[index] if np.array_equal(disjoint, patches[index]) else encoders[index](disjoint))
    return replace(detections, outlines=rles, disjoint_outlines=disjoint_rles, mask_logits=[])


@torch.inference_mode()
def upsample_masks(
    batch: Sequence[Findings], sizes: Sequence[ImageSize], device: torch.device, for_drawing: bool = True
) -> list[Findings]:
    """Return copies of `batch` whose `mask_logits` are converted to `outlines` of `sizes`.

    They are upsampled on `device`, and copied back in one transfer. `for_drawing` adds their `disjoint_outlines`.
    """
    frame_crops = [_upsample_crops(detections, size, device) for detections, size in zip(batch, sizes, strict=True)]
    frame_tensors = []
    for detections, size, crops in zip(batch, sizes, frame_crops, strict=True):
        tensors = [crop.logits > 0 for crop in crops]
        if for_drawing and len(crops) > 1:
            tensors += _find_winning_pixels(crops, detections.labels.tolist(), size)
        frame_tensors.append(tensors)
    patches = iter(copy_to_host(list(chain.from_iterable(frame_tensors))))
    return [
        _encode_masks(detections, size, crops, list(islice(patches, len(tensors))))
        for detections, size, crops, tensors in zip(batch, sizes, frame_crops, frame_tensors, strict=True)
    ]
