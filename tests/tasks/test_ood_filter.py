"""Cross-validation applies the out-of-distribution filter of the shipped predictor."""

import shutil

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

from spatialcontext import load_predictor, train_classifier
from spatialcontext.files import write_json
from spatialcontext.inference.out_of_distribution import load_reference_photograph
from spatialcontext.metrics.matching import match_presence
from spatialcontext.metrics.thresholds import fit_calibration, fit_threshold
from spatialcontext.runs.directory import Run

OOD_FRAME_NAME = "images/video01_000.png"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """An encoder whose embeddings are large enough for a filter."""
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("encoder")
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4, "mlp_ratio": 1}
    tf.Dinov2Model(tf.Dinov2Config(**sizes, image_size=48, patch_size=8)).save_pretrained(directory)
    tf.BitImageProcessor().save_pretrained(directory)
    return directory


def get_predicted_names(run_directory):
    return {entry["file_name"] for entry in Run(run_directory).read_result(0).predictions}


@pytest.mark.slow
@pytest.mark.parametrize("has_labels", [False, True])
def test_rejected_frame_has_no_prediction(tmp_path, phantom, ratings_path, classifier_options, encoder, has_labels):
    data = shutil.copytree(phantom.parent, tmp_path / "data")
    Image.fromarray(load_reference_photograph()).resize((100, 60)).save(data / OOD_FRAME_NAME)
    options = classifier_options | {"image_encoder": encoder, "folds": {0: [1, 2], 1: [3, 4, 5, 6]}, "fold": 0}
    if has_labels:
        options |= {"labels": ratings_path, "text_encoder": None, "epochs": None}
    train_classifier(data / phantom.name, tmp_path / "run", **options)

    predictor = load_predictor(tmp_path / "run")
    context = {} if has_labels else {"organ": predictor.primaries[0], "point": (20, 20)}
    validation_names = get_predicted_names(tmp_path / "run" / "controls" / "prevalence")
    expected = {name for name in validation_names if not predictor(data / name, **context).foreign}
    assert validation_names - expected == {OOD_FRAME_NAME}
    assert get_predicted_names(tmp_path / "run") == expected
    if not has_labels:
        assert get_predicted_names(tmp_path / "run" / "controls" / "image-only") == expected


@pytest.mark.slow
def test_context_detector_filter_applies(tmp_path, phantom, label_options, detector_run):
    detector = shutil.copytree(detector_run, tmp_path / "detector")
    config_path = detector / "fold-0" / "config.json"
    reject_all = {"weights": [0.0] * 2 * tiny.TOWER["hidden_size"], "least": 1.0}
    write_json(config_path, tiny.read_json(config_path) | {"familiar": reject_all})
    train_classifier(phantom, tmp_path / "run", **label_options | {"context": detector}, fold=0)
    assert not get_predicted_names(tmp_path / "run")
    assert not get_predicted_names(tmp_path / "run" / "controls" / "outlines-only")
    assert len(get_predicted_names(tmp_path / "run" / "controls" / "image-only")) == 15


def match_scores(labels, scores):
    frames = [tiny.build_frame(index, index) for index in range(len(labels))]
    return match_presence(frames, np.array(labels)[:, None], np.array(scores)[:, None])[0]


def test_rejected_frames_do_not_shift_decisions():
    matches = match_scores([1, 1, 0], [0.9, 0.7, 0.3])
    matches_with_rejected = match_scores([1, 1, 0, 1, 1], [0.9, 0.7, 0.3, 0, 0])
    assert fit_threshold(matches_with_rejected) == pytest.approx(0.5)
    assert fit_calibration(matches_with_rejected) == pytest.approx(fit_calibration(matches))
