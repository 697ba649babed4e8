import base64
import io
import json

import numpy as np
from exports import DUCT, LIVER, TRIANGLE, get_boxes, load_single_frame
from PIL import Image

from spatialcontext.structures import masks


def encode_image(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def build_shape(label, shape_type, *points, **fields):
    return {"label": label, "shape_type": shape_type, "points": points, "group_id": None} | fields


def test_shapes_and_embedded_image(tmp_path):
    patch = encode_image(Image.fromarray(TRIANGLE[20:28, 36:60].view(np.uint8)))
    content = {
        "shapes": [
            build_shape("liver", "polygon", [8, 8], [30, 8], [30, 12], group_id=0),
            build_shape("liver", "polygon", [8, 30], [30, 30], [30, 40], group_id=0),
            build_shape("duct", "mask", [36, 20], [59, 27], mask=patch),
            build_shape("clip", "rectangle", [6, 6], [2, 2]),
            build_shape("node", "circle", [50, 40], [53, 44]),
            build_shape("__ignore__", "rectangle", [60, 0], [64, 10]),
        ],
        "flags": {"smoke": True},
        "imagePath": "..\\a.png",
        "imageData": encode_image(Image.new("RGB", (64, 48))),
        "imageWidth": 64,
        "imageHeight": 48,
    }
    (tmp_path / "a.json").write_text(json.dumps(content))
    frame = load_single_frame(tmp_path)
    assert get_boxes(frame) == [("clip", 2, 2, 6, 6), DUCT, LIVER, ("node", 45, 35, 55, 45)]
    assert (frame.ground_truth.masks[1] == TRIANGLE).all()
    assert masks.get_area(frame.ignore_mask) == 40
    assert frame.ground_truth.frame_labels == {"smoke": 1}
