"""Case ids from `--videos` rules, and from the recordings that a table names."""

import pytest
import tiny
from videos import grey_frames, write_video

from spatialcontext.data.case_alignment import restore_case_ids
from spatialcontext.data.case_ids import resolve_case_ids
from spatialcontext.data.folds import resolve_folds
from spatialcontext.data.formats.parsed import ParsedFrame
from spatialcontext.data.frame_labels import load_frame_labels
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.recording_cases import infer_recording_cases
from spatialcontext.errors import DataError, OptionError
from spatialcontext.runs.records import compute_dataset_fingerprint


def infer_ids(paths):
    return infer_recording_cases(paths.split(","), [None] * len(paths.split(",")), {}).case_ids


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("op1/chole_914.mp4,op2/chole_17.mp4", "op1 op2"),
        ("op1_left.mp4,op1_right.mp4,op2_L.mp4,op2R.mp4", "op1 op1 op2 op2"),
        ("left/op1.mp4,right/op1.mp4,left/op2.mp4", "op1 op1 op2"),
        ("op1/left.mp4,op1/right.mp4,op2/video_left.avi,op2/video_right.avi", "op1 op1 op2 op2"),
        ("GH010041.MP4,GH020041.MP4,GOPR0042.MP4,GP010042.MP4", "GoPro0041 GoPro0041 GoPro0042 GoPro0042"),
        ("op7/day1/a.mp4,op7/day2/b.mp4,op8/day1/a.mp4", "op7 op7 op8"),
        ("anna/day1/VID001.mp4,anna/day2/VID001.mp4,bert/day1/VID001.mp4", "anna anna bert"),
        ("op7.mp4,op7 - Copy.mp4,Copy of op7.mp4,op7 - Copy (2).mp4", "op7 op7 op7 op7"),
        ("op7/x.mp4,op7 - Copy/x.mp4", "op7 op7"),
        ("op7/cam/VID001.mp4,op8/cam/VID001.mp4", "op7 op8"),
        ("op7/cam.mp4,op8/cam.mp4", "op7 op8"),
        ("op7/scope/1.mp4,op7/room/1.mp4,op8/scope/1.mp4", "op7 op7 op8"),
        ("siteA/op1/x.mp4,siteB/op1/x.mp4,siteB/op2/x.mp4", "siteA_op1 siteB_op1 op2"),
        ("siteA/case1.mp4,siteB/case1.mp4", "siteA_case1 siteB_case1"),
        ("2024/anna/VID001.mp4,2024/bert/VID001.mp4,2001/x.mp4", "anna bert 2001"),
        ("videos/video01.mp4,videos/video02.mp4", "video01 video02"),
        ("op7/VIDEO_TS/VTS_01_1.VOB,op7/VIDEO_TS/VTS_01_2.VOB,op8/VIDEO_TS/VTS_01_1.VOB", "op7 op7 op8"),
        ("op07_left.mp4,op7_right.mp4", "op07 op07"),
    ],
)
def test_paths_give_case_ids(paths, expected):
    assert infer_ids(paths) == expected.split()


@pytest.mark.parametrize(
    "paths",
    [
        "op7_1.mp4,op7_2.mp4",
        "op7.mp4,op7_redo.mp4",
        "op7/dissection.mp4,op7/clipping.mp4",
        "video_11_1/video_left.avi,video_11_2/video_left.avi",
        "anna/morning/1.mp4,anna/evening/1.mp4",
        "VTS_01_1.VOB,VTS_01_2.VOB",
        "anna.mp4,anna2.mp4",
        "L12.mp4,R12.mp4",
        "left.mp4,right.mp4",
        "day1/VID001.mp4,day2/VID002.mp4",
        "task_1/op1_left.mp4,task_2/op1_right.mp4",
    ],
)
def test_ambiguous_paths_give_no_id(paths):
    assert infer_ids(paths) == [None, None]


def test_content_overrides_paths():
    paths = ["op7_1.mp4", "op7_2.mp4", "x.mp4", "x_part2.mp4", "y.mp4", "backup.mp4"]
    inferred = infer_recording_cases(paths, list("abcdee"), {"a": "p", "b": "p", "c": "q"})
    assert inferred.case_ids == ["p", "p", "q", "q", "y", "y"]


def resolve_names(names, rule=None):
    return resolve_case_ids([ParsedFrame(name, "", None) for name in names], rule)


@pytest.mark.parametrize(
    ("rule", "names", "expected"),
    [
        (None, ["vid1_clip1_001.png", "VID1_clip2_001.png", "vid2_clip1_001.png"], ["vid1", "vid1", "vid2"]),
        (r"pattern:op-(\d+)", ["x/op-07-a.png", "x/op-7-b.png", "y/op-8-a.png"], ["7", "7", "8"]),
        ("folder", ["x/1.png", "x/2.png", "y/1.png"], ["x", "x", "y"]),
    ],
)
def test_rules_give_video_ids(rule, names, expected):
    assert resolve_names(names, rule).video_ids == expected


