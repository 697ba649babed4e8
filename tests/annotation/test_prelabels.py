"""Pre-labels survive a round trip through each format, and are not ground truth until confirmed."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import tiny

from spatialcontext import inspect, train_detector
from spatialcontext.annotation.prelabels import FORMAT_WRITERS, AnnotationBatch, write_saved_prelabels
from spatialcontext.annotation.sampling import CandidateFrame
from spatialcontext.data.frame_names import format_frame_name
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.errors import DataError
from spatialcontext.structures import masks

FILE_NAMES = {"coco": "annotations.json", "cvat": "annotations.xml", "label-studio": "tasks.json"}
TOOL_SCRIPT = Path(__file__).parents[1] / "support" / "annotation_tools.py"
CLASSES = ["ligament", "triangle"]
BOXES = [[4, 6, 30, 40], [35, 10, 60, 25]]
SIZE = (64, 48)
FRAME_COUNT = 6


def write_batch(directory, format_name, has_masks):
    """Write frames of three cases with one pre-label of each class, and return the annotation file."""
    prelabels = tiny.build_findings(BOXES, [0, 1], [0.9, 0.6], [masks.from_box(box, *SIZE) for box in BOXES])
    frames = []
    for index in range(FRAME_COUNT):
        case_id = "abc"[index % 3]
        path = tiny.write_image(directory / "images" / format_frame_name(case_id, index))
        frames.append(CandidateFrame(case_id, case_id, index, index, path, SIZE, b"", 1, prelabels=prelabels))
    batch = AnnotationBatch(frames, CLASSES, has_masks)
    FORMAT_WRITERS[format_name](directory, batch)
    write_saved_prelabels(directory, batch)
    return directory / FILE_NAMES[format_name]


def assert_frames_have(path, classes, has_masks):
    frames = sorted(load_annotated_dataset(path, keep_prelabels=True).frames, key=lambda frame: frame.time)
    assert [(frame.video, frame.time) for frame in frames] == list(zip("abcabc", range(FRAME_COUNT), strict=True))
    inset = [0.5, 0.5, -0.5, -0.5] if has_masks else [0] * 4  # Polygon vertices are pixel centers.
    for frame in frames:
        assert frame.ground_truth.names == classes
        assert (frame.ground_truth.boxes - inset).round(1).tolist() == BOXES[: len(classes)]
    return frames


@pytest.mark.parametrize("has_masks", [True, False])
@pytest.mark.parametrize("format_name", FILE_NAMES)
def test_round_trip(tmp_path, format_name, has_masks):
    frames = assert_frames_have(write_batch(tmp_path, format_name, has_masks), CLASSES, has_masks)
    assert {rle is not None for frame in frames for rle in frame.ground_truth.outlines} == {has_masks}


@pytest.mark.parametrize("format_name", FILE_NAMES)
def test_unconfirmed_prelabels_are_not_trained_on(tmp_path, format_name, detector_options):
    path = write_batch(tmp_path / "picked", format_name, has_masks=True)
    assert inspect(path)["prelabelled_frames"] == FRAME_COUNT
    with pytest.raises(DataError, match="confirmed"):
        train_detector(path, tmp_path / "run", **detector_options)


@pytest.mark.parametrize("has_masks", [True, False])
def test_cvat_edit_or_tag_confirms_frame(tmp_path, has_masks):
    elements = write_batch(tmp_path, "cvat", has_masks).read_text().replace('"auto"', '"file"').split("<image ")
    elements[1] = elements[1].replace('"file"', '"manual"', 1)
    elements[2] = elements[2].replace("</image>", '<tag label="checked" source="manual"/></image>')
    export_path = tmp_path / "images" / "export.xml"
    export_path.write_text("<image ".join(elements))
    dataset = load_annotated_dataset(export_path)
    assert [frame.time for frame in dataset.frames] == [0, 1]
    assert dataset.unannotated_count == FRAME_COUNT - 2
    assert not dataset.frames[1].ground_truth.frame_labels


@pytest.mark.parametrize("format_name", FILE_NAMES)
def test_round_trip_through_tool_library(tmp_path, format_name):
    if not (python := os.environ.get("SPATIALCONTEXT_TEST_TOOLS")):
        pytest.skip("SPATIALCONTEXT_TEST_TOOLS is not set")
    directories = [write_batch(tmp_path / str(has_masks), format_name, has_masks).parent for has_masks in (True, False)]
    process = subprocess.run([python, TOOL_SCRIPT, format_name, *directories], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    polygon_export, box_export = json.loads(process.stdout)
    assert_frames_have(polygon_export, ["ligament"], has_masks=True)
    assert_frames_have(box_export, ["ligament"], has_masks=False)
