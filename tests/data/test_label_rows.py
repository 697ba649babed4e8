"""Label tables that give frame numbers, times or intervals, in one file or in one for each video."""

from datetime import time

import openpyxl
import pytest
import tiny
from videos import grey_frames, write_dicom, write_video

from spatialcontext.data import label_rows
from spatialcontext.data.frame_labels import load_frame_labels
from spatialcontext.errors import DataError
from spatialcontext.structures.images import load_rgb


@pytest.fixture
def videos(tmp_path):
    """Two videos of 8 frames, at 2 frames per second."""
    (tmp_path / "videos").mkdir()
    for number in (1, 2):
        write_video(tmp_path / "videos" / f"video0{number}.mp4", grey_frames(8, (32 * number, 48)), range(0, 4000, 500))
    return tmp_path / "videos"


def write_table(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return str(path)


def load_table(data, text, name="labels.csv"):
    return load_frame_labels(data, write_table(data / name, text))


def get_labels(dataset):
    """Return the presence of each label, by video id and frame number."""
    return {(frame.video, int(frame.name.partition(".")[0][-2:])): frame.presence.tolist() for frame in dataset.frames}


@pytest.mark.parametrize(
    "text",
    [
        "file,time,safe\nvideo01.mp4,00:00:01,no\nvideo01.mp4,00:00:02,yes",
        "file,time,safe\nvideo01,0:01,no\nvideo01,0:02.4,yes",
        "Video;Timestamp (s);safe\nVIDEO01;1;no\nVIDEO01;2,25;yes",
        "video,time_ms,safe\n1,1000,no\n1,2000,yes",
        "video,minute,second,safe\nvideo_1,0,1,no\nvideo_1,0,2,yes",
        "video,time,safe\nvideo01,12:00:01 AM,no\nvideo01,0m 2s,yes",
        "video,frame,time,safe\nvideo01,2,14:31:07,no\nvideo01,4,14:31:08,yes",
    ],
)
def test_times(videos, text):
    dataset = load_table(videos, text)
    assert dataset.classes == ["safe"]
    assert get_labels(dataset) == {("video01", 2): [0], ("video01", 4): [1]}


def test_spreadsheet_time_cells(videos):
    workbook = openpyxl.Workbook()
    for row in (["video", "time", "safe"], [1, time(0, 0, 1, 500_000), True]):
        workbook.active.append(row)
    workbook.save(videos / "labels.xlsx")
    assert get_labels(load_frame_labels(videos, str(videos / "labels.xlsx"))) == {("video01", 3): [1]}


@pytest.mark.parametrize(
    "text",
    [
        "video,start,end,safe\nvideo01,00:00:01,00:00:02,no\nvideo01,00:00:02,00:00:03,yes",
        "file,start_time,end_time,safe\nvideo01.mp4,1,2,no\nvideo01.mp4,2,3,yes",
        "video,initial_minute,initial_second,final_minute,final_second,safe\n1,0,1,0,2,0\n1,0,2,0,3,1",
        "video,start_s,duration_s,safe\nvideo01,1,1,no\nvideo01,2,1,yes",
        "video,start_frame,end_frame,safe\nvideo01,2,3,no\nvideo01,4,5,yes",
        "video,frame_start,frame_end,safe\nvideo01,2,4,no\nvideo01,4,5,yes",
    ],
)
def test_intervals(videos, text):
    expected = {("video01", 2): [0], ("video01", 3): [0], ("video01", 4): [1], ("video01", 5): [1]}
    assert get_labels(load_table(videos, text)) == expected


def test_long_intervals_are_subsampled(videos, monkeypatch):
    monkeypatch.setattr(label_rows, "MAX_INTERVAL_FRAMES", 3)
    dataset = load_table(videos, "video,start,end,safe\nvideo01,0:00,0:03.5,no\nvideo01,0:03.5,9:00,yes")
    assert get_labels(dataset) == {("video01", 0): [0], ("video01", 3): [0], ("video01", 6): [0], ("video01", 7): [1]}


def test_time_in_variable_rate_dicom(tmp_path):
    content = write_video(tmp_path / "source.mp4", grey_frames(5), [0, 40, 80, 1000, 2000]).read_bytes()
    write_dicom(tmp_path / "IM1", content)
    dataset = load_table(tmp_path, "file,time,safe\nIM1,1.5,yes")
    assert load_rgb(dataset.frames[0].image).mean() == pytest.approx(60, abs=3)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("video,start,end,safe\nvideo01,1,2,no", "start_seconds"),
        ("video,start,end,safe\nvideo01,0:02,0:01,no", "Line 2"),
        ("video,time,safe\nvideo01,14:31:07,no", "52267"),
        ("video,time,safe\nvideo01,00:00:01:12,no", "00:00:01:12"),
        ("video,time,safe\nvideo01,,no", "Line 2"),
        ("video,time_min,time_s,safe\nvideo01,0.05,3,no", "Line 2"),
        ("video,time,safe\nvideo09,1,no", "video09"),
        ("file,safe\nvideo01.mp4,no", "Line 2"),
        ("frame,safe\n1,no", r"labels\.csv"),
    ],
)
def test_ambiguous_position_is_refused(videos, text, pattern):
    with pytest.raises(DataError, match=pattern):
        load_table(videos, text)


