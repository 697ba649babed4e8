import csv
from collections import Counter

import cv2
import numpy as np
import pytest
import tiny
from videos import encode_video, write_dicom, write_video

from spatialcontext import load_predictor, pick
from spatialcontext.data.frame_names import parse_frame_origin
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.phantom import generate_phantom_frames
from spatialcontext.errors import CheckpointError, DataError, OptionError
from spatialcontext.structures.images import load_rgb
from spatialcontext.video.decoding import VideoSource


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Three cases at one frame per second: a long one, one in two files, and one with two usable scenes."""
    directory = tmp_path_factory.mktemp("recordings")
    scenes = generate_phantom_frames(100, (200, 120))
    drape = np.ascontiguousarray(scenes[99][..., [2, 0, 1]])
    blurred = [cv2.GaussianBlur(scene, (0, 0), 5) for scene in scenes[90:94]]
    videos = {
        "long op.mp4": scenes[:60],
        "op2_part1.mp4": scenes[60:70],
        "op2_part2.mkv": scenes[70:80],
        "poor.mp4": [drape] * 4 + [0 * drape] * 2 + blurred + [scenes[80]] * 6 + [scenes[81]],
    }
    for name, frames in videos.items():
        write_video(directory / name, frames, range(0, 1000 * len(frames), 1000))
    return directory


def test_frames_are_balanced_spaced_and_usable(tmp_path, recordings):
    assert pick(recordings, tmp_path, count=14)["frames"] == 14
    with (tmp_path / "frames.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert Counter(row["video"] for row in rows) == {"long_op": 6, "op2": 6, "poor": 2}
    times = sorted(float(row["time"]) for row in rows if row["video"] == "long_op")
    assert np.diff(times).min() >= 5
    assert np.ptp(times) >= 35
    assert min(float(row["time"]) for row in rows if row["video"] == "poor") >= 10
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == [row["file"] for row in rows]
    for row in rows[::4]:
        frame = next(VideoSource(recordings / row["recording"]).decode_frames(float(row["time"])))
        assert np.abs(load_rgb(tmp_path / "images" / row["file"]).astype(int) - frame.to_rgb()).mean() < 3


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("GH010041.MP4 GH020041.MP4 GH010042.MP4", {"GH010041.MP4", "GH020041.MP4", "GH010042.MP4"}),
        ("op1_left.mp4 op1_right.mp4 op2_left.mp4 op2_right.mp4", {"op1_left.mp4", "op2_left.mp4"}),
    ],
)
def test_parts_and_eyes_are_one_case(tmp_path, names, expected):
    scenes = generate_phantom_frames(4, (96, 64))
    for name, scene in zip(names.split(), scenes, strict=False):
        write_video(tmp_path / name, [scene] * 2)
    assert pick(tmp_path, tmp_path / "out", count=4)["videos"] == 2
    with (tmp_path / "out" / "recordings.csv").open(encoding="utf-8-sig") as file:
        assert {row["recording"] for row in csv.DictReader(file)} == expected


def test_dicom_and_vob_are_sampled(tmp_path):
    scenes = generate_phantom_frames(2, (96, 64))
    (tmp_path / "in").mkdir()
    write_dicom(tmp_path / "in" / "op2.dcm", write_video(tmp_path / "op.mp4", [scenes[0]] * 5).read_bytes())
    encode_video(tmp_path / "in" / "op3.VOB", [scenes[1]] * 5, "mpeg2video", "vob")
    names = pick(tmp_path / "in", tmp_path / "out", count=2)["files"]
    assert {parse_frame_origin(name).video for name in names} == {"op2", "op3"}


def test_annotated_frames_are_excluded(tmp_path, recordings):
    first_names = pick(recordings / "long op.mp4", tmp_path / "first", count=5)["files"]
    annotations = tiny.write_coco(tmp_path / "first" / "images", {name: ("long_op", []) for name in first_names})
    second_names = pick(recordings, tmp_path / "second", count=9, annotated=[annotations])["files"]
    assert not set(first_names) & set(second_names)
    assert Counter(parse_frame_origin(name).video for name in second_names)["long_op"] <= 1


@pytest.mark.parametrize(("output_format", "boxes"), [("cvat", False), ("coco", True)])
def test_prelabels_are_the_model_predictions(tmp_path, recordings, detector_run, output_format, boxes):
    pick(recordings, tmp_path, count=3, model=detector_run, format=output_format, boxes=boxes)
    frames = load_annotated_dataset(tmp_path, keep_prelabels=True).frames
    assert {frame.video for frame in frames} == {"long_op", "op2", "poor"}
    assert {rle is None for frame in frames for rle in frame.ground_truth.outlines} == {boxes}
    detector = load_predictor(detector_run)
    for frame in frames:
        assert frame.ground_truth.is_prediction
        assert frame.ground_truth.names == detector(frame.image).names


def test_no_usable_frame_raises(tmp_path):
    path = write_video(tmp_path / "dark.mp4", [np.zeros((48, 64, 3), np.uint8)] * 3)
    with pytest.raises(DataError, match=r"dark\.mp4"):
        pick(path, tmp_path / "out", count=2)
    assert not (tmp_path / "out").exists()


def test_zero_count_raises(tmp_path, recordings):
    with pytest.raises(OptionError, match="count"):
        pick(recordings, tmp_path / "out", count=0)
    assert not (tmp_path / "out").exists()


def test_classifier_as_model_raises(tmp_path, recordings, classifier_run):
    with pytest.raises(CheckpointError, match="--model"):
        pick(recordings, tmp_path / "out", count=2, model=classifier_run)
    assert not (tmp_path / "out").exists()
