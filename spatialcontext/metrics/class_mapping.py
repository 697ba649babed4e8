"""Mapping the classes of a dataset to those of a model."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from spatialcontext.data.dataset import UNKNOWN, AnnotatedDataset, Frame, normalize_name
from spatialcontext.errors import DataError, OptionError
from spatialcontext.structures.boxes import Array, box_iou
from spatialcontext.structures.findings import Findings

ClassMapping = dict[str, str]  # From the dataset's class names to the model's.
MIN_PERMUTED_MATCH_COUNT = 10  # Fewer matched boxes are no evidence that class ids are permuted.


def _find_class_name(query: str, classes: Sequence[str]) -> str | None:
    """Return the one class that equals `query`, exactly or else after normalization."""
    matches = [name for name in classes if name == query]
    matches = matches or [name for name in classes if normalize_name(name) == normalize_name(query)]
    return matches[0] if len(matches) == 1 else None


def match_classes(dataset_classes: Sequence[str], model_classes: Sequence[str], pairs: Sequence[str]) -> ClassMapping:
    """Map dataset classes to model classes by name, ignoring case and spacing. The mapping may be many-to-one.

    `pairs` are the values of `--classes`, "DATASET_NAME=MODEL_NAME" or the reverse, and take precedence.
    """
    mapping = {name: model_name for name in dataset_classes if (model_name := _find_class_name(name, model_classes))}
    for pair in pairs:
        left, _, right = (name.strip() for name in pair.partition("="))
        for dataset_query, model_query in ((left, right), (right, left)):
            dataset_name = _find_class_name(dataset_query, dataset_classes)
            model_name = _find_class_name(model_query, model_classes)
            if dataset_name and model_name:
                mapping[dataset_name] = model_name
                break
        else:
            raise OptionError(
                f"--classes takes THEIRS=OURS, a class of the data and a class of the model, but got {pair!r}. The "
                f"data has {', '.join(dataset_classes)}. The model has {', '.join(model_classes)}."
            )
    if not mapping:
        raise DataError(
            f"No class of the data ({', '.join(dataset_classes)}) has the name of a class of the model "
            f"({', '.join(model_classes)}). Pair them with --classes THEIRS=OURS."
        )
    return mapping


def remap_labels(findings: Findings, class_mapping: Mapping[str, str], classes: Sequence[str]) -> Findings:
    """Return `findings` with labels that index `classes`. Classes that are not in `class_mapping` are dropped."""
    new_labels = np.array(
        [classes.index(class_mapping[name]) if name in class_mapping else -1 for name in findings.classes], np.int64
    )
    kept = findings.take(new_labels[findings.labels] >= 0)
    frame_labels = {class_mapping[name]: value for name, value in kept.frame_labels.items() if name in class_mapping}
    return replace(kept, classes=classes, labels=new_labels[kept.labels], frame_labels=frame_labels, image=None)


def _merge_presence(source_labels: Array) -> int:
    """A merged class is present if any source class is, and absent only if all of them are known to be."""
    if 1 in source_labels:
        return 1
    return UNKNOWN if UNKNOWN in source_labels or not len(source_labels) else 0


def remap_dataset_classes(
    dataset: AnnotatedDataset, class_mapping: ClassMapping, classes: Sequence[str]
) -> AnnotatedDataset:
    """Return `dataset` with `classes`. A class that is no value of `class_mapping` is unknown in every frame."""
    source_indices = [
        [index for index, name in enumerate(dataset.classes) if class_mapping.get(name) == new_name]
        for new_name in classes
    ]
    new_labels = {label: new_label for new_label, labels in enumerate(source_indices) for label in labels}

    def remap_frame(frame: Frame) -> Frame:
        return replace(
            frame,
            ground_truth=remap_labels(frame.ground_truth, class_mapping, classes),
            presence=np.array([_merge_presence(frame.presence[indices]) for indices in source_indices], np.int8),
            crowds=[(new_labels[label], box) for label, box in frame.crowds if label in new_labels],
            primary=None if frame.primary is None else new_labels.get(frame.primary),
            rater_labels={
                class_mapping[name]: labels for name, labels in frame.rater_labels.items() if name in class_mapping
            },
        )

    unused_ids = itertools.count(max(dataset.category_ids) + 1)
    category_ids = [dataset.category_ids[indices[0]] if indices else next(unused_ids) for indices in source_indices]
    frames = list(map(remap_frame, dataset.frames))
    return replace(dataset, frames=frames, classes=list(classes), category_ids=category_ids)


def infer_class_permutation(predictions: Mapping[Frame, Findings], class_count: int) -> dict[int, int]:
    """Detect predicted boxes that consistently lie on ground truth of another class.

    Returns:
        The ground-truth label for each predicted label that appears permuted. Empty if the evidence is weak.
    """
    from scipy.optimize import linear_sum_assignment

    confusion = np.zeros((class_count, class_count))  # Rows are predicted labels.
    for frame, detections in predictions.items():
        targets = frame.ground_truth
        if len(targets) and len(detections):
            match_scores = (box_iou(detections.boxes, targets.boxes) >= 0.5) * detections.scores[:, None]
            is_matched = match_scores.max(0) > 0
            np.add.at(confusion, (detections.labels[match_scores.argmax(0)[is_matched]], targets.labels[is_matched]), 1)
    # The diagonal offset breaks ties in favor of the identity.
    predicted_labels, target_labels = linear_sum_assignment(confusion + 0.5 * np.eye(class_count), maximize=True)
    is_permuted = predicted_labels != target_labels
    permuted_match_count = confusion[predicted_labels, target_labels][is_permuted].sum()
    if permuted_match_count < MIN_PERMUTED_MATCH_COUNT + 3 * confusion.diagonal()[is_permuted].sum():
        return {}
    return dict(zip(predicted_labels[is_permuted].tolist(), target_labels[is_permuted].tolist(), strict=True))
