from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit

from spatialcontext.models.classifier.modeling_mask_pooling import MaskPoolingHead
from spatialcontext.tasks.frame_labels import regression
from spatialcontext.tasks.frame_labels.recipes import MASK_POOLED
from spatialcontext.tasks.frame_labels.regression import fit_head, fit_logistic_regression

FEATURES = np.random.default_rng(0).normal(size=(40, 12))
TARGETS = np.round(3 * expit(2 * FEATURES[:, 0] + FEATURES[:, -1])) / 3  # The votes of three raters.


@pytest.mark.parametrize("penalty", [0.0, 0.5, 8.0])
def test_solution_minimizes_soft_target_loss(penalty):
    weights, bias = fit_logistic_regression(FEATURES, TARGETS, MASK_POOLED.replace_fields(penalty=penalty))
    residuals = expit(FEATURES @ weights + bias) - TARGETS
    assert FEATURES.T @ residuals + penalty * weights == pytest.approx(0, abs=1e-3)
    assert residuals.sum() == pytest.approx(0, abs=1e-3)


def test_unknown_targets_are_ignored():
    targets = np.where(np.arange(40) < 30, TARGETS, np.nan)
    weights, bias = fit_logistic_regression(FEATURES, targets, MASK_POOLED)
    expected_weights, expected_bias = fit_logistic_regression(FEATURES[:30], TARGETS[:30], MASK_POOLED)
    assert weights == pytest.approx(expected_weights)
    assert bias == pytest.approx(expected_bias)


@pytest.mark.parametrize(("target", "expected"), [(0.0, 0.001), (1.0, 0.999), (0.25, 0.25), (np.nan, 0.5)])
def test_constant_label_predicts_prevalence(target, expected):
    weights, bias = fit_logistic_regression(FEATURES, np.full(40, target), MASK_POOLED)
    assert not weights.any()
    assert expit(bias) == pytest.approx(expected)


@pytest.mark.parametrize(("fields", "warning_count"), [({}, 0), ({"epochs": 1}, 1), ({"max_steps": 1}, 1)])
def test_iteration_limit_warns(monkeypatch, fields, warning_count):
    messages = []
    monkeypatch.setattr(regression.logger, "warning", messages.append)
    fit_logistic_regression(FEATURES, TARGETS, MASK_POOLED.replace_fields(**fields))
    assert len(messages) == warning_count


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, [True, True]), ({"use_image": False}, [False, True]), ({"shape_weight": 0.0}, [True, False])],
)
def test_recipe_selects_feature_groups(fields, expected):
    config = SimpleNamespace(context_classes=["duct"], vision_config=SimpleNamespace(hidden_size=4), num_labels=1)
    head = MaskPoolingHead(config)
    fit_head(head, torch.tensor(FEATURES).float(), TARGETS[:, None], MASK_POOLED.replace_fields(**fields))
    groups = head.linear.weight[0].tensor_split([head.pooled_feature_count])
    assert [bool(group.any()) for group in groups] == expected
