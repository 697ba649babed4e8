"""Selection of the device and the precision."""

import shutil
from functools import cache
from pathlib import Path

import torch

from spatialcontext.console import logger
from spatialcontext.errors import OptionError, ResourceError, summarize_error

_GPU_HINT = "Install a build of torch for this GPU and driver: see GPUs in the README."


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` has native instructions for it, else float32. float16 overflows in these models."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """Return an autocast context, which is active only if `device` computes in bfloat16."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and get_compute_dtype(device) == torch.bfloat16)


def _has_nvidia_gpu() -> bool:
    return any(Path("/proc/driver/nvidia/gpus").glob("*")) or shutil.which("nvidia-smi") is not None


@cache
def _diagnose_cuda() -> str | None:
    """Return the reason why torch cannot use a GPU, or None if it can."""
    if torch.version.cuda is None and torch.version.hip is None:
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return f"torch {torch.__version__} detects no GPU, or needs a driver for CUDA {torch.version.cuda}"
    try:  # `is_available` is also true for a GPU for which this build has no kernels.
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot run on this GPU: {summarize_error(error)}"
    return None


def select_device(name: str | None = None) -> torch.device:
    """Return the device `cpu`, `cuda`, `cuda:N` or `mps`. Without `name`, return a usable CUDA GPU, or else the CPU."""
    if name is None:
        return torch.device("cpu" if _diagnose_cuda() else "cuda")
    if name.lower() == "mps":
        if not torch.backends.mps.is_available():
            raise ResourceError("--device mps cannot be used: it needs macOS, with a build of torch for Apple silicon.")
        return torch.device("mps")
    device_type, _, index = name.lower().partition(":")
    if device_type not in ("cpu", "cuda") or (index and not index.isdecimal()):
        raise OptionError(f"--device must be cpu, cuda, cuda:N or mps, not {name!r}.")
    if device_type == "cpu":
        return torch.device("cpu")
    if reason := _diagnose_cuda():
        raise ResourceError(f"--device {name} cannot be used: {reason}. {_GPU_HINT}")
    if int(index or 0) >= torch.cuda.device_count():
        raise ResourceError(
            f"--device {name} does not exist: there are {torch.cuda.device_count()} GPU(s), numbered from 0."
        )
    return torch.device(name.lower())


def describe_device(device: torch.device) -> str:
    """Return the name of the GPU, or the number of CPU threads."""
    if device.type == "mps":
        return "Apple GPU (MPS)"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} thread(s)"


def log_device(device: torch.device, requested_device: str | None, precision: str | None = None) -> None:
    """Log the device and the precision. Warn if the default is the CPU although there is an NVIDIA GPU."""
    logger.info(
        f"Device: {describe_device(device)}, in {precision or str(get_compute_dtype(device)).removeprefix('torch.')}."
    )
    if requested_device is None and device.type == "cpu" and _diagnose_cuda() and _has_nvidia_gpu():
        logger.warning(f"An NVIDIA GPU is present but unused, because {_diagnose_cuda()}. {_GPU_HINT}")
