import json

import numpy as np
import pytest
from exports import (
    DUCT,
    ELLIPSE_AREA,
    TRIANGLE,
    build_rectangle,
    build_region,
    encode_brush_rle,
    get_boxes,
    load_single_frame,
    write_label_studio,
)
from videos import grey_frames, write_video

from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.structures import masks

TRIANGLE_RLE = encode_brush_rle(TRIANGLE)


@pytest.mark.parametrize(
    ("results", "expected_area"),
    [
        ([build_rectangle("duct", 36, 28, 60, 20)], 0),
        ([build_rectangle("duct", 60, 20, 68, 44, rotation=90)], 0),
        ([build_region("polygonlabels", "duct", points=[[56.25, 125 / 3], [93.75, 125 / 3], [93.75, 175 / 3]])], 96),
        ([build_region("ellipselabels", "duct", x=75, y=50, radiusX=18.75, radiusY=25 / 3, rotation=0)], ELLIPSE_AREA),
        ([build_region("brushlabels", "duct", format="rle", rle=TRIANGLE_RLE)], TRIANGLE.sum()),
        (
            [build_region("brush", None, "a", rle=TRIANGLE_RLE), build_region("labels", "duct", "a", rle=TRIANGLE_RLE)],
            TRIANGLE.sum(),
        ),
    ],
    ids=["negative_height", "rotated_rectangle", "polygon", "ellipse", "brush", "separate_label_control"],
)
def test_shapes(tmp_path, results, expected_area):
    frame = load_single_frame(write_label_studio(tmp_path, [{"result": results}]))
    (rle,) = frame.ground_truth.outlines
    assert get_boxes(frame) == [DUCT]
    assert (masks.get_area(rle) if rle else 0) == pytest.approx(expected_area, rel=0.06)


def test_truncated_brush_mask(tmp_path):
    truncated = build_region("brushlabels", "duct", rle=TRIANGLE_RLE[:20])
    write_label_studio(tmp_path, [{"result": [build_rectangle(*DUCT)]}], [{"result": [truncated]}])
    (issue,) = load_annotated_dataset(tmp_path).issues
    assert issue.severity == "error"
    assert "task 1" in issue.message


def test_unannotated_task(tmp_path):
    dataset = load_annotated_dataset(write_label_studio(tmp_path, [{"result": [build_rectangle(*DUCT)]}], []))
    assert (len(dataset.frames), dataset.unannotated_count) == (1, 1)


def test_upload_name_with_spaces(tmp_path):
    write_label_studio(tmp_path, [{"result": [build_rectangle(*DUCT)]}], name_format="Video 01 frame {}.png")
    assert load_single_frame(tmp_path).image.name == "Video 01 frame 0.png"


def build_choices_task(**choices):
    results = [{"type": "choices", "from_name": key, "value": {"choices": [value]}} for key, value in choices.items()]
    return [{"result": [build_rectangle(*DUCT), *results]}]


def test_choices_as_frame_labels(tmp_path):
    choices = [{"safe": "Yes", "view": "front"}, {"safe": "No", "view": "back"}, {}]
    write_label_studio(tmp_path, *(build_choices_task(**task_choices) for task_choices in choices))
    frame_labels = [frame.ground_truth.frame_labels for frame in load_annotated_dataset(tmp_path).frames]
    assert frame_labels == [{"safe": 1, "front": 1, "back": 0}, {"safe": 0, "front": 0, "back": 1}, {}]


@pytest.mark.parametrize(("editor_rate", "frame_count"), [(25, 5), (12.5, 9)])
def test_track_interpolation(tmp_path, editor_rate, frame_count):
    write_video(tmp_path / "op1.mp4", grey_frames(12))
    sequence = [
        {"frame": frame, "time": frame / editor_rate, "enabled": frame == 1, "x": x, "y": 25, "width": 25, "height": 25}
        for frame, x in ((1, 0), (5, 50))
    ]
    result = {"type": "videorectangle", "value": {"framesCount": 12, "labels": ["duct"], "sequence": sequence}}
    task = {"data": {"video": "/data/upload/1/0a1b2c3d-op1.mp4"}, "annotations": [{"result": [result]}]}
    (tmp_path / "export.json").write_text(json.dumps([task]))
    frames = load_annotated_dataset(tmp_path).frames
    left_edges = [frame.ground_truth.boxes[0, 0] / frame.width for frame in frames]
    assert [frame.name for frame in frames] == [f"op1/frame_{index:06d}" for index in range(frame_count)]
    assert left_edges == pytest.approx(np.linspace(0, 0.5, frame_count))


def test_track_on_variable_rate_video(tmp_path):
    write_video(tmp_path / "op1.mp4", grey_frames(8), times=[0, 40, 80, 120, 160, 360, 560, 760])
    sequence = [
        {"frame": frame, "time": frame / 25, "enabled": frame == 4, "x": x, "y": 25, "width": 25, "height": 25}
        for frame, x in ((4, 0), (15, 55))
    ]
    result = {"type": "videorectangle", "value": {"framesCount": 24, "labels": ["duct"], "sequence": sequence}}
    task = {"data": {"video": "op1.mp4"}, "annotations": [{"result": [result]}]}
    (tmp_path / "export.json").write_text(json.dumps([task]))
    frames = load_annotated_dataset(tmp_path).frames
    left_edges = [frame.ground_truth.boxes[0, 0] / frame.width for frame in frames]
    assert [frame.name for frame in frames] == [f"op1/frame_{index:06d}" for index in range(3, 7)]
    assert left_edges == pytest.approx([0, 0.05, 0.3, 0.55])
