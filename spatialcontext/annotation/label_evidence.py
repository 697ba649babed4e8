"""Where the structures are that a label issue names, so that the audit can draw them."""

from typing import NamedTuple

import numpy as np

from spatialcontext.annotation.label_model import MIN_CANDIDATE_SCORE, MIN_MATCH_IOU, ClassLabelModel, FrameComparison
from spatialcontext.structures.findings import Findings


class Evidence(NamedTuple):
    """One instance of a class that an issue names: a prediction of any score, or else the class's typical box."""

    instance: Findings
    is_typical_box: bool


def locate_evidence(
    comparison: FrameComparison, model: ClassLabelModel, prediction_index: int | None
) -> Evidence | None:
    """Return the prediction at `prediction_index` or, if that is None, the typical box if the class has one."""
    if prediction_index is not None:
        return Evidence(comparison.predictions.take([prediction_index]), is_typical_box=False)
    if (box := model.compute_typical_box(comparison)) is None:
        return None
    classes = comparison.frame.ground_truth.classes
    return Evidence(Findings(classes, box[None], np.array([model.label])), is_typical_box=True)


def find_supporting_prediction(comparison: FrameComparison, label: int, instance_index: int) -> int | None:
    """Return the index of the prediction of class `label` that best explains a labelled instance, unless it is weak.

    If the instance is labelled as another class, the prediction must also overlap it.
    """
    index = comparison.match_prediction(label, comparison.labeled_boxes[instance_index])
    if index is None:
        return None
    if comparison.frame.ground_truth.labels[instance_index] == label:
        return index if comparison.predictions.scores[index] >= MIN_CANDIDATE_SCORE else None
    return index if comparison.ious[index, instance_index] > MIN_MATCH_IOU else None
