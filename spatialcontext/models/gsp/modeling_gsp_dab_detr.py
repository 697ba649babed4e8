"""GSP-DAB-DETR: DAB-DETR whose decoder self-attention is biased by a Gaussian Spatial Prior.

This file and its siblings are copied into every detector checkpoint, so they import only libraries and each
other. Boxes are cxcywh, normalized to the unpadded image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

# Every sibling is imported here, because transformers 5.17 copies only the files that this one imports directly.
from .configuration_gsp import GSPConfig
from .gsp_backbone import freeze_backbone, get_size_divisor, pool_frame_features, scale_size
from .gsp_body import GSPBody
from .gsp_boxes import build_constant, inverse_sigmoid
from .gsp_detections import PassOutput, decode_detections
from .gsp_fusion import blend_boxes_with_masks, fuse_scales, get_query_labels, merge_duplicate_boxes
from .gsp_layers import OutputLinear, build_box_head
from .gsp_loss import Labels, Matches, compute_proposal_loss, compute_set_loss, match_queries, pad_targets
from .gsp_mask_head import MaskResiduals, QueryMaskHead, compute_class_probabilities
from .gsp_mask_loss import (
    build_mask_targets,
    compute_query_mask_loss,
    compute_sigmoid_mask_loss,
    compute_softmax_mask_loss,
)
from .gsp_prior import GaussianSpatialPrior
from .gsp_proposals import MASKED_LOGIT, DenseOutput, ProposalHead, scores_to_logits
from .gsp_roi import compute_roi_centers, crop_and_resize, merge_passes
from .gsp_vit import CachedHiddenStates, run_remaining_blocks

if TYPE_CHECKING:
    from .gsp_components import assign_components_to_queries  # noqa: F401
    from .gsp_migrations import migrate_config  # noqa: F401
    from .gsp_pipeline import GSPSegmentationPipeline  # noqa: F401


@dataclass
class GSPOutput(ModelOutput):
    """The output of `GSPDabDetrForObjectDetection`. Hidden states and attentions are those of the first pass.

    Args:
        loss: The sum of `loss_dict`, if `labels` were given.
        loss_dict: The weighted loss terms.
        logits: (batch_size, detection_count, class_count). Scores are their sigmoid.
        pred_boxes: (batch_size, detection_count, 4) normalized cxcywh boxes.
        pred_masks: (batch_size, detection_count, height, width) low-resolution mask logits over the whole image. Only
            in evaluation mode, and with `config.outlines`.
        class_probabilities: (batch_size, class_count, height, width) soft masks of the classes, of the same size.
        frame_features: (batch_size, feature_count) the backbone's pooled output, for out-of-distribution detection.
    """

    loss: Tensor | None = None
    loss_dict: dict[str, Tensor] | None = None
    logits: Tensor | None = None
    pred_boxes: Tensor | None = None
    pred_masks: Tensor | None = None
    last_hidden_state: Tensor | None = None
    decoder_hidden_states: tuple[Tensor, ...] | None = None
    decoder_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
    encoder_last_hidden_state: Tensor | None = None
    encoder_attentions: tuple[Tensor, ...] | None = None
    frame_features: Tensor | None = None
    class_probabilities: Tensor | None = None


class _QueryOutput(NamedTuple):
    """The heads' predictions for the queries of one pass."""

    logits: Tensor  # (layer_count, batch_size, query_count, class_count)
    boxes: Tensor  # (layer_count, batch_size, query_count, 4)
    dense: DenseOutput | None
    residuals: MaskResiduals | None
    internals: GSPOutput  # Hidden states and attentions.

    def to_pass_output(self) -> PassOutput:
        assert self.dense is not None
        probabilities = compute_class_probabilities(self.dense.mask_logits)
        return PassOutput(probabilities, self.logits[-1].amax(-1).sigmoid(), self.boxes[-1], self.residuals)


