import json

import numpy as np
import pytest
import tiny
from PIL import Image

from spatialcontext.app.frames import OOD_MESSAGE, build_click, build_frame_view, list_names_at
from spatialcontext.app.markup import format_introduction, format_label_table
from spatialcontext.app.models import DISPLAY_SIZE, INVALID_THRESHOLD_MESSAGE, AppModels, Click, Controls
from spatialcontext.errors import OptionError
from spatialcontext.inference.class_scores import ClassScore
from spatialcontext.limits import MAX_PIXELS
from spatialcontext.structures import masks

CONTROLS = Controls(use_class_thresholds=True, slider_value=0.5, organ="ligament")


@pytest.fixture(scope="module")
def app_models(detector_run, classifier_run):
    return AppModels([detector_run, classifier_run])


@pytest.fixture
def frame_path(tmp_path, phantom):
    """A new path for each test, since the app caches frames by path."""
    return str(min(phantom.parent.glob("images/*")).copy_into(tmp_path))


def test_oversized_image_reports_limit(tmp_path, app_models):
    Image.new("1", (MAX_PIXELS // 1000 + 1, 1000)).save(tmp_path / "large.png")
    (message,) = build_frame_view(app_models, str(tmp_path / "large.png"), CONTROLS, None, None).messages
    assert f"{MAX_PIXELS:,}" in message


def test_duplicate_model_kind(detector_run):
    with pytest.raises(OptionError):
        AppModels([detector_run, detector_run])


def test_prior_map_peaks_at_prior_mean(app_models):
    detector = app_models.detector
    dependent, anchor = detector.config.prior_pairs[0]
    mean_x, mean_y = detector.config.prior_means[0]
    prior_map = detector.compute_prior_map(tiny.build_findings([[80, 40, 120, 60]], [anchor], [0.9]), 200, 100, 100)
    row, column = np.unravel_index(prior_map[..., dependent].argmax(), prior_map.shape[:2])
    assert (column, row) == pytest.approx((100 + 40 * mean_x, 50 + 20 * mean_y), abs=1)
    assert not prior_map[..., anchor].any()


def test_introduction_names_classes_and_upload_destination(app_models):
    assert "ligament, triangle and vessel" in format_introduction(app_models, is_space=False)
    assert "Hugging Face" not in format_introduction(app_models, is_space=False)
    assert "Hugging Face" in format_introduction(app_models, is_space=True)


def test_label_table_escapes_names_and_separates_close_values():
    table = format_label_table("Classifier", "Is it visible?", [ClassScore("<b>", 0.979, 0.981)])
    assert "Is it visible?" in table
    assert "<b>" not in table
    assert "<td>0.979</td><td>0.981</td><td>no</td>" in table


def test_empty_result_has_best_scores(app_models, frame_path):
    view = build_frame_view(app_models, frame_path, Controls(False, 1, "ligament"), None, None)
    candidates = app_models.detector(frame_path, 0)
    for label in range(3):
        assert f"<td>{candidates.scores[candidates.labels == label].max():.2f}</td><td>1.00" in view.html_tables[0]


@pytest.mark.parametrize("value", [None, -0.1, 5])
def test_invalid_threshold_falls_back_with_message(app_models, frame_path, value):
    view = build_frame_view(app_models, frame_path, Controls(False, value, "ligament"), None, None)
    assert INVALID_THRESHOLD_MESSAGE in " ".join(view.messages)
    assert view.html_tables == build_frame_view(app_models, frame_path, CONTROLS, None, None).html_tables


def test_click_is_tested_against_mask():
    detections = tiny.build_findings([[0, 0, 9, 9]] * 2, [0, 1], [0.9, 0.8], [masks.encode(np.eye(10)), None])
    assert list_names_at(detections, 4, 4) == ["c0", "c1"]
    assert list_names_at(detections, 4, 8) == ["c1"]


def test_click_is_marked_only_for_its_image_and_organ(app_models, frame_path):
    click = build_click(frame_path, "ligament", DISPLAY_SIZE / 2, 228)
    assert click == Click(frame_path, "ligament", 0.5, 0.5)
    clicks = [click, click._replace(organ="triangle"), click._replace(path="other.png")]
    views = [build_frame_view(app_models, frame_path, CONTROLS, None, item) for item in clicks]
    assert [view.image[228, DISPLAY_SIZE // 2].min() == 255 for view in views] == [True, False, False]


def test_out_of_distribution_image_is_explained_and_not_blurred(tmp_path, monkeypatch, app_models):
    monkeypatch.setattr(app_models.detector, "is_out_of_distribution", lambda _: True)
    pixels = np.random.default_rng(0).integers(0, 255, (100, DISPLAY_SIZE, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    view = build_frame_view(app_models, str(tmp_path / "photo.png"), CONTROLS, "vessel", None)
    assert view.messages == [OOD_MESSAGE]
    assert (view.image == pixels).all()
    assert view.downloads == {}


def test_download_has_predictions_and_thresholds(app_models, frame_path):
    view = build_frame_view(app_models, frame_path, Controls(False, 0.25, "ligament"), None, None)
    content = json.loads(view.downloads["predictions.json"])
    assert [entry["category"] for entry in content["detections"]] == app_models.detector(frame_path, 0.25).names
    assert {score["threshold"] for model in content["models"] for score in model["scores"]} == {0.25}
