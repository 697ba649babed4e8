import csv
import json

import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame

from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError

RECTANGLE = {"name": "rect", "x": 8, "y": 8, "width": 22, "height": 32}
DUCT_SHAPES = [
    {"name": "polygon", "all_points_x": [36, 60, 60], "all_points_y": [20, 20, 28]},
    {"name": "ellipse", "cx": 48, "cy": 24, "rx": 12, "ry": 4, "theta": 0},
]


def write_export(directory, layout, regions):
    """Write one image with the (shape, attributes) `regions`."""
    tiny.write_image(directory / "a.png")
    if layout == "csv":
        with (directory / "via.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["#filename", "file_attributes", "region_shape_attributes", "region_attributes"])
            writer.writerows(["a.png", "{}", *map(json.dumps, region)] for region in regions)
        return directory
    entries = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    content = {"a.png1": {"filename": "a.png", "regions": dict(enumerate(entries)) if layout == "v1" else entries}}
    (directory / "via.json").write_text(json.dumps({"_via_img_metadata": content} if layout == "project" else content))
    return directory


@pytest.mark.parametrize("layout", ["csv", "v1", "v2", "project"])
@pytest.mark.parametrize("shape", DUCT_SHAPES)
def test_exports(tmp_path, layout, shape):
    write_export(tmp_path, layout, [(RECTANGLE, {"organ": "liver"}), (shape, {"organ": {"duct": True}})])
    assert get_boxes(load_single_frame(tmp_path)) == [DUCT, LIVER]


def test_ambiguous_class_attribute(tmp_path):
    write_export(tmp_path, "csv", [(RECTANGLE, {"organ": "liver", "quality": "good"})])
    with pytest.raises(DataError):
        load_annotated_dataset(tmp_path)
