"""The files that name the classes of masks."""

import json

import openpyxl
import pytest
import tiny
from exports import DUCT, LIVER, get_boxes, load_single_frame, write_mask

from spatialcontext.data.issues import IssueKind
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError
from spatialcontext.structures import masks

ITK_SNAP_TABLE = """# IDX -R- -G- -B- -A-- VIS MSH LABEL
    0     0    0    0        0  0  0    "Clear Label"
    1   255    0    0      0.5  1  1    "liver"
    2   255    0    0        1  1  1    "duct"
"""
SLICER_TABLE = "# Color table file\n0 Background 0 0 0 0\n1 liver 221 130 101 255\n2 duct 0 0 0 255\n"


@pytest.fixture
def root(tmp_path):
    """A frame whose mask has the liver as 1 and the duct as 2."""
    tiny.write_image(tmp_path / "images" / "a.png")
    write_mask(tmp_path / "masks" / "a.png", (1, *LIVER[1:]), (2, *DUCT[1:]))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.txt", ITK_SNAP_TABLE),
        ("study.label", ITK_SNAP_TABLE),
        ("snap.txt", ITK_SNAP_TABLE),
        ("labels.txt", SLICER_TABLE),
        ("masks/Segmentation-label_ColorTable.ctbl", SLICER_TABLE),
        ("colors.csv", "LabelValue,Name,Color_R,Color_G,Color_B,Color_A\n2,duct,1,2,3,255\n1,liver,4,5,6,255"),
        ("classes.csv", "id,name,note\n0,background,checked\n1,liver,checked\n2,duct,checked"),
        ("classes.csv", 'Note,Name,Count,ID\n"a, b",duct,7,2\n,liver,9,1'),
        ("classes.csv", "Nr;Name;Bemerkung\n2;duct;ok\n1;liver;ok"),
        ("classes.csv", "Wert;Struktur;Bemerkung\n2;duct;ok\n1;liver;ok"),
        ("classes.csv", "id,name,pixel_value\n7,duct,2\n8,liver,1"),
        ("classes.csv", "name,note\nbackground,\nliver,checked\nduct,checked"),
        ("classes.csv", '"2","duct","see 3"\n"1","liver",""'),
        ("classes.csv", "duct,2,checked\nliver,1,checked"),
        ("classes.txt", "2\tduct\tchecked twice\n1\tliver\tchecked"),
        ("classes.txt", "id name note\n2 duct checked\n1 liver checked"),
        ("classes.txt", "# label, then red, green and blue\n2 duct 0 9 0\n1 liver 9 0 0"),
        ("classes.txt", "2 duct 120\n1 liver 45"),
        ("classes.txt", "1. liver # The organ\n2. duct"),
        ("classes.txt", "1 liver\n2 duct\n3 duct"),
        ("organs.txt", "background\nliver\nduct"),
        ("dataset.json", {"labels": {"0": "background", "1": "liver", "2": "duct"}, "training": [{"label": "a.png"}]}),
        ("id2label.json", {"2": "duct", "1": "liver"}),
        ("labels.json", [{"name": "duct", "color": [0, 9, 0], "classid": 2}, {"name": "liver", "classid": 1}]),
        ("classes.json", ["background", "liver", "duct"]),
        ("data.yaml", "names:\n  0: background\n  1: liver\n  2: duct"),
    ],
)
def test_formats(root, name, content):
    (root / name).write_text(content if isinstance(content, str) else json.dumps(content))
    assert get_boxes(load_single_frame(root)) == [DUCT, LIVER]


def test_workbook(root):
    workbook = openpyxl.Workbook()
    for row in (("Class", "Value"), ("duct", 2), ("liver", 1)):
        workbook.active.append(row)
    workbook.save(root / "classes.xlsx")
    assert get_boxes(load_single_frame(root)) == [DUCT, LIVER]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1 segment 4\n2 segment 5", ["segment 4", "segment 5"]),
        ("segment 4\nsegment 5", ["segment 4", "segment 5"]),
        ("1 3rd ventricle\n2 artery, cystic", ["3rd ventricle", "artery, cystic"]),
        ('1,"artery, cystic",a\n2,cystic duct,b', ["artery, cystic", "cystic duct"]),
    ],
)
def test_names_with_numbers_and_commas(root, content, expected):
    (root / "classes.txt").write_text(content)
    assert load_annotated_dataset(root).classes == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("classes.txt", "liver 1 200 40 40\nduct 2 40 200 40"),
        ("classes.txt", "1 liver\nduct"),
        ("classes.txt", "1 liver\n1 duct"),
        ("classes.csv", "liver,checked,2\nduct,checked,1"),
        ("label_map.pbtxt", "item {\n id: 1\n name: 'liver'\n}"),
        ("labels.xml", "<labels/>"),
        ("dataset.json", '{"labels": {"background": 0, "liver": [1, 2], "duct": [2]}}'),
    ],
)
def test_unparsed_file_is_an_error(root, name, content):
    (root / name).write_text(content)
    (issue,) = load_annotated_dataset(root).issues
    assert (issue.severity, issue.kind, issue.file) == ("error", IssueKind.CLASS, str(root / name))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "file,bleeding\na.png,1"),
        ("labels.txt", "a.png 1"),
        ("train.txt", "op1\nop2"),
        ("class_weights.json", '{"liver": 3}'),
        ("SOURCE.txt", "These frames were recorded in the second operating room."),
    ],
)
def test_unrelated_files(root, name, content):
    (root / name).write_text(content)
    dataset = load_annotated_dataset(root)
    assert dataset.classes == ["class_1", "class_2"]
    assert not dataset.issues


def test_possible_class_list_is_reported(root):
    (root / "organs.txt").write_text("liver\nduct")
    (issue,) = load_annotated_dataset(root).issues
    assert (issue.severity, issue.file) == ("warning", str(root / "organs.txt"))


def test_contradictory_label_maps(root):
    (root / "colors.ctbl").write_text(SLICER_TABLE)
    (root / "labels.json").write_text('{"duct": 1, "liver": 2}')
    with pytest.raises(DataError):
        load_annotated_dataset(root)


def test_label_map_for_each_directory(tmp_path):
    for directory, names in (("op1", "liver\nduct"), ("op2", "duct\nliver")):
        tiny.write_image(tmp_path / directory / "images" / "a.png")
        write_mask(tmp_path / directory / "masks" / "a.png", (1, *LIVER[1:]))
        (tmp_path / directory / "classes.txt").write_text(f"background\n{names}")
    frames = load_annotated_dataset(tmp_path).frames
    assert [frame.ground_truth.names for frame in frames] == [["liver"], ["duct"]]


def test_nnunet_ignore_label(tmp_path):
    tiny.write_image(tmp_path / "imagesTr" / "op_1_0000.png")
    write_mask(tmp_path / "labelsTr" / "op_1.png", (1, *LIVER[1:]), (2, *DUCT[1:]), (3, 0, 44, 64, 48))
    labels = {"ignore": 3, "background": 0, "liver": 1, "duct": 2}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": {"0": "R"}, "labels": labels}))
    frame = load_single_frame(tmp_path)
    assert get_boxes(frame) == [DUCT, LIVER]
    assert masks.get_box(frame.ignore_mask) == (0, 44, 64, 48)
