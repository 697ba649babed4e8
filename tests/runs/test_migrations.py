import shutil

import pytest
import tiny
from saved_formats import FORMATS_DIRECTORY

from spatialcontext import CheckpointError, make_phantom
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.files import write_json
from spatialcontext.metrics.thresholds import compute_logit_shift
from spatialcontext.runs.directory import Run
from spatialcontext.runs.migrations import convert_decision_fields, migrate_settings, read_checkpoint_scores
from spatialcontext.runs.records import FORMAT_VERSION, compute_dataset_fingerprint

DECISION_FIELDS = {"score_shifts": [compute_logit_shift(0.123), compute_logit_shift(0.7)], "thresholds": [0.5, 0.5]}


@pytest.mark.parametrize("version", ["1", "2"])
def test_dataset_fingerprint_is_stable(tmp_path, version):
    dataset = load_annotated_dataset(make_phantom(tmp_path, videos=4, frames=6, size=(100, 60)))
    assert compute_dataset_fingerprint(dataset) == Run(FORMATS_DIRECTORY / version / "run").settings.fingerprint


def test_newer_format_is_refused(tmp_path):
    write_json(tmp_path / "settings.json", {"format_version": FORMAT_VERSION + 1})
    with pytest.raises(CheckpointError, match=f"format {FORMAT_VERSION + 1}"):
        _ = Run(tmp_path).settings


@pytest.mark.parametrize(
    ("traced_classes", "max_instances", "weights"), [([0, 2], [1, 50, 1], [1, 0, 1]), (None, [50] * 3, [0] * 3)]
)
def test_traced_classes_override(traced_classes, max_instances, weights):
    settings = {"format_version": 2, "recipe": {"model": {"traced_classes": traced_classes, "most_detections": 50}}}
    migrated = migrate_settings(settings, lambda: {"classes": ["a", "b", "c"]})
    assert migrated["recipe"]["model"] == {
        "most_detections": 50,
        "max_instances": max_instances,
        "mask_box_weights": weights,
        "mask_score_weights": weights,
    }


def test_current_checkpoint_gets_score_shifts():
    assert convert_decision_fields(DECISION_FIELDS, {"score_shifts": None}) == DECISION_FIELDS


def test_format_1_checkpoint_gets_thresholds():
    assert convert_decision_fields(DECISION_FIELDS, {"thresholds": None}) == {"thresholds": pytest.approx([0.123, 0.7])}


def test_format_1_thresholds_keep_stored_values():
    config = {"thresholds": [0.123, 0.7]}
    assert convert_decision_fields(DECISION_FIELDS, config) == config


def test_format_1_scores_come_from_run(tmp_path):
    run = shutil.copytree(FORMATS_DIRECTORY / "1" / "run", tmp_path / "run")
    assert read_checkpoint_scores(run / "fold-0") == tiny.read_json(run / "metrics.json")
    (run / "settings.json").unlink()
    assert read_checkpoint_scores(run / "fold-0") is None
