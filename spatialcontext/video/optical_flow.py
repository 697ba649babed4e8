"""Dense optical flow between grayscale thumbnails, and the detection of cuts and fast motion."""

import threading
from functools import cache, cached_property

import cv2
import numpy as np

from spatialcontext.structures.boxes import Array
from spatialcontext.video.frames import VideoFrame

MAX_THUMBNAIL_SIDE = 320
MIN_THUMBNAIL_SIDE = 64  # For OpenCV's image pyramid.
FAST_MOTION_THRESHOLD = 0.06  # The mean displacement, as a fraction of the longer side.
MIN_SCENE_CORRELATION = 0.75  # Between the warped source and the target. A lower one is a cut.
MAX_SCENE_DIFFERENCE = 22  # Their mean absolute difference in gray levels. A higher one is a cut.
NOISE_VARIANCE = 9.0  # Added to the covariance and the variances, so that two uniform frames correlate.
_BOX_SAMPLE_FRACTIONS = np.array([[0.2], [0.35], [0.5], [0.65], [0.8]])
_thread_state = threading.local()  # An estimator reuses its buffers, so threads cannot share one.


def make_thumbnail(frame: VideoFrame) -> Array:
    """Return the (height, width) uint8 grayscale image on which flow is computed."""
    thumbnail = frame.to_grayscale(MAX_THUMBNAIL_SIDE)
    if min(thumbnail.shape) < MIN_THUMBNAIL_SIDE:
        return cv2.resize(thumbnail, np.maximum(thumbnail.shape[::-1], MIN_THUMBNAIL_SIDE))
    return thumbnail


@cache
def _build_pixel_grid(height: int, width: int) -> Array:
    """Return the (height, width, 2) xy coordinates."""
    return np.dstack(np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32)))


class OpticalFlow:
    """The motion from the thumbnail `source` to the thumbnail `target`.

    Attributes:
        flow: (height, width, 2) backward flow: the xy offset in pixels from each target pixel to its source.
    """

    def __init__(self, source: Array, target: Array) -> None:
        if not hasattr(_thread_state, "estimator"):
            _thread_state.estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._is_resized = source.shape != target.shape
        self.source = cv2.resize(source, target.shape[::-1]) if self._is_resized else source
        self.target = target
        self.flow = _thread_state.estimator.calc(target, self.source, None)
        self._source_coordinates = self.flow + _build_pixel_grid(*target.shape)

    def warp(self, values: Array) -> Array:
        """Warp a (height, width) map from the source thumbnail to the target."""
        return cv2.remap(values, self._source_coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def warp_box(self, box: Array) -> Array:
        """Translate a normalized (4,) xyxy box from the source to the target, by the median flow inside it.

        The flow is defined at target pixels, so the new location is found by fixed-point iteration.
        """
        size = np.array(self.target.shape[::-1])
        warped_box = box
        for _ in range(2):
            points = warped_box[:2] + (warped_box[2:] - warped_box[:2]) * _BOX_SAMPLE_FRACTIONS
            columns, rows = (points * size).clip(0, size - 1).astype(int).T
            samples = np.sort(self.flow[rows[:, None], columns].reshape(-1, 2), 0)
            shift = samples[len(samples) // 2] / size  # Several times faster than `np.median` on so few values.
            warped_box = (box.reshape(2, 2) - shift).ravel()
        return warped_box.clip(0, 1)

    @property
    def is_fast(self) -> bool:
        """Whether the mean displacement exceeds `FAST_MOTION_THRESHOLD`."""
        mean_displacement = np.linalg.norm(self.flow[::4, ::4], axis=-1).mean()
        return bool(mean_displacement > FAST_MOTION_THRESHOLD * max(self.target.shape))

    @cached_property
    def is_cut(self) -> bool:
        """Whether the target is another scene: its size changed, or the warped source does not match it."""
        if self._is_resized:
            return True
        warped = self.warp(self.source)[::2, ::2].astype(np.float32)
        target = self.target[::2, ::2].astype(np.float32)
        covariance = np.mean((warped - warped.mean()) * (target - target.mean()))
        variance_product = (warped.var() + NOISE_VARIANCE) * (target.var() + NOISE_VARIANCE)
        correlation = (covariance + NOISE_VARIANCE) / np.sqrt(variance_product)
        return bool(correlation < MIN_SCENE_CORRELATION or np.abs(warped - target).mean() > MAX_SCENE_DIFFERENCE)
