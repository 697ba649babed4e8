"""`evaluate` on a directory of PNG masks, and the exports of `folds` that other tools train on."""

import json

import cv2
import numpy as np
import pytest
import tiny
from PIL import Image

from spatialcontext import evaluate, export_folds
from spatialcontext.data.export_nnunet import paint_label_map
from spatialcontext.data.export_yolo import format_polygon_labels
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError
from spatialcontext.metrics.mask_results import pair_mask_files
from spatialcontext.structures import masks
from spatialcontext.structures.instances import split_class_masks


@pytest.fixture(scope="module")
def frames(phantom):
    return load_annotated_dataset(phantom).frames


def write_masks(directory, frames, convert=lambda values: values, suffix=""):
    for frame in frames:
        path = directory / frame.name.replace(".png", f"{suffix}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(convert(paint_label_map(frame, 255))).save(path)
    return directory


@pytest.mark.parametrize("suffix", ["", "_pred"])
def test_ground_truth_scores_perfectly(tmp_path, phantom, frames, cli, suffix):
    code, output, _ = cli("evaluate", phantom, write_masks(tmp_path, frames, suffix=suffix), "--json")
    scores = json.loads(output)
    assert code == 0
    assert (scores["miou"], scores["surface_dice"], scores["hd95"]) == pytest.approx((1, 1, 0), abs=0.02)


def test_dice_counts_every_predicted_pixel(tmp_path, phantom, frames):
    def corrupt(values):
        values = np.roll(values, 9, 1)  # No box matches, so no threshold can be fitted.
        values[0, 0] = 3
        return values

    scores = evaluate(phantom, write_masks(tmp_path, frames, corrupt))
    expected = np.stack([paint_label_map(frame, 255) for frame in frames])
    predicted = np.stack(list(map(corrupt, expected))) == 3
    dice = 2 * (predicted & (expected == 3)).sum() / (predicted.sum() + (expected == 3).sum())
    assert scores["per_class"]["vessel"]["dice"] == pytest.approx(dice, abs=1e-4)


def test_binary_masks_need_their_class(tmp_path, phantom, frames):
    write_masks(tmp_path, frames, lambda values: np.uint8(255) * (values == 3))
    with pytest.raises(DataError, match="NAME=255"):
        evaluate(phantom, tmp_path)
    assert evaluate(phantom, tmp_path, classes=["vessel=255"])["per_class"]["vessel"]["dice"] > 0.98


def test_label_map_or_option_names_other_values(tmp_path, phantom, frames):
    write_masks(tmp_path, frames, lambda values: np.uint8([0, 3, 1, 2])[values])
    with pytest.raises(DataError, match="--classes"):
        evaluate(phantom, tmp_path)
    assert evaluate(phantom, tmp_path, classes=["ligament=3", "triangle=1", "vessel=2"])["miou"] > 0.98
    (tmp_path / "classes.txt").write_text("0 background\n1 Triangle\n2 vessel\n3 ligament\n")
    assert evaluate(phantom, tmp_path)["miou"] > 0.98


def test_missing_and_unknown_masks_are_noted(tmp_path, phantom, frames):
    scores = evaluate(phantom, write_masks(tmp_path, frames[3:], lambda values: np.uint8([0, 1, 2, 7])[values]))
    assert scores["left_out"] == ["the value 7"]
    assert any(note.startswith("3 frame(s) have no mask file") for note in scores["notes"])


@pytest.mark.parametrize(
    ("convert", "suffix", "message"),
    [
        (lambda values: values[::2], "", "size of its frame"),
        (lambda values: values, "7", "is of no frame"),
        (lambda values: np.uint8([[0, 0, 0], [200, 0, 0], [0, 200, 0], [0, 0, 200]])[values], "", "has no class"),
    ],
)
def test_unusable_masks_are_refused(tmp_path, phantom, frames, convert, suffix, message):
    with pytest.raises(DataError, match=message):
        evaluate(phantom, write_masks(tmp_path, frames, convert, suffix))


def test_mask_of_another_directory_is_not_paired(tmp_path):
    frames = [tiny.build_frame(index, index) for index in (1, 2)]
    frames[0].name, frames[1].name = "video01/0.jpg", "video02/5.jpg"
    with pytest.raises(DataError, match="video02"):
        pair_mask_files(tmp_path, [tmp_path / "video02/0.png"], tiny.build_dataset(frames))


def test_coco_masks_need_no_box(tmp_path, phantom):
    results = [
        {key: annotation[key] for key in ("image_id", "category_id", "segmentation")} | {"score": 0.9}
        for annotation in tiny.read_json(phantom)["annotations"]
    ]
    (tmp_path / "fold-0.json").write_text(json.dumps(results))
    tiny.write_image(tmp_path / "loss_curve.png")
    scores = evaluate(phantom, tmp_path)
    assert (scores["map_50"], scores["miou"]) == pytest.approx((1, 1))


def test_components_are_instances_unless_the_class_has_one():
    mask = np.zeros((8, 8), bool)
    mask[0, 0] = mask[4:, 4:] = True
    findings = split_class_masks(["a", "b"], {0: mask, 1: mask}, single_instance_labels=[0])
    assert findings.labels.tolist() == [0, 1, 1]
    assert [int(mask.sum()) for mask in findings.masks] == [17, 16, 1]


def test_nnunet_export_has_our_splits_and_scores_back(tmp_path, phantom, frames):
    directory = export_folds(phantom, tmp_path, folds=2) / "nnunet"
    raw_directory = directory / "nnUNet_raw" / "Dataset001_Anatomy"
    splits = tiny.read_json(directory / "nnUNet_preprocessed" / "Dataset001_Anatomy" / "splits_final.json")
    videos = {f"frame-{frame.id}": frame.video for frame in frames}
    for fold, split in enumerate(splits):
        held_out = set(map(str, tiny.read_json(tmp_path / "folds.json")[str(fold)]))
        assert {videos[stem] for stem in split["val"]} == held_out
        assert not {videos[stem] for stem in split["train"]} & held_out
    assert len(list(raw_directory.glob("imagesTr/*_0000.png"))) == len(frames)
    (raw_directory / "dataset.json").copy_into(raw_directory / "labelsTr")  # As `nnUNetv2_predict` does.
    assert evaluate(phantom, raw_directory / "labelsTr")["miou"] > 0.98
    assert len(list(tmp_path.glob("yolo-seg/fold-0/labels/*/*.txt"))) == len(frames)


def test_yolo_polygon_keeps_parts_and_holes():
    mask = np.zeros((100, 200), bool)
    mask[10:90, 10:90] = mask[30:60, 120:180] = True
    mask[40:70, 40:70] = False
    frame = tiny.build_frame(1, 1, [[10, 10, 180, 90]], [2])
    frame.ground_truth.outlines = [masks.encode(mask)]
    label, *values = format_polygon_labels(frame).split()
    polygon = (np.reshape(values, (-1, 2)).astype(float) * [200, 100]).astype(np.int32)
    filled = cv2.fillPoly(np.zeros((100, 200), np.uint8), [polygon], 1) > 0
    assert label == "2"
    assert (filled != mask).sum() < 50
