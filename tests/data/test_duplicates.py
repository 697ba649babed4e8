"""Videos that share an image are never on both sides of a split."""

import shutil

import pytest
import tiny
from PIL import Image

from spatialcontext import inspect, make_phantom
from spatialcontext.data.folds import make_folds, split_frames
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError

BOXES = [(1, [4, 4, 20, 20])]


def list_duplicate_files(path):
    return [set(issue["files"]) for issue in inspect(path)["problems"] if issue["kind"] == "duplicate_image"]


def test_identical_images_link_videos_unless_blank(tmp_path):
    shutil.copy(tiny.write_image(tmp_path / "1a.png"), tmp_path / "2a.png")
    for video in range(1, 5):
        Image.new("RGB", (64, 48)).save(tmp_path / f"{video}black.png")
    images = {f"{video}{name}.png": (video, BOXES) for video in range(1, 5) for name in ("a", "black")}
    path = tiny.write_coco(tmp_path, images)
    assert list_duplicate_files(path) == [{"1a.png", "2a.png"}]
    dataset = load_annotated_dataset(path)
    assert sorted(make_folds(dataset, 3).values()) == [["1", "2"], ["3"], ["4"]]
    assert {frame.name for frame in split_frames(dataset.frames, ["1", "3"])[0]} == {"4a.png", "4black.png"}


def test_recompressed_images_link_videos(tmp_path):
    path = make_phantom(tmp_path / "data", videos=6, frames=3)
    for copy in path.parent.glob("images/video06_00[01].png"):
        Image.open(copy.with_name(copy.name.replace("06", "02"))).save(copy, "JPEG", quality=60)
    assert list_duplicate_files(path) == [{f"images/video0{video}_00{index}.png" for video in "26" for index in "01"}]
    dataset = load_annotated_dataset(path)
    assert ["2", "6"] in make_folds(dataset, 5).values()
    assert {frame.video for frame in split_frames(dataset.frames, ["2"])[0]} == {"1", "3", "4", "5"}


def test_uniform_layout_links_no_videos(tmp_path):
    for video in range(3):
        image = Image.open(tiny.write_image(tmp_path / f"{video}.png", seed=0))
        image.putpixel((video, 0), (0, 0, 0))
        image.save(tmp_path / f"{video}.png")
    path = tiny.write_coco(tmp_path, {f"{video}.png": (video, BOXES) for video in range(3)})
    assert len(make_folds(load_annotated_dataset(path), 3)) == 3


def write_shared_image_dataset(directory, image, video_count, distinct_count=2):
    """Each video has `image` without boxes, and `distinct_count` other frames."""
    images = {f"{video}_{index}.png": (video, BOXES) for video in range(video_count) for index in range(distinct_count)}
    for video in range(video_count):
        image.save(directory / f"{video}_shared.png")
        images[f"{video}_shared.png"] = (video, [])
    return load_annotated_dataset(tiny.write_coco(directory, images))


@pytest.mark.parametrize("video_count", [2, 5])
def test_overlay_on_black_links_no_videos(tmp_path, video_count):
    image = Image.new("RGB", (64, 48))
    image.paste((200, 200, 200), (0, 0, 40, 6))
    dataset = write_shared_image_dataset(tmp_path, image, video_count)
    assert len(make_folds(dataset, video_count)) == video_count


def test_title_card_links_no_videos(tmp_path):
    image = Image.open(tiny.write_image(tmp_path / "card.png"))
    assert len(make_folds(write_shared_image_dataset(tmp_path, image, 4), 4)) == 4


@pytest.mark.parametrize(("video_count", "distinct_count"), [(3, 2), (5, 0)])
def test_shared_image_is_named_in_refusal(tmp_path, video_count, distinct_count):
    image = Image.open(tiny.write_image(tmp_path / "frame.png"))
    dataset = write_shared_image_dataset(tmp_path, image, video_count, distinct_count)
    with pytest.raises(DataError, match=r"0_shared\.png"):
        make_folds(dataset, 2)
