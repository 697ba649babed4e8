"""int8 quantization, OpenVINO backbones and the out-of-distribution filter, with a backbone wide enough for them."""

import base64
import io
import json
import re
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image
from sklearn.datasets import load_sample_image

from configuration_gsp import GSPConfig
from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext import evaluate, load_predictor, predict, train_classifier, train_detector
from spatialcontext.inference import quantization
from spatialcontext.inference.fused_resnet import FusedResNet
from spatialcontext.inference.out_of_distribution import MIN_FEATURE_COUNT, fit_ood_classifier
from spatialcontext.models.gsp.gsp_backbone import build_backbone
from spatialcontext.pretrained import save_checkpoint
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.detection.initialization import build_processor

MAX_BLURRED_GRADIENT = 12  # Gray levels between neighboring pixels.
requires_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is installed on x86 only")


@pytest.fixture(scope="module")
def wide_backbone(tmp_path_factory):
    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("wide_backbone")
    sizes = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "mlp_ratio": 1}
    tf.Dinov2Model(tf.Dinov2Config(**sizes, image_size=48, patch_size=8)).save_pretrained(directory)
    tf.BitImageProcessor().save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def checkpoint(build_shared, wide_backbone, phantom, detector_options):
    options = detector_options | {"init": wide_backbone, "fold": 0}
    return build_shared("wide_detector", lambda directory: train_detector(phantom, directory, **options)) / "fold-0"


@pytest.fixture
def images(tmp_path, other_hospital):
    """A surgical frame and a photograph. The filter was fitted to neither."""
    directory = tmp_path / "images"
    directory.mkdir()
    shutil.copy(min((other_hospital.parent / "images").rglob("*.png")), directory / "surgery.png")
    Image.fromarray(load_sample_image("china.jpg")).save(directory / "photograph.png")
    return directory


def compute_max_gradient(image_file):
    """Return the largest horizontal gradient below the legend."""
    return np.abs(np.diff(np.array(Image.open(image_file), int)[100:], axis=1)).max()


def compute_frame_features(predictor, image):
    return predictor.run_backends([image])[0][0]["frame_features"][0]


@requires_openvino
@pytest.mark.slow
def test_int8_is_default_and_matches_float32(checkpoint, images):
    default = load_predictor(checkpoint)
    exact = load_predictor(checkpoint, exact=True)
    assert default.precision.startswith("int8")
    assert exact.precision == "float32"
    image = load_rgb(images / "surgery.png")
    assert compute_frame_features(default, image) == pytest.approx(compute_frame_features(exact, image), abs=0.01)


@requires_openvino
@pytest.mark.parametrize("hide_vnni", [False, True])
def test_int8_tolerates_activation_outliers(wide_backbone, hide_vnni, monkeypatch):
    if hide_vnni:
        monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    backbone = tf.Dinov2Backbone.from_pretrained(wide_backbone).requires_grad_(False)
    block = backbone.encoder.layer[1]
    block.mlp.fc1.bias[3] = block.norm1.weight[5] = 300
    pixels = torch.randn(1, 3, 48, 80, generator=torch.Generator().manual_seed(0))
    with quantization.record_activation_ranges(backbone) as ranges:
        (expected,) = backbone(pixels).feature_maps
    (actual,) = quantization.Int8Backbone(backbone, ranges, (48, 80))(pixels).feature_maps
    assert torch.cosine_similarity(expected, actual).min() > 0.98


@requires_openvino
@pytest.mark.slow
def test_openvino_loads_without_telemetry(python):
    code = "import sys\nfrom spatialcontext.inference.openvino_runtime import *\nload_openvino()\nprint(*sys.modules)"
    modules = python(code, installed=True).split()
    assert "openvino" in modules
    assert [name for name in modules if name.startswith("openvino_telemetry")] == []


