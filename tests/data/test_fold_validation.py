"""Folds files are matched to the data's video ids, and checked."""

import json

import pytest
import tiny
from videos import grey_frames, write_video

from spatialcontext.data.folds import resolve_folds
from spatialcontext.data.frame_labels import load_frame_labels
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError, LeakageError


def resolve_file(directory, dataset, folds):
    (directory / "folds.json").write_text(json.dumps(folds))
    return resolve_folds(dataset, directory / "folds.json")


def load_recordings(directory, names, table="boxes", videos=None):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        write_video(directory / name, grey_frames(4 + index))
    path = directory / f"{table}.csv"
    if table == "labels":
        path.write_text("\n".join(["video,frame,a", *(f"{name},2,1" for name in names)]))
        return load_frame_labels(directory, str(path), videos)
    path.write_text("\n".join(["video,frame,label,x,y,w,h", *(f"{name},2,duct,1,2,29,18" for name in names)]))
    return load_annotated_dataset(path, videos)


@pytest.mark.parametrize(
    ("folds", "error_type", "value"),
    [
        ({"0": [1, 2], "1": [2, 3, 4]}, LeakageError, "video 2"),
        ({"0": [1, 2], "1": [3, 44]}, DataError, "video 44"),
        ({"0": [1, 3], "1": [2, 4]}, LeakageError, "1, 2"),
        ({"0": [1, 2, 3, 4]}, DataError, "Fold 0"),
        ([1, 2], DataError, r"folds\.json"),
    ],
)
def test_invalid_folds_are_refused(tmp_path, folds, error_type, value):
    dataset = tiny.build_dataset([tiny.build_frame(video, video, patient=str(max(video, 2))) for video in range(1, 5)])
    with pytest.raises(error_type, match=value):
        resolve_file(tmp_path, dataset, folds)


@pytest.mark.parametrize("table", ["boxes", "labels"])
@pytest.mark.parametrize(
    ("names", "listed", "expected"),
    [
        (["op1/chole_914.mp4", "op2/chole_17.mp4"], [["chole_914"], ["chole_17"]], [["op1"], ["op2"]]),
        (["op1/chole 9 part2.mp4", "op2/chole_17.mp4"], [["chole_9"], ["chole_17.mp4"]], [["op1"], ["op2"]]),
        (["op1_left.mp4", "op1_right.mp4", "op2.mp4"], [["op1_left", "op1_right"], ["op2"]], [["op1"], ["op2"]]),
        (["op1/cam.mp4", "op2/cam.mp4", "op3.mp4"], [["cam"], ["op3"]], [["op1", "op2"], ["op3"]]),
        (["op1/scope/1.mp4", "op2/room/2.mp4"], [["scope"], ["room"]], [["op1"], ["op2"]]),
    ],
)
def test_recording_names_identify_cases(tmp_path, table, names, listed, expected):
    """Version 0.4 saved a recording's file or directory name as its video id."""
    dataset = load_recordings(tmp_path, names, table)
    assert resolve_file(tmp_path, dataset, dict(enumerate(listed))) == dict(enumerate(expected))


def test_recordings_of_one_case_need_one_fold(tmp_path):
    dataset = load_recordings(tmp_path, ["op1_left.mp4", "op1_right.mp4", "op2.mp4"])
    with pytest.raises(LeakageError, match=r"op1_left.*op1_right"):
        resolve_file(tmp_path, dataset, {0: ["op1_left"], 1: ["op1_right", "op2"]})


@pytest.mark.parametrize("table", ["boxes", "labels"])
def test_ambiguous_recordings_match_once_stated(tmp_path, table):
    dataset = load_recordings(tmp_path, ["films/op7_1.mp4", "films/op7_2.mp4"], table, videos="field:video")
    folds = resolve_file(tmp_path, dataset, {0: ["op7_1"], 1: ["op7_2"]})
    assert folds == {fold: [frame.video] for fold, frame in enumerate(dataset.frames)}
