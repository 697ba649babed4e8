"""The app's own drawings: the prior map, and the marker of a click."""

import cv2
import numpy as np
from PIL import Image

from spatialcontext.app.models import Click
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.visualization.drawing import LegendEntry, draw_instances, draw_legend

PRIOR_MAP_CAPTION = "Expectation from the prior, NOT a detection"
_PRIOR_MAP_COLOR = np.array([0, 255, 255])  # No tissue is cyan.
_CYAN_COLOR_INDEX = 5
_MARKER_SIZE = 25


def draw_prior_map(detector: DetectionPredictor, image: Array, detections: Findings, class_name: str) -> Array:
    """Return `image` in grayscale, tinted where the prior expects `class_name` given the anchors in `detections`."""
    anchors = detections.take(np.isin(detections.labels, detector.anchors))
    height, width = image.shape[:2]
    scores = detector.compute_prior_map(anchors, width, height)[..., detector.classes.index(class_name)]
    resized_scores = Image.fromarray(scores.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR)
    alpha = 0.75 * np.asarray(resized_scores)[..., None]
    overlay = (image.mean(2, keepdims=True) * (1 - alpha) + _PRIOR_MAP_COLOR * alpha).astype(np.uint8)
    class_entry = LegendEntry(class_name, _CYAN_COLOR_INDEX) if len(anchors) else LegendEntry("No anchor was detected")
    return draw_legend(draw_instances(overlay, anchors), [LegendEntry(PRIOR_MAP_CAPTION), class_entry])


def draw_click(image: Array, click: Click) -> None:
    """Draw a white cross with a black border at `click`, in place."""
    point = click.to_image_point(image)
    cv2.drawMarker(image, point, (0, 0, 0), cv2.MARKER_CROSS, _MARKER_SIZE, 7)
    cv2.drawMarker(image, point, (255, 255, 255), cv2.MARKER_CROSS, _MARKER_SIZE, 3)
