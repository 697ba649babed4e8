import cv2
import numpy as np
import pytest
import tiny

from spatialcontext.annotation.prelabels import AnnotationBatch
from spatialcontext.annotation.sampling import CandidateFrame
from spatialcontext.structures import masks

SIZE = (854, 480)


def make_disk(center, radius):
    return masks.encode(cv2.circle(np.zeros(SIZE[::-1], np.uint8), center, radius, 1, -1))


@pytest.mark.parametrize("center", [(400, 240), (550, 240)], ids=["enclosed", "on the edge"])
def test_prelabel_polygons_do_not_overlap(tmp_path, center):
    rles = [make_disk((400, 240), 150), make_disk(center, 50)]
    prelabels = tiny.build_findings([masks.get_box(rle) for rle in rles], [0, 1], [0.9, 0.6], rles)
    frame = CandidateFrame("a", "a", 0, 0, tmp_path, SIZE, b"", 1, prelabels=prelabels)
    shapes = AnnotationBatch([frame], prelabels.classes, has_masks=True).get_shapes(frame)
    polygon_rles = [masks.from_segmentation([shape.polygon.ravel().tolist()], *SIZE) for shape in shapes]
    assert masks.get_intersection_area(*polygon_rles) == 0
    expected_areas = [masks.get_area(rle) for rle in prelabels.resolve_overlaps()]
    assert [masks.get_area(rle) for rle in polygon_rles] == pytest.approx(expected_areas, rel=0.12)
