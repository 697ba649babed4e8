"""A mask has the same meaning in every bit depth, color mode and file format."""

import io

import cv2
import nibabel
import numpy as np
import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame, write_mask
from PIL import ExifTags, Image

from spatialcontext.data.issues import IssueKind
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.structures.images import load_rgb


def build_values(*rectangles, background=0):
    values = np.full((48, 64), background, np.uint8)
    for value, left, top, right, bottom in rectangles:
        values[top:bottom, left:right] = value
    return values


def write_gray_color_table(path, values):
    levels, indices = np.unique(values, return_inverse=True)
    image = Image.fromarray((indices.max() - indices).astype(np.uint8))
    image.putpalette(np.repeat(levels[::-1], 3).tolist())
    image.save(path)


def write_rotated(path, values):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(values[::-1, ::-1]).save(path, exif=exif)


def write_nifti(path, values):
    nibabel.Nifti1Image(values.T[..., None], np.diag([-1, -1, 1, 1])).to_filename(path)


def write_recompressed(path, values):
    buffer = io.BytesIO()
    Image.fromarray(values).save(buffer, "JPEG")
    Image.open(buffer).save(path)


WRITERS = {
    "gray.png": lambda path, values: Image.fromarray(values).save(path),
    "rgb.png": lambda path, values: Image.fromarray(values).convert("RGB").save(path),
    "rgba.png": lambda path, values: Image.fromarray(values).convert("RGBA").save(path),
    "zero_alpha.png": lambda path, values: Image.fromarray(np.dstack([values] * 3 + [0 * values])).save(path),
    "gray_16.png": lambda path, values: Image.fromarray(values.astype(np.uint16)).save(path),
    "gray_16_scaled.png": lambda path, values: Image.fromarray(values.astype(np.uint16) * 257).save(path),
    "rgb_16.png": lambda path, values: cv2.imwrite(path, np.dstack([values.astype(np.uint16)] * 3)),
    "rgb_16_scaled.tif": lambda path, values: cv2.imwrite(path, np.dstack([values.astype(np.uint16) * 257] * 3)),
    "float.tif": lambda path, values: Image.fromarray(values.astype(np.float32)).save(path),
    "gray_color_table.png": write_gray_color_table,
    "rotated.png": write_rotated,
    "integer.nii.gz": write_nifti,
    "float.nii": lambda path, values: write_nifti(path, values.astype(np.float32)),
}
BINARY_WRITERS = WRITERS | {
    "1_bit.png": lambda path, values: Image.fromarray(values > 0).save(path),
    "12_bit.png": lambda path, values: Image.fromarray((values > 0) * np.uint16(4095)).save(path),
    "web_color_table.png": lambda path, values: Image.fromarray(values).convert("RGB").convert("P").save(path),
    "jpeg.jpg": lambda path, values: Image.fromarray(values).save(path),
    "recompressed.png": write_recompressed,
}


def write_frame(root, encoding, values, directory="masks", stem="a"):
    tiny.write_image(root / "images" / f"{stem}.png")
    (root / directory).mkdir(parents=True, exist_ok=True)
    BINARY_WRITERS[encoding](root / directory / f"{stem}.{encoding.partition('.')[2]}", values)
    return root


@pytest.mark.parametrize("encoding", WRITERS)
def test_class_ids(tmp_path, encoding):
    write_frame(tmp_path, encoding, build_values((1, *LIVER[1:]), (2, *DUCT[1:])))
    assert get_boxes(load_single_frame(tmp_path)) == [("class_1", *LIVER[1:]), ("class_2", *DUCT[1:])]


@pytest.mark.parametrize("encoding", BINARY_WRITERS)
@pytest.mark.parametrize("background", [0, 255])
@pytest.mark.parametrize("directory", ["masks", "masks/object"])
def test_black_and_white(tmp_path, encoding, background, directory):
    write_frame(tmp_path, encoding, build_values((255 - background, *DUCT[1:]), background=background), directory)
    assert get_boxes(load_single_frame(tmp_path)) == [("object", *DUCT[1:])]


