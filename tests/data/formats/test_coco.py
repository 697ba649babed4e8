import json

import pytest
import tiny
from exports import TRIANGLE

from spatialcontext import evaluate, inspect, train_detector
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.structures import masks


@pytest.fixture
def sparse_coco(tmp_path):
    """Five videos of four frames, of which only the first has a box."""
    frames = {
        f"{video}_{frame}.png": (video, [] if frame else [(1, [4, 4, 30, 30])])
        for video in range(5)
        for frame in range(4)
    }
    return tiny.write_coco(tmp_path / "data", frames)


@pytest.mark.parametrize(
    ("category_id", "bbox", "expected"),
    [
        (1, [0.5, 0.4, 0.3, 0.2], "0 to 1"),
        (1, [1, 2, 3], "3 values"),
        (1, [1, 2, "wide", 4], "'wide'"),
        (1, 7, "annotation 1"),
        (9, [1, 2, 3, 4], "category 9"),
    ],
)
def test_invalid_annotation(tmp_path, category_id, bbox, expected):
    issue, *_ = load_annotated_dataset(tiny.write_coco(tmp_path, {"a.png": (1, [(category_id, bbox)])})).issues
    assert issue.severity == "error"
    assert expected in issue.message


def test_cvat_brush_masks_and_rotation(tmp_path):
    path = tiny.write_coco(tmp_path, {f"{video}.png": (video, [(2, [36, 20, 24, 8])]) for video in range(5)})
    content = tiny.read_json(path)
    for annotation in content["annotations"][2:]:
        annotation |= {"iscrowd": 1, "segmentation": masks.encode(TRIANGLE), "attributes": {"occluded": False}}
    content["annotations"][0] |= {"bbox": [44, 12, 8, 24], "attributes": {"occluded": False, "rotation": 90}}
    path.write_text(json.dumps(content))
    results = [{"image_id": image_id, "category_id": 2, "bbox": [36, 20, 24, 8], "score": 0.9} for image_id in (1, 2)]
    assert evaluate(path, results)["per_class"]["duct"]["ap_50"] == pytest.approx(41 / 101)  # Recall is 2 of 5.


def test_endoscapes_deduplication(tmp_path):
    frames = {"4_25.jpg": (4.0, [(1, [1, 2, 9, 9])]), "4_50.jpg": (4.0, [])}
    for split, name in (
        ("train", "annotation_coco.json"),
        ("train", "annotation_coco_vid.json"),
        ("train_seg", "annotation_coco_vid.json"),
    ):
        path = tiny.write_coco(tmp_path / "endoscapes" / split, frames, name=name)
        content = tiny.read_json(path)
        content["images"] = [image | {"is_det_keyframe": True} for image in content["images"]]
        if split == "train_seg":
            content["images"].append({"id": 9, "file_name": "4_75.jpg", "is_det_keyframe": False})
        path.write_text(json.dumps(content))
    summary = inspect(tmp_path)
    assert summary["format"] == "Endoscapes"
    assert (summary["frames"], summary["empty_frames"], summary["unannotated_frames"]) == (2, 1, 1)
    assert summary["grouping"]["frames_per_video"] == {"4": 2}


def test_empty_frame_warning(sparse_coco, cli):
    assert "15 of 20" in cli("inspect", sparse_coco)[1]


def test_skip_empty_in_inspect(sparse_coco, cli):
    summary = json.loads(cli("inspect", sparse_coco, "--skip-empty", "--json")[1])
    assert (summary["frames"], summary["unannotated_frames"]) == (5, 15)


@pytest.mark.slow
def test_skip_empty_in_training(sparse_coco, tmp_path, detector_options):
    train_detector(sparse_coco, tmp_path / "run", fold=0, skip_empty=True, **detector_options)
    assert len(tiny.read_json(tmp_path / "run" / "labels.json")["frames"]) == 5


def write_segmentation(directory, segmentation, is_crowd=0, **fields):
    path = tiny.write_coco(directory, {"a.png": (1, [(2, [36, 20, 24, 8])])})
    content = json.loads(path.read_text()) | fields
    content["annotations"][0] |= {"segmentation": segmentation, "iscrowd": is_crowd}
    path.write_text(json.dumps(content))
    return path


def test_darwin_crowd_is_an_instance(tmp_path):
    path = write_segmentation(tmp_path, masks.encode(TRIANGLE), 1, info={"description": "Exported from Darwin"})
    (frame,) = load_annotated_dataset(path).frames
    assert frame.ground_truth.outlines == [masks.encode(TRIANGLE)]
    assert not frame.crowds


def test_frequent_crowds_are_reported(tmp_path):
    (issue,) = load_annotated_dataset(write_segmentation(tmp_path, masks.encode(TRIANGLE), 1)).issues
    assert (issue.severity, issue.kind) == ("warning", "mask")


@pytest.mark.parametrize(
    "segmentation", [[36, 20, 60, 20, 60, 28], [[36, 20], [60, 20], [60, 28]], [[[36, 20], [60, 20], [60, 28]]]]
)
def test_polygon_nesting(tmp_path, segmentation):
    (frame,) = load_annotated_dataset(write_segmentation(tmp_path, segmentation)).frames
    assert frame.ground_truth.outlines == [masks.from_segmentation([[36, 20, 60, 20, 60, 28]], 64, 48)]
