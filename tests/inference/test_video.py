"""`predict` on video files and streams."""

import csv
import json
import os
import signal
import socket
import threading
import time
from fractions import Fraction
from itertools import count

import numpy as np
import pytest
from videos import grey_frames, read_video, write_video

from spatialcontext import predict
from spatialcontext.errors import DataError, OptionError
from spatialcontext.inference.detector import DetectionPredictor
from spatialcontext.inference.video.timeline import Timeline
from spatialcontext.options import PredictOptions
from spatialcontext.structures.images import load_rgb
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.frame_queue import QUEUE_CAPACITY, FrameQueue


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


def read_lines(directory):
    return [json.loads(line) for line in (directory / "predictions.jsonl").read_text().splitlines()]


@pytest.mark.figures
def test_timestamps_are_preserved(tmp_path, output, detector_run):
    milliseconds = [0, 40, 200, 240, 1000, 1033]
    video = write_video(tmp_path / "in.mkv", grey_frames(6), [5000 + timestamp for timestamp in milliseconds])
    predict(detector_run, video, output, threshold=0)
    lines = read_lines(output)
    assert [line["time"] * 1000 for line in lines] == pytest.approx(milliseconds)
    assert [seconds * 1000 for seconds, _ in read_video(output / "annotated.mp4")] == pytest.approx(milliseconds)
    assert any(detection["track"] is not None for detection in lines[3]["detections"])
    with (output / "timeline.csv").open(encoding="utf-8-sig") as file:
        spans = [(row["structure"], row["start"]) for row in csv.DictReader(file)]
    assert spans == [(name, "0.000") for name in ("ligament", "triangle", "vessel")]
    assert (output / "timeline.png").stat().st_size > 1000


@pytest.mark.parametrize(
    ("metadata", "transform"),
    [
        ({"rotation": 90}, np.rot90),
        ({"rotation": -90}, lambda image: np.rot90(image, -1)),
        ({"rotation": 180}, lambda image: np.rot90(image, 2)),
        ({"mirrored": True}, np.fliplr),
        ({"aspect": Fraction(2)}, lambda image: image.repeat(2, 1)),
        ({"bt709": True}, lambda image: image),
    ],
)
def test_display_metadata_is_applied(tmp_path, output, detector_run, metadata, transform):
    image = np.full((48, 64, 3), (200, 40, 60), np.uint8)
    image[:24, :16] = (30, 220, 40)
    predict(detector_run, write_video(tmp_path / "in.mp4", [image] * 2, **metadata), output, threshold=1)
    expected = transform(image)
    _, actual = read_video(output / "annotated.mp4")[0]
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 6
    line = read_lines(output)[0]
    assert (line["height"], line["width"]) == expected.shape[:2]


def test_odd_frame_size(tmp_path, output, detector_run):
    predict(detector_run, write_video(tmp_path / "in.mp4", grey_frames(2, (65, 49))), output)
    assert [line["width"] for line in read_lines(output)] == [65, 65]
    assert len(read_video(output / "annotated.mp4")) == 2


@pytest.mark.parametrize(("name", "options"), [("in.mp4", {"movflags": "faststart"}), ("in.mkv", None)])
def test_truncated_file_gives_partial_results(tmp_path, output, detector_run, name, options):
    frames = list(np.random.default_rng(0).integers(0, 255, (60, 48, 64, 3), np.uint8))
    path = write_video(tmp_path / name, frames, options=options)
    os.truncate(path, path.stat().st_size // 2)
    result = predict(detector_run, path, output)
    assert result["damage"]
    assert 20 < result["frames"] < 40
    assert len(read_lines(output)) == result["frames"]
    assert len(read_video(output / "annotated.mp4")) == result["frames"]


def test_invalid_video_creates_no_output(tmp_path, output, detector_run):
    (tmp_path / "in.mp4").write_bytes(b"not a video")
    with pytest.raises(DataError, match=r"in\.mp4"):
        predict(detector_run, tmp_path / "in.mp4", output)
    assert not output.exists()


def test_file_queue_blocks_decoder(tmp_path):
    frame_queue = FrameQueue(write_video(tmp_path / "in.mp4", grey_frames(40)), PredictOptions(live=False))
    indices = []
    for frame in frame_queue.iterate_frames(threading.Event()):
        assert frame_queue.video.clock.frame_index <= frame.frame_index + QUEUE_CAPACITY + 1
        indices.append(frame.frame_index)
    assert indices == list(range(40))
    assert frame_queue.dropped_frame_count == 0


def test_live_queue_drops_stale_frames(tmp_path):
    frame_queue = FrameQueue(write_video(tmp_path / "in.mp4", grey_frames(40)), PredictOptions(live=True))
    indices = []
    for frame in frame_queue.iterate_frames(threading.Event()):
        while frame_queue.video.clock.frame_index < 39:
            time.sleep(0.01)
        indices.append(frame.frame_index)
    assert indices[-1] == 39
    assert len(indices) <= QUEUE_CAPACITY + 2
    assert len(indices) + frame_queue.dropped_frame_count == 40


def test_pipe_is_live(tmp_path, output, detector_run):
    content = write_video(tmp_path / "in.ts", grey_frames(200)).read_bytes()
    os.mkfifo(tmp_path / "camera")
    threading.Thread(target=(tmp_path / "camera").write_bytes, args=[content], daemon=True).start()
    result = predict(detector_run, tmp_path / "camera", output)
    assert result["frames"] + result["dropped"] == 200
    assert read_lines(output)[-1]["time"] == pytest.approx(199 / 25)


def test_timeline_bridges_short_gaps():
    timeline = Timeline(["duct"])
    for index, is_visible in enumerate([1, 1, 0, 1, 1, 0, 0, 0, 0, 0, 1, 1]):
        timeline.add_frame(index / 10, 0.1, {"duct"} if is_visible else set())
    assert np.array(timeline.spans["duct"]) == pytest.approx(np.array([[0, 0.5], [1, 1.2]]))


def test_timeline_splits_at_lost_frames():
    timeline = Timeline(["duct"])
    for timestamp, follows_gap in ((0, False), (0.04, False), (2, True), (2.1, True)):
        timeline.add_frame(timestamp, 0.04, {"duct"}, follows_gap)
    assert np.array(timeline.spans["duct"]) == pytest.approx(np.array([[0, 0.08], [2, 2.04], [2.1, 2.14]]))


def test_sigterm_leaves_valid_outputs(tmp_path, output, detector_run, monkeypatch, cli):
    call_indices = count()
    run_backends = DetectionPredictor.run_backends

    def terminate_at_second_call(*arguments):
        if next(call_indices) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return run_backends(*arguments)

    monkeypatch.setattr(DetectionPredictor, "run_backends", terminate_at_second_call)
    video = write_video(tmp_path / "in.mp4", grey_frames(200))
    code, _, _ = cli("predict", detector_run, video, "--out", output, "--threshold", 0)
    assert code == 130
    line_count = len(read_lines(output))
    assert 0 < line_count < 200
    assert len(read_video(output / "annotated.mp4")) == line_count
    assert "vessel" in (output / "timeline.csv").read_text()


@pytest.mark.parametrize("url", ["rtsp://user:s3cret@{}/live", "http://{}/live?password=s3cret", "rtmp://{}/s3cret"])
def test_error_redacts_stream_password(output, detector_run, cli, url):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unlistening_socket.getsockname()[1]}"
        code, stdout, stderr = cli("predict", detector_run, url.format(host), "--out", output)
    assert code == 2
    assert host in stderr
    assert "s3cret" not in stdout + stderr


