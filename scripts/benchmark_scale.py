"""Time each subcommand and its Python call, with peak memory, on small and large synthetic inputs.

The models are tiny and random, so the timings cover everything except the network.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from PIL import Image

from spatialcontext.visualization.tables import Table

CLASS_COUNT = 20
VIDEO_COUNT = 50
SMALL_SIZE = (160, 90)
LARGE_SIZE = (1920, 1080)
_SAVE_MODELS_SOURCE = """
import transformers as tf
sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
vocabulary = {token: index for index, token in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] the is in top left".split())}
for component in (tf.Dinov2Model(tf.Dinov2Config(**sizes, image_size=56)), tf.BitImageProcessor()):
    component.save_pretrained("vision")
for component in (tf.BertModel(tf.BertConfig(**sizes, vocab_size=10)), tf.BertTokenizer(vocab=vocabulary)):
    component.save_pretrained("text")
"""
_TIME_CALL_SOURCE = """
import time
from spatialcontext import {} as function
start_time = time.perf_counter()
function(*{}, **{})
print("\\n", time.perf_counter() - start_time)
"""


class Command(NamedTuple):
    name: str
    arguments: list[str]
    options: dict[str, Any]


class ProcessResult(NamedTuple):
    seconds: float
    peak_megabytes: float
    last_line: str


_TRAINING = {"folds": "folds.json", "max_steps": 20, "size": (56, 98)}
_DETECTOR = _TRAINING | {"init": "../vision", "recipe": "quick", "overrides": ("outliner=null",)}
_STUDENT = {"init": "../vision", "max_steps": 20, "size": (56, 98), "fold": 0, "other_cases": True}
_CLASSIFIER = _TRAINING | {"image_encoder": "../vision", "text_encoder": "../text"}
_DETECTOR_STUDY = _DETECTOR | {"only_folds": (0,), "systems": ("gsp", "dab-detr")}
_CLASSIFIER_STUDY = _CLASSIFIER | {"only_folds": (0,), "systems": ("spatialcontext", "image-only")}
DATASET_COMMANDS = [
    Command("inspect", ["coco.json"], {}),
    Command("evaluate", ["coco.json", "a.json"], {}),
    Command("compare", ["a.json", "b.json"], {"data": "coco.json", "folds": "folds.json"}),
    Command("folds", ["coco.json"], {"folds": "folds.json", "out": "folds"}),
    Command("train detector", ["coco.json"], _DETECTOR | {"fold": 0, "out": "detector"}),
    Command("audit", ["detector"], {"out": "audit"}),
    Command("train classifier", ["coco.json"], _CLASSIFIER | {"fold": 0, "out": "classifier"}),
    Command("study detector", ["coco.json"], _DETECTOR_STUDY | {"out": "detectors"}),
    Command("study classifier", ["coco.json"], _CLASSIFIER_STUDY | {"out": "classifiers"}),
]
MODEL_COMMANDS = [
    Command("predict", ["detector", "images"], {"out": "predicted"}),
    Command("export", ["detector"], {"out": "exported"}),
]


def write_dataset(directory: Path, frame_count: int, size: tuple[int, int]) -> None:
    """Write COCO annotations with two boxes in each frame, and two results files with five noisy copies of each."""
    rng = np.random.default_rng(0)
    images = []
    annotations: list[dict[str, Any]] = []
    (directory / "images").mkdir(parents=True)
    for index in range(frame_count):
        name = f"images/{index}.jpg"
        Image.fromarray(rng.integers(0, 255, (9, 16, 3), np.uint8)).resize(size).save(directory / name)
        image = {"id": index, "file_name": name, "video_id": index % VIDEO_COUNT, "width": size[0], "height": size[1]}
        images.append(image)
        for label, side in ((0, 0.5), (int(rng.integers(1, CLASS_COUNT)), 0.15)):
            box = (np.array([*rng.uniform(0, 0.5, 2), side, side]) * (size * 2)).round(1).tolist()
            annotations.append({"id": len(annotations), "image_id": index, "category_id": label, "bbox": box})
    categories = [{"id": label, "name": f"class {label}"} for label in range(CLASS_COUNT)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "coco.json").write_text(json.dumps(coco))
    (directory / "folds.json").write_text(json.dumps({fold: list(range(fold, VIDEO_COUNT, 5)) for fold in range(5)}))
    for name in ("a.json", "b.json"):
        factors = rng.uniform(0.7, 1.3, (5 * len(annotations), 4))
        results = [
            annotation | {"bbox": (annotation["bbox"] * factor).round(1).tolist(), "score": rng.random()}
            for annotation, factor in zip(annotations * 5, factors, strict=True)
        ]
        (directory / name).write_text(json.dumps(results))


def write_video(path: Path, frame_count: int, frame_rate: float, size: tuple[int, int]) -> None:
    # Imported in the child process, to keep the parent's memory low.
    from spatialcontext.data.phantom import generate_phantom_frames
    from spatialcontext.video.encoding import VideoWriter

    width, height = size
    scenes = generate_phantom_frames(1 + frame_count // 100, (width + 100, height))
    writer = VideoWriter(path, scenes[0][:, :width], frame_rate)
    for index in range(frame_count):
        scene = scenes[index // 100]
        left = index % 100
        writer.write(scene[:, left : left + width].copy(), index / frame_rate)
    writer.close()


def run_python(directory: Path, *arguments: str) -> ProcessResult:
    """Run a Python process in `directory`, and exit if it fails."""
    start_time = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=directory, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        output = log.read()
    if status:
        sys.exit(f"{' '.join(arguments)} failed:\n{output[-2000:]}")
    return ProcessResult(time.perf_counter() - start_time, usage.ru_maxrss / 1024, output.splitlines()[-1])


def time_command(directory: Path, command: Command) -> list[str]:
    """Return the seconds of the command, those of its Python call without imports, and the command's peak megabytes."""
    name, arguments, options = command
    argv = [*name.split(), *arguments]
    for key, value in options.items():
        values = () if value is True else value if isinstance(value, tuple) else [value]
        argv += ["--" + key.replace("_", "-"), *map(str, values)]
    command_result = run_python(directory, "-m", "spatialcontext", *argv)
    function_name = "export_folds" if name == "folds" else name.replace(" ", "_")
    call_options = options | ({"out": options["out"] + "-call"} if "out" in options else {})
    call_result = run_python(directory, "-c", _TIME_CALL_SOURCE.format(function_name, arguments, call_options))
    call_seconds = float(call_result.last_line)
    return [f"{command_result.seconds:.1f}", f"{call_seconds:.1f}", f"{command_result.peak_megabytes:.0f}"]


