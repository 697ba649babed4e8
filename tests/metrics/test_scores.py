import json

import numpy as np
import pytest
import tiny
from coco_reference import compute_coco_precision
from hypothesis import given
from hypothesis import strategies as st

from spatialcontext import evaluate
from spatialcontext.metrics.coco_results import parse_coco_results
from spatialcontext.runs.methods import match_frames
from spatialcontext.structures.boxes import xywh_to_xyxy
from spatialcontext.tasks.detection.evaluator import DetectionEvaluator


def generate_detections(seed, frame_count=12):
    """Return frames, their COCO annotations with crowds, and noisy results with tied scores and duplicates."""
    rng = np.random.default_rng(seed)
    frames, annotations, results = [], [], []
    for image_id in rng.permutation(frame_count).tolist():
        boxes = rng.uniform(5, 50, (rng.integers(4), 4))
        labels = rng.integers(3, size=4)[: len(boxes)]
        frame = tiny.build_frame(image_id, image_id % 4, xywh_to_xyxy(boxes), labels)
        targets = [(box, int(label), 0) for box, label in zip(boxes, labels, strict=True)]
        if image_id % 5 == 0:
            frame.crowds = [(0, [0, 0, 60, 60])]
            frame.presence[0] = 1
            targets.append((np.array([0, 0, 60, 60]), 0, 1))
        frames.append(frame)
        for box, label, is_crowd in targets:
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            annotations.append(ids | {"bbox": box.tolist(), "area": 9, "iscrowd": is_crowd})
        for box, label, _ in targets * 2 + [(rng.uniform(5, 50, 4), 1, 0)]:
            noisy_box = np.abs(box + rng.normal(0, 2, 4)).tolist()
            score = round(rng.random(), 1)
            results.append({"image_id": image_id, "category_id": label + 1, "bbox": noisy_box, "score": score})
    return frames, annotations, results


@pytest.mark.slow
@given(st.integers(0, 10_000))
def test_box_ap_matches_pycocotools(seed):
    frames, annotations, results = generate_detections(seed)
    content = {
        "images": [{"id": frame.id} for frame in frames],
        "annotations": annotations,
        "categories": [{"id": category_id} for category_id in (1, 2, 3)],
    }
    precisions = compute_coco_precision(content, results, "bbox")
    for label, scores in enumerate(evaluate(tiny.build_dataset(frames), results)["per_class"].values()):
        precision = precisions[:, :, label]
        expected = [None, None] if precision.min() < 0 else [precision.mean(), precision[0].mean()]
        assert [scores["ap"], scores["ap_50"]] == pytest.approx(expected, abs=1e-9)


def test_case_weights_equal_repetition():
    frames, _, results = generate_detections(1, frame_count=40)
    results = [result | {"score": index / 1000} for index, result in enumerate(results)]
    dataset = tiny.build_dataset(frames)
    weights = np.array([[1, 1, 1, 1], [2, 0, 1, 3]])
    repeated_frames, repeated_results = [], []
    for frame in frames:
        for repetition in range(weights[1, int(frame.video)]):
            image_id = 100 * repetition + frame.id
            repeated_frames.append(tiny.build_frame(image_id, 0, frame.ground_truth.boxes, frame.ground_truth.labels))
            repeated_results += [
                result | {"image_id": image_id} for result in results if result["image_id"] == frame.id
            ]
    expected = [
        evaluate(dataset, results)["per_class"]["c1"]["ap_50"],
        evaluate(tiny.build_dataset(repeated_frames), repeated_results)["per_class"]["c1"]["ap_50"],
    ]
    fold_matches = match_frames(parse_coco_results(results, dataset), frames, dataset, DetectionEvaluator())
    statistic = fold_matches.statistics["ap_50"][1]
    assert statistic.compute_weighted(weights.astype(float)) == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def annotations(tmp_path):
    """A frame with a liver, and a frame without any structure."""
    return tiny.write_coco(tmp_path, {"a.png": (1, [(3, [4, 4, 20, 20])]), "b.png": (2, [])}, {3: "liver", 7: "duct"})


def test_empty_results(tmp_path, annotations, cli):
    (tmp_path / "empty.json").write_text("[]")
    exit_code, stdout, _ = cli("evaluate", annotations, tmp_path / "empty.json", "--json")
    assert exit_code == 0
    scores = json.loads(stdout)
    assert scores["map"] == 0
    assert scores["map_50"] == 0
    assert scores["per_class"]["liver"] == {"ap": 0, "ap_50": 0, "sensitivity": 0, "precision": 0}
    assert set(scores["per_class"]["duct"].values()) == {None}


def test_false_positive_on_empty_frame(annotations):
    true_positive = {"image_id": 1, "category_id": 3, "bbox": [4, 4, 20, 20], "score": 0.5}
    false_positive = true_positive | {"image_id": 2, "score": 0.9}
    assert evaluate(annotations, [true_positive, false_positive])["map_50"] == pytest.approx(0.5)


def test_thousand_detections_per_frame():
    origins = [(5 * (index % 40), 4 * (index // 40)) for index in range(1000)]
    frame = tiny.build_frame(1, 1, [[x, y, x + 4, y + 3] for x, y in origins], [0] * 1000)
    results = [{"image_id": 1, "category_id": 1, "bbox": [x, y, 4, 3], "score": 1} for x, y in origins]
    assert evaluate(tiny.build_dataset([frame]), results)["map"] == pytest.approx(1)
