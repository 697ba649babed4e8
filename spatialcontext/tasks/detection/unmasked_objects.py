"""Which objects get a generated mask. Reports need to know that too, and do not import torch."""

from spatialcontext.data.dataset import Frame

MIN_BOX_SIDE = 0.05  # Normalized. SAM's masks are too coarse for a box whose sides are both smaller.
MIN_FRAME_SIDE = 256  # Pixels. SAM would upsample a smaller frame more than four times.


def find_unmasked_objects(frame: Frame) -> list[int]:
    """Return the indices of the objects that have no mask, and are large enough to get one."""
    if max(frame.width, frame.height) < MIN_FRAME_SIDE:
        return []
    sides = frame.normalized_boxes[:, 2:].max(1)
    return [
        index for index, rle in enumerate(frame.ground_truth.outlines) if rle is None and sides[index] >= MIN_BOX_SIDE
    ]
