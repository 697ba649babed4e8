"""Pre-labels never count as ground truth, and a person's labels always do."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import tiny

from spatialcontext import evaluate
from spatialcontext.annotation.prelabels import AnnotationBatch, write_cvat, write_saved_prelabels
from spatialcontext.annotation.sampling import CandidateFrame
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError

NAMES = ["op1__t00001000ms.jpg", "op2__t00001000ms.jpg"]


def write_picked_frames(directory, has_model=True):
    """Each frame has one pre-label: c0 at (4.4, 6, 30, 20)."""
    frames = [
        CandidateFrame("", "", 1, 1, tiny.write_image(directory / "images" / name), (64, 48), b"", 1) for name in NAMES
    ]
    for frame in frames if has_model else ():
        frame.prelabels = tiny.build_findings([[4.4, 6, 30, 20]], [0], [0.8], [None])
    batch = AnnotationBatch(frames, ["c0", "c1", "c2"], has_masks=False)
    write_cvat(directory, batch)
    write_saved_prelabels(directory, batch)


def write_coco_export(directory, widths, **fields):
    images = {f"images/{name}": (None, [(1, [4, 6, width, 14])]) for name, width in zip(NAMES, widths, strict=True)}
    path = tiny.write_coco(directory, images, {1: "c0"}, "export.json")
    content = tiny.read_json(path)
    content["annotations"] = [annotation | fields for annotation in content["annotations"]]
    path.write_text(json.dumps(content))
    return path


def get_prelabel_flags(path):
    return [frame.ground_truth.source.is_model for frame in load_annotated_dataset(path, keep_prelabels=True).frames]


@pytest.mark.parametrize("fields", [{"score": 0.8}, {"attributes": {"score": 0.8}}])
def test_scored_coco_export_is_not_ground_truth(tmp_path, fields):
    results = [{"image_id": 1, "category_id": 1, "bbox": [4, 6, 26, 14], "score": 0.8}]
    with pytest.raises(DataError, match="2 of 2 frames"):
        evaluate(write_coco_export(tmp_path, [26, 26], **fields), results)


def test_coco_export_without_scores_counts_where_a_shape_changed(tmp_path):
    write_picked_frames(tmp_path)
    assert get_prelabel_flags(write_coco_export(tmp_path, [26, 30])) == [True, False]


def test_coco_flag_confirms_a_frame(tmp_path):
    write_picked_frames(tmp_path)
    path = write_coco_export(tmp_path, [26, 26], score=0.8)
    content = tiny.read_json(path)
    content["images"][0]["unconfirmed"] = False
    path.write_text(json.dumps(content))
    assert get_prelabel_flags(path) == [False, True]


def test_yolo_export_counts_where_a_shape_changed(tmp_path):
    write_picked_frames(tmp_path)
    (tmp_path / "labels").mkdir()
    (tmp_path / "classes.txt").write_text("c0\n")
    for name, box in zip(NAMES, ([17.2, 13, 25.6, 14], [20, 13, 25.6, 14]), strict=True):
        values = " ".join(map(str, np.divide(box, [64, 48, 64, 48]).round(6)))
        (tmp_path / "labels" / name).with_suffix(".txt").write_text(f"0 {values}\n")
    assert get_prelabel_flags(tmp_path / "classes.txt") == [True, False]


@pytest.mark.parametrize(("has_model", "expected"), [(True, [True, False]), (False, [False, False])])
def test_labels_moved_between_cvat_tasks_count(tmp_path, has_model, expected):
    write_picked_frames(tmp_path, has_model)
    images = "".join(
        f'<image id="0" name="{name}" width="64" height="48">'
        f'<box label="c0" source="file" xtl="4.40" ytl="6" xbr="{right}" ybr="20"/></image>'
        for name, right in zip(NAMES, (30, 35), strict=True)
    )
    (tmp_path / "export.xml").write_text(f"<annotations>{images}</annotations>")
    assert get_prelabel_flags(tmp_path / "export.xml") == expected


def test_cvat_image_ids_are_no_frame_indices(tmp_path):
    write_picked_frames(tmp_path)
    images = ElementTree.parse(tmp_path / "annotations.xml").iterfind("image")
    assert [image.get("id") for image in images] == ["-1", "-2"]


@pytest.mark.parametrize(("vertex", "expected"), [([17, 12], True), ([20, 15], False)])
def test_moved_vertex_confirms_a_polygon_with_the_same_box(tmp_path, vertex, expected):
    corners = [[4, 6], [30, 6], [30, 20]]
    shape = {"label": "c0", "box": [4, 6, 30, 20], "polygon": [*corners, [17.5, 12.5]]}
    frames = {name.removesuffix(".jpg"): {"size": [64, 48], "shapes": [shape]} for name in NAMES}
    (tmp_path / "prelabels.json").write_text(json.dumps({"frames": frames}))
    path = write_coco_export(tmp_path, [26, 26], segmentation=[np.ravel([*corners, vertex]).tolist()])
    assert get_prelabel_flags(path) == [expected, expected]


def test_malformed_saved_prelabels_are_a_data_error(tmp_path):
    write_picked_frames(tmp_path)
    (tmp_path / "prelabels.json").write_text("{}")
    with pytest.raises(DataError, match=r"prelabels\.json"):
        load_annotated_dataset(tmp_path / "annotations.xml")
