"""Save an EoMT whose encoder has DINOv2's weights, as a baseline from the same initial weights as the detector."""

import math
import re
from pathlib import Path

import torch
import transformers as tf
import tyro
from torch.nn import functional

from spatialcontext.pretrained import fetch_checkpoint


def _copy_block(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Both have the same layers, under names that differ between the models and the releases of transformers."""
    roles = ("query|q_proj", "key|k_proj", "value|v_proj", "dense|o_proj|out_proj", "fc1", "fc2", "norm1", "norm2")
    for role in (*roles, "layer_scale1", "layer_scale2"):
        source_layer, target_layer = (
            next(layer for name, layer in block.named_modules() if re.search(f"({role})$", name))
            for block in (source, target)
        )
        target_layer.load_state_dict(source_layer.state_dict())


@torch.no_grad()
def main(out: Path, backbone: str = "facebook/dinov2-small", size: int = 294, queries: int = 20) -> None:
    """Write the checkpoint to `out`.

    Args:
        size: The side of the square input. The default has as many patches as a frame of 224x392.
        queries: The number of queries. The paper's 100 to 200 are for scenes with far more objects.
    """
    torch.manual_seed(0)
    dino = tf.Dinov2Model.from_pretrained(fetch_checkpoint(backbone))
    shared_names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size", "mlp_ratio")
    config = tf.EomtConfig(
        **{name: getattr(dino.config, name) for name in shared_names},
        image_size=size,
        num_queries=queries,
        num_blocks=3,
        num_register_tokens=0,
        num_upscale_blocks=1,
        train_num_points=3136,
    )
    model = tf.EomtForUniversalSegmentation(config)
    for source, target in zip(dino.encoder.layer, model.layers, strict=True):
        _copy_block(source, target)
    model.layernorm.load_state_dict(dino.layernorm.state_dict())
    model.embeddings.patch_embeddings.load_state_dict(dino.embeddings.patch_embeddings.state_dict())
    positions = dino.embeddings.position_embeddings[0]
    model.embeddings.cls_token.copy_(dino.embeddings.cls_token + positions[0])
    grid = positions[1:].T.unflatten(1, (math.isqrt(len(positions) - 1), -1))
    resized = functional.interpolate(grid[None], model.grid_size, mode="bicubic")[0]
    model.embeddings.position_embeddings.weight.copy_(resized.flatten(1).T)
    model.save_pretrained(out)


if __name__ == "__main__":
    tyro.cli(main)
