"""A linear classifier that rejects frames unlike the training frames, such as a face or the operating room."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import load_rgb
from spatialcontext.visualization.fonts import get_matplotlib_data_path

RELATIVE_THRESHOLD = 0.55  # On the axis from the reference photograph (0) to the mean training frame (1).
MAX_REJECTED_FRACTION = 0.1  # Of the training frames. If more are rejected, the features do not separate the two.
MIN_FEATURE_COUNT = 128  # Fewer features encode little more than color, which also differs between hospitals.


class OodClassifier(NamedTuple):
    """A frame is out of distribution if the dot product of its features with `weights` is below `threshold`."""

    weights: Array  # (feature_count,)
    threshold: float

    @classmethod
    def from_json(cls, content: dict[str, Any] | None) -> Self | None:
        """Parse a config's `familiar` field."""
        return cls(np.array(content["weights"]), content["least"]) if content else None

    def to_json(self) -> dict[str, Any]:
        return {"weights": self.weights.astype(float).round(5).tolist(), "least": round(self.threshold, 5)}

    def is_out_of_distribution(self, features: Array) -> bool:
        return bool(features @ self.weights < self.threshold)


def load_reference_photograph() -> Array:
    """Return the portrait among Matplotlib's sample files, as (600, 512, 3) uint8."""
    return load_rgb(get_matplotlib_data_path("sample_data", "grace_hopper.jpg"))


def fit_ood_classifier(
    training_features: Sequence[Array] | Array, extract_features: Callable[[Array], Array]
) -> OodClassifier | None:
    """Fit the direction from a photograph to the training frames, which cancels what all images have in common.

    Args:
        training_features: (frame_count, feature_count).
        extract_features: Maps a (height, width, 3) uint8 image to (feature_count,) features.

    Returns:
        None if the features cannot separate the training frames from the photograph.
    """
    if len(training_features[0]) < MIN_FEATURE_COUNT:
        return None
    image = load_reference_photograph()
    variants = (image, image[75:375], image[300:], image[150:330, 150:380], image[:300, :200], image[..., ::-1])
    reference = np.mean([extract_features(np.ascontiguousarray(variant)) for variant in variants], 0)
    direction = np.mean(training_features, 0) - reference
    weights = direction / max(float(direction @ direction), 1e-12)
    classifier = OodClassifier(weights, float(reference @ weights) + RELATIVE_THRESHOLD)
    rejected_fraction = np.mean([classifier.is_out_of_distribution(features) for features in training_features])
    return classifier if rejected_fraction <= MAX_REJECTED_FRACTION else None
