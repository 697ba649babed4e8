import numpy as np
import pytest
import torch
from sklearn import metrics

from spatialcontext.errors import DataError, OptionError
from spatialcontext.tasks.frame_labels.evaluate_metric import PresenceAP


@pytest.mark.parametrize("convert", [np.ndarray.tolist, np.asarray, torch.tensor])
@pytest.mark.parametrize("threshold", [0.5, [0.3, 0.5, 0.7]])
def test_matches_scikit_learn(threshold, convert):
    rng = np.random.default_rng(0)
    labels = rng.choice([-1, 0, 1], (60, 3), p=[0.1, 0.5, 0.4])
    probabilities = (0.3 * (labels == 1) + 0.7 * rng.random(labels.shape)).round(1)
    is_predicted = probabilities >= threshold
    metric = PresenceAP(keep_in_memory=True)
    for batch in (slice(40), slice(40, None)):
        metric.add_batch(predictions=convert(probabilities[batch]), references=convert(labels[batch]))

    scores = metric.compute(classes=["a", "b", "c"], threshold=threshold)

    for label, name in enumerate("abc"):
        is_known = labels[:, label] >= 0
        targets, decisions = labels[is_known, label], is_predicted[is_known, label]
        expected = {
            "ap": metrics.average_precision_score(targets, probabilities[is_known, label]),
            "balanced_accuracy": metrics.balanced_accuracy_score(targets, decisions),
            "sensitivity": metrics.recall_score(targets, decisions),
            "specificity": metrics.recall_score(targets, decisions, pos_label=0),
            "precision": metrics.precision_score(targets, decisions),
        }
        assert scores["per_class"][name] == pytest.approx(expected)
    assert scores["map"] == pytest.approx(np.mean([values["ap"] for values in scores["per_class"].values()]))


@pytest.mark.parametrize("label", [0, -1])
def test_class_without_positives(label):
    scores = PresenceAP(keep_in_memory=True).compute(predictions=[[0.9, 0.8]], references=[[1, label]])
    assert scores["per_class"]["1"]["ap"] is None
    assert scores["map"] == 1


@pytest.mark.parametrize(
    ("arguments", "error_type", "pattern"),
    [
        ({"predictions": [[2.5, 0.1]]}, DataError, "2.5"),
        ({"predictions": [[float("nan"), 0.1]]}, DataError, "nan"),
        ({"predictions": [[0.1]]}, DataError, "2 values"),
        ({"references": [[0.5, 1]]}, DataError, "0.5"),
        ({"classes": ["a", "a"]}, OptionError, "classes"),
        ({"threshold": [0.1, 0.2, 0.3]}, OptionError, "threshold"),
    ],
)
def test_invalid_input(arguments, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        PresenceAP(keep_in_memory=True).compute(**{"predictions": [[0.9, 0.1]], "references": [[1, 0]]} | arguments)
