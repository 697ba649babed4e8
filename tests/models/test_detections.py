"""Decoding queries into detections, and the ROI pass."""

import pytest
import tiny
import torch

from configuration_gsp import GSPConfig
from modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext.models.gsp.gsp_detections import PassOutput, decode_detections
from spatialcontext.models.gsp.gsp_mask_head import MaskResiduals
from spatialcontext.models.gsp.gsp_prior import GaussianSpatialPrior
from spatialcontext.models.gsp.gsp_roi import compute_roi_centers, crop_and_resize, merge_passes
from spatialcontext.models.gsp.gsp_vit import CachedHiddenStates, run_frozen_blocks
from spatialcontext.tasks.detection.init_checkpoint import InitCheckpoint
from spatialcontext.tasks.detection.initialization import initialize_gsp

MASKS = {"proposals_per_class": 3, "encoder_layers": 0, "outlines": True, "query_masks": True}
SOLE_INSTANCE = {"max_instances": [1], "mask_box_weights": [1], "mask_score_weights": [1]}
MIXED_CLASSES = {"max_instances": [1, 1, 5], "mask_box_weights": [0.9, 0.9, 0], "mask_score_weights": [0.8, 0.8, 0]}


def make_config(**fields):
    return GSPConfig(**tiny.build_dab_fields(**MASKS | {"num_labels": 1} | fields))


def make_pass(probabilities, scores=(0.5,), boxes=((0.5, 0.5, 0.2, 0.2),), residuals=None):
    return PassOutput(probabilities[None], torch.tensor(scores)[None], torch.tensor(boxes)[None], residuals)


def test_sole_instance_spans_gap_and_drops_outlier():
    probabilities = torch.zeros(1, 40, 80)
    probabilities[0, 10:20, 8:20], probabilities[0, 10:20, 22:32], probabilities[0, 30:36, 60:70] = 0.9, 0.6, 0.6
    detections = decode_detections(make_pass(probabilities), make_config(**SOLE_INSTANCE))
    assert (detections.boxes[0, 0] * torch.tensor([80, 40] * 2)).tolist() == pytest.approx([20, 15, 24, 10], abs=0.5)
    assert torch.equal(detections.mask_logits[0, 0] > 0, (probabilities[0] > 0) & (torch.arange(80) < 40))
    assert detections.scores.item() == pytest.approx((120 * 0.9 + 100 * 0.6) / 220)


def test_connected_class_has_one_unclipped_instance_for_each_component():
    probabilities = torch.zeros(1, 40, 80)
    probabilities[0, 4:8, 2:78], probabilities[0, 24:32, 10:30] = 0.9, 0.8
    boxes = [(0.1, 0.15, 0.1, 0.1), (0.8, 0.15, 0.2, 0.1), (0.25, 0.7, 0.1, 0.1)]  # Two on the first component.
    config = make_config(**SOLE_INSTANCE | {"max_instances": [9], "connected_classes": [0]})
    detections = decode_detections(make_pass(probabilities, (0.6, 0.5, 0.4), boxes), config)
    assert detections.scores[0].tolist() == pytest.approx([0.9, 0, 0.8], abs=1e-6)
    assert (detections.mask_logits[0] > 0).sum((1, 2)).tolist() == [4 * 76, 0, 8 * 20]


def test_mask_weights_blend_box_and_score():
    probabilities = torch.zeros(1, 40, 80)
    probabilities[0, 10:20, 8:24] = 0.9
    config = make_config(max_instances=[1], mask_box_weights=[0.5], mask_score_weights=[0.5])
    detections = decode_detections(make_pass(probabilities, [0.4]), config)
    assert detections.scores.item() == pytest.approx(0.6)
    assert detections.boxes[0, 0, :2].tolist() == pytest.approx([0.35, 0.4375])


def test_residual_changes_mask_but_not_mask_score():
    probabilities = torch.zeros(1, 40, 80)
    probabilities[0, 10:20, 8:24] = 0.9
    pixel_features = torch.zeros(1, 1, 40, 80)
    pixel_features[..., 16:] = 1
    output = make_pass(probabilities, residuals=MaskResiduals(torch.full((1, 1, 1), -9.0), pixel_features))
    detections = decode_detections(output, make_config(**SOLE_INSTANCE))
    assert (detections.mask_logits > 0).sum() == 80
    assert detections.scores.item() == pytest.approx(0.9)


def test_touching_instances_split_mask_and_duplicates_merge():
    probabilities = torch.zeros(1, 40, 80)
    probabilities[0, 10:30, 10:50] = 0.9
    boxes = [[0.26, 0.5, 0.3, 0.5], [0.49, 0.5, 0.3, 0.5], [0.26, 0.5, 0.29, 0.5]]
    detections = decode_detections(make_pass(probabilities, [0.6, 0.8, 0.5], boxes), make_config())
    assert detections.scores[0].tolist() == pytest.approx([0.8, 0.8, 0], abs=1e-5)
    first, second = detections.mask_logits[0, :2] > 0
    assert torch.equal(first ^ second, probabilities[0] > 0)
    assert first.sum() == second.sum()


