"""Writers for the exports of annotation tools, and helpers that load them. Frames are 64x48 pixels."""

import json
from itertools import groupby

import numpy as np
import tiny
from PIL import Image, ImageDraw, ImageFilter

from spatialcontext.data.loading import load_annotated_dataset

LIVER = ("liver", 8, 8, 30, 40)
DUCT = ("duct", 36, 20, 60, 28)

# A right triangle that fills the box of DUCT, and the area of the ellipse in that box.
TRIANGLE = np.zeros((48, 64), bool)
TRIANGLE[20:28, 36:60] = np.arange(24) < 3 * np.arange(1, 9)[:, None]
ELLIPSE_AREA = np.pi * 12 * 4


def get_boxes(frame):
    """Return sorted (class, left, top, right, bottom) tuples."""
    boxes = frame.ground_truth.boxes.round(2).tolist()
    return sorted((name, *box) for name, box in zip(frame.ground_truth.names, boxes, strict=True))


def load_single_frame(data):
    dataset = load_annotated_dataset(data)
    assert not [issue for issue in dataset.issues if issue.severity in ("error", "training")]
    (frame,) = dataset.frames
    return frame


def write_mask(path, *rectangles, background=0, blur=0, mode=None, **save_options):
    """Write a mask of (value or color, left, top, right, bottom) `rectangles`."""
    is_gray = all(isinstance(value, int) for value, *_ in rectangles) and isinstance(background, int)
    image = Image.new("L" if is_gray else "RGB", (64, 48), background)
    for value, left, top, right, bottom in rectangles:
        ImageDraw.Draw(image).rectangle((left, top, right - 1, bottom - 1), value)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.filter(ImageFilter.BoxBlur(blur)).convert(mode).save(path, **save_options)
    return path


def build_region(region_type, label, region_id=None, **value):
    """Return a Label Studio result."""
    if label:
        value[region_type] = [label]
    return {"id": region_id, "type": region_type, "value": value, "original_width": 64, "original_height": 48}


def build_rectangle(label, left, top, right, bottom, rotation=0):
    """Return a Label Studio result for a rectangle in pixels."""
    x, y, width, height = (np.array([left, top, right - left, bottom - top]) * 100 / [64, 48, 64, 48]).tolist()
    return build_region("rectanglelabels", label, x=x, y=y, width=width, height=height, rotation=rotation)


def write_label_studio(directory, *tasks, name_format="{}.png"):
    """Write an export and its images. Each of `tasks` is a list of annotations."""
    entries = []
    for index, annotations in enumerate(tasks):
        name = name_format.format(index)
        tiny.write_image(directory / "images" / name)
        url = f"/data/upload/1/0a1b2c3d-{name.replace(' ', '_')}"
        entries.append({"id": index, "data": {"image": url}, "annotations": annotations})
    (directory / "export.json").write_text(json.dumps(entries))
    return directory


def encode_brush_rle(mask):
    """Encode `mask` as Label Studio does: the first pixel as a literal run, and the rest as repeat runs."""
    values = np.repeat(mask.ravel() * 255, 4).tolist()
    bits = f"{len(values):032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    bits += f"000{3:03b}" + "".join(f"{value:08b}" for value in values[:4])
    bits += "".join(f"111{len(list(run)) - 1:016b}{value:08b}" for value, run in groupby(values[4:]))
    return np.packbits(list(map(int, bits))).tolist()
