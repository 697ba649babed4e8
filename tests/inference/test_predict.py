"""The predictors, and `predict` on images."""

import json
import os
import shutil
import signal
from itertools import count

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image
from scipy.special import expit, logit

from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext import Findings, evaluate, load_predictor, predict
from spatialcontext.errors import CheckpointError, DataError, LeakageError, OptionError, OutputConflictError
from spatialcontext.inference.backends import CPU_BATCH_SIZE, RuntimeConfig
from spatialcontext.inference.detector import NO_SCORE_SHIFTS, DetectionPredictor, fuse_ensemble
from spatialcontext.models.gsp.image_processing_gsp import GSPImageProcessor


@pytest.fixture
def image_path(phantom):
    return min(phantom.parent.glob("images/*"))


@pytest.fixture(scope="module")
def unthresholded_output(tmp_path_factory, detector_run, phantom):
    directory = tmp_path_factory.mktemp("unthresholded")
    predict(detector_run / "fold-0", phantom.parent, directory, threshold=0, draw=False)
    return directory


def read_entries(directory):
    return tiny.read_json(directory / "predictions.json")


def list_shapes(entries):
    return sorted(
        (entry["file_name"], entry["category"], entry["bbox"], entry["segmentation"]["counts"]) for entry in entries
    )


@pytest.mark.slow
def test_predictions_match_cross_validation(unthresholded_output, detector_run, phantom):
    held_out = {entry["file_name"] for entry in tiny.read_json(detector_run / "records" / "fold-0.json")["predictions"]}
    expected = [entry for entry in read_entries(detector_run) if entry["file_name"] in held_out]
    actual = [entry for entry in read_entries(unthresholded_output) if entry["file_name"] in held_out]
    assert list_shapes(actual) == list_shapes(expected)
    expected_scores = sorted(entry["score"] for entry in expected)
    assert sorted(entry["score"] for entry in actual) == pytest.approx(expected_scores, abs=1e-3)
    metrics = evaluate(phantom, actual, folds=detector_run / "folds.json")["per_fold"]["0"]
    assert metrics["map"] == pytest.approx(
        tiny.read_json(detector_run / "metrics.json")["per_fold"]["0"]["map"], abs=1e-6
    )


@pytest.mark.slow
def test_training_frames_cannot_be_evaluated(unthresholded_output, phantom):
    with pytest.raises(LeakageError, match="15"):
        evaluate(phantom, unthresholded_output)


@pytest.mark.slow
def test_checkpoint_thresholds_apply(tmp_path, unthresholded_output, detector_run, phantom):
    predict(detector_run / "fold-0", phantom.parent, tmp_path)
    thresholds = tiny.read_json(detector_run / "fold-0" / "config.json")["thresholds"]
    entries = read_entries(unthresholded_output)
    expected = [entry for entry in entries if entry["score"] >= thresholds[entry["category_id"] - 1]]
    assert read_entries(tmp_path) == expected
    file_name = expected[0]["file_name"]
    drawing = np.asarray(Image.open(tmp_path / "images" / f"{file_name}.jpg"), int)
    assert np.abs(drawing - np.asarray(Image.open(phantom.parent / file_name))).max() > 80
    with pytest.raises(OutputConflictError):
        predict(detector_run, phantom.parent, tmp_path)


def test_score_shifts_apply_once(detector_run, image_path):
    checkpoint = detector_run / "final"
    runtime = RuntimeConfig(torch.device("cpu"), force_float32=True)
    unshifted = DetectionPredictor([checkpoint], runtime, NO_SCORE_SHIFTS)(image_path, 0)
    shifted = DetectionPredictor([checkpoint], runtime)(image_path, 0)
    shifts = tiny.read_json(checkpoint / "config.json")["score_shifts"]
    assert any(shifts)
    label = shifted.labels[0]
    expected = expit(logit(unshifted.scores[unshifted.labels == label].max()) + shifts[label])
    assert shifted.scores[0] == pytest.approx(expected, abs=1e-6)


