"""timm checkpoints as backbones: a directory in timm's Hub layout, or a file with a bare state dict."""

import math
import re
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import Eva, VisionTransformer
from torch import Tensor

from spatialcontext.errors import CheckpointError, summarize_error
from spatialcontext.files import read_json

StateDict = dict[str, Tensor]
_HEAD = re.compile(r"(head|head_dist|fc|fc_norm|classifier|attn_pool)\.|mask_token|.*num_batches_tracked")
_ARCHITECTURE_HINT = "Name it with --overrides 'timm_architecture=\"NAME\"'."


def read_timm_weights(path: Path) -> StateDict:
    """Read the weights file `path`, or the one in that directory, without the classification head."""
    if path.is_dir():
        files = [*path.glob("model.safetensors"), *path.glob("pytorch_model.bin")]
        if not files:
            raise CheckpointError(f"{path} has no model.safetensors or pytorch_model.bin.")
        path = files[0]
    try:
        weights = timm.models.load_state_dict(str(path), weights_only=True)
        return {key: value for key, value in weights.items() if not _HEAD.match(key)}
    except Exception as error:  # Whatever the unpickler or safetensors raises.
        raise CheckpointError(f"{path} is not a readable state dict ({summarize_error(error)}).") from None


def _build_empty_model(architecture: str, **arguments: Any) -> Any:
    with torch.device("meta"):
        return timm.create_model(architecture, **arguments)


def _get_shapes(weights: StateDict) -> dict[str, tuple[int, ...]]:
    """Return the shapes that identify an architecture. The length of `pos_embed` depends on the training size."""
    return {
        key: tuple(value.shape[-1:] if key == "pos_embed" else value.shape)
        for key, value in weights.items()
        if not _HEAD.match(key)
    }


def infer_architecture(weights: StateDict, path: Path) -> str:
    """Return the one timm ViT, ResNet or ConvNeXt whose tensors have the names and shapes of `weights`."""
    patterns = ["resnet[0-9]*", "convnext*"]
    if (projection := weights.get("patch_embed.proj.weight")) is not None:
        patterns = [f"vit_*patch{projection.shape[-1]}_*"]
    shapes = _get_shapes(weights)
    names = [
        name for name in timm.list_models(patterns) if _get_shapes(_build_empty_model(name).state_dict()) == shapes
    ]
    # Variants that differ only in their training size are the same architecture.
    families = {re.sub(r"_\d{3,4}$", "", name): name for name in reversed(names)}
    if len(families) != 1:
        candidates = " and ".join(sorted(families.values())) or "no ViT, ResNet or ConvNeXt of timm"
        raise CheckpointError(f"The tensors in {path} match {candidates}. {_ARCHITECTURE_HINT}")
    return next(iter(families.values()))


def read_timm_config(path: Path, architecture: str | None) -> dict[str, Any]:
    """Return the fields of the `TimmBackboneConfig` for the timm checkpoint at `path`.

    They include `pretrained_cfg`, with timm's `mean`, `std` and `license`. `architecture` overrides the checkpoint's.
    """
    weights = read_timm_weights(path)
    stored = read_json(path / "config.json") if path.is_dir() else {}
    architecture = architecture or stored.get("architecture") or infer_architecture(weights, path)
    if not timm.is_model(architecture):
        raise CheckpointError(f"timm {timm.__version__} has no architecture {architecture!r}. {_ARCHITECTURE_HINT}")
    arguments = stored.get("model_args", {})
    model = _build_empty_model(architecture, **arguments)
    # A bare state dict is not the architecture's default checkpoint, so it does not inherit that one's license.
    metadata = stored.get("pretrained_cfg") or {key: model.pretrained_cfg[key] for key in ("mean", "std")}
    config = {"model_type": "timm_backbone", "backbone": architecture, "pretrained_cfg": metadata}
    if not isinstance(model, VisionTransformer | Eva):
        stage_count = len(model.feature_info)
        # Plain ResNets get the detector's own frozen norms, which are folded into the convolutions.
        is_resnet = bool(re.fullmatch(r"resnet\d+", architecture.split(".")[0]))
        return config | {"out_indices": [stage_count - 2, stage_count - 1], "freeze_batch_norm_2d": not is_resnet}
    patch_size = model.patch_embed.patch_size[0]
    if "pos_embed" in weights:
        arguments = arguments | {"img_size": math.isqrt(weights["pos_embed"].shape[1]) * patch_size}
    depth = len(model.blocks)
    return config | {
        "out_indices": sorted({depth * 2 // 3, depth}),
        "patch_size": patch_size,
        "hidden_size": model.embed_dim,
        "model_args": arguments,
    }


def load_timm_weights(backbone: torch.nn.Module, path: Path) -> None:
    """Load the timm checkpoint at `path` into the detector's `backbone`, which must get every tensor."""
    # timm's feature extractor flattens `stages.0` to `stages_0`.
    weights = {key.replace("_", "."): value for key, value in read_timm_weights(path).items()}
    for key, tensor in backbone.state_dict().items():
        timm_key = key.partition(".")[2]
        if _HEAD.match(timm_key):
            continue
        value = weights.get(timm_key.replace("_", "."))
        if value is None or value.shape != tensor.shape:
            raise CheckpointError(f"{path} has no tensor {timm_key} of shape {tuple(tensor.shape)}.")
        tensor.copy_(value)
