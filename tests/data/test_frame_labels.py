import json

import numpy as np
import pytest
import tiny
from videos import grey_frames, write_video

from spatialcontext.data.duplicates import group_linked_videos
from spatialcontext.data.frame_labels import SAFETY_CRITERIA, load_frame_labels
from spatialcontext.errors import DataError, OptionError
from spatialcontext.metrics.matches import compute_value
from spatialcontext.options import TrainClassifierOptions
from spatialcontext.structures.findings import Findings
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.frame_labels.task import FrameLabelTask


@pytest.fixture
def data(tmp_path):
    return tiny.write_coco(tmp_path, {f"img/op{n % 2}_{n}.png": (f"op{n % 2}", [(1, [2, 2, 9, 9])]) for n in range(4)})


def load_table(data, text, directory=None):
    table = (directory or data.parent) / "labels.csv"
    table.write_text(text, encoding="utf-8")
    return load_frame_labels(data, str(table))


def get_presence(dataset):
    return {frame.name.rpartition("/")[2]: frame.presence.tolist() for frame in dataset.frames}


@pytest.mark.parametrize(
    "text",
    [
        "file,Clear view,safe\nimg/op0_0.png,1,0\nimg/op1_1.png,0,\nimg/op0_2.png,,",
        "Criteria\n\nImage;Clear view;safe;comment\nop0_0;Yes;no;fine\nC:\\x\\OP1_1.PNG; NO ;n/a;",
        "video,frame,Clear view,safe,site\nop0.mp4,0,0.67,1/3,Oslo\nop1,1.0,33%,0.5,Bonn",
        "file,rater,Clear view,safe\nop0_0,a,1,0\nop0_0,b,1,\nop0_0,c,0,0\nop1_1,a,0,1\nop1_1,b,0,0",
    ],
)
def test_table_variants(data, text):
    dataset = load_table(data, text)
    assert dataset.classes == ["Clear view", "safe"]
    assert dataset.videos == ["op0", "op1"]
    assert get_presence(dataset) == {"op0_0.png": [1, 0], "op1_1.png": [0, -1]}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("file,a\nop0_0.png,1\nop1_1.png,0\nop0_2.png,2", "Line 4 .*'2'"),
        ("file,rater,a\nop0_0.png,x,1\nop0_0.png,X,0", "Line 3"),
        ("file,a\nnone.png,1", r"none\.png"),
        ("file,a\nop0_0.png,good", r"labels\.csv"),
        ("file,a\nop0_0.png,+\nop1_1.png,-", r"\+"),
        ("a,b\n1,0", r"labels\.csv"),
        ("video,frame,a\nop0,,1", "Line 2"),
    ],
)
def test_invalid_table_is_refused(data, text, value):
    with pytest.raises(DataError, match=value):
        load_table(data, text)


@pytest.mark.parametrize(
    ("positive", "negative"),
    [("Sí", "NO"), ("SI\u0300", "Não"), ("Présent", "ABSENT"), ("Evet", "HAYIR"), ("✔\ufe0f", "❌")],
)
def test_accents_and_case_are_ignored(data, positive, negative):
    dataset = load_table(data, f"file,a\nop0_0,{positive}\nop1_1,{negative}")
    assert get_presence(dataset) == {"op0_0.png": [1], "op1_1.png": [0]}


def test_label_without_negatives_is_removed(data):
    table = data.with_name("labels.csv")
    table.write_text("file,bleeding,safe\nop0_0,1,0\nop1_1,,1\nop0_2,1,")
    dataset = FrameLabelTask().load_dataset(data, TrainClassifierOptions(labels=str(table)))
    assert dataset.classes == ["safe"]
    assert get_presence(dataset) == {"op0_0.png": [0], "op1_1.png": [1]}
    table.write_text("file,bleeding\nop0_0,1\nop1_1,")
    with pytest.raises(DataError, match="bleeding"):
        FrameLabelTask().load_dataset(data, TrainClassifierOptions(labels=str(table)))


