"""`export`, and prediction with the ONNX Runtime backend."""

import logging
import shutil

import onnx
import pytest
import tiny
import torch

from spatialcontext import export, load_predictor, predict
from spatialcontext.errors import CheckpointError, OptionError
from spatialcontext.files import write_json
from spatialcontext.inference import export as export_module
from spatialcontext.inference.frame_label_predictor import compute_context_masks
from spatialcontext.pretrained import save_checkpoint
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.detection.initialization import build_processor

pytestmark = pytest.mark.slow


@pytest.fixture
def image_path(phantom):
    return min(phantom.parent.glob("images/*"))


def export_and_predict(model, image_path, directory, **options):
    assert export(model, directory / "export")["drift"] < 1e-3
    assert list((directory / "export").glob("*.safetensors")) == []
    assert b"site-packages" not in (directory / "export" / "model.onnx").read_bytes()
    predict(directory / "export", image_path, directory / "output", **options)
    return tiny.read_json(directory / "output" / "predictions.json")


def test_paper_detector_export_matches_torch(tmp_path, image_path):
    model = tiny.build_gsp(prior_strength=20)
    feature_count = model(torch.zeros(1, 3, 48, 64))["frame_features"].shape[1]
    model.config.familiar = {"weights": [1.0] * feature_count, "least": -1e9}
    save_checkpoint(tmp_path / "model", model, build_processor((48, 64)))
    entries = export_and_predict(tmp_path / "model", image_path, tmp_path, threshold=0)
    expected = load_predictor(tmp_path / "model", exact=True)(image_path, 0)
    assert [entry["score"] for entry in entries] == pytest.approx(expected.scores, abs=1e-4)

    features = load_predictor(tmp_path / "model", exact=True).run_backends([load_rgb(image_path)])[0][0][
        "frame_features"
    ]
    config = tiny.read_json(tmp_path / "export" / "config.json")
    for margin, is_rejected in ((-0.01, False), (0.01, True)):
        config["familiar"]["least"] = float(features.sum()) + margin
        write_json(tmp_path / "export" / "config.json", config)
        assert load_predictor(tmp_path / "export")(image_path).foreign == is_rejected


def test_mask_detector_export_matches_torch(tmp_path, detector_run, image_path):
    entries = export_and_predict(detector_run, image_path, tmp_path, threshold=0)
    predictors = [load_predictor(detector_run, exact=True), load_predictor(tmp_path / "export")]
    assert [entry["score"] for entry in entries] == pytest.approx(predictors[0](image_path, 0).scores, abs=1e-4)
    image = load_rgb(image_path)
    expected, actual = (
        compute_context_masks(predictor, predictor.run_backends([image])[0]) for predictor in predictors
    )
    assert (expected - actual).abs().max() < 1e-3


def test_presence_export_matches_torch(tmp_path, classifier_run, image_path):
    (entry,) = export_and_predict(classifier_run, image_path, tmp_path, organ="ligament", point=(80, 50))
    expected = load_predictor(classifier_run, exact=True)(image_path, "ligament", point=(80, 50))
    assert entry["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)


def test_inaccurate_export_is_discarded(tmp_path, monkeypatch, caplog):
    write_onnx = export_module.write_onnx

    def write_corrupted_onnx(backend, inputs, path):
        write_onnx(backend, inputs, path)
        model = onnx.load(path)
        for tensor in model.graph.initializer:
            if "class_embed" in tensor.name:
                tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) + 1, tensor.name))
        onnx.save(model, path)

    monkeypatch.setattr(export_module, "write_onnx", write_corrupted_onnx)
    caplog.set_level(logging.WARNING, "onnxscript")
    save_checkpoint(tmp_path / "model", tiny.build_gsp(encoder_layers=0, decoder_layers=1), build_processor((48, 64)))
    with pytest.raises(CheckpointError, match=str(export_module.TOLERANCE)):
        export(tmp_path / "model", tmp_path / "export")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert logging.getLogger("onnxscript").level == logging.WARNING


def test_single_pass_is_fixed_at_export(tmp_path, detector_run, image_path):
    export(detector_run, tmp_path / "export", views=False)
    all_passes = load_predictor(detector_run, exact=True)(image_path, 0).scores
    single_pass = load_predictor(detector_run, exact=True, views=False)(image_path, 0).scores
    exported = load_predictor(tmp_path / "export", views=False)(image_path, 0).scores
    assert exported == pytest.approx(single_pass, abs=1e-4)
    assert all_passes[:5] != pytest.approx(single_pass[:5], abs=1e-3)
    shutil.copy(detector_run / "final" / "config.json", tmp_path / "export")
    with pytest.raises(OptionError, match="--no-views"):
        load_predictor(tmp_path / "export", views=False)
