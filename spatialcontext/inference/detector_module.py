"""A detector checkpoint as a `TorchBackend`, with its weights cast and its backbone compiled for inference."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from spatialcontext.files import read_json
from spatialcontext.inference import fused_resnet, quantization
from spatialcontext.inference.backends import RuntimeConfig, TorchBackend
from spatialcontext.inference.predictor import ConfigOverrides
from spatialcontext.inference.preprocessing import Preprocessor
from spatialcontext.models.gsp.gsp_backbone import FoldedConv, FoldedNorm
from spatialcontext.models.gsp.gsp_layers import OutputLinear
from spatialcontext.models.gsp.modeling_gsp_dab_detr import GSPDabDetrForObjectDetection
from spatialcontext.pretrained import load_checkpoint

_BACKBONE_PATH = "model.backbone.conv_encoder.model"
_CONV_ARGUMENTS = ("kernel_size", "stride", "padding", "dilation", "groups")


class DetectorModule(nn.Module):
    """Reduces the output of `model` to the tensors that the predictor and an export use."""

    def __init__(self, model: GSPDabDetrForObjectDetection, extra_outputs: Sequence[str] = ()) -> None:
        super().__init__()
        self.model = model
        self.output_names = ["logits", "pred_boxes", *extra_outputs]
        if model.config.outlines:
            self.output_names.append("pred_masks")
        if model.config.familiar:
            self.output_names.append("frame_features")

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        output = self.model(pixel_values)
        return {name: output[name] for name in self.output_names}


def _compile_backbone(model: GSPDabDetrForObjectDetection, directory: Path) -> bool:
    """Replace a supported backbone with an OpenVINO graph. Returns whether that graph is int8."""
    config = model.config
    backbone = model.model.vision_model
    size = config.look_size or Preprocessor(read_json(directory / "preprocessor_config.json")).size
    ranges_path = directory / quantization.RANGES_FILE  # A copy made by `save_pretrained` lacks this file.
    if config.int8 and ranges_path.exists() and quantization.supports_backbone(backbone):
        model.set_submodule(_BACKBONE_PATH, quantization.Int8Backbone(backbone, load_file(ranges_path), size))
        return True
    if not config.proposals_per_class and fused_resnet.supports_backbone(backbone):
        model.set_submodule(_BACKBONE_PATH, fused_resnet.FusedResNet(backbone, size))
    return False


@torch.no_grad()
def _cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Fold batch norms into their convolutions, then cast once the weights that autocast would cast for each frame."""
    for name, module in list(model.named_modules()):
        if isinstance(module, FoldedConv):
            arguments = {argument: getattr(module, argument) for argument in _CONV_ARGUMENTS}
            convolution = nn.Conv2d(module.in_channels, module.out_channels, **arguments, device="meta")
            weight, bias = module.compute_folded_parameters()
            convolution.weight = nn.Parameter(weight, requires_grad=False)
            convolution.bias = nn.Parameter(bias, requires_grad=False)
            model.set_submodule(name, convolution)
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d) and not isinstance(module, FoldedNorm):
            module.to(dtype)
        elif not isinstance(module, OutputLinear | nn.Embedding):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def load_detector_backend(
    directory: Path, runtime: RuntimeConfig, config_overrides: ConfigOverrides, extra_outputs: Sequence[str] = ()
) -> TorchBackend:
    """Load the checkpoint in `directory`, with `config_overrides` applied to its config."""
    model = load_checkpoint(GSPDabDetrForObjectDetection, directory)
    model.config.update(dict(config_overrides))
    model.to(runtime.device).requires_grad_(False)
    has_int8_backbone = False
    if runtime.device.type == "cpu" and not runtime.force_float32:
        has_int8_backbone = _compile_backbone(model, directory)
    _cast_weights(model, runtime.dtype)
    model.to(memory_format=torch.channels_last)
    return TorchBackend(DetectorModule(model, extra_outputs), runtime, has_int8_backbone)
