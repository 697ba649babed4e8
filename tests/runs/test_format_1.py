"""`tests/formats/1` was saved by a release of format 1, and must never be regenerated."""

import shutil

import pytest
import tiny
from saved_formats import FORMATS_DIRECTORY, make_format_1_image, restore_format_1

from spatialcontext import OutputConflictError, compare, load_predictor, make_phantom, train_detector
from spatialcontext.files import write_json

RUN = FORMATS_DIRECTORY / "1" / "run"
EXPECTED = tiny.read_json(FORMATS_DIRECTORY / "1" / "outputs.json")


@pytest.fixture
def run_data(tmp_path):
    return make_phantom(tmp_path / "phantom", videos=4, frames=6, size=(100, 60))


def copy_unfinished_run(directory, **recipe_fields):
    """Copy the saved run without the result of fold 1."""
    shutil.copytree(RUN, directory)
    (directory / "records" / "fold-1.json").unlink()
    settings = tiny.read_json(directory / "settings.json")
    settings["recipe"] |= recipe_fields
    write_json(directory / "settings.json", settings)
    return directory


@pytest.mark.parametrize("name", ["paper", "quick"])
def test_detector_outputs(tmp_path, name):
    predictor = load_predictor(restore_format_1(name, tmp_path / name), exact=True)
    detections = predictor(make_format_1_image(), 0)
    summary = [*detections.scores[:3].tolist(), *(detections.boxes.mean(0) / 100).tolist()]
    assert summary == pytest.approx(EXPECTED[name], abs=1e-3)


def test_classifier_outputs(tmp_path):
    predictor = load_predictor(restore_format_1("classifier", tmp_path / "model"), exact=True)
    result = predictor(make_format_1_image(), "ligament", point=(20, 20))
    assert list(result.probabilities.values()) == pytest.approx(EXPECTED["classifier"], abs=1e-3)


def test_run_scores():
    scores = next(iter(compare(RUN, RUN)["systems"].values()))
    assert tiny.contains_scores(scores["per_fold"], tiny.read_json(RUN / "metrics.json")["per_fold"])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"recipe": "quick", "epochs": 1, "overrides": tiny.SMALL_HEAD}])
def test_run_resumes_with_stored_recipe(tmp_path, run_data, models, options):
    run = copy_unfinished_run(tmp_path / "run", init=models["dino"], epochs=1)
    settings = (run / "settings.json").read_bytes()
    metrics = train_detector(run_data, run, folds=2, fold=1, resume=True, **options)
    config = tiny.read_json(run / "fold-1" / "config.json")
    assert config["local_attention"]
    assert not config["outlines"]
    assert config["close_up"] is None
    assert tiny.contains_scores(metrics["per_fold"]["0"], tiny.read_json(RUN / "metrics.json")["per_fold"]["0"])
    assert metrics["complete"]
    assert (run / "settings.json").read_bytes() == settings


def test_changed_override_is_refused(tmp_path, run_data, models):
    run = copy_unfinished_run(tmp_path / "run", init=models["dino"])
    with pytest.raises(OutputConflictError, match="hidden_size"):
        train_detector(run_data, run, folds=2, resume=True, overrides=["model.hidden_size=64"])


@pytest.mark.slow
def test_multi_scale_run_resumes(tmp_path, run_data, models):
    model = {"hidden_size": 32, "encoder_layers": 0, "decoder_layers": 2, "proposal_upscale": 2}
    recipe_fields = {"name": "strong", "init": models["dino"], "epochs": 1, "views": [1.2, 1.45], "model": model}
    run = copy_unfinished_run(tmp_path / "run", **recipe_fields)
    train_detector(run_data, run, folds=2, fold=1, resume=True)
    config = tiny.read_json(run / "fold-1" / "config.json")
    assert config["extra_views"] == [1.2, 1.45]
    assert config["merge_duplicates"]
    assert "1, 1.2, 1.45" in (run / "fold-1" / "README.md").read_text()
