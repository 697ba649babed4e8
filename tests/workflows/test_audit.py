import csv
import shutil

import numpy as np
import pytest
import tiny
from PIL import Image

from spatialcontext import audit, inspect, train_detector
from spatialcontext.annotation.label_issues import rank_frames_by_label_error
from spatialcontext.structures.boxes import box_iou
from spatialcontext.workflows.audit import build_audit_overlays, summarize_ranking


@pytest.fixture(scope="module")
def predictions():
    """Frames 0, 1, 2 and 4 each have one kind of error. In every fourth frame, class 2 is absent."""
    generator = np.random.default_rng(0)
    mean_boxes = np.array([[20.0, 20, 80, 80], [100, 20, 120, 40], [100, 60, 130, 75]])
    predictions = {}
    for index in range(100):
        boxes = mean_boxes + np.tile(generator.normal(0, 6, 2), 2)
        true_labels = [0, 1] if index % 4 == 3 else [0, 1, 2]
        predicted_boxes = boxes + generator.normal(0, 1.5, (3, 4))
        scores = generator.uniform(0.7, 0.9, 3) - [0, 0, 0.6 * (len(true_labels) == 2)]
        labels = {0: [0, 2, 1], 1: [0, 1], 2: [0, 1, 2, 1]}.get(index, true_labels)
        annotated_boxes = boxes[[0, 1, 2] if index == 0 else labels]
        annotated_boxes[1] += 45 * (index == 4)
        frame = tiny.build_frame(index, index // 5, annotated_boxes, labels)
        predictions[frame] = tiny.build_findings(predicted_boxes, [0, 1, 2], scores)
    return predictions


@pytest.fixture(scope="module")
def ranking(predictions):
    return rank_frames_by_label_error(predictions, [0])


def test_label_errors_rank_first(ranking):
    kinds = {audited.frame.id: audited.top_issue.kind for audited in ranking[:4]}
    assert kinds == {0: "swapped", 1: "missing", 2: "doubled", 4: "misplaced"}


@pytest.mark.parametrize(
    ("frame_id", "suspect_names", "evidence_names"),
    [(0, ["c1", "c2"], ["c1", "c2"]), (1, [], ["c2"]), (2, ["c1", "c1"], []), (4, ["c1"], ["c1"])],
)
def test_named_structures_are_highlighted_below_threshold(ranking, frame_id, suspect_names, evidence_names):
    (audited,) = (audited for audited in ranking if audited.frame.id == frame_id)
    highlighted_names = [
        sorted(name for overlay in overlays if overlay.is_highlighted for name in overlay.findings.names)
        for overlays in build_audit_overlays(audited, tiny.build_findings())
    ]
    assert highlighted_names == [suspect_names, evidence_names]


def test_undetected_structure_gets_typical_box(predictions):
    without_class = {frame: findings.take(findings.labels != 1) for frame, findings in predictions.items()}
    (audited,) = (audited for audited in rank_frames_by_label_error(without_class, [0]) if audited.frame.id == 4)
    (evidence,) = audited.evidence
    assert evidence.is_typical_box
    assert box_iou(evidence.instance.boxes, predictions[audited.frame].boxes[[1]]).item() > 0.5


def test_only_clean_labels_are_called_probably_fine(ranking):
    assert "probably fine" not in summarize_ranking(ranking)
    assert "probably fine" in summarize_ranking(ranking[4:])


@pytest.fixture
def damaged_data(tmp_path, phantom):
    """The phantom with one blank image and one duplicate."""
    directory = shutil.copytree(phantom.parent, tmp_path / "data")
    Image.new("RGB", (100, 60)).save(directory / "images" / "video02_001.png")
    shutil.copy(directory / "images" / "video03_000.png", directory / "images" / "video03_004.png")
    return directory


def test_inspect_lists_blank_and_duplicate_images(damaged_data):
    files_by_kind = {issue["kind"]: issue["files"] for issue in inspect(damaged_data, folds=2)["problems"]}
    assert files_by_kind["blank_image"] == ["images/video02_001.png"]
    assert files_by_kind["duplicate_image"] == ["images/video03_000.png", "images/video03_004.png"]


@pytest.mark.slow
def test_audit_of_moved_data(tmp_path, damaged_data, detector_options, page):
    train_detector(damaged_data, tmp_path / "run", **detector_options, final=False)
    moved_data = damaged_data.rename(tmp_path / "moved")
    audit(tmp_path / "run", tmp_path / "without_images")
    assert "--data" in (tmp_path / "without_images" / "suspects.html").read_text()

    audit(tmp_path / "run", tmp_path / "output", moved_data)
    with (tmp_path / "output" / "suspects.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 30
    assert [rows[0][key] for key in ("file", "video", "kind")] == ["images/video02_001.png", "2", "blank"]
    page.goto((tmp_path / "output" / "suspects.html").as_uri())
    assert page.locator("img").count() >= 20
    assert "video02_001.png, video 2" in page.inner_text("body")
