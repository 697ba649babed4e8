"""Converting masks to simple polygons for annotation tools, such that those of different classes do not overlap."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

POLYGON_TOLERANCE = 0.004  # As a fraction of the longer side. It leaves few enough vertices for manual correction.


def _find_contours(mask: Array) -> Sequence[Array]:
    """Return the (point_count, 1, 2) outer contour of each connected component of a boolean `mask`."""
    contours, _ = cv2.findContours(mask.astype(np.uint8, order="C"), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return contours


def _connect_holes(mask: Array, obstacles: Array) -> Array:
    """Return `mask` without `obstacles`, and with a cut from each enclosed one to the outside: polygons lack holes."""
    remainder = (mask & ~obstacles).astype(np.uint8, order="C")
    for outer_contour in _find_contours(remainder):
        interior = cv2.fillPoly(np.zeros_like(remainder), [outer_contour], 1).view(bool)
        for hole_contour in _find_contours(interior & obstacles):
            distances = np.square(hole_contour - outer_contour[:, 0]).sum(-1)
            hole_index, outer_index = np.unravel_index(distances.argmin(), distances.shape)
            cv2.line(remainder, hole_contour[hole_index, 0].tolist(), outer_contour[outer_index, 0].tolist(), 0, 2)
    return remainder


def _trace_largest_component(mask: Array) -> Array | None:
    """Return the simplified contour of the largest connected component, or None if it has under three vertices."""
    if not (contours := _find_contours(mask)):
        return None
    contour = max(contours, key=cv2.contourArea)
    tolerance = min(POLYGON_TOLERANCE * max(mask.shape), cv2.arcLength(contour, True) / 100)
    vertices = cv2.approxPolyDP(contour, tolerance, True)[:, 0] + 0.5
    return vertices if len(vertices) >= 3 else None


def _rasterize_polygons(polygons: Sequence[Array], shape: tuple[int, ...]) -> Array:
    rle = masks.from_segmentation([polygon.ravel().tolist() for polygon in polygons], shape[1], shape[0])
    return np.zeros(shape, bool) if rle is None else masks.decode(rle)


def _trace_around(mask: Array, obstacles: Array) -> Array | None:
    """Return a polygon of `mask` that avoids `obstacles`, by the smallest margin that its simplification needs."""
    for margin in range(math.ceil(POLYGON_TOLERANCE * max(mask.shape)) + 3):
        kernel = np.ones((2 * margin + 1, 2 * margin + 1), np.uint8)
        dilated = cv2.dilate(obstacles.astype(np.uint8, order="C"), kernel).view(bool)
        polygon = _trace_largest_component(_connect_holes(mask, dilated))
        if polygon is None or not (_rasterize_polygons([polygon], mask.shape) & obstacles).any():
            break
    return polygon


def trace_polygons(rles: Sequence[masks.Rle | None], labels: Sequence[int]) -> dict[int, Array]:
    """Return (vertex_count, 2) xy polygons in pixels, by index into `rles`. A missing or degenerate mask has none.

    Smaller masks are traced first, so that the margin between two classes is taken from the larger structure.
    """
    instances = [(index, rle) for index, rle in enumerate(rles) if rle is not None]
    polygons: dict[int, Array] = {}
    for index, rle in sorted(instances, key=lambda instance: masks.get_area(instance[1])):
        mask = masks.decode(rle)
        others = [polygon for other_index, polygon in polygons.items() if labels[other_index] != labels[index]]
        if (polygon := _trace_around(mask, _rasterize_polygons(others, mask.shape))) is not None:
            polygons[index] = polygon
    return polygons
