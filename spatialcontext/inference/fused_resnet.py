"""A timm ResNet as an OpenVINO graph, which fuses each convolution with the following addition and activation.

It is not quantized. In int8 the detector would be 1.5 times as fast, with an unmeasured effect on its accuracy.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BackboneOutput

from spatialcontext.inference.openvino_runtime import IS_SUPPORTED, CompiledGraph, Node, load_openvino
from spatialcontext.models.gsp.gsp_backbone import FoldedConv


def supports_backbone(backbone: Any) -> bool:
    """Return whether `backbone` is a standard bottleneck ResNet, as in DAB-DETR, and the CPU is x86."""
    name = str(getattr(backbone.config, "backbone", ""))
    return IS_SUPPORTED and bool(re.fullmatch(r"resnet(50|101|152)(\..*)?", name))


def _build_convolution(ops: Any, node: Node, layer: FoldedConv) -> Node:
    weight, bias = (tensor.contiguous().numpy() for tensor in layer.compute_folded_parameters())
    padding = list(layer.padding)
    node = ops.convolution(node, ops.constant(weight), list(layer.stride), padding, padding, list(layer.dilation))
    return ops.add(node, ops.constant(bias[None, :, None, None]))


def _build_bottleneck(ops: Any, node: Node, block: Any) -> Node:
    shortcut = node if block.downsample is None else _build_convolution(ops, node, block.downsample[0])
    node = ops.relu(_build_convolution(ops, node, block.conv1))
    node = ops.relu(_build_convolution(ops, node, block.conv2))
    return ops.relu(ops.add(_build_convolution(ops, node, block.conv3), shortcut))


class FusedResNet(nn.Module):
    """Replaces a float32 `backbone` for images of the height and width `size`. It returns only the last feature map."""

    @torch.no_grad()
    def __init__(self, backbone: Any, size: Sequence[int]) -> None:
        super().__init__()
        ops = load_openvino().opset13
        resnet = backbone._backbone
        pixels = ops.parameter([1, *size, 3], np.float32)
        node = ops.transpose(pixels, np.array([0, 3, 1, 2]))
        node = ops.relu(_build_convolution(ops, node, resnet.conv1))
        node = ops.max_pool(node, [2, 2], [1, 1], [1, 1], [1, 1], [3, 3]).output(0)
        for name, stage in resnet.named_children():
            for block in stage if name.startswith("layer") else ():
                node = _build_bottleneck(ops, node, block)
        self.graph = CompiledGraph(pixels, [ops.transpose(node, np.array([0, 2, 3, 1]))])

    def forward(self, pixel_values: Tensor) -> BackboneOutput:
        (feature_map,) = self.graph(pixel_values.permute(0, 2, 3, 1))
        return BackboneOutput((feature_map.permute(0, 3, 1, 2),))
