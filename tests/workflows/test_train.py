import shutil
from types import SimpleNamespace

import pytest
import tiny
import transformers as tf
from tiny import read_json

from spatialcontext import (
    CheckpointError,
    OptionError,
    OutputConflictError,
    Refusal,
    ResourceError,
    evaluate,
    train_detector,
)
from spatialcontext.files import write_json
from spatialcontext.models.gsp.gsp_backbone import get_backbone_depths
from spatialcontext.models.gsp.gsp_proposals import ProposalHead
from spatialcontext.runs.directory import FoldLockedError, Run
from spatialcontext.runs.records import FORMAT_VERSION
from spatialcontext.tasks.detection import training_module


def test_run_directory_is_complete(detector_run):
    expected = {"fold-0", "fold-1", "final", "folds.json", "predictions.json", "report.html", "gallery.html"}
    assert expected <= {path.name for path in detector_run.iterdir()}
    assert read_json(detector_run / "metrics.json")["complete"]
    assert read_json(detector_run / "settings.json")["format_version"] == FORMAT_VERSION
    assert read_json(detector_run / "records" / "final.json")["training_videos"] == 6
    assert list(detector_run.glob("state/*.pt")) == []


def test_metrics_match_predictions(detector_run, phantom):
    metrics = read_json(detector_run / "metrics.json")
    recomputed = evaluate(phantom, detector_run / "predictions.json", folds=detector_run / "folds.json")
    for name, scores in metrics["per_class"].items():
        for key in ("ap", "ap_50", "mask_ap", "mask_ap_50", "pointing"):  # A results file has no thresholds.
            assert recomputed["per_class"][name][key] == scores[key]
    assert evaluate(phantom, detector_run, folds=detector_run / "folds.json")["per_class"] == metrics["per_class"]
    assert metrics["map_50"] == pytest.approx(sum(scores["map_50"] for scores in metrics["per_fold"].values()) / 2)
    assert metrics["map_50"] > 0.1


def test_each_checkpoint_has_fitted_shifts(detector_run):
    shifts = [read_json(detector_run / name / "config.json")["score_shifts"] for name in ("fold-0", "fold-1", "final")]
    assert [len(values) for values in shifts] == [3, 3, 3]
    assert shifts[0] != shifts[1]


@pytest.mark.parametrize("name", ["final/README.md", "report.html"])
def test_roi_pass_is_documented(detector_run, name):
    description = Run(detector_run).read_result(0).looks
    assert "0.55" in description
    assert description in (detector_run / name).read_text("utf-8")


@pytest.mark.slow
def test_held_out_boxes_do_not_affect_model(tmp_path, phantom, detector_options):
    altered_data = shutil.copytree(phantom.parent, tmp_path / "data") / "annotations.json"
    content = read_json(phantom)
    for annotation in content["annotations"]:
        if annotation["image_id"] <= 10:
            annotation |= {"category_id": 3, "bbox": [0, 0, 99, 59]}
    write_json(altered_data, content)
    options = detector_options | {"folds": {0: [1, 2], 1: [3, 4, 5, 6]}, "fold": 0, "size": None, "max_steps": 2}
    train_detector(phantom, tmp_path / "original", **options)
    train_detector(altered_data, tmp_path / "altered", **options)
    original, altered = tmp_path / "original" / "fold-0", tmp_path / "altered" / "fold-0"
    assert read_json(original / "config.json")["prior_means"]
    assert read_json(original / "config.json") | {"score_shifts": 0} == read_json(altered / "config.json") | {
        "score_shifts": 0
    }
    assert (original / "model.safetensors").read_bytes() == (altered / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_job_array_fills_one_run(tmp_path, phantom, detector_options):
    run = tmp_path / "run"
    assert not train_detector(phantom, run, fold=1, **detector_options)["complete"]
    weights = (run / "fold-1" / "model.safetensors").read_bytes()
    for options, name in [({}, "--resume"), ({"fold": 1}, "--resume"), ({"fold": 0, "epochs": 3}, "epochs")]:
        with pytest.raises(OutputConflictError, match=name):
            train_detector(phantom, run, **detector_options | options)
    with Run(run).get_lock("fold-0"), pytest.raises(FoldLockedError):
        train_detector(phantom, run, fold=0, **detector_options)
    assert train_detector(phantom, run, fold=0, log_with=["tensorboard"], **detector_options)["complete"]
    assert (run / "fold-1" / "model.safetensors").read_bytes() == weights
    assert list(run.glob("logs/*/events*"))


@pytest.mark.parametrize(
    ("options", "error_type", "name"),
    [
        ({"recipe": "best"}, OptionError, "best"),
        ({"recipe": "paper", "init": None}, CheckpointError, "--init facebook/detr-resnet-50"),
        ({"anchors": ["kidney"]}, Refusal, "kidney"),
        ({"folds": 7}, Refusal, "7"),
        ({"fold": 7}, OptionError, "fold 7"),
        ({"epochs": 0}, OptionError, "--epochs"),
        ({"epochs": "many"}, OptionError, "epochs"),
        ({"overrides": ["speed=2"]}, OptionError, "speed"),
        ({"overrides": ["model.speed=2"]}, OptionError, "speed"),
        ({"overrides": ["epochs=0"]}, OptionError, "epochs"),
        ({"overrides": ['decay="stpe"']}, OptionError, "decay"),
        ({"overrides": ["augmentation.zoom=[0, 1]"]}, OptionError, "zoom"),
        ({"overrides": ["two_sided=3"]}, OptionError, "two_sided"),
        ({"overrides": ["model.thresholds=[0.1]"]}, OptionError, "thresholds"),
        ({"overrides": ["model.num_queries=5"]}, OptionError, "num_queries"),
        ({"overrides": ['model.decoder_layers="two"']}, OptionError, "decoder_layers"),
        ({"device": "cuda"}, ResourceError, "--device"),
        ({"device": "tpu"}, OptionError, "--device"),
        ({"log_with": ["nowhere"]}, ResourceError, "nowhere"),
    ],
)
def test_invalid_option_writes_nothing(tmp_path, phantom, detector_options, options, error_type, name):
    with pytest.raises(error_type, match=name):
        train_detector(phantom, tmp_path / "run", **detector_options | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("init", ["dab", "detr"])
def test_paper_recipe_keeps_category_ids(tmp_path, models, cli, init):
    boxes = [(1, [2, 2, 40, 40]), (7, [44, 30, 9, 9])]
    categories = {1: "liver", 3: "unused", 7: "duct"}
    images = {f"{index}.png": (index % 4, boxes if index > 1 else []) for index in range(26)}
    data = tiny.write_coco(tmp_path, images, categories)
    options = ["--init", models[init], "--epochs", 1, "--size", 64, 64, "--folds", 2, "--fold", 0]
    code, _, stderr = cli("train", "detector", data, "--out", tmp_path / "run", "--recipe", "paper", *options)
    assert code == 0
    assert "Anchors: liver" in stderr
    config = read_json(tmp_path / "run" / "fold-0" / "config.json")
    assert config["proposals_per_class"] == 0
    assert config["prior_pairs"] == [[2, 0]]
    assert config["category_ids"] == [1, 3, 7]
    predictions = read_json(tmp_path / "run" / "predictions.json")
    assert {(entry["category_id"], entry["category"]) for entry in predictions} <= set(categories.items())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("_backbone.conv1.weight", 0),
        ("_backbone.layer1.0.conv1.weight", 1),
        ("encoder.stages.2.layers.0.x", 3),
        ("encoder.layer.11.mlp.w", 12),
        ("layernorm.weight", None),
    ],
)
def test_backbone_depth(name, expected):
    name = f"model.backbone.conv_encoder.model.{name}"
    assert get_backbone_depths(SimpleNamespace(named_parameters=lambda: [(name, None)])) == {name: expected}


