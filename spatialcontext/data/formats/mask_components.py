"""Group the connected components of a class's mask into instances.

An organ that an instrument divides is one instance; two kidneys are two.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.parsed import ParsedBox, ParsedFrame
from spatialcontext.data.formats.shapes import ShapeBuilder, get_mask_size, merge_shapes
from spatialcontext.data.offsets import find_instruments
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

MIN_COMPONENT_AREA = 16  # Pixels. A smaller component is noise.
MIN_COMPONENT_FRACTION = 0.02  # So is one under this fraction of the area of its class's largest component.
MIN_INSTANCE_FRACTION = 0.25  # A component with this fraction of the largest area may be a second instance.
MAX_OCCLUDED_COMPONENT_COUNT = 12  # More components are separate instances, not one occluded instance.

type Point = tuple[int, int]  # xy, in pixels.

_MULTI_INSTANCE_NAME = re.compile(
    r"kidney|lung|vocal|arytenoid|ovar|fallopian|tonsil|adrenal|seminal|vesicular|turbinate|parathyroid|orifice|polyp"
    r"|lesion|nodule|node|stone|clip|cell|nucle"
)
_SINGLE_INSTANCE_NAME = re.compile(
    r"liver|bladder|stomach|spleen|pancreas|colon|intestin|bowel|uterus|prostate|wall|^fat|tissue|duct|cystic"
    r"|left|right"
)


def find_components(mask: Array, label: str, min_area: int = MIN_COMPONENT_AREA) -> list[ParsedBox]:
    """Return a box with a mask for each 8-connected component of a boolean (height, width) `mask`, except noise."""
    from scipy import ndimage

    filled_rows, filled_columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    if not len(filled_rows):
        return []
    top, left = int(filled_rows[0]), int(filled_columns[0])
    patch = mask[top : filled_rows[-1] + 1, left : filled_columns[-1] + 1]
    component_ids, component_count = ndimage.label(patch, np.ones((3, 3)))
    areas = np.bincount(component_ids[patch], minlength=component_count + 1)
    area_threshold = max(min_area, MIN_COMPONENT_FRACTION * areas.max())
    builder = ShapeBuilder(label, f"the mask of {label}", get_mask_size(mask))
    return [
        builder.build_mask(component_ids[rows, columns] == component_id, left + columns.start, top + rows.start)
        for component_id, (rows, columns) in enumerate(ndimage.find_objects(component_ids), 1)
        if areas[component_id] >= area_threshold
    ]


def find_single_instance(mask: Array, label: str, min_area: int = MIN_COMPONENT_AREA) -> list[ParsedBox]:
    """Return the components of `mask` merged into one box, or no box if there are none."""
    components = find_components(mask, label, min_area)
    return [merge_shapes(components, get_mask_size(mask))] if components else []


def _has_multi_instance_name(label: str) -> bool:
    name = normalize_name(label)
    return bool(_MULTI_INSTANCE_NAME.search(name)) and "left" not in name and "right" not in name


def _is_gap_occluded(label: str, start: Point, end: Point, mask: Array, instrument_mask: Array) -> bool:
    """Return whether instruments cover most of the gap on the line between the centers of two components.

    For a multi-instance class, the gap must also be narrow. Vocal folds are never merged.
    """
    columns, rows = np.linspace(start, end, 256).round().astype(int).T
    is_gap = ~mask[rows, columns]
    if _has_multi_instance_name(label) and (is_gap.mean() > 0.4 or "vocal" in normalize_name(label)):
        return False
    return bool(is_gap.any() and instrument_mask[rows, columns][is_gap].mean() > 0.5)


def merge_occluded_components(components: list[ParsedBox], mask: Array, instrument_mask: Array) -> list[ParsedBox]:
    """Merge the `components` of `mask` that an instrument separates. Both masks are boolean (height, width)."""
    if not 1 < len(components) <= MAX_OCCLUDED_COMPONENT_COUNT or not instrument_mask.any():
        return components
    from scipy.cluster.hierarchy import DisjointSet

    centers = [masks.find_central_pixel(component.segmentation) or (0, 0) for component in components]
    groups = DisjointSet(range(len(components)))
    for first, second in combinations(range(len(components)), 2):
        if _is_gap_occluded(components[0].label, centers[first], centers[second], mask, instrument_mask):
            groups.merge(first, second)
    size = get_mask_size(mask)
    return [merge_shapes([components[index] for index in sorted(group)], size) for group in groups.subsets()]


def _has_several_large_components(components: Sequence[ParsedBox]) -> bool:
    areas = sorted(masks.get_area(component.segmentation) for component in components)
    return len(areas) > 1 and areas[-2] >= MIN_INSTANCE_FRACTION * areas[-1]


def _is_multi_instance(label: str, frame_components: Sequence[Sequence[ParsedBox]]) -> bool:
    """Decide by the class name or, for an unrecognized name, by whether most frames have several large components."""
    if find_instruments([label]) or _has_multi_instance_name(label):
        return True
    if _SINGLE_INSTANCE_NAME.search(normalize_name(label)):
        return False
    return sum(map(_has_several_large_components, frame_components)) > max(1, len(frame_components) / 2)


def merge_single_instance_classes(frames: Sequence[ParsedFrame]) -> None:
    """Merge the components of each single-instance class in place, separately for each annotator and mask file."""
    groups_by_class: dict[str, list[tuple[ParsedFrame, list[ParsedBox]]]] = defaultdict(list)
    for frame in frames:
        frame_groups = defaultdict(list)
        for box in frame.boxes:
            frame_groups[box.label, box.annotator, box.location].append(box)
        for (label, *_), components in frame_groups.items():
            groups_by_class[label].append((frame, components))
        frame.boxes = []
    for label, groups in sorted(groups_by_class.items()):
        is_multi_instance = _is_multi_instance(label, [components for _, components in groups])
        for frame, components in groups:
            frame.boxes += components if is_multi_instance else [merge_shapes(components, frame.size)]