def test_ap_is_undefined_in_fold_without_negatives(data):
    dataset = load_table(data, "file,bleeding,safe\nop0_0,1,0\nop1_1,,1")
    predictions = [Findings(dataset.classes, frame_labels={"bleeding": 0.5, "safe": 0.5})] * 2
    matches = FrameLabelTask.evaluator.match_predictions(dataset.frames, predictions, dataset.classes)
    assert list(map(compute_value, matches.statistics["ap"])) == pytest.approx([np.nan, 0.5], nan_ok=True)


def test_labels_of_unannotated_image(tmp_path, data):
    tiny.write_image(tmp_path / "img" / "op1_77.png")
    dataset = load_table(data, "file,a\nop1_1.png,1\nop0_0.png,1\nop1_77.png,0")
    assert [frame.video for frame in dataset.frames] == ["op0", "op1", "op1"]


def test_labels_of_recording(tmp_path):
    (tmp_path / "films").mkdir()
    write_video(tmp_path / "films" / "case7.mp4", grey_frames(8))
    dataset = load_table(tmp_path / "films", "video,frame,a\ncase7.mp4,2,1\ncase7,5,0", tmp_path / "films")
    assert dataset.videos == ["case7"]
    assert [frame.presence[0] for frame in dataset.frames] == [1, 0]
    assert [load_rgb(frame.image).mean() for frame in dataset.frames] == pytest.approx([40, 100], abs=3)


def test_endoscapes_criteria_of_keyframes_only(data):
    content = tiny.read_json(data)
    for image, is_boxed, is_rated in zip(content["images"], [1, 1, 0, 0], [1, 0, 1, 0], strict=True):
        image |= {"ds": [1 / 3, 2 / 3, 1], "is_det_keyframe": bool(is_boxed), "is_ds_keyframe": bool(is_rated)}
    data.write_text(json.dumps(content))
    dataset = load_frame_labels(data, "ds")
    assert dataset.classes == list(SAFETY_CRITERIA)
    assert get_presence(dataset) == {"op0_0.png": [0, 1, 1], "op0_2.png": [0, 1, 1]}
    with pytest.raises(OptionError, match="--labels cvs"):
        load_frame_labels(data, "cvs")


def test_tags_are_labels(tmp_path):
    images = ""
    for number, tag in enumerate(["smoke", "blood"]):
        name = tiny.write_image(tmp_path / f"video{number}_1.png").name
        images += f'<image id="{number}" name="{name}" width="64" height="48"><tag label="{tag}"/></image>'
    (tmp_path / "annotations.xml").write_text(f"<annotations>{images}</annotations>")
    assert get_presence(load_frame_labels(tmp_path, "tags")) == {"video0_1.png": [0, 1], "video1_1.png": [1, 0]}


@pytest.mark.slow
def test_majority_equals_published_labels(real_data):
    data = real_data / "endoscapes_seg50" / "anatomy_coco.json"
    rated = load_frame_labels(data, str(real_data / "endoscapes_safety" / "criteria.csv"))
    assert np.sum([frame.presence for frame in rated.frames], 0).tolist() == [86, 66, 104]
    assert get_presence(rated) == get_presence(load_frame_labels(data, "ds"))


def test_shared_image_links_videos_whose_ids_are_inferred(tmp_path):
    tiny.write_coco(tmp_path, {"video01_1.png": (1, [(1, [4, 4, 20, 20])])})
    for name in ("video02_1.png", "video03_1.png"):
        tiny.write_image(tmp_path / name, seed=7)
    (tmp_path / "labels.csv").write_text("file,clear\nvideo01_1.png,1\nvideo02_1.png,0\nvideo03_1.png,0\n")
    dataset = load_frame_labels(tmp_path / "annotations.json", str(tmp_path / "labels.csv"))
    assert group_linked_videos(dataset.frames) == [["1"], ["video02", "video03"]]