def call_in_child_process(function: Callable[..., None], *arguments: Any) -> None:
    """Keep this process's peak memory low, because the timed processes inherit it."""
    if not (child_id := os.fork()):
        function(*arguments)
        os._exit(0)
    os.waitpid(child_id, 0)


def main(frames: tuple[int, ...] = (25000,), minutes: tuple[int, ...] = (1, 60), only: tuple[str, ...] = ()) -> None:
    """Print a table. 200 frames and 10 seconds of 1080p are always timed too.

    Args:
        frames: The sizes of the datasets, in 160x90 frames with 20 classes.
        minutes: The durations of the 640x360 videos, at one frame per second.
        only: The commands to time. Those that take a model need `train detector`. Default: all.
    """
    rows = []

    def add_row(directory: Path, description: str, command: Command) -> None:
        if not only or command.name in only:
            rows.append([command.name, description, *time_command(directory, command)])
            print(*rows[-1], file=sys.stderr)

    with tempfile.TemporaryDirectory() as root:
        subprocess.run([sys.executable, "-c", _SAVE_MODELS_SOURCE], cwd=root, check=True, capture_output=True)
        for frame_count, size in [*((count, SMALL_SIZE) for count in frames), (200, LARGE_SIZE)]:
            directory = Path(root) / f"{frame_count}x{size[0]}"
            call_in_child_process(write_dataset, directory, frame_count, size)
            for command in DATASET_COMMANDS + (MODEL_COMMANDS if size == LARGE_SIZE else []):
                add_row(directory, f"{frame_count} frames of {size[0]}x{size[1]}", command)
        videos = [(250, 25, LARGE_SIZE), *((60 * duration, 1, (640, 360)) for duration in minutes)]
        for frame_count, frame_rate, size in videos:
            video = f"{frame_count}.mp4"
            call_in_child_process(write_video, directory / video, frame_count, frame_rate, size)
            description = f"{frame_count / frame_rate:.0f} s of {size[0]}x{size[1]} video at {frame_rate} fps"
            add_row(directory, description, Command("predict", ["detector", video], {"out": f"video{frame_count}"}))
            for count in (20, 200, 2000) if frame_count > 2000 else (20,):
                options = {"count": count, "out": f"picked{frame_count}-{count}"}
                add_row(directory, f"{description}, {count} frames", Command("pick", [video], options))
            student_options = _STUDENT | {"out": f"student{frame_count}"}
            add_row(directory, description, Command("distill", ["detector", video], student_options))
    print(Table("", "", ["Command", "Input", "Command, s", "Python call, s", "Peak MB"], rows).to_markdown(str))


if __name__ == "__main__":
    tyro.cli(main)
