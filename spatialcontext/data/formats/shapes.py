"""Convert the shapes that annotation tools draw into boxes with masks."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from spatialcontext.data.formats.field_values import InvalidValueError, Size
from spatialcontext.data.formats.parsed import Corners, ParsedBox
from spatialcontext.limits import MAX_PIXELS
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

ELLIPSE_VERTEX_COUNT = 96


def validate_mask_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InvalidValueError(f"a mask is {width}x{height}, and the limit is {MAX_PIXELS:,} pixels")


def get_mask_size(mask: Array) -> Size:
    """Return (width, height) of a (height, width) array."""
    return mask.shape[1], mask.shape[0]


def _rotate_points(points: Array, degrees: float, pivot: ArrayLike) -> Array:
    """Rotate (n, 2) `points` about `pivot`, clockwise on the screen."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return (points - pivot) @ np.array([[cos, sin], [-sin, cos]]) + pivot


@dataclass(frozen=True)
class ShapeBuilder:
    """Builds the `ParsedBox` of one shape. Coordinates are in pixels, and angles in degrees clockwise."""

    label: str
    location: str
    frame_size: Size | None

    def _compute_bounds(self, points: Array) -> Corners:
        """Clip the bounds to the frame, unless the whole shape is outside it, which validation reports."""
        if not np.isfinite(points).all():
            raise InvalidValueError(f"{self.location} has a coordinate that is not a number")
        clipped = points.clip(0, self.frame_size) if self.frame_size else points
        points = clipped if np.ptp(clipped, axis=0).all() else points
        return (*points.min(0).tolist(), *points.max(0).tolist())

    def build_enclosing_box(self, points: ArrayLike) -> ParsedBox:
        """Return the box around (x, y) `points`, without a mask: a rotated rectangle is not a segmentation."""
        return ParsedBox(self.label, self._compute_bounds(np.reshape(points, (-1, 2)).astype(float)), self.location)

    def build_rectangle(self, xyxy: Sequence[float], degrees: float = 0, pivot: ArrayLike | None = None) -> ParsedBox:
        """Return the box around a rectangle with opposite corners `xyxy`, rotated about `pivot` or its center."""
        left, right = sorted(xyxy[0::2])
        top, bottom = sorted(xyxy[1::2])
        if not degrees % 360:
            return ParsedBox(self.label, (left, top, right, bottom), self.location)
        corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        return self.build_enclosing_box(_rotate_points(corners, degrees, corners.mean(0) if pivot is None else pivot))

    def build_polygon(self, points: ArrayLike) -> ParsedBox:
        return replace(self.build_enclosing_box(points), segmentation=[np.ravel(points).astype(float).tolist()])

    def build_ellipse(self, center: Sequence[float], radii: Sequence[float], degrees: float = 0) -> ParsedBox:
        angles = np.linspace(0, 2 * math.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
        points = np.column_stack((np.cos(angles), np.sin(angles))) * radii + center
        return self.build_polygon(_rotate_points(points, degrees, center).round(6))

    def build_mask(self, patch: Array, left: int = 0, top: int = 0) -> ParsedBox:
        """Return the box and RLE of a boolean (height, width) `patch` whose top-left corner is at (`left`, `top`)."""
        if self.frame_size is None:
            raise InvalidValueError("a mask is drawn on a frame whose size is not stated")
        width, height = self.frame_size
        validate_mask_size(width, height)
        clipped = patch[max(0, -top) : max(0, height - top), max(0, -left) : max(0, width - left)]
        rle = masks.encode_patch(clipped, max(0, left), max(0, top), width, height)
        return ParsedBox(self.label, masks.get_box(rle), self.location, rle)


def merge_shapes(parts: Sequence[ParsedBox], frame_size: Size | None) -> ParsedBox:
    """Merge the parts of one instance into their enclosing box, with the union of their masks."""
    if len(parts) == 1:
        return parts[0]
    corners = np.array([part.xyxy for part in parts])
    xyxy = (*corners[:, :2].min(0).tolist(), *corners[:, 2:].max(0).tolist())
    rles = [rle for part in parts if frame_size and (rle := masks.from_segmentation(part.segmentation, *frame_size))]
    return replace(parts[0], xyxy=xyxy, segmentation=masks.union(rles) if rles else None)


def merge_groups(shapes: Iterable[tuple[Hashable | None, ParsedBox]], frame_size: Size | None) -> list[ParsedBox]:
    """Merge the shapes that have the same group id and class, such as the parts of an occluded organ.

    `shapes` are (group id, box) pairs. A shape whose group id is None is an instance by itself.
    """
    instances: dict[Hashable, list[ParsedBox]] = {}
    for index, (group_id, box) in enumerate(shapes):
        instances.setdefault(index if group_id is None else (group_id, box.label), []).append(box)
    return [merge_shapes(parts, frame_size) for parts in instances.values()]
