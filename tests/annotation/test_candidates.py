import cv2
import pytest
from videos import write_video

from spatialcontext.annotation.candidates import (
    MIN_RELATIVE_SHARPNESS,
    compute_sharpness,
    is_in_body,
    sample_video_frames,
)
from spatialcontext.data.phantom import generate_phantom_frames


@pytest.fixture(scope="module")
def image():
    return generate_phantom_frames(1, (200, 120))[0]


def test_in_body_filter(image):
    assert is_in_body(image)
    assert not is_in_body(image[..., [2, 0, 1]])
    assert not is_in_body(0 * image)


def test_blur_lowers_sharpness(image):
    assert compute_sharpness(cv2.GaussianBlur(image, (0, 0), 5)) < MIN_RELATIVE_SHARPNESS * compute_sharpness(image)


@pytest.mark.parametrize(("frame_count", "expected_times"), [(2, [0, 250, 500]), (3, range(0, 520, 25))])
def test_long_recording_is_sampled_at_keyframes_if_they_suffice(tmp_path, image, frame_count, expected_times):
    path = write_video(tmp_path / "op.mp4", [image[:32, :32].copy()] * 600, range(0, 600_000, 1000))
    times = [frame.time for frame in sample_video_frames(path, frame_count)]
    assert times[:21] == pytest.approx(list(expected_times), abs=1)