@pytest.mark.slow
def test_overfits_one_video(tmp_path, phantom, detector_options):
    train_detector(phantom, tmp_path, **detector_options | {"fold": 0, "train_share": 0.01, "epochs": 100})
    result = Run(tmp_path).read_result(0)
    assert result.training_videos == 1
    assert result.history[-1][1] < result.history[0][1] / 2


@pytest.mark.slow
def test_fixed_size_backbone(tmp_path, phantom, detector_options):
    config = tf.HieraConfig(embed_dim=8, image_size=[64, 64], depths=[1] * 4, num_heads=[1, 1, 2, 2])
    tf.HieraBackbone(config).save_pretrained(tmp_path / "hiera")
    options = detector_options | {"init": tmp_path / "hiera", "fold": 0, "max_steps": 1}
    with pytest.raises(Refusal, match="--size"):
        train_detector(phantom, tmp_path / "run", **options | {"size": (64, 96)})
    train_detector(phantom, tmp_path / "run", **options | {"size": (64, 64)})
    assert Run(tmp_path / "run").is_finished(0)


@pytest.mark.slow
def test_frozen_features_are_computed_once(tmp_path, phantom, detector_options, monkeypatch):
    checksums = []
    run_frozen_blocks = training_module.run_frozen_blocks

    def record_input(backbone, pixel_values, depth):
        checksums.append(pixel_values.sum().item())
        return run_frozen_blocks(backbone, pixel_values, depth)

    monkeypatch.setattr(training_module, "run_frozen_blocks", record_input)
    options = detector_options | {"epochs": 5, "batch_size": 5, "cache": tmp_path / "cache"}
    train_detector(phantom, tmp_path / "first", **options)
    assert len(set(checksums)) == 30 * 4
    train_detector(phantom, tmp_path / "second", fold=0, seed=1, prior_strength=0, **options)
    assert len(checksums) == 30 * 4


@pytest.mark.slow
def test_proposal_count_follows_batch(tmp_path, detector_options, monkeypatch):
    crowd = [(2, [index % 10 * 6, index // 10 * 6, 5, 5]) for index in range(70)]
    images = {f"{index}.png": (index % 4, [(1, [2, 2, 40, 40]), *crowd[: 1 if index else 70]]) for index in range(48)}
    training_counts, inference_counts = [], []
    forward = ProposalHead.forward

    def record_count(head, memory, proposals_per_class):
        (training_counts if head.training else inference_counts).append(proposals_per_class)
        return forward(head, memory, proposals_per_class)

    monkeypatch.setattr(ProposalHead, "forward", record_count)
    options = detector_options | {"epochs": 1, "folds": {0: [1]}, "fold": 0}
    train_detector(tiny.write_coco(tmp_path, images), tmp_path / "run", **options)
    assert sorted(training_counts) == [5] * 8 + [105]
    assert set(inference_counts) == {105}
