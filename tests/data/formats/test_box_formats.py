"""Every box format yields the same frames, however the file was saved."""

import json
import tempfile
from pathlib import Path

import openpyxl
import pytest
import tiny
from exports import build_rectangle
from hypothesis import given
from hypothesis import strategies as st
from videos import grey_frames, write_video

from spatialcontext.data.issues import IssueKind
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.structures.images import load_rgb

FRAMES = {
    "v1_1.png": [("liver", 8.5, 6, 40, 30), ("duct", 16, 12, 24.5, 18)],
    "v2_1.png": [("duct", 0, 0, 64, 48)],
    "v2_2.png": [],
}


def write_coco(directory, frames):
    category_ids = {"liver": 3, "duct": 7}
    images = {
        name: (None, [(category_ids[label], [x0, y0, x1 - x0, y1 - y0]) for label, x0, y0, x1, y1 in boxes])
        for name, boxes in frames.items()
    }
    return tiny.write_coco(directory, images, {category_id: name for name, category_id in category_ids.items()})


def write_yolo(directory, frames):
    for name, boxes in frames.items():
        lines = (
            f"{int(label == 'duct')} {(x0 + x1) / 128} {(y0 + y1) / 96} {(x1 - x0) / 64} {(y1 - y0) / 48}\n"
            for label, x0, y0, x1, y1 in boxes
        )
        (directory / name).with_suffix(".txt").write_text("".join(lines))
    (directory / "data.yaml").write_text("train: /stale/path\nnames:\n  0: liver\n  1: duct\n")
    return directory / "data.yaml"


def write_yolo_class_list(directory, frames):
    path = write_yolo(directory, frames).rename(directory / "classes.txt")
    path.write_text("liver\nduct\n")
    return path


def write_voc(directory, frames):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    template = f"<object><name>{{}}</name><bndbox>{corners}</bndbox></object>\n"
    for name, boxes in frames.items():
        objects = "".join(template.format(*box) for box in boxes)
        text = f"<annotation>\n<filename>stale.png</filename>{objects}</annotation>"
        (directory / name).with_suffix(".xml").write_text(text)
    return directory


def write_cvat(directory, frames):
    template = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'
    images = (
        f'<image name="{name}" width="64" height="48">{"".join(template.format(*box) for box in boxes)}</image>'
        for name, boxes in frames.items()
    )
    (directory / "annotations.xml").write_text(f"<annotations>\n{''.join(images)}</annotations>")
    return directory / "annotations.xml"


def write_label_studio(directory, frames):
    tasks = [
        {
            "data": {"image": f"/data/upload/4/0a1b2c3d-{name}"},
            "annotations": [{"result": [build_rectangle(*box) for box in boxes]}],
        }
        for name, boxes in frames.items()
    ]
    tasks.append({"data": {"image": "unannotated.png"}, "annotations": []})
    (directory / "export.json").write_text(json.dumps(tasks, indent=1))
    return directory / "export.json"


def build_rows(frames):
    rows = [[name, *box] for name, boxes in frames.items() for box in boxes or [[""] * 5]]
    return [["filename", "class", "xmin", "ymin", "xmax", "ymax"], *rows]


