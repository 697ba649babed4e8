"""Choosing anchor classes, and fitting the offsets of other classes from them: equations 1 and 2 of the GSP paper."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.structures.boxes import Array

# For each (dependent, anchor) pair of class indices, (offset_count, 2) in widths and heights of the anchor's box.
Offsets = dict[tuple[int, int], Array]
MIN_STD = 0.1
MIN_OFFSETS = 10  # A pair with fewer offsets gets no Gaussian.
MAX_STORED_OFFSETS = 500
_INSTRUMENT_NAME = re.compile(
    r"(?<![a-z])(tool|instrument|grasper|forceps|l?hook|scissor|clipper|clip|applier|irrigator|suction|bipolar|"
    r"needle|trocar|stapler|retractor|cautery|dissector|gauze|suture|probe|catheter|bag)s?(?![a-z])"
)


@dataclass(frozen=True)
class Gaussian:
    """One component of the prior, fitted to `count` offsets. `mean` and `std` are (x, y), in the units of `Offsets`."""

    dependent: int
    anchor: int
    mean: list[float]
    std: list[float]
    count: int


@dataclass(frozen=True)
class GaussianParameters:
    mean: list[float]
    std: list[float]
    count: int


@dataclass(frozen=True)
class PairPrior:
    """The prior of one pair of classes, by name, as runs store it and reports plot it."""

    dependent: str
    anchor: str
    gaussians: list[GaussianParameters]
    offsets: list[list[float]]  # An evenly spaced sample of at most `MAX_STORED_OFFSETS`.


def find_instruments(classes: Sequence[str]) -> list[int]:
    """Return the indices of the `classes` whose name is that of a surgical instrument."""
    names = (re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in classes)
    return [index for index, name in enumerate(names) if _INSTRUMENT_NAME.search(name)]


def compute_median_areas(frames: Sequence[Frame], class_count: int) -> Array:
    """Return the median box area as a fraction of the frame, of shape (class_count,). NaN for a class without boxes."""
    labels = np.concatenate([frame.ground_truth.labels for frame in frames])
    areas = np.concatenate([frame.normalized_boxes[:, 2:].prod(1) for frame in frames])
    return np.array([np.median(areas[labels == index]) if index in labels else np.nan for index in range(class_count)])


def choose_anchors(frames: Sequence[Frame], class_count: int, instruments: Sequence[int]) -> list[int]:
    """Return the indices of the frequent, large classes, never including `instruments`.

    Prominence is a class's frame count times its median size. Anchors have at least half of the highest prominence.
    Of several classes, the least prominent is never an anchor, so that the prior has a dependent.
    """
    labels = np.concatenate([np.unique(frame.ground_truth.labels) for frame in frames])
    frame_counts = np.bincount(labels, minlength=class_count)
    prominence = frame_counts * np.sqrt(np.nan_to_num(compute_median_areas(frames, class_count)))
    prominence[list(instruments)] = 0
    ranked = [int(index) for index in np.argsort(-prominence, kind="stable") if prominence[index] > 0]
    return sorted(index for index in ranked[:-1] or ranked if prominence[index] >= prominence.max() / 2)


def compute_offsets(references: Iterable[tuple[Frame, int, Array]], dependents: Collection[int]) -> Offsets:
    """Compute equation 1, from each reference box to the centers of the dependents' boxes in its frame.

    Args:
        references: For each anchor instance, its frame, its class index and its normalized cxcywh box.
        dependents: Class indices.
    """
    offsets_by_pair = defaultdict(list)
    for frame, anchor, box in references:
        offsets = (frame.normalized_boxes[:, :2] - box[:2]) / box[2:]
        for label, offset in zip(frame.ground_truth.labels.tolist(), offsets, strict=True):
            if label != anchor and label in dependents:
                offsets_by_pair[label, anchor].append(offset)
    return {pair: np.array(offsets_by_pair[pair]) for pair in sorted(offsets_by_pair)}


def collect_offsets(frames: Sequence[Frame], anchors: Sequence[int], dependents: Sequence[int]) -> Offsets:
    """Compute the offsets from every ground-truth instance of the `anchors`, which are class indices."""
    references = (
        (frame, label, box)
        for frame in frames
        for label, box in zip(frame.ground_truth.labels.tolist(), frame.normalized_boxes, strict=True)
        if label in anchors
    )
    return compute_offsets(references, dependents)


def split_bimodal_offsets(offsets: Array) -> list[Array]:
    """Return `offsets`, of shape (offset_count, 2), as one cluster, or as two if they are bimodal along x or y.

    Two clusters must each hold a tenth of the offsets and lie five pooled standard deviations apart. Cutting one
    Gaussian in half gives 2.7 and a uniform distribution 3.5, so neither is split.
    """
    min_cluster_size = max(MIN_OFFSETS // 2, len(offsets) // 10)
    clusters = [offsets]
    if len(offsets) < 2 * min_cluster_size:
        return clusters
    best_separation = 5.0 + 20 / len(offsets)
    lower_counts = np.arange(min_cluster_size, len(offsets) - min_cluster_size + 1)  # One for each possible cut.
    upper_counts = len(offsets) - lower_counts
    for axis in (0, 1):
        sorted_offsets = offsets[np.argsort(offsets[:, axis], kind="stable")]
        values = sorted_offsets[:, axis]
        lower_sums = np.cumsum(values)[lower_counts - 1]
        mean_differences = (values.sum() - lower_sums) / upper_counts - lower_sums / lower_counts
        between_variances = lower_counts * upper_counts * mean_differences**2 / len(values) ** 2
        cut = int(between_variances.argmax())
        separation = mean_differences[cut] / np.sqrt(max(values.var() - between_variances[cut], MIN_STD**2))
        if separation > best_separation:
            best_separation = separation
            clusters = np.split(sorted_offsets, [lower_counts[cut]])
    return clusters


def fit_gaussians(offsets: Offsets, two_sided: bool) -> list[Gaussian]:
    """Compute equation 2 for each pair with `MIN_OFFSETS` or more. With `two_sided`, a bimodal pair gets two."""
    gaussians = []
    for (dependent, anchor), values in offsets.items():
        if len(values) < MIN_OFFSETS:
            continue
        for cluster in split_bimodal_offsets(values) if two_sided else [values]:
            std = np.maximum(cluster.std(0), MIN_STD)
            gaussians.append(Gaussian(dependent, anchor, cluster.mean(0).tolist(), std.tolist(), len(cluster)))
    return gaussians


def build_prior_config_fields(gaussians: Sequence[Gaussian]) -> dict[str, Any]:
    """Return the prior as keyword arguments for a model's config."""
    return {
        "prior_means": [gaussian.mean for gaussian in gaussians],
        "prior_stds": [gaussian.std for gaussian in gaussians],
        "prior_pairs": [[gaussian.dependent, gaussian.anchor] for gaussian in gaussians],
    }


def build_pair_priors(gaussians: Sequence[Gaussian], offsets: Offsets, classes: Sequence[str]) -> list[PairPrior]:
    """Group `gaussians` by pair of classes, each with a sample of the `offsets` that it was fitted to."""
    parameters_by_pair = defaultdict(list)
    for gaussian in gaussians:
        parameters = GaussianParameters(gaussian.mean, gaussian.std, gaussian.count)
        parameters_by_pair[gaussian.dependent, gaussian.anchor].append(parameters)
    priors = []
    for (dependent, anchor), values in offsets.items():
        if pair_parameters := parameters_by_pair.get((dependent, anchor)):
            sample = values[:: len(values) // MAX_STORED_OFFSETS + 1]
            priors.append(PairPrior(classes[dependent], classes[anchor], pair_parameters, sample.round(3).tolist()))
    return priors


def find_single_instance_classes(frames: Sequence[Frame], class_count: int, tolerance: float = 0.05) -> list[int]:
    """Return the classes that have several instances in at most the fraction `tolerance` of their frames."""
    counts = np.stack([np.bincount(frame.ground_truth.labels, minlength=class_count) for frame in frames])
    return np.flatnonzero((counts > 1).sum(0) <= tolerance * (counts > 0).sum(0)).tolist()
