import csv
import math

import numpy as np
import pytest
import tiny
from coco_reference import compute_coco_precision

from spatialcontext import evaluate
from spatialcontext.files import write_json
from spatialcontext.metrics.matches import compute_value
from spatialcontext.metrics.segmentation import compare_masks
from spatialcontext.metrics.thresholded import add_thresholded_statistics
from spatialcontext.structures import masks
from spatialcontext.tasks.detection.evaluator import DetectionEvaluator

LEFT_BOX, RIGHT_BOX = [0, 0, 40, 40], [100, 0, 140, 40]
DIAGONAL = math.hypot(200, 100)


@pytest.fixture
def fold_matches(request):
    """Class 0 is in all three frames, class 1 in the first two, and class 2 in none. Masks fill their boxes."""
    frames = [tiny.build_frame(index, index, [LEFT_BOX, RIGHT_BOX], [0, 1]) for index in range(2)]
    frames.append(tiny.build_frame(2, 2, [LEFT_BOX], [0]))
    predictions = [
        tiny.build_findings([[10, 0, 50, 40], RIGHT_BOX], [0, 1], [0.9, 0.9]),
        tiny.build_findings([RIGHT_BOX, RIGHT_BOX], [0, 1], [0.8, 0.1]),
        tiny.build_findings([LEFT_BOX, LEFT_BOX], [0, 1], [0.7, 0.5]),
    ]
    for findings in predictions + [frame.ground_truth for frame in frames]:
        findings.outlines = [masks.from_box(box, 200, 100) for box in findings.boxes]
    evaluator = DetectionEvaluator()
    run = {0: evaluator.match_predictions(frames, predictions, ["c0", "c1", "c2"])}
    add_thresholded_statistics(run, evaluator.metrics, [getattr(request, "param", 0.5)] * 3)
    evaluator.add_run_statistics(run)
    return run[0]


def compute_class_values(fold_matches, key):
    return [compute_value(statistic) for statistic in fold_matches.statistics[key]]


@pytest.mark.parametrize(
    ("fold_matches", "key", "expected"),
    [
        (0.5, "dice", [(0.75 + 0 + 1) / 3, 0.5]),
        (0.85, "dice", [2 * 0.75 / 4, 2 / 3]),
        (0.5, "iou", [1.75 / 4.25, 1 / 3]),
        (0.5, "hd95", [(10 + 100 + 0) / 3, 2 * DIAGONAL / 3]),
        (0.95, "dice", [0, 0]),
        (0.95, "surface_dice", [0, 0]),
        (0.95, "hd95", [DIAGONAL, DIAGONAL]),
    ],
    indirect=["fold_matches"],
)
def test_metric_at_threshold(fold_matches, key, expected):
    assert compute_class_values(fold_matches, key) == pytest.approx([*expected, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("phase", "expected"),
    [
        (0.2, [0.891007, 0.803438, 0.807062, 4.472136]),
        (0.5, [0.740098, 0.587426, 0.526181, 11.045361]),
        (1.5, [0.241564, 0.137374, 0.221882, 28.138025]),
    ],
)
def test_agreement_matches_monai(phase, expected):
    """`expected` has MONAI 1.6.2's Dice, IoU, surface Dice within 1% of the diagonal, and HD95 of these masks."""
    y, x = np.mgrid[:150, :260]
    arrays = [np.sin(x / 23 + shift) * np.cos(y / 17) + 0.3 * np.sin(x * y / 900 + 2 * shift) for shift in (0, phase)]
    intersection, area_sum, surface_dice, hd95 = compare_masks(*(masks.encode(array > 0.4) for array in arrays))
    actual = [2 * intersection / area_sum, intersection / (area_sum - intersection), surface_dice, hd95]
    assert actual == pytest.approx(expected, abs=1e-5)


def test_pointing(fold_matches):
    values = compute_class_values(fold_matches, "pointing")
    assert values == pytest.approx([2 / 3, 1, np.nan], nan_ok=True)


def test_confusions(fold_matches):
    rates = {pair: compute_value(ratio) for pair, ratio in fold_matches.confusions.items()}
    assert rates == {(0, 1): pytest.approx(1 / 3)}


def test_mask_ap_matches_pycocotools(phantom, detector_run):
    results = tiny.read_json(detector_run / "predictions.json")
    scores = evaluate(phantom, results)
    assert scores["mask_map"] > 0
    assert scores["mask_map"] == pytest.approx(compute_coco_precision(tiny.read_json(phantom), results, "segm").mean())
    low, high = scores["intervals"]["dice"]
    assert low < scores["dice"] < high


def test_perfect_masks(phantom):
    scores = evaluate(phantom, [annotation | {"score": 1} for annotation in tiny.read_json(phantom)["annotations"]])
    assert [scores[key] for key in ("dice", "dependent_dice", "mask_map", "pointing")] == pytest.approx([1] * 4)
    assert [scores[key] for key in ("miou", "surface_dice", "hd95")] == pytest.approx([1, 1, 0])


def test_fold_without_predicted_masks_scores_zero(tmp_path, phantom):
    content = tiny.read_json(phantom)
    video_ids = {image["id"]: image["video_id"] for image in content["images"]}
    results = [annotation | {"score": 1} for annotation in content["annotations"]]
    for result in results:
        if video_ids[result["image_id"]] > 3:
            del result["segmentation"]
    folds_path = tmp_path / "folds.json"
    write_json(folds_path, {"0": [1, 2, 3], "1": [4, 5, 6]})
    scores = evaluate(phantom, results, folds=folds_path)
    assert [scores[key] for key in ("map", "dice", "mask_map", "pointing")] == pytest.approx([1, 0.5, 0.5, 0.5])


def test_per_video_csv_has_each_metric_by_class(detector_run):
    with (detector_run / "tables" / "per_video.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["Fold"] == "0"]
    expected = tiny.read_json(detector_run / "metrics.json")["per_fold"]["0"]["per_class"]["ligament"]["pointing"]
    values = [float(row["GSP-DAB-DETR: pointing of ligament"]) for row in rows]
    assert np.mean(values) == pytest.approx(expected, abs=1e-3)
    assert {"GSP-DAB-DETR: HD95 of vessel", "GSP-DAB-DETR: Dice of triangle"} <= rows[0].keys()
