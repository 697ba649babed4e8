"""Making, extending, reading, applying and exporting folds."""

import json

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from spatialcontext import evaluate, export_folds, inspect
from spatialcontext.data.folds import extend_folds, make_folds, read_folds, resolve_folds, split_frames
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError

BOXES = [(1, [4, 4, 20, 20])]


@given(st.lists(st.integers(1, 9), min_size=12, max_size=30), st.integers(2, 5), st.integers(0, 99))
def test_no_video_or_patient_crosses_a_split(frame_counts, fold_count, seed):
    frames = [
        tiny.build_frame(100 * video + index, video, [[0, 0, 9, 9]], [(video + index) % 3], patient=str(video // 2))
        for video, frame_count in enumerate(frame_counts)
        for index in range(frame_count)
    ]
    folds = make_folds(tiny.build_dataset(frames), fold_count, seed)
    assert folds == make_folds(tiny.build_dataset(frames[::-1]), fold_count, seed)
    assert sorted(int(video) for videos in folds.values() for video in videos) == list(range(len(frame_counts)))
    for videos in folds.values():
        training, validation = split_frames(frames, videos)
        assert validation
        assert len(training) + len(validation) == len(frames)
        assert {frame.patient for frame in training}.isdisjoint(frame.patient for frame in validation)


def test_folds_balance_frames_and_rare_classes():
    frames = [
        tiny.build_frame(100 * video + index, video, [[0, 0, 9, 9]], [2 if video < 5 else 0])
        for video in range(30)
        for index in range(1 + video % 7)
    ]
    held_out = [split_frames(frames, videos)[1] for videos in make_folds(tiny.build_dataset(frames), 5).values()]
    assert all(any(2 in frame.ground_truth.labels for frame in fold) for fold in held_out)
    assert np.ptp([len(fold) for fold in held_out]) <= 4


def test_folds_need_video_ids(tmp_path):
    path = tiny.write_coco(tmp_path, {f"{name}.png": (None, BOXES) for name in ("000", "001", "002")})
    assert "video_ids" in [issue["kind"] for issue in inspect(path)["problems"]]
    with pytest.raises(DataError, match="--videos"):
        resolve_folds(load_annotated_dataset(path), 2)
    assert sorted(resolve_folds(load_annotated_dataset(path, "independent"), 3).values()) == [["0"], ["1"], ["2"]]


def test_augmented_copies_follow_their_video(tmp_path):
    for split, names in {"train": ["a_1", "a_1", "b_1", "b_1"], "valid": ["a_2", "b_2"]}.items():
        images = {f"{name}_jpg.rf.{index:032x}.jpg": (None, BOXES) for index, name in enumerate(names)}
        tiny.write_coco(tmp_path / split, images)
    training, validation = split_frames(load_annotated_dataset(tmp_path).frames, ["a"])
    assert [frame.name[:9] for frame in validation] == ["valid/a_2"]
    assert [frame.video for frame in training] == ["b"] * 3


def test_videos_without_scored_frames_always_train(tmp_path):
    copies = {f"video0{video}_1_jpg.rf.{copy:032x}.jpg": (None, BOXES) for video in range(1, 6) for copy in (1, 2)}
    originals = {f"video1{video}_1_jpg.rf.{0:032x}.jpg": (None, BOXES) for video in range(5)}
    tiny.write_coco(tmp_path / "data/train", copies)
    tiny.write_coco(tmp_path / "data/valid", originals)
    directory = export_folds(tmp_path / "data", tmp_path / "folds")
    assert [len(tiny.read_json(path)["images"]) for path in directory.glob("fold-*/test.json")] == [1] * 5
    assert [len(tiny.read_json(path)["images"]) for path in directory.glob("fold-*/train.json")] == [14] * 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("folds.json", '{"0": [1, 2], "1": [3]}'),
        ("folds.json", '\ufeff{"0": ["01", 2.0],\r\n"1": ["3"]}'),
        ("folds.csv", "Our folds\n\nVideo;FOLD\n1;0\n2,0;0\n\n3;Fold 1\n"),
    ],
)
def test_folds_file_variants(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_folds(tmp_path / name) == {0: ["1", "2"], 1: ["3"]}


def test_exported_folds_round_trip(tmp_path, phantom):
    directory = export_folds(phantom, tmp_path / "folds", folds=2)
    frames = load_annotated_dataset(phantom).frames
    results = []
    for fold, videos in read_folds(directory / "folds.json").items():
        training, validation = split_frames(frames, videos)
        coco = load_annotated_dataset(directory / f"fold-{fold}" / "train.json")
        assert [frame.id for frame in coco.frames] == [frame.id for frame in training]
        yolo = load_annotated_dataset(directory / f"fold-{fold}" / "data.yaml")
        yolo_boxes = {frame.digest: frame.ground_truth.boxes for frame in yolo.frames if frame.split == "test"}
        assert len(yolo_boxes) == len(validation)
        for frame in validation:
            assert yolo_boxes[frame.digest] == pytest.approx(frame.ground_truth.boxes, abs=1e-3)
        annotations = json.loads((directory / f"fold-{fold}" / "test.json").read_text())["annotations"]
        # One fold by id, as COCO tools write it, and one by file stem, as YOLO tools do.
        results += [
            entry | {"score": 1, "image_id": f"frame-{entry['image_id']}" if fold else entry["image_id"]}
            for entry in annotations
        ]
    assert evaluate(phantom, results, folds=directory / "folds.json")["map"] == pytest.approx(1)


def test_extension_matches_spelling_part_and_patient():
    earlier = [tiny.build_frame(number, f"Op_{number}", patient=f"p{number}") for number in range(4)]
    later = [
        tiny.build_frame(0, "Op 0"),
        tiny.build_frame(1, "Op_1_part2"),
        tiny.build_frame(2, "x", patient="p2"),
        tiny.build_frame(3, "Op_3"),
    ]
    folds = extend_folds({0: ["Op_0", "Op_1", "Op_2"], 1: ["Op_3"]}, earlier, tiny.build_dataset(later))
    assert folds == {0: ["Op 0", "Op_1_part2", "x"], 1: ["Op_3"]}


def test_extension_balances_new_videos():
    frames = [tiny.build_frame(video, video) for video in range(6)]
    folds = extend_folds({0: ["0", "1", "2"], 1: ["3"]}, frames[:4], tiny.build_dataset(frames))
    assert folds == {0: ["0", "1", "2"], 1: ["3", "4", "5"]}


def test_exported_official_fold_omits_the_val_split(tmp_path):
    for video, split in enumerate(["train", "valid", "test"]):
        tiny.write_coco(tmp_path / "data" / split, {f"{video}.png": (video, BOXES)})
    directory = export_folds(tmp_path / "data", tmp_path / "folds", folds="official") / "fold-0"
    for name, expected in {"train.json": ["0"], "test.json": ["2"]}.items():
        assert [image["video_id"] for image in tiny.read_json(directory / name)["images"]] == expected
