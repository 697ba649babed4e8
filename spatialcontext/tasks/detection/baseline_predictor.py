"""Prediction with the checkpoint of a transformers baseline: a detector, or a semantic or universal segmenter."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoImageProcessor

from spatialcontext.data.dataset import Frame
from spatialcontext.data.offsets import find_single_instance_classes
from spatialcontext.files import read_json
from spatialcontext.inference.detector import MIN_SCORE
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.pretrained import load_checkpoint
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.structures.images import load_rgb, map_in_threads
from spatialcontext.structures.instances import build_mask_findings, split_class_masks
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.model_config import compute_max_detections

MIN_CLASS_SCORE = 0.01  # Of a universal model's query. Upsampling the masks of all others would dominate prediction.


def _upsample_logits(logits: Tensor, size: tuple[int, int]) -> Tensor:
    return functional.interpolate(logits[None].float(), size, mode="bilinear")[0]


def decode_semantic_logits(
    logits: Tensor, size: tuple[int, int], classes: list[str], single_instance_labels: Sequence[int]
) -> Findings:
    """Convert (1 + class_count, height, width) `logits`, whose first channel is the background, to masks of `size`.

    Each pixel has its likeliest class, and an instance's score is the mean of that probability.
    """
    confidences, values = (tensor.cpu().numpy() for tensor in _upsample_logits(logits, size).softmax(0).max(0))
    class_masks = {label: values == label + 1 for label in range(len(classes))}
    return split_class_masks(classes, class_masks, single_instance_labels, confidences)


class BaselinePredictor:
    """Runs a baseline's `checkpoint` in float32.

    Its `training_frames` determine the maximum number of instances in a frame, and which classes have only one.
    """

    def __init__(
        self, checkpoint: Path, classes: list[str], training_frames: Sequence[Frame], device: torch.device
    ) -> None:
        source = InitCheckpoint.fetch(str(checkpoint))
        self.classes = classes
        self.device = device
        self.model = load_checkpoint(source.auto_class, checkpoint).to(device)
        self.max_detections = compute_max_detections(training_frames)
        self.single_instance_labels = find_single_instance_classes(training_frames, len(classes))
        self.segmentation_kind = source.segmentation_kind
        if self.segmentation_kind:
            self.preprocess = Preprocessor(read_json(checkpoint / "preprocessor_config.json"), device=device)
        else:
            self.processor = AutoImageProcessor.from_pretrained(checkpoint)

    def _predict_boxes(self, image: Array) -> Findings:
        post_process = self.processor.post_process_object_detection
        if "top_k" in inspect.signature(post_process).parameters:  # The default of 100 is too few for crowded frames.
            post_process = partial(post_process, top_k=self.max_detections)
        height, width = image.shape[:2]
        inputs = self.processor(image, input_data_format="channels_last", return_tensors="pt")
        (result,) = post_process(self.model(**inputs.to(self.device)), MIN_SCORE, [(height, width)])
        boxes, labels, scores = (result[name].cpu().numpy() for name in ("boxes", "labels", "scores"))
        return Findings(self.classes, boxes.clip(0, [width, height] * 2), labels, scores, source=MODEL_SOURCE)

    def _predict_class_masks(self, image: Array) -> Findings:
        logits = self.model(pixel_values=self.preprocess(image)).logits[0]
        return decode_semantic_logits(logits, image.shape[:2], self.classes, self.single_instance_labels)

    def _predict_query_masks(self, image: Array) -> Findings:
        """As in Mask2Former, a score is the class probability times the mean probability in the mask."""
        outputs = self.model(pixel_values=self.preprocess(image))
        probabilities = outputs.class_queries_logits[0].float().softmax(1)[:, :-1].flatten()
        class_scores, indices = probabilities.topk(min(self.max_detections, len(probabilities)))
        rles, labels, scores = [], [], []
        for class_score, index in zip(class_scores.tolist(), indices.tolist(), strict=True):
            if class_score < MIN_CLASS_SCORE:
                break
            query, label = divmod(index, len(self.classes))
            logits = _upsample_logits(outputs.masks_queries_logits[0, query, None], image.shape[:2])[0].cpu()
            is_foreground = logits > 0
            rles.append(masks.encode(is_foreground.numpy()))
            labels.append(label)
            scores.append(class_score * float(logits[is_foreground].sigmoid().mean().nan_to_num()))
        return build_mask_findings(self.classes, rles, labels, scores)

    @torch.no_grad()
    def predict_frames(self, frames: Sequence[Frame]) -> Iterator[Findings]:
        """Yield the candidates of each of `frames`, without a score threshold."""
        predict_image = {
            None: self._predict_boxes,
            "semantic": self._predict_class_masks,
            "universal": self._predict_query_masks,
        }[self.segmentation_kind]
        yield from map(predict_image, map_in_threads(load_rgb, [frame.image for frame in frames]))
