"""The `image-segmentation` pipeline of a detector checkpoint.

transformers' own has a default threshold of 0.9, and its semantic subtask has no background.
"""

from typing import Any

from PIL import Image
from torch import Tensor
from transformers import ImageSegmentationPipeline


class GSPSegmentationPipeline(ImageSegmentationPipeline):
    """Returns a `score`, a `label` and a `mask` image for each detection or, for the semantic subtask, each class."""

    def check_model_type(self, supported_models: Any) -> None:
        """Skip the check against transformers' built-in architectures, which would log a spurious error."""

    def _build_entry(self, score: float | None, label: int, mask: Tensor) -> dict[str, Any]:
        image = Image.fromarray((mask.byte() * 255).numpy())
        return {"score": score, "label": self.model.config.id2label[label], "mask": image}

    def postprocess(
        self,
        model_outputs: Any,
        subtask: str | None = None,
        threshold: float = 0.5,
        mask_threshold: float = 0.5,
        overlap_mask_area_threshold: float | None = None,
    ) -> list[dict[str, Any]]:
        """Convert one image's output. `subtask` is `instance`, the default, or `semantic`."""
        processor = self.image_processor
        sizes = model_outputs["target_size"]
        if subtask == "semantic":
            (class_map,) = processor.post_process_semantic_segmentation(model_outputs, sizes, threshold)
            labels = [label for label in class_map.unique().tolist() if label >= 0]
            return [self._build_entry(None, label, class_map == label) for label in labels]
        if subtask not in (None, "instance"):
            raise ValueError(f"subtask must be 'instance' or 'semantic', got {subtask!r}.")
        (result,) = processor.post_process_instance_segmentation(
            model_outputs, threshold, mask_threshold, target_sizes=sizes, return_binary_maps=True
        )
        pairs = zip(result["segments_info"], result["segmentation"], strict=True)
        return [self._build_entry(segment["score"], segment["label_id"], mask) for segment, mask in pairs]
