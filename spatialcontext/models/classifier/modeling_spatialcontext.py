"""SpatialContext (Martignano et al.): multi-label frame classification, given a primary organ or a detector's masks.

This file and its siblings are copied into every classifier checkpoint, so they import only libraries and each other.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, CLIPModel, CLIPPreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput

from .configuration_spatialcontext import SpatialContextConfig
from .modeling_mask_pooling import CONTEXT_GRID_SIZE, MaskPoolingHead, Standardizer, compute_cell_centers, outline_maps

if TYPE_CHECKING:  # `save_pretrained` copies the files that this one imports.
    from .pipeline_spatialcontext import SpatialContextPipeline  # noqa: F401

MASKED_LOGIT = -1e4  # The primary organ's logit.
MAX_SQUARED_DISTANCE = 20  # From a Gaussian's mean, in variances. It keeps every pooling weight above 0.


@dataclass
class SpatialContextOutput(ModelOutput):
    """The output of `SpatialContextModel`.

    Args:
        loss: The binary cross-entropy, if `labels` were given.
        logits: (batch_size, class_count) uncalibrated logits.
        probabilities: (batch_size, class_count) calibrated probabilities. That of the primary organ is 0.
        frame_features: (batch_size, embedding_size) the input of the out-of-distribution classifier.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    probabilities: Tensor | None = None
    frame_features: Tensor | None = None


