"""Reading and writing predictions in the COCO results format, from this package or any other tool."""

import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_export_stem
from spatialcontext.data.formats.field_values import PARSE_ERRORS, describe_parse_error, normalize_id
from spatialcontext.errors import DataError, OptionError, Refusal
from spatialcontext.files import read_json
from spatialcontext.metrics.class_mapping import infer_class_permutation, match_classes
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array, xywh_to_xyxy, xyxy_to_xywh
from spatialcontext.structures.findings import MODEL_SOURCE, Findings

CocoResult = dict[str, Any]  # One entry of a results file: a detection, or the class scores of a frame.
CocoResults = list[CocoResult]
SEEN_IN_TRAINING_KEY = "seen_in_training"


def read_coco_results(source: Path | str | CocoResults) -> CocoResults:
    """Read a results file, a run's `predictions.json`, or all JSON files of a directory, such as one for each fold."""
    if isinstance(source, list):
        return source
    path = Path(source)
    file_paths = [path]
    if path.is_dir():
        file_paths = list(path.glob("predictions.json")) or sorted(path.glob("*.json"))
        if not file_paths:
            raise DataError(f"{path} is neither a run nor a directory of JSON results.")
    results: CocoResults = []
    covered_frames: set[str] = set()
    for file_path in file_paths:
        is_in_run = file_path.with_name("labels.json").exists()
        content = read_json(file_path, limit_size=not is_in_run)
        if not isinstance(content, list) or not all(isinstance(result, dict) for result in content):
            raise DataError(f"{file_path} must be a list of results, each with image_id, category_id, bbox and score.")
        frame_keys = {str(result.get("file_name", result.get("image_id"))) for result in content}
        if duplicates := frame_keys & covered_frames:
            raise DataError(
                f"Several files in {path} have results for frame {min(duplicates)}. Keep one file for each fold."
            )
        results += content
        covered_frames |= frame_keys
    return results


def _build_frame_lookup(dataset: AnnotatedDataset) -> Callable[[CocoResult], int]:
    """Return a function from a result to the index of its frame. It prefers `file_name`, as ids often are arbitrary."""
    indices_by_id = {str(frame.id): index for index, frame in enumerate(dataset.frames)}
    indices_by_name = {frame.name: index for index, frame in enumerate(dataset.frames)}

    @cache
    def index_by_stem() -> dict[str, int]:
        stems = [PurePosixPath(frame.name).stem for frame in dataset.frames]
        stem_counts = Counter(stems)
        unique_stems = {stem: index for index, stem in enumerate(stems) if stem_counts[stem] == 1}
        return unique_stems | {get_export_stem(frame): index for index, frame in enumerate(dataset.frames)}

    @cache
    def find_frame(file_name: str | None, image_id: int | str | None) -> int:
        is_by_id = file_name is None and dataset.has_source_ids
        if is_by_id and (index := indices_by_id.get(normalize_id(image_id) or "")) is not None:
            return index
        name = str(image_id if file_name is None else file_name).replace("\\", "/")
        index = indices_by_name[name] if name in indices_by_name else index_by_stem().get(PurePosixPath(name).stem)
        if index is None:
            hint = "" if dataset.has_source_ids else " The data has no image ids, so each result needs a file_name."
            raise DataError(f"A result is for the frame {name!r}, which the data lacks.{hint}")
        return index

    def find_result_frame(result: CocoResult) -> int:
        return find_frame(result["file_name"], None) if "file_name" in result else find_frame(None, result["image_id"])

    return find_result_frame


def _build_label_lookup(dataset: AnnotatedDataset) -> Callable[[CocoResult], int]:
    """Return a function from a result to its class index. It prefers the name in `category` to `category_id`."""
    labels_by_id = {key: label for label, number in enumerate(dataset.category_ids) for key in (number, str(number))}
    labels_by_name = {name: label for label, name in enumerate(dataset.classes)}

    def find_label(result: CocoResult) -> int:
        category = result["category"] if "category" in result else result["category_id"]
        label = labels_by_name.get(category) if "category" in result else labels_by_id.get(category)
        if label is None:
            pairs = zip(dataset.category_ids, dataset.classes, strict=True)
            categories = ", ".join(f"{category_id} ({name})" for category_id, name in pairs)
            raise DataError(f"A result has the category {category!r}. The data has {categories}.")
        return label

    return find_label


