"""The primary organ of each frame, its location, and the training statistics that depend on them."""

from collections.abc import Collection, Sequence

import numpy as np

from spatialcontext.console import logger
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.data.offsets import Gaussian, Offsets, compute_offsets, fit_gaussians
from spatialcontext.errors import DataError, OptionError
from spatialcontext.metrics.matching import mask_primary_labels
from spatialcontext.models.classifier.processing_spatialcontext import OrganLocation, box_to_location, mask_to_location
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

DEFAULT_BOX_SIZE = (1 / 3, 1 / 3)  # Normalized width and height, for a class without a box.


def _find_largest_instance(frame: Frame, labels: Sequence[int]) -> int | None:
    """Return the index of the largest instance of `labels`: by mask area, or by box area if any has no mask."""
    indices = np.flatnonzero(np.isin(frame.ground_truth.labels, labels)).tolist()
    if not indices:
        return None
    mask_areas = [masks.get_area(mask) for index in indices if (mask := frame.ground_truth.outlines[index])]
    areas = mask_areas if len(mask_areas) == len(indices) else frame.normalized_boxes[indices, 2:].prod(1)
    return indices[int(np.argmax(areas))]


def assign_primary_organs(dataset: AnnotatedDataset, instruments: Sequence[int], class_name: str | None) -> None:
    """Set `primary` on every frame, to None where no candidate class has a box.

    Args:
        dataset: The frames to update.
        instruments: The indices of the classes that are not organs.
        class_name: The primary organ of all frames. If None, it is the class that the data names for a frame, or else
            the frame's largest organ.
    """
    organs = [label for label in range(len(dataset.classes)) if label not in instruments]
    if class_name is not None:
        if (label := dataset.get_class_index(class_name)) not in organs:
            raise OptionError(f"--primary {class_name} is an instrument, not an organ. See --instruments.")
        organs = [label]
    for frame in dataset.frames:
        candidates = [frame.primary] if class_name is None and frame.primary is not None else organs
        index = _find_largest_instance(frame, candidates)
        frame.primary = None if index is None else int(frame.ground_truth.labels[index])
    skipped_count = sum(frame.primary is None for frame in dataset.frames)
    if skipped_count == len(dataset.frames) or len(dataset.classes) < 2:
        raise DataError(
            "The classifier needs frames with a primary organ, and at least one other class. Check --primary."
        )
    if skipped_count:
        logger.info(f"{skipped_count} frame(s) have no primary organ, and are skipped.")


def select_frames_with_primary(frames: Sequence[Frame]) -> list[Frame]:
    """Return those of `frames` that have a primary organ."""
    return [frame for frame in frames if frame.primary is not None]


def locate_primary_organ(frame: Frame) -> OrganLocation:
    """Return the location of the primary organ's largest instance, with its mask's centroid if it has a mask."""
    index = _find_largest_instance(frame, [frame.primary or 0]) or 0
    location = box_to_location(frame.ground_truth.boxes[index].tolist(), frame.width, frame.height)
    mask = frame.ground_truth.outlines[index]
    if mask and masks.get_area(mask):
        return location._replace(centroid=mask_to_location(masks.decode(mask)).centroid)
    return location


def shuffle_locations(frames: Sequence[Frame], locations: Sequence[OrganLocation], seed: int) -> list[OrganLocation]:
    """Permute `locations` among the frames with the same primary organ, so that the organ's name stays correct."""
    primaries = np.array([frame.primary for frame in frames])
    order = np.arange(len(frames))
    for label in np.unique(primaries):
        order[primaries == label] = np.random.default_rng((seed, label)).permutation(order[primaries == label])
    return [locations[index] for index in order.tolist()]


def count_labels(frames: Sequence[Frame]) -> tuple[Array, Array]:
    """Return the (class_count,) positive and negative frame counts. A class is ignored where it is the primary one."""
    labels = mask_primary_labels(frames)
    return (labels == 1).sum(0), (labels == 0).sum(0)


def compute_positive_weights(frames: Sequence[Frame]) -> Array:
    """Return the (class_count,) ratios of negative to positive frames, and 1 for a class that lacks either."""
    positive_counts, negative_counts = count_labels(frames)
    has_both = (positive_counts > 0) & (negative_counts > 0)
    return np.where(has_both, negative_counts / positive_counts.clip(min=1), 1.0)


def fit_prior(
    frames: Sequence[Frame], locations: Sequence[OrganLocation], organs: Collection[int]
) -> tuple[list[Gaussian], Offsets]:
    """Return Gaussians over the offset of each of `organs` from the primary organ, and the offsets."""
    pairs = zip(frames, locations, strict=True)
    references = ((frame, frame.primary or 0, np.array(location.box)) for frame, location in pairs)
    offsets = compute_offsets(references, organs)
    return fit_gaussians(offsets, two_sided=True), offsets


def compute_median_box_sizes(frames: Sequence[Frame], class_count: int) -> list[list[float]]:
    """Return the median normalized [width, height] of each class's boxes."""
    labels = np.concatenate([frame.ground_truth.labels for frame in frames])
    sizes = np.concatenate([frame.normalized_boxes[:, 2:] for frame in frames])
    return [
        np.median(sizes[labels == label], 0).tolist() if label in labels else list(DEFAULT_BOX_SIZE)
        for label in range(class_count)
    ]
