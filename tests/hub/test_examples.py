import io

import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image
from videos import grey_frames, read_video, write_video

from spatialcontext import push
from spatialcontext.errors import DataError, LimitError, OptionError
from spatialcontext.hub.examples import MAX_EXAMPLE_COUNT, encode_examples, list_examples


@pytest.fixture
def checkpoint(tmp_path):
    tiny.build_gsp().save_pretrained(tmp_path / "detector")
    return tmp_path / "detector"


def test_space_receives_only_named_examples(tmp_path, hub, cli, checkpoint):
    named_path, _ = (tiny.write_image(tmp_path / "frames" / name) for name in ("mrn077.png", "other.png"))
    code, *_ = cli("push", checkpoint, "lab/demo", "--space", "--examples", named_path)
    assert code == 0
    assert [name for name in hub.files["lab/demo"] if name.startswith("examples/")] == ["examples/example-01.png"]
    push(checkpoint, "lab/demo", space=True)
    assert [name for name in hub.files["lab/demo"] if name.startswith("examples/")] == []


def test_invalid_examples_create_no_repository(tmp_path, hub, checkpoint):
    image_path = tiny.write_image(tmp_path / "frames" / "frame.png")
    with pytest.raises(OptionError):
        push(checkpoint, "lab/demo", space=True, examples=[image_path.parent])
    with pytest.raises(OptionError):
        push(checkpoint, "lab/demo", examples=[image_path])
    with pytest.raises(DataError):
        push(checkpoint, "lab/demo", space=True, examples=[checkpoint / "config.json"])
    assert hub.files == {}


def test_image_keeps_only_upright_pixels(tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.ImageDescription: "mrn077", ExifTags.Base.Orientation: 6})
    Image.new("RGB", (40, 20)).save(tmp_path / "frame.jpg", exif=exif)
    (content,) = encode_examples(tmp_path / "frame.jpg").values()
    assert b"mrn077" not in content
    assert Image.open(io.BytesIO(content)).size == (20, 40)


def test_clip_keeps_only_frames(tmp_path):
    path = write_video(tmp_path / "clip.mp4", grey_frames(3))
    path.write_bytes(path.read_bytes() + b"\0\0\0\x0efreemrn077")  # An MP4 box that holds text.
    content = encode_examples([path])["example-01.mp4"]
    (tmp_path / "encoded.mp4").write_bytes(content)
    assert b"mrn077" not in content
    assert [np.mean(image) for _, image in read_video(tmp_path / "encoded.mp4")] == pytest.approx([0, 20, 40], abs=3)


def test_limits(tmp_path):
    with pytest.raises(LimitError):
        encode_examples([write_video(tmp_path / "long.mp4", grey_frames(3), [0, 40_000, 80_000])])
    with pytest.raises(LimitError):
        list_examples([tmp_path / "long.mp4"] * (MAX_EXAMPLE_COUNT + 1))


@pytest.mark.parametrize("name", ["missing.png", "."])
def test_path_without_examples(tmp_path, name):
    with pytest.raises(OptionError):
        list_examples([tmp_path / name])