def remap_result_classes(
    results: CocoResults, dataset: AnnotatedDataset, pairs: Sequence[str]
) -> tuple[CocoResults, list[str]]:
    """Give each result the dataset's name for its class, by name or by the `--classes` values in `pairs`.

    Returns:
        The results that have a class in `dataset`, and the categories of those that were dropped.
    """
    has_names = bool(results) and "category" in results[0]
    if not has_names and not pairs:
        return results, []
    categories = [str(result.get("category" if has_names else "category_id")) for result in results]
    mapping = match_classes(dataset.classes, list(dict.fromkeys(categories)), pairs)
    if not has_names:  # Ids that `pairs` does not mention keep their meaning.
        default_ids = zip(dataset.classes, map(str, dataset.category_ids), strict=True)
        mapping = {name: category for name, category in default_ids if category not in mapping.values()} | mapping
    names_by_category = {category: name for name, category in mapping.items()}
    if len(names_by_category) < len(mapping):
        raise OptionError(
            "For results, --classes pairs classes one to one. To merge classes, evaluate the model itself."
        )
    remapped_results = [
        result | {"category": names_by_category[category]}
        for result, category in zip(results, categories, strict=True)
        if category in names_by_category
    ]
    return remapped_results, sorted(set(categories) - set(names_by_category))


def validate_category_ids(predictions: Mapping[Frame, Findings], dataset: AnnotatedDataset, source: str) -> None:
    """Raise `DataError` if the category ids of the results named `source` appear to be a permutation of the data's."""
    if permutation := infer_class_permutation(predictions, len(dataset.classes)):
        pairs = [f"{dataset.classes[target]}={dataset.category_ids[label]}" for label, target in permutation.items()]
        raise DataError(
            f"The class ids of {source} do not seem to be the data's: its boxes lie on other classes. Give each result "
            f"its `category` by name, or map the ids. They look like --classes {shlex.join(pairs)}"
        )


def _validate_boxes(boxes_xywh: Array, scores: Array, frame_sizes: Array) -> None:
    """Reject invalid values and other box formats. `frame_sizes` has each box's frame width and height, or infinity."""
    is_invalid = ~np.isfinite(boxes_xywh.sum(1) + scores) | (boxes_xywh[:, 2:] < 0).any(1)
    if is_invalid.any():
        raise DataError(
            f"Result {is_invalid.argmax() + 1} has a value that is not finite, or a negative size. bbox is x, y, "
            "width, height."
        )
    if len(boxes_xywh) and boxes_xywh.max() <= 1.5 and 15 < frame_sizes.min() < np.inf:
        raise DataError("The results' bbox values look normalized to the frame size. COCO results are in pixels.")
    outside_count = (boxes_xywh[:, :2] + boxes_xywh[:, 2:] > 1.15 * frame_sizes).any(1).sum()
    if outside_count > max(3, len(boxes_xywh) / 5) and (boxes_xywh[:, 2:] >= boxes_xywh[:, :2]).all():
        raise DataError("The results' boxes look like corners, x1, y1, x2, y2. COCO's bbox is x, y, width, height.")


def _parse_mask(result: CocoResult, frame: Frame) -> masks.Rle | None:
    segmentation = result.get("segmentation")
    if not segmentation or not frame.width:
        return None
    mask = masks.from_segmentation(segmentation, frame.width, frame.height)
    if mask is None and isinstance(segmentation, dict):
        raise DataError(
            f"A result's mask for {frame.name} has another size than that frame, {frame.width}x{frame.height}."
        )
    return mask


