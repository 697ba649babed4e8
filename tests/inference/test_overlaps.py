"""Drawn masks of different classes do not overlap, and raw masks are unchanged."""

import numpy as np
import pytest
import tiny
import torch

from spatialcontext.inference.mask_upsampling import upsample_masks
from spatialcontext.structures import masks

SIZE = 20
BOXES = [[0, 0, 20, 20], [5, 5, 15, 15]]


def upsample_constant_masks(labels, logits, for_drawing=True):
    candidates = tiny.build_findings(BOXES, labels, [0.9, 0.6])
    candidates.mask_logits = [np.full((4, 4), value, np.float32) for value in logits]
    return upsample_masks([candidates], [(SIZE, SIZE)], torch.device("cpu"), for_drawing)[0]


def list_areas(rles):
    return [masks.get_area(rle) for rle in rles]


@pytest.mark.parametrize(
    ("labels", "logits", "expected_areas"),
    [([0, 1], [1, 2], [300, 100]), ([0, 1], [2, 1], [400, 0]), ([0, 0], [1, 2], [400, 100])],
)
def test_highest_logit_wins_between_classes(labels, logits, expected_areas):
    detections = upsample_constant_masks(labels, logits)
    assert list_areas(detections.resolve_overlaps()) == expected_areas
    assert list_areas(detections.take([1, 0]).resolve_overlaps()) == expected_areas[::-1]
    assert list_areas(detections.outlines) == [400, 100]


def test_smaller_mask_wins_without_logits():
    stored = upsample_constant_masks([0, 1], [2, 1], for_drawing=False)
    assert list_areas(stored.resolve_overlaps()) == [300, 100]


def test_ground_truth_keeps_overlap():
    ground_truth = tiny.build_findings(BOXES, [0, 1], masks=[masks.from_box(box, SIZE, SIZE) for box in BOXES])
    assert list_areas(ground_truth.resolve_overlaps()) == [400, 100]
