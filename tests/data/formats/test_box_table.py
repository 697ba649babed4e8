import json

import pytest
import tiny
from exports import DUCT, get_boxes, load_single_frame

from spatialcontext import inspect
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError, OptionError


@pytest.fixture
def custom_table(tmp_path):
    tiny.write_image(tmp_path / "images" / "a.png")
    (tmp_path / "boxes.csv").write_text("fname,structure,h_min,w_min,h_max,w_max\na.png,duct,20,36,28,60\n")
    return tmp_path


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"file;class;x1;y1;x2;y2\na.png;duct;2;3;1,204;9\n", "1,204"),
        (b"file,class,x1,y1,x2,y2\na.png,duct,2,5,3,12,9\n", "Line 2"),
        (b"a.png,duct,2,3,12,9\n", "a class, xmin"),
        ("file,class,x1,y1,x2,y2\na.png,vésicule,2,3,12,9\n".encode("cp1252"), "UTF-8"),
    ],
    ids=["ambiguous_separator", "extra_cell", "no_header", "encoding"],
)
def test_invalid_table(tmp_path, content, expected):
    (tmp_path / "boxes.csv").write_bytes(content)
    with pytest.raises(DataError, match=expected):
        load_annotated_dataset(tmp_path / "boxes.csv")


def test_frame_size_and_box_size_columns(tmp_path):
    tiny.write_image(tmp_path / "a.png")
    (tmp_path / "boxes.csv").write_text("filename,width,height,class,x,y,w,h\na.png,64,48,duct,2,1,6,5\n")
    assert get_boxes(load_single_frame(tmp_path)) == [("duct", 2, 1, 8, 6)]


def test_unrecognized_columns(custom_table):
    with pytest.raises(DataError, match=r"fname, structure.*xmin, ymin, xmax, ymax.*h_min, w_min, h_max, w_max"):
        inspect(custom_table)


def test_column_renames(custom_table, cli):
    columns = ["h_min=ymin", "w_min=xmin", "h_max=ymax", "w_max=xmax"]
    assert get_boxes(load_annotated_dataset(custom_table, columns=columns).frames[0]) == [DUCT]
    assert json.loads(cli("inspect", custom_table, "--json", "--columns", *columns)[1])["boxes"] == {"duct": 1}


@pytest.mark.parametrize(("pair", "error_type"), [("h_min", OptionError), ("top_edge=ymin", DataError)])
def test_invalid_column_rename(custom_table, pair, error_type):
    with pytest.raises(error_type, match=pair):
        load_annotated_dataset(custom_table, columns=[pair])
