"""Fitting of the frame-label head: L2-regularized logistic regression on the fraction of positive raters."""

import warnings

import numpy as np
import torch
from scipy.special import logit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from spatialcontext.console import logger
from spatialcontext.models.classifier.modeling_mask_pooling import MaskPoolingHead
from spatialcontext.structures.boxes import Array
from spatialcontext.tasks.frame_labels.recipes import FrameLabelRecipe

MIN_PREVALENCE = 1e-3  # Keeps the bias of a constant label finite.
GRADIENT_TOLERANCE = 1e-6


def fit_logistic_regression(features: Array, targets: Array, recipe: FrameLabelRecipe) -> tuple[Array, float]:
    """Minimize the summed cross-entropy of one label plus `recipe.penalty / 2` times the squared weight norm.

    Args:
        features: (frame_count, feature_count) standardized features.
        targets: (frame_count,) probabilities. Frames with NaN are unknown, and are left out.
        recipe: Gives the penalty and the iteration limit.

    Returns:
        The (feature_count,) weights and the bias. For a constant label, or with 0 iterations, they predict the
        prevalence.
    """
    is_known = ~np.isnan(targets)
    features, targets = features[is_known], targets[is_known]
    prevalence = targets.mean() if len(targets) else 0.5
    if not recipe.max_iteration_count or len(np.unique(targets)) < 2:
        return np.zeros(features.shape[1]), float(logit(np.clip(prevalence, MIN_PREVALENCE, 1 - MIN_PREVALENCE)))
    # A soft target p equals a positive row of weight p and a negative row of weight 1 - p.
    row_weights = np.stack((1 - targets, targets))
    labels, frame_indices = np.nonzero(row_weights)
    model = LogisticRegression(
        alpha=recipe.penalty,
        solver="lbfgs",
        max_iter=recipe.max_iteration_count,
        tol=GRADIENT_TOLERANCE,
    )
    # scikit-learn's warning names its own parameters, so it is replaced by one that names the user's options.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(features[frame_indices], labels, sample_weight=row_weights[labels, frame_indices])
    if model.n_iter_[0] >= recipe.max_iteration_count:
        logger.warning(
            f"The logistic regression did not converge in {recipe.max_iteration_count} iterations. "
            "Raise --epochs and any --max-steps."
        )
    return model.coef_[0], float(model.intercept_[0])


@torch.no_grad()
def fit_head(head: MaskPoolingHead, features: Tensor, targets: Array, recipe: FrameLabelRecipe) -> None:
    """Set the standardization and the linear layer of `head`, which must be on the CPU.

    Args:
        head: The head to fit in place.
        features: (frame_count, feature_count) output of `MaskPoolingHead.extract_features`.
        targets: (frame_count, label_count) fractions of positive raters, and NaN where a label is unknown.
        recipe: Gives the weight of each feature group, the penalty and the iteration limit.
    """
    head.norm.fit(features)
    # Each group is scaled to a fixed norm, so that its influence does not depend on its number of features.
    pooled_count = head.pooled_feature_count
    shape_count = features.shape[1] - pooled_count
    head.norm.scale[:pooled_count] *= recipe.use_image / pooled_count**0.5
    head.norm.scale[pooled_count:] *= recipe.shape_weight / max(1, shape_count) ** 0.5
    standardized = head.norm(features).double().numpy()
    for label, label_targets in enumerate(targets.T):
        weights, bias = fit_logistic_regression(standardized, label_targets, recipe)
        head.linear.weight[label] = torch.from_numpy(weights)
        head.linear.bias[label] = bias
