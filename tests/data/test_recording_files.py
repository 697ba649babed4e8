import logging
from pathlib import Path

import pytest
import tiny
from pydicom.uid import JPEGBaseline8Bit
from videos import encode_video, grey_frames, write_dicom, write_video

from spatialcontext.annotation.recordings import resolve_recording_cases
from spatialcontext.console import logger
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.media_files import list_files
from spatialcontext.data.recording_files import select_recordings
from spatialcontext.data.stereo_pairs import find_left_eye_paths


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    caplog.set_level(logging.INFO, logger.name)
    return caplog


def select_names(root):
    return [path.relative_to(root).as_posix() for path in select_recordings(root, list_files(root))]


def test_videos_are_detected_by_suffix_or_content(tmp_path):
    frames = grey_frames(5)
    content = encode_video(tmp_path / "a.unknown", frames, container_format="mp4").read_bytes()
    encode_video(tmp_path / "b.VOB", frames, "mpeg2video", "vob")
    encode_video(tmp_path / "c.mxf", frames, "mpeg2video")
    encode_video(tmp_path / "d.flv", frames, "flv")
    write_dicom(tmp_path / "e", content)
    write_dicom(tmp_path / "f.dcm", bytes(100), JPEGBaseline8Bit, frame_count=9)
    (tmp_path / "g.mp4").write_text("damaged")
    assert select_names(tmp_path) == ["a.unknown", "b.VOB", "c.mxf", "d.flv", "e", "f.dcm", "g.mp4"]


def test_other_files_are_named(tmp_path, log):
    write_video(tmp_path / "op.mp4", grey_frames(5))
    write_dicom(tmp_path / "still.dcm", bytes(100), JPEGBaseline8Bit, frame_count=1)
    tiny.write_image(tmp_path / "still.gif")
    (tmp_path / "notes.nfo").write_text("notes\n" * 900)
    (tmp_path / "op.proprietary").write_bytes(bytes(5000))
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile op.mp4\n")
    assert select_names(tmp_path) == ["op.mp4"]
    assert [path.name for path in sorted(tmp_path.iterdir()) if path.name not in log.text] == ["op.mp4"]


@pytest.mark.parametrize(
    "pair",
    [
        "left/op1.mp4 right/op1.mp4",
        "op1/Left.mp4 op1/Right.mp4",
        "op1_L.mp4 op1_R.mp4",
        "op1l.mp4 op1r.mp4",
        "L_op1.mp4 R_op1.mp4",
        "op1LeftEye.mp4 op1RightEye.mp4",
        "left_frames/1_left.png right_frames/1_right.png",
        "right_colon/op1_left.mp4 right_colon/op1_right.mp4",
    ],
)
def test_eyes_are_paired_by_name(pair):
    left, right = (Path("/data", name) for name in pair.split())
    assert find_left_eye_paths([left, right, Path("/data/other_right.mp4")]) == {right: left}


@pytest.mark.parametrize("pair", ["bleft.mp4 bright.mp4", "cal.mp4 car.mp4", "op1_left.mp4 op2_right.mp4"])
def test_other_names_are_not_paired(pair):
    assert find_left_eye_paths(Path("/data", name) for name in pair.split()) == {}


def test_right_eye_of_equal_duration_is_skipped(tmp_path, log):
    for name, frame_count in {"left/op1": 5, "right/op1": 5, "left/op2": 5, "right/op2": 50, "right/op3": 5}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_video(tmp_path / f"{name}.mp4", grey_frames(frame_count))
    assert select_names(tmp_path) == ["left/op1.mp4", "left/op2.mp4", "right/op2.mp4", "right/op3.mp4"]
    assert "right/op1.mp4" in log.text


def test_dicom_study_is_one_case(tmp_path):
    paths = []
    for number, study_uid in enumerate(["2.25.7", "2.25.7", "2.25.8"], 1):
        content = write_video(tmp_path / "op.mp4", grey_frames(number)).read_bytes()
        paths.append(write_dicom(tmp_path / f"IM{number}", content, study_uid=study_uid))
    cases = resolve_recording_cases(tmp_path, paths, None, {})
    assert [case[0] for case in cases.values()] == ["IM1", "IM1", "IM3"]


def test_box_table_reads_dicom(tmp_path):
    write_dicom(tmp_path / "op2.dcm", write_video(tmp_path / "source.mp4", grey_frames(5)).read_bytes())
    (tmp_path / "boxes.csv").write_text("video,frame,label,x,y,w,h\nop2,3,duct,4,2,20,10\n")
    [frame] = load_annotated_dataset(tmp_path / "boxes.csv").frames
    assert (frame.recording, frame.width) == ("op2.dcm", 64)
