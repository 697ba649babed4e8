"""The resizing and normalization of a checkpoint's image processor, without its per-call overhead."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from spatialcontext.structures.boxes import Array

CPU = torch.device("cpu")


def resize_image(image: Array, size: tuple[int, int], mode: str = "bilinear", device: torch.device = CPU) -> Tensor:
    """Resize a (height, width, 3) uint8 `image` to (3, *size) uint8 on `device`, as the image processor does."""
    pixels = torch.from_numpy(image).to(device, non_blocking=True).permute(2, 0, 1)[None]
    if pixels.is_cpu:  # Only the CPU has a kernel for uint8.
        return functional.interpolate(pixels, size, mode=mode, antialias=True)[0]
    return functional.interpolate(pixels.float(), size, mode=mode, antialias=True)[0].round().clamp(0, 255).byte()


class Preprocessor:
    """Maps a (height, width, 3) uint8 image to (1, 3, *size) float32 `pixel_values`.

    Args:
        processor_config: The JSON config of the checkpoint's image processor.
        mode: The interpolation mode.
        device: Where the image is resized and normalized.
    """

    def __init__(self, processor_config: Mapping[str, Any], mode: str = "bilinear", device: torch.device = CPU) -> None:
        self.size = (processor_config["size"]["height"], processor_config["size"]["width"])
        self.mode = mode
        self.device = device
        mean = torch.tensor(processor_config["image_mean"])[:, None, None]
        std = torch.tensor(processor_config["image_std"])[:, None, None]
        self.scale = (1 / (255 * std)).to(device)
        self.shift = (-mean / std).to(device)

    def normalize(self, image: Tensor) -> Tensor:
        """Convert a (3, height, width) uint8 `image` to (1, 3, height, width) float32."""
        return image.float().mul_(self.scale).add_(self.shift)[None]

    def __call__(self, image: Array) -> Tensor:
        return self.normalize(resize_image(image, self.size, self.mode, self.device))
