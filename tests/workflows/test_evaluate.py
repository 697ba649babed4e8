import json
import shutil

import pytest
import tiny
from saved_formats import restore_format_2

from spatialcontext import LeakageError, Refusal, evaluate, predict, train_detector
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.files import write_json
from spatialcontext.runs.directory import Run


def copy_with_class_names(tmp_path, data, names):
    """Copy `data` with these class names, and with category ids in the reverse order."""
    content = tiny.read_json(data)
    content["categories"] = [
        {"id": 10 - category["id"], "name": name} for category, name in zip(content["categories"], names, strict=True)
    ]
    for annotation in content["annotations"]:
        annotation["category_id"] = 10 - annotation["category_id"]
    directory = shutil.copytree(data.parent, tmp_path / "renamed")
    write_json(directory / data.name, content)
    return directory / data.name


@pytest.mark.slow
def test_model_scores_equal_results_scores(tmp_path, detector_run, other_hospital, cli):
    predict(detector_run, other_hospital.parent, tmp_path / "predictions", threshold=0, draw=False)
    expected = evaluate(other_hospital, tmp_path / "predictions")
    data = copy_with_class_names(tmp_path, other_hospital, [" LIGAMENT", "Tri angle", "Gefäß"])
    options = ["--classes", "gefäß=vessel", "--other-cases", "--json", "--out", tmp_path / "output"]
    code, stdout, _ = cli("evaluate", data, detector_run, *options)
    assert code == 0
    scores = json.loads(stdout)
    assert scores["map_50"] == pytest.approx(expected["map_50"])
    assert scores["map_50"] > 0.1
    assert scores["held_out"]
    low, high = scores["intervals"]["map_50"]
    assert low < scores["map_50"] < high
    change = scores["changes"]["map_50"]
    assert change["change"] == pytest.approx(scores["map_50"] - tiny.read_json(detector_run / "metrics.json")["map_50"])
    assert "dice" in scores["changes"]
    assert change["interval"][1] - change["interval"][0] > high - low
    assert "Change from cross-validation" in (tmp_path / "output" / "report.html").read_text()
    assert "data:image/jpeg" in (tmp_path / "output" / "gallery.html").read_text()


@pytest.mark.slow
def test_dice_without_thresholds_is_not_compared(tmp_path, other_hospital):
    scores = evaluate(other_hospital, restore_format_2("run", tmp_path / "run"), other_cases=True)
    assert "mask_map" in scores["changes"]
    assert "dice" not in scores["changes"]


@pytest.mark.slow
def test_precision_uses_checkpoint_thresholds(tmp_path, detector_run, other_hospital):
    scores = evaluate(other_hospital, detector_run / "fold-0", other_cases=True)["per_class"]["ligament"]
    predict(detector_run / "fold-0", other_hospital.parent, tmp_path / "output", draw=False)
    predictions = tiny.read_json(tmp_path / "output" / "predictions.json")
    predicted_count = sum(entry["category"] == "ligament" for entry in predictions)
    target_count = sum(entry["category_id"] == 1 for entry in tiny.read_json(other_hospital)["annotations"])
    assert scores["sensitivity"] > 0
    assert scores["sensitivity"] * target_count == pytest.approx(scores["precision"] * predicted_count)


@pytest.mark.slow
@pytest.mark.parametrize("other_cases", [False, True])
def test_single_fold_thresholds_are_held_out(tmp_path, phantom, detector_run, detector_options, other_cases):
    shutil.copytree(detector_run, tmp_path / "run", ignore=shutil.ignore_patterns("fold-1*", "final*"))
    options = detector_options | {"epochs": 25, "learning_rate": 4e-3, "fold": 0, "resume": True}
    expected = train_detector(phantom, tmp_path / "run", **options)
    dataset = load_annotated_dataset(phantom)
    dataset.frames = [frame for frame in dataset.frames if frame.video in Run(tmp_path / "run").folds[0]]
    scores = evaluate(dataset, tmp_path / "run", other_cases=other_cases)
    assert scores["precision"] == pytest.approx(expected["precision"])
    assert scores["sensitivity"] == pytest.approx(expected["sensitivity"])
    assert scores["sensitivity"] > 0
    assert any("other half" in note for note in scores["notes"])


def test_unmatched_classes_are_reported(tmp_path, detector_run, other_hospital, cli):
    data = copy_with_class_names(tmp_path, other_hospital, ["ligament", "triangle", "artery"])
    code, stdout, stderr = cli("evaluate", data, detector_run, "--other-cases")
    assert code == 0
    assert "artery" not in stdout
    assert "data has them: artery" in stderr
    assert "model has them: vessel" in stderr
    with pytest.raises(Refusal, match="vein"):
        evaluate(data, detector_run, classes=["artery=vein"])


def test_training_frames_are_refused(phantom, detector_run, classifier_run):
    for model in (detector_run, detector_run / "fold-0", classifier_run):
        with pytest.raises(LeakageError):
            evaluate(phantom, model, other_cases=True)


def test_classifier_scores(classifier_run, other_hospital):
    scores = evaluate(other_hospital, classifier_run, other_cases=True)
    cross_validated = tiny.read_json(classifier_run / "metrics.json")["map"]
    assert scores["changes"]["map"]["change"] == pytest.approx(scores["map"] - cross_validated)


def test_permuted_category_ids(other_hospital):
    annotations = tiny.read_json(other_hospital)["annotations"]
    results = [entry | {"category_id": entry["category_id"] % 3 + 1, "score": 0.9} for entry in annotations]
    mapping = ["vessel=1", "ligament=2", "triangle=3"]
    with pytest.raises(Refusal, match=" ".join(mapping)):
        evaluate(other_hospital, results)
    assert evaluate(other_hospital, results, classes=mapping)["map"] == pytest.approx(1)


def test_equal_case_ids_are_refused(detector_run, other_hospital):
    with pytest.raises(LeakageError, match="--other-cases"):
        evaluate(other_hospital, detector_run)


@pytest.mark.slow
def test_copied_checkpoint_is_not_held_out(tmp_path, detector_run, other_hospital):
    checkpoint = shutil.copytree(detector_run / "final", tmp_path / "copy")
    assert not evaluate(other_hospital, checkpoint, out=tmp_path / "output")["held_out"]
    assert "never trained on" not in (tmp_path / "output" / "report.html").read_text()


@pytest.mark.parametrize("other_cases", [False, True])
def test_results_are_held_out_only_if_stated(other_hospital, other_cases):
    results = [annotation | {"score": 0.9} for annotation in tiny.read_json(other_hospital)["annotations"]]
    assert evaluate(other_hospital, results, other_cases=other_cases)["held_out"] == other_cases


def test_data_warnings_are_reported(tmp_path, capsys):
    data = tiny.write_coco(tmp_path, {"a.png": (1, [(1, [5, 5, 20, 20]), (2, [5, 5, 0, 20])])})
    notes = " ".join(evaluate(data, [])["notes"])
    assert "1 warning(s)" in notes
    assert "a.png" not in notes
    assert "a.png" in capsys.readouterr().err