def _get_primary_mask(logits: Tensor, primary: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == primary[:, None]


def compute_conditional_loss(
    logits: Tensor, labels: Tensor, primary: Tensor, positive_weights: Tensor | None
) -> Tensor:
    """Return the weighted binary cross-entropy, in which unknown labels and the primary organ contribute 0.

    Args:
        logits: (batch_size, class_count)
        labels: (batch_size, class_count) 1, 0, or -1 for unknown.
        primary: (batch_size,) the primary organ's class index, or -1 for none.
        positive_weights: (class_count,) the weight of each class's positives.
    """
    is_valid = (labels >= 0) & ~_get_primary_mask(logits, primary)
    losses = functional.binary_cross_entropy_with_logits(
        logits.float(), labels.float().where(is_valid, 0), pos_weight=positive_weights, reduction="none"
    )
    return losses.where(is_valid, 0).mean()


class FusionHead(nn.Module):
    """The presence model's trainable part. Without `patch_hidden` it is the paper's MLP over the two embeddings."""

    def __init__(self, config: SpatialContextConfig) -> None:
        super().__init__()
        self.config = config
        vision_size = config.vision_config.hidden_size  # type: ignore[union-attr]
        text_size = config.text_config.hidden_size  # type: ignore[union-attr]
        embedding_sizes = (config.projection_dim,) * 2 if config.aligned else (vision_size, text_size)
        self.image_norm = Standardizer(embedding_sizes[0])
        self.text_norm = Standardizer(embedding_sizes[1])
        self.mlp = nn.Sequential(
            nn.Dropout(config.head_dropout),
            nn.Linear(sum(embedding_sizes), config.head_hidden),
            nn.GELU(),
            nn.Dropout(config.head_dropout),
            nn.Linear(config.head_hidden, config.num_labels),
        )
        if config.patch_hidden:
            self.patch_in = nn.Linear(vision_size, config.patch_hidden)
            self.patch_mix = nn.Conv2d(config.patch_hidden, config.patch_hidden, 3, padding=1)
            self.patch_out = nn.Linear(config.patch_hidden, config.num_labels)

    def compute_pooling_weights(self, grid_size: tuple[int, int], primary: Tensor, boxes: Tensor) -> Tensor:
        """Return log weights that broadcast to (batch_size, patch_count, class_count).

        They follow the prior's Gaussians around `boxes`, and are uniform for a class that has none with `primary`.
        """
        config = self.config
        centers = compute_cell_centers(grid_size, boxes.device)
        if not config.prior_means:
            return centers.new_zeros(1, len(centers), 1).log_softmax(1)
        means = centers.new_tensor(config.prior_means)
        stds = centers.new_tensor(config.prior_stds)
        dependents, anchors = torch.tensor(config.prior_pairs, device=boxes.device).unbind(-1)
        offsets = (centers - boxes[:, None, :2]) / boxes[:, None, 2:].clamp(min=1e-3)
        distances = ((offsets[:, :, None] - means) / stds).square().sum(-1).clamp(max=MAX_SQUARED_DISTANCE)
        distances = distances.where((anchors == primary[:, None])[:, None], MAX_SQUARED_DISTANCE)
        is_dependent = dependents[:, None] == torch.arange(config.num_labels, device=boxes.device)
        class_distances = distances[..., None].where(is_dependent, MAX_SQUARED_DISTANCE).amin(2)
        return (-0.5 * class_distances).log_softmax(1)

    def _classify_patches(self, patches: Tensor) -> Tensor:
        channel_mask = torch.ones_like(patches[:, :1, :1])
        channel_mask = functional.dropout(channel_mask, self.config.head_dropout / 2, self.training)
        hidden = functional.gelu(self.patch_in(patches * channel_mask))
        hidden = hidden + functional.gelu(self.patch_mix(hidden.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        return self.patch_out(hidden).flatten(1, 2).float()

    def forward(
        self,
        image_embeds: Tensor,
        text_embeds: Tensor,
        primary: Tensor,
        patches: Tensor | None = None,
        boxes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Fuse the embeddings and, with `config.patch_hidden`, the patches.

        Args:
            image_embeds: (batch_size, image_embedding_size)
            text_embeds: (batch_size, text_embedding_size)
            primary: (batch_size,) the primary organ's class index.
            patches: (batch_size, rows, columns, hidden_size)
            boxes: (batch_size, 4) the primary organ's normalized cxcywh box.

        Returns:
            The logits (batch_size, class_count), and the patch logits (batch_size, patch_count, class_count) or None.
        """
        embeddings = torch.cat((self.image_norm(image_embeds), self.text_norm(text_embeds)), -1)
        logits = self.mlp(embeddings).float()
        patch_logits = None
        if self.config.patch_hidden and patches is not None and boxes is not None:
            patch_logits = self._classify_patches(patches)
            log_weights = self.compute_pooling_weights((patches.shape[1], patches.shape[2]), primary, boxes.float())
            logits = (patch_logits + log_weights).logsumexp(1) + 0.2 * logits
        return logits.masked_fill(_get_primary_mask(logits, primary), MASKED_LOGIT), patch_logits


def _build_text_projection(config: Any) -> nn.Module:
    input_size = config.text_config.hidden_size
    hidden_size = config.text_projection_hidden
    if not hidden_size:
        return nn.Linear(input_size, config.projection_dim, bias=False)
    return nn.Sequential(
        nn.Linear(input_size, hidden_size, bias=False),
        nn.GELU(),
        nn.Linear(hidden_size, config.projection_dim, bias=False),
    )


class SpatialContextModel(CLIPModel):
    """A head on frozen encoders: those of BiomedCLIP or any transformers CLIP, or an unaligned pair."""

    config: SpatialContextConfig
    main_input_name = "pixel_values"
    outline_maps = staticmethod(outline_maps)

    def __init__(self, config: SpatialContextConfig) -> None:
        CLIPPreTrainedModel.__init__(self, config)  # CLIPModel's constructor can build only CLIP's encoders.
        has_text_encoder = config.context_classes is None
        self.vision_model = AutoModel.from_config(config.vision_config)
        self.text_model: Any = AutoModel.from_config(config.text_config) if has_text_encoder else nn.Identity()
        for encoder in (self.vision_model, self.text_model):
            if hasattr(encoder, "pooler"):
                encoder.pooler = None
        if not config.vision_pre_norm:
            self.vision_model.pre_layrnorm = nn.Identity()
        self.visual_projection: nn.Module = nn.Identity()
        self.text_projection: nn.Module = nn.Identity()
        if config.aligned:
            self.visual_projection = nn.Linear(self.vision_model.config.hidden_size, config.projection_dim, bias=False)
        if config.aligned and has_text_encoder:
            self.text_projection = _build_text_projection(config)
        self.logit_scale = nn.Parameter(torch.tensor(float(config.logit_scale_init_value or 0)))
        self.head: Any = FusionHead(config) if has_text_encoder else MaskPoolingHead(config)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, use_kernels: bool = False, **kwargs: Any) -> Any:
        """Load with `use_kernels=False` by default. With True, transformers downloads code from the Hub on a GPU."""
        return super().from_pretrained(*args, use_kernels=use_kernels, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Initialize a module outside the encoders. CLIP would give a new linear layer a standard deviation of 1."""
        if isinstance(module, nn.Linear | nn.Conv2d):
            init.kaiming_uniform_(module.weight, a=5**0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, Standardizer):
            init.zeros_(module.mean)
            init.ones_(module.scale)
        elif module is self:
            init.constant_(self.logit_scale, self.config.logit_scale_init_value or 0)

    def train(self, mode: bool = True) -> Any:
        """Set the head's mode. The encoders are frozen, so their dropout stays off."""
        super().train(mode)
        self.vision_model.eval()
        self.text_model.eval()
        return self

    def get_image_features(self, pixel_values: Tensor, **kwargs: Any) -> Any:
        """Return the image encoder's output, with the projected embedding as `pooler_output`."""
        if not self.vision_model.config.model_type.startswith("dino"):  # DINO always interpolates, and has no option.
            kwargs["interpolate_pos_encoding"] = True
        outputs = self.vision_model(pixel_values=pixel_values, **kwargs)
        pooled = outputs.pooler_output if self.config.aligned else outputs.last_hidden_state[:, 0]
        outputs.pooler_output = self.visual_projection(pooled)
        return outputs

    def get_text_features(self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any) -> Any:
        """Return the text encoder's output, with the projected embedding as `pooler_output`."""
        mask = input_ids != self.text_model.config.pad_token_id if attention_mask is None else attention_mask
        outputs = self.text_model(input_ids=input_ids, attention_mask=mask.long(), **kwargs)
        hidden_states = outputs.last_hidden_state
        pooled = outputs.get("pooler_output")
        if not self.config.aligned:  # Sentence encoders are trained with mean pooling.
            pooled = (hidden_states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        outputs.pooler_output = self.text_projection(hidden_states[:, 0] if pooled is None else pooled)
        return outputs

    def encode_image(self, pixel_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unit-length embeddings and layer-normalized patches (batch_size, rows, columns, hidden_size)."""
        outputs = self.get_image_features(pixel_values)
        image_embeds = functional.normalize(outputs.pooler_output.float(), dim=-1)
        row_count, column_count = (side // self.vision_model.config.patch_size for side in pixel_values.shape[-2:])
        patches = outputs.last_hidden_state[:, -row_count * column_count :].unflatten(1, (row_count, column_count))
        return image_embeds, functional.layer_norm(patches, patches.shape[-1:])

    def encode_text(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return the unit-length embeddings (batch_size, text_embedding_size) of tokenized prompts."""
        return functional.normalize(self.get_text_features(input_ids, attention_mask).pooler_output.float(), dim=-1)

    def classify_presence(
        self, pixel_values: Tensor, text_embeds: Tensor, primary: Tensor, primary_boxes: Tensor | None
    ) -> SpatialContextOutput:
        """Run the presence model like `forward`, but with `text_embeds` from `encode_text`."""
        if self.config.patch_hidden and primary_boxes is None:
            raise ValueError("This model pools patches around the primary organ, so it needs `primary_boxes`.")
        image_embeds, patches = self.encode_image(pixel_values)
        dtype = next(self.head.mlp.parameters()).dtype
        logits, _ = self.head(image_embeds.to(dtype), text_embeds.to(dtype), primary, patches.to(dtype), primary_boxes)
        return self._build_output(logits, image_embeds)

    def classify_frame(self, pixel_values: Tensor, context_maps: Tensor | None) -> SpatialContextOutput:
        """Run the frame-label model. See `forward` for the arguments."""
        if context_maps is None and self.config.context_classes:
            raise ValueError(
                "This model needs `context_maps`, which `outline_maps` builds from the output of the detector in the "
                "checkpoint's `context` directory. The model card has an example."
            )
        image_embeds, patches = self.encode_image(pixel_values)
        if context_maps is None:
            context_maps = image_embeds.new_zeros(len(image_embeds), 0, *CONTEXT_GRID_SIZE)
        logits = self.head(self.head.extract_features(patches, context_maps))
        return self._build_output(logits, image_embeds)

    def _build_output(self, logits: Tensor, image_embeds: Tensor) -> SpatialContextOutput:
        scale, shift = logits.new_tensor(self.config.calibration or [[1.0, 0.0]]).unbind(-1)
        probabilities = (logits * scale + shift).sigmoid().where(logits > MASKED_LOGIT, 0)
        return SpatialContextOutput(logits=logits, probabilities=probabilities, frame_features=image_embeds)

    def forward(
        self,
        pixel_values: Tensor,
        input_ids: Tensor | None = None,
        primary: Tensor | None = None,
        attention_mask: Tensor | None = None,
        primary_boxes: Tensor | None = None,
        labels: Tensor | None = None,
        positive_weights: Tensor | None = None,
        context_maps: Tensor | None = None,
    ) -> SpatialContextOutput:
        """Classify a batch from the processor.

        Args:
            pixel_values: (batch_size, 3, height, width)
            input_ids: (batch_size, token_count) the tokenized prompts.
            primary: (batch_size,) the primary organ's class index.
            attention_mask: (batch_size, token_count) 0 at padding.
            primary_boxes: (batch_size, 4) the primary organ's normalized cxcywh box.
            labels: (batch_size, class_count) 1, 0, or -1 for unknown.
            positive_weights: (class_count,) the ratio of negatives to positives in the training set.
            context_maps: The output of `outline_maps`. With `config.context_classes`, it replaces the prompt and
                the primary organ.
        """
        if self.config.context_classes is not None:
            output = self.classify_frame(pixel_values, context_maps)
            primary = torch.full((len(pixel_values),), -1, device=pixel_values.device)
        elif input_ids is None or primary is None:
            raise ValueError(
                "This model needs `input_ids` and `primary`. Call its processor with `organ` and a location, or with "
                "a `text` of the form 'The ORGAN is in the top-right'."
            )
        else:
            text_embeds = self.encode_text(input_ids, attention_mask)
            output = self.classify_presence(pixel_values, text_embeds, primary, primary_boxes)
        loss = None if labels is None else compute_conditional_loss(output["logits"], labels, primary, positive_weights)
        return SpatialContextOutput(loss=loss, **output)


SpatialContextModel.register_for_auto_class("AutoModel")

__all__ = ["SpatialContextModel", "SpatialContextOutput"]
