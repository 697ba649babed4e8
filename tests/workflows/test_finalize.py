import shutil

import pytest
from tiny import read_json

from spatialcontext.files import write_json
from spatialcontext.runs.directory import Run
from spatialcontext.workflows.finalize import finalize_run


def refinalize_run(directory):
    run = Run(directory)
    finalize_run(run, run.read_dataset(), with_report=False)


def read_config_inodes(directory):
    return {path.parent.name: path.stat().st_ino for path in directory.glob("*/config.json")}


@pytest.mark.parametrize("fixture_name", ["detector_run", "classifier_run"])
def test_only_changed_config_is_written(tmp_path, request, fixture_name):
    directory = shutil.copytree(request.getfixturevalue(fixture_name), tmp_path / "run")
    path = directory / "fold-0" / "config.json"
    expected = read_json(path)
    write_json(path, expected | {"thresholds": None})
    inodes = read_config_inodes(directory)
    refinalize_run(directory)
    assert [name for name, inode in read_config_inodes(directory).items() if inode != inodes[name]] == ["fold-0"]
    assert read_json(path) == expected


def test_format_1_checkpoint_gets_no_score_shifts(tmp_path, detector_run):
    directory = shutil.copytree(detector_run, tmp_path / "run")
    path = directory / "final" / "config.json"
    config = read_json(path)
    del config["score_shifts"]
    write_json(path, config)
    refinalize_run(directory)
    assert "score_shifts" not in read_json(path)
    assert read_json(path)["thresholds"] != config["thresholds"]