@pytest.mark.parametrize("roi", [{}, {"close_up": 0.6, "close_up_classes": [1, 2], "close_up_centre": [0.5, 0.5]}])
def test_every_output_of_every_class_depends_on_prior(roi):
    pixels = torch.randn(3, 3, 96, 128, generator=torch.Generator().manual_seed(0))
    biased, unbiased = (
        tiny.build_gsp(**MASKS, **MIXED_CLASSES, **roi, prior_strength=value)(pixels) for value in (10, 0)
    )
    labels = biased.logits[0].argmax(-1)
    for label in range(3):
        for key in ("logits", "pred_boxes", "pred_masks"):
            assert (biased[key] - unbiased[key])[:, labels == label].abs().max() > 1e-5, (label, key)


def test_new_mask_head_leaves_outputs_unchanged(tmp_path):
    model = tiny.build_gsp(**MASKS | MIXED_CLASSES | {"query_masks": False})
    model.save_pretrained(tmp_path)
    extended = type(model).from_pretrained(tmp_path, query_masks=True)
    pixels = tiny.build_batch()[0]
    torch.testing.assert_close(extended(pixels).pred_masks, model(pixels).pred_masks)


def test_roi_center_follows_first_pass_prior_or_config():
    probabilities = torch.zeros(1, 2, 20, 20)
    probabilities[0, 0, 8:12, 8:12] = 1
    probabilities[0, 1, 9:11, 4:6] = probabilities[0, 1, 9:11, 14:16] = 0.8
    prior = {"prior_means": [[1.25, 0.0]], "prior_stds": [[0.3, 0.3]], "prior_pairs": [[1, 0]]}

    def compute_center(**fields):
        config = make_config(num_labels=2, close_up=0.4, close_up_classes=[1], **prior | fields)
        return compute_roi_centers(probabilities, GaussianSpatialPrior(config), config)[0].tolist()

    assert compute_center(prior_strength=0) == pytest.approx([0.5, 0.5])
    assert compute_center(prior_strength=5) == pytest.approx([0.75, 0.5], abs=0.02)
    assert compute_center(prior_strength=5, prior_shifts_roi=False) == pytest.approx([0.5, 0.5])
    assert compute_center(close_up_centre=[0.05, 0.6]) == pytest.approx([0.2, 0.6])


def test_roi_outputs_map_to_image_coordinates():
    image = torch.zeros(1, 1, 80, 120)
    image[..., 40:50, 78:90] = 1
    centers = torch.tensor([[0.65, 0.55]])
    crop = crop_and_resize(image, centers, 0.5, (40, 60))
    roi = make_pass(crop[0], [0.9], [[0.6, 0.525, 0.2, 0.25]], MaskResiduals(torch.ones(1, 1, 1), crop))
    first_residuals = MaskResiduals(torch.ones(1, 1, 1), torch.full_like(crop, 3))
    first = make_pass(torch.zeros(1, 40, 60), [0.7], [[0.7, 0.56, 0.1, 0.1]], first_residuals)
    merged = merge_passes(first, roi, centers, make_config(close_up=0.5, close_up_classes=[0]))
    torch.testing.assert_close(merged.class_probabilities, image / 2, atol=1e-4, rtol=0)
    expected_residuals = torch.cat((torch.full_like(image, 3), image), 1)
    torch.testing.assert_close(merged.residuals.compute_logits(), expected_residuals, atol=1e-4, rtol=0)
    assert merged.scores[0].tolist() == pytest.approx([0, 0.9])
    assert merged.boxes[0, 1].tolist() == pytest.approx([0.7, 0.5625, 0.1, 0.125])


def test_extra_proposals_do_not_affect_typical_frame():
    model = tiny.build_gsp(**MASKS | {"proposals_per_class": 20, "usual_proposals": 3}).train()
    model.model.proposer.score.layers[-1].bias.data -= 20
    pixels = tiny.build_batch()[0]
    torch.testing.assert_close(model(pixels).pred_boxes[:, :9], model(pixels, proposals_per_class=3).pred_boxes)


def test_cached_states_give_same_loss(models):
    model = initialize_gsp(
        InitCheckpoint.fetch(models["dino"]), MASKS | {"num_labels": 3, "hidden_size": 32}
    ).model.train()
    pixels, labels = tiny.build_batch()
    for depth in (1, 2):
        cached = CachedHiddenStates(run_frozen_blocks(model.model.vision_model, pixels, depth), depth, (48, 64))
        torch.testing.assert_close(model(cached, labels=labels).loss, model(pixels, labels=labels).loss)


def test_training_invalidates_calibration_only_when_saved(tmp_path):
    model = tiny.build_gsp(**MASKS, int8=True, familiar={"weights": [1.0], "least": 0.0}, lineage={"complete": True})
    pixels, labels = tiny.build_batch()
    expected = model.config.to_dict()
    model.train()(pixels, labels=labels)
    assert model.config.to_dict() == expected
    model.eval().save_pretrained(tmp_path)
    saved = GSPConfig.from_pretrained(tmp_path)
    assert (saved.int8, saved.familiar, saved.lineage) == (False, None, {"complete": False})


def test_invalid_class_field_is_rejected():
    with pytest.raises(Exception, match="mask_box_weights needs 1 values"):
        make_config(mask_box_weights=[2])


def test_frozen_blocks_stay_frozen_on_loading(detector_run):
    backbone = GSPDabDetrForObjectDetection.from_pretrained(detector_run / "final").model.vision_model
    is_trained = [next(module.parameters()).requires_grad for module in (backbone.embeddings, *backbone.encoder.layer)]
    assert is_trained == [False, False, True]
