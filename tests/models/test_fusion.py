"""Box refinement and fusion at inference, for models without mask outputs."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from configuration_gsp import GSPConfig
from spatialcontext.models.gsp.gsp_fusion import blend_boxes_with_masks, fuse_boxes, merge_duplicate_boxes
from spatialcontext.models.gsp.gsp_proposals import DenseOutput

PROPOSALS = {"proposals_per_class": 3, "encoder_layers": 0}


@pytest.mark.parametrize("columns", [20, 16])
def test_masks_refine_single_instance_boxes(columns):
    """The frame has 10 x `columns` cells, on a canvas of 10 x 20."""
    masks = torch.full((1, 2, 20, 40), -9.0)
    masks[:, :, 8:12, 12:20] = 9
    dense = DenseOutput(None, None, torch.tensor([[[0.5 / columns, 0.05]]]), masks, (10, 20))
    target = torch.tensor([8 / columns, 0.5, 4 / columns, 0.2])
    boxes = (target + torch.tensor([0.06, 0, 0, 0])).expand(1, 2, 4)
    mixed = blend_boxes_with_masks(boxes, torch.tensor([0, 1]), dense, classes=[0])[0]
    assert mixed[0].tolist() == pytest.approx((target + torch.tensor([0.02, 0, 0, 0])).tolist(), abs=0.015)
    assert torch.equal(mixed[1], boxes[0, 1])


def test_coarse_mask_keeps_small_box():
    masks, box = torch.full((1, 1, 20, 40), -9.0), torch.tensor([[[0.5, 0.5, 0.04, 0.08]]])
    masks[:, :, 9:11, 19:21] = 9
    dense = DenseOutput(None, None, torch.tensor([[[0.025, 0.05]]]), masks, (10, 20))
    torch.testing.assert_close(blend_boxes_with_masks(box, torch.tensor([0]), dense, classes=[0]), box)


def test_duplicates_merge_with_joint_score():
    """Queries alternate between two classes, and each has the same three boxes."""
    scores = torch.tensor([0.5, 0.5, 0.2]).repeat_interleave(2)
    logits = scores.logit()[:, None].where(torch.eye(2, dtype=torch.bool).repeat(3, 1), -30)[None]
    boxes = torch.tensor([[x, 0.5, 0.2, 0.2] for x in (0.5, 0.52, 0.1)]).repeat_interleave(2, 0)[None]
    merged, moved = merge_duplicate_boxes(logits, boxes, classes=[1])
    assert merged[0, 1::2].sigmoid().flatten().tolist() == pytest.approx([0, 0.75, 0, 0, 0, 0.2], abs=1e-6)
    assert moved[0, [1, 5], 0].tolist() == pytest.approx([0.51, 0.1])
    assert torch.equal(merged[0, ::2], logits[0, ::2])
    assert torch.equal(moved[0, ::2], boxes[0, ::2])


def test_fusion_averages_by_score():
    boxes = torch.tensor([[[x, 0.5, 0.2, 0.2] for x in (0.5, 0.9, 0.53, 0.1)]])
    sources = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])
    scores, fused = fuse_boxes(torch.tensor([[0.6, 0.8, 0.3, 0.4]]), boxes, sources)
    assert scores[0].tolist() == pytest.approx([0.45, 0.4, 0, 0.2])
    assert fused[0, [0, 1, 3], 0].tolist() == pytest.approx([0.51, 0.9, 0.1])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0.9, 0.7, 0.8, 0.6], [0.85, 0.65, 0, 0]),
        ([0.9, 0.5, 0.8, 0.7], [0.85, 0, 0, 0.6]),
        ([0.9, 0, 0.8, 0.7], [0.85, 0, 0, 0.35]),
        ([0.9, 0.4, 0.3, 0], [0.6, 0.2, 0, 0]),
    ],
)
def test_fusion_keeps_overlapping_instances(given, expected):
    boxes = torch.tensor([[[x, 0.5, 0.2, 0.2] for x in (0.5, 0.55, 0.5, 0.55)]])
    sources = torch.tensor([[1, 1, 0, 0], [0, 0, 1, 1]])
    scores, fused = fuse_boxes(torch.tensor([given]), boxes, sources)
    assert scores[0].tolist() == pytest.approx(expected)
    torch.testing.assert_close(fused, boxes)


@given(st.integers(0, 2**32), st.integers(1, 4))
def test_identical_sources_are_idempotent(seed, count):
    generator = torch.Generator().manual_seed(seed)
    scores, boxes = torch.rand(1, 6, generator=generator), 0.3 + 0.2 * torch.rand(1, 6, 4, generator=generator)
    sources = torch.eye(count).repeat_interleave(6, 1)
    fused_scores, fused = fuse_boxes(scores.repeat(1, count), boxes.repeat(1, count, 1), sources)
    kept = fused_scores[0] > 0
    torch.testing.assert_close(fused_scores[0, kept], scores[0])
    torch.testing.assert_close(fused[0, kept], boxes[0])


def test_scales_fuse_only_at_inference():
    pixels, labels = tiny.build_batch()
    pixels = torch.nn.functional.interpolate(pixels, (64, 64))
    baseline, same, larger = (tiny.build_gsp(**PROPOSALS, extra_views=views) for views in (None, [1], [1.5]))
    expected, doubled = baseline(pixels), same(pixels)
    torch.testing.assert_close(doubled.logits[:, :9].sigmoid(), expected.logits.sigmoid())
    torch.testing.assert_close(doubled.pred_boxes[:, :9], expected.pred_boxes)
    assert doubled.logits.shape == (3, 18, 3)
    assert doubled.logits[:, 9:].sigmoid().max() < 1e-6
    assert not torch.allclose(larger(pixels).logits, doubled.logits, atol=0.01)
    assert torch.equal(larger.train()(pixels, labels=labels).loss, baseline.train()(pixels, labels=labels).loss)
    with pytest.raises(Exception, match="needs proposals"):
        GSPConfig(extra_views=[1.5])


def test_fused_scores_have_finite_gradients():
    pixels = tiny.build_batch()[0].requires_grad_()
    model = tiny.build_gsp(**PROPOSALS, extra_views=[1.1, 1.5], lone_classes=[0, 1], merge_duplicates=True)
    model(pixels).logits.max().backward()
    assert pixels.grad.isfinite().all()
    assert pixels.grad.any()
