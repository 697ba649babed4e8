import csv
import json
import re
import shutil

import numpy as np
import pytest
import tiny
from sklearn.metrics import average_precision_score, balanced_accuracy_score, cohen_kappa_score
from videos import write_video

from spatialcontext import evaluate, export, load_predictor, predict, train_classifier
from spatialcontext.errors import CheckpointError, LeakageError, OptionError
from spatialcontext.files import write_json
from spatialcontext.hub.cards import MODEL_ID_PLACEHOLDER
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.metrics.thresholds import calibrate_scores
from spatialcontext.runs.directory import Run
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.frame_labels.evaluator import compute_agreement

LABELS = ["Vessel seen", "on the left"]
ADAMW_FIELDS = {
    "batch_size": 128,
    "learning_rate": 0.03,
    "weight_decay": 0.0,
    "clip": 0.0,
    "decay": "cosine",
    "warmup": 0.0,
    "optimizer": "adamw",
}


@pytest.fixture
def metrics(label_run):
    return tiny.read_json(label_run / "metrics.json")


@pytest.fixture
def image_paths(phantom):
    return sorted(phantom.parent.glob("images/*"))


def test_run_uses_detector_folds(label_run, detector_run, metrics):
    assert Run(label_run).folds == Run(detector_run).folds
    assert metrics["held_out"]


def test_controls_are_scored(metrics):
    assert set(metrics["controls"]) == {"prevalence", "image only", "outlines only"}
    assert metrics["controls"]["prevalence"]["map"] == pytest.approx(metrics["prevalence"])
    assert metrics["controls"]["prevalence"]["balanced_accuracy"] == 0.5
    assert metrics["map"] > metrics["prevalence"]


def test_metrics_match_sklearn(label_run, metrics):
    run = Run(label_run)
    targets = {frame.name: frame.presence[1] for frame in run.read_dataset().frames}
    entries = run.read_result(0).predictions
    expected = average_precision_score(
        [targets[entry["file_name"]] for entry in entries], [entry["scores"][LABELS[1]] for entry in entries]
    )
    assert list(metrics["per_class"]) == LABELS
    assert metrics["per_fold"]["0"]["per_class"][LABELS[1]]["ap"] == pytest.approx(expected)
    lower, upper = metrics["intervals"]["map"]
    assert lower < metrics["map"] < upper
    assert None not in metrics["intervals"]["balanced_accuracy"]


@pytest.mark.parametrize("text", ["Rater with rater", "not for clinical decisions", "detector&#39;s masks"])
def test_report_sections(label_run, text):
    assert text in (label_run / "report.html").read_text()


@pytest.mark.parametrize("split_name", ["fold-0", "fold-1", "final"])
def test_checkpoint_includes_fold_detector(label_run, detector_run, split_name):
    expected = (detector_run / split_name / "model.safetensors").read_bytes()
    assert (label_run / split_name / "context" / "model.safetensors").read_bytes() == expected


def test_stored_scores_match_predictor(label_run, phantom):
    predictor = load_predictor(label_run / "fold-0")
    for entry in Run(label_run).read_result(0).predictions[:5]:
        expected = {
            name: calibrate_scores(entry["scores"][name], calibration)
            for name, calibration in zip(LABELS, predictor.config.calibration, strict=True)
        }
        assert predictor(phantom.parent / entry["file_name"]).probabilities == pytest.approx(expected, abs=0.03)


def test_renamed_videos_are_refused(tmp_path, phantom, label_options):
    content = tiny.read_json(phantom)
    for image in content["images"]:
        image["video_id"] = f"new{image['video_id'] % 3}"
    data = shutil.copytree(phantom.parent, tmp_path / "data")
    write_json(data / phantom.name, content)
    with pytest.raises(LeakageError, match="images/"):
        train_classifier(data, tmp_path / "run", **label_options)
    assert not (tmp_path / "run").exists()


def test_other_folds_are_refused(tmp_path, phantom, label_options, detector_run):
    folds = Run(detector_run).folds
    with pytest.raises(OptionError, match="--folds"):
        train_classifier(phantom, tmp_path / "run", **label_options, folds={0: folds[1], 1: folds[0]})


def test_checkpoint_as_context_is_refused(tmp_path, phantom, label_options, detector_run):
    with pytest.raises(CheckpointError, match="--context"):
        train_classifier(phantom, tmp_path / "run", **label_options | {"context": detector_run / "final"})


@pytest.mark.parametrize(
    ("option", "flag"),
    [
        ({"primary": "vessel"}, "--primary"),
        ({"text_encoder": "bert"}, "--text-encoder"),
        ({"batch_size": 8}, "--batch-size"),
        ({"learning_rate": 0.1}, "--learning-rate"),
        ({"overrides": ("context=null",)}, "--context"),
    ],
)
def test_unused_option_is_refused(tmp_path, phantom, ratings_path, option, flag):
    with pytest.raises(OptionError, match=flag):
        train_classifier(phantom, tmp_path / "run", labels=ratings_path, **option)


@pytest.mark.slow
def test_labels_without_context(tmp_path, phantom, ratings_path, models, image_paths):
    train_classifier(
        phantom, tmp_path, labels=ratings_path, image_encoder=models["clip"], folds=2, fold=0, controls=False
    )
    findings = load_predictor(tmp_path)(image_paths[0])
    assert list(findings.probabilities) == LABELS
    assert len(findings) == 0


