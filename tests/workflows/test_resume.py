"""`predict --resume` and `--job` identify recordings and weights by content, and lose no result."""

import csv
import importlib
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
import tiny
from safetensors.numpy import load_file, save_file
from saved_formats import restore_format_2
from videos import grey_frames, write_video

from spatialcontext import predict
from spatialcontext.data.digests import compute_file_digest
from spatialcontext.errors import DataError, OutputConflictError
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.workflows import predict_output, recordings
from spatialcontext.workflows.recordings import extend_manifest

MODULE = "spatialcontext.workflows.predict"


@pytest.fixture
def model(tmp_path):
    return restore_format_2("run", tmp_path / "run") / "final"


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "monday" / "recordings"
    write_recording(directory / "VID001.mp4", 3)
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def write_recording(path, frame_count):
    """Pad to a fixed size with an MP4 `free` box, so that only the content tells recordings apart."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = write_video(path, grey_frames(frame_count)).read_bytes()
    padding = 8192 - len(content)
    path.write_bytes(content + padding.to_bytes(4) + b"free" + bytes(padding - 8))


def count_lines(directory):
    return len((directory / "predictions.jsonl").read_text().splitlines())


def read_column(output, column):
    with (output / "summary.csv").open(encoding="utf-8-sig") as file:
        return {row["recording"]: row[column] for row in csv.DictReader(file)}


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(("name", "argument"), [("VID001.mp4", ""), ("VID002.mp4", ""), ("VID001.mp4", "VID001.mp4")])
def test_other_input_with_same_name_is_refused(tmp_path, model, source, output, name, argument):
    predict(model, source / argument, output)
    expected = read_files(output)
    other_source = tmp_path / "tuesday" / "recordings"
    write_recording(other_source / name, 5)
    with pytest.raises(OutputConflictError):
        predict(model, other_source / argument, output, resume=True)
    assert read_files(output) == expected


def test_moved_input_resumes(tmp_path, model, source, output):
    predict(model, source, output)
    modification_time = (output / "VID001" / "predictions.jsonl").stat().st_mtime_ns
    copy = shutil.copytree(source, tmp_path / "archive" / "recordings")
    write_recording(copy / "VID002.mp4", 2)
    assert predict(model, copy, output, resume=True) == {"recordings": 2, "frames": 5}
    assert (output / "VID001" / "predictions.jsonl").stat().st_mtime_ns == modification_time


def test_other_weights_are_refused_and_copied_weights_resume(tmp_path, model, source, output):
    predict(model, source, output)
    copy = shutil.copytree(model, tmp_path / "copy")
    assert predict(copy, source, output, resume=True)["recordings"] == 1
    tensors = {name: value + 1 for name, value in load_file(copy / "model.safetensors").items()}
    save_file(tensors, copy / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(OutputConflictError, match=r"\bweights [0-9a-f]{16}"):
        predict(copy, source, output, resume=True)


def test_other_context_is_refused(tmp_path, classifier_run, detector_run, source, output):
    predict(classifier_run, source, output, context=detector_run / "fold-0", draw=False)
    expected = read_files(output)
    with pytest.raises(OutputConflictError, match="context_weights"):
        predict(classifier_run, source, output, context=detector_run / "fold-1", draw=False, resume=True)
    assert read_files(output) == expected
    copy = shutil.copytree(detector_run / "fold-0", tmp_path / "copy")
    assert predict(classifier_run, source, output, context=copy, draw=False, resume=True)["recordings"] == 1


def test_replaced_recording_is_predicted_and_previous_results_are_kept(model, source, output):
    predict(model, source, output)
    status = (source / "VID001.mp4").stat()
    write_recording(source / "VID001.mp4", 5)
    os.utime(source / "VID001.mp4", ns=(status.st_atime_ns, status.st_mtime_ns))
    predict(model, source, output, resume=True)
    assert count_lines(output / "VID001") == 5
    assert count_lines(output / "VID001" / "superseded" / "1") == 3


def test_replaced_image_keeps_previous_results(model, source, output):
    tiny.write_image(source / "still.png")
    predict(model, source, output, threshold=0, screen=False)
    expected = (output / "predictions.json").read_bytes()
    predict(model, source, output, threshold=0, screen=False, resume=True)
    assert not (output / "superseded").exists()
    (source / "still.png").rename(source / "other.png")
    predict(model, source, output, threshold=0, screen=False, resume=True)
    assert (output / "superseded" / "1" / "predictions.json").read_bytes() == expected
    assert [path.name for path in (output / "images").iterdir()] == ["other.png.jpg"]


def test_recording_that_changes_while_read_is_unfinished(model, source, output, monkeypatch):
    def annotate_during_copy(*_):
        write_recording(source / "VID001.mp4", 5)
        return VideoStatistics(frames=3)

    with monkeypatch.context() as patch:
        patch.setattr(f"{MODULE}.annotate_video", annotate_during_copy)
        with pytest.raises(DataError, match="--resume"):
            predict(model, source, output)
    assert predict(model, source, output, resume=True) == {"recordings": 1, "frames": 5}


def test_untouched_recording_is_not_hashed_again(model, source, output, monkeypatch):
    predict(model, source, output)
    monkeypatch.setattr(recordings, "compute_file_digest", pytest.fail)
    assert predict(model, source, output, resume=True)["recordings"] == 1


def test_removed_recording_keeps_its_row(model, source, output):
    predict(model, source, output)
    (source / "VID001.mp4").unlink()
    write_recording(source / "VID001.mov", 2)
    predict(model, source, output, resume=True)
    assert read_column(output, "frames") == {"VID001.mp4": "3", "VID001.mov": "2"}


def test_file_that_arrives_between_jobs_leaves_none_unprocessed(model, source, output):
    write_recording(source / "VID002.mp4", 2)
    predict(model, source, output, job="0/2")
    write_recording(source / "VID000.mp4", 1)
    predict(model, source, output, job="1/2")
    assert read_column(output, "frames") == {"VID000.mp4": "1", "VID001.mp4": "3", "VID002.mp4": "2"}


def test_manifest_entries_are_stable():
    manifest = extend_manifest({"b.mp4": "b"}, ["a.mp4", "b/best.mp4", "b.mkv", "b.mp4"])
    expected = [("b.mp4", "b"), ("a.mp4", "a"), ("b/best.mp4", "b/best.mp4"), ("b.mkv", "b.mkv")]
    assert list(manifest.items()) == expected


def test_second_job_on_one_video_waits_for_the_first(model, source, output, monkeypatch):
    is_waiting = Event()
    futures = []

    def start_second_job(*_):
        futures.append(pool.submit(predict, model, source / "VID001.mp4", output, job="1/2"))
        assert is_waiting.wait(60)
        return VideoStatistics(frames=7)

    monkeypatch.setattr(predict_output, "logger", SimpleNamespace(info=lambda _: is_waiting.set()))
    monkeypatch.setattr(f"{MODULE}.annotate_video", start_second_job)
    with ThreadPoolExecutor(1) as pool:
        predict(model, source / "VID001.mp4", output, job="0/2")
    assert [future.result()["frames"] for future in futures] == [7]


def test_output_filled_while_the_model_loads_is_not_overwritten(tmp_path, model, output, monkeypatch):
    load_pipeline = importlib.import_module(MODULE).load_pipeline

    def load_during_other_job(*arguments):
        output.mkdir()
        (output / "predictions.json").write_text("[1]")
        return load_pipeline(*arguments)

    tiny.write_image(tmp_path / "still.png")
    monkeypatch.setattr(f"{MODULE}.load_pipeline", load_during_other_job)
    with pytest.raises(OutputConflictError):
        predict(model, tmp_path / "still.png", output)
    assert tiny.read_json(output / "predictions.json") == [1]


def test_unexpected_error_stops_no_other_recording(model, source, output, monkeypatch):
    def fail_on_first(pipeline, path, *_):
        if path.name == "VID001.mp4":
            raise RuntimeError("decoder")
        return VideoStatistics(frames=1)

    write_recording(source / "VID002.mp4", 1)
    monkeypatch.setattr(f"{MODULE}.annotate_video", fail_on_first)
    with pytest.raises(DataError, match=r"VID001\.mp4"):
        predict(model, source, output)
    assert read_column(output, "status") == {"VID001.mp4": "failed: RuntimeError: decoder", "VID002.mp4": "done"}


def test_format_2_output_gains_digests(tmp_path, model):
    directory = restore_format_2("predict", tmp_path / "predict")
    predict(model, directory / "recordings", directory / "output", draw=False, resume=True)
    expected = compute_file_digest(directory / "recordings" / "first.mp4")
    assert tiny.read_json(directory / "output" / "first" / "summary.json")["sha256"] == expected
    assert "weights" in tiny.read_json(directory / "output" / "request.json")
