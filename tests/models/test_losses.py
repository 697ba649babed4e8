"""The proposal and mask losses, for one class on 2x2 cells. Its box fills the first cell, and every logit is 0."""

import math

import pytest
import tiny
import torch

from configuration_gsp import GSPConfig
from spatialcontext.models.gsp import gsp_mask_loss
from spatialcontext.models.gsp.gsp_boxes import compute_cell_centers
from spatialcontext.models.gsp.gsp_loss import Matches, compute_proposal_loss, pad_targets
from spatialcontext.models.gsp.gsp_mask_head import MaskResiduals
from spatialcontext.models.gsp.gsp_proposals import DenseOutput

BOX = torch.tensor([[0.25, 0.25, 0.5, 0.5]])
CENTERS = compute_cell_centers((2, 2), torch.device("cpu"))[None]
DENSE = DenseOutput(torch.zeros(1, 4, 1), BOX.expand(1, 4, 1, 4), CENTERS, torch.zeros(1, 1, 4, 4), (2, 2))


def build_targets(**entries):
    labels = [{"class_labels": torch.tensor([0]), "boxes": BOX} | entries]
    targets = pad_targets(labels, DENSE.logits, across_processes=False)
    return gsp_mask_loss.build_mask_targets(DENSE, labels, targets), targets


def compute_query_loss(dense, mask_targets, targets):
    residuals = MaskResiduals(torch.zeros(1, 1, 2), torch.ones(1, 2, 4, 4))
    matches = Matches(*torch.zeros(4, 1, dtype=torch.long))
    return gsp_mask_loss.compute_query_mask_loss(dense, residuals, mask_targets, targets, matches)


def test_proposal_loss_values():
    heatmap = [1, math.exp(-3.125), math.exp(-3.125), math.exp(-6.25)]  # The standard deviation is 0.4 cells.
    losses = compute_proposal_loss(DENSE, build_targets()[1], GSPConfig(**tiny.build_dab_fields()))
    assert losses["loss_dense_ce"].item() == pytest.approx(2 * math.log(2) * sum((0.5 - x) ** 2 for x in heatmap))
    assert losses["loss_dense_box"].item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("compute_loss", "dice_weight", "entropy_weight"),
    [
        (gsp_mask_loss.compute_sigmoid_mask_loss, 4, 10),
        (gsp_mask_loss.compute_softmax_mask_loss, 12, 36),
        (compute_query_loss, 4, 10),
    ],
)
def test_mask_loss_values(compute_loss, dice_weight, entropy_weight):
    def check_loss(positive_count, pixel_count, **entries):
        dice = 1 - positive_count / (0.25 * pixel_count + positive_count)
        expected = dice_weight * dice + entropy_weight * math.log(2) * pixel_count / 16
        assert compute_loss(DENSE, *build_targets(**entries)).item() == pytest.approx(expected)

    mask = torch.zeros(4, 4)
    mask[0, :2] = 1
    ignore_mask = torch.zeros(4, 4)
    ignore_mask[2:] = 1
    check_loss(4, 16)
    check_loss(4, 16, masks=torch.zeros(1, 4, 4))
    check_loss(2, 16, masks=mask[None])
    check_loss(2, 8, masks=mask[None].bool(), ignore_mask=ignore_mask)
    check_loss(2, 16, class_map=mask, has_mask=torch.ones(1))
    check_loss(2, 8, class_map=mask + gsp_mask_loss.IGNORE_INDEX * ignore_mask, has_mask=torch.ones(1))


@pytest.mark.parametrize(
    "compute_loss", [gsp_mask_loss.compute_sigmoid_mask_loss, gsp_mask_loss.compute_softmax_mask_loss]
)
def test_unannotated_class_has_no_mask_loss(compute_loss):
    assert compute_loss(DENSE, *build_targets(annotated_classes=torch.zeros(1))).item() == pytest.approx(0, abs=1e-6)


def test_wrong_mask_count_is_rejected():
    with pytest.raises(ValueError, match=r"must have shape \(1, height, width\)"):
        build_targets(masks=torch.zeros(2, 4, 4))
