"""A face among the annotated frames is blurred on every page that is written with a model available."""

import base64
import io
import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

from spatialcontext import audit, compare, evaluate, predict, study_detector, train_classifier
from spatialcontext.inference.out_of_distribution import load_reference_photograph
from spatialcontext.reporting import gallery
from spatialcontext.reporting.sections import ErrorExample, ErrorKind
from spatialcontext.tasks.frame_labels.report_sections import FrameLabelReportSections
from spatialcontext.tasks.presence.report_sections import PresenceReportSections
from spatialcontext.visualization.plots import Plot
from spatialcontext.workflows import audit as audit_module

pytestmark = pytest.mark.slow

FACE_SIZE = (90, 100)  # The only frame that is taller than wide.


@pytest.fixture(scope="module", autouse=True)
def show_all_frames_without_plots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gallery, "_select_most_severe", select_last_example_per_frame)
        patch.setattr(audit_module, "MIN_SHOWN_COUNT", 1000)
        patch.setattr(Plot, "_encode", lambda *_: b"")  # Encoding the plots takes half of these tests' time.
        yield


def select_last_example_per_frame(examples, excluded_frames):
    return list({example.frame: example for example in examples}.values())


def save_backbone(directory):
    """Save a backbone with enough features for an out-of-distribution filter."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4, "mlp_ratio": 1}
    tf.Dinov2Model(tf.Dinov2Config(**sizes, image_size=48, patch_size=8)).save_pretrained(directory)
    tf.BitImageProcessor().save_pretrained(directory)


@pytest.fixture(scope="module")
def backbone(build_shared):
    return build_shared("ood_backbone", save_backbone)


def write_phantom_with_face(phantom, directory):
    """Copy the phantom, and add a face with a box for each of two classes."""
    shutil.copytree(phantom.parent, directory)
    content = tiny.read_json(phantom)
    first_image = content["images"][0]
    file_name = first_image["file_name"].replace(".png", "9.png")
    (first_path,) = directory.glob(f"**/{first_image['file_name']}")
    Image.fromarray(load_reference_photograph()).resize(FACE_SIZE).save(first_path.with_stem(first_path.stem + "9"))
    face = {"id": 999, "file_name": file_name, "width": FACE_SIZE[0], "height": FACE_SIZE[1]}
    content["images"].append(first_image | face)
    for category_id, box in ((1, [5, 5, 30, 30]), (3, [60, 70, 8, 8])):
        content["annotations"].append(
            {"id": 9990 + category_id, "image_id": 999, "category_id": category_id, "bbox": box}
        )
    (directory / phantom.name).write_text(json.dumps(content))


@pytest.fixture(scope="module")
def annotations(build_shared, phantom):
    return build_shared("ood_phantom", partial(write_phantom_with_face, phantom)) / phantom.name


@pytest.fixture(scope="module")
def study(build_shared, annotations, backbone, models, detector_options):
    options = detector_options | {"init": backbone, "detr": models["detr"], "strengths": [1]}
    return build_shared("ood_study", partial(study_detector, annotations, systems=["gsp", "detr"], **options))


@pytest.fixture(scope="module")
def run(study):
    return min(study.glob("runs/gsp*"))


def assert_only_face_is_blurred(page_path):
    face_edges, surgical_edges = [], []
    for encoded in re.findall(r'image/jpeg;base64,([^"]+)', page_path.read_text()):
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(encoded))), int)
        height, width = pixels.shape[:2]
        strongest_edge = np.abs(np.diff(pixels[60:], axis=1)).max()  # Below the caption.
        (face_edges if height > width else surgical_edges).append(strongest_edge)
    assert max(face_edges) < 12
    assert np.median(surgical_edges) > 12


@pytest.mark.parametrize("directory_pattern", ["runs/gsp*", "runs/detr*", "runs/.."])
def test_study_galleries(study, directory_pattern):
    assert_only_face_is_blurred(min(study.glob(directory_pattern)) / "gallery.html")


def test_audit_page(tmp_path, run):
    audit(run, tmp_path / "audit")
    assert_only_face_is_blurred(tmp_path / "audit" / "suspects.html")


def report_all_frames(self, frames, fold_matches):
    return [
        ErrorExample(ErrorKind.MISS, 0, 1, frame, "", frame.ground_truth, tiny.build_findings()) for frame in frames
    ]


def test_gallery_of_classifier_with_context(tmp_path, annotations, run, models, monkeypatch):
    monkeypatch.setattr(FrameLabelReportSections, "find_errors", report_all_frames)
    train_classifier(annotations, tmp_path, context=run, image_encoder=models["dino"], size=(48, 80), controls=False)
    assert_only_face_is_blurred(tmp_path / "gallery.html")


def test_classifier_gallery(tmp_path, annotations, backbone, classifier_options, monkeypatch):
    monkeypatch.setattr(PresenceReportSections, "find_errors", report_all_frames)
    train_classifier(
        annotations, tmp_path, **classifier_options | {"image_encoder": backbone, "controls": False, "epochs": 1}
    )
    assert_only_face_is_blurred(tmp_path / "gallery.html")


def test_compare_gallery_uses_any_source_model(tmp_path, annotations, run):
    (tmp_path / "empty.json").write_text("[]")
    sources = (tmp_path / "empty.json", run / "predictions.json")
    compare(*sources, data=annotations, folds=run / "folds.json", out=tmp_path / "report")
    assert_only_face_is_blurred(tmp_path / "report" / "gallery.html")


def test_evaluate_gallery_of_run(tmp_path, annotations, run):
    evaluate(annotations, run, folds=run / "folds.json", out=tmp_path / "report")
    assert_only_face_is_blurred(tmp_path / "report" / "gallery.html")


def test_evaluate_gallery_of_predictions(tmp_path, annotations, run):
    (face_path,) = (path for path in annotations.parent.rglob("*9.png") if Image.open(path).size == FACE_SIZE)
    predict(run, face_path, tmp_path / "results")
    evaluate(annotations, tmp_path / "results" / "predictions.json", out=tmp_path / "report")
    assert_only_face_is_blurred(tmp_path / "report" / "gallery.html")
