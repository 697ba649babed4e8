"""Anatomy-aware detection and recognition in surgical video. Each subcommand is one of the functions below."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spatialcontext.errors import (
    CheckpointError,
    DataError,
    LeakageError,
    LimitError,
    OptionError,
    OutputConflictError,
    Refusal,
    ResourceError,
)
from spatialcontext.telemetry import disable_telemetry

__version__ = "0.5.0"

disable_telemetry()

# The module of each public name. It is imported on first use, since torch and transformers take seconds to import.
_LAZY_MODULES = {
    "CocoAP": "tasks.detection.evaluate_metric",
    "Findings": "structures.findings",
    "PresenceAP": "tasks.frame_labels.evaluate_metric",
    "audit": "workflows.audit",
    "compare": "workflows.compare",
    "distill": "workflows.distill",
    "evaluate": "workflows.evaluate",
    "export": "inference.export",
    "export_folds": "data.export",
    "inspect": "workflows.inspect",
    "launch_app": "app.page",
    "load_dataset": "data.arrow_dataset",
    "load_predictor": "inference.loading",
    "make_phantom": "data.phantom",
    "pick": "workflows.pick",
    "predict": "workflows.predict",
    "push": "hub.push",
    "run_demo": "workflows.demo",
    "study_classifier": "workflows.study",
    "study_detector": "workflows.study",
    "train_classifier": "workflows.train",
    "train_detector": "workflows.train",
}

if TYPE_CHECKING:
    from spatialcontext.app.page import launch_app
    from spatialcontext.data.arrow_dataset import load_dataset
    from spatialcontext.data.export import export_folds
    from spatialcontext.data.phantom import make_phantom
    from spatialcontext.hub.push import push
    from spatialcontext.inference.export import export
    from spatialcontext.inference.loading import load_predictor
    from spatialcontext.structures.findings import Findings
    from spatialcontext.tasks.detection.evaluate_metric import CocoAP
    from spatialcontext.tasks.frame_labels.evaluate_metric import PresenceAP
    from spatialcontext.workflows.audit import audit
    from spatialcontext.workflows.compare import compare
    from spatialcontext.workflows.demo import run_demo
    from spatialcontext.workflows.distill import distill
    from spatialcontext.workflows.evaluate import evaluate
    from spatialcontext.workflows.inspect import inspect
    from spatialcontext.workflows.pick import pick
    from spatialcontext.workflows.predict import predict
    from spatialcontext.workflows.study import study_classifier, study_detector
    from spatialcontext.workflows.train import train_classifier, train_detector


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


__all__ = [
    "CheckpointError",
    "DataError",
    "LeakageError",
    "LimitError",
    "OptionError",
    "OutputConflictError",
    "Refusal",
    "ResourceError",
    *_LAZY_MODULES,
]
