"""A checkpoint's training fingerprints keep `--init` from leaking validation cases into a new run."""

import shutil

import pytest
from PIL import Image
from tiny import read_json

from spatialcontext import export_folds, train_detector
from spatialcontext.errors import LeakageError

HELD_OUT_CLAIM = "never trained on"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train_from(run, detector_options):
    """Return a function that trains fold 0 for one step from `init`."""

    def train_one_step(init, data, output_directory=run, **options):
        overrides = {"init": init, "fold": 0, "max_steps": 1} | options
        return train_detector(data, output_directory, **detector_options | overrides)

    return train_one_step


@pytest.fixture
def checkpoint_copy(tmp_path, detector_run):
    """The final checkpoint, outside its run."""
    return shutil.copytree(detector_run / "final", tmp_path / "copy")


def test_other_fold_is_refused(train_from, phantom, detector_run):
    with pytest.raises(LeakageError):
        train_from(detector_run / "fold-1", phantom)


@pytest.mark.slow
def test_same_fold_is_held_out(train_from, run, phantom, detector_run):
    metrics = train_from(detector_run / "fold-0", phantom)
    assert metrics["map_50"] > 0.1
    assert metrics["held_out"]
    assert HELD_OUT_CLAIM in (run / "report.html").read_text()


def test_copy_is_refused_on_training_frames(train_from, run, phantom, checkpoint_copy):
    with pytest.raises(LeakageError):
        train_from(checkpoint_copy, phantom)
    assert not run.exists()


def test_copy_is_refused_on_exported_frames(tmp_path, train_from, phantom, checkpoint_copy):
    data = export_folds(phantom, tmp_path / "folds", folds=2) / "fold-0" / "train.json"
    with pytest.raises(LeakageError, match="copy"):
        train_from(checkpoint_copy, data)


def test_copy_is_refused_on_reencoded_frames(tmp_path, train_from, phantom, checkpoint_copy):
    data = shutil.copytree(phantom.parent, tmp_path / "data")
    for path in data.glob("images/*"):
        Image.open(path).save(path, "JPEG", quality=85)
    with pytest.raises(LeakageError, match="copy"):
        train_from(checkpoint_copy, data)


def test_equal_ids_are_refused(train_from, other_hospital, detector_run):
    with pytest.raises(LeakageError, match="--unrelated-init"):
        train_from(detector_run / "final", other_hospital)


@pytest.mark.slow
def test_unknown_init_is_not_held_out(train_from, run, other_hospital, checkpoint_copy):
    train_from(checkpoint_copy, other_hospital)
    assert not read_json(run / "metrics.json")["held_out"]
    assert HELD_OUT_CLAIM not in (run / "report.html").read_text()
    assert HELD_OUT_CLAIM not in (run / "fold-0" / "README.md").read_text()


@pytest.mark.slow
def test_unrelated_init_keeps_fingerprints(tmp_path, train_from, run, phantom, other_hospital, detector_run):
    train_from(detector_run / "final", other_hospital, unrelated_init=True)
    assert HELD_OUT_CLAIM in (run / "fold-0" / "README.md").read_text()
    checkpoint = shutil.copytree(run / "fold-0", tmp_path / "fine_tuned")
    with pytest.raises(LeakageError):
        train_from(checkpoint, phantom, tmp_path / "next", unrelated_init=True)
