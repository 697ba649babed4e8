import pytest
from pydicom.uid import HEVCMP51, MPEG2MPML, MPEG4HP41, JPEGBaseline8Bit
from videos import encode_video, grey_frames, write_dicom

from spatialcontext.errors import DataError
from spatialcontext.video.decoding import VideoSource
from spatialcontext.video.timestamps import read_frame_times


@pytest.mark.parametrize("fragment_count", [1, 7])
@pytest.mark.parametrize(
    ("syntax", "codec", "container_format"),
    [
        (MPEG4HP41, "libx264", "mp4"),
        (MPEG4HP41, "libx264", "mpegts"),
        (MPEG4HP41, "libx264", "h264"),
        (MPEG2MPML, "mpeg2video", "mpeg2video"),
        (HEVCMP51, "libx265", "mp4"),
    ],
)
def test_encapsulated_stream(tmp_path, syntax, codec, container_format, fragment_count):
    content = encode_video(tmp_path / "stream", grey_frames(10), codec, container_format).read_bytes()
    path = write_dicom(tmp_path / "IM0001", content, syntax, fragment_count)
    source = VideoSource(path)
    assert [frame.to_rgb().mean() for frame in source.decode_frames()] == pytest.approx(range(0, 200, 20), abs=4)
    assert not source.decode_error
    assert read_frame_times(path) == pytest.approx([index / 25 for index in range(10)], abs=1e-3)


def test_other_transfer_syntax_is_named(tmp_path):
    with pytest.raises(DataError, match="JPEG Baseline"):
        VideoSource(write_dicom(tmp_path / "op.dcm", bytes(100), JPEGBaseline8Bit))


@pytest.mark.parametrize("length", [140, 340, -900])
def test_truncated_file_raises(tmp_path, length):
    path = write_dicom(tmp_path / "op.dcm", encode_video(tmp_path / "op.mp4", grey_frames(10)).read_bytes())
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DataError):
        VideoSource(path)