def test_predictor_matches_image_processor(detector_run, image_path):
    model = GSPDabDetrForObjectDetection.from_pretrained(detector_run / "final")
    processor = GSPImageProcessor.from_pretrained(detector_run / "final")
    image = Image.open(image_path)
    with torch.no_grad():
        outputs = model(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, 0.05, [image.size[::-1]])
    actual = load_predictor(detector_run, exact=True)(image, 0.05)
    assert len(actual) > 0
    assert actual.labels.tolist() == expected["labels"].tolist()
    assert actual.scores == pytest.approx(expected["scores"].numpy(), abs=1e-4)
    assert actual.boxes == pytest.approx(expected["boxes"].numpy(), abs=0.01)


def test_boxes_scale_with_each_image_despite_a_broken_file(tmp_path, detector_run):
    source = tmp_path / "source"
    tiny.write_image(source / "wide.png", (854, 480))
    tiny.write_image(source / "square.png", (640, 512))
    (source / "broken.jpg").write_text("not an image")
    with pytest.raises(DataError, match=r"broken\.jpg"):
        predict(detector_run, source, tmp_path / "all", threshold=0, draw=False)
    predict(detector_run, source / "square.png", tmp_path / "single", threshold=0, draw=False)
    entries = read_entries(tmp_path / "all")
    assert {entry["file_name"] for entry in entries} == {"wide.png", "square.png"}
    boxes = [entry["bbox"] for entry in entries if entry["file_name"] == "square.png"]
    assert boxes == [entry["bbox"] for entry in read_entries(tmp_path / "single")]
    assert 200 < max(left + width for left, _, width, _ in boxes) <= 640.01


def test_run_resolves_to_final_model(detector_run, image_path):
    expected = load_predictor(detector_run / "final")(image_path, 0).scores
    assert np.array_equal(load_predictor(detector_run)(image_path, 0).scores, expected)


def test_run_without_final_model_is_an_ensemble(tmp_path, detector_run, image_path):
    run = shutil.copytree(detector_run, tmp_path / "run")
    shutil.rmtree(run / "final")
    ensemble = load_predictor(run)
    assert len(ensemble.backends) == 2
    assert ensemble(image_path, 0).masks[0].shape == (60, 100)


def test_run_without_checkpoint_is_refused(tmp_path, detector_run):
    run = shutil.copytree(detector_run, tmp_path / "run", ignore=shutil.ignore_patterns("fold-*", "final"))
    with pytest.raises(CheckpointError, match="no finished checkpoint"):
        load_predictor(run)


def test_fuse_ensemble():
    first = tiny.build_findings([[0, 0, 10, 10], [50, 50, 60, 60]], [0, 0], [0.6, 0.4])
    fused = fuse_ensemble([first, tiny.build_findings([[0, 0, 12, 10]], [0], [0.6])])
    assert fused.boxes.tolist() == [[0, 0, 11, 10], [50, 50, 60, 60]]
    assert fused.scores == pytest.approx([0.6, 0.2])


def test_presence_predictor_takes_a_list(classifier_run, image_path):
    predictor = load_predictor(classifier_run)
    left, right = predictor([image_path] * 2, "ligament", point=[(5, 55), (95, 5)], threshold=0)
    assert type(left) is Findings
    assert "bottom-left" in left.prompt
    assert "top-right" in right.prompt
    assert left.present == ["triangle", "vessel"]
    with pytest.raises(OptionError, match="2 images"):
        predictor([image_path] * 2, "ligament", point=[(5, 55)])


@pytest.mark.slow
def test_presence_context_from_detector(tmp_path, classifier_run, detector_run, phantom, cli):
    code, _, _ = cli("predict", classifier_run, phantom.parent, "--context", detector_run, "--out", tmp_path)
    assert code == 0
    entries = [entry for entry in read_entries(tmp_path) if entry["primary"]]
    assert {len(entry["probabilities"]) for entry in entries} == {2}
    assert {entry["primary"] for entry in entries} <= {"ligament", "triangle"}


