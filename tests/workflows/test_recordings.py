"""`predict` on a directory of recordings."""

import csv
import shutil

import pytest
import tiny
from videos import encode_video, grey_frames, write_dicom, write_video

from spatialcontext import predict
from spatialcontext.errors import OutputConflictError


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "source"
    (directory / "day 2").mkdir(parents=True)
    for frame_count, name in enumerate(["=a.mp4", "b.mp4", "b.mkv", "day 2/c.MOV"], 3):
        write_video(directory / name, grey_frames(frame_count))
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def read_summary(directory):
    with (directory / "summary.csv").open(encoding="utf-8-sig") as file:
        return {row["recording"]: row for row in csv.DictReader(file)}


def test_output_layout(source, output, detector_run):
    tiny.write_image(source / "still.png")
    assert predict(detector_run, source, output, threshold=0) == {"recordings": 4, "frames": 19}
    directories = {path.parent.relative_to(output).as_posix() for path in output.rglob("annotated.mp4")}
    assert directories == {"=a", "b.mp4", "b.mkv", "day 2/c"}
    rows = read_summary(output)
    assert rows["'=a.mp4"]["frames"] == "3"
    assert rows["day 2/c.MOV"]["vessel seconds"] == "0.240"
    assert {entry["file_name"] for entry in tiny.read_json(output / "predictions.json")} == {"still.png"}


@pytest.mark.slow
def test_resume_processes_only_failed_and_changed_files(source, output, detector_run, cli):
    (source / "broken.mp4").write_text("not a video")
    code, _, stderr = cli("predict", detector_run, source, "--out", output)
    assert code == 2
    assert "broken.mp4" in stderr
    assert [row["status"] for row in read_summary(output).values()].count("done") == 4
    modification_time = (output / "=a" / "annotated.mp4").stat().st_mtime_ns

    shutil.copy(source / "b.mp4", source / "broken.mp4")
    write_video(source / "b.mkv", grey_frames(9))
    with pytest.raises(OutputConflictError, match="--resume"):
        predict(detector_run, source, output)
    with pytest.raises(OutputConflictError, match="fps None"):
        predict(detector_run, source, output, resume=True, fps=5)
    with pytest.raises(OutputConflictError, match=r"\bmodel [0-9a-f]{16}"):
        predict(detector_run / "fold-0", source, output, resume=True)
    assert predict(detector_run, source, output, resume=True)["recordings"] == 5
    assert (output / "=a" / "annotated.mp4").stat().st_mtime_ns == modification_time
    assert read_summary(output)["b.mkv"]["frames"] == "9"


@pytest.mark.slow
def test_jobs_and_workers_partition_recordings(source, output, detector_run):
    assert predict(detector_run, source, output, job="1/2")["recordings"] == 2
    assert [row["status"] for row in read_summary(output).values()] == ["unfinished", "done"] * 2
    assert predict(detector_run, source, output, job="0/2", workers=2)["recordings"] == 4


def test_every_file_is_predicted_or_named(tmp_path, output, detector_run, cli):
    source = tmp_path / "source"
    source.mkdir()
    write_dicom(source / "op2.dcm", write_video(source / "op1.mp4", grey_frames(3)).read_bytes())
    encode_video(source / "op3.VOB", grey_frames(3), "mpeg2video", "vob")
    encode_video(source / "op4.mkv", grey_frames(3, (128, 48)), metadata={"stereo_mode": "left_right"})
    (source / "report.pdf").write_bytes(b"%PDF-1.7")
    code, _, stderr = cli("predict", detector_run, source, "--out", output)
    assert code == 0
    assert [row["frames"] for row in read_summary(output).values()] == ["3"] * 4
    assert "report.pdf" in stderr
    assert "left eye" in stderr
    assert '"width": 64' in (output / "op4" / "predictions.jsonl").read_text()


def test_nested_output_is_not_input(tmp_path, detector_run):
    write_video(tmp_path / "a.mp4", grey_frames(2))
    predict(detector_run, tmp_path, tmp_path / "first")
    assert predict(detector_run, tmp_path, tmp_path / "first", resume=True)["recordings"] == 1
    assert predict(detector_run, tmp_path, tmp_path / "second")["recordings"] == 1