def _parse_box(result: CocoResult, mask: masks.Rle | None) -> Any:
    """Return the xywh `bbox` or, if a result has only a mask, the mask's bounding box, as pycocotools does."""
    if mask is None or result.get("bbox"):
        return result["bbox"]
    return xyxy_to_xywh(np.array(masks.get_box(mask)))


def _parse_detections(results: CocoResults, dataset: AnnotatedDataset) -> dict[Frame, Findings]:
    frame_indices = np.array(list(map(_build_frame_lookup(dataset), results)), int)
    labels = np.array(list(map(_build_label_lookup(dataset), results)), np.int64)
    frames = [dataset.frames[index] for index in frame_indices.tolist()]
    rles = list(map(_parse_mask, results, frames, strict=True))
    boxes_xywh = np.array(list(map(_parse_box, results, rles, strict=True)), float).reshape(len(results), 4)
    scores = np.array([result["score"] for result in results], float)
    frame_sizes = np.array([(frame.width or np.inf, frame.height or np.inf) for frame in dataset.frames])
    _validate_boxes(boxes_xywh, scores, frame_sizes[frame_indices])
    boxes = xywh_to_xyxy(boxes_xywh)
    order = np.argsort(frame_indices, kind="stable")
    unique_frame_indices, starts = np.unique(frame_indices[order], return_index=True)
    predictions = {}
    for frame_index, rows in zip(unique_frame_indices.tolist(), np.split(order, starts[1:]), strict=False):
        frame = dataset.frames[frame_index]
        predictions[frame] = Findings(
            dataset.classes,
            boxes[rows],
            labels[rows],
            scores[rows],
            [rles[row] for row in rows.tolist()],
            source=MODEL_SOURCE,
            seen_in_training=bool(results[rows[0]].get(SEEN_IN_TRAINING_KEY)),
        )
    return predictions


def _parse_frame_labels(results: CocoResults, dataset: AnnotatedDataset) -> dict[Frame, Findings]:
    find_frame = _build_frame_lookup(dataset)
    return {
        dataset.frames[find_frame(result)]: Findings(
            dataset.classes, frame_labels=result["scores"], source=MODEL_SOURCE
        )
        for result in results
    }


def parse_coco_results(results: CocoResults, dataset: AnnotatedDataset) -> dict[Frame, Findings]:
    """Return the predictions of each frame that has any.

    Raises:
        DataError: A result is malformed, or has a frame or class that `dataset` lacks.
    """
    parse = _parse_frame_labels if results and "scores" in results[0] else _parse_detections
    try:
        return parse(results, dataset)
    except Refusal:
        raise
    except PARSE_ERRORS as error:
        raise DataError(
            f"In the results, {describe_parse_error(error)}. Each needs image_id, category_id, score, and bbox or "
            "segmentation."
        ) from None


def encode_detections(detections: Findings, category_ids: Sequence[int]) -> CocoResults:
    """Return a result for each of one frame's `detections`, without `image_id` or `file_name`."""
    results = []
    boxes_xywh = xyxy_to_xywh(detections.boxes.astype(float)).round(2).tolist()
    scores = detections.scores.astype(float).round(6).tolist()
    for label, box, score, mask in zip(
        detections.labels.tolist(), boxes_xywh, scores, detections.outlines, strict=True
    ):
        result = {
            "category_id": category_ids[label],
            "category": detections.classes[label],
            "bbox": box,
            "score": score,
        }
        if mask is not None:
            result["segmentation"] = mask
        if detections.seen_in_training:
            result[SEEN_IN_TRAINING_KEY] = True
        results.append(result)
    return results


def encode_frame_results(frame: Frame, predictions: Findings, dataset: AnnotatedDataset) -> CocoResults:
    """Return the entries of `predictions.json` for one held-out frame: its class scores, or else its detections."""
    frame_fields = {"image_id": frame.id, "file_name": frame.name}
    if predictions.frame_labels:
        primary = {} if frame.primary is None else {"primary": dataset.classes[frame.primary]}
        return [frame_fields | primary | {"scores": predictions.frame_labels}]
    return [frame_fields | result for result in encode_detections(predictions, dataset.category_ids)]
