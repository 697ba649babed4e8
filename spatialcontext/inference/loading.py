"""Resolving a model argument (a checkpoint, run, export or Hub id) and loading its predictor."""

import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from spatialcontext.console import logger, silence_transformers
from spatialcontext.errors import CheckpointError
from spatialcontext.files import read_json
from spatialcontext.runs.directory import Run

if TYPE_CHECKING:
    from spatialcontext.inference.detector import DetectionPredictor
    from spatialcontext.inference.frame_label_predictor import FrameLabelPredictor
    from spatialcontext.inference.presence_predictor import PresencePredictor

type Predictor = DetectionPredictor | PresencePredictor | FrameLabelPredictor

# Imported by name, so that resolving a model does not import torch, and loading one does not import the others.
_PREDICTOR_CLASSES = {
    "detector": "spatialcontext.inference.detector:DetectionPredictor",
    "classifier": "spatialcontext.inference.presence_predictor:PresencePredictor",
    "labeller": "spatialcontext.inference.frame_label_predictor:FrameLabelPredictor",
}
_TASKS_BY_MODEL_TYPE = {"gsp-dab-detr": "detector", "spatialcontext": "classifier"}

SINGLE_PASS_OVERRIDES = {"extra_views": None, "close_up": None}  # `GSPConfig` fields.


class ResolvedModel(NamedTuple):
    """A model's task and local directories: one checkpoint or export, or the folds of a run without a final model."""

    task: str
    directories: list[Path]

    @silence_transformers()
    def load_predictor(
        self, exact: bool = False, views: bool = True, device: str | None = None, screen: bool = True
    ) -> Predictor:
        """Load the predictor. The arguments are those of the function `load_predictor`."""
        from spatialcontext.hardware import select_device
        from spatialcontext.inference.backends import RuntimeConfig

        predictor_class: type[Predictor] = pkgutil.resolve_name(_PREDICTOR_CLASSES[self.task])
        runtime = RuntimeConfig(select_device(device), force_float32=exact, is_device_explicit=device is not None)
        predictor = predictor_class(self.directories, runtime, {} if views else SINGLE_PASS_OVERRIDES)
        for component in predictor.components:
            component.filter_ood = screen
        return predictor

    def get_single_directory(self, purpose: str) -> Path:
        """Return the only directory. An ensemble raises a `CheckpointError` whose subject is `purpose`."""
        if len(self.directories) > 1:
            raise CheckpointError(
                f"{purpose} takes one checkpoint. Name one, such as {self.directories[0]}, or train `--fold final`."
            )
        return self.directories[0]


def _list_run_checkpoints(run: Run, model: Path | str) -> list[Path]:
    checkpoints = run.select_checkpoints()
    if len(checkpoints) > 1:
        logger.info(f"{model} has no final model, so its {len(checkpoints)} folds run as an ensemble.")
    return checkpoints


def _resolve_directories(model: Path | str) -> list[Path]:
    from spatialcontext.pretrained import fetch_checkpoint

    path = Path(model)
    if (run := Run(path)).exists:
        return _list_run_checkpoints(run, model)
    if (path / "study.json").exists():
        raise CheckpointError(f"{model} is a study. Give one of the runs in {path / 'runs'}.")
    if path.is_dir():
        return [path]
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(model)) and not path.parent.exists():
        return [fetch_checkpoint(model, refresh=True)]
    raise CheckpointError(f"{model} is not a directory. Give a run, a checkpoint, an export or a Hub id.")


def resolve_model(model: Path | str) -> ResolvedModel:
    """Find the directories and the task of `model`, downloading it if it is a Hub id. Loads no weights."""
    directories = _resolve_directories(model)
    config_path = directories[0] / "config.json"
    config = read_json(config_path) if config_path.is_file() else {}
    if not isinstance(config, dict) or config.get("model_type") not in _TASKS_BY_MODEL_TYPE:
        raise CheckpointError(f"{model} is not a GSP-DAB-DETR or SpatialContext checkpoint, run or export.")
    has_frame_labels = config.get("context_classes") is not None
    return ResolvedModel("labeller" if has_frame_labels else _TASKS_BY_MODEL_TYPE[config["model_type"]], directories)


def load_predictor(
    model: Path | str, exact: bool = False, views: bool = True, device: str | None = None, screen: bool = True
) -> Predictor:
    """Load a trained model as a callable that returns `Findings` for an image.

    Args:
        model: A run, a checkpoint, an export or a Hub id. A run without a final model is an ensemble of its folds.
        exact: Compute in float32, without bfloat16 or int8.
        views: Run all of a detector's passes. The first pass alone is faster and less accurate.
        device: `cpu`, `cuda`, `cuda:N` or `mps`. Default: a working CUDA GPU, if there is one.
        screen: Return empty `Findings` with `foreign` set for an out-of-distribution frame.

    Returns:
        A `DetectionPredictor`, `PresencePredictor` or `FrameLabelPredictor`, according to the model's config.
    """
    return resolve_model(model).load_predictor(exact, views, device, screen)