@pytest.mark.parametrize(
    ("encoding", "levels"),
    [*((encoding, (10, 30)) for encoding in WRITERS), ("gray.png", (1, 255)), ("jpeg.jpg", (80, 240))],
)
def test_every_level_of_a_binary_mask_is_foreground(tmp_path, encoding, levels):
    values = build_values((levels[0], 8, 8, 24, 24), (levels[1], 24, 8, 40, 24))
    write_frame(tmp_path, encoding, values, "ground_truth/Left_Forceps_labels")
    assert [box[1:] for box in get_boxes(load_single_frame(tmp_path))] == [(8, 8, 40, 24)]


def test_label_map_of_other_masks(tmp_path):
    write_frame(tmp_path, "gray.png", build_values((10, *DUCT[1:])), "ground_truth/Left_Forceps_labels")
    (tmp_path / "instrument_type_mapping.json").write_text('{"Bipolar Forceps": 2, "Other": 3}')
    assert get_boxes(load_single_frame(tmp_path)) == [("Left_Forceps", *DUCT[1:])]


def test_translucent_color(tmp_path):
    tiny.write_image(tmp_path / "images" / "a.png")
    path = write_mask(tmp_path / "masks" / "a.png", (1, *LIVER[1:]), (2, *DUCT[1:]))
    alpha = build_values((255, *LIVER[1:]), (60, *DUCT[1:]))
    Image.merge("LA", (Image.open(path), Image.fromarray(alpha))).save(path)
    assert get_boxes(load_single_frame(tmp_path)) == [("class_1", *LIVER[1:]), ("class_2", *DUCT[1:])]


def test_masks_of_mixed_ranges(tmp_path):
    write_frame(tmp_path, "1_bit.png", build_values((1, *DUCT[1:])))
    write_frame(tmp_path, "gray.png", build_values((1, *DUCT[1:])), stem="b")
    assert [get_boxes(frame) for frame in load_annotated_dataset(tmp_path).frames] == [[("class_1", *DUCT[1:])]] * 2


def test_color_table_for_each_file_is_not_read_as_ids(tmp_path):
    for stem, colors in (("a", [200, 0, 0, 0, 200, 0]), ("b", [0, 200, 0, 200, 0, 0])):
        write_frame(tmp_path, "gray.png", build_values((1, *LIVER[1:]), (2, *DUCT[1:])), stem=stem)
        image = Image.open(tmp_path / "masks" / f"{stem}.png")
        image.putpalette([0, 0, 0, *colors])
        image.save(image.filename)
    assert {(issue.severity, issue.kind) for issue in load_annotated_dataset(tmp_path).issues} == {
        ("error", IssueKind.CLASS)
    }


def test_class_ids_on_white(tmp_path):
    frame = load_single_frame(write_frame(tmp_path, "gray.png", build_values((1, *DUCT[1:]), background=255)))
    assert get_boxes(frame) == [("class_1", *DUCT[1:])]
    assert frame.ignore_mask is None


@pytest.mark.parametrize(
    ("label_map", "expected"),
    [("0 background\n255 liver", (0, 0, 64, 40)), ("255 background\n0 liver", (0, 40, 64, 48))],
)
def test_ambiguous_polarity(tmp_path, label_map, expected):
    write_frame(tmp_path, "gray.png", build_values((255, 0, 0, 64, 40)))
    assert [issue.severity for issue in load_annotated_dataset(tmp_path).issues] == ["error"]
    (tmp_path / "classes.txt").write_text(label_map)
    assert get_boxes(load_single_frame(tmp_path)) == [("liver", *expected)]


@pytest.mark.parametrize("values", [np.ones((64, 48, 3), np.uint8), np.full((64, 48), 0.5, np.float32)])
def test_invalid_nifti(tmp_path, values):
    write_frame(tmp_path, "integer.nii.gz", build_values((1, *DUCT[1:])))
    tiny.write_image(tmp_path / "images" / "b.png")
    nibabel.Nifti1Image(values, np.eye(4)).to_filename(tmp_path / "masks" / "b.nii")
    (issue,) = load_annotated_dataset(tmp_path).issues
    assert (issue.severity, issue.kind) == ("error", IssueKind.MASK)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_frame_bit_depth(tmp_path, bit_depth, channel_count, suffix):
    ramp = np.linspace(0, 2**bit_depth - 1, 256).round().astype(np.uint16)[None]
    cv2.imwrite(tmp_path / f"ramp{suffix}", np.dstack([0 * ramp, 0 * ramp, ramp][-channel_count:]))
    assert load_rgb(tmp_path / f"ramp{suffix}")[0, :, 0].tolist() == list(range(256))
