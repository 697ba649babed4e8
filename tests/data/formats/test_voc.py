import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame, write_mask

from spatialcontext import evaluate, inspect


def write_voc(path, *boxes, difficult_boxes=()):
    objects = ""
    for box in (*boxes, *difficult_boxes):
        corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*box[1:])
        difficult = f"<difficult>{int(box in difficult_boxes)}</difficult>"
        objects += f"<object><name>{box[0]}</name>{difficult}<bndbox>{corners}</bndbox></object>"
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"<annotation>{objects}</annotation>")


def test_difficult_objects_are_ignored(tmp_path):
    tiny.write_image(tmp_path / "a.png")
    box, *difficult_boxes = [("duct", left, 2, left + 9, 12) for left in (2, 20, 40)]
    write_voc(tmp_path / "a.xml", box, difficult_boxes=difficult_boxes)
    results = [{"file_name": "a.png", "category": "duct", "bbox": [x, 2, 9, 10], "score": x / 100} for x in (2, 20)]
    summary = inspect(tmp_path)
    assert evaluate(tmp_path, results)["map_50"] == pytest.approx(1)
    assert summary["boxes"] == {"duct": 1}
    assert summary["ignored_regions"] == 2


def test_cvat_export_adds_mask_instances(tmp_path):
    tiny.write_image(tmp_path / "JPEGImages" / "a.png")
    write_voc(tmp_path / "Annotations" / "a.xml", LIVER)
    write_mask(tmp_path / "SegmentationClass" / "a.png", ((40, 200, 40), *DUCT[1:]), ((200, 40, 40), *LIVER[1:]))
    (tmp_path / "labelmap.txt").write_text("background:0,0,0::\nduct:40,200,40::\nliver:200,40,40::\n")
    assert get_boxes(load_single_frame(tmp_path)) == [DUCT, LIVER]
