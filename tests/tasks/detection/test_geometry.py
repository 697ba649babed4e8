"""Boxes, augmentation, resizing and priors."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from spatialcontext import make_phantom
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.offsets import (
    choose_anchors,
    collect_offsets,
    find_instruments,
    fit_gaussians,
    split_bimodal_offsets,
)
from spatialcontext.data.validation import ClassRoles
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.structures import boxes, masks
from spatialcontext.structures.images import load_rgb
from spatialcontext.tasks.detection.augmentation import (
    augment_class_maps,
    augment_images,
    sample_augmentation,
    transform_boxes,
)
from spatialcontext.tasks.detection.frame_store import rasterize_frame
from spatialcontext.tasks.detection.geometry import (
    Roi,
    choose_roi,
    choose_size,
    compute_default_proposal_count,
    is_fine_grained,
)
from spatialcontext.tasks.detection.initialization import build_processor
from spatialcontext.tasks.detection.model_config import _build_decoding_fields
from spatialcontext.tasks.detection.recipes import QUICK, Augmentation

sides = st.floats(0, 4000)


@given(sides, sides, sides, sides)
def test_box_conversions_are_inverses(x, y, width, height):
    corners = boxes.xywh_to_xyxy(np.array([x, y, width, height]))
    assert boxes.xyxy_to_xywh(corners) == pytest.approx([x, y, width, height], abs=1e-9)
    assert boxes.xyxy_to_cxcywh(corners) == pytest.approx([x + width / 2, y + height / 2, width, height], abs=1e-9)
    assert boxes.cxcywh_to_xyxy(boxes.xyxy_to_cxcywh(corners)) == pytest.approx(corners, abs=1e-9)


@given(st.integers(0, 2**32), st.integers(50, 110), st.integers(30, 50), st.sampled_from([None, Roi(0.7, [1])]))
def test_augmented_boxes_match_masks(seed, left, top, close_up):
    mask = np.zeros((100, 200), bool)
    mask[top : top + 20, left : left + 40] = True
    frame = tiny.build_frame(1, 1, [[left, top, left + 40, top + 20]], [1])
    frame.ground_truth.outlines = [masks.encode(mask)]
    class_map, boundary_points = rasterize_frame(frame, frame.ground_truth.outlines, (100, 200))
    augmentation = sample_augmentation(
        frame, Augmentation(zoom=(0.7, 1.2), stretch=0.2, shift=0.02, roll=20), (100, 200), close_up, seed
    )
    images = augment_images(
        torch.from_numpy(np.stack([mask * 255] * 3).astype(np.uint8))[None], [augmentation], (100, 200)
    )
    class_maps = augment_class_maps(torch.from_numpy(class_map)[None], [augmentation], (100, 200))
    moved, kept = transform_boxes(boundary_points, augmentation.transform)
    assert kept.all()
    assert set(class_maps.unique().tolist()) == {0, 2}
    expected = masks.get_box(masks.encode(images[0, 0].numpy() > 0.5))
    assert boxes.cxcywh_to_xyxy(moved[0]) * [200, 100, 200, 100] == pytest.approx(expected, abs=2)


def test_invisible_box_is_dropped():
    _, boundary_points = rasterize_frame(
        tiny.build_frame(1, 1, [[0, 0, 10, 10], [90, 40, 110, 60]], [0, 1]), [None] * 2, (100, 200)
    )
    moved, kept = transform_boxes(boundary_points, np.diag([2.0, 2.0, 1.0]))
    assert kept.tolist() == [False, True]
    assert moved[0] == pytest.approx([0.5, 0.5, 0.2, 0.4])


@pytest.mark.parametrize("shape", [(480, 854), (512, 640), (30, 20)])
def test_preprocessor_matches_image_processor(shape):
    stripes = np.zeros((*shape, 3), np.uint8)
    stripes[:, ::3] = stripes[::5] = 255
    processor = build_processor((56, 98))
    expected = processor(Image.fromarray(stripes), return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(Preprocessor(processor.to_dict())(stripes), expected, atol=1e-5, rtol=0)


def test_16_bit_gray_is_rescaled(tmp_path):
    for suffix in (".png", ".tif"):
        Image.fromarray(np.linspace(0, 65535, 256).astype(np.uint16)[None]).save(tmp_path / f"ramp{suffix}")
        assert load_rgb(tmp_path / f"ramp{suffix}")[0, :, 1].tolist() == list(range(256))


def test_prior_matches_equations_1_and_2():
    frames = [tiny.build_frame(n, n, [[0, 0, 100, 50], [70 + 4 * n, 45, 80 + 4 * n, 55]], [0, 1]) for n in range(12)]
    frames.append(tiny.build_frame(99, 99, [[0, 0, 100, 50], [0, 0, 5, 5]], [0, 2]))
    (gaussian,) = fit_gaussians(collect_offsets(frames, [0], [1, 2]), two_sided=True)
    offsets = (25 + 4 * np.arange(12)) / 100
    assert (gaussian.dependent, gaussian.anchor, gaussian.count) == (1, 0, 12)
    assert gaussian.mean == pytest.approx([offsets.mean(), 0.5])
    assert gaussian.std == pytest.approx([offsets.std(), 0.1])


@given(st.integers(0, 2**32), st.integers(40, 400))
def test_only_two_sided_offsets_are_split(seed, count):
    random = np.random.default_rng(seed)
    offsets = random.normal([1.62, 0.3], 0.23, (count, 2))
    assert len(split_bimodal_offsets(offsets)) == len(split_bimodal_offsets(random.uniform(-2, 2, (count, 2)))) == 1
    offsets[::3, 0] *= -1
    assert [side[:, 0].mean() for side in split_bimodal_offsets(offsets)] == pytest.approx([-1.62, 1.62], abs=0.3)


def test_two_sided_phantom_has_mirrored_gaussians(tmp_path):
    frames = load_annotated_dataset(
        make_phantom(tmp_path / "data", videos=8, frames=6, size=(100, 60), two_sided=True)
    ).frames
    offsets = collect_offsets(frames, [0], [2])
    (left, right), (single,) = fit_gaussians(offsets, two_sided=True), fit_gaussians(offsets, two_sided=False)
    assert left.mean[0] < -0.6
    assert right.mean[0] > 0.6
    assert abs(single.mean[0]) < 0.3
    assert left.mean[1] == pytest.approx(right.mean[1], abs=0.3)


def test_phantom_is_deterministic(tmp_path, phantom):
    repeated = make_phantom(tmp_path / "again", videos=6, frames=5, size=(100, 60))
    assert repeated.read_bytes() == phantom.read_bytes()
    frames = load_annotated_dataset(phantom).frames
    assert [frame.digest for frame in frames] == [frame.digest for frame in load_annotated_dataset(repeated).frames]
    assert choose_anchors(frames, 3, []) == [0, 1]


def test_instruments_are_not_anchors():
    assert find_instruments(["tool", "L-hook", "NeedleDriver", "stool", "cystic_duct", "Grasper 2"]) == [0, 1, 2, 5]
    frames = [tiny.build_frame(1, 1, [[0, 0, 200, 100], [0, 0, 50, 50], [0, 0, 5, 5]], [0, 1, 2])]
    assert choose_anchors(frames, 3, instruments=[0]) == [1]


def test_size_and_proposals_follow_data():
    large, small = ([tiny.build_frame(1, 1, [[0, 0, side, side]] * 12, [0] * 12)] for side in (50, 3))
    assert np.prod(choose_size(large, 3, QUICK, 14)) == pytest.approx(QUICK.pixels[0], rel=0.15)
    assert np.prod(choose_size(small, 3, QUICK, 14)) == pytest.approx(QUICK.pixels[1], rel=0.15)
    assert compute_default_proposal_count(small) > 12
    assert compute_default_proposal_count(small + [tiny.build_frame(2, 2, [[0, 0, 9, 9]], [0])] * 40) == 5


def make_scattered_frames(radius, side=12, count=4):
    """Frames with a large anchor and small classes that lie `spread` around a point."""
    random = np.random.default_rng(0)
    frames = []
    for index in range(40):
        corners = (random.uniform(0.3, 0.6, 2) + random.uniform(-radius, radius, (count, 2))).clip(0, 0.85) * [200, 100]
        small = np.concatenate((corners, corners + side), 1)
        frames.append(
            tiny.build_frame(index, index, [[0, 0, 150, 80], *small], range(count + 1), class_count=count + 1)
        )
    return frames, ClassRoles([0], list(range(1, count + 1)), []), count + 1


def test_roi_needs_small_clustered_classes():
    assert choose_roi(*make_scattered_frames(0.1)) == Roi(0.55, [1, 2, 3, 4])
    assert choose_roi(*make_scattered_frames(0.6, count=9)) is None
    assert choose_roi(*make_scattered_frames(0.0, side=50)) is None


@pytest.mark.parametrize(("has_masks", "instruments", "expected"), [(True, [2], [2]), (False, [2], []), (True, [], [])])
def test_decoding_fields(has_masks, instruments, expected):
    boxes = [[0, 0, 50, 50], [0, 0, 4, 40], [0, 0, 30, 30], [40, 40, 70, 70]]
    frame = tiny.build_frame(1, 1, boxes, [0, 1, 2, 2])
    frame.ground_truth.outlines = [masks.from_box(box, 200, 100) if has_masks else None for box in boxes]
    fields = _build_decoding_fields([frame], ClassRoles([0], [1], instruments), (100, 200), 14, has_query_masks=True)
    assert fields["max_instances"] == [1, 100, 100]
    assert fields["connected_classes"] == expected
    assert fields["mask_box_weights"] == [0.9, 0, 0.9 * len(expected)]


@pytest.mark.parametrize(("side", "count", "expected"), [(30, 1, False), (8, 1, True), (30, 3, True)])
def test_fine_grained_detection(side, count, expected):
    boxes = [[40 * index, 10, 40 * index + side, 10 + side] for index in range(count)]
    frames = [tiny.build_frame(index, index, boxes * 2, [0] * count + [1] * count, class_count=2) for index in range(4)]
    assert is_fine_grained(frames, ClassRoles([0], [1], []), 2) == expected
