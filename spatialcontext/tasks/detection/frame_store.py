"""Frames decoded once, at the detector's input size, with their class maps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from spatialcontext.console import create_progress_bar
from spatialcontext.data.dataset import Frame
from spatialcontext.inference.preprocessing import resize_image
from spatialcontext.models.gsp.gsp_mask_loss import IGNORE_INDEX
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import load_rgb, map_in_threads
from spatialcontext.structures.masks import Rle
from spatialcontext.training.array_store import ArrayStore

Masks = Sequence[Rle | None]
_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
DIRECTIONS = np.stack((np.cos(_ANGLES), np.sin(_ANGLES)), -1)


def _find_row_endpoints(mask: Array) -> Array:
    """Return the xy of each row's first and last pixel, which include the mask's extreme point in any direction."""
    rows = np.flatnonzero(mask.any(1))
    first_columns = mask[rows].argmax(1)
    last_columns = mask.shape[1] - 1 - mask[rows, ::-1].argmax(1)
    return np.stack((np.concatenate((first_columns, last_columns)), np.tile(rows, 2)), 1)


def _sample_ellipses(boxes: Array) -> Array:
    """Return (n, 16, 2) points on the ellipses that are inscribed in the (n, 4) cxcywh `boxes`."""
    return boxes[:, None, :2] + DIRECTIONS * boxes[:, None, 2:] / 2


def rasterize_frame(frame: Frame, object_masks: Masks, size: tuple[int, int]) -> tuple[Array, Array]:
    """Paint the objects of `frame`, each by its entry in `object_masks` or else by its box.

    Returns:
        The class map of `size`, with 0 for background and class index + 1 for objects, and (n, 16, 2) normalized
        boundary points, which keep a box tight under rotation: a mask's extreme points, or an inscribed ellipse.
    """
    boxes = frame.normalized_boxes
    boundary_points = _sample_ellipses(boxes)
    rows = ((np.arange(size[0]) + 0.5) * frame.height / size[0]).astype(int)
    columns = ((np.arange(size[1]) + 0.5) * frame.width / size[1]).astype(int)
    class_map = np.zeros(size, np.uint8)
    if frame.ignore_mask:
        class_map[masks.decode(frame.ignore_mask)[rows][:, columns]] = IGNORE_INDEX
    for index in np.argsort(-boxes[:, 2:].prod(1)):  # Small objects are painted last.
        value = frame.ground_truth.labels[index] + 1
        if (rle := object_masks[index]) is None:
            left, top, right, bottom = frame.ground_truth.boxes[index]
            region = np.ix_((top <= rows + 0.5) & (rows < bottom), (left <= columns + 0.5) & (columns < right))
            class_map[region] = value
            continue
        mask = masks.decode(rle)[rows][:, columns]
        class_map[mask] = value
        points = _find_row_endpoints(mask)
        if len(points) and np.ptp(points, 0).min() > 1:
            offsets = (points - points.min(0)) / np.ptp(points, 0) - 0.5
            boundary_points[index] = boxes[index, :2] + offsets[(offsets @ DIRECTIONS.T).argmax(0)] * boxes[index, 2:]
    return class_map, boundary_points


class FrameStore:
    """Frames at one size in a temporary file, each with its class map as a fourth channel."""

    def __init__(self, size: tuple[int, int], directory: Path | None) -> None:
        self.size = size
        self.arrays = ArrayStore((4, *size), np.uint8, directory)
        self.row_indices: dict[Frame, int] = {}
        self.boundary_points: dict[Frame, Array] = {}
        self.has_mask: dict[Frame, Array] = {}  # (class_count,) False for a class that is unknown or has only boxes

    def add(self, frames: Sequence[Frame], completed_masks: Mapping[Frame, Masks] | None = None) -> None:
        """Decode the `frames` that are not stored yet. `completed_masks` replace the annotated masks of some."""
        new_frames = [frame for frame in dict.fromkeys(frames) if frame not in self.row_indices]

        def decode_frame(frame: Frame) -> tuple[Array, Array, Array]:
            object_masks = (completed_masks or {}).get(frame, frame.ground_truth.outlines)
            class_map, boundary_points = rasterize_frame(frame, object_masks, self.size)
            labels = frame.ground_truth.labels
            masked_labels = labels[np.array([rle is not None for rle in object_masks], bool)]
            has_mask = frame.is_exhaustive
            has_mask[np.setdiff1d(labels, masked_labels)] = False
            image = resize_image(load_rgb(frame.image), self.size).numpy()
            return np.concatenate((image, class_map[None])), boundary_points, has_mask

        with create_progress_bar("decoding", len(new_frames), "frame") as progress_bar:
            for frame, decoded in zip(new_frames, map_in_threads(decode_frame, new_frames), strict=True):
                channels, self.boundary_points[frame], self.has_mask[frame] = decoded
                self.row_indices[frame] = self.arrays.append(channels)
                progress_bar.update()

    def add_labelled_copies(self, copies: Mapping[Frame, Frame]) -> None:
        """Store each unlabelled key of `copies` once. Its copy, which has a teacher's boxes, shares its image."""
        self.add(list(copies))
        for frame, copy in copies.items():
            self.row_indices[copy] = self.row_indices[frame]
            self.boundary_points[copy] = _sample_ellipses(copy.normalized_boxes)
            self.has_mask[copy] = self.has_mask[frame]

    def read(self, frames: Sequence[Frame], device: torch.device) -> torch.Tensor:
        """Return `frames` as a (batch_size, 4, height, width) uint8 tensor on `device`."""
        channels = self.arrays.read(self.row_indices[frame] for frame in frames)
        return torch.from_numpy(channels).to(device, non_blocking=True)
