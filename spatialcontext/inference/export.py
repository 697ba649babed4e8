"""`export`: convert a checkpoint to ONNX with its configs, and verify the result against PyTorch."""

import contextlib
import io
import logging
import shutil
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.special import expit

from spatialcontext.console import logger, silence_transformers
from spatialcontext.data.dataset import sample_evenly
from spatialcontext.data.formats.discovery import read_annotations
from spatialcontext.data.media_files import IMAGE_SUFFIXES, list_files
from spatialcontext.data.phantom import generate_phantom_frames
from spatialcontext.errors import CheckpointError, DataError, Refusal, ResourceError
from spatialcontext.files import populate_directory_atomically, read_json, validate_empty_directory, write_json
from spatialcontext.inference.backends import (
    ONNX_FILE,
    Inputs,
    OnnxBackend,
    Outputs,
    RuntimeConfig,
    TorchBackend,
    is_export,
)
from spatialcontext.inference.detector import MIN_SCORE, DetectionPredictor
from spatialcontext.inference.loading import SINGLE_PASS_OVERRIDES, resolve_model
from spatialcontext.inference.predictor import BasePredictor
from spatialcontext.pretrained import CONTEXT_DIRECTORY, PROCESSOR_CONFIG_FILES, TOKENIZER_FILES
from spatialcontext.runs.directory import Run
from spatialcontext.runs.records import SCORES_FILE
from spatialcontext.structures.boxes import Array, cxcywh_to_xyxy
from spatialcontext.structures.images import load_rgb
from spatialcontext.video.decoding import VideoSource

FORMAT_VERSION = 1
SAMPLE_FRAME_COUNT = 8
VIDEO_FRAME_STRIDE = 10
COMPARED_DETECTION_COUNT = 10
TOLERANCE = 0.01  # For scores, and for box corners and mask areas as fractions of the frame.
# A GPU's float32 convolutions use TF32, so they are no reference.
_REFERENCE_RUNTIME = RuntimeConfig(torch.device("cpu"), force_float32=True)
_COPIED_FILES = ("config.json", SCORES_FILE, *PROCESSOR_CONFIG_FILES, *TOKENIZER_FILES)


def _load_image_sample(paths: list[Path]) -> list[Array]:
    return [load_rgb(path) for path in sample_evenly(paths, SAMPLE_FRAME_COUNT)]


def _load_given_frames(source: Path) -> list[Array]:
    if not source.exists():
        raise DataError(f"--frames {source} does not exist.")
    if source.is_file() and source.suffix.lower() not in IMAGE_SUFFIXES:
        frames = VideoSource(source).decode_frames()
        sample = islice(frames, 0, VIDEO_FRAME_STRIDE * SAMPLE_FRAME_COUNT, VIDEO_FRAME_STRIDE)
        images = [frame.to_rgb() for frame in sample]
    else:
        images = _load_image_sample(list_files(source, IMAGE_SUFFIXES) if source.is_dir() else [source])
    if not images:
        raise DataError(f"--frames {source} contains no image.")
    return images


def _load_training_frames(run: Run) -> list[Array]:
    """Return no images if the run's data has been moved or deleted."""
    if not run.exists or not run.settings.source:
        return []
    try:
        parsed = read_annotations(run.settings.source, run.settings.columns)
        frames = [frame for frame in parsed.frames if frame.frame_index is None]
        return _load_image_sample([frame.image for frame in frames if isinstance(frame.image, Path)])
    except Refusal:
        return []


def _load_verification_frames(checkpoint: Path, frames: Path | str | None) -> tuple[list[Array], str]:
    """Return the images, and their origin as `export.json` names it."""
    if frames is not None:
        return _load_given_frames(Path(frames)), "given"
    if images := _load_training_frames(Run(checkpoint.parent)):
        return images, "training"
    return generate_phantom_frames(SAMPLE_FRAME_COUNT), "synthetic"


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        for exporter_logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(exporter_logger.setLevel, exporter_logger.level)
            exporter_logger.setLevel(logging.ERROR)
        yield


def write_onnx(backend: TorchBackend, inputs: Inputs, path: Path) -> None:
    """Trace the module of `backend` with `inputs`, and save the graph as one file."""
    tensors = tuple(tensor.contiguous() for tensor in inputs.values())
    output_names = list(backend(inputs))
    with _silence_exporter(), torch.no_grad():
        program = torch.onnx.export(
            backend.module.eval(), tensors, input_names=list(inputs), output_names=output_names, dynamo=True
        )
    assert program is not None
    for node in program.model.graph.all_nodes():  # Their metadata has stack traces with local paths.
        node.metadata_props.clear()
    program.model.graph.metadata_props.clear()
    program.save(path, external_data=False)


