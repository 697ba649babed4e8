"""Predictors accept a list of images, and return one result for each."""

import pytest

from spatialcontext import load_predictor


@pytest.fixture
def images(phantom):
    return sorted(phantom.parent.glob("images/*"))[:6]  # One full batch, and a partial one.


def test_detector(detector_run, images):
    detector = load_predictor(detector_run)
    results = detector(images, 0)
    for result, image in zip(results, images, strict=True):
        expected = detector(image, 0)
        assert result.scores == pytest.approx(expected.scores, abs=1e-5)
        assert result.boxes == pytest.approx(expected.boxes, abs=1e-2)
        assert (result.masks[0] != expected.masks[0]).sum() <= 1
    assert results[0].plot().size == (100, 60)
    assert results[0].masks[0].shape == (60, 100)


def test_presence_classifier(classifier_run, images):
    classifier = load_predictor(classifier_run)
    results = classifier(images, "ligament", point=[(9, 9), (90, 50)] * 3)
    assert results[1].probabilities == pytest.approx(
        classifier(images[1], "ligament", point=(90, 50)).probabilities, abs=1e-5
    )
