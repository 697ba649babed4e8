"""Predictions from masks without boxes: the instance masks of a model, or a semantic segmentation."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import MODEL_SOURCE, Findings

MAX_COMPONENT_COUNT = 100  # Of one class. The smallest components beyond it form one instance.


def build_mask_findings(
    classes: Sequence[str], rles: Sequence[masks.Rle], labels: Sequence[int], scores: Sequence[float]
) -> Findings:
    """Return predictions whose boxes are those of their masks, by descending score. Empty masks are dropped."""
    boxes = np.reshape([masks.get_box(rle) for rle in rles], (-1, 4))
    findings = Findings(classes, boxes, np.array(labels, np.int64), np.array(scores), list(rles), source=MODEL_SOURCE)
    return findings.take(boxes[:, 2] > boxes[:, 0]).sort_by_score()


def _split_components(mask: Array) -> Iterator[Array]:
    """Yield the 8-connected components of the boolean `mask`, the largest first. No pixel is dropped."""
    from scipy import ndimage

    component_ids, count = ndimage.label(mask, np.ones((3, 3)))
    order = 1 + np.argsort(-np.bincount(component_ids[mask])[1:], kind="stable")
    yield from (component_ids == component_id for component_id in order[: MAX_COMPONENT_COUNT - 1])
    if count >= MAX_COMPONENT_COUNT:
        yield np.isin(component_ids, order[MAX_COMPONENT_COUNT - 1 :])


def split_class_masks(
    classes: Sequence[str],
    class_masks: Mapping[int, Array],
    single_instance_labels: Collection[int],
    confidences: Array | None = None,
) -> Findings:
    """Turn a semantic segmentation into predictions.

    Args:
        class_masks: Boolean (height, width) masks, by class index.
        single_instance_labels: The classes whose whole mask is one instance. In others, each component is one.
        confidences: (height, width) probabilities, whose mean in an instance is its score. Default: 1.
    """
    rles, labels, scores = [], [], []
    for label, class_mask in class_masks.items():
        if not class_mask.any():
            continue
        for mask in [class_mask] if label in single_instance_labels else _split_components(class_mask):
            rles.append(masks.encode(mask))
            labels.append(label)
            scores.append(1.0 if confidences is None else float(confidences[mask].mean()))
    return build_mask_findings(classes, rles, labels, scores)
