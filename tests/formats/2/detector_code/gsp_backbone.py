"""Any transformers or timm backbone, with its batch norms frozen and, in ResNets, folded into the convolutions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import FrozenBatchNorm2d
from transformers import AttentionInterface, AutoBackbone


class FoldedNorm(FrozenBatchNorm2d):
    """A frozen batch norm whose work the convolution before it does."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class FoldedConv(nn.Conv2d):
    """A convolution that scales its weights by the next frozen norm, which saves two passes over its output."""

    def __init__(self, plain: Any, norm: FoldedNorm) -> None:
        geometry = (plain.kernel_size, plain.stride, plain.padding, plain.dilation, plain.groups)
        super().__init__(plain.in_channels, plain.out_channels, *geometry, bias=False)
        self.weight = plain.weight
        self.norm = (norm,)  # In a tuple, to keep it out of this module's state dict.

    def folded(self) -> tuple[Tensor, Tensor]:
        (norm,) = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        return self.weight * scale[:, None, None, None], norm.bias - norm.running_mean * scale

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, *self.folded(), self.stride, self.padding, self.dilation, self.groups)


def freeze_norms(module: nn.Module, fold: bool) -> None:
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


def register_attention(name: str, attend: Callable[..., tuple[Tensor, Tensor | None]]) -> None:
    """Offer `attend` to transformers' vision transformers under `name`."""

    def adapter(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float = 0.0, **_: Any
    ) -> tuple[Tensor, None]:
        return attend(query, key, value, mask, dropout)[0].transpose(1, 2), None

    AttentionInterface.register(name, adapter)


def frame_stride(backbone: Mapping[str, Any]) -> int:
    """What the frame's sides must be multiples of, for a backbone with this config."""
    patch = backbone.get("patch_size")
    return patch * backbone.get("num_windows", 1) if isinstance(patch, int) and patch >= 8 else 32


def scale_size(size: Sequence[int], scale: float, stride: int) -> tuple[int, int]:
    height, width = (max(2, round(side * scale / stride)) * stride for side in size)
    return height, width


def is_dino(config: Any) -> bool:
    return config.model_type.startswith("dinov2")


def build_backbone(config: Any, attention: str) -> Any:
    # Only in a plain ResNet is it certain that a norm declared after a convolution also runs straight after it.
    timm_name = str(getattr(config, "backbone", "")).split(".")[0]
    backbone = AutoBackbone.from_config(config)
    freeze_norms(backbone, fold=config.model_type == "resnet" or timm_name.removeprefix("resnet").isdigit())
    if is_dino(config):
        backbone.set_attn_implementation(attention)
    return backbone


def frame_features(maps: Sequence[Tensor]) -> Tensor:
    """(batch, features): each map's mean at unit length. The margins are left out, where a scope's picture is black."""
    means = []
    for values in maps:
        rows, columns = values.shape[2:]
        middle = values[:, :, rows // 6 : rows - rows // 6, columns // 4 : columns - columns // 4]
        means.append(functional.normalize(middle.float().mean((2, 3)), dim=1))
    return torch.cat(means, 1)


class Frozen(NamedTuple):
    """What the first blocks of a DINOv2 backbone make of some frames. Training can compute it once and keep it."""

    states: Tensor  # (batch, kept depths, tokens, width)
    depth: int
    size: tuple[int, int]  # Of the frames.


def _kept_depths(backbone: Any, depth: int) -> list[int]:
    return [*(index for index in backbone.out_indices if index < depth), depth]


def run_frozen_blocks(backbone: Any, pixel_values: Tensor, depth: int) -> Tensor:
    states = [backbone.embeddings(pixel_values)]
    for block in backbone.encoder.layer[:depth]:
        states.append(block(states[-1]))
    return torch.stack([states[index] for index in _kept_depths(backbone, depth)], 1)


def run_remaining_blocks(backbone: Any, frozen: Frozen) -> list[Tensor]:
    """The feature maps that the whole backbone would have given."""
    states = dict(zip(_kept_depths(backbone, frozen.depth), frozen.states.unbind(1), strict=True))
    for depth, block in enumerate(backbone.encoder.layer[frozen.depth :], frozen.depth):
        states[depth + 1] = block(states[depth])
    rows, columns = (side // backbone.config.patch_size for side in frozen.size)
    patches = (backbone.layernorm(states[index])[:, -rows * columns :] for index in backbone.out_indices)
    return [tokens.unflatten(1, (rows, columns)).permute(0, 3, 1, 2) for tokens in patches]
