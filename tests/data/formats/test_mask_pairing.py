"""Pairing masks with frames: several files for a frame, annotators, stereo pairs and videos."""

import json

import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame, write_mask
from videos import grey_frames, write_video

from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError
from spatialcontext.structures.images import load_rgb


@pytest.mark.parametrize(
    ("image", "first", "second"),
    [
        ("scan (4).png", "scan (4)_mask.png", "scan (4)_mask_1.png"),
        ("a.jpg", "a_mask1.png", "a_mask2.png"),
        ("a.png", "a-seg.png", "a-seg (2).png"),
        ("a.png", "a_1_mask.png", "a_2_mask.png"),
        ("images/a_1.png", "masks/a_1.png", "masks/a_1_2.png"),
    ],
)
def test_second_mask_file(tmp_path, image, first, second):
    tiny.write_image(tmp_path / image)
    write_mask(tmp_path / first, (255, *LIVER[1:]))
    write_mask(tmp_path / second, (255, *DUCT[1:]), mode="1")
    dataset = load_annotated_dataset(tmp_path)
    assert [get_boxes(frame) for frame in dataset.frames] == [[("object", *LIVER[1:]), ("object", *DUCT[1:])]]
    assert dataset.unannotated_count == 0


def test_class_in_mask_name(tmp_path):
    tiny.write_image(tmp_path / "a.png")
    write_mask(tmp_path / "a_mask_liver.png", (255, *LIVER[1:]))
    write_mask(tmp_path / "a_duct_mask.png", (255, *DUCT[1:]))
    with pytest.raises(DataError):
        load_annotated_dataset(tmp_path)
    (tmp_path / "classes.txt").write_text("liver\nduct")
    assert get_boxes(load_single_frame(tmp_path)) == [DUCT, LIVER]


@pytest.mark.parametrize("path_format", ["{}/masks/a.png", "masks/{}/a.png", "masks_{}/a.png"])
def test_masks_of_each_annotator(tmp_path, path_format):
    tiny.write_image(tmp_path / "images" / "a.png")
    (tmp_path / "classes.txt").write_text("background\nduct")
    write_mask(tmp_path / path_format.format("alice"), (1, *DUCT[1:]))
    write_mask(tmp_path / path_format.format("bob"), (1, 34, 20, 60, 28))
    dataset = load_annotated_dataset(tmp_path)
    assert [get_boxes(frame) for frame in dataset.frames] == [[DUCT]]
    assert len(dataset.agreement) == 1


@pytest.mark.parametrize(
    ("directory", "eye"), [("ground_truth/Right_Forceps_labels", "left"), ("right_masks", "right")]
)
def test_stereo_frames(tmp_path, directory, eye):
    tiny.write_image(tmp_path / "left_frames" / "a.png")
    tiny.write_image(tmp_path / "right_frames" / "a.png")
    write_mask(tmp_path / directory / "a.png", (10, *DUCT[1:]))
    assert load_single_frame(tmp_path).name == f"{eye}_frames/a.png"


def test_supervisely_export(tmp_path):
    tiny.write_image(tmp_path / "op1" / "img" / "a.png")
    tiny.write_image(tmp_path / "op1" / "masks_human" / "a.png", size=(128, 48))
    write_mask(tmp_path / "op1" / "masks_instances" / "a" / "liver_1.png", (255, *LIVER[1:]))
    write_mask(tmp_path / "op1" / "masks_machine" / "a.png", (2, *LIVER[1:]), (1, *DUCT[1:]), mode="RGB")
    (tmp_path / "meta.json").write_text(json.dumps({"classes": [{"title": "liver", "color": "#00FF00"}]}))
    (tmp_path / "obj_class_to_machine_color.json").write_text(json.dumps({"liver": [2, 2, 2], "duct": [1, 1, 1]}))
    assert get_boxes(load_single_frame(tmp_path)) == [DUCT, LIVER]


@pytest.mark.parametrize(
    ("video_format", "mask_format"),
    [
        ("video_{0}/video_left.mp4", "video_{0}/segmentation/{1:09d}.png"),
        ("videos/op{0}.mp4", "masks/op{0}/frame_{1}.png"),
        ("op{0}.mp4", "masks/op{0}_{1:04d}.png"),
    ],
)
def test_masks_of_video(tmp_path, video_format, mask_format):
    for case in (1, 2):
        (tmp_path / video_format.format(case)).parent.mkdir(exist_ok=True)
        write_video(tmp_path / video_format.format(case), grey_frames(6 + case))
        for frame_index in (0, 5):
            write_mask(tmp_path / mask_format.format(case, frame_index), (3, *DUCT[1:]))
    dataset = load_annotated_dataset(tmp_path)
    assert [get_boxes(frame) for frame in dataset.frames] == [[("class_3", *DUCT[1:])]] * 4
    assert [round(load_rgb(frame.image).mean() / 20) for frame in dataset.frames] == [0, 5, 0, 5]
    assert len({frame.video for frame in dataset.frames}) == 2


@pytest.mark.parametrize("stems", [("1", "2", "3"), ("first", "second")])
def test_mask_names_that_are_not_frame_indices(tmp_path, stems):
    write_video(tmp_path / "op1.mp4", grey_frames(6))
    for stem in stems:
        write_mask(tmp_path / "segmentation" / f"{stem}.png", (1, *DUCT[1:]))
    with pytest.raises(DataError):
        load_annotated_dataset(tmp_path)
