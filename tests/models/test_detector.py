import json
import math
import shutil

import pytest
import tiny
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

from configuration_gsp import GSPConfig
from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext import load_predictor
from spatialcontext.errors import CheckpointError
from spatialcontext.models.gsp.gsp_prior import GaussianSpatialPrior
from spatialcontext.models.gsp.image_processing_gsp import GSPImageProcessor
from spatialcontext.pretrained import fetch_checkpoint, save_checkpoint
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.initialization import build_processor, initialize_baseline, initialize_gsp

PROPOSALS = {"proposals_per_class": 3, "encoder_layers": 0, "proposal_upscale": 2}
MASKS = PROPOSALS | {"outlines": True, "query_masks": True}


def make_padded_batch():
    pixels, labels = tiny.build_batch()
    mask = torch.ones(3, 48, 64, dtype=torch.long)
    mask[1, 32:] = mask[2, :, 40:] = 0
    return pixels, mask, labels


@pytest.mark.parametrize("fields", [{}, {"keep_query_pos": True, "normalize_before": True, "auxiliary_loss": False}])
def test_zero_strength_equals_stock_dab_detr(tmp_path, fields):
    stock = tiny.perturb_weights(tf.DabDetrForObjectDetection(tf.DabDetrConfig(**tiny.build_dab_fields(**fields))))
    stock.save_pretrained(tmp_path)
    gsp = GSPDabDetrForObjectDetection.from_pretrained(tmp_path, prior_strength=0, **tiny.PRIOR)
    assert set(gsp.state_dict()) == set(stock.state_dict())
    pixels, mask, labels = make_padded_batch()
    expected, actual = (model(pixels, mask, labels=labels) for model in (stock, gsp))
    for key in ("logits", "pred_boxes", "loss"):
        torch.testing.assert_close(actual[key], expected[key], atol=2e-5, rtol=1e-5)
    expected.loss.backward()
    actual.loss.backward()
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(gsp.get_parameter(name).grad, parameter.grad, atol=2e-4, rtol=2e-3)


