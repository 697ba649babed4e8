"""GSP-DAB-DETR: DAB-DETR whose decoder self-attention is biased by a Gaussian Spatial Prior.

This file and its siblings are copied into every detector checkpoint, so they import only libraries and each
other. Boxes are cxcywh, as a share of the unpadded frame.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

# Every sibling is named here, since transformers 5.17 does not follow the imports of an import.
from .configuration_gsp import GSPConfig
from .gsp_backbone import Frozen, frame_features, frame_stride, run_remaining_blocks, scale_size
from .gsp_body import Body
from .gsp_boxes import inverse_sigmoid
from .gsp_close_up import combine, magnify, place_window
from .gsp_layers import OutputLinear, box_head
from .gsp_loss import dense_loss, pad_targets, set_loss
from .gsp_outlines import Sight, class_maps, detect, sight_of
from .gsp_prior import GaussianSpatialPrior
from .gsp_proposals import NEVER, Dense, Proposer, as_logits
from .gsp_refine import fuse_views, merge_duplicates, mix_with_masks


@dataclass
class GSPOutput(ModelOutput):
    """`logits` (batch, detections, classes) are sigmoid logits. The terms of `loss_dict` add up to `loss`.

    `pred_masks` (batch, detections, rows, columns) span the frame, and are positive inside each outline. The hidden
    states, attentions and `frame_features`, the backbone's mean output, describe the first look.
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


@dataclass
class _Prediction:
    """The network's reading of one view."""

    logits: Tensor
    boxes: Tensor
    dense: Dense | None
    output: GSPOutput  # The loss, hidden states and attentions.

    def sight(self) -> Sight:
        assert self.dense is not None
        return sight_of(self.dense.masks, self.logits, self.boxes)


