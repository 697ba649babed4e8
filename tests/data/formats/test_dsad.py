import datasets
import numpy as np
import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame, write_mask

from spatialcontext import evaluate
from spatialcontext.data.folds import resolve_folds
from spatialcontext.data.formats.dsad import ORGANS
from spatialcontext.data.loading import load_annotated_dataset

FOREGROUND = (255, *LIVER[1:])


def write_surgery(directory, weak_labels=None):
    tiny.write_image(directory / "image00.png")
    write_mask(directory / "mask00.png", FOREGROUND)
    write_mask(directory / "anno_1" / "mask00.png", (255, 0, 0, 64, 48))
    if weak_labels:
        (directory / "weak_labels.csv").write_text(weak_labels)


@pytest.fixture
def single_organ_root(tmp_path):
    write_surgery(tmp_path / "liver" / "01", "images000.png,1,0,0,0,1,0,0,0,0,0,1,0,\n")
    write_surgery(tmp_path / "colon" / "03", "\ufeffLabels\r\n\r\nImages000.png;0;1;0;0;0;0;0;0;0;0;1;\r\n")
    write_surgery(tmp_path / "spleen" / "14")
    write_surgery(tmp_path / "multilabel" / "02")
    return tmp_path


def test_single_organ_frames(single_organ_root):
    dataset = load_annotated_dataset(single_organ_root)
    colon, liver, spleen = dataset.frames
    assert liver.presence.tolist() == [1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0]
    assert colon.presence.tolist() == [0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1]
    assert spleen.presence.tolist() == [-1] * 7 + [1] + [-1] * 3
    assert get_boxes(liver) == [LIVER]
    assert dataset.classes[liver.primary] == "liver"
    assert [frame.split for frame in dataset.frames] == ["val", "train", "test"]
    assert resolve_folds(dataset, "official") == {0: ["14"]}


@pytest.mark.parametrize(("directory", "expected_ap"), [("spleen/14", 1), ("liver/01", 0.5)])
def test_false_positive_needs_weak_label(single_organ_root, directory, expected_ap):
    true_positive = {"file_name": "colon/03/image00.png", "category": "colon", "bbox": [8, 8, 22, 32], "score": 0.5}
    extra_detection = true_positive | {"file_name": f"{directory}/image00.png", "score": 0.9}
    metrics = evaluate(single_organ_root, [true_positive, extra_detection])
    assert metrics["per_class"]["colon"]["ap"] == pytest.approx(expected_ap)


def test_weak_labels_contradict_directory(tmp_path):
    for organ in ("liver", "vesicular_glands"):
        write_surgery(tmp_path / organ / "01", "images000.png,0,0,0,0,1,0,0,0,0,0,0,\n")
    error_files = [issue.file for issue in load_annotated_dataset(tmp_path).issues if issue.severity == "error"]
    assert error_files == [str(tmp_path / "vesicular_glands" / "01" / "weak_labels.csv")]


@pytest.mark.parametrize("subdirectory", ["", "multilabel"])
def test_multi_organ_frames(tmp_path, subdirectory):
    stomach = (255, *DUCT[1:])
    tiny.write_image(tmp_path / "stomach" / "02" / "image00.png", seed=0)
    write_mask(tmp_path / "stomach" / "02" / "mask00.png", stomach)
    directory = tmp_path / "multilabel" / "02"
    for index in range(2):
        tiny.write_image(directory / f"image0{index}.png", seed=index)
        write_mask(directory / f"mask0{index}_stomach.png", stomach)
        write_mask(directory / f"mask0{index}_liver.png", FOREGROUND)
        write_mask(directory / f"mask0{index}_colon.png")
    frames = load_annotated_dataset(tmp_path / subdirectory).frames
    assert [get_boxes(frame) for frame in frames] == [[LIVER, ("stomach", *DUCT[1:])]] * 2
    assert frames[0].presence.tolist() == [-1, 0, -1, -1, 1, -1, -1, -1, 1, -1, -1]


def test_single_organ_hub_schema(tmp_path):
    row = {
        "surgery_id": 7,
        "frame_id": 0,
        "organ": "liver",
        "image": str(tiny.write_image(tmp_path / "a.png")),
        "mask": {"bytes": write_mask(tmp_path / "mask.png", FOREGROUND).read_bytes()},
    }
    dataset = datasets.Dataset.from_list([row | {organ: organ == "colon" for organ in (*ORGANS, "uterus")}])
    frame = load_single_frame(dataset.cast_column("image", datasets.Image()).cast_column("mask", datasets.Image()))
    assert (frame.video, frame.split) == ("7", "test")
    assert np.flatnonzero(frame.presence).tolist() == [1, 4]
    assert get_boxes(frame) == [LIVER]


def test_multi_organ_hub_schema(tmp_path):
    ids = {"surgery_id": 7, "frame_id": 0}
    images = {
        "image": {"path": str(tiny.write_image(tmp_path / "a.png"))},
        "mask_liver": {"path": str(write_mask(tmp_path / "liver.png", FOREGROUND))},
        "mask_stomach": {"bytes": write_mask(tmp_path / "stomach.png").read_bytes()},
    }
    features = dict.fromkeys(ids, datasets.Value("int32")) | dict.fromkeys(images, datasets.Image())
    frame = load_single_frame(datasets.Dataset.from_list([ids | images], datasets.Features(features)))
    assert get_boxes(frame) == [LIVER]
    assert frame.video == "7"
    assert np.flatnonzero(frame.presence == 0).tolist() == [ORGANS.index("stomach")]