def test_bias_matches_equations():
    boxes = torch.rand(1, 7, 4, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
    rows = []
    for xi, yi, _, _ in boxes[0].tolist():
        scores = [
            max(
                math.exp(-0.5 * ((((xi - xj) / wj - mx) / sx) ** 2 + (((yi - yj) / hj - my) / sy) ** 2))
                for (mx, my), (sx, sy) in zip(tiny.PRIOR["prior_means"], tiny.PRIOR["prior_stds"], strict=True)
            )
            for xj, yj, wj, hj in boxes[0].tolist()
        ]
        rows.append([5 * (score - sum(scores) / len(scores)) for score in scores])
    bias = GaussianSpatialPrior(GSPConfig(prior_strength=5, **tiny.PRIOR)).compute_bias(boxes)
    torch.testing.assert_close(bias, torch.tensor(rows)[None, None])


def test_bias_is_applied_in_every_layer():
    model, pixels, seen = tiny.build_gsp(), tiny.build_batch()[0], []
    prior = model.model.decoder.prior
    original = prior.compute_bias
    prior.compute_bias = lambda *arguments: seen.append(original(*arguments)) or seen[-1]
    biased = model(pixels, output_attentions=True)
    assert len(seen) == 3
    assert not torch.allclose(seen[0], seen[1])
    assert not torch.allclose(seen[1], seen[2])
    torch.testing.assert_close(model(pixels).logits, biased.logits, atol=1e-5, rtol=1e-5)
    baseline = tiny.build_gsp(prior_strength=0)(pixels, output_attentions=True)
    for layer in (0, 1):  # The first layer's values are all equal, so both models enter the second alike.
        expected = (baseline.decoder_attentions[layer].log() + seen[layer]).softmax(-1)
        torch.testing.assert_close(biased.decoder_attentions[layer], expected, atol=1e-5, rtol=1e-3)
    assert (biased.logits - baseline.logits).abs().max() > 1e-3


def test_prior_is_frozen():
    model = tiny.build_gsp().train()
    assert set(model.state_dict()) == set(
        GSPDabDetrForObjectDetection(GSPConfig(**tiny.build_dab_fields())).state_dict()
    )
    optimizer, (pixels, labels) = torch.optim.AdamW(model.parameters(), 0.1), tiny.build_batch()
    model(pixels, labels=labels).loss.backward()
    optimizer.step()
    for prior in (model.model.decoder.prior, model.to(torch.bfloat16).model.decoder.prior):
        assert torch.equal(prior.means, torch.tensor(tiny.PRIOR["prior_means"]))
        assert torch.equal(prior.stds, torch.tensor(tiny.PRIOR["prior_stds"]))


def test_prior_buffers_follow_config(tmp_path):
    tiny.build_gsp().save_pretrained(tmp_path)
    model = GSPDabDetrForObjectDetection.from_pretrained(tmp_path, prior_means=[[1, 2], [3, 4]], dtype=torch.bfloat16)
    assert model.model.decoder.prior.means.tolist() == [[1, 2], [3, 4]]
    assert model(tiny.build_batch()[0]).pred_boxes.dtype == torch.float32
    with pytest.raises(Exception, match="equally long"):
        GSPConfig(prior_means=[[0, 0]], prior_stds=[])


@pytest.mark.parametrize("fields", [{}, PROPOSALS, MASKS])
def test_degenerate_loss_is_finite(fields):
    model = tiny.build_gsp(**fields).train()
    model.bbox_predictor.layers[-1].bias.data[2:] = -30
    for counts in ((0, 0), (1, 20)):
        pixels, labels = tiny.build_batch(counts)
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(pixels, labels=labels).loss
        loss.backward()
        assert loss.isfinite()
        assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


@pytest.mark.parametrize("fields", [{}, PROPOSALS, MASKS])
def test_step_synchronizes_once(fields, monkeypatch):
    model, (pixels, labels), calls = tiny.build_gsp(**fields).train(), tiny.build_batch(), []
    for name in ("cpu", "item", "tolist", "__bool__", "__float__", "__int__", "nonzero"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, _name=name, _call=original: calls.append(_name) or _call(*a))
    model(pixels, labels=labels).loss.backward()
    assert calls == ["cpu"]


@pytest.mark.parametrize("fields", [{}, PROPOSALS, MASKS])
def test_unannotated_class_has_no_gradient(fields):
    model, (pixels, labels) = tiny.build_gsp(**fields), tiny.build_batch((0,))
    labels[0]["annotated_classes"] = torch.tensor([1.0, 0.0, 1.0])
    model(pixels, labels=labels).loss.backward()
    assert (model.class_embed.bias.grad != 0).tolist() == [True, False, True]


def test_initialization_matches_original():
    model = GSPDabDetrForObjectDetection(GSPConfig(**tiny.build_dab_fields(num_queries=300)))
    assert model.class_embed.bias.sigmoid().tolist() == pytest.approx([0.01] * 3)
    assert not model.bbox_predictor.layers[-1].weight.any()
    assert model.model.query_refpoint_embeddings.weight.std() > 0.8
    assert model.model.decoder.bbox_embed.layers[0].weight is model.bbox_predictor.layers[0].weight


def test_warm_start_reproduces_detr_encoder(models):
    directory, (pixels, mask, _) = InitCheckpoint.fetch(models["detr"]), make_padded_batch()
    model, new = initialize_gsp(directory, {"num_labels": 3})
    expected = initialize_baseline(directory, {})[0](pixels, mask).encoder_last_hidden_state
    actual = model.eval()(pixels, mask, output_hidden_states=True).encoder_last_hidden_state
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert not [name for name in new if "backbone" in name or "encoder.layers" in name or "mlp.fc1" in name]


def test_warm_start_attends_around_anchors(models):
    torch.manual_seed(0)
    model = initialize_gsp(InitCheckpoint.fetch(models["detr"]), {"num_labels": 3}).model.eval()
    for layer in model.model.decoder.layers:  # Leaves only the spatial term of the attention.
        for parameter in layer.cross_attn.cross_attn_query_content_proj.parameters():
            torch.nn.init.zeros_(parameter)
    output = model(torch.rand(1, 3, 80, 80), output_attentions=True)  # A 10x10 feature map.
    anchors = model.model.query_refpoint_embeddings.weight.sigmoid()
    is_inside = ((anchors[:, :2] > 0.1) & (anchors[:, :2] < 0.9)).all(1)
    for attention in output.cross_attentions:
        rows, columns = torch.unravel_index(attention[0, 0].argmax(-1), (10, 10))
        peaks = (torch.stack((columns, rows), 1) + 1) / 10
        assert (peaks - anchors[:, :2])[is_inside].abs().max() < 0.06
    assert anchors[:, 2:].min() < 0.06
    assert anchors[:, 2:].max() > 0.5


def test_stock_checkpoint_keeps_query_slice(models):
    stock = tf.DabDetrForObjectDetection.from_pretrained(models["dab"])
    labels = {"id2label": dict(enumerate("abc"))}
    model, new = initialize_gsp(InitCheckpoint.fetch(models["dab"]), labels | {"num_queries": 5})
    assert new == {"class_embed.weight", "class_embed.bias"}
    assert model.config.dropout == 0
    assert torch.equal(model.model.query_refpoint_embeddings.weight, stock.model.query_refpoint_embeddings.weight[:5])
    assert model.class_embed.bias.sigmoid().tolist() == pytest.approx([0.01] * 3)


def test_renamed_backbone_keys_load(tmp_path, models):
    weights = load_file(f"{models['dab']}/model.safetensors")
    shutil.copytree(models["dab"], tmp_path, dirs_exist_ok=True)
    save_file(
        {key.replace("conv_encoder.model.", "model."): value for key, value in weights.items()},
        tmp_path / "model.safetensors",
    )
    loaded = initialize_gsp(InitCheckpoint.fetch(str(tmp_path)), {}).model.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in weights.items() if "backbone" in key)
    save_file({key: value for key, value in weights.items() if "stages.1" not in key}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="lack the backbone"):
        initialize_gsp(InitCheckpoint.fetch(str(tmp_path)), {})


