"""Durations, training-frame flags, paths and color matrices in the results of video `predict`."""

import csv
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import pytest
import tiny
from PIL import Image
from saved_formats import restore_format_2
from videos import grey_frames, read_video, write_video

from spatialcontext import predict
from spatialcontext.data.image_probe import probe_image
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import DataError
from spatialcontext.video.decoding import VideoSource

YCGCO, RESERVED = 8, 3


@pytest.fixture
def model(tmp_path):
    return restore_format_2("run", tmp_path / "run") / "final"


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def make_texture(seed):
    noise = np.random.default_rng(seed).integers(0, 255, (18, 32, 3), np.uint8)
    return np.array(Image.fromarray(noise).resize((320, 180), Image.Resampling.BICUBIC))


def write_tagged_video(path, matrix):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48)
        stream.codec_context.colorspace = matrix
        frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), (200, 40, 60), np.uint8), "rgb24")
        container.mux(stream.encode(frame.reformat(format="yuv420p")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"fps": 0.02}, 10), ({"fps": 0.0001}, 10), ({"fps": 0.3}, 10), ({"fps": 0.25, "start": 3, "end": 9}, 6)],
)
def test_durations_end_with_the_video(tmp_path, model, options, expected):
    video = write_video(tmp_path / "in.mp4", grey_frames(250))
    result = predict(model, video, tmp_path / "out", threshold=0, screen=False, **options)
    assert result["seconds"] == expected
    assert max(result["visible_seconds"].values()) == expected
    with av.open(str(tmp_path / "out" / "annotated.mp4")) as container:
        assert container.duration / 1e6 <= expected + 1


def test_durations_exclude_lost_frames(tmp_path, model, monkeypatch):
    decode_frames = VideoSource.decode_frames

    def drop_frames(*arguments):
        for frame in decode_frames(*arguments):
            if not 25 <= frame.frame_index < 200:
                yield frame._replace(follows_gap=frame.frame_index == 200)

    monkeypatch.setattr(VideoSource, "decode_frames", drop_frames)
    video = write_video(tmp_path / "in.mp4", grey_frames(250))
    result = predict(model, video, tmp_path / "out", threshold=0, screen=False, fps=0.2)
    assert max(result["visible_seconds"].values()) == 3


def test_training_recording_is_flagged(tmp_path, model):
    Image.fromarray(make_texture(1)).save(tmp_path / "frame.jpg")
    fingerprints = TrainingFingerprints(
        perceptual_hashes=[probe_image(tmp_path / "frame.jpg").fingerprint.perceptual_hash]
    )
    (model / "config.json").write_text(
        json.dumps(tiny.read_json(model / "config.json") | {"lineage": fingerprints.to_json()})
    )
    (tmp_path / "in").mkdir()
    write_video(tmp_path / "in" / "new.mp4", [make_texture(seed) for seed in (3, 4)])
    write_video(tmp_path / "in" / "trained.mp4", [make_texture(seed) for seed in (0, 1, 2)])
    predict(model, tmp_path / "in", tmp_path / "out")
    lines = (tmp_path / "out" / "trained" / "predictions.jsonl").read_text().splitlines()
    assert [json.loads(line).get("seen_in_training") for line in lines] == [None, True, None]
    assert [row["seen in training"] for row in read_rows(tmp_path / "out" / "summary.csv")] == ["", "yes"]


def test_relative_paths_may_contain_colons(tmp_path, model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "T10:30.mp4", grey_frames(2))
    assert len(list(VideoSource(Path("T10:30.mp4")).decode_frames())) == 2
    predict(model, "T10:30.mp4", "2027-01-08T10:30")
    assert len(read_video(tmp_path / "2027-01-08T10:30" / "annotated.mp4")) == 2


def test_unconvertible_color_matrix_fails_one_recording(tmp_path, model):
    (tmp_path / "in").mkdir()
    write_tagged_video(tmp_path / "in" / "a.mp4", YCGCO)
    write_video(tmp_path / "in" / "b.mp4", grey_frames(2))
    with pytest.raises(DataError, match=r"a\.mp4: .*color matrix 8"):
        predict(model, tmp_path / "in", tmp_path / "out")
    assert [row["status"].partition(":")[0] for row in read_rows(tmp_path / "out" / "summary.csv")] == [
        "failed",
        "done",
    ]


def test_reserved_color_matrix_is_treated_as_untagged(tmp_path):
    [frame] = VideoSource(
        write_video(tmp_path / "in.mp4", [np.full((48, 64, 3), (200, 40, 60), np.uint8)])
    ).decode_frames()
    frame.av_frame.colorspace = RESERVED
    assert frame.to_rgb()[9, 9].tolist() == pytest.approx([200, 40, 60], abs=4)


def reject_rtsp_transports(server):
    """Serve one RTSP session that rejects the first SETUP. Returns the requested transports, in order."""
    description = "v=0\r\ns=camera\r\nm=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
    transports = []
    with server.accept()[0] as connection, connection.makefile() as reader:
        while request_line := reader.readline():
            headers = dict(line.strip().split(": ", 1) for line in iter(reader.readline, "\n"))
            body = description if request_line.startswith("DESCRIBE") else ""
            status = "200 OK"
            if request_line.startswith("SETUP"):
                transports.append(headers["Transport"].partition(";")[0])
                status = "404 Not Found"
            response = f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\nContent-Length: {len(body)}\r\n\r\n{body}"
            connection.sendall(response.encode())
    return transports


def test_rtsp_requests_tcp_first():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        server.settimeout(60)
        transports = pool.submit(reject_rtsp_transports, server)
        with pytest.raises(DataError):
            VideoSource(f"rtsp://127.0.0.1:{server.getsockname()[1]}/live")
    assert transports.result() == ["RTP/AVP/TCP"]
