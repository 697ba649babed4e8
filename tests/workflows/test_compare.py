import json
import shutil

import pytest
import tiny
from tiny import read_json

from spatialcontext import DataError, LeakageError, OptionError, compare, predict
from spatialcontext.files import write_json


@pytest.fixture
def write_results(tmp_path, phantom):
    """Write the phantom's annotations as a results file, without the images before `first_image_id`."""

    def write_file(name, first_image_id=0):
        annotations = read_json(phantom)["annotations"]
        entries = [entry | {"score": 1} for entry in annotations if entry["image_id"] >= first_image_id]
        write_json(tmp_path / name, entries)
        return tmp_path / name

    return write_file


@pytest.fixture
def perfect(write_results):
    return write_results("perfect.json")


@pytest.fixture
def empty(tmp_path):
    write_json(tmp_path / "empty.json", [])
    return tmp_path / "empty.json"


def test_results_files(cli, phantom, detector_run, empty, perfect):
    arguments = ["compare", empty, perfect, "--data", phantom, "--folds", detector_run / "folds.json"]
    comparison = json.loads(cli(*arguments, "--json")[1])["comparisons"][0]
    assert comparison["interval"] == pytest.approx([1, 1])
    assert comparison["conclusion"] == "better"
    assert comparison["verdict"] in cli(*arguments)[1]


@pytest.mark.slow
def test_run_against_results_file(tmp_path, detector_run, perfect):
    comparison = compare(perfect, detector_run, out=tmp_path / "report")["comparisons"][0]
    assert comparison["difference"] == pytest.approx(read_json(detector_run / "metrics.json")["map_50"] - 1)
    report = (tmp_path / "report" / "report.html").read_text()
    assert "one seed" in report
    # Only a run is known to be held out.
    assert "operation(s), “perfect.json”" in report
    assert "never trained on, “detector”" in report


@pytest.mark.slow
def test_report_shows_errors_and_prior_effect(tmp_path, detector_run):
    control = shutil.copytree(detector_run, tmp_path / "control", ignore=shutil.ignore_patterns("cache"))
    settings = read_json(control / "settings.json")
    settings["recipe"]["prior_strength"] = 0.0
    write_json(control / "settings.json", settings)
    compare(control, detector_run, out=tmp_path / "report")
    report = (tmp_path / "report" / "report.html").read_text()
    assert "made no measurable difference compared with no prior" in report
    assert "not tested" not in report
    gallery = (tmp_path / "report" / "gallery.html").read_text()
    assert gallery.count("image/jpeg") == 2 * (detector_run / "gallery.html").read_text().count("<figcaption>")


@pytest.mark.slow
def test_gallery_of_moved_data(tmp_path, phantom, detector_run, perfect):
    run = shutil.copytree(detector_run, tmp_path / "run", ignore=shutil.ignore_patterns("cache"))
    write_json(run / "settings.json", read_json(run / "settings.json") | {"source": str(tmp_path / "absent.json")})
    compare(run, perfect, out=tmp_path / "without_images")
    gallery = (tmp_path / "without_images" / "gallery.html").read_text()
    assert "missed:" in gallery
    assert "--data" in gallery
    assert "perfect.json made no error" in gallery
    compare(run, perfect, data=phantom, out=tmp_path / "with_images")
    assert "image/jpeg" in (tmp_path / "with_images" / "gallery.html").read_text()


def test_equal_runs(detector_run):
    assert compare(detector_run, detector_run)["comparisons"][0]["conclusion"] == "no_difference"


def test_detections_against_classifier(classifier_run, perfect):
    assert compare(classifier_run, perfect)["systems"]["perfect.json"]["map"] == 1


def test_comma_separated_seeds(detector_run, empty, perfect):
    methods = compare(empty, f"{detector_run},{perfect}")["systems"]
    assert [scores["seeds"] for scores in methods.values()] == [1, 2]


def test_results_files_need_data(empty, perfect):
    with pytest.raises(OptionError, match="--data"):
        compare(empty, perfect)


def test_other_folds_are_refused(tmp_path, detector_run, perfect):
    write_json(tmp_path / "other.json", {0: [1], 1: [2, 3, 4, 5, 6]})
    with pytest.raises(DataError, match="--folds"):
        compare(detector_run, perfect, folds=tmp_path / "other.json")


@pytest.mark.parametrize("duplicate", [".", "predictions.json"])
def test_duplicate_seed_is_refused(detector_run, perfect, duplicate):
    with pytest.raises(DataError, match="seeds"):
        compare(perfect, [detector_run, detector_run / duplicate])


@pytest.mark.slow
def test_training_frames_are_refused(tmp_path, phantom, detector_run):
    predict(detector_run / "fold-0", phantom.parent, tmp_path / "output", threshold=0, draw=False)
    results = shutil.copy(tmp_path / "output" / "predictions.json", tmp_path / "moved.json")
    with pytest.raises(LeakageError):
        compare(detector_run, results)
    comparison = compare(detector_run, results, only_folds=[0])["comparisons"][0]
    assert comparison["difference"] == pytest.approx(0, abs=1e-9)


def test_many_missing_videos_are_refused(detector_run, write_results):
    with pytest.raises(DataError, match="2 of the 6"):
        compare(detector_run, write_results("partial.json", first_image_id=11))


def test_few_missing_videos_are_noted(detector_run, write_results):
    notes = compare(detector_run, write_results("partial.json", first_image_id=6))["notes"]
    assert "1 of the 6" in " ".join(notes)


def test_class_in_one_video_is_inconclusive(tmp_path):
    liver, duct = (1, [2, 2, 30, 30]), (2, [40, 30, 9, 9])
    images = {f"{video}.png": (video, [liver, duct] if video == 1 else [liver]) for video in range(1, 9)}
    data = tiny.write_coco(tmp_path, images)
    entries = [entry | {"score": 1} for entry in read_json(data)["annotations"]]
    write_json(tmp_path / "folds.json", {0: [1, 2, 3, 4]})
    write_json(tmp_path / "a.json", [entry for entry in entries if entry["category_id"] == 1])
    write_json(tmp_path / "b.json", entries)
    results = compare(tmp_path / "a.json", tmp_path / "b.json", data=data, folds=tmp_path / "folds.json")
    comparison = results["comparisons"][0]
    assert comparison["conclusion"] == "too_few_videos"
    assert "duct" in comparison["verdict"]
    assert comparison["interval"][0] < 0 < comparison["interval"][1]
