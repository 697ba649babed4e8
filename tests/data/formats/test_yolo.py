import pytest
import tiny
from exports import DUCT, get_boxes, load_single_frame

from spatialcontext import inspect
from spatialcontext.data.loading import load_annotated_dataset


def write_yolo(directory, line):
    tiny.write_image(directory / "images" / "a.png")
    (directory / "labels").mkdir()
    (directory / "labels" / "a.txt").write_text(line)
    (directory / "classes.txt").write_text("duct\n")
    return directory


@pytest.mark.parametrize(
    "line",
    [
        "0 .75 .5 .375 .16667 7",
        "0 7 .75 .5 .375 .16667",
        "0 .5625 .41667 .9375 .41667 .9375 .58333 3",
        "0;0,75;0,5;0,375;0,16667",
    ],
    ids=["track_id_last", "track_id_first", "polygon_with_track_id", "decimal_commas"],
)
def test_line_formats(tmp_path, line):
    assert get_boxes(load_single_frame(write_yolo(tmp_path, line))) == [DUCT]


@pytest.mark.parametrize(
    ("line", "expected"),
    [("0 .75 .5 .3 .1 .93", "score"), ("0 .75 .5 .3 .1 .93 4", "track id"), ("duct .7 .5 .3 .1", "'duct'")],
)
def test_invalid_line(tmp_path, line, expected):
    issue, *_ = load_annotated_dataset(write_yolo(tmp_path, line)).issues
    assert issue.severity == "error"
    assert expected in issue.message


def test_empty_and_missing_label_files(tmp_path):
    write_yolo(tmp_path, "0 .5 .5 1 1")
    tiny.write_image(tmp_path / "images" / "b.png")
    tiny.write_image(tmp_path / "images" / "c.png")
    (tmp_path / "labels" / "b.txt").touch()
    summary = inspect(tmp_path)
    assert (summary["frames"], summary["empty_frames"], summary["unannotated_frames"]) == (2, 1, 1)
    assert summary["boxes"] == {"duct": 1}