@pytest.mark.slow
def test_presence_with_partial_context_run(tmp_path, phantom, label_options, detector_run):
    ignore = shutil.ignore_patterns("final*", "fold-1*", "cache")
    context = shutil.copytree(detector_run, tmp_path / "context", ignore=ignore)
    options = label_options | {"context": context, "labels": None, "controls": False}
    metrics = train_classifier(phantom, tmp_path / "run", **options)
    assert list(metrics["per_class"]) == ["ligament", "triangle", "vessel"]
    assert list(metrics["per_fold"]) == ["0"]
    with pytest.raises(CheckpointError, match="fold-1"):
        train_classifier(phantom, tmp_path / "run", **options, fold=1)


@pytest.mark.slow
def test_context_detector_predicts_each_frame_once(tmp_path, monkeypatch, phantom, label_options, image_paths):
    batch_sizes = []
    run_backends = DetectionPredictor.run_backends

    def record_batch_size(predictor, images):
        batch_sizes.append(len(images))
        return run_backends(predictor, images)

    monkeypatch.setattr(DetectionPredictor, "run_backends", record_batch_size)
    train_classifier(phantom, tmp_path / "run", **label_options, fold=0)
    assert sum(batch_sizes) == len(image_paths)


@pytest.mark.slow
def test_adamw_run_resumes(tmp_path, label_run, phantom, label_options, metrics):
    run = shutil.copytree(label_run, tmp_path / "run")
    for path in run.rglob("settings.json"):
        settings = tiny.read_json(path)
        write_json(path, settings | {"format_version": 2, "recipe": settings["recipe"] | ADAMW_FIELDS})
    shutil.rmtree(run / "fold-1")
    (run / "records" / "fold-1.json").unlink()
    (run / "state" / "fold-1.pt").touch()
    assert train_classifier(phantom, run, resume=True, **label_options)["map"] == pytest.approx(metrics["map"])
    assert not (run / "state" / "fold-1.pt").exists()


@pytest.mark.slow
def test_model_card_snippet(tmp_path, label_run, image_paths, python):
    checkpoint = label_run / "final"
    image = shutil.copy(image_paths[0], tmp_path / "frame.png")
    expected = load_predictor(label_run, exact=True)(image).probabilities
    snippet = re.search(r"```python\n(.*?)```", (checkpoint / "README.md").read_text(), re.S)[1]
    lines = python(snippet.replace(MODEL_ID_PLACEHOLDER, str(checkpoint))).splitlines()[-2:]
    assert [float(line.split()[-1]) for line in lines] == pytest.approx(list(expected.values()), abs=0.011)


@pytest.mark.slow
def test_export_matches_checkpoint(tmp_path, label_run, image_paths):
    expected = load_predictor(label_run, exact=True)(image_paths[0]).probabilities
    export(label_run, tmp_path / "export")
    assert load_predictor(tmp_path / "export")(image_paths[0]).probabilities == pytest.approx(expected, abs=0.01)


def test_video_timeline_and_best_frames(tmp_path, label_run, image_paths):
    video = write_video(tmp_path / "in.mp4", [load_rgb(path) for path in image_paths[:8]], range(0, 8000, 1000))
    output_directory = tmp_path / "out"
    predict(label_run, video, output_directory, min_duration=0)
    records = [json.loads(line) for line in (output_directory / "predictions.jsonl").read_text().splitlines()]
    timeline = (output_directory / "timeline.csv").read_text()
    with (output_directory / "best.csv").open(encoding="utf-8-sig") as file:
        best_rows = {row["label"]: row for row in csv.DictReader(file)}
    for name in LABELS:
        probabilities = [record["presence"]["probabilities"][name] for record in records]
        assert int(best_rows[name]["frame"]) == np.argmax(probabilities)
        assert (output_directory / best_rows[name]["picture"]).is_file()
        assert (name in timeline) == any(name in record["presence"]["present"] for record in records)
    assert any(record["detections"] for record in records)


def test_external_validation_matches_sklearn(tmp_path, label_run, other_hospital):
    checkpoint = shutil.copytree(label_run / "final", tmp_path / "checkpoint")
    predictor = load_predictor(checkpoint)
    names = [image["file_name"] for image in tiny.read_json(other_hospital)["images"]]
    probabilities = [predictor(other_hospital.parent / name).probabilities[LABELS[0]] for name in names]
    threshold = float(np.median(probabilities))  # The fitted threshold accepts every frame, which scores exactly 0.5.
    write_json(
        checkpoint / "config.json", tiny.read_json(checkpoint / "config.json") | {"thresholds": [threshold, 0.5]}
    )
    decisions = [probability >= threshold for probability in probabilities]
    targets = [decision != (index % 4 == 0) for index, decision in enumerate(decisions)]
    rows = [f"{name},{int(target)},0" for name, target in zip(names, targets, strict=True)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,vessel_seen,smoke", *rows]))
    scores = evaluate(other_hospital, checkpoint, labels=tmp_path / "labels.csv", other_cases=True)
    assert list(scores["per_class"]) == ["Vessel seen"]
    assert scores["left_out"] == ["smoke", "on the left"]
    assert scores["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(targets, decisions))
    assert scores["balanced_accuracy"] > 0.7


def test_agreement_matches_cohen_kappa():
    first, second, model = np.random.default_rng(0).random((3, 400)) < np.linspace(0, 1, 400)
    agreement = compute_agreement(np.stack((first, second), 1).astype(float).tolist(), model.tolist())
    assert agreement.among_raters == pytest.approx(cohen_kappa_score([*first, *second], [*second, *first]))
    assert agreement.with_model == pytest.approx(cohen_kappa_score([*first, *second], [*model, *model]))
