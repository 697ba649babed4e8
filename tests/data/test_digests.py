import pytest

from spatialcontext.data.digests import compute_file_digest, compute_recording_digest, read_file_status
from spatialcontext.errors import DataError


def test_file_digest_is_sha256(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"abc")
    expected = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    assert compute_file_digest(tmp_path / "a.mp4") == expected


def test_only_file_digest_reads_every_byte(tmp_path):
    content = bytearray(8 << 20)
    (tmp_path / "a.mp4").write_bytes(content)
    content[100_000] = 1  # Between the first two sampled blocks.
    (tmp_path / "b.mp4").write_bytes(content)
    content[-1] = 1
    (tmp_path / "c.mp4").write_bytes(content)
    assert compute_file_digest(tmp_path / "a.mp4") != compute_file_digest(tmp_path / "b.mp4")
    assert compute_recording_digest(tmp_path / "a.mp4") == compute_recording_digest(tmp_path / "b.mp4")
    assert compute_recording_digest(tmp_path / "a.mp4") != compute_recording_digest(tmp_path / "c.mp4")


@pytest.mark.parametrize("read", [compute_file_digest, compute_recording_digest, read_file_status])
def test_missing_file_is_refused(tmp_path, read):
    with pytest.raises(DataError, match=r"a\.mp4"):
        read(tmp_path / "a.mp4")
