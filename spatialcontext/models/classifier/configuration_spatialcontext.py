"""Configuration of SpatialContext. Copied into every classifier checkpoint."""

from typing import Any

from huggingface_hub.dataclasses import strict
from transformers import AutoConfig, CLIPConfig, PreTrainedConfig

_DEFAULT_ENCODER_TYPES = {"text_config": "clip_text_model", "vision_config": "clip_vision_model"}


@strict
class SpatialContextConfig(CLIPConfig):
    """Two frozen encoders of any transformers type, and the head that fuses their outputs.

    Args:
        aligned: The encoders were trained contrastively, and have projections into a shared space.
        vision_pre_norm: False for a CLIP image encoder that holds a timm ViT, as BiomedCLIP's does.
        text_projection_hidden: The hidden size of a two-layer text projection, as in BiomedCLIP; 0 for a linear one.
        head_hidden: The hidden size of the MLP over the two embeddings.
        head_dropout: The dropout probability in that MLP.
        patch_hidden: If above 0, the hidden size of a patch classifier, whose logits are pooled under the prior.
        prior_means: The prior's [x, y] offsets from the primary organ, in that organ's widths and heights.
        prior_stds: The [x, y] standard deviations of the same Gaussians.
        prior_pairs: The [class, primary organ] indices of each Gaussian.
        primary_classes: The classes that were the primary organ in training, the most frequent first.
        context_classes: If not None, the model predicts frame labels and has no text encoder. Its context is a
            detector's masks of these classes, which may be none.
        calibration: For each class, the [scale, shift] that turns its logit into a calibrated logit.
        thresholds: For each class, the minimum calibrated probability at which it counts as present.
        lineage: Hashes of the training frames, which keep those frames from being scored.
        familiar: The out-of-distribution classifier. It rejects a frame if the dot product of `frame_features` with
            its `weights` is below its `least`.
        init_license: The license of the encoders' pretrained weights, if they state one.
    """

    model_type = "spatialcontext"
    # transformers 5.17 reads the first of these, and later releases the second.
    sub_configs = {"text_config": AutoConfig, "vision_config": AutoConfig}  # noqa: RUF012
    sub_configs_defaults = dict[str, Any]()  # noqa: RUF012

    text_config: dict | PreTrainedConfig | None = None
    vision_config: dict | PreTrainedConfig | None = None
    aligned: bool = True
    vision_pre_norm: bool = True
    text_projection_hidden: int = 0
    head_hidden: int = 128
    head_dropout: float | int = 0.5
    patch_hidden: int = 0
    prior_means: list[list[float | int]] | None = None
    prior_stds: list[list[float | int]] | None = None
    prior_pairs: list[list[int]] | None = None
    primary_classes: list[int] | None = None
    context_classes: list[str] | None = None
    calibration: list[list[float | int]] | None = None
    thresholds: list[float | int] | None = None
    lineage: dict | None = None
    familiar: dict | None = None
    init_license: str | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        for name, default_type in _DEFAULT_ENCODER_TYPES.items():
            encoder_config = getattr(self, name) or {}
            if not isinstance(encoder_config, PreTrainedConfig):
                model_type = encoder_config.get("model_type") or default_type
                setattr(self, name, AutoConfig.for_model(**encoder_config | {"model_type": model_type}))
        PreTrainedConfig.__post_init__(self, **kwargs)  # CLIPConfig's would convert both encoders' configs to CLIP's.
        self.auto_map = {
            "AutoConfig": "configuration_spatialcontext.SpatialContextConfig",
            "AutoModel": "modeling_spatialcontext.SpatialContextModel",
        }
        pipeline_class = "SpatialContextPipeline" if self.context_classes is None else "SpatialContextFramePipeline"
        self.custom_pipelines = {
            "image-classification": {"impl": f"pipeline_spatialcontext.{pipeline_class}", "pt": ["AutoModel"]}
        }


SpatialContextConfig.register_for_auto_class()

__all__ = ["SpatialContextConfig"]
