"""Resolving the overlap of masks whose logits are not known, such as stored predictions."""

from collections.abc import Sequence

from spatialcontext.structures import masks
from spatialcontext.structures.masks import Rle


def subtract_smaller_masks(rles: Sequence[Rle | None], labels: Sequence[int]) -> list[Rle | None]:
    """Remove from each mask the smaller masks of other classes. Training targets are painted by the same rule."""
    disjoint_rles = list(rles)
    instances = [(index, rle) for index, rle in enumerate(rles) if rle is not None]
    instances.sort(key=lambda instance: masks.get_area(instance[1]))
    for rank, (index, rle) in enumerate(instances):
        smaller_rles = [other for other_index, other in instances[:rank] if labels[other_index] != labels[index]]
        if overlapping_rles := [other for other in smaller_rles if masks.get_intersection_area(rle, other)]:
            disjoint_rles[index] = masks.encode(masks.decode(rle) & ~masks.decode(masks.union(overlapping_rles)))
    return disjoint_rles
