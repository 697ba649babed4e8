"""Any transformers or timm backbone, with frozen batch norms, which a ResNet folds into its convolutions."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d
from transformers import AttentionInterface, AutoBackbone

from .gsp_vit import TimmVitBackbone, is_timm_vit

_BLOCK_INDEX = re.compile(r"\.(?:layer\.|layers\.|stages?[._]|blocks\.)(\d+)\.|\.layer(\d)\.")
_STEM = re.compile(r"embed|stem|\.conv1\.|_token|norm_pre|\.rope\.")


class FoldedNorm(FrozenBatchNorm2d):
    """A frozen batch norm that is folded into the preceding `FoldedConv`."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class FoldedConv(nn.Conv2d):
    """A convolution that scales its weights by the next frozen norm, which saves two passes over its output."""

    def __init__(self, conv: Any, norm: FoldedNorm) -> None:
        geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
        super().__init__(conv.in_channels, conv.out_channels, *geometry, bias=False)
        self.weight = conv.weight
        self.norm = (norm,)  # In a tuple, to keep it out of this module's state dict.

    def compute_folded_parameters(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias of the convolution and the norm together."""
        (norm,) = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.compute_folded_parameters()
        return functional.conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


def freeze_norms(module: nn.Module, fold: bool) -> None:
    """Replace every `BatchNorm2d` under `module` by a frozen one; with `fold`, also fold it into its convolution."""
    children = list(module.named_children())
    for (previous_name, previous), (name, child) in zip([("", module), *children], children, strict=False):
        if type(child) is not nn.BatchNorm2d:
            freeze_norms(child, fold)
        elif fold and type(previous) is nn.Conv2d and previous.bias is None:
            norm = FoldedNorm(child.num_features)
            module.add_module(previous_name, FoldedConv(previous, norm))
            module.add_module(name, norm)
        else:
            module.add_module(name, FrozenBatchNorm2d(child.num_features))


def get_backbone_depths(model: nn.Module, pattern: str = "backbone") -> dict[str, int | None]:
    """Map each backbone parameter's name to 0 in the stem, n in the n-th block or stage, and None after those.

    The backbone's parameters are those whose name contains a match of the regular expression `pattern`.
    """

    def get_depth(name: str) -> int | None:
        if match := _BLOCK_INDEX.search(f".{name}"):
            return int(match[1]) + 1 if match[1] else int(match[2])
        return 0 if _STEM.search(name) else None

    return {name: get_depth(name) for name, _ in model.named_parameters() if re.search(pattern, name)}


def freeze_backbone(model: nn.Module, frozen_depth: int, pattern: str = "backbone") -> None:
    """Freeze the stem and the first `frozen_depth` blocks of the backbone in `model`, and unfreeze the others."""
    for name, depth in get_backbone_depths(model, pattern).items():
        model.get_parameter(name).requires_grad_(depth is None or depth > frozen_depth)


def register_attention(name: str, attend: Callable[..., tuple[Tensor, Tensor | None]]) -> None:
    """Register `attend` as the attention implementation `name` of transformers' models."""

    def run_attention(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **_: Any
    ) -> tuple[Tensor, None]:
        return attend(query, key, value, mask, dropout)[0].transpose(1, 2), None

    AttentionInterface.register(name, run_attention)


def get_size_divisor(backbone_config: Mapping[str, Any]) -> int:
    """Return the number of pixels that the input's height and width must be multiples of."""
    patch = backbone_config.get("patch_size")
    return patch * backbone_config.get("num_windows", 1) if isinstance(patch, int) and patch >= 8 else 32


def scale_size(size: Sequence[int], scale: float, stride: int) -> tuple[int, int]:
    """Return the height and width `size` times `scale`, rounded to multiples of `stride`."""
    height, width = (max(2, round(side * scale / stride)) * stride for side in size)
    return height, width


def build_backbone(config: Any, attention: str) -> Any:
    """Build the backbone of `config` with random weights. A DINOv2 uses the attention implementation `attention`."""
    if is_timm_vit(config):
        return TimmVitBackbone(config)
    # Only in a plain ResNet is it certain that a norm declared after a convolution also runs straight after it.
    timm_name = str(getattr(config, "backbone", "")).split(".")[0]
    backbone = AutoBackbone.from_config(config)
    freeze_norms(backbone, fold=config.model_type == "resnet" or timm_name.removeprefix("resnet").isdigit())
    if config.model_type.startswith("dinov2"):
        backbone.set_attn_implementation(attention)
    return backbone


def pool_frame_features(maps: Sequence[Tensor]) -> Tensor:
    """Return the L2-normalized means of the maps, concatenated to (batch_size, feature_count).

    The margins are excluded, because an endoscope's image is black there.
    """
    means = []
    for values in maps:
        rows, columns = values.shape[2:]
        center = values[:, :, rows // 6 : rows - rows // 6, columns // 4 : columns - columns // 4]
        means.append(functional.normalize(center.float().mean((2, 3)), dim=1))
    return torch.cat(means, 1)
