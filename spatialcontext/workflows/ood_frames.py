"""Find the out-of-distribution frames, such as faces, that a gallery or an audit must blur."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from spatialcontext.data.dataset import Frame
from spatialcontext.files import read_json
from spatialcontext.runs.directory import Run
from spatialcontext.structures.images import load_rgb


class _Checkpoint(NamedTuple):
    path: Path
    held_out_videos: Collection[str]


def _has_ood_filter(checkpoint: Path) -> bool:
    """Return whether `checkpoint`, or its detector subdirectory, has weights and an out-of-distribution filter."""
    config_paths = [*checkpoint.glob("config.json"), *checkpoint.glob("*/config.json")]
    has_weights = any(checkpoint.glob("model*.safetensors"))
    return has_weights and any(read_json(path).get("familiar") for path in config_paths)


def _list_runs(source: Path) -> list[Run]:
    """Return the run of `source`, then the other runs of its study: a baseline has no filter of its own."""
    directory = (source.parent if source.is_file() else source).resolve()
    is_in_study = (directory.parent.parent / "study.json").is_file()
    siblings = sorted(directory.parent.iterdir()) if is_in_study else []
    return [run for run in map(Run, dict.fromkeys([directory, *siblings])) if run.exists]


def _list_filter_checkpoints(sources: Sequence[Path]) -> list[_Checkpoint]:
    runs = {run.path: run for source in sources for run in _list_runs(source)}
    return [
        _Checkpoint(path, run.folds[split_id] if isinstance(split_id, int) else ())
        for run in runs.values()
        for split_id, path in run.checkpoints.items()
        if _has_ood_filter(path)
    ]


def _run_ood_filter(checkpoint: Path, frames: Sequence[Frame]) -> set[Frame]:
    """Return the `frames` that `checkpoint` rejects. It runs on the CPU in float32, which needs no compilation."""
    from spatialcontext.inference.loading import load_predictor

    predictor = load_predictor(checkpoint, exact=True, views=False, device="cpu")
    return {frame for frame in frames if predictor.rejects_image(load_rgb(frame.image))}


def _is_same_file(first_name: str, second_name: str) -> bool:
    """Return whether one relative path ends with the other. They may be relative to different directories."""
    reversed_parts = (reversed(PurePosixPath(name).parts) for name in (first_name, second_name))
    return all(first == second for first, second in zip(*reversed_parts, strict=False))


def _read_recorded_ood_frames(source: Path, frames: Collection[Frame]) -> set[Frame]:
    """Return the `frames` in the `foreign.json` that `predict` wrote in or beside `source`."""
    path = (source.parent if source.is_file() else source) / "foreign.json"
    names = read_json(path) if path.is_file() else []
    return {frame for frame in frames if any(_is_same_file(frame.name, name) for name in names)}


def find_ood_frames(sources: Sequence[Path], frames: Collection[Frame]) -> set[Frame]:
    """Return the `frames` that the models behind `sources` (runs or results files) reject as out of distribution.

    Each frame goes through one checkpoint: the first with a filter that held out its video, else the first with a
    filter. Every frame must have an image.
    """
    ood_frames = {frame for source in sources for frame in _read_recorded_ood_frames(source, frames)}
    checkpoints = _list_filter_checkpoints(sources)
    if not checkpoints:
        return ood_frames
    frames_by_checkpoint = defaultdict(list)
    for frame in frames:
        held_out = (checkpoint for checkpoint in checkpoints if frame.video in checkpoint.held_out_videos)
        frames_by_checkpoint[next(held_out, checkpoints[0]).path].append(frame)
    for path, assigned_frames in frames_by_checkpoint.items():
        ood_frames |= _run_ood_filter(path, assigned_frames)
    return ood_frames