@pytest.mark.parametrize("name", ["video0{}-tool.txt", "tools_video0{}_rater2.tsv", "video0{}/tools.txt"])
def test_table_for_each_video(tmp_path, videos, name):
    write_table(tmp_path / "tools" / "README.txt", "Tools by frame.")
    write_table(tmp_path / "tools" / name.format(1), "Frame\tGrasper\tHook\n0\t1\t0\n5\t0\t1\n")
    table = write_table(tmp_path / "tools" / name.format(2), "Frame\thook\tgrasper\n5\t1\t0\n")
    dataset = load_frame_labels(tmp_path, str(tmp_path / "tools"))
    assert dataset.classes == ["Grasper", "Hook"]
    assert get_labels(dataset) == {("video01", 0): [1, 0], ("video01", 5): [0, 1], ("video02", 5): [0, 1]}
    assert get_labels(load_frame_labels(videos / "video02.mp4", table)) == {("video02", 5): [1, 0]}


def test_single_video_needs_no_name(tmp_path, videos):
    text = "frame,safe\n3,yes"
    dataset = load_frame_labels(videos / "video02.mp4", write_table(tmp_path / "labels.txt", text))
    assert get_labels(dataset) == {("video02", 3): [1]}
    with pytest.raises(DataError):
        load_frame_labels(videos / "video02.mp4", write_table(tmp_path / "video07-tool.txt", text))


def test_phases_are_labels(tmp_path, videos):
    write_table(tmp_path / "phases" / "video01-phase.txt", "Frame\tPhase\n0\tPreparation\n1\tPreparation\n2\tClipping")
    write_table(tmp_path / "phases" / "video02-phase.txt", "Frame\tPhase\n0\tClipping")
    dataset = load_frame_labels(videos, str(tmp_path / "phases"))
    assert dataset.classes == ["Preparation", "Clipping"]
    assert list(get_labels(dataset).values()) == [[1, 0], [1, 0], [0, 1], [0, 1]]


@pytest.mark.parametrize(
    "layout",
    [
        "video0{}_00{:02}.jpg",
        "Video_{}/frames/0000{:02}.png",
        "train/video0{}-frame{:02}.png",
        "video0{}/left/frame_{:02}.png video0{}/right/frame_{:02}.png",
    ],
)
@pytest.mark.parametrize("video", ["video0{}", "video0{}.mp4", "{}"])
def test_video_and_frame_of_images(tmp_path, layout, video):
    keys = [(1, 0), (1, 25), (2, 25)]
    for pattern in layout.split():
        for key in keys:
            tiny.write_image(tmp_path / pattern.format(*key))
    rows = [f"{video.format(number)},{frame},{int(frame > 0)}" for number, frame in keys]
    dataset = load_table(tmp_path, "\n".join(["video,frame,safe", *rows]))
    assert [frame.name for frame in dataset.frames] == [layout.split()[0].format(*key) for key in keys]
    assert [frame.presence[0] for frame in dataset.frames] == [0, 1, 1]
    assert len(dataset.videos) == 2


def test_images_of_other_numbering_do_not_replace_recording(videos):
    tiny.write_image(videos / "video01" / "000001.png")
    assert all(frame.recording for frame in load_table(videos, "video,frame,safe\nvideo01,1,0\nvideo01,5,1").frames)
    assert all(frame.recording for frame in load_table(videos, "video,time,safe\nvideo01,0.5,0").frames)


def test_unannotated_image_joins_its_annotated_case(tmp_path):
    tiny.write_coco(tmp_path, {"video01_0000.png": ("anna", [(1, [2, 2, 9, 9])])})
    tiny.write_image(tmp_path / "video01_0025.png")
    assert load_table(tmp_path, "video,frame,safe\n1,0,0\n1,25,1").videos == ["anna"]


def test_intervals_of_images(tmp_path):
    for number in (0, 25, 50):
        tiny.write_image(tmp_path / f"op1_{number:02}.png")
    dataset = load_table(tmp_path, "video,start_frame,end_frame,safe\nop1,10,60,yes")
    assert get_labels(dataset) == {("op1", 25): [1], ("op1", 50): [1]}
    with pytest.raises(DataError):
        load_table(tmp_path, "video,time,safe\nop1,1,yes")


def test_number_matches_only_the_innermost_name(tmp_path):
    tiny.write_image(tmp_path / "batch1" / "video02_0025.png")
    with pytest.raises(DataError):
        load_table(tmp_path, "video,frame,safe\n1,25,yes")
    tiny.write_image(tmp_path / "op2_0050.png")
    with pytest.raises(DataError, match="op2_0050"):
        load_table(tmp_path, "video,frame,safe\n2,25,yes")


def test_two_images_with_one_number_are_refused(tmp_path):
    for directory in ("a", "b"):
        tiny.write_image(tmp_path / directory / "op1_25.png")
    with pytest.raises(DataError, match=r"op1_25\.png"):
        load_table(tmp_path, "video,frame,safe\nop1,25,yes")