class GSPDabDetrForObjectDetection(PreTrainedModel):
    """The detector with its heads and loss. Loads stock DAB-DETR checkpoints."""

    config: GSPConfig
    base_model_prefix = "model"
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    _supports_sdpa = True
    _no_split_modules = ["Body"]  # noqa: RUF012
    _tied_weights_keys = {"model.decoder.bbox_embed": "bbox_predictor"}  # noqa: RUF012

    def __init__(self, config: GSPConfig) -> None:
        super().__init__(config)
        config.validate_prior()
        self.model = Body(config)
        chance = config.initializer_bias_prior_prob or 0.01
        # With proposals the head predicts a correction to the proposal's logit.
        start = 0.0 if config.proposals_per_class else math.log(chance / (1 - chance))
        self.class_embed = OutputLinear(config.hidden_size, config.num_labels, start, std=config.init_std)
        self.bbox_predictor = box_head(config.hidden_size)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """The original DAB-DETR's initialisation. transformers' leaves every anchor at the centre of the frame."""
        if isinstance(module, GaussianSpatialPrior):
            module.rebuild(module.means.device)
        elif isinstance(module, OutputLinear):
            init.normal_(module.weight, std=module.std)
            init.constant_(module.bias, module.start)
        elif isinstance(module, nn.Linear | nn.Conv2d):
            init.xavier_uniform_(module.weight)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight)
        elif isinstance(module, Proposer):
            init.normal_(module.class_embedding, std=0.5)
        elif isinstance(module, nn.PReLU):
            init.constant_(module.weight, 0.25)
        elif not isinstance(module, FrozenBatchNorm2d):
            super()._init_weights(module)

    def forward(
        self,
        pixel_values: Tensor | Frozen,
        pixel_mask: Tensor | None = None,
        labels: list[dict[str, Tensor]] | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        proposals_per_class: int | None = None,
    ) -> Any:
        """Detect, and with `labels` compute the loss.

        Args:
            pixel_values: The frames or, in training, what the backbone's frozen blocks made of them.
            labels: For each frame, `class_labels` (n,) and `boxes` (n, 4). Optionally `known` (classes,), 0 for a class
                that may be present without a box, and for the proposal head `class_map` with `outlined`.
            proposals_per_class: Fewer than the config's, for a batch that needs no more.
        """
        config = self.config
        if self.training and labels is not None:
            config.update({"familiar": None, "int8": False})  # They were measured on the weights as they were.
            if config.lineage:
                config.lineage["complete"] = False  # It is learning from frames that its account does not hold.
        if isinstance(pixel_values, Frozen):
            maps: Sequence[Tensor] = run_remaining_blocks(self.model.vision, pixel_values)
        else:
            maps = self.model.feature_maps(self._at_look_size(pixel_values))
        weights = bool(config.output_attentions if output_attentions is None else output_attentions)
        hidden = bool(config.output_hidden_states if output_hidden_states is None else output_hidden_states)
        first = self._read(maps, pixel_mask, labels, weights, hidden, proposals_per_class)

        found: dict[str, Any] = {"logits": first.logits, "pred_boxes": first.boxes}
        if not self.training and not isinstance(pixel_values, Frozen):
            found = self._conclude(maps, pixel_values, pixel_mask, first)
        output = GSPOutput(**first.output, **found)
        return output.to_tuple() if return_dict is False else output

    def predict(self, pixel_values: Tensor) -> dict[str, Tensor]:
        """The detections of `forward`, without the work that only its other outputs need."""
        return self._conclude(self.model.feature_maps(self._at_look_size(pixel_values)), pixel_values)

    def _conclude(
        self,
        maps: Sequence[Tensor],
        pixel_values: Tensor,
        pixel_mask: Tensor | None = None,
        first: _Prediction | None = None,
    ) -> dict[str, Tensor]:
        if self.config.outlines:
            found = self._outline(first.sight() if first else self._see(maps), pixel_values, pixel_mask)
        else:
            found = self._refine_boxes(first or self._read(maps), pixel_values, pixel_mask)
        if shifts := self.config.fitted("score_shifts"):
            found["logits"] = found["logits"] + found["logits"].new_tensor(shifts) * (found["logits"] > NEVER)
        used = maps if self.config.proposals_per_class else maps[-1:]
        return found | {"frame_features": frame_features(used)}

    def _see(self, maps: Sequence[Tensor]) -> Sight:
        """If every class is traced in its map, the decoder's boxes have no use."""
        if len(self.config.fitted("traced_classes")) < self.config.num_labels:
            return self._read(maps).sight()
        memory, _ = self.model.encoder(self.model.embed(maps, None), False)
        chances = class_maps(self.model.proposer.mask_logits(memory))
        return Sight(chances, chances.new_zeros(len(chances), 0), chances.new_zeros(len(chances), 0, 4))

    def _at_look_size(self, pixel_values: Tensor) -> Tensor:
        size = self.config.look_size
        if not size or list(pixel_values.shape[-2:]) == size:
            return pixel_values
        return functional.interpolate(pixel_values.float(), size, mode="bilinear")

    def _outline(self, sight: Sight, pixel_values: Tensor, pixel_mask: Tensor | None) -> dict[str, Tensor]:
        config = self.config
        if pixel_mask is not None and not pixel_mask.all():
            raise ValueError("A model with outlines predicts on frames of one size, without padding.")
        full_precision = torch.autocast(pixel_values.device.type, enabled=False)
        if config.close_up and config.fitted("close_up_classes"):
            height, width = config.look_size or pixel_values.shape[-2:]
            with full_precision:
                centres = place_window(sight, self.model.decoder.prior, config)
            magnified = magnify(pixel_values, centres, config.close_up, (height, width))
            sight = combine(sight, self._see(self.model.feature_maps(magnified)), centres, config)
        with full_precision:
            found = detect(sight, config)
        logits = as_logits(found.scores, found.classes, config.num_labels)
        return {"logits": logits, "pred_boxes": found.boxes, "pred_masks": found.masks}

    def _refine_boxes(self, first: _Prediction, pixel_values: Tensor, pixel_mask: Tensor | None) -> dict[str, Tensor]:
        config = self.config
        looks = [first]
        for scale in config.extra_views or ():
            size = scale_size(pixel_values.shape[-2:], scale, frame_stride(vars(config.backbone_config)))
            view = functional.interpolate(pixel_values, size, mode="bilinear")
            looks.append(self._read(self.model.feature_maps(view), pixel_mask))
        lone = config.fitted("lone_classes")
        for look in looks:
            if look.dense is not None and lone:
                classes = torch.arange(look.boxes.shape[1], device=look.boxes.device) % config.num_labels
                look.boxes = mix_with_masks(look.boxes, classes, look.dense, lone)
                if config.merge_duplicates:
                    look.logits, look.boxes = merge_duplicates(look.logits, look.boxes, lone)
        logits, boxes = first.logits, first.boxes
        if len(looks) > 1:
            logits, boxes = fuse_views([look.logits for look in looks], [look.boxes for look in looks])
        return {"logits": logits, "pred_boxes": boxes}

    def _read(
        self,
        maps: Sequence[Tensor],
        pixel_mask: Tensor | None = None,
        labels: list[dict[str, Tensor]] | None = None,
        weights: bool = False,
        hidden: bool = False,
        proposals_per_class: int | None = None,
    ) -> _Prediction:
        config = self.config
        body = self.model
        memory, encoder_attentions = body.encoder(body.embed(maps, pixel_mask), weights)
        if config.proposals_per_class:
            dense, queries = body.proposer(memory, proposals_per_class or config.proposals_per_class)
        else:
            dense, queries = None, body.learned_queries(memory)
        layers = body.decoder(queries, memory, weights)

        judged = layers if labels is not None and config.auxiliary_loss else layers[-1:]
        states = torch.stack([layer.states for layer in judged])
        starts = torch.stack([layer.start for layer in judged])
        boxes = (self.bbox_predictor(states) + inverse_sigmoid(starts)).sigmoid()
        logits = self.class_embed(states)
        if queries.classes is not None:
            own = queries.classes[:, None] == torch.arange(config.num_labels, device=logits.device)
            logits = (logits + queries.logits[..., None]).masked_fill(~own, NEVER)

        losses = None
        if labels is not None:
            targets = pad_targets(labels, logits, across_processes=self.training)
            losses = set_loss(logits, boxes, targets, config)
            if dense is not None:
                losses |= dense_loss(dense, targets, labels, config)
        output = GSPOutput(
            loss=None if losses is None else torch.stack(list(losses.values())).sum(),
            loss_dict=losses,
            last_hidden_state=layers[-1].states,
            decoder_hidden_states=tuple(layer.states for layer in layers) if hidden else None,
            decoder_attentions=tuple(layer.self_attention for layer in layers) if weights else None,
            cross_attentions=tuple(layer.cross_attention for layer in layers) if weights else None,
            encoder_last_hidden_state=memory.states if hidden else None,
            encoder_attentions=encoder_attentions if weights else None,
        )
        return _Prediction(logits[-1], boxes[-1], dense, output)


GSPDabDetrForObjectDetection.register_for_auto_class("AutoModelForObjectDetection")

__all__ = ["GSPDabDetrForObjectDetection", "GSPOutput"]
