"""Box and mask metrics of the detector."""

import math
from collections.abc import Sequence
from typing import ClassVar

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.evaluator import PRECISION, SENSITIVITY, Evaluator, Metric
from spatialcontext.metrics.matches import ClassMatches, CocoAveragePrecision, FoldMatches, MatchesByFold, Statistic
from spatialcontext.metrics.matching import IOU_THRESHOLDS, compute_mask_overlaps, match_detections
from spatialcontext.metrics.pointing import compute_pointing_rates
from spatialcontext.metrics.segmentation import build_segmentation_statistics
from spatialcontext.structures.findings import Findings


def _build_ap_statistics(key: str, class_matches: Sequence[ClassMatches]) -> dict[str, Sequence[Statistic]]:
    """Return AP over all IoU thresholds under `key`, and AP at IoU 0.5 under `{key}_50`."""
    return {
        key: [CocoAveragePrecision(matches, len(IOU_THRESHOLDS)) for matches in class_matches],
        f"{key}_50": [CocoAveragePrecision(matches) for matches in class_matches],
    }


def _add_mask_statistics(fold_matches: FoldMatches) -> None:
    frames, predictions = fold_matches.frames, fold_matches.predictions
    labels = range(len(fold_matches.class_matches))
    mask_matches = match_detections(frames, predictions, len(labels), compute_mask_overlaps)
    pointing_rates = [compute_pointing_rates(frames, predictions, label) for label in labels]
    by_class = [build_segmentation_statistics(fold_matches, label) for label in labels]
    fold_matches.statistics |= _build_ap_statistics("mask_ap", mask_matches)
    fold_matches.statistics |= {key: [statistics[key] for statistics in by_class] for key in by_class[0]}
    fold_matches.statistics["pointing"] = [pointing_rates[label][label] for label in labels]
    fold_matches.confusions = {
        (label, other): rate for label in labels for other, rate in pointing_rates[label].items() if other != label
    }


class DetectionEvaluator(Evaluator):
    """COCO box AP, and mask metrics if both the ground truth and the predictions have masks."""

    task = "detector"
    metrics = (
        Metric("ap", "AP", "map", "mAP", has_interval=False),
        Metric("ap_50", "AP50", "map_50", "mAP50", is_compared=True),
        Metric("dice", "Dice", "dice", "Dice", is_compared=True),
        Metric("iou", "IoU", "miou", "mIoU", is_in_class_table=False),
        Metric("surface_dice", "surface Dice", "surface_dice", "surface Dice", is_in_class_table=False),
        Metric("hd95", "HD95", "hd95", "HD95", is_in_class_table=False, max_value=math.inf),
        Metric("mask_ap", "mask AP", "mask_map", "mask mAP", is_in_class_table=False),
        Metric("mask_ap_50", "mask AP50", "mask_map_50", "mask mAP50", is_in_class_table=False),
        Metric("pointing", "pointing", "pointing", "pointing", is_in_class_table=False),
        SENSITIVITY,
        PRECISION,
    )
    columns: ClassVar = {
        "map": "mAP",
        "map_50": "mAP50",
        "dependent_ap_50": "Dependent AP50",
        "mask_map": "Mask mAP",
        "miou": "mIoU",
        "dependent_dice": "Dependent Dice",
        "dependent_pointing": "Dependent pointing",
    }

    def match_predictions(
        self, frames: Sequence[Frame], predictions: Sequence[Findings], classes: Sequence[str]
    ) -> FoldMatches:
        class_matches = match_detections(frames, predictions, len(classes))
        return FoldMatches(class_matches, _build_ap_statistics("ap", class_matches), predictions, frames)

    def add_run_statistics(self, matches_by_fold: MatchesByFold) -> None:
        """Add the mask statistics, unless the model predicts only boxes. A fold without a predicted mask scores 0."""
        predictions = [findings for fold_matches in matches_by_fold.values() for findings in fold_matches.predictions]
        if any(map(len, predictions)) and not any(any(findings.outlines) for findings in predictions):
            return
        for fold_matches in matches_by_fold.values():
            if any(any(frame.ground_truth.outlines) for frame in fold_matches.frames):
                _add_mask_statistics(fold_matches)
