"""COCO annotations, segmentation maps and dataset rows, converted to the model's `labels`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert

Label = dict[str, Tensor]  # One image's entry in `labels`.
Size = tuple[int, int]  # Height and width, in pixels.


class CocoObject(NamedTuple):
    label: int
    box: Sequence[float]  # xywh, in pixels
    segmentation: Any  # Polygons, a run-length encoding, or None
    is_crowd: bool


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's compressed run lengths, so that a checkpoint does not need pycocotools.

    Each character has 5 bits and a continuation bit. From the fourth run on, a value is relative to the last but one.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20:
            value -= (1 << shift) if bits & 0x10 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def decode_segmentation(segmentation: Any, size: Size) -> Tensor:
    """Return the boolean mask of COCO polygons or of a run-length encoding. It is empty if there is neither."""
    height, width = size
    if isinstance(segmentation, str):  # A dataset row has only the counts.
        segmentation = {"size": size, "counts": segmentation}
    if isinstance(segmentation, Mapping) and segmentation.get("counts"):
        counts = segmentation["counts"]
        counts = counts.decode() if isinstance(counts, bytes) else counts
        runs = _decompress_counts(counts) if isinstance(counts, str) else counts
        if tuple(segmentation["size"]) != size or sum(runs) != height * width:
            raise ValueError(f"A segmentation has size {segmentation['size']}, but its image has size {list(size)}.")
        return torch.from_numpy(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T)
    canvas = Image.new("1", (width, height))
    for polygon in segmentation if isinstance(segmentation, Sequence) else ():
        ImageDraw.Draw(canvas).polygon([float(value) for value in polygon], fill=1)
    return torch.from_numpy(np.array(canvas, np.uint8) > 0)


def _resize_masks(masks: Tensor, size: Size) -> Tensor:
    if not len(masks):
        return masks.new_zeros(0, *size)
    return functional.interpolate(masks[None].byte(), size, mode="nearest-exact")[0].bool()


def _build_label(class_labels: Sequence[int], corners: Tensor, image_size: Size) -> Label:
    height, width = image_size
    boxes = box_convert((corners / torch.tensor([width, height] * 2)).clamp(0, 1), "xyxy", "cxcywh")
    return {
        "class_labels": torch.tensor(class_labels, dtype=torch.long),
        "boxes": boxes,
        "orig_size": torch.tensor(image_size),
    }


def parse_objects(annotation: Mapping[str, Any]) -> list[CocoObject]:
    """Read `{"annotations": [...]}` as transformers' processors take it, or a dataset row with `objects` columns."""
    if "annotations" in annotation:
        return [
            CocoObject(entry["category_id"], entry["bbox"], entry.get("segmentation"), bool(entry.get("iscrowd")))
            for entry in annotation["annotations"]
        ]
    if "objects" not in annotation:
        raise ValueError(
            f"An annotation needs the key 'annotations' or 'objects', but has {sorted(annotation)}. "
            "With Trainer, set remove_unused_columns=False."
        )
    columns = annotation["objects"]
    missing = [None] * len(columns["bbox"])
    segmentations = columns.get("segmentation") or missing
    crowd_flags = map(bool, columns.get("iscrowd") or missing)
    return list(map(CocoObject, columns["category"], columns["bbox"], segmentations, crowd_flags))


def convert_annotation(annotation: Mapping[str, Any], image_size: Size, mask_size: Size) -> Label:
    """Convert one image's COCO objects, with masks of `mask_size`. Crowds and a row's `ignored` pixels are ignored."""
    all_objects = [entry for entry in parse_objects(annotation) if min(entry.box[2:]) > 0]
    objects = [entry for entry in all_objects if not entry.is_crowd]
    boxes = torch.tensor([list(entry.box) for entry in objects], dtype=torch.float32).view(-1, 4)
    label = _build_label([entry.label for entry in objects], box_convert(boxes, "xywh", "xyxy"), image_size)

    masks = torch.zeros(len(objects), *image_size, dtype=torch.bool)
    for index, entry in enumerate(objects):
        masks[index] = decode_segmentation(entry.segmentation, image_size)
    is_ignored = decode_segmentation(annotation.get("ignored"), image_size)
    for crowd in (entry for entry in all_objects if entry.is_crowd):
        is_ignored = is_ignored | decode_segmentation(crowd.segmentation, image_size)
    label["masks"] = _resize_masks(masks, mask_size)
    label["ignore_mask"] = _resize_masks(is_ignored[None], mask_size)[0]
    if annotation.get("presence") is not None:
        presence = torch.tensor(annotation["presence"])
        has_box = torch.isin(torch.arange(len(presence)), label["class_labels"])
        is_annotated = (presence == 0) | ((presence == 1) & has_box)
        is_annotated[[entry.label for entry in all_objects if entry.is_crowd]] = False
        label["annotated_classes"] = is_annotated.float()
    return label


def convert_segmentation_map(
    segmentation_map: Any,
    image_size: Size,
    mask_size: Size,
    instance_id_to_semantic_id: Mapping[int, int] | None,
    ignore_index: int,
    do_reduce_labels: bool,
) -> Label:
    """Convert a (height, width) integer map, in which each value is one object. See `GSPImageProcessor.preprocess`."""
    values = torch.from_numpy(np.asarray(segmentation_map).astype(np.int64))
    if tuple(values.shape) != image_size:
        raise ValueError(f"A segmentation map has shape {tuple(values.shape)}, but its image has size {image_size}.")
    first_id = int(do_reduce_labels)
    object_ids = [value for value in values.unique().tolist() if value >= first_id and value != ignore_index]
    masks = values == torch.tensor(object_ids, dtype=torch.long)[:, None, None]
    corners = torch.zeros(len(masks), 4)
    for index, mask in enumerate(masks):
        points = mask.nonzero().flip(1)
        corners[index] = torch.cat((points.amin(0), points.amax(0) + 1))
    class_ids = [instance_id_to_semantic_id[value] if instance_id_to_semantic_id else value for value in object_ids]
    label = _build_label([class_id - first_id for class_id in class_ids], corners, image_size)
    label["masks"] = _resize_masks(masks, mask_size)
    if do_reduce_labels:
        label["ignore_mask"] = _resize_masks(values[None] == ignore_index, mask_size)[0]
    return label
