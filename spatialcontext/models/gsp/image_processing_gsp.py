"""The image processor of GSP-DAB-DETR. Copied into every detector checkpoint."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature
from transformers.image_processing_backends import TorchvisionBackend
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from .gsp_annotations import Size, convert_annotation, convert_segmentation_map
from .gsp_postprocessing import (
    NO_OBJECT,
    MaskCrop,
    SelectedDetections,
    paint_instances,
    select_detections,
    upsample_mask,
)

if TYPE_CHECKING:  # transformers 5.17 copies only the files that this one imports directly.
    from .gsp_boxes import compute_corners  # noqa: F401


def _list_per_image(name: str, values: Any, image_count: int) -> list[Any]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) != image_count:
        raise ValueError(f"{name} has {len(values)} entries for {image_count} images.")
    return values


def _parse_sizes(target_sizes: Any, image_count: int, default: Size) -> list[Size]:
    if target_sizes is None:
        return [default] * image_count
    return _list_per_image("target_sizes", [(int(height), int(width)) for height, width in target_sizes], image_count)


def _encode_runs(mask: Tensor) -> list[int]:
    """Return transformers' run-length format: the 1-based start and the length of each run, in row-major order."""
    edges = torch.nn.functional.pad(mask.flatten().int(), (1, 1)).diff().nonzero().view(-1, 2)
    return torch.stack((edges[:, 0] + 1, edges[:, 1] - edges[:, 0]), 1).flatten().tolist()


