"""transformers' segmentation models and YOLO's, as methods of a study."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers as tf

from spatialcontext import evaluate, study_detector, train_detector
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import CheckpointError, DataError, LeakageError
from spatialcontext.options import TrainDetectorOptions
from spatialcontext.runs.directory import Run
from spatialcontext.tasks.detection.baseline_predictor import decode_semantic_logits
from spatialcontext.tasks.detection.mask_baselines import MaskBaselineLearner
from spatialcontext.tasks.detection.recipes import QUICK, Augmentation, build_mask_baseline_recipe
from spatialcontext.training.experiment import prepare_experiment
from spatialcontext.training.loop import create_device_context, sample_batch
from spatialcontext.workflows.evaluated_model import load_evaluated_model, resolve_evaluated_model

pytestmark = pytest.mark.slow
QUERIES = {"num_queries": 6, "train_num_points": 64}


def build_segformer():
    config = tf.SegformerConfig(
        depths=[1] * 4, hidden_sizes=[8] * 4, num_attention_heads=[1] * 4, sr_ratios=[1] * 4, decoder_hidden_size=8
    )
    return tf.SegformerForSemanticSegmentation(config)


def build_mask2former():
    backbone = tf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4])
    sizes = dict.fromkeys(
        ["feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"], 32
    )
    config = tf.Mask2FormerConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=2, **sizes, **QUERIES)
    return tf.Mask2FormerForUniversalSegmentation(config)


def build_eomt():
    config = tf.EomtConfig(
        **tiny.TOWER | {"num_hidden_layers": 3}, image_size=48, patch_size=8, num_blocks=1, **QUERIES
    )
    return tf.EomtForUniversalSegmentation(config)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("segmenters")
    builders = {"segformer": build_segformer, "mask2former": build_mask2former, "eomt": build_eomt}
    for name, build in builders.items():
        build().save_pretrained(directory / name)
    return {name: str(directory / name) for name in builders}


def build_module(phantom, checkpoint, directory):
    experiment = prepare_experiment(
        phantom, load_annotated_dataset(phantom), TrainDetectorOptions(folds=2), directory, None
    )
    recipe = build_mask_baseline_recipe(checkpoint, QUICK).replace_fields(size=(64, 96), augmentation=Augmentation())
    job = experiment.create_job(0, 0, create_device_context(), None)
    return MaskBaselineLearner(experiment, recipe).build_training_module(job, job.training_frames, verbose=False)


def test_study_scores_their_masks(tmp_path, phantom, detector_options, checkpoints):
    options = detector_options | {"only_folds": [0], "max_steps": 3, "strengths": [3], "unrelated_init": True}
    results = study_detector(phantom, tmp_path, systems=["gsp"], baselines=list(checkpoints.values()), **options)
    for name in checkpoints:
        assert results["systems"][name]["miou"] is not None
        result = Run(tmp_path / "runs" / f"baseline-{name}-seed-0").read_result(0)
        assert result.predictions or name == "segformer"  # After three steps, it may predict only background.
        assert all(entry["segmentation"]["size"] == [60, 100] for entry in result.predictions)
    assert {comparison["a"] for comparison in results["comparisons"]} == set(checkpoints)


def test_baseline_trained_alone_is_not_named_after_our_model(tmp_path, phantom, checkpoints):
    options = {"init": checkpoints["eomt"], "overrides": ['family="segmentation"'], "max_steps": 1}
    train_detector(phantom, tmp_path, folds=2, fold=0, **options)
    assert "GSP-DAB-DETR" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["detr", "segformer", "eomt"])
def test_evaluate_reproduces_the_scores_of_a_baseline_fold(tmp_path, phantom, models, checkpoints, name):
    family = "auto" if name == "detr" else "segmentation"
    options = {"init": (models | checkpoints)[name], "overrides": [f'family="{family}"'], "max_steps": 1}
    options["learning_rate"] = 1e-9  # After a real step, the semantic model predicts only background.
    expected = train_detector(phantom, tmp_path / "run", folds=2, fold=0, size=(64, 64), **options)
    with pytest.raises(LeakageError, match="was trained on"):
        evaluate(phantom, tmp_path / "run", other_cases=True)

    dataset = load_annotated_dataset(phantom)
    dataset.frames = [frame for frame in dataset.frames if frame.video in Run(tmp_path / "run").folds[0]]
    scores = evaluate(dataset, tmp_path / "run", out=tmp_path / "report")
    assert scores["per_class"] == expected["per_class"]
    assert scores["changes"]["map_50"]["change"] == pytest.approx(0)
    assert "GSP-DAB-DETR" not in (tmp_path / "report" / "report.html").read_text()

    model = load_evaluated_model(resolve_evaluated_model(tmp_path / "run"), "cpu")
    confidences = np.concatenate([findings.scores for findings in model.predict_dataset(dataset)])
    stored_confidences = [entry["score"] for entry in Run(tmp_path / "run").read_result(0).predictions]
    assert stored_confidences
    assert sorted(confidences) == pytest.approx(sorted(stored_confidences), abs=1e-4)


def test_evaluate_needs_one_checkpoint_of_a_baseline(tmp_path, phantom, other_hospital, checkpoints):
    options = {"init": checkpoints["eomt"], "overrides": ['family="segmentation"'], "max_steps": 1}
    train_detector(phantom, tmp_path, folds=2, final=False, **options)
    with pytest.raises(CheckpointError, match=r"takes one checkpoint.*fold-0"):
        evaluate(other_hospital, tmp_path, other_cases=True)
    scores = evaluate(other_hospital, tmp_path / "fold-1", other_cases=True)
    assert list(scores["thresholds"]) == list(scores["per_class"])


def test_segmentation_model_is_refused_as_a_box_baseline(tmp_path, phantom, checkpoints):
    with pytest.raises(CheckpointError, match="is a segmentation model"):
        train_detector(phantom, tmp_path, init=checkpoints["eomt"], overrides=['family="auto"'])


@pytest.mark.parametrize("name", ["segformer", "mask2former", "eomt"])
def test_encoder_is_partly_frozen_and_has_a_lower_learning_rate(tmp_path, phantom, checkpoints, name):
    module = build_module(phantom, checkpoints[name], tmp_path)
    assert {parameter.requires_grad for parameter in module.model.parameters()} == {True, False}
    learning_rates = [group["lr"] for group in module.get_parameter_groups()]
    assert min(learning_rates) < max(learning_rates) == module.recipe.learning_rate


def test_instance_targets_are_the_annotated_masks(tmp_path, phantom, checkpoints):
    module = build_module(phantom, checkpoints["mask2former"], tmp_path)
    frames, augmentations = module.choose_samples(sample_batch(0, len(module.data.frames), 4, 0))
    targets = module.build_targets(frames, augmentations)
    for frame, instance_masks, labels in zip(frames, *targets.values(), strict=True):
        assert labels.tolist() == frame.ground_truth.labels.tolist()
        expected_areas = [mask.mean() for mask in frame.ground_truth.masks]
        assert instance_masks.mean((1, 2)).tolist() == pytest.approx(expected_areas, abs=0.004)


def test_semantic_output_becomes_scored_instances():
    logits = torch.zeros(1, 4, 10, 20)
    logits[0, 0] = 1
    logits[0, 2, :5, :5] = logits[0, 2, 7:, 15:] = 9
    findings = decode_semantic_logits(logits[0], (100, 200), ["a", "b", "c"], [])
    assert findings.labels.tolist() == [1, 1]
    assert findings.boxes == pytest.approx(np.array([[0, 0, 50, 50], [150, 70, 200, 100]]), abs=5)
    assert findings.scores.min() > 0.85


def test_data_without_masks_is_refused_before_training(tmp_path, phantom, detector_options, checkpoints):
    content = tiny.read_json(phantom)
    for annotation in content["annotations"]:
        del annotation["segmentation"]
    (tmp_path / "images").symlink_to(phantom.parent / "images")
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    options = detector_options | {"overrides": (*tiny.SMALL_HEAD, "outliner=null"), "systems": ["gsp"]}
    with pytest.raises(DataError, match="only boxes"):
        study_detector(tmp_path / "boxes.json", tmp_path / "out", baselines=[checkpoints["eomt"]], **options)
    assert not list(tmp_path.glob("out/runs/*/fold-0"))