def _tabulate_detections(outputs: Outputs) -> Array:
    """Return a row of scores, box corners and mask area for each query above `MIN_SCORE`, by descending score."""
    scores = expit(outputs["logits"][0])
    columns = [scores, cxcywh_to_xyxy(outputs["pred_boxes"][0])]
    if "pred_masks" in outputs:
        columns.append((outputs["pred_masks"][0] > 0).mean((1, 2))[:, None])
    order = np.argsort(-scores.max(1), kind="stable")
    row_count = max(1, (scores.max(1) > MIN_SCORE).sum())
    return np.concatenate(columns, 1)[order[:row_count]]


def _compute_max_error(expected: Outputs, actual: Outputs) -> float:
    """Return the largest absolute difference. A top detection is compared with its nearest one, in any order."""
    if "probabilities" in expected:
        return float(np.abs(expected["probabilities"] - actual["probabilities"]).max())
    distances = np.abs(_tabulate_detections(expected)[:, None] - _tabulate_detections(actual)).max(2)
    expected_errors = distances[:COMPARED_DETECTION_COUNT].min(1)
    actual_errors = distances[:, :COMPARED_DETECTION_COUNT].min(0)
    return float(np.concatenate((expected_errors, actual_errors)).max())


def _copy_configs(predictor: BasePredictor, checkpoint: Path, directory: Path, views: bool) -> None:
    directory.mkdir(exist_ok=True)
    for pattern in _COPIED_FILES:
        for path in checkpoint.glob(pattern):
            shutil.copyfile(path, directory / path.name)
    if not isinstance(predictor, DetectionPredictor):
        return
    # An export contains no code, so it names the processor in transformers that preprocesses identically.
    processor_config = read_json(directory / "preprocessor_config.json")
    processor_config.pop("auto_map", None)
    processor_config |= {"image_processor_type": "ConditionalDetrImageProcessor", "do_pad": False}
    write_json(directory / "preprocessor_config.json", processor_config)
    if not views:
        config = read_json(directory / "config.json")
        write_json(directory / "config.json", config | {name: None for name in SINGLE_PASS_OVERRIDES if name in config})


def _export_graph(predictor: BasePredictor, checkpoint: Path, directory: Path, images: Sequence[Array]) -> float:
    """Write `ONNX_FILE` into `directory`, and return its largest difference from PyTorch on `images`."""
    reference = predictor.load_export_backend(checkpoint, _REFERENCE_RUNTIME)
    samples = predictor.build_sample_inputs(images)
    write_onnx(reference, samples[0], directory / ONNX_FILE)
    exported = OnnxBackend(directory, _REFERENCE_RUNTIME)
    max_error = float(np.max([_compute_max_error(reference(sample), exported(sample)) for sample in samples]))
    if not max_error <= TOLERANCE:  # Also true for NaN.
        raise CheckpointError(
            f"The export of {checkpoint} differs from PyTorch by {max_error:.3g}, above the tolerance {TOLERANCE}, so "
            "it was discarded. Try newer versions of onnx, onnxscript and onnxruntime."
        )
    return max_error


@silence_transformers()
def export(model: Path | str, out: Path | str, frames: Path | str | None = None, views: bool = True) -> dict[str, Any]:
    """Export a model to ONNX. Nothing is written if the export disagrees with PyTorch.

    Args:
        model: A checkpoint, a run with a final model, or a Hub id.
        out: A new or empty directory for `model.onnx`, the configs and `export.json`.
        frames: An image, image directory or video to verify on. Default: the run's frames, or else synthetic ones.
        views: Include all of a detector's passes. The first pass alone is faster and less accurate.

    Returns:
        The content of `export.json`. Its `drift` is the largest absolute difference from PyTorch.
    """
    if not all(find_spec(name) for name in ("onnx", "onnxscript", "onnxruntime")):
        raise ResourceError("Export needs ONNX. Install this package with its `export` extra.")
    validate_empty_directory(Path(out))
    resolved_model = resolve_model(model)
    checkpoint = resolved_model.get_single_directory("An export")
    if is_export(checkpoint):
        raise CheckpointError(f"{model} is already an export. Give its checkpoint or run.")
    images, origin = _load_verification_frames(checkpoint, frames)
    logger.info("Exporting. This can take a minute or two.")
    predictor = resolved_model.load_predictor(exact=True, views=views, device="cpu")
    with populate_directory_atomically(Path(out)) as temporary_directory:
        for component, subdirectory in zip(predictor.components, (".", CONTEXT_DIRECTORY), strict=False):
            directory = temporary_directory / subdirectory
            _copy_configs(component, checkpoint / subdirectory, directory, views)
            max_error = _export_graph(component, checkpoint / subdirectory, directory, images)
            metadata = {"format_version": FORMAT_VERSION, "task": component.task, **component.get_export_metadata()}
            metadata |= {"drift": max_error, "checked_on": f"{len(images)} {origin} frames"}
            write_json(directory / "export.json", metadata)
        result = read_json(temporary_directory / "export.json")
    logger.info(
        f"Exported to {out}. On {result['checked_on']} it differs from PyTorch by at most {result['drift']:.1e}."
    )
    return result
