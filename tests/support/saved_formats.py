"""Restores the fixtures in `tests/formats`. Weights are not stored: they are generated from names and shapes."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


def generate_format_1_tensor(name, shape):
    values = np.sin(zlib.crc32(name.encode()) % 100 + np.arange(np.prod(shape)) ** 2 % 97)
    is_scale = name.endswith(("running_var", "scale", "norm.weight"))
    return (0.1 * values + is_scale).reshape(shape)


def generate_format_2_tensor(name, shape):
    """`RandomState` has a frozen stream, so the values do not depend on the version of NumPy."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return values / np.sqrt(np.prod(shape[1:]))
    is_scale = name.endswith(("weight", "lambda1", "scale", "running_var"))
    return 0.1 * values + is_scale


def write_weights(directory, generate_tensor):
    """Write `model.safetensors` beside each `tensors.json` under `directory`."""
    for path in directory.rglob("tensors.json"):
        shapes = json.loads(path.read_text())
        tensors = {name: np.asarray(generate_tensor(name, shape), np.float32) for name, shape in shapes.items()}
        save_file(tensors, path.with_name("model.safetensors"), metadata={"format": "pt"})


def restore_format_1(name, directory):
    """Copy the fixture `name` to `directory`, with weights. Returns `directory`."""
    shutil.copytree(FORMATS_DIRECTORY / "1" / name, directory)
    write_weights(directory, generate_format_1_tensor)
    return directory


def restore_format_2(name, directory):
    """Copy the fixture `name` to `directory`, with weights. Returns `directory`."""
    shutil.copytree(FORMATS_DIRECTORY / "2" / name, directory)
    write_weights(directory, generate_format_2_tensor)
    return directory


def summarize_detections(detections):
    """The labels, scores, relative boxes and relative mask areas of the ten best detections."""
    height, width = detections.image.shape[:2]
    return {
        "labels": detections.labels[:10].tolist(),
        "scores": detections.scores[:10].tolist(),
        "boxes": (detections.boxes[:10] / [width, height, width, height]).ravel().tolist(),
        "mask_areas": [float(mask.mean()) for mask in detections.masks[:10]],
    }


def make_format_1_image():
    return (np.arange(60 * 100 * 3) ** 2 % 251).astype(np.uint8).reshape(60, 100, 3)


def make_probe_image():
    rows, columns = np.mgrid[:60, :100]
    channels = [np.sin(rows / 9 + phase) * np.cos(columns / 13 - phase) for phase in (0, 1, 2)]
    return (127 + 120 * np.stack(channels, -1)).astype(np.uint8)
