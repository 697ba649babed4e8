"""Configuration of GSP-DAB-DETR. Copied into every detector checkpoint."""

import math
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import DabDetrConfig

from .gsp_migrations import migrate_config

_PIPELINE = "gsp_pipeline.GSPSegmentationPipeline"
_MODEL = "modeling_gsp_dab_detr.GSPDabDetrForObjectDetection"


@strict
class GSPConfig(DabDetrConfig):
    """DAB-DETR's configuration plus the Gaussian Spatial Prior. With nothing else set, the model is DAB-DETR.

    Args:
        prior_strength: λ of equation 7.
        prior_means: One [x, y] offset for each Gaussian, in anchor widths and heights (equation 2).
        prior_stds: The [x, y] standard deviations of the same Gaussians.
        prior_pairs: The [dependent, anchor] class indices of each Gaussian. A two-sided pair has two entries.
        proposals_per_class: If above 0, a dense head proposes this many queries for each class, and `num_queries` is
            ignored. The model then uses all of the backbone's `out_features`, not only the last.
        usual_proposals: The proposals for each class that a typical frame needs. Further ones take part in
            self-attention only if their score is at least 0.1.
        proposal_upscale: The upsampling factor from the backbone's feature map to the dense head's grid.
        local_attention: Bias cross-attention toward each query's box.
        lone_classes: The single-instance classes, whose duplicate queries are merged from a lower IoU.
        outlines: Predict masks: classes compete for each pixel, and the output has `pred_masks`.
        query_masks: Each query adds a learned residual to the mask of its class. It requires `outlines`.
        max_instances: With `outlines`, the maximum number of detections of each class in a frame.
        connected_classes: With `outlines`, the classes whose instances are connected components of their mask, such
            as instruments. The instances of other classes divide its pixels by their boxes.
        mask_box_weights: With `outlines`, the weight from 0 to 1 of the mask's bounding box in a detection's box, for
            each class. The decoder's regressed box has the remaining weight.
        mask_score_weights: Likewise, the weight of the mask's probability in a detection's score, which is its
            weighted geometric mean with the decoder's score.
        most_detections: The maximum number of detections in a frame.
        look_size: The height and width of one forward pass. The input may be larger, to give the ROI pass detail.
        close_up: The size of the region of interest (ROI) of a second pass, as a fraction of the frame's sides.
        close_up_classes: The classes that the ROI is centered on.
        close_up_centre: A fixed, normalized [x, y] center of the ROI. By default the first pass determines it.
        prior_shifts_roi: The prior also weights the first pass's masks when the ROI is centered on them. The recipes
            disable it, because it lowers the accuracy. A checkpoint without this field has it enabled.
        merge_duplicates: Without `outlines`, merge overlapping boxes of a single-instance class.
        extra_views: Without `outlines`, also run at these multiples of the input size, and fuse the boxes.
        anchor_classes: The indices of the anchor classes.
        category_ids: The id of each class in the training annotations.
        score_shifts: Added to each class's logit at inference, so that its threshold is 0.5.
        thresholds: The score threshold of each class, chosen on out-of-fold predictions.
        fitted_classes: The class names that the per-class fields were derived for.
        frozen_depth: The number of backbone blocks, after the stem, that were frozen in training. `from_pretrained`
            freezes them too, because fine-tuning them at `Trainer`'s default learning rate destroys their features.
        init_license: The license of the initial weights, if they state one.
        lineage: Hashes of the training frames, which keep those frames from being scored.
        familiar: The out-of-distribution classifier. It rejects a frame if the dot product of `frame_features` with
            its `weights` is below its `least`.
        int8: The checkpoint has the activation statistics with which the package runs its backbone in int8.
    """

    model_type = "gsp-dab-detr"

    prior_strength: float | int = 3.0
    prior_means: list[list[float | int]] | None = None
    prior_stds: list[list[float | int]] | None = None
    prior_pairs: list[list[int]] | None = None
    proposals_per_class: int = 0
    usual_proposals: int | None = None
    proposal_upscale: int = 1
    local_attention: bool = False
    lone_classes: list[int] | None = None
    outlines: bool = False
    query_masks: bool = False
    max_instances: list[int] | None = None
    connected_classes: list[int] | None = None
    mask_box_weights: list[float | int] | None = None
    mask_score_weights: list[float | int] | None = None
    most_detections: int = 100
    look_size: list[int] | None = None
    close_up: float | None = None
    close_up_classes: list[int] | None = None
    close_up_centre: list[float] | None = None
    prior_shifts_roi: bool = True
    merge_duplicates: bool = False
    extra_views: list[float | int] | None = None
    anchor_classes: list[int] | None = None
    category_ids: list[int] | None = None
    score_shifts: list[float | int] | None = None
    thresholds: list[float | int] | None = None
    fitted_classes: list[str] | None = None
    frozen_depth: int | None = None
    init_license: str | None = None
    lineage: dict | None = None
    familiar: dict | None = None
    int8: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        migrate_config(self)
        # `AutoModel` must include the heads: without the box head, anchors are never refined.
        self.auto_map = {
            "AutoConfig": "configuration_gsp.GSPConfig",
            "AutoModel": _MODEL,
            "AutoModelForObjectDetection": _MODEL,
        }
        if self.outlines:
            self.auto_map["AutoModelForImageSegmentation"] = _MODEL
            self.custom_pipelines = {"image-segmentation": {"impl": _PIPELINE, "pt": ["AutoModelForImageSegmentation"]}}

    @property
    def class_names(self) -> list[str]:
        labels = self.id2label or {}
        return [labels[index] for index in sorted(labels)]

    def get_class_field(self, name: str) -> list[Any]:
        """Return the per-class field `name`, or an empty list if it is unset or the classes have since changed."""
        if self.fitted_classes is not None:
            is_valid = self.fitted_classes == self.class_names
        else:
            is_valid = len(self.thresholds or self.category_ids or self.class_names) == len(self.class_names)
        return (getattr(self, name) or []) if is_valid else []

    def validate_gsp_fields(self) -> None:
        """Raise `ValueError` for inconsistent fields. `strict` calls it, and so does the model, after any overrides."""
        means = self.prior_means or []
        stds = self.prior_stds or []
        if len(means) != len(stds) or any(len(row) != 2 for row in means + stds):
            raise ValueError(f"prior_means and prior_stds must be equally long lists of [x, y], got {means}, {stds}")
        if any(not value > 0 for row in stds for value in row):
            raise ValueError(f"prior_stds must be positive, got {stds}")
        if self.prior_pairs is not None and len(self.prior_pairs) != len(means):
            raise ValueError(f"prior_pairs needs a [dependent, anchor] for each of {len(means)} Gaussians")
        if (self.extra_views or self.outlines) and not self.proposals_per_class:
            raise ValueError("Each of extra_views and outlines needs proposals_per_class above 0")
        if self.outlines and (self.extra_views or self.merge_duplicates):
            raise ValueError("extra_views and merge_duplicates are for models without outlines")
        if self.query_masks and not self.outlines:
            raise ValueError("query_masks=True needs outlines=True")
        for name in ("max_instances", "mask_box_weights", "mask_score_weights"):
            values = self.get_class_field(name)
            low, high = (1, math.inf) if name == "max_instances" else (0, 1)
            if values and (len(values) != self.num_labels or not all(low <= value <= high for value in values)):
                raise ValueError(f"{name} needs {self.num_labels} values from {low} to {high}, got {values}")
        if self.close_up is not None and not (self.outlines and 0 < self.close_up < 1):
            raise ValueError(f"close_up needs outlines, and a fraction between 0 and 1, got {self.close_up}")
        if self.num_patterns:
            raise ValueError(f"Pattern embeddings are not supported, got num_patterns={self.num_patterns}")


GSPConfig.register_for_auto_class()

__all__ = ["GSPConfig"]
