"""The `Backend` interface through which every predictor runs its network, for PyTorch and for ONNX Runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from spatialcontext.errors import ResourceError
from spatialcontext.hardware import get_compute_dtype
from spatialcontext.structures.boxes import Array

ONNX_FILE = "model.onnx"
CPU_BATCH_SIZE = 4  # Enough to amortize the heads' many small operations, and to give each core a frame.
GPU_BATCH_SIZE = 16
_CUDA_PROVIDER = "CUDAExecutionProvider"

type Inputs = dict[str, Tensor]  # By ONNX input name. The first dimension is the batch.
type Outputs = dict[str, Array]  # float32 arrays on the host, by ONNX output name.


@dataclass(frozen=True)
class RuntimeConfig:
    """The device and precision of a predictor."""

    device: torch.device
    force_float32: bool = False  # Disables bfloat16, int8 and OpenVINO.
    is_device_explicit: bool = False  # An export runs on a GPU only if the user requested one.

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.force_float32 else get_compute_dtype(self.device)


class Backend(Protocol):
    """One network, as a function from a batch of named tensors to named arrays."""

    device: torch.device  # Where it takes its inputs without a copy.
    precision: str  # For log messages, such as "int8 and float32".

    def __call__(self, inputs: Inputs) -> Outputs: ...


def copy_to_host(tensors: Sequence[Tensor]) -> list[Array]:
    """Convert `tensors` of one dtype and device to arrays. All share one transfer, since each synchronizes the host."""
    if not tensors or tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    values = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = values.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]


class TorchBackend:
    """Runs a `module` that is already on `runtime.device`, and whose `forward` returns a dictionary of tensors."""

    def __init__(self, module: nn.Module, runtime: RuntimeConfig, has_int8_backbone: bool = False) -> None:
        self.module = module
        self.device = runtime.device
        dtype_name = str(runtime.dtype).removeprefix("torch.")
        self.precision = f"int8 and {dtype_name}" if has_int8_backbone else dtype_name

    @torch.inference_mode()
    def __call__(self, inputs: Inputs) -> Outputs:
        outputs = self.module(**{name: tensor.to(self.device, non_blocking=True) for name, tensor in inputs.items()})
        return dict(zip(outputs, copy_to_host([tensor.float() for tensor in outputs.values()]), strict=True))


class OnnxBackend:
    """Runs the export in `directory` with ONNX Runtime, one frame at a time, as its graph requires."""

    device = torch.device("cpu")

    def __init__(self, directory: Path, runtime: RuntimeConfig) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise ResourceError(
                f"The export {directory} needs ONNX Runtime. Install this package with its `export` extra."
            ) from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 3  # Errors only.
        providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
        if runtime.device.type == "cuda" and runtime.is_device_explicit:
            if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
                raise ResourceError(
                    f"To run an export on --device {runtime.device}, replace onnxruntime with onnxruntime-gpu."
                )
            providers.insert(0, (_CUDA_PROVIDER, {"device_id": runtime.device.index or 0}))
        self.session = onnxruntime.InferenceSession(directory / ONNX_FILE, options, providers=providers)
        device_name = "GPU" if _CUDA_PROVIDER in self.session.get_providers() else "CPU"
        self.precision = f"float32, with ONNX Runtime on the {device_name}"

    def __call__(self, inputs: Inputs) -> Outputs:
        arrays = {node.name: np.ascontiguousarray(inputs[node.name]) for node in self.session.get_inputs()}
        samples = zip(*(array[:, None] for array in arrays.values()), strict=True)
        results = [self.session.run(None, dict(zip(arrays, sample, strict=True))) for sample in samples]
        output_names = [node.name for node in self.session.get_outputs()]
        return dict(zip(output_names, map(np.concatenate, zip(*results, strict=True)), strict=True))


def run_batch(backend: Backend, samples: Sequence[Inputs]) -> list[Outputs]:
    """Run `samples`, each of batch size 1, as one batch. Return the outputs of each, with batch size 1."""
    if not samples:
        return []
    outputs = backend({name: torch.cat([sample[name] for sample in samples]) for name in samples[0]})
    return [{name: array[index : index + 1] for name, array in outputs.items()} for index in range(len(samples))]


def is_export(directory: Path) -> bool:
    return (directory / ONNX_FILE).exists()


def load_backend(
    directory: Path, runtime: RuntimeConfig, load_torch_backend: Callable[[Path, RuntimeConfig], TorchBackend]
) -> Backend:
    """Load the export in `directory`, or else its checkpoint with `load_torch_backend`."""
    return OnnxBackend(directory, runtime) if is_export(directory) else load_torch_backend(directory, runtime)