def test_unavailable_checkpoint_is_refused():
    with pytest.raises(CheckpointError, match="could not be fetched"):
        fetch_checkpoint("nobody/nothing")


@pytest.mark.slow
def test_checkpoint_loads_without_package(tmp_path, python, detector_run, phantom):
    save_checkpoint(tmp_path / "paper", tiny.build_gsp(), build_processor((48, 64)))
    path, directories = next(phantom.parent.glob("images/*")), [tmp_path / "paper", detector_run / "fold-0"]
    code = """
import json, transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file
for directory in sys.argv[2:]:
    processor = tf.AutoImageProcessor.from_pretrained(directory, trust_remote_code=True)
    autos = (tf.AutoModel, tf.AutoModelForObjectDetection)
    inputs = processor(Image.open(sys.argv[1]), return_tensors="pt")
    outputs = [auto.from_pretrained(directory, trust_remote_code=True)(**inputs) for auto in autos]
    best = tf.pipeline("object-detection", directory, trust_remote_code=True)(sys.argv[1], threshold=0)[0]
    print(json.dumps([[[one.logits.tolist(), one.pred_boxes.tolist()] for one in outputs], best]))
"""
    for directory, line in zip(directories, python(code, path, *directories).splitlines(), strict=True):
        outputs, best = json.loads(line)
        inputs = GSPImageProcessor.from_pretrained(directory)(Image.open(path), return_tensors="pt")
        expected = GSPDabDetrForObjectDetection.from_pretrained(directory)(**inputs)
        for logits, boxes in outputs:
            torch.testing.assert_close(torch.tensor(logits), expected.logits)
            torch.testing.assert_close(torch.tensor(boxes), expected.pred_boxes)
        predictor = load_predictor(directory, exact=True)
        actual = predictor(path, threshold=0)
        assert (best["label"], best["score"]) == (
            predictor.classes[actual.labels[0]],
            pytest.approx(actual.scores[0], abs=1e-4),
        )
        corners = torch.tensor(list(best["box"].values())).clamp(min=0).minimum(torch.tensor([100, 60] * 2))
        assert corners.tolist() == pytest.approx(actual.boxes[0], abs=1.01)
