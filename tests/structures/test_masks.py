import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from spatialcontext.structures import masks


@given(st.integers(0, 2**32), st.integers(0, 3), st.integers(0, 3), st.integers(0, 2), st.floats(0, 1))
def test_encode_patch_equals_encode(seed, left, top, margin, density):
    patch = np.random.default_rng(seed).random((5, 4)) <= density
    mask = np.pad(patch, ((top, margin), (left, margin)))
    assert masks.encode_patch(patch, left, top, mask.shape[1], mask.shape[0]) == masks.encode(mask)


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(0, 9), st.integers(0, 9), st.floats(0, 1))
def test_decode_patch_equals_decode(seed, scale, left, top, density):
    mask = (np.random.default_rng(seed).random((10, 10)) <= density).repeat(scale, 0).repeat(scale, 1)
    rows, columns = slice(top * scale, 8 * scale), slice(left * scale, (left + 4) * scale)
    np.testing.assert_array_equal(masks.decode_patch(masks.encode(mask), rows, columns), mask[rows, columns])


def test_intersection_area():
    assert masks.get_intersection_area(masks.from_box([0, 0, 6, 4], 10, 8), masks.from_box([4, 1, 9, 8], 10, 8)) == 6


def test_central_pixel_is_foreground():
    mask = np.zeros((9, 9), bool)
    mask[:, 0] = mask[4, 8] = True
    assert masks.find_central_pixel(masks.encode(mask)) == (0, 4)