def test_non_utf8_metadata(tmp_path):
    path = write_video(tmp_path / "in.mp4", grey_frames(2))
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", "VidéoHandler".encode("latin-1")))
    assert len(list(VideoSource(path).decode_frames())) == 2


@pytest.mark.slow
def test_stream_reconnects(tmp_path, output, detector_run):
    content = write_video(tmp_path / "in.ts", grey_frames(10)).read_bytes()
    server = socket.create_server(("127.0.0.1", 0))
    url = f"tcp://127.0.0.1:{server.getsockname()[1]}"

    def serve_twice():
        with server:
            for _ in range(2):
                with server.accept()[0] as connection:
                    connection.sendall(content)

    threading.Thread(target=serve_twice, daemon=True).start()
    result = predict(detector_run, url, output, reconnect=2.5, live=False, threshold=0)
    times = [line["time"] for line in read_lines(output)]
    assert result["frames"] == 20
    assert times == sorted(times)
    assert times[10] - times[9] >= 1
    assert (output / "timeline.csv").read_text().count("vessel") == 2


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_time_range_keeps_indices_and_times(tmp_path, output, detector_run, cli, suffix):
    video = write_video(tmp_path / f"in.{suffix}", grey_frames(400))
    flags = ("--start", "0:13", "--end", 15, "--fps", 2, "--no-draw", "--classes", "Vessel", "--threshold", 0)
    code, _, _ = cli("predict", detector_run, video, "--out", output, *flags)
    assert code == 0
    lines = read_lines(output)
    assert [line["frame"] for line in lines] == [325, 338, 350, 363]
    assert [line["time"] for line in lines] == pytest.approx([13, 13.52, 14, 14.52])
    assert {detection["category"] for line in lines for detection in line["detections"]} == {"vessel"}
    assert not (output / "annotated.mp4").exists()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"start": 5}, "--start"),
        ({"start": 2, "end": 1}, "--end"),
        ({"end": "soon"}, "soon"),
        ({"fps": 0}, "fps"),
        ({"classes": ["liver"]}, "liver"),
    ],
)
def test_invalid_option_leaves_no_output(tmp_path, output, detector_run, options, name):
    video = write_video(tmp_path / "in.mp4", grey_frames(5))
    with pytest.raises(OptionError, match=name):
        predict(detector_run, video, output, **options)
    assert predict(detector_run, video, output, draw=False)["frames"] == 5


def test_results_do_not_depend_on_the_batch_size(tmp_path, detector_run, phantom, monkeypatch):
    images = [load_rgb(path) for path in sorted(phantom.parent.glob("images/*"))[:3] for _ in range(12)]
    video = write_video(tmp_path / "in.mp4", images)
    predict(detector_run, video, tmp_path / "batched", draw=False)
    monkeypatch.setattr(DetectionPredictor, "batch_size", 1)
    predict(detector_run, video, tmp_path / "single", draw=False)
    batched, single = (
        [entry for line in read_lines(tmp_path / name) for entry in line["detections"]]
        for name in ("batched", "single")
    )
    assert batched
    assert [entry["track"] for entry in batched] == [entry["track"] for entry in single]
    assert [entry["score"] for entry in batched] == pytest.approx([entry["score"] for entry in single], abs=1e-4)
