"""The issues that `inspect` reports, the input limits, and errors on the command line."""

import json
import struct
import zipfile
import zlib

import numpy as np
import pytest
import tiny
from PIL import ExifTags, Image

from spatialcontext import inspect, make_phantom
from spatialcontext.data.issues import IssueKind
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.validation import ClassRoles, validate_dataset
from spatialcontext.structures.images import load_rgb

BOX = (1, [4, 4, 20, 20])


def test_inspect_lists_all_issues(tmp_path):
    images = {f"{name}.png": (video, [BOX]) for video, name in enumerate(["gone", "broken", "resized", "fine"])}
    images["boxes.png"] = (
        9,
        [(2, [0, 0, 0, 0]), (2, [50, 40, 16, 10]), (2, [10, 10, 500, 300]), (2, [9, 9, -3, 4]), (8, [1, 1, 5, 5])],
    )
    path = tiny.write_coco(tmp_path, images, {1: "liver", 2: "duct", 3: "Liver"})
    (tmp_path / "gone.png").unlink()
    (tmp_path / "broken.png").write_bytes((tmp_path / "fine.png").read_bytes()[:500])
    tiny.write_image(tmp_path / "resized.png", (32, 24))
    issues = inspect(path)["problems"]
    expected = [
        ("training", "annotations", "gone.png"),
        ("training", "image", "broken.png"),
        ("training", "image", "32x24"),
        ("warning", "box", "annotation 5"),
        ("note", "box", "1 box"),
        ("error", "box", "annotation 7"),
        ("error", "box", "annotation 8"),
        ("error", "annotations", "category 8"),
        ("warning", "class", "'Liver'"),
        ("warning", "class", "duct"),
    ]
    for severity, kind, value in expected:
        (issue,) = [issue for issue in issues if issue["kind"] == kind and value in issue["file"] + issue["cause"]]
        assert issue["severity"] == severity
        assert issue["file"]
        assert bool(issue["remedy"]) == (severity != "note")
    assert load_annotated_dataset(path).frames[-1].ground_truth.boxes.tolist() == [[50, 40, 64, 48]]


def test_size_is_checked_after_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    pixels = np.zeros((64, 48, 3), np.uint8)
    pixels[:8, :8] = 255
    Image.fromarray(pixels).save(tmp_path / "upright.jpg", exif=exif)
    Image.fromarray(pixels.transpose(1, 0, 2)).save(tmp_path / "rotated.jpg", exif=exif)
    path = tiny.write_coco(tmp_path, {"upright.jpg": (1, [BOX]), "rotated.jpg": (2, [BOX])})
    (issue,) = load_annotated_dataset(path).issues
    assert issue.file == "rotated.jpg"
    assert "EXIF" in issue.hint
    assert load_rgb(tmp_path / "upright.jpg")[2, -2, 0] > 200


@pytest.mark.figures
def test_inspect_plots_and_reports_bimodal_offsets(tmp_path, cli):
    path = make_phantom(tmp_path / "data", videos=8, frames=6, size=(100, 60), two_sided=True)
    code, stdout, _ = cli("inspect", path, "--json", "--out", tmp_path / "images")
    result = json.loads(stdout)
    assert code == 0
    assert (result["frames"], result["videos"]) == (48, 8)
    assert any("`paper`" in issue["remedy"] for issue in result["problems"] if issue["kind"] == "prior")
    assert [Image.open(image_path).width > 400 for image_path in result["pictures"]] == [True, True]
    assert "1 (6), 2 (6)" in cli("inspect", path)[1]


@pytest.mark.parametrize(
    "content",
    ["", "{", "[1, 2]", '{"images": [3]}', '{"images": [], "annotations": [], "categories": []}', "[" * 100_000],
)
def test_invalid_json_exits_with_one_message(tmp_path, cli, content):
    (tmp_path / "bad.json").write_text(content)
    for command in (["inspect"], ["train", "detector", "--out", tmp_path / "run"]):
        code, stdout, stderr = cli(*command, tmp_path / "bad.json")
        assert code == 2
        assert stdout == ""
        assert stderr.count("\n") == 1
        assert stderr.startswith("spatialcontext: ")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_light_commands_import_no_heavy_library(python, phantom, tmp_path):
    (tmp_path / "none.json").write_text("[]")
    code = """
import contextlib, sys
from spatialcontext.cli.main import main
for arguments in (["--help"], ["inspect", sys.argv[1]], ["evaluate", sys.argv[1], "none.json"]):
    with contextlib.suppress(SystemExit):
        main(arguments)
print(sorted({"torch", "transformers", "matplotlib"} & set(sys.modules)))
import spatialcontext.workflows.train, spatialcontext.workflows.study, spatialcontext.workflows.predict
print(sorted({"datasets", "evaluate", "ultralytics", "gradio"} & set(sys.modules)))
"""
    assert python(code, phantom, installed=True).splitlines()[-2:] == ["[]", "[]"]


@pytest.mark.slow
def test_limits_are_enforced_in_bounded_memory(tmp_path, python):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(3 << 30)
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    (tmp_path / "laughs.xml").write_text(f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><annotations>&e12;</annotations>')
    with (
        zipfile.ZipFile(tmp_path / "packed.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("sheet.xml", "w") as sheet,
    ):
        for _ in range(65):
            sheet.write(bytes(8 << 20))
    tiny.write_coco(tmp_path, {"a.png": (1, [BOX] * 1001)}, name="crowded.json")
    tiny.write_coco(tmp_path, {"vast.png": (1, [BOX])}, name="vast.json")
    png = (tmp_path / "vast.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 12_000, 12_000) + png[24:29]
    (tmp_path / "vast.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    code = """
import resource, sys, spatialcontext
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for name in sys.argv[1:]:
    try:
        print(spatialcontext.inspect(name)["problems"][0]["cause"])
    except spatialcontext.Refusal as refusal:
        print(refusal)
"""
    expected_values = {
        "huge.json": "512 MiB",
        "laughs.xml": "entities",
        "packed.xlsx": "512 MiB",
        "crowded.json": "1,000",
        "vast.json": "64,000,000",
    }
    lines = python(code, *expected_values, installed=True).splitlines()
    for line, value in zip(lines, expected_values.values(), strict=True):
        assert value in line


def test_missing_image_is_not_matched_by_name(tmp_path):
    path = tiny.write_coco(
        tmp_path, {name: (None, [BOX]) for name in ("video01/1.png", "video02/1.png", "video02/2.png")}
    )
    (tmp_path / "video02" / "2.png").rename(tmp_path / "video01" / "2.png")
    (issue,) = load_annotated_dataset(path).issues
    assert "video02/2.png" in issue.message


def test_duplicate_whose_copy_was_filtered_out_is_no_issue():
    dataset = tiny.build_dataset([tiny.build_frame(1, "a", duplicate_group_id=0), tiny.build_frame(2, "b")])
    issues = validate_dataset(dataset, 2, ClassRoles([], [], []))
    assert IssueKind.DUPLICATE_IMAGE not in {issue.kind for issue in issues}
