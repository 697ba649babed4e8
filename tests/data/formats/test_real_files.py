"""The readers on published datasets and real exports of annotation tools."""

import json

import numpy as np
import pytest
import tiny

from spatialcontext import inspect, predict
from spatialcontext.data.folds import resolve_folds
from spatialcontext.data.loading import load_annotated_dataset

EXPORTS = [
    "cvat_images_street", "cvat_video_datumaro", "cvat_video_kabr", "labelstudio_mixed", "labelstudio_two_annotators",
    "roboflow_coco_sharks", "voc_bccd", "yolo_names_list_sharks",
]  # fmt: skip


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_match_reference_parser(real_data, name):
    directory = real_data / "exports" / name
    expected = tiny.read_json(directory / "expected.json")
    polygon_counts = {"polygon_label": 1} if name == "labelstudio_mixed" else {}  # The reference reads only rectangles.
    summary = inspect(directory)
    assert summary["boxes"] == expected["boxes_per_class"] | polygon_counts
    assert not [issue for issue in summary["problems"] if issue["severity"] == "error"]
    dataset = load_annotated_dataset(directory)
    frames = {frame.name if "images" in expected else str(int(frame.name[-6:])): frame for frame in dataset.frames}
    if "images" in expected:
        assert len(frames) == expected["images"]
    for key, rows in expected["per_image"].items():
        frame = frames[key]
        valid_rows = [row for row in rows if row[3] > row[1] and row[4] > row[2]]
        rectangles = frame.ground_truth.take([label not in polygon_counts for label in frame.ground_truth.names])
        limits = [frame.width or np.inf, frame.height or np.inf] * 2
        assert rectangles.names == [row[0] for row in valid_rows]
        assert rectangles.boxes == pytest.approx(np.clip([row[1:] for row in valid_rows], 0, limits), abs=0.01)


@pytest.mark.slow
def test_endoscapes(real_data):
    directory = real_data / "endoscapes_seg50"
    summary = inspect(directory / "train_seg" / "annotation_coco_vid.json")
    assert (summary["frames"], summary["videos"], sum(summary["boxes"].values())) == (343, 30, 1615)
    assert summary["anchors"] == ["gallbladder"]
    assert summary["instruments"] == ["tool"]
    dataset = load_annotated_dataset(directory)
    assert len(dataset.frames) == 493
    assert sum(frame.is_blank for frame in dataset.frames) == 22
    expected_folds = {int(fold): list(map(str, ids)) for fold, ids in tiny.read_json(directory / "folds.json").items()}
    assert resolve_folds(dataset, directory / "folds.json") == expected_folds


def test_cholecseg8k(real_data):
    summary = inspect(real_data / "cholecseg8k_sample")
    assert (summary["frames"], summary["videos"]) == (6, 1)
    assert (summary["boxes"]["liver"], summary["boxes"]["hepatic_vein"]) == (6, 0)


@pytest.mark.slow
def test_video_prediction(real_data, detector_run, tmp_path):
    summary = predict(detector_run, real_data / "video" / "cholecystectomy.mp4", tmp_path)
    assert (summary["frames"], summary["dropped"], summary["damage"]) == (250, 0, None)
    assert 32 <= summary["looks"] < 42
    last_frame = json.loads((tmp_path / "predictions.jsonl").read_text().splitlines()[-1])
    assert (last_frame["time"], last_frame["width"], last_frame["height"]) == (9.96, 1280, 720)
