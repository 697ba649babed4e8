import av
import numpy as np
import pytest
from videos import encode_video

from spatialcontext.data.frame_labels import load_frame_labels
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError
from spatialcontext.structures.images import load_rgb
from spatialcontext.video.decoding import VideoSource

LEFT = np.full((48, 64, 3), 200, np.uint8)
RIGHT = np.full((48, 64, 3), 50, np.uint8)


def write_packed_video(path, mode="left_right"):
    eyes = [LEFT, RIGHT] if mode == "left_right" else [RIGHT, LEFT]
    return encode_video(path, [np.hstack(eyes)] * 3, metadata={"stereo_mode": mode})


@pytest.mark.parametrize(
    ("image", "options", "metadata"),
    [
        (np.hstack([LEFT, RIGHT]), {"x264-params": "frame-packing=3"}, {}),
        (np.vstack([LEFT, RIGHT]), {"x264-params": "frame-packing=4"}, {}),
        (np.hstack([LEFT, RIGHT])[:, ::2].copy(), {"x264-params": "frame-packing=3"}, {}),
        (np.vstack([LEFT, RIGHT])[::2].copy(), {"x264-params": "frame-packing=4"}, {}),
        (np.hstack([RIGHT, LEFT]), {}, {"stereo_mode": "right_left"}),
        (np.vstack([RIGHT, LEFT]), {}, {"stereo_mode": "bottom_top"}),
    ],
    ids=["side by side", "top bottom", "half width", "half height", "right first", "bottom first"],
)
def test_packed_frames_give_left_eye(tmp_path, image, options, metadata):
    source = VideoSource(encode_video(tmp_path / "op.mkv", [image] * 3, options=options, metadata=metadata))
    *_, frame = source.decode_frames()
    assert frame.to_rgb().shape == LEFT.shape
    assert frame.to_rgb().mean() == pytest.approx(200, abs=5)
    assert frame.to_grayscale(32).shape == (24, 32)
    assert frame.to_rgb(square_pixels=False).shape == image.shape
    assert source.describe_stereo()


def test_alternating_frames_raise(tmp_path):
    path = encode_video(tmp_path / "op.mp4", [LEFT, RIGHT], options={"x264-params": "frame-packing=5"})
    with pytest.raises(DataError):
        list(VideoSource(path).decode_frames())


@pytest.mark.parametrize("eyes", [{"a": LEFT, "b": RIGHT}, {"Right eye": RIGHT, "Left eye": LEFT}])
def test_two_streams_give_left_eye(tmp_path, eyes):
    with av.open(str(tmp_path / "op.mkv"), "w") as container:
        streams = [container.add_stream("libx264", 25, width=64, height=48) for _ in eyes]
        for stream, title in zip(streams, eyes, strict=True):
            stream.metadata["title"] = title
        for stream, image in zip(streams, eyes.values(), strict=True):
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")), *stream.encode()])
    source = VideoSource(tmp_path / "op.mkv")
    assert [frame.to_rgb().mean() for frame in source.decode_frames()] == pytest.approx([200], abs=3)
    assert source.describe_stereo()


@pytest.mark.parametrize(
    ("mode", "x", "width", "warning_count"),
    [("left_right", 4, 64, 0), ("left_right", 70, 128, 1), ("right_left", 4, 128, 1)],
)
def test_boxes_keep_their_pixels(tmp_path, mode, x, width, warning_count):
    write_packed_video(tmp_path / "op.mkv", mode)
    (tmp_path / "boxes.csv").write_text(f"video,frame,label,x,y,w,h\nop.mkv,1,duct,{x},2,20,10\n")
    dataset = load_annotated_dataset(tmp_path / "boxes.csv")
    assert dataset.frames[0].width == width
    assert dataset.frames[0].ground_truth.boxes.tolist() == [[x, 2, x + 20, 12]]
    assert len(dataset.issues) == warning_count


def test_frame_labels_use_left_eye(tmp_path):
    write_packed_video(tmp_path / "op.mkv", "right_left")
    (tmp_path / "labels.csv").write_text("video,frame,smoke\nop,1,yes\n")
    dataset = load_frame_labels(tmp_path, str(tmp_path / "labels.csv"))
    assert load_rgb(dataset.frames[0].image).mean() == pytest.approx(200, abs=3)
