"""timm and DINOv3 checkpoints as `--init`."""

import json

import pytest
import timm
import tiny
import torch
import transformers as tf
from safetensors.torch import save_file

from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext import load_predictor, train_detector
from spatialcontext.errors import CheckpointError
from spatialcontext.models.gsp.gsp_vit import CachedHiddenStates, run_frozen_blocks, run_remaining_blocks
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.initialization import initialize_gsp

FIELDS = {"proposals_per_class": 3, "encoder_layers": 0, "decoder_layers": 1, "outlines": True, "hidden_size": 32}
SMALL_VIT = {"embed_dim": 32, "depth": 3, "num_heads": 2}
TIMM_MODELS = {
    "vit_small_patch14_reg4_dinov2": SMALL_VIT | {"img_size": 56},
    "vit_small_patch16_dinov3": SMALL_VIT,
    "vit_tiny_patch16_224": SMALL_VIT | {"img_size": 64},
    "test_resnet": {},
    "test_convnext": {},
}
PIXELS = torch.randn(2, 3, 112, 224, generator=torch.Generator().manual_seed(0))


def save_timm_model(directory, architecture):
    arguments = TIMM_MODELS[architecture]
    model = tiny.perturb_weights(timm.create_model(architecture, **arguments))
    timm.models._hub.save_for_hf(model, directory, model_args=arguments, safe_serialization=True)
    return model


def save_dinov3(directory):
    config = tf.DINOv3ViTConfig(**tiny.TOWER | {"num_hidden_layers": 3}, patch_size=16, num_register_tokens=2)
    model = tiny.perturb_weights(tf.DINOv3ViTModel(config))
    model.save_pretrained(directory)
    return model


def initialize_and_reload(path, tmp_path):
    initialize_gsp(InitCheckpoint.fetch(str(path)), FIELDS).model.save_pretrained(tmp_path / "detector")
    return GSPDabDetrForObjectDetection.from_pretrained(tmp_path / "detector").model


@pytest.mark.parametrize("architecture", TIMM_MODELS)
def test_timm_features_equal_original(tmp_path, architecture):
    source = save_timm_model(tmp_path, architecture)
    is_vit = architecture.startswith("vit")
    arguments = TIMM_MODELS[architecture] | ({"dynamic_img_size": True} if is_vit else {})
    original = timm.create_model(architecture, **arguments).eval()
    original.load_state_dict(source.state_dict())
    (expected,) = original.forward_intermediates(PIXELS, 1, norm=is_vit, intermediates_only=True)
    actual = initialize_and_reload(tmp_path, tmp_path).compute_feature_maps(PIXELS)[-1]
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_dinov3_cached_features_equal_original(tmp_path):
    expected = save_dinov3(tmp_path)(PIXELS).last_hidden_state[:, 3:]
    backbone = initialize_and_reload(tmp_path, tmp_path).vision_model.train()
    cached = CachedHiddenStates(run_frozen_blocks(backbone, PIXELS, 2), 2, (112, 224))
    actual = run_remaining_blocks(backbone, cached)[-1].flatten(2).transpose(1, 2)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_state_dict_architecture_is_inferred(tmp_path):
    weights = timm.create_model("vit_small_patch14_dinov2", img_size=56).state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in weights.items()}}, tmp_path / "weights.pth")
    checkpoint = InitCheckpoint.fetch(str(tmp_path / "weights.pth"))
    backbone = initialize_gsp(checkpoint, FIELDS).model.model.vision_model
    assert checkpoint.config["backbone"] == "vit_small_patch14_dinov2"
    assert checkpoint.read_license() is None
    assert torch.equal(backbone.vit.pos_embed, weights["pos_embed"])


@pytest.mark.slow
def test_unknown_state_dict_needs_architecture(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_file(timm.create_model("test_resnet").state_dict(), path)
    with pytest.raises(CheckpointError, match="timm_architecture"):
        InitCheckpoint.fetch(str(path))
    assert InitCheckpoint.fetch(str(path), "test_resnet").config["backbone"] == "test_resnet"
    with pytest.raises(CheckpointError, match="has no tensor"):
        initialize_gsp(InitCheckpoint.fetch(str(path), "resnet18"), FIELDS)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["vit_tiny_patch16_224", "dinov3"])
def test_vit_trains_with_feature_cache(tmp_path, phantom, detector_options, architecture):
    directory = tmp_path / "backbone"
    directory.mkdir()
    save_dinov3(directory) if architecture == "dinov3" else save_timm_model(directory, architecture)
    (directory / "README.md").write_text("---\nlicense: cc-by-nc-sa-4.0\n---\n")
    run = tmp_path / "run"
    train_detector(phantom, run, **detector_options | {"init": directory, "fold": 0, "epochs": 1})
    processor_config = json.loads((run / "fold-0" / "preprocessor_config.json").read_text())
    assert any((run / "cache").rglob("*.npy"))
    assert processor_config["image_mean"][0] == (0.485 if architecture == "dinov3" else 0.5)
    assert "cc-by-nc-sa-4.0" in (run / "fold-0" / "README.md").read_text()
    assert len(load_predictor(run)(min(phantom.parent.glob("images/*")), 0)) >= 3