class GSPImageProcessor(TorchvisionBackend):
    """Resizes whole images to `size` without padding, builds `labels`, and post-processes the model's output.

    The model's logits are shifted so that the threshold of every class is 0.5, the default of all methods here.
    `max_detections` is the default `top_k`.
    """

    resample = Image.Resampling.BILINEAR
    image_mean = IMAGENET_DEFAULT_MEAN
    image_std = IMAGENET_DEFAULT_STD
    do_convert_rgb = True
    do_resize = True
    do_rescale = True
    do_normalize = True
    max_detections = 100

    def preprocess(
        self,
        images: Any,
        annotations: Any = None,
        segmentation_maps: Any = None,
        instance_id_to_semantic_id: Any = None,
        ignore_index: int = 255,
        do_reduce_labels: bool = False,
        return_segmentation_masks: bool = True,
        **kwargs: Any,
    ) -> BatchFeature:
        """Return `pixel_values` and, with `annotations` or `segmentation_maps`, `labels` with boxes and masks.

        Args:
            images: An image or a list of images.
            annotations: For each image, `{"annotations": [...]}` with COCO objects, or a dataset row with `objects`.
                `category_id` is the class index. A `segmentation` is polygons or a run-length encoding.
            segmentation_maps: For each image, a (height, width) map of class indices. `ignore_index` and negative
                values are background.
            instance_id_to_semantic_id: For maps of instance ids, the class of each id: one mapping, or one for each
                image.
            do_reduce_labels: In the maps, 0 is background, classes count from 1, and `ignore_index` has no loss.
            return_segmentation_masks: If False, omit `masks`, so that objects are learned as filled boxes.
        """
        if annotations is not None and segmentation_maps is not None:
            raise ValueError("Pass either annotations or segmentation_maps, not both.")
        if annotations is None and segmentation_maps is None:
            return super().preprocess(images, **kwargs)
        images = self._prepare_image_like_inputs(
            images, do_convert_rgb=True, input_data_format=kwargs.pop("input_data_format", None)
        )
        inputs = super().preprocess(images, input_data_format="channels_first", **kwargs)
        image_sizes = [(image.shape[-2], image.shape[-1]) for image in images]
        mask_size = tuple(inputs["pixel_values"][0].shape[-2:])
        if annotations is not None:
            annotations = _list_per_image("annotations", annotations, len(images))
            labels = [convert_annotation(*pair, mask_size) for pair in zip(annotations, image_sizes, strict=True)]
        else:
            maps = _list_per_image("segmentation_maps", segmentation_maps, len(images))
            mappings = instance_id_to_semantic_id
            mappings = mappings if isinstance(mappings, list) else [mappings] * len(images)
            labels = [
                convert_segmentation_map(values, size, mask_size, mapping, ignore_index, do_reduce_labels)
                for values, size, mapping in zip(maps, image_sizes, mappings, strict=True)
            ]
        if not return_segmentation_masks:
            labels = [{key: value for key, value in label.items() if key != "masks"} for label in labels]
        inputs["labels"] = labels
        return inputs

    def collate_rows(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Turn dataset rows with `image` and `objects` into a batch. It is the `data_collator` for `Trainer`."""
        if any("image" not in row for row in rows):
            raise ValueError("A row has no 'image' column. With Trainer, set remove_unused_columns=False.")
        return dict(self.preprocess([row["image"] for row in rows], annotations=list(rows), return_tensors="pt"))

    def _select_detections(
        self, outputs: Any, sizes: list[Size], threshold: float, top_k: int | None
    ) -> list[SelectedDetections]:
        return [
            select_detections(logits, boxes, size, threshold, top_k or self.max_detections)
            for logits, boxes, size in zip(outputs.logits.detach(), outputs.pred_boxes.detach(), sizes, strict=True)
        ]

    def _upsample_masks(
        self, outputs: Any, target_sizes: Any, threshold: float, top_k: int | None
    ) -> list[tuple[SelectedDetections, list[MaskCrop], Size]]:
        if getattr(outputs, "pred_masks", None) is None:
            raise ValueError(
                "outputs has no pred_masks: the model is in training mode, or predicts only boxes (outlines=False)."
            )
        sizes = _parse_sizes(target_sizes, len(outputs.logits), tuple(outputs.pred_masks.shape[-2:]))
        selections = self._select_detections(outputs, sizes, threshold, top_k)
        results = []
        for detections, mask_logits, size in zip(selections, outputs.pred_masks.detach(), sizes, strict=True):
            pairs = zip(mask_logits[detections.query_indices], detections.boxes.tolist(), strict=True)
            results.append((detections, [upsample_mask(logits, box, size) for logits, box in pairs], size))
        return results

    def post_process_object_detection(
        self, outputs: Any, threshold: float = 0.5, target_sizes: Any = None, top_k: int | None = None
    ) -> list[dict[str, Tensor]]:
        """Return each image's `scores`, `labels` and xyxy `boxes`, by descending score.

        `target_sizes` has each image's height and width. Without it, boxes are normalized.
        """
        sizes = _parse_sizes(target_sizes, len(outputs.logits), (1, 1))
        return [
            {"scores": detections.scores, "labels": detections.labels, "boxes": detections.boxes}
            for detections in self._select_detections(outputs, sizes, threshold, top_k)
        ]

    def post_process_instance_segmentation(
        self,
        outputs: Any,
        threshold: float = 0.5,
        mask_threshold: float = 0.5,
        overlap_mask_area_threshold: float | None = None,
        target_sizes: Any = None,
        return_coco_annotation: bool = False,
        return_binary_maps: bool = False,
        top_k: int | None = None,
    ) -> list[dict[str, Any]]:
        """Return each image's `segmentation`, and its `segments_info` with `id`, `label_id` and `score`.

        `segmentation` is a (height, width) map of ids, which count from 0, with -1 for background. Where masks overlap,
        a pixel goes to the highest mask logit.

        Args:
            threshold: The minimum score.
            mask_threshold: The probability above which a pixel is in a mask.
            overlap_mask_area_threshold: Unused, as in Mask2Former's method. transformers' pipeline passes it.
            target_sizes: Each image's height and width. By default, the size of `pred_masks`.
            return_coco_annotation: `segmentation` is a list of run-length encodings, one for each segment.
            return_binary_maps: `segmentation` is (segment_count, height, width) boolean masks, which may overlap.
        """
        if return_coco_annotation and return_binary_maps:
            raise ValueError("return_coco_annotation and return_binary_maps cannot both be True.")
        if not 0 < mask_threshold < 1:
            raise ValueError(f"mask_threshold must be a probability between 0 and 1, got {mask_threshold}.")
        logit_threshold = math.log(mask_threshold / (1 - mask_threshold))
        device = outputs.logits.device
        results = []
        for detections, crops, size in self._upsample_masks(outputs, target_sizes, threshold, top_k):
            segmentation: Any
            if return_binary_maps:
                segmentation = torch.zeros(len(crops), *size, dtype=torch.bool, device=device)
                for mask, crop in zip(segmentation, crops, strict=True):
                    mask[crop.region] = crop.logits > logit_threshold
            else:
                segmentation = paint_instances(crops, size, logit_threshold, device)
            if return_coco_annotation:
                segmentation = [_encode_runs(segmentation == index) for index in range(len(crops))]
            pairs = zip(detections.labels.tolist(), detections.scores.tolist(), strict=True)
            segments = [{"id": index, "label_id": label, "score": score} for index, (label, score) in enumerate(pairs)]
            results.append({"segmentation": segmentation, "segments_info": segments})
        return results

    def post_process_semantic_segmentation(
        self, outputs: Any, target_sizes: Any = None, threshold: float = 0.5
    ) -> list[Tensor]:
        """Return each image's (height, width) map of class indices, with -1 for background.

        It has the masks of the detections whose score is at least `threshold`.
        """
        maps = []
        for detections, crops, size in self._upsample_masks(outputs, target_sizes, threshold, None):
            labels = torch.nn.functional.pad(detections.labels, (0, 1), value=NO_OBJECT)
            maps.append(labels[paint_instances(crops, size, 0.0, labels.device)])
        return maps


GSPImageProcessor.register_for_auto_class()

__all__ = ["GSPImageProcessor"]
