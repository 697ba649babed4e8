import pytest
import tiny
from exports import DUCT, ELLIPSE_AREA, TRIANGLE, get_boxes, load_single_frame

from spatialcontext import load_dataset
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.structures import masks

POLYGON = '<polygon label="duct" points="36,20;60,20;60,28"/>'


def write_task(directory, *frames):
    """Write a task of images. Each of `frames` is the XML of an image's shapes and tags."""
    images = ""
    for index, shapes in enumerate(frames):
        image = tiny.write_image(directory / "images" / f"{index}.png")
        images += f'<image id="{index}" name="{image.name}" width="64" height="48">{shapes}</image>'
    (directory / "annotations.xml").write_text(f"<annotations><version>1.1</version>{images}</annotations>")
    return directory


def write_project(directory, body):
    """Write a project of two video tasks with three frames each."""
    size = "<original_size><width>64</width><height>48</height></original_size>"
    tasks = "".join(
        f"<task><id>{task}</id><size>3</size><mode>interpolation</mode>{size}<source>op{task}.mp4</source></task>"
        for task in (1, 2)
    )
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    (directory / "annotations.xml").write_text(f"<annotations>{meta}{body}</annotations>")
    return directory


@pytest.mark.parametrize(
    ("shape", "expected_area"),
    [
        (POLYGON, 96),
        ('<ellipse label="duct" cx="48" cy="24" rx="12" ry="4"/>', ELLIPSE_AREA),
        ('<ellipse label="duct" cx="48" cy="24" rx="4" ry="12" rotation="90"/>', ELLIPSE_AREA),
        ('<box label="duct" xtl="44" ytl="12" xbr="52" ybr="36" rotation="90"/>', 0),
        (
            '<polygon label="duct" group_id="1" points="36,20;40,20;40,28;36,28"/>'
            '<mask label="duct" group_id="1" rle="0, 32" left="56" top="20" width="4" height="8"/>',
            64,
        ),
    ],
    ids=["polygon", "ellipse", "rotated_ellipse", "rotated_box", "group"],
)
def test_shapes(tmp_path, shape, expected_area):
    frame = load_single_frame(write_task(tmp_path, shape))
    (rle,) = frame.ground_truth.outlines
    assert get_boxes(frame) == [DUCT]
    assert (masks.get_area(rle) if rle else 0) == pytest.approx(expected_area, rel=0.06)


def test_mask_is_row_major(tmp_path):
    run_lengths = ", ".join(f"{3 * row}, {24 - 3 * row}" for row in range(1, 9))
    shape = f'<mask label="duct" rle="0, {run_lengths}" left="36" top="20" width="24" height="8"/>'
    assert (load_single_frame(write_task(tmp_path, shape)).ground_truth.masks[0] == TRIANGLE).all()


@pytest.mark.parametrize("convert", [str, load_dataset])
def test_polylines_and_tags(tmp_path, convert):
    box = '<box label="duct" xtl="36" ytl="20" xbr="60" ybr="28"/>'
    polyline = '<polyline label="duct" points="1,1;9,9"/>'
    write_task(tmp_path, box + '<tag label="smoke"/>', polyline, box + polyline)
    frames = load_annotated_dataset(convert(tmp_path)).frames
    assert [frame.presence.tolist() for frame in frames] == [[1], [-1], [1]]
    assert [frame.is_exhaustive.tolist() for frame in frames] == [[True], [False], [False]]
    assert [frame.ground_truth.frame_labels for frame in frames] == [{"smoke": 1}, {"smoke": 0}, {"smoke": 0}]


def test_project_skips_unannotated_frames(tmp_path):
    names = [f"frame_{frame:06d}{suffix}" for suffix in ("", "_1") for frame in range(3)]
    contents = [POLYGON, '<tag label="empty"/>', "", '<tag label="clipping"/>', POLYGON, ""]
    body = ""
    for index, (name, content) in enumerate(zip(names, contents, strict=True)):
        tiny.write_image(tmp_path / "images" / "default" / f"{name}.png")
        body += f'<image id="{index}" name="{name}" task_id="{index // 3 + 1}" width="64" height="48">{content}</image>'
    dataset = load_annotated_dataset(write_project(tmp_path, body))
    assert dataset.unannotated_count == 2
    assert dataset.frames[-1].image.stem == "frame_000001_1"
    assert {frame.name: frame.presence[0] for frame in dataset.frames} == {
        "op1/frame_000000": 1, "op1/frame_000001": 0, "op2/frame_000000": -1, "op2/frame_000001": 1,
    }  # fmt: skip


def test_project_tracks(tmp_path):
    track = '<track label="duct" task_id="{}"><polygon frame="{}" outside="0" points="36,20;60,20;60,28"/></track>'
    dataset = load_annotated_dataset(write_project(tmp_path, track.format(1, 2) + track.format(2, 4)))
    boxes = {frame.name: get_boxes(frame) for frame in dataset.frames}
    assert boxes == {"op1/frame_000002": [DUCT], "op2/frame_000001": [DUCT]}
    assert dataset.unannotated_count == 4
