"""Post-training int8 quantization of a DINOv2 backbone, as an OpenVINO graph.

Naive quantization destroys DINOv2's features, since a few channels and tokens are a hundred times larger than the rest.
So each layer's input channels are rescaled, and its weights scaled inversely (SmoothQuant, Xiao et al., 2023). A layer
whose input still has extreme outliers stays in floating point. The graph is built directly from the weights, which
takes about a second.

NNCF on the exported model would serve any backbone, but measures worse. With NNCF 3.5 on an AVX2 core, its DINOv2-small
is as accurate, takes 2.2 times as long as this graph (and longer than float32), and needs 45 seconds to export and
calibrate. NNCF also sends telemetry by default.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BackboneOutput

from spatialcontext.inference.openvino_runtime import IS_SUPPORTED, CompiledGraph, Node, load_openvino

RANGES_FILE = "ranges.safetensors"
SMOOTHING_ALPHA = 0.7  # SmoothQuant's migration strength, from the activations to the weights.
MAX_OUTLIER_RATIO = 100  # Of peak to typical activation. Above it, 256 levels leave too few for typical values.
MIN_HIDDEN_SIZE = 256  # A narrower network spends most of its time outside the matrix products.
# The suffixes of the module names in `_BlockLayers`, which differ between supported releases of transformers.
_LAYER_PATTERNS = ("query|q_proj", "key|k_proj", "value|v_proj", "dense|o_proj", "fc1", "fc2")

# The minimum, maximum and mean absolute value of each linear layer's input, as (3, channel_count). The stored keys are
# "DEPTH.query", "DEPTH.output", "DEPTH.widen" (fc1) and "DEPTH.narrow" (fc2).
type ActivationRanges = dict[str, Tensor]


class _BlockLayers(NamedTuple):
    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    fc1: nn.Linear
    fc2: nn.Linear


def _find_block_layers(block: nn.Module) -> _BlockLayers:
    layers = {name: module for name, module in block.named_modules() if isinstance(module, nn.Linear)}
    names = (next(name for name in layers if re.search(f"({pattern})$", name)) for pattern in _LAYER_PATTERNS)
    return _BlockLayers(*(layers[name] for name in names))


def supports_backbone(backbone: Any) -> bool:
    """Return whether `backbone` is a standard DINOv2 that is wide enough to gain from int8, and the CPU is x86."""
    config = backbone.config
    if config.model_type not in ("dinov2", "dinov2_with_registers"):
        return False
    is_standard = config.qkv_bias and config.hidden_act == "gelu" and not config.use_swiglu_ffn
    return is_standard and config.hidden_size >= MIN_HIDDEN_SIZE and IS_SUPPORTED


@contextmanager
def record_activation_ranges(backbone: Any) -> Iterator[ActivationRanges]:
    """Yield ranges that every forward pass of `backbone` within the context extends."""
    ranges: ActivationRanges = {}

    def update_range(key: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        activations = inputs[0].flatten(0, -2).float()
        current = torch.stack((activations.amin(0), activations.amax(0), activations.abs().mean(0))).cpu()
        previous = ranges.get(key, current)
        ranges[key] = torch.cat((torch.minimum(current, previous)[:1], torch.maximum(current, previous)[1:]))

    with ExitStack() as hooks:
        for depth, block in enumerate(backbone.encoder.layer):
            layers = _find_block_layers(block)
            recorded = {"query": layers.query, "output": layers.output, "widen": layers.fc1, "narrow": layers.fc2}
            for name, layer in recorded.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(update_range, f"{depth}.{name}")))
        yield ranges


class _GraphBuilder:
    """Translates `backbone` into OpenVINO nodes. Hidden states have the shape (1, token_count, channel_count)."""

    def __init__(self, backbone: Any, ranges: ActivationRanges) -> None:
        self.ops = load_openvino().opset13
        self.backbone = backbone
        self.config = backbone.config
        self.ranges = ranges
        capabilities = torch.cpu.get_capabilities()
        self.has_vnni = bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))
        # Without VNNI, two products are added in 16 bits, which overflows unless the weights have only 7 bits.
        self.max_weight = 127 if self.has_vnni else 63

    def build_constant(self, values: Tensor | np.ndarray | float) -> Node:
        return self.ops.constant(torch.as_tensor(values, dtype=torch.float32).contiguous().numpy())

    def add_bias(self, node: Node, bias: Tensor) -> Node:
        return self.ops.add(node, self.build_constant(bias[None, None]))

    def build_layer_norm(self, node: Node, weight: Tensor, bias: Tensor) -> Node:
        node = self.ops.mvn(node, np.array([-1]), True, self.config.layer_norm_eps, "inside_sqrt")
        return self.add_bias(self.ops.multiply(node, self.build_constant(weight[None, None])), bias)

    def build_linear(
        self, node: Node, range_key: str, weight: Tensor, bias: Tensor, norm: nn.LayerNorm | None = None
    ) -> Node:
        """Build a linear layer, after `norm` if given, which then absorbs the smoothing scales."""
        ops = self.ops
        minima, maxima, mean_magnitudes = self.ranges[range_key]
        peaks = torch.maximum(-minima, maxima).clamp(min=1e-3)
        if norm is None and peaks.max() > MAX_OUTLIER_RATIO * peaks.median().clamp(max=10 * mean_magnitudes.mean()):
            return self.add_bias(ops.matmul(node, self.build_constant(weight), False, True), bias)

        scales = peaks**SMOOTHING_ALPHA / weight.abs().amax(0).clamp(min=1e-4) ** (1 - SMOOTHING_ALPHA)
        if norm is None:
            node = ops.multiply(node, self.build_constant(1 / scales[None, None]))
        else:
            node = self.build_layer_norm(node, norm.weight / scales, norm.bias / scales)
        lower_bound = min(float((minima / scales).min()), 0.0)
        step = max(float((maxima / scales).max()) - lower_bound, 1e-6) / 255
        lower_bound = round(lower_bound / step) * step  # 0 must be one of the levels.
        bounds = [self.build_constant(lower_bound), self.build_constant(lower_bound + 255 * step)]
        build_product = self.build_int8_matmul if self.has_vnni else self.build_int8_convolution
        return build_product(node, bounds, weight * scales, bias)

    def quantize_weight(self, weight: Tensor) -> Node:
        """Quantize symmetrically, with one step size for each output channel."""
        steps = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / self.max_weight
        integers = self.ops.constant((weight / steps).round().to(torch.int8).numpy())
        return self.ops.multiply(self.ops.convert(integers, np.float32), self.build_constant(steps))

    def build_int8_matmul(self, node: Node, bounds: Sequence[Node], weight: Tensor, bias: Tensor) -> Node:
        node = self.ops.fake_quantize(node, *bounds, *bounds, 256)
        return self.add_bias(self.ops.matmul(node, self.quantize_weight(weight), False, True), bias)

    def build_int8_convolution(self, node: Node, bounds: Sequence[Node], weight: Tensor, bias: Tensor) -> Node:
        """Without VNNI, OpenVINO's int8 matrix product is as slow as float32, and a 1x1 convolution twice as fast."""
        ops = self.ops
        node = ops.transpose(ops.unsqueeze(node, np.array([1])), np.array([0, 3, 1, 2]))
        node = ops.fake_quantize(node, *bounds, *bounds, 256)
        node = ops.convolution(node, self.quantize_weight(weight[..., None, None]), [1, 1], [0, 0], [0, 0], [1, 1])
        node = ops.add(node, self.build_constant(bias[None, :, None, None]))
        return ops.squeeze(ops.transpose(node, np.array([0, 2, 3, 1])), np.array([1]))

    def build_attention(self, qkv: Node) -> Node:
        ops = self.ops
        head_count = self.config.num_attention_heads
        head_shape = np.array([1, -1, head_count, self.config.hidden_size // head_count])
        axis_order = np.array([0, 2, 1, 3])
        projections = ops.split(qkv, 2, 3).outputs()
        heads = (ops.transpose(ops.reshape(projection, head_shape, False), axis_order) for projection in projections)
        attended = ops.transpose(ops.scaled_dot_product_attention(*heads), axis_order)
        return ops.reshape(attended, np.array([1, -1, self.config.hidden_size]), False)

    def build_block(self, states: Node, depth: int) -> Node:
        block = self.backbone.encoder.layer[depth]
        layers = _find_block_layers(block)

        def build_scaled_linear(node: Node, name: str, layer: nn.Linear, layer_scale: Tensor) -> Node:
            weight = layer.weight * layer_scale[:, None]
            return self.build_linear(node, f"{depth}.{name}", weight, layer.bias * layer_scale)

        qkv_weight = torch.cat([layer.weight for layer in layers[:3]])
        qkv_bias = torch.cat([layer.bias for layer in layers[:3]])
        node = self.build_attention(self.build_linear(states, f"{depth}.query", qkv_weight, qkv_bias, block.norm1))
        states = self.ops.add(states, build_scaled_linear(node, "output", layers.output, block.layer_scale1.lambda1))
        node = self.build_linear(states, f"{depth}.widen", layers.fc1.weight, layers.fc1.bias, block.norm2)
        node = self.ops.gelu(node, "erf")
        return self.ops.add(states, build_scaled_linear(node, "narrow", layers.fc2, block.layer_scale2.lambda1))

    def build_embeddings(self, patches: Node, size: Sequence[int]) -> Node:
        """The position embeddings, the bias and the prefix tokens are together the embedding of an all-zero image."""
        ops = self.ops
        offsets = self.backbone.embeddings(torch.zeros(1, 3, *size))
        weight = self.backbone.embeddings.patch_embeddings.projection.weight.flatten(1)
        prefix = np.zeros((1, offsets.shape[1] - patches.shape[1], offsets.shape[2]))
        projected = ops.matmul(patches, self.build_constant(weight), False, True)
        return ops.add(ops.concat([self.build_constant(prefix), projected], 1), self.build_constant(offsets))

    def compile_graph(self, size: Sequence[int]) -> CompiledGraph:
        """Compile for images of height and width `size`. The input is (1, patch_count, 3 * patch_size**2)."""
        patch_size = self.config.patch_size
        patch_count = (size[0] // patch_size) * (size[1] // patch_size)
        patches = self.ops.parameter([1, patch_count, 3 * patch_size**2], np.float32)
        states = [self.build_embeddings(patches, size)]
        for depth in range(max(self.backbone.out_indices)):
            states.append(self.build_block(states[-1], depth))
        norm = self.backbone.layernorm
        outputs = [self.build_layer_norm(states[index], norm.weight, norm.bias) for index in self.backbone.out_indices]
        return CompiledGraph(patches, outputs)


class Int8Backbone(nn.Module):
    """Replaces a float32 DINOv2 `backbone` for images of the height and width `size`."""

    @torch.no_grad()
    def __init__(self, backbone: Any, ranges: ActivationRanges, size: Sequence[int]) -> None:
        super().__init__()
        self.patch_size = backbone.config.patch_size
        self.graph = _GraphBuilder(backbone, ranges).compile_graph(size)

    def forward(self, pixel_values: Tensor) -> BackboneOutput:
        patches = pixel_values.unfold(2, self.patch_size, self.patch_size).unfold(3, self.patch_size, self.patch_size)
        rows, columns = patches.shape[2:4]
        hidden_states = self.graph(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        grids = (states[:, -rows * columns :].unflatten(1, (rows, columns)) for states in hidden_states)
        return BackboneOutput(tuple(grid.permute(0, 3, 1, 2) for grid in grids))