@requires_openvino
@pytest.mark.slow
def test_fused_resnet_matches_torch():
    config = tf.TimmBackboneConfig(backbone="resnet50", out_indices=[4], use_pretrained_backbone=False)
    backbone = tiny.perturb_weights(build_backbone(config, "sdpa")).requires_grad_(False)
    pixels = torch.randn(1, 3, 64, 90, generator=torch.Generator().manual_seed(0))
    expected = backbone(pixels).feature_maps[-1].double()
    actual = FusedResNet(backbone, (64, 90))(pixels).feature_maps[-1].double()
    assert (expected - actual).norm() < 0.05 * expected.norm()


@pytest.mark.slow
def test_fused_resnet_detector_keeps_frame_features(tmp_path):
    backbone = tf.TimmBackboneConfig(backbone="resnet50", out_indices=[1, 2, 3, 4], use_pretrained_backbone=False)
    fields = tiny.build_dab_fields(backbone_config=backbone, familiar={"weights": [1.0] * 2048, "least": 0.0})
    save_checkpoint(tmp_path, GSPDabDetrForObjectDetection(GSPConfig(**fields)), build_processor((64, 96)))
    image = load_sample_image("china.jpg").copy()
    expected = compute_frame_features(load_predictor(tmp_path, exact=True), image)
    assert compute_frame_features(load_predictor(tmp_path), image) @ expected > 0.99


@pytest.mark.slow
def test_ood_image_is_rejected_and_blurred(tmp_path, checkpoint, images):
    output = tmp_path / "output"
    assert predict(checkpoint, images, output, threshold=0)["foreign"] == 1
    assert {entry["file_name"] for entry in tiny.read_json(output / "predictions.json")} == {"surgery.png"}
    assert tiny.read_json(output / "foreign.json") == ["photograph.png"]
    assert compute_max_gradient(output / "images" / "photograph.png.jpg") < MAX_BLURRED_GRADIENT


@pytest.mark.slow
def test_ood_filter_can_be_disabled(tmp_path, checkpoint, images):
    assert predict(checkpoint, images, tmp_path / "output", screen=False, draw=False)["foreign"] == 0


@pytest.mark.slow
def test_ood_image_is_blurred_in_gallery(tmp_path, checkpoint, images):
    width, height = Image.open(images / "photograph.png").size
    annotations = {
        "images": [{"id": 1, "file_name": "photograph.png", "width": width, "height": height, "video_id": 1}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [5, 5, 40, 40]}],
        "categories": [{"id": 1, "name": "ligament"}],
    }
    (images / "annotations.json").write_text(json.dumps(annotations))
    evaluate(images / "annotations.json", checkpoint, out=tmp_path / "output", other_cases=True)
    (encoded,) = re.findall(r'image/jpeg;base64,([^"]+)', (tmp_path / "output" / "gallery.html").read_text())
    assert compute_max_gradient(io.BytesIO(base64.b64decode(encoded))) < MAX_BLURRED_GRADIENT


@pytest.mark.slow
def test_classifier_has_ood_filter(tmp_path, wide_backbone, phantom, classifier_options, images):
    options = classifier_options | {"image_encoder": wide_backbone, "fold": 0, "controls": False}
    train_classifier(phantom, tmp_path / "run", **options)
    predict(tmp_path / "run", images, tmp_path / "output", organ="ligament", point=(20, 20))
    entries = tiny.read_json(tmp_path / "output" / "predictions.json")
    assert [entry["primary"] for entry in entries] == [
        None,
        "ligament",
    ]
    assert tiny.read_json(tmp_path / "output" / "foreign.json") == ["photograph.png"]


def test_missing_ood_filter_is_logged(tmp_path, detector_run, images, cli):
    _, _, stderr = cli("predict", detector_run, images, "--out", tmp_path / "output", "--no-draw")
    assert "out-of-distribution" in stderr


def test_inseparable_features_give_no_filter():
    training_features = np.eye(MIN_FEATURE_COUNT)[[0, 1]]
    assert fit_ood_classifier(training_features, lambda _: training_features[0]) is None
