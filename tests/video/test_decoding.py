"""Frame indices and times are correct in every container, also after corrupt data."""

import av
import numpy as np
import pytest
from videos import encode_video, write_video

from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError
from spatialcontext.structures.images import load_rgb
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.frames import UNSPECIFIED

FORMATS = [("avi", "libx264"), ("avi", "mpeg4"), ("mp4", "libx264"), ("mkv", "libx264"), ("ts", "libx264")]
FRAME_COUNT = 250
NOISE = np.random.default_rng(0).integers(0, 255, (64, 128, 3), np.uint8)


def make_indexed_image(index):
    """Return moving noise, with `index` encoded in eight black or white squares."""
    image = np.roll(NOISE, index, 1)
    for bit in range(8):
        image[:16, 16 * bit : 16 * bit + 16] = 255 * (index >> bit & 1)
    return image


def read_index(image):
    return sum(int(image[8, 16 * bit + 8, 0] > 127) << bit for bit in range(8))


def encode_images(path, images, codec="libx264", **options):
    return encode_video(path, images, codec, options=options)


def write_indexed_video(path, codec="libx264", is_corrupt=False):
    """Write a video with B-frames, which are stored out of order, and a keyframe about every second."""
    encode_images(path, [make_indexed_image(index) for index in range(FRAME_COUNT)], codec, g="25", bf="2")
    if is_corrupt:
        content = bytearray(path.read_bytes())
        start, length = len(content) * 4 // 10, len(content) // 6
        content[start : start + length] = bytes(length)
        path.write_bytes(content)
    return path


@pytest.mark.parametrize("is_corrupt", [False, True])
@pytest.mark.parametrize(("suffix", "codec"), FORMATS)
def test_indices_and_times(tmp_path, suffix, codec, is_corrupt):
    source = VideoSource(write_indexed_video(tmp_path / f"op.{suffix}", codec, is_corrupt))
    frames = list(source.decode_frames())
    expected = [read_index(frame.to_rgb()) for frame in frames]
    assert expected[-1] == FRAME_COUNT - 1
    assert [frame.frame_index for frame in frames] == expected
    assert [frame.time * 25 for frame in frames] == pytest.approx(expected)
    assert bool(source.decode_error) == is_corrupt
    assert any(frame.follows_gap for frame in frames) == is_corrupt
    assert (len(frames) < FRAME_COUNT) == is_corrupt


@pytest.mark.parametrize("suffix", ["avi", "mp4", "mkv"])
def test_annotated_frames_of_corrupt_video(tmp_path, suffix):
    write_indexed_video(tmp_path / f"op.{suffix}", is_corrupt=True)
    table = tmp_path / "boxes.csv"
    table.write_text(f"video,frame,label,x,y,w,h\nop.{suffix},200,duct,1,2,29,18\n")
    dataset = load_annotated_dataset(table)
    assert read_index(load_rgb(dataset.frames[0].image)) == 200
    assert "frames are missing" in dataset.issues[0].message
    table.write_text(table.read_text().replace(",200,", ",120,"))
    assert "Frame 120" in load_annotated_dataset(table).issues[0].message


def test_millisecond_time_base_is_not_the_frame_rate(tmp_path):
    times = np.cumsum(np.random.default_rng(0).integers(37, 44, 40)).tolist()
    source = VideoSource(write_video(tmp_path / "op.mkv", [NOISE] * 40, times))
    assert 20 < source.frame_rate < 30
    assert list(source.decode_frames())[-1].duration == pytest.approx(0.04, abs=0.003)


@pytest.mark.parametrize(
    ("name", "content", "pattern"),
    [("a.dcm", bytes(128) + b"DICM", "DICOM"), ("a.txt", b"notes\n" * 900, r"a\.txt")],
    ids=["dicom", "text"],
)
def test_non_video_raises(tmp_path, name, content, pattern):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=pattern):
        VideoSource(tmp_path / name)


@pytest.mark.parametrize(("size", "matrix"), [((1280, 720), "ITU709"), ((720, 576), "ITU601")])
def test_untagged_color_matrix_depends_on_size(tmp_path, size, matrix):
    color = (200, 40, 60)
    rgb_frame = av.VideoFrame.from_ndarray(np.full((size[1], size[0], 3), color, np.uint8), "rgb24")
    planes = rgb_frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG").to_ndarray()
    with av.open(str(tmp_path / "in.mp4"), "w") as container:
        stream = container.add_stream("libx264", 25, width=size[0], height=size[1])
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    (frame,) = VideoSource(tmp_path / "in.mp4").decode_frames()
    assert frame.av_frame.colorspace == UNSPECIFIED
    assert frame.to_rgb()[9, 9].tolist() == pytest.approx(color, abs=4)


def test_deinterlacing(tmp_path):
    images = np.zeros((6, 64, 192, 3), np.uint8)
    for index, image in enumerate(images):
        image[::2, 24 * index : 24 * index + 12] = image[1::2, 24 * index + 12 : 24 * index + 24] = 255
    path = encode_images(tmp_path / "in.mp4", images, flags="+ildct", crf="5", **{"x264-params": "tff=1"})
    frames = list(VideoSource(path).decode_frames())
    assert [frame.frame_index for frame in frames] == list(range(6))
    assert np.abs(np.diff(frames[3].to_rgb().astype(int), axis=0)).mean() < 2  # It is 32 without deinterlacing.


def test_seek_with_b_frames(tmp_path):
    images = [make_indexed_image(index) for index in range(200)]
    path = encode_images(tmp_path / "in.mp4", images, g="20", bf="3", crf="15")
    frames = list(VideoSource(path).decode_frames(5, 5.2))
    assert [frame.frame_index for frame in frames] == list(range(125, 130))
    assert [read_index(frame.to_rgb()) for frame in frames] == list(range(125, 130))


def test_decode_keyframes(tmp_path):
    images = [make_indexed_image(index) for index in range(100)]
    path = encode_images(tmp_path / "in.mp4", images, g="25", sc_threshold="0")
    assert VideoSource(path).read_keyframe_times() == [0, 1, 2, 3]
    frames = list(VideoSource(path).decode_keyframes({1, 3}))
    assert [frame.time for frame in frames] == [1, 3]
    assert [read_index(frame.to_rgb()) for frame in frames] == [25, 75]
