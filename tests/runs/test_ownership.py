"""No command replaces or deletes a file of another program, or a finished checkpoint."""

import os
import shutil

import pytest
from tiny import read_json

from spatialcontext import OutputConflictError, export_folds, make_phantom, predict, study_detector, train_detector


def read_tree(directory):
    return {path: path.read_bytes() if path.is_file() else None for path in directory.rglob("*")}


def read_weights(run):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in run.glob("*/model.safetensors")}


@pytest.mark.parametrize("content", ['{"theme": "dark"}', '{"format_version": 1}', "[]", "not json"])
@pytest.mark.parametrize("marker", ["settings.json", "study.json", "state/run.lock", ".lock"])
def test_unrelated_directory_is_unchanged(tmp_path, phantom, detector_options, marker, content):
    project = shutil.copytree(phantom.parent, tmp_path / "project")
    (project / "annotations.json").rename(project / "labels.json")
    for name in (marker, "final/thesis.tex"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(content)
    expected = read_tree(project)
    for command in (train_detector, study_detector):
        with pytest.raises(OutputConflictError):
            command(project / "labels.json", project, **detector_options)
    assert read_tree(project) == expected


@pytest.mark.slow
def test_lost_records_are_rebuilt_from_checkpoints(tmp_path, phantom, detector_run):
    run = shutil.copytree(detector_run, tmp_path / "run")
    shutil.rmtree(run / "records")
    card = run / "final" / "README.md"
    card.write_text(card.read_text().replace("# GSP-DAB-DETR", "# Our model"))
    weights = read_weights(run)
    assert len(weights) == 3
    for options, name in (({}, "--resume"), ({"resume": True, "epochs": 1}, "epochs")):
        with pytest.raises(OutputConflictError, match=name):
            train_detector(phantom, run, folds=2, **options)
    metrics = train_detector(phantom, run, folds=2, resume=True)
    assert metrics["per_fold"] == read_json(detector_run / "metrics.json")["per_fold"]
    assert read_weights(run) == weights
    assert "# Our model" in card.read_text()


@pytest.mark.parametrize("kind", ["working directory", "link", "dangling link", "mount point"])
def test_empty_output_directory_is_kept(tmp_path, phantom, detector_run, monkeypatch, kind):
    commands = {
        "folds.json": lambda directory: export_folds(phantom, directory, folds=2),
        "annotations.json": lambda directory: make_phantom(directory, videos=1, frames=1),
        "predictions.json": lambda directory: predict(detector_run, next(phantom.parent.glob("images/*")), directory),
    }
    for name, command in commands.items():
        target = tmp_path / f"{name}-target"
        link = tmp_path / f"{name}-link"
        link.symlink_to(target)
        inode = None
        if kind != "dangling link":
            target.mkdir()
            inode = target.stat().st_ino
        if kind == "mount point":
            (target / "lost+found").mkdir()
        if kind == "working directory":
            monkeypatch.chdir(target)
        command("." if kind == "working directory" else link)
        assert (target / name).is_file()
        assert link.is_symlink()
        if inode is not None:
            assert target.stat().st_ino == inode


def test_file_modes_follow_umask(detector_run):
    umask = os.umask(0)
    os.umask(umask)
    modes = {path.stat().st_mode & 0o444 for path in detector_run.rglob("*") if path.is_file()}
    assert modes == {0o444 & ~umask}
