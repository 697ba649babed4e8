"""Configuration of GSP-DAB-DETR. Copied into every detector checkpoint."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import DabDetrConfig

_MODEL = "modeling_gsp_dab_detr.GSPDabDetrForObjectDetection"


@strict
class GSPConfig(DabDetrConfig):
    """DAB-DETR's configuration plus the Gaussian Spatial Prior. With nothing else set, the model is DAB-DETR.

    Args:
        prior_strength: λ of equation 7.
        prior_means: One [x, y] offset per Gaussian, in anchor widths and heights (equation 2).
        prior_stds: The [x, y] standard deviations of the same Gaussians.
        prior_pairs: The [dependent, anchor] class indices of each Gaussian. A two-sided pair has two entries.
        proposals_per_class: Above 0, queries come from a dense head, this many for each class, and `num_queries` is
            ignored. All of the backbone's `out_features` then feed the model, not only the last.
        usual_proposals: How many of those an ordinary frame needs. Further ones are attended to only if they score.
        proposal_upscale: How much finer than the backbone's feature map the dense head's grid is.
        local_attention: Bias cross-attention towards each query's box.
        lone_classes: The classes that a frame shows at most once.
        outlines: Classes compete for each pixel, and prediction adds `pred_masks`.
        traced_classes: With `outlines`, the classes whose one box is the extent of their outline.
        most_detections: How many detections a frame has at most.
        look_size: The height and width that the network reads. The input may be larger, to give the close-up detail.
        close_up: The share of the frame's sides that a second look magnifies.
        close_up_classes: The classes that it is placed on.
        close_up_centre: An [x, y] that fixes its place, as a share of the frame. By default the first look places it.
        merge_duplicates: Without `outlines`, overlapping boxes of a lone class become one, with their joint score.
        extra_views: Without `outlines`, the frame is also read at these multiples of its size, and boxes are fused.
        anchor_classes: The indices of the anchor classes.
        category_ids: The id that each class has in the annotations that it was trained on.
        score_shifts: Added to each class's logit at prediction, so that its threshold lies at 0.5.
        thresholds: One score threshold per class, chosen on out-of-fold predictions.
        fitted_classes: The class names that the fields above were derived for.
        lineage: Hashes and mean colours of what it has trained on, by which such videos are kept from being scored.
        familiar: A frame is nothing like the training frames if the product of its `frame_features` with `weights` is
            under `least`.
        int8: The checkpoint has the ranges with which the package runs its backbone in 8-bit integers.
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
    traced_classes: list[int] | None = None
    most_detections: int = 100
    look_size: list[int] | None = None
    close_up: float | None = None
    close_up_classes: list[int] | None = None
    close_up_centre: list[float] | None = None
    merge_duplicates: bool = False
    extra_views: list[float | int] | None = None
    anchor_classes: list[int] | None = None
    category_ids: list[int] | None = None
    score_shifts: list[float | int] | None = None
    thresholds: list[float | int] | None = None
    fitted_classes: list[str] | None = None
    lineage: dict | None = None
    familiar: dict | None = None
    int8: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)
        # `AutoModel` must give the heads too: without the box head, anchors are never refined.
        self.auto_map = {
            "AutoConfig": "configuration_gsp.GSPConfig",
            "AutoModel": _MODEL,
            "AutoModelForObjectDetection": _MODEL,
        }

    @property
    def class_names(self) -> list[str]:
        labels = self.id2label or {}
        return [labels[index] for index in sorted(labels)]

    def fitted(self, name: str) -> list[Any]:
        """A field that is about the classes; empty if fine-tuning has since changed them."""
        if self.fitted_classes is not None:
            holds = self.fitted_classes == self.class_names
        else:
            holds = len(self.thresholds or self.category_ids or self.class_names) == len(self.class_names)
        return (getattr(self, name) or []) if holds else []

    def validate_prior(self) -> None:
        """Called by `strict` when the config is built, and by the model, which also sees later overrides."""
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
        if self.close_up is not None and not (self.outlines and 0 < self.close_up < 1):
            raise ValueError(f"close_up needs outlines, and a share between 0 and 1, got {self.close_up}")
        if self.num_patterns:
            raise ValueError(f"Pattern embeddings are not supported, got num_patterns={self.num_patterns}")


GSPConfig.register_for_auto_class()

__all__ = ["GSPConfig"]
