"""`tests/formats/2` was saved by version 0.4.0, and must never be regenerated."""

import shutil

import pytest
import tiny
from PIL import Image
from saved_formats import FORMATS_DIRECTORY, make_probe_image, restore_format_2, summarize_detections

from spatialcontext import compare, load_predictor, make_phantom, predict, train_detector
from spatialcontext.files import write_json

EXPECTED = tiny.read_json(FORMATS_DIRECTORY / "2" / "outputs.json")
PRINT_BEST_SCORE = """
from transformers import pipeline
print(pipeline("object-detection", sys.argv[1], trust_remote_code=True)(sys.argv[2], threshold=0)[0]["score"])
"""


@pytest.mark.parametrize("views", [True, False])
@pytest.mark.parametrize("name", ["run", "int8", "instances"])
def test_detector_outputs(tmp_path, name, views):
    predictor = load_predictor(restore_format_2(name, tmp_path / name), exact=True, screen=False, views=views)
    summary = summarize_detections(predictor(make_probe_image(), 0))
    for key, values in EXPECTED[name if views else f"{name}_single_pass"].items():
        assert summary[key] == pytest.approx(values, abs=1e-3)


@pytest.mark.slow
def test_int8_statistics_load(tmp_path):
    predictor = load_predictor(restore_format_2("int8", tmp_path / "int8"), screen=False)
    assert predictor.precision.startswith("int8")
    assert predictor(make_probe_image(), 0).scores == pytest.approx(EXPECTED["int8"]["scores"], abs=0.03)


def test_frame_label_outputs(tmp_path):
    predictor = load_predictor(restore_format_2("frame_labels", tmp_path / "model"), exact=True)
    assert predictor(make_probe_image()).probabilities == pytest.approx(EXPECTED["frame_labels"], abs=1e-4)


def test_classifier_outputs(tmp_path):
    predictor = load_predictor(restore_format_2("classifier", tmp_path / "model"), exact=True)
    result = predictor(make_probe_image(), "ligament", point=(20, 20))
    assert result.probabilities == pytest.approx(EXPECTED["classifier"], abs=1e-4)


def test_run_scores():
    run = FORMATS_DIRECTORY / "2" / "run"
    scores = next(iter(compare(run, run)["systems"].values()))
    assert tiny.contains_scores(scores["per_fold"], tiny.read_json(run / "metrics.json")["per_fold"])


@pytest.fixture
def resume_run(tmp_path, models, monkeypatch):
    """Return a function that trains fold 1 of the saved run again, and returns the metrics."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(models["dino"], "m/dino")
    run = restore_format_2("run", tmp_path / "run")
    (run / "records" / "fold-1.json").unlink()
    shutil.rmtree(run / "fold-1")
    data = make_phantom(tmp_path / "phantom", videos=4, frames=6, size=(100, 60))

    def train_fold(epochs=25, **stored_overrides):
        settings = tiny.read_json(run / "settings.json")
        settings["recipe"]["epochs"] = epochs
        settings["recipe"]["model"] |= stored_overrides
        write_json(run / "settings.json", settings)
        return train_detector(data, run, folds=2, resume=True)

    return train_fold


@pytest.mark.slow
def test_run_resumes(resume_run):
    metrics = resume_run()
    assert metrics["complete"]
    expected = tiny.read_json(FORMATS_DIRECTORY / "2" / "run" / "metrics.json")["per_fold"]["0"]
    assert tiny.contains_scores(metrics["per_fold"]["0"], expected)


@pytest.mark.slow
def test_saved_code_runs_after_finalization(tmp_path, python, resume_run):
    checkpoint = tmp_path / "run" / "final"
    shutil.copytree(FORMATS_DIRECTORY / "2" / "detector_code", checkpoint, dirs_exist_ok=True)
    resume_run(epochs=1)
    Image.fromarray(make_probe_image()).save(tmp_path / "probe.png")
    score = float(python(PRINT_BEST_SCORE, checkpoint, tmp_path / "probe.png"))
    assert score == pytest.approx(load_predictor(checkpoint, exact=True)(make_probe_image(), 0).scores[0], abs=1e-4)


@pytest.mark.slow
def test_traced_classes_override_resumes(tmp_path, resume_run):
    assert resume_run(epochs=1, traced_classes=[1])["complete"]
    config = tiny.read_json(tmp_path / "run" / "fold-1" / "config.json")
    assert [limit == 1 for limit in config["max_instances"]] == [False, True, False]
    assert config["mask_box_weights"] == [0, 1, 0]
    assert config["mask_score_weights"] == [0, 1, 0]


@pytest.mark.slow
def test_predict_output_resumes(tmp_path):
    run = restore_format_2("run", tmp_path / "run")
    directory = restore_format_2("predict", tmp_path / "predict")
    finished = directory / "output" / "first" / "predictions.jsonl"
    modification_time = finished.stat().st_mtime_ns
    counts = predict(run, directory / "recordings", directory / "output", draw=False, resume=True)
    assert counts["recordings"] == 3
    assert finished.stat().st_mtime_ns == modification_time
