"""COCO box and mask AP as an `evaluate` metric, computed by the evaluator that scores every detector run."""

from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import evaluate
import numpy as np
from numpy.typing import ArrayLike

from spatialcontext.data.dataset import Frame
from spatialcontext.errors import DataError
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.scores import score_fold, to_json_value
from spatialcontext.metrics.thresholded import add_thresholded_statistics
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import xywh_to_xyxy, xyxy_to_xywh
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.detection.evaluator import DetectionEvaluator

Example = Mapping[str, Any]  # The prediction or the reference of one image.

_INPUTS_DESCRIPTION = """
Args:
    predictions: For each image, a dictionary of `labels`, `scores`, and `boxes`, `masks` or both.
    references: For each image, a dictionary of `labels`, and `boxes`, `masks` or both.
    classes: The name of each label. Labels count from 0.
    threshold: The minimum score of the predictions that the thresholded metrics use. The default is 0.5.

`boxes` are x, y, width and height in pixels, and default to the bounding boxes of the masks. Each of `masks` is a
binary array of shape (height, width), or a COCO run-length encoding with `size` and `counts`.

Returns:
    `map`, `map_50`, `per_class`, and the thresholded `sensitivity` and `precision`. If both sides have masks, also
    `mask_map`, `mask_map_50`, `pointing`, and the thresholded `dice`, `miou`, `surface_dice` and `hd95`.
    The score of a class without a reference is None.
"""


def _encode_mask(mask: masks.Rle | ArrayLike) -> masks.Rle | None:
    """Return a compressed run-length encoding with `counts` as text."""
    if isinstance(mask, dict):
        height, width = mask["size"]
        counts = mask["counts"].decode("ascii") if isinstance(mask["counts"], bytes) else mask["counts"]
        return masks.from_segmentation({"size": [height, width], "counts": counts}, width, height)
    array = np.asarray(mask)
    if array.ndim != 2:
        raise DataError(f"Each of masks must have the shape (height, width), but one has the shape {array.shape}.")
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise DataError("masks must be binary, but one has other values than 0 and 1. Threshold it first.")
    return masks.encode(array)


def _encode_example(example: Example, is_prediction: bool) -> Example:
    """Validate `example`, and convert it to the metric's features."""
    required_keys = {"labels", "scores"} if is_prediction else {"labels"}
    if not required_keys <= example.keys() or not {"boxes", "masks"} & example.keys():
        raise DataError(f"Each example needs {sorted(required_keys)}, and boxes or masks. One has {sorted(example)}.")
    columns = {key: example[key] for key in (*required_keys, "boxes", "masks") if key in example}
    columns = {key: values.cpu() if hasattr(values, "cpu") else values for key, values in columns.items()}
    lengths = {key: len(values) for key, values in sorted(columns.items())}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The fields of an example must have one entry for each instance, but have lengths {lengths}.")
    columns["masks"] = [_encode_mask(mask) for mask in columns.get("masks", ())]
    if "boxes" not in columns:
        columns["boxes"] = xyxy_to_xywh(np.reshape([masks.get_box(mask) for mask in columns["masks"]], (-1, 4)))
    return columns


def _build_findings(example: Example, classes: Sequence[str]) -> Findings:
    boxes = xywh_to_xyxy(np.array(example["boxes"], float).reshape(len(example["labels"]), 4))
    labels = np.array(example["labels"], int)
    if invalid_labels := set(example["labels"]) - set(range(len(classes))):
        raise DataError(f"Label {max(invalid_labels)} is not one of the {len(classes)} classes; labels count from 0.")
    return Findings(classes, boxes, labels, np.array(example.get("scores", []), float), example["masks"])


def _build_frame(index: int, prediction: Example, reference: Example, classes: Sequence[str]) -> Frame:
    sizes = {tuple(mask["size"]) for mask in prediction["masks"] + reference["masks"]}
    if len(sizes) > 1:
        raise DataError(f"The masks of image {index} must have one size, but have the sizes {sorted(sizes)}.")
    height, width = next(iter(sizes), (0, 0))
    return Frame(index, "", None, width, height, _build_findings(reference, classes), np.zeros(len(classes)))


class CocoAP(evaluate.Metric):
    """COCO average precision of boxes and masks."""

    def _info(self) -> evaluate.MetricInfo:
        floats = datasets.List(datasets.Value("float64"))
        integers = datasets.List(datasets.Value("int64"))
        rles = datasets.List({"size": integers, "counts": datasets.Value("string")})
        instances = {"boxes": datasets.List(floats), "labels": integers, "masks": rles}
        features = datasets.Features({"predictions": instances | {"scores": floats}, "references": instances})
        return evaluate.MetricInfo(
            description=__doc__, citation="", inputs_description=_INPUTS_DESCRIPTION, features=features
        )

    def add(self, *, prediction: Example, reference: Example) -> None:
        """Add the prediction and the reference of one image."""
        self.add_batch(predictions=[prediction], references=[reference])

    def add_batch(self, *, predictions: Sequence[Example], references: Sequence[Example]) -> None:
        """Add the predictions and references of several images. Masks are stored run-length encoded."""
        super().add_batch(
            predictions=[_encode_example(example, is_prediction=True) for example in predictions],
            references=[_encode_example(example, is_prediction=False) for example in references],
        )

    def _compute(
        self,
        predictions: list[Example],
        references: list[Example],
        classes: Sequence[str] | None = None,
        threshold: float = 0.5,
    ) -> Scores:
        if not classes:
            max_label = max((label for example in predictions + references for label in example["labels"]), default=0)
            classes = [str(label) for label in range(max_label + 1)]
        pairs = enumerate(zip(predictions, references, strict=True))
        frames = [_build_frame(index, prediction, reference, classes) for index, (prediction, reference) in pairs]
        detections = [_build_findings(prediction, classes) for prediction in predictions]
        evaluator = DetectionEvaluator()
        fold_matches = evaluator.match_predictions(frames, detections, classes)
        add_thresholded_statistics({0: fold_matches}, evaluator.metrics, [threshold] * len(classes))
        evaluator.add_run_statistics({0: fold_matches})
        return to_json_value(score_fold(fold_matches, evaluator.metrics, classes))
