"""Disable the telemetry of dependencies, whether they are imported before or after this package."""

import os
import sys

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "ORT_DISABLE_TELEMETRY": "1",
}
# (module, attribute, value). These modules copy an environment variable into a constant on import.
_MODULE_CONSTANTS = (
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
    ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ("evaluate.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
)


def disable_telemetry() -> None:
    """Set the opt-out environment variables, and update the dependencies that have already read them.

    ONNX Runtime reads `ORT_DISABLE_TELEMETRY` on import. If it is already imported, its API suppresses later events,
    but cannot withdraw the device id or the initialization events.
    """
    os.environ.update(_ENVIRONMENT)
    for module_name, attribute, value in _MODULE_CONSTANTS:
        if module := sys.modules.get(module_name):
            setattr(module, attribute, value)
    if onnxruntime := sys.modules.get("onnxruntime"):
        onnxruntime.disable_telemetry_events()