def test_field_gives_video_ids():
    frame = ParsedFrame("a", "", None, fields={"Case No": 3.0})
    assert resolve_case_ids([frame], "field:case_no").video_ids == ["3"]


def test_invalid_pattern_is_refused():
    with pytest.raises(OptionError, match=r"pattern:\("):
        resolve_names(["a"], "pattern:(")


@pytest.mark.parametrize(
    "text",
    [
        "file,video,patient\na.png,1,p\nb.png,2,p\n",
        "\ufeffOur cases\r\n\r\nFILE;Video;Patient\r\nA.PNG;1,0;p\r\n;;\r\nb.png;02;P\r\n",
    ],
)
def test_table_gives_video_and_patient_ids(tmp_path, text):
    (tmp_path / "videos.csv").write_text(text, newline="")
    cases = resolve_names(["x/a.png", "b.png"], tmp_path / "videos.csv")
    assert cases.video_ids == ["1", "2"]
    assert cases.patient_ids == ["p", "p"]


def write_recordings(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(directory / name, grey_frames(4 + index))


def write_boxes(directory, names):
    rows = [f"{name},2,duct,1,2,29,18" for name in names]
    (directory / "boxes.csv").write_text("\n".join(["video,frame,label,x,y,w,h", *rows]))
    return directory / "boxes.csv"


def load_labels(directory, text):
    (directory / "labels.csv").write_text(text)
    return load_frame_labels(directory, str(directory / "labels.csv"))


def test_box_and_label_tables_keep_directories(tmp_path):
    names = ["op7/cam.mp4", "op8/cam.mp4", "op9_left.mp4", "op9_right.mp4"]
    write_recordings(tmp_path, names)
    labels = load_labels(tmp_path, "video,frame,a\n" + "\n".join(f"{name},2,1" for name in names))
    for dataset in (labels, load_annotated_dataset(write_boxes(tmp_path, names))):
        assert [frame.video for frame in dataset.frames] == ["op7", "op8", "op9", "op9"]
        assert [frame.name for frame in dataset.frames[:2]] == ["op7/cam/frame_000002", "op8/cam/frame_000002"]


def test_missing_recording_is_not_matched_by_name(tmp_path):
    write_recordings(tmp_path, ["op7/cam.mp4"])
    dataset = load_annotated_dataset(write_boxes(tmp_path, ["op7/cam.mp4", "op8/cam.mp4"]))
    errors = [issue for issue in dataset.issues if issue.severity == "error"]
    assert any("op8/cam.mp4" in issue.message for issue in errors)


def test_ambiguous_recordings_need_stated_ids(tmp_path):
    names = ["op7_1.mp4", "op7_2.mp4"]
    write_recordings(tmp_path, names)
    boxes = write_boxes(tmp_path, names)
    with pytest.raises(DataError, match=r"op7_1\.mp4.*op7_2\.mp4"):
        resolve_folds(load_annotated_dataset(boxes), 2)
    (tmp_path / "ids.csv").write_text("file,video\nop7_1.mp4,x\nop7_2.mp4,x")
    assert load_annotated_dataset(boxes, tmp_path / "ids.csv").videos == ["x"]


def test_started_run_keeps_its_inferred_ids(tmp_path):
    names = ["op7_1.mp4", "op7_2.mp4"]
    write_recordings(tmp_path, names)
    saved, dataset = (load_annotated_dataset(write_boxes(tmp_path, names)) for _ in range(2))
    saved.frames[0].video, saved.frames[1].video = "op7_1", "op7_2"
    restore_case_ids(dataset, saved)
    assert compute_dataset_fingerprint(dataset) == compute_dataset_fingerprint(saved)


@pytest.mark.parametrize("text", ["file,a\nsiteA/x.png,1\nsiteB/x.png,0", "video,file,a\nsiteA,x.png,1\nsiteB,x.png,0"])
@pytest.mark.parametrize(
    ("second_image", "expected"),
    [
        ("siteB/x.png", {"siteA/x.png": [1], "siteB/x.png": [0]}),
        ("siteB/y.png", {"siteA/x.png": [1]}),
        ("other/y.png", {"siteA/x.png": [1]}),
    ],
)
def test_rows_for_different_paths_are_not_raters(tmp_path, text, second_image, expected):
    tiny.write_coco(tmp_path, {"siteA/x.png": ("siteA", []), second_image: ("siteB", [])})
    assert {frame.name: frame.rater_labels["a"] for frame in load_labels(tmp_path, text).frames} == expected


def test_two_paths_for_one_flat_file_are_refused(tmp_path):
    tiny.write_image(tmp_path / "x.png")
    with pytest.raises(DataError, match=r"siteA/x\.png.*siteB/x\.png"):
        load_labels(tmp_path, "file,a\nsiteA/x.png,1\nsiteB/x.png,0")
