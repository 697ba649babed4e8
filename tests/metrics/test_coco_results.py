import json

import numpy as np
import pytest
import tiny

from spatialcontext import evaluate
from spatialcontext.errors import DataError
from spatialcontext.metrics.coco_results import parse_coco_results, read_coco_results
from spatialcontext.structures.boxes import xywh_to_xyxy


@pytest.fixture
def perfect_results(phantom):
    return [annotation | {"score": 1} for annotation in tiny.read_json(phantom)["annotations"]]


@pytest.fixture
def partial_result_paths(tmp_path, perfect_results):
    """Two identical files, with results for one video only."""
    paths = [tmp_path / "a.json", tmp_path / "b.json"]
    for path in paths:
        path.write_text(json.dumps(perfect_results[:3]))
    return paths


@pytest.mark.parametrize(
    ("invalid_fields", "pattern"),
    [
        ({"category_id": 0}, r"1 \(c0\)"),
        ({"image_id": 5}, "'5'"),
        ({"bbox": [0.1] * 4}, "pixels"),
        ({"score": float("nan")}, "finite"),
    ],
)
def test_invalid_result(invalid_fields, pattern):
    result = {"image_id": 1, "category_id": 1, "bbox": [4, 4, 20, 20], "score": 0.5}
    with pytest.raises(DataError, match=pattern):
        parse_coco_results([result | invalid_fields], tiny.build_dataset([tiny.build_frame(1, 1)]))


def test_xyxy_boxes_are_rejected(phantom, perfect_results):
    results = [result | {"bbox": xywh_to_xyxy(np.array(result["bbox"])).tolist()} for result in perfect_results]
    with pytest.raises(DataError, match="x1, y1, x2, y2"):
        evaluate(phantom, results)


def test_overlapping_files_are_rejected(tmp_path, partial_result_paths):
    with pytest.raises(DataError, match="frame"):
        read_coco_results(tmp_path)


def test_evaluate_reports_missing_videos(phantom, partial_result_paths, cli):
    _, _, stderr = cli("evaluate", phantom, partial_result_paths[0])
    assert "5 of 6" in stderr


def test_compare_rejects_missing_folds(phantom, partial_result_paths, cli):
    exit_code, _, stderr = cli("compare", *partial_result_paths, "--data", phantom, "--folds", 2)
    assert exit_code == 2
    assert "--only-folds" in stderr
