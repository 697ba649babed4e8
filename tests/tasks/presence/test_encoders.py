import shutil

import pytest
import tiny
import torch
import transformers as tf

from spatialcontext.errors import CheckpointError, OptionError
from spatialcontext.files import write_json
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel
from spatialcontext.tasks.presence.encoders import load_encoders, load_image_encoder


def save_open_clip(directory):
    """Save and return a small open_clip model with the architecture of BiomedCLIP."""
    import open_clip
    import timm

    @timm.models.register_model
    def vit_for_tests(pretrained=False, **options):
        return timm.create_model("vit_base_patch16_224", img_size=32, embed_dim=128, depth=2, num_heads=2)

    tokenizer = tiny.build_tokenizer()
    tf.BertConfig(**tiny.TOWER | {"hidden_size": 128, "vocab_size": len(tokenizer)}).save_pretrained(directory / "bert")
    vision_config = {"timm_model_name": "vit_for_tests", "timm_pool": "", "timm_proj": "linear", "image_size": 32}
    text_config = {
        "hf_model_name": str(directory / "bert"),
        "hf_model_pretrained": False,
        "hf_proj_type": "mlp",
        "hf_pooler_type": "cls_last_hidden_state_pooler",
    }
    model = tiny.perturb_weights(open_clip.model.CustomTextCLIP(16, vision_config, text_config))
    weights = model.state_dict() | {"text.transformer.embeddings.position_ids": torch.arange(512)}
    torch.save(weights, directory / "open_clip_pytorch_model.bin")
    config = {"model_cfg": {"vision_cfg": vision_config, "text_cfg": text_config}}
    write_json(directory / "open_clip_config.json", config)
    (directory / "vocab.txt").write_text("\n".join(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))))
    return model


@pytest.mark.slow
def test_biomedclip_conversion_matches_open_clip(tmp_path):
    reference = save_open_clip(tmp_path)
    converted, tokenizer, _ = load_encoders(str(tmp_path), None)
    converted.save_pretrained(tmp_path / "saved")
    pixel_values = torch.randn(2, 3, 32, 32)
    tokens = tokenizer(["The vessel is in the top-right", "a"], padding=True, return_tensors="pt")
    assert tokens["input_ids"][0].tolist() == tiny.build_tokenizer()("the vessel is in the top-right")["input_ids"]
    for model in (converted, SpatialContextModel.from_pretrained(tmp_path / "saved")):
        assert isinstance(model, tf.CLIPModel)
        assert model.logit_scale == reference.logit_scale
        image_embeddings = model.get_image_features(pixel_values).pooler_output
        torch.testing.assert_close(image_embeddings, reference.encode_image(pixel_values), atol=1e-4, rtol=1e-4)
        text_embeddings = model.get_text_features(tokens["input_ids"], tokens["attention_mask"]).pooler_output
        torch.testing.assert_close(text_embeddings, reference.encode_text(tokens["input_ids"]), atol=1e-4, rtol=1e-4)


def test_clip_matches_transformers(models):
    model, tokenizer, _ = load_encoders(models["clip"], None)
    pixel_values = torch.randn(1, 3, 48, 48)
    tokens = tokenizer(["the vessel", "a"], padding=True, return_tensors="pt", return_token_type_ids=False)
    expected = tf.CLIPModel.from_pretrained(models["clip"])(pixel_values=pixel_values, **tokens)
    torch.testing.assert_close(model.encode_image(pixel_values)[0], expected.image_embeds)
    torch.testing.assert_close(model.encode_text(**tokens), expected.text_embeds)
    assert model.head.mlp[1].weight.std() < 0.2
    assert not model.train().text_model.training


@pytest.mark.parametrize(("image_encoder", "text_encoder"), [("dino", None), ("clip", "bert")])
def test_text_encoder_count_must_be_one(models, image_encoder, text_encoder):
    with pytest.raises(OptionError, match="--text-encoder"):
        load_encoders(models[image_encoder], models.get(text_encoder))


def test_licenses_are_recorded(tmp_path, models):
    image_encoder = shutil.copytree(models["dino"], tmp_path / "dino")
    (image_encoder / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    assert load_image_encoder(str(image_encoder)).model.config.init_license == "apache-2.0"
    assert load_encoders(str(image_encoder), models["bert"]).model.config.init_license == "apache-2.0 + not stated"


def test_cached_text_encoder_without_vocabulary_is_refused(tmp_path, models, monkeypatch):
    revision = "a" * 40
    repository = tmp_path / "models--lab--bert"
    snapshot = repository / "snapshots" / revision
    shutil.copytree(models["bert"], snapshot, ignore=shutil.ignore_patterns("tokenizer*"))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(CheckpointError, match="lab/bert"):
        load_encoders(models["dino"], "lab/bert")
    with pytest.raises(CheckpointError, match=r"vocab\.txt"):
        load_encoders(models["dino"], str(snapshot))
