"""No inferred id divides a case."""

import pytest

from spatialcontext.data.path_ids import infer_video_ids


def infer_ids(names, classes=("liver", "cystic duct")):
    inferred = infer_video_ids(names.split(), classes)
    return inferred and inferred[0]


@pytest.mark.parametrize(
    "names",
    [
        "opA/VID001/1.png opA/VID002/1.png opB/VID001/1.png",
        "opA/VID001/1.png opA/VID002/1.png opB/VID003/1.png",
        "opA_video1_001.png opA_video2_001.png opB_video1_001.png",
        "VID001_opA/1.png VID002_opA/1.png VID003_opB/1.png",
        "VID001/op1/1.png VID002/op1/1.png VID001/op2/1.png",
        "anna/1.png anna2/1.png bob/1.png",
        "smith_cam_a/1.png smith_redo/1.png jones/1.png",
        "op7a/1.png op7b/1.png op8a/1.png",
        "op7_001.png op7b_001.png op8_001.png",
        "12_left/1.png 12_right/1.png 13_left/1.png",
        "L12_001.png R12_001.png L13_001.png",
        "anna_left/1.png anna_right/1.png bo_left/1.png",
        "smithA/1.png smithB/1.png jonesA/1.png",
        "left/1.png right/1.png",
        "Liver/1.png cystic_duct/2.png",
        "liver_frames/1.png background/2.png",
        "liver_001.png cystic-duct_002.png",
        "positive/1.png negative/2.png",
        "2021-03-04_10-22-33.png 2021-03-04_10-23-01.png",
        "frame_001.png frame_002.png",
        "opA_clip0/0000.jpg opA_clip1/0000.jpg",
        "clip1_001.png clip2_001.png",
    ],
)
def test_ambiguous_paths_give_no_ids(names):
    assert infer_ids(names) is None


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("liver/video01_1.png cystic_duct/video01_2.png liver/video02_1.png", "video01 video01 video02"),
        ("liver/3_1.png cystic_duct/3_2.png liver/4_1.png", "3 3 4"),
        ("video1/case7/1.png video2/case7/1.png video1/case8/1.png", "case7 case7 case8"),
        ("siteA/patient1/VID001/1.png siteB/patient2/VID001/1.png", "patient1 patient2"),
        ("train/video7a/1.png val/video7b/1.png test/video8/1.png", "video7 video7 video8"),
        ("opA/1.png op_B/1.png", "opA op_B"),
        ("36_825.jpg 36_900.jpg train/5_10.jpg", "36 36 5"),
        ("video01/clip_a/frame_1.png video01/clip_b/frame_1.png video02/c/frame_1.png", "video01 video01 video02"),
        ("images/anna/frame_001.jpg images/anna/frame_002.jpg images/bo/frame_001.jpg", "anna anna bo"),
    ],
)
def test_paths_give_ids(names, expected):
    assert infer_ids(names) == expected.split()


def test_directories_are_classes_only_if_declared():
    assert infer_ids("liver/3_1.png spleen/3_2.png liver/4_1.png", classes=()) is None
