import unicodedata

import pytest

from spatialcontext.data.formats.file_index import FileIndex


@pytest.mark.parametrize(
    ("file_name", "reference"),
    [
        (unicodedata.normalize("NFD", "vésicule 1.png"), "C:\\frames\\Vésicule 1.PNG"),
        ("op 1 (2).png", "images/3/0a1b2c3d-op_1_2.png"),
        ("op 12.30.05, 1.png", "op%2012.30.05%2C%201.png"),
        ("op1_12_30.png", "op1_12:30.png"),
        ("op1 12'30.png", "op1_1230.png"),
    ],
)
def test_altered_name_matches(tmp_path, file_name, reference):
    assert FileIndex(tmp_path).find_file(reference, tmp_path) is None
    (tmp_path / file_name).touch()
    assert FileIndex(tmp_path).find_file(reference, tmp_path) == tmp_path / file_name


@pytest.mark.parametrize(("file_name", "reference"), [("1_23.png", "12_3.png"), ("0001.png", "20240101-0001.png")])
def test_different_frame_does_not_match(tmp_path, file_name, reference):
    (tmp_path / file_name).touch()
    assert FileIndex(tmp_path).find_file(reference, tmp_path) is None


def test_stereo_pair_matches_left_eye(tmp_path):
    for eye in ("left", "right"):
        (tmp_path / eye).mkdir()
        (tmp_path / eye / "op1.mp4").touch()
    assert FileIndex(tmp_path).find_file("op1", tmp_path) == tmp_path / "left" / "op1.mp4"
