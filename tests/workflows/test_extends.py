"""`train detector --extends`, and the comparison of the two runs."""

import shutil

import pytest
import tiny

from spatialcontext import OptionError, OutputConflictError, audit, compare, train_detector
from spatialcontext.files import write_json
from spatialcontext.runs.directory import Run


def write_new_round(directory, new_data, old_data=None):
    """Write three videos of `new_data` under new ids, together with `old_data` if it is given."""
    shutil.copytree(new_data.parent / "images", directory / "new")
    content = tiny.read_json(new_data)
    content["images"] = content["images"][:12]
    for image in content["images"]:
        image["id"] += 100
        image["video_id"] += 6
        image["file_name"] = image["file_name"].replace("images", "new")
    content["annotations"] = [
        entry | {"image_id": entry["image_id"] + 100} for entry in content["annotations"] if entry["image_id"] <= 12
    ]
    if old_data:
        shutil.copytree(old_data.parent / "images", directory / "images")
        content |= {key: tiny.read_json(old_data)[key] + content[key] for key in ("images", "annotations")}
    write_json(directory / "annotations.json", content)
    return directory / "annotations.json"


@pytest.mark.slow
@pytest.mark.parametrize("includes_old_frames", [True, False])
def test_extended_run(tmp_path, phantom, other_hospital, detector_run, includes_old_frames):
    data = write_new_round(tmp_path / "round2", other_hospital, phantom if includes_old_frames else None)
    metrics = train_detector(data, tmp_path / "run", extends=detector_run, epochs=1, final=False)
    base_run, run = Run(detector_run), Run(tmp_path / "run")
    for fold in (0, 1):
        assert set(base_run.folds[fold]) < set(run.folds[fold])
    assert sorted(map(len, run.folds.values())) == [4, 5]
    assert len(run.read_dataset().frames) == 42
    assert run.settings.recipe == base_run.settings.recipe | {"epochs": 1}
    assert "on the 30 frames" in (run.path / "report.html").read_text()

    results = compare(detector_run, run.path)
    assert results["frames"] == 30
    assert results["comparisons"][0]["difference"] == pytest.approx(metrics["comparisons"][0]["difference"])
    base_scores = next(iter(results["systems"].values()))
    assert base_scores["map_50"] == pytest.approx(tiny.read_json(detector_run / "metrics.json")["map_50"])

    assert audit(run.path, tmp_path / "audit")["frames"] == 42
    assert "--data" not in (tmp_path / "audit" / "suspects.html").read_text()


def test_classifier_run_is_refused(tmp_path, phantom, classifier_run):
    with pytest.raises(OptionError, match="--extends"):
        train_detector(phantom, tmp_path / "run", extends=classifier_run)


def test_extending_in_place_is_refused(phantom, detector_run):
    with pytest.raises(OutputConflictError, match="--out"):
        train_detector(phantom, detector_run, extends=detector_run)
