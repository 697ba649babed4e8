"""Mask directories, as tools export them and as people save them."""

import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame, write_mask
from PIL import Image

from spatialcontext.data.issues import IssueKind
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.structures import masks

RED = (200, 40, 40)
GREEN = (40, 200, 40)


def write_two_class_mask(path, liver=1, duct=2, **options):
    return write_mask(path, (liver, *LIVER[1:]), (duct, *DUCT[1:]), **options)


@pytest.fixture
def root(tmp_path):
    """A directory with one frame, `images/a.png`."""
    tiny.write_image(tmp_path / "images" / "a.png")
    return tmp_path


def test_cvat_export_with_instances(tmp_path):
    tiny.write_image(tmp_path / "JPEGImages" / "a.png")
    write_two_class_mask(tmp_path / "SegmentationClass" / "a.png", RED, GREEN)
    write_mask(tmp_path / "SegmentationObject" / "a.png", (1, *LIVER[1:]), (2, 36, 20, 48, 28), (3, 48, 20, 60, 28))
    (tmp_path / "labelmap.txt").write_text(
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nduct:40,200,40::\nliver:200,40,40::\n"
    )
    assert get_boxes(load_single_frame(tmp_path)) == [("duct", 36, 20, 48, 28), ("duct", 48, 20, 60, 28), LIVER]


def test_labelme_export(tmp_path):
    for directory in ("JPEGImages", "SegmentationClassVisualization", "SegmentationObjectVisualization"):
        tiny.write_image(tmp_path / directory / "a.jpg")
    path = write_two_class_mask(tmp_path / "SegmentationClass" / "a.png")
    with Image.open(path) as image:
        image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        image.save(path)
    (tmp_path / "class_names.txt").write_text("_background_\nliver\nduct")
    frame = load_single_frame(tmp_path)
    assert frame.name == "JPEGImages/a.jpg"
    assert get_boxes(frame) == [DUCT, LIVER]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("img/patient1/seq1/1.png", "annot/patient1/seq1/1.png"),
        ("train/frames/1.jpg", "train/Ground Truth/1.png"),
        ("bilder/1.png", "zeichnungen/1.png"),
        ("op1/1.png", "op1/1_mask.png"),
        ("images/1.png", "masks/train/mask_1.png"),
        ("imagesTr/op_1_0000.png", "labelsTr/op_1.png"),
        ("annotated_frames/1.png", "semantic/1.png"),
        ("images/1.png", "masks/annotator1/1.png"),
    ],
)
def test_layouts(tmp_path, image, mask):
    tiny.write_image(tmp_path / image)
    write_two_class_mask(tmp_path / mask)
    assert get_boxes(load_single_frame(tmp_path)) == [("class_1", *LIVER[1:]), ("class_2", *DUCT[1:])]


@pytest.mark.parametrize(
    ("files", "class_list", "expected_class"),
    [
        ({"masks/a.png": [(2, *DUCT[1:]), (255, *LIVER[1:])]}, "background\nliver\nduct\n", "duct"),
        ({"masks/a.png": [(2, *DUCT[1:])]}, "\ufeffliver\r\n\r\nduct", "duct"),
        ({"masks/a.png": [(2, *DUCT[1:]), (255, *LIVER[1:])]}, None, "class_2"),
        ({"masks/a_mask.png": [(255, *DUCT[1:])]}, None, "object"),
        ({"masks/a.png": [(255, *DUCT[1:])]}, "duct", "duct"),
        ({"masks/a.png": [(2, *DUCT[1:])]}, "Black Background\nliver\nduct", "duct"),
        ({"masks/duct/a.png": [(1, *DUCT[1:])], "masks/liver/a.png": []}, None, "duct"),
    ],
)
def test_class_names(root, files, class_list, expected_class):
    tiny.write_image(root / "images" / "unannotated.png")
    for name, rectangles in files.items():
        write_mask(root / name, *rectangles)
    if class_list:
        (root / "classes.txt").write_text(class_list)
    dataset = load_annotated_dataset(root)
    assert [get_boxes(frame) for frame in dataset.frames] == [[(expected_class, *DUCT[1:])]]
    assert dataset.unannotated_count == 1


def test_ambiguous_background(root):
    write_mask(root / "masks" / "a.png", (1, *DUCT[1:]))
    (root / "classes.txt").write_text("other\nduct\n")
    (issue,) = load_annotated_dataset(root).issues
    assert (issue.severity, issue.kind) == ("error", IssueKind.CLASS)


