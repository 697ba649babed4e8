import numpy as np
import pytest
import tiny

from spatialcontext.errors import OptionError
from spatialcontext.structures import masks
from spatialcontext.tasks.presence.context import assign_primary_organs, compute_positive_weights

BOXES = [[0, 0, 200, 100], [0, 0, 90, 90], [0, 0, 50, 50]]
INSTRUMENT = 2


def test_primary_is_largest_organ():
    with_boxes = tiny.build_frame(1, 1, BOXES, [INSTRUMENT, 0, 1])
    with_masks = tiny.build_frame(2, 1, BOXES, [INSTRUMENT, 0, 1])
    with_masks.ground_truth.outlines = [None, masks.encode(np.eye(100, 200)), masks.encode(np.ones((100, 200)))]
    without_organ = tiny.build_frame(3, 1, BOXES[:1], [INSTRUMENT])
    frames = [with_boxes, with_masks, without_organ]
    assign_primary_organs(tiny.build_dataset(frames), [INSTRUMENT], None)
    assert [frame.primary for frame in frames] == [0, 1, None]


def test_instrument_as_primary_is_refused():
    dataset = tiny.build_dataset([tiny.build_frame(1, 1, BOXES, [INSTRUMENT, 0, 1])])
    with pytest.raises(OptionError, match="--primary"):
        assign_primary_organs(dataset, [INSTRUMENT], dataset.classes[INSTRUMENT])


def test_positive_weights_ignore_primary():
    frames = [tiny.build_frame(index, 1) for index in range(4)]
    labels = [[1, 1, 0], [1, 0, 0], [1, 0, 0], [0, 1, 0]]
    for frame, primary, presence in zip(frames, [0, 0, 0, 1], labels, strict=True):
        frame.primary = primary
        frame.presence = np.int8(presence)
    assert compute_positive_weights(frames).tolist() == [1, 2, 1]
