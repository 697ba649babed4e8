"""`request.json`: the model, options and input of a `predict` output directory, which a resumed job must repeat."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from spatialcontext.data.digests import compute_file_digest
from spatialcontext.errors import OutputConflictError
from spatialcontext.files import read_json
from spatialcontext.inference.loading import resolve_model
from spatialcontext.options import PredictOptions
from spatialcontext.pretrained import CONTEXT_DIRECTORY, PROCESSOR_CONFIG_FILES, VOCABULARY_FILES

type Request = dict[str, Any]  # JSON.

LOCATION_KEY = "input_location"  # A hash of the input's absolute path.
# These do not affect the results, except `context`, which is identified by its content instead.
_UNSTORED_OPTIONS = ("device", "resume", "workers", "job", "reconnect", "context")
_MODEL_FILES = ("*.safetensors", "*.onnx*", "config.json", *PROCESSOR_CONFIG_FILES, *VOCABULARY_FILES)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _compute_model_digests(model: Path | str | None) -> tuple[str | None, str | None]:
    """Return a digest of the configs of `model`, and one of all files that determine its outputs."""
    if not model:
        return None, None
    checkpoints = resolve_model(model).directories
    configs = [read_json(checkpoint / "config.json") for checkpoint in checkpoints]
    directories = [
        directory for checkpoint in checkpoints for directory in (checkpoint, checkpoint / CONTEXT_DIRECTORY)
    ]
    paths = [path for directory in directories for pattern in _MODEL_FILES for path in sorted(directory.glob(pattern))]
    return _hash_json(configs), _hash_json([compute_file_digest(path) for path in paths])


def build_request(model: Path | str, source: Path, options: PredictOptions) -> Request:
    """Return everything that determines the results. Models and masks are identified by their content."""
    request = {name: value for name, value in asdict(options).items() if name not in _UNSTORED_OPTIONS}
    request["model"], request["weights"] = _compute_model_digests(model)
    request["context"], request["context_weights"] = _compute_model_digests(options.context)
    request["mask_digest"] = compute_file_digest(Path(options.mask)) if options.mask else None
    request |= {"start": options.time_range[0], "end": options.end and options.time_range[1]}
    request |= {"input": source.resolve().name, LOCATION_KEY: _hash_json(str(source.resolve()))}
    return json.loads(json.dumps(request, default=str))


def validate_request(request: Request, stored: Request, output_directory: Path) -> None:
    """Refuse a `request` that differs from the `stored` one. Keys that were not stored cannot be compared."""
    names = [name for name in request if name in stored and name != LOCATION_KEY]
    if changed := [f"{name} {stored[name]}" for name in names if stored[name] != request[name]]:
        raise OutputConflictError(
            f"{output_directory} was started with {', '.join(changed)}. Repeat that, or choose another --out."
        )