class GSPDabDetrForObjectDetection(PreTrainedModel):
    """The detector with its heads and loss. It also loads stock DAB-DETR checkpoints."""

    config: GSPConfig
    base_model_prefix = "model"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    _supports_sdpa = True
    _no_split_modules = ["GSPBody"]  # noqa: RUF012
    _tied_weights_keys = {"model.decoder.bbox_embed": "bbox_predictor"}  # noqa: RUF012

    def __init__(self, config: GSPConfig) -> None:
        super().__init__(config)
        config.validate_gsp_fields()
        self.model = GSPBody(config)
        probability = config.initializer_bias_prior_prob or 0.01
        # With proposals, the class head predicts a correction to the proposal's logit.
        initial_bias = 0.0 if config.proposals_per_class else math.log(probability / (1 - probability))
        self.class_embed = OutputLinear(config.hidden_size, config.num_labels, initial_bias, std=config.init_std)
        self.bbox_predictor = build_box_head(config.hidden_size)
        self.mask_head = QueryMaskHead(config.hidden_size) if config.query_masks else None
        self.is_config_stale = False  # The weights may have changed since `lineage`, `familiar` and `int8` were set.
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, use_kernels: bool = False, **kwargs: Any) -> Any:
        """Load a checkpoint, with the backbone frozen to `config.frozen_depth`.

        `use_kernels` is False by default, because with True transformers downloads code from the Hub on a GPU.
        """
        result = super().from_pretrained(*args, use_kernels=use_kernels, **kwargs)
        model = result[0] if kwargs.get("output_loading_info") else result
        if model.config.frozen_depth is not None:
            freeze_backbone(model, model.config.frozen_depth)
        return result

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Initialize as the original DAB-DETR does. transformers' version puts every anchor at the image's center."""
        if isinstance(module, GaussianSpatialPrior):
            module.reset_buffers(module.means.device)
        elif init_buffers := getattr(module, "init_non_persistent_buffers", None):  # timm's rotary embedding.
            init_buffers()
        elif isinstance(module, OutputLinear):
            init.normal_(module.weight, std=module.std)
            init.constant_(module.bias, module.initial_bias)
        elif isinstance(module, nn.Linear | nn.Conv2d):
            init.xavier_uniform_(module.weight)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)
        elif isinstance(module, ProposalHead):
            init.normal_(module.class_embedding, std=0.5)
        elif isinstance(module, nn.PReLU):
            init.constant_(module.weight, 0.25)
        elif not isinstance(module, FrozenBatchNorm2d):
            super()._init_weights(module)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. Training makes the config's record of the weights stale."""
        self.is_config_stale |= mode
        return super().train(mode)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Save the checkpoint, without the calibration that further training has invalidated."""
        if self.is_config_stale:
            lineage = self.config.lineage and self.config.lineage | {"complete": False}
            self.config.update({"familiar": None, "int8": False, "lineage": lineage})
        super().save_pretrained(*args, **kwargs)

    def forward(
        self,
        pixel_values: Tensor | CachedHiddenStates,
        pixel_mask: Tensor | None = None,
        labels: Labels | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        proposals_per_class: int | None = None,
    ) -> Any:
        """Detect objects and, with `labels`, compute the loss. Returns a `GSPOutput`.

        Args:
            pixel_values: (batch_size, 3, height, width) normalized images or, in training, cached hidden states.
            pixel_mask: (batch_size, height, width), 0 for padding.
            labels: For each image, `class_labels` (n,) and `boxes` (n, 4). Optional entries:
                `masks` (n, height, width) binary instance masks, where an empty one stands for the filled box;
                `ignore_mask` (height, width), 1 for pixels without a mask loss;
                `annotated_classes` (class_count,), 0 for a class that may be present without a box;
                `class_map` (height, width) of class index + 1 or 255 to ignore, used in place of `masks` for the
                classes where `has_mask` (class_count,) is 1;
                `soft_masks` (class_count, height, width), a teacher's `class_probabilities`, used in place of both.
            proposals_per_class: A smaller number than the config's, for a batch that needs no more.
        """
        config = self.config
        if isinstance(pixel_values, CachedHiddenStates):
            feature_maps: Sequence[Tensor] = run_remaining_blocks(self.model.vision_model, pixel_values)
        else:
            feature_maps = self.model.compute_feature_maps(self._resize_input(pixel_values))
        first = self._run_decoder(
            feature_maps,
            pixel_mask,
            proposals_per_class,
            all_layers=labels is not None and config.auxiliary_loss,
            output_attentions=bool(config.output_attentions if output_attentions is None else output_attentions),
            output_hidden_states=bool(
                config.output_hidden_states if output_hidden_states is None else output_hidden_states
            ),
        )
        fields: dict[str, Any] = {"logits": first.logits[-1], "pred_boxes": first.boxes[-1]}
        if not self.training and not isinstance(pixel_values, CachedHiddenStates):
            fields = self._postprocess(first, feature_maps, pixel_values, pixel_mask)
        if labels is not None:
            losses = self._compute_losses(first, labels)
            fields |= {"loss": torch.stack(list(losses.values())).sum(), "loss_dict": losses}
        output = GSPOutput(**first.internals, **fields)
        return output.to_tuple() if return_dict is False else output

    def _resize_input(self, pixel_values: Tensor) -> Tensor:
        size = self.config.look_size
        if not size or list(pixel_values.shape[-2:]) == size:
            return pixel_values
        return functional.interpolate(pixel_values.float(), size, mode="bilinear")

    def _run_decoder(
        self,
        feature_maps: Sequence[Tensor],
        pixel_mask: Tensor | None = None,
        proposals_per_class: int | None = None,
        all_layers: bool = False,
        output_attentions: bool = False,
        output_hidden_states: bool = False,
    ) -> _QueryOutput:
        config = self.config
        body = self.model
        memory, encoder_attentions = body.encoder(body.build_memory(feature_maps, pixel_mask), output_attentions)
        if config.proposals_per_class:
            dense, queries = body.proposer(memory, proposals_per_class or config.proposals_per_class)
        else:
            dense, queries = None, body.build_learned_queries(memory)
        layers = body.decoder(queries, memory, output_attentions)

        head_layers = layers if all_layers else layers[-1:]
        states = torch.stack([layer.states for layer in head_layers])
        reference_boxes = torch.stack([layer.reference_boxes for layer in head_layers])
        boxes = (self.bbox_predictor(states) + inverse_sigmoid(reference_boxes)).sigmoid()
        logits = self.class_embed(states)
        if queries.labels is not None:
            is_query_class = queries.labels[:, None] == torch.arange(config.num_labels, device=logits.device)
            logits = (logits + queries.logits[..., None]).masked_fill(~is_query_class, MASKED_LOGIT)
        residuals = None if self.mask_head is None else self.mask_head(states[-1], memory)
        internals = GSPOutput(
            last_hidden_state=layers[-1].states,
            decoder_hidden_states=tuple(layer.states for layer in layers) if output_hidden_states else None,
            decoder_attentions=tuple(layer.self_attention for layer in layers) if output_attentions else None,
            cross_attentions=tuple(layer.cross_attention for layer in layers) if output_attentions else None,
            encoder_last_hidden_state=memory.states if output_hidden_states else None,
            encoder_attentions=encoder_attentions if output_attentions else None,
        )
        return _QueryOutput(logits, boxes, dense, residuals, internals)

    def _compute_losses(self, output: _QueryOutput, labels: Labels) -> dict[str, Tensor]:
        config = self.config
        targets = pad_targets(labels, output.logits, across_processes=self.training)
        matches = match_queries(output.logits, output.boxes, targets, config)
        losses = compute_set_loss(output.logits, output.boxes, targets, matches, config)
        if output.dense is None:
            return losses
        losses |= compute_proposal_loss(output.dense, targets, config)
        mask_targets = build_mask_targets(output.dense, labels, targets)
        compute_mask_loss = compute_softmax_mask_loss if config.outlines else compute_sigmoid_mask_loss
        losses["loss_mask"] = compute_mask_loss(output.dense, mask_targets, targets)
        if output.residuals is not None:
            layer_count = len(output.logits)
            start = len(matches.layer) // layer_count * (layer_count - 1)  # Every layer has equally many matches.
            last_matches = Matches(*(indices[start:] for indices in matches))
            losses["loss_query_mask"] = compute_query_mask_loss(
                output.dense, output.residuals, mask_targets, targets, last_matches
            )
        return losses

    def _postprocess(
        self, first: _QueryOutput, feature_maps: Sequence[Tensor], pixel_values: Tensor, pixel_mask: Tensor | None
    ) -> dict[str, Tensor]:
        """Run any further passes, and return the `GSPOutput` fields of the final detections."""
        config = self.config
        predict = self._predict_with_masks if config.outlines else self._predict_boxes
        fields = predict(first, pixel_values, pixel_mask)
        if shifts := config.get_class_field("score_shifts"):
            logits = fields["logits"]
            fields["logits"] = logits + build_constant(shifts, logits) * (logits > MASKED_LOGIT)
        used_maps = feature_maps if config.proposals_per_class else feature_maps[-1:]
        return fields | {"frame_features": pool_frame_features(used_maps)}

    def _predict_with_masks(
        self, first: _QueryOutput, pixel_values: Tensor, pixel_mask: Tensor | None
    ) -> dict[str, Tensor]:
        config = self.config
        if pixel_mask is not None and not pixel_mask.all():
            raise ValueError("pixel_mask has padding, but a model with masks needs unpadded images of one size.")
        float32 = torch.autocast(pixel_values.device.type, enabled=False)
        output = first.to_pass_output()
        if config.close_up and config.get_class_field("close_up_classes"):
            height, width = config.look_size or pixel_values.shape[-2:]
            with float32:
                centers = compute_roi_centers(output.class_probabilities, self.model.decoder.prior, config)
            crops = crop_and_resize(pixel_values, centers, config.close_up, (height, width))
            roi_output = self._run_decoder(self.model.compute_feature_maps(crops)).to_pass_output()
            output = merge_passes(output, roi_output, centers, config)
        with float32:
            detections = decode_detections(output, config)
        logits = scores_to_logits(detections.scores, detections.labels, config.num_labels)
        return {
            "logits": logits,
            "pred_boxes": detections.boxes,
            "pred_masks": detections.mask_logits,
            "class_probabilities": output.class_probabilities,
        }

    def _predict_boxes(self, first: _QueryOutput, pixel_values: Tensor, pixel_mask: Tensor | None) -> dict[str, Tensor]:
        config = self.config
        outputs = [first]
        for scale in config.extra_views or ():
            size = scale_size(pixel_values.shape[-2:], scale, get_size_divisor(vars(config.backbone_config)))
            resized = functional.interpolate(pixel_values, size, mode="bilinear")
            outputs.append(self._run_decoder(self.model.compute_feature_maps(resized), pixel_mask))
        single_instance_classes = config.get_class_field("lone_classes")
        scale_logits, scale_boxes = [], []
        for output in outputs:
            logits, boxes = output.logits[-1], output.boxes[-1]
            if output.dense is not None and single_instance_classes:
                boxes = blend_boxes_with_masks(boxes, get_query_labels(logits), output.dense, single_instance_classes)
                if config.merge_duplicates:
                    logits, boxes = merge_duplicate_boxes(logits, boxes, single_instance_classes)
            scale_logits.append(logits)
            scale_boxes.append(boxes)
        if len(outputs) > 1:
            logits, boxes = fuse_scales(scale_logits, scale_boxes)
        return {"logits": logits, "pred_boxes": boxes}


GSPDabDetrForObjectDetection.register_for_auto_class("AutoModelForObjectDetection")

__all__ = ["GSPDabDetrForObjectDetection", "GSPOutput"]