def write_csv(directory, frames):
    (directory / "boxes.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in build_rows(frames)))
    return directory / "boxes.csv"


def write_xlsx(directory, frames):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet()
    for row in [["Title"], [], *build_rows(frames)]:
        sheet.append(row)
    workbook.save(directory / "boxes.xlsx")
    return directory / "boxes.xlsx"


WRITERS = [write_coco, write_yolo, write_voc, write_cvat, write_label_studio, write_csv, write_xlsx]


def write_dataset(directory, writer, frames=FRAMES):
    for name in frames:
        tiny.write_image(directory / name)
    return writer(directory, frames)


def assert_frames_equal(data, expected_frames=FRAMES):
    dataset = load_annotated_dataset(data)
    # Random boxes may be duplicates, and the warning about empty frames lists exactly those.
    empty_frames = tuple(name for name, boxes in expected_frames.items() if not boxes)
    issues = [issue for issue in dataset.issues if issue.severity != "note" and issue.files != empty_frames]
    assert {(issue.severity, issue.kind) for issue in issues} <= {("warning", IssueKind.BOX)}
    frames = {
        frame.name: [
            (name, *box) for name, box in zip(frame.ground_truth.names, frame.ground_truth.boxes.round(3), strict=True)
        ]
        for frame in dataset.frames
    }
    assert frames == expected_frames
    assert [frame.video for frame in dataset.frames] == [name[:2] for name in expected_frames]


@st.composite
def generate_box(draw):
    left, top = draw(st.integers(0, 120)), draw(st.integers(0, 88))
    corners = (left, top, draw(st.integers(left + 4, 128)), draw(st.integers(top + 4, 96)))
    return (draw(st.sampled_from(["liver", "duct"])), *(value / 2 for value in corners))


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.slow
@given(st.lists(generate_box(), max_size=4))
def test_round_trip(writer, boxes):
    frames = FRAMES | {"v1_1.png": boxes}
    with tempfile.TemporaryDirectory() as directory:
        assert_frames_equal(write_dataset(Path(directory), writer, frames), frames)


@pytest.mark.parametrize("writer", WRITERS)
def test_directory_with_bom_and_crlf(tmp_path, writer):
    write_dataset(tmp_path, writer)
    for path in tmp_path.iterdir():
        if path.suffix not in (".png", ".xlsx"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    (tmp_path / "._annotations.json").write_bytes(b"\0\5")
    assert_frames_equal(tmp_path)


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: text.replace(",", ";").replace(".5", ",5"),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=;\nBoxes of March\n;;\n" + text.replace(",", ";"),
        lambda text: text.replace("filename,class,xmin", "File Name, CLASS ,X_Min").replace("v1_1.png", "V1_1.PNG"),
        lambda text: text.replace("8.5", '"8,5"').replace("24.5", '"24,5"'),
        lambda text: "".join(f"{index or ''},{line}" for index, line in enumerate(text.splitlines(keepends=True))),
    ],
    ids=["semicolons", "tabs", "title", "case", "quoted_decimals", "index_column"],
)
def test_csv_dialects(tmp_path, convert):
    path = write_dataset(tmp_path, write_csv)
    path.write_text(convert(path.read_text()))
    assert_frames_equal(path)


@pytest.mark.parametrize("name", ["tracks.xml", "boxes.csv"])
def test_frames_from_video(tmp_path, name):
    write_video(tmp_path / "op.mp4", grey_frames(10))
    boxes = "".join(f'<box frame="{n}" outside="{int(n == 7)}" xtl="1" ytl="2" xbr="30" ybr="20"/>' for n in (2, 5, 7))
    meta = "<meta><task><size>10</size></task><source>op.mp4</source></meta>"
    (tmp_path / "tracks.xml").write_text(f'<annotations>{meta}<track id="0" label="duct">{boxes}</track></annotations>')
    (tmp_path / "boxes.csv").write_text(
        "video,frame,label,x,y,w,h\nop.mp4,2,duct,1,2,29,18\nop.mp4,5,duct,1,2,29,18\nop.mp4,7,,,,,\n"
    )
    dataset = load_annotated_dataset(tmp_path / name)
    assert [load_rgb(frame.image).mean() for frame in dataset.frames] == pytest.approx([40, 100, 140], abs=3)
    assert [frame.ground_truth.boxes.tolist() for frame in dataset.frames] == [[[1, 2, 30, 20]]] * 2 + [[]]
    assert dataset.videos == ["op"]


@pytest.mark.parametrize("writer", [write_coco, write_voc, write_yolo, write_yolo_class_list])
def test_per_video_exports_with_equal_frame_names(tmp_path, writer):
    for directory in (tmp_path / "anna", tmp_path / "bo"):
        write_dataset(directory, writer, {"frame_0.png": FRAMES["v1_1.png"]})
        if writer in (write_coco, write_voc):
            for path in list(directory.iterdir()):
                subdirectory = directory / ("JPEGImages" if path.suffix == ".png" else "Annotations")
                subdirectory.mkdir()
                path.move_into(subdirectory)
    dataset = load_annotated_dataset(tmp_path)
    assert not dataset.issues
    assert [(frame.video, len(frame.ground_truth.labels)) for frame in dataset.frames] == [("anna", 2), ("bo", 2)]