@pytest.mark.parametrize("is_directory", [False, True])
def test_presence_context_from_mask(tmp_path, classifier_run, image_path, is_directory):
    mask = Image.new("L", (100, 60))
    mask.paste(255, (0, 45, 20, 60))
    mask_path = tmp_path / f"{image_path.stem}.png"
    mask.save(mask_path)
    mask_option = tmp_path if is_directory else mask_path
    predict(classifier_run, image_path, tmp_path / "output", organ="ligament", mask=mask_option)
    assert read_entries(tmp_path / "output")[0]["prompt"].startswith("The ligament is in the bottom-left")


def test_presence_requires_context(tmp_path, classifier_run, image_path):
    with pytest.raises(OptionError, match="--context"):
        predict(classifier_run, image_path, tmp_path)


@pytest.mark.slow
def test_transformers_pipeline_matches_predictor(python, detector_run, phantom):
    images = sorted(phantom.parent.glob("images/*"))[::4]
    code = """
import json, transformers as tf
print(json.dumps(tf.pipeline("object-detection", sys.argv[1], trust_remote_code=True)(sys.argv[2:])))
"""
    results = json.loads(python(code, detector_run / "final", *images))
    predictions = load_predictor(detector_run, exact=True)(images)
    assert sum(map(len, predictions)) > len(images)
    for entries, expected in zip(results, predictions, strict=True):
        assert [entry["label"] for entry in entries] == expected.names
        boxes = np.reshape([list(entry["box"].values()) for entry in entries], (-1, 4))
        assert boxes == pytest.approx(expected.boxes, abs=1.01)


def test_sigint_keeps_finished_results(tmp_path, detector_run, phantom, monkeypatch):
    call_indices = count()
    run_backends = DetectionPredictor.run_backends

    def interrupt_third_call(*arguments):
        if next(call_indices) == 2:
            os.kill(os.getpid(), signal.SIGINT)
        return run_backends(*arguments)

    monkeypatch.setattr(DetectionPredictor, "run_backends", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        predict(detector_run, phantom.parent, tmp_path, threshold=0)
    finished_count = 2 * CPU_BATCH_SIZE + 1
    assert {entry["image_id"] for entry in read_entries(tmp_path)} == set(range(1, finished_count + 1))
    assert len(list(tmp_path.rglob("*.jpg"))) == finished_count


@pytest.mark.slow
def test_trainer_checkpoint_with_new_class_predicts(tmp_path, detector_run, image_path):
    id2label = dict(enumerate(["ligament", "triangle", "vessel", "nerve"]))
    checkpoint = detector_run / "final"
    model = GSPDabDetrForObjectDetection.from_pretrained(checkpoint, id2label=id2label, ignore_mismatched_sizes=True)
    processor = GSPImageProcessor.from_pretrained(checkpoint)
    labels = [{"class_labels": torch.tensor([3]), "boxes": torch.tensor([[0.5, 0.5, 0.3, 0.3]])}]
    batch = {**processor(Image.open(image_path), return_tensors="pt"), "labels": labels}
    arguments = tf.TrainingArguments(tmp_path / "trainer", max_steps=40, learning_rate=3e-3, report_to=[], use_cpu=True)
    trainer = tf.Trainer(model, arguments, data_collator=lambda _: batch, train_dataset=[0], processing_class=processor)
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    predict(tmp_path / "tuned", image_path, tmp_path / "output", threshold=0)
    top_entry = read_entries(tmp_path / "output")[0]
    assert (top_entry["category"], top_entry["category_id"]) == ("nerve", 3)
    assert top_entry["bbox"] == pytest.approx([35, 21, 30, 18], abs=8)
