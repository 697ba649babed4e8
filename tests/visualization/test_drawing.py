from dataclasses import replace

import numpy as np
import pytest
import tiny

from spatialcontext.structures import masks
from spatialcontext.visualization.drawing import (
    LegendEntry,
    LegendLayout,
    draw_findings,
    draw_legend,
    resize_with_findings,
)

BOX = [200, 80, 320, 160]


def make_black_image():
    return np.zeros((200, 400, 3), np.uint8)


@pytest.mark.parametrize("side", [400, 200])
def test_mask_has_solid_contour_and_translucent_fill(side):
    findings = tiny.build_findings([BOX], [0], masks=[masks.from_box(BOX, 400, 200)])
    image, (scaled,) = resize_with_findings(make_black_image(), side, findings)
    blue = draw_findings(image, scaled)[side * 3 // 10, :, 2]
    assert blue[[side * 2 // 5, side // 2, side * 13 // 20]].tolist() == pytest.approx([0, 220, 31], abs=10)


def test_resize_copies_findings():
    findings = tiny.build_findings([BOX], [0])
    _, (scaled,) = resize_with_findings(make_black_image(), 200, findings)
    assert scaled.boxes.tolist() == [[100, 40, 160, 80]]
    assert findings.boxes.tolist() == [BOX]


@pytest.mark.parametrize("names", [("ä", "è"), ("желчь", "печень"), ("胆嚢", "肝臓")])
def test_non_ascii_class_names_are_distinct(names):
    findings = tiny.build_findings([BOX], [0])
    first, second = (draw_findings(make_black_image(), replace(findings, classes=[name])) for name in names)
    assert (first != second).any()


def test_legend_glyphs_are_distinct():
    characters = "äèЖжλ\uffff"
    images = {draw_legend(make_black_image(), [LegendEntry(character, 0)]).tobytes() for character in characters}
    assert len(images) == len(characters)


def test_legend_rows_keep_their_positions():
    findings = tiny.build_findings([BOX, BOX], [0, 1], [0.9, 0.8])
    layout = LegendLayout()
    both, second_only = (
        draw_findings(make_black_image(), item, layout=layout) for item in (findings, findings.take([1]))
    )
    row_height = 15
    assert not second_only[:row_height].any()
    assert second_only[row_height : 2 * row_height].any()
    assert (second_only[row_height : 2 * row_height] == both[row_height : 2 * row_height]).all()


def test_long_legend_continues_in_next_column():
    image = draw_legend(make_black_image(), [*[None] * 13, LegendEntry("last")])
    assert image[:15, 133:].any()


def test_overlap_is_filled_with_one_color():
    boxes = [BOX, [220, 100, 300, 140]]
    findings = tiny.build_findings(boxes, [0, 1], [0.9, 0.8], [masks.from_box(box, 400, 200) for box in boxes])
    both, inner_only = (draw_findings(make_black_image(), item) for item in (findings, findings.take([1])))
    assert both[120, 260].tolist() == inner_only[120, 260].tolist()