@pytest.mark.parametrize(
    ("label_map", "liver", "duct", "background"),
    [
        ("duct:255,255,255::\nbackground:10,20,30::\nliver:0,0,0::", (0, 0, 0), (255, 255, 255), (10, 20, 30)),
        ("background:0,0,0\nduct:2,2,2\nliver:1,1,1", 1, 2, 0),
        ("0 background\n128 liver\n255 duct", 128, 255, 0),
        ("liver: 7\nduct: 3", 7, 3, 0),
        ("background 0\nduct 2\nliver 1", 1, 2, 0),
        ("id name\n1 liver\n2 duct", 1, 2, 0),
        ("name,colour\nliver,#c82828\nduct,#28c828", RED, GREEN, 0),
        ("200 40 40 liver\n40 200 40 duct", RED, GREEN, 0),
    ],
)
def test_label_map_formats(root, label_map, liver, duct, background):
    write_two_class_mask(root / "masks" / "a.png", liver, duct, background=background)
    (root / "labelmap.txt").write_text(label_map)
    frame = load_single_frame(root)
    assert get_boxes(frame) == [DUCT, LIVER]
    assert frame.ignore_mask is None


@pytest.mark.parametrize(
    ("name", "options"), [("a.png", {"blur": 1}), *(("a.jpg", {"quality": quality}) for quality in (75, 90, 95))]
)
class TestBlurredMasks:
    def test_colors(self, root, name, options):
        write_two_class_mask(root / "masks" / name, RED, GREEN, **options)
        (root / "labelmap.txt").write_text("background:0,0,0\nliver:200,40,40\nduct:40,200,40\nfat:100,20,20\n")
        assert get_boxes(load_single_frame(root)) == [DUCT, LIVER]

    def test_binary(self, root, name, options):
        write_mask(root / "masks" / name, (255, *DUCT[1:]), **options)
        assert get_boxes(load_single_frame(root)) == [("object", *DUCT[1:])]


def test_class_ids_in_jpeg(root):
    tiny.write_image(root / "images" / "b.png")
    write_two_class_mask(root / "masks" / "a.png")
    jpeg_path = write_two_class_mask(root / "masks" / "b.jpg")
    issue, *_ = load_annotated_dataset(root).issues
    assert (issue.severity, issue.kind, issue.file) == ("error", IssueKind.MASK, str(jpeg_path))


def test_thin_structure_in_exact_mask(root):
    write_mask(root / "masks" / "a.png", (2, *LIVER[1:]), (1, 36, 20, 60, 21))
    assert get_boxes(load_single_frame(root)) == [("class_1", 36, 20, 60, 21), ("class_2", *LIVER[1:])]


def test_thin_structure_in_blurred_mask(root):
    write_mask(root / "masks" / "a.png", (RED, *LIVER[1:]), (GREEN, 36, 20, 60, 23), blur=1)
    (root / "labelmap.txt").write_text("background:0,0,0\nliver:200,40,40\nduct:40,200,40")
    assert get_boxes(load_single_frame(root)) == [("duct", 36, 20, 60, 23), LIVER]


@pytest.mark.parametrize("directory_format", ["masks/{}", "{}_masks"])
def test_class_directories_with_alpha(root, directory_format):
    for name, *box in (LIVER, DUCT):
        path = write_mask(root / directory_format.format(name) / "a.png", (255, *box))
        with Image.open(path) as alpha:
            Image.merge("LA", (Image.new("L", alpha.size, 255), alpha)).save(path)
    assert get_boxes(load_single_frame(root)) == [DUCT, LIVER]


def test_missing_class_mask_is_unknown(root):
    tiny.write_image(root / "images" / "b.png")
    tiny.write_image(root / "images" / "c.png")
    for name in "abc":
        write_mask(root / "masks" / "liver" / f"{name}.png", (255, *LIVER[1:]))
    write_mask(root / "masks" / "duct" / "a.png", (255, *DUCT[1:]))
    write_mask(root / "masks" / "duct" / "b.png")
    dataset = load_annotated_dataset(root)
    assert [frame.presence[dataset.classes.index("duct")] for frame in dataset.frames] == [1, 0, -1]


def test_ignore_value(root):
    write_two_class_mask(root / "masks" / "a.png", 1, 255)
    assert masks.get_box(load_single_frame(root).ignore_mask) == DUCT[1:]


@pytest.mark.parametrize(
    ("name", "gap_value", "frame_count", "instance_count"),
    [
        ("vocal fold", 2, 1, 2),
        ("colon polyp", 0, 1, 2),
        ("kidney", 2, 1, 1),
        ("liver", 0, 3, 1),
        ("structure", 0, 3, 2),
        ("structure", 2, 3, 1),
    ],
)
def test_component_merging(tmp_path, name, gap_value, frame_count, instance_count):
    (tmp_path / "classes.txt").write_text(f"background\n{name}\ngrasper")
    for index in range(frame_count):
        tiny.write_image(tmp_path / "images" / f"{index}.png")
        write_mask(tmp_path / "masks" / f"{index}.png", (1, 8, 8, 56, 40), (gap_value, 28, 0, 34, 48))
    frames = load_annotated_dataset(tmp_path).frames
    assert [frame.ground_truth.names.count(name) for frame in frames] == [instance_count] * frame_count
