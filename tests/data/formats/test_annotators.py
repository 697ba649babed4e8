"""Frames with several annotators."""

import json

import pytest
import tiny
from exports import DUCT, LIVER, build_rectangle, get_boxes, load_single_frame, write_label_studio

from spatialcontext import inspect
from spatialcontext.data.dataset import AnnotatorAgreement
from spatialcontext.data.loading import load_annotated_dataset

SHIFTED_DUCT = ("duct", 42, 20, 60, 28)


def write_table(directory, annotator_columns, rows):
    """Write five frames that each have the (annotator cells, box) `rows`."""
    lines = [f"file,{annotator_columns},class,xmin,ymin,xmax,ymax"]
    for video in range(5):
        image = tiny.write_image(directory / f"video{video}_1.png")
        lines += [",".join(map(str, (image.name, annotator, *box))) for annotator, box in rows]
    (directory / "boxes.csv").write_text("\n".join(lines))
    return directory


@pytest.mark.parametrize(
    ("columns", "rows", "expected"),
    [
        ("annotator", [("A", LIVER), ("A", DUCT), ("B", LIVER), ("B", SHIFTED_DUCT)], [DUCT, LIVER]),
        ("Rater", [("A", LIVER), ("B", DUCT)], [DUCT, LIVER]),
        ("annotator", [("A", DUCT), ("consensus", SHIFTED_DUCT)], [SHIFTED_DUCT]),
        ("annotator,ground_truth", [("A,no", DUCT), ("A,no", LIVER), ("B,yes", SHIFTED_DUCT)], [SHIFTED_DUCT]),
        ("annotator", [("A", DUCT), ("consensus", ("", "", "", "", ""))], []),
        ("remark", [("", LIVER), ("", DUCT), ("", LIVER), ("", SHIFTED_DUCT)], [DUCT, LIVER]),
    ],
)
def test_annotator_selection(tmp_path, columns, rows, expected):
    dataset = load_annotated_dataset(write_table(tmp_path, columns, rows))
    assert [get_boxes(frame) for frame in dataset.frames] == [expected] * 5


def test_reference_annotator_and_agreement(tmp_path, cli):
    first = {"result": [build_rectangle(*LIVER), build_rectangle(*DUCT)]}
    reference = {"result": [build_rectangle(*SHIFTED_DUCT)], "ground_truth": True}
    write_label_studio(tmp_path, [first, reference])
    assert get_boxes(load_single_frame(tmp_path)) == [SHIFTED_DUCT]
    assert inspect(tmp_path)["agreement"] == [
        {"name": "duct", "frames": 1, "matched": 1, "iou": pytest.approx(0.75)},
        {"name": "liver", "frames": 1, "matched": 0, "iou": None},
    ]
    assert "0.750" in cli("inspect", tmp_path)[1]


def write_export(path, boxes_by_image, image_directory):
    """Write a COCO file, and its images in `image_directory`."""
    classes = ["liver", "duct"]
    images, annotations = [], []
    for index, (name, boxes) in enumerate(boxes_by_image.items()):
        tiny.write_image(image_directory / name, seed=list(name.encode()))
        images.append({"id": index, "file_name": name})
        for label, left, top, right, bottom in boxes:
            bbox = [left, top, right - left, bottom - top]
            annotations.append({"image_id": index, "category_id": classes.index(label), "bbox": bbox})
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


@pytest.mark.parametrize(("second_name", "expected"), [("bob", DUCT), ("consensus", SHIFTED_DUCT)])
@pytest.mark.parametrize(
    ("export_format", "image_format"),
    [("export_{}.json", "images"), ("{}/export.json", "images"), ("{}/export.json", "{}/images")],
)
def test_export_for_each_annotator(tmp_path, export_format, image_format, second_name, expected):
    for name, box in (("alice", DUCT), (second_name, SHIFTED_DUCT)):
        boxes = {"video1_1.png": [box], "video2_1.png": [box]}
        write_export(tmp_path / export_format.format(name), boxes, tmp_path / image_format.format(name))
    dataset = load_annotated_dataset(tmp_path)
    assert [get_boxes(frame) for frame in dataset.frames] == [[expected]] * 2
    assert dataset.agreement == [AnnotatorAgreement("duct", 2, 1, pytest.approx(0.75))]
    assert "error" not in {issue.severity for issue in dataset.issues}


def test_exports_that_divide_the_frames(tmp_path):
    write_export(tmp_path / "alice.json", {"1.png": [DUCT], "2.png": []}, tmp_path)
    write_export(tmp_path / "bob.json", {"1.png": [], "2.png": [SHIFTED_DUCT]}, tmp_path)
    assert [get_boxes(frame) for frame in load_annotated_dataset(tmp_path).frames] == [[DUCT], [SHIFTED_DUCT]]


def test_partly_overlapping_directories_are_not_merged(tmp_path):
    for name in ("op1", "op2"):
        write_export(tmp_path / name / "export.json", {"1.png": [DUCT], f"{name}.png": [DUCT]}, tmp_path / name)
    assert len(load_annotated_dataset(tmp_path).frames) == 4


def test_image_in_two_splits_is_an_error(tmp_path):
    for split in ("train", "val"):
        write_export(tmp_path / split / "export.json", {"1.png": [DUCT]}, tmp_path / "images")
    assert "error" in {issue.severity for issue in load_annotated_dataset(tmp_path).issues}
