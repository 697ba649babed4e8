"""Fetching, saving and loading of checkpoints. A cached checkpoint is used without a network connection."""

import shutil
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import list_repo_files, metadata_load, snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError

from spatialcontext.errors import CheckpointError, summarize_error
from spatialcontext.files import read_json, write_json

WEIGHT_FILES = ("model*.safetensors", "open_clip_model.safetensors", "open_clip_pytorch_model.bin", "pytorch_model.bin")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "*.model")
TOKENIZER_FILES = (*VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "merges.txt")
PROCESSOR_CONFIG_FILES = ("preprocessor_config.json", "processor_config.json")
CONTEXT_DIRECTORY = "context"  # The subdirectory in which a frame label checkpoint has its detector.
_METADATA_SUFFIXES = (".json", ".txt", ".model", "ranges.safetensors", "README.md")
# An allowlist, so that other files that a user has put into a checkpoint directory are never copied or pushed.
_CHECKPOINT_FILES = (
    "config.json",
    "model.safetensors",
    "ranges.safetensors",
    "scores.json",
    "README.md",
    "prior.png",
    *PROCESSOR_CONFIG_FILES,
    *TOKENIZER_FILES,
    "configuration_*.py",
    "modeling_*.py",
    "*processing_*.py",
    "pipeline_*.py",
    "gsp_*.py",
)


def list_checkpoint_files(checkpoint: Path) -> list[Path]:
    """Return the files that belong to the checkpoint in this directory, including those of its context detector."""
    directories = (checkpoint, checkpoint / CONTEXT_DIRECTORY)
    return [
        path for directory in directories for pattern in _CHECKPOINT_FILES for path in sorted(directory.glob(pattern))
    ]


def is_checkpoint_file(name: str) -> bool:
    """Return whether `list_checkpoint_files` would list a file with the relative POSIX path `name`."""
    base_name = name.removeprefix(f"{CONTEXT_DIRECTORY}/")
    return "/" not in base_name and any(fnmatch(base_name, pattern) for pattern in _CHECKPOINT_FILES)


def _has_matching_file(directory: Path, patterns: Sequence[str]) -> bool:
    return any(any(directory.glob(pattern)) for pattern in patterns)


def _find_cached_snapshot(repo_id: str, required_files: Sequence[str]) -> Path | None:
    for config_name in ("config.json", "open_clip_config.json"):
        config_path = try_to_load_from_cache(repo_id, config_name)
        if not isinstance(config_path, str):
            continue
        directory = Path(config_path).parent
        if _has_matching_file(directory, WEIGHT_FILES) and _has_matching_file(directory, required_files):
            return directory
    return None


def _download_snapshot(repo_id: str) -> Path:
    files = [file for file in list_repo_files(repo_id) if "/" not in file.removeprefix(f"{CONTEXT_DIRECTORY}/")]
    available_patterns = (pattern for pattern in WEIGHT_FILES if any(fnmatch(file, pattern) for file in files))
    weight_pattern = next(available_patterns, WEIGHT_FILES[0])
    # The weights are downloaded last, so that a snapshot with weights is complete.
    snapshot_download(repo_id, allow_patterns=[file for file in files if file.endswith(_METADATA_SUFFIXES)])
    return Path(snapshot_download(repo_id, allow_patterns=[weight_pattern, f"{CONTEXT_DIRECTORY}/{weight_pattern}"]))


def fetch_checkpoint(
    name: str | Path,
    hint: str = "Check the name, or give a local directory.",
    refresh: bool = False,
    required_files: Sequence[str] = ("*config.json",),
) -> Path:
    """Return the local path of a checkpoint, downloading it if necessary.

    Args:
        name: A directory or a Hub id.
        hint: The fix that the error message suggests.
        refresh: Query the Hub first, and use the cache only if that fails.
        required_files: Patterns of which a cached snapshot must match one. Other libraries cache only the files that
            they use.

    Raises:
        CheckpointError: `name` is not local or cached, and cannot be downloaded.
    """
    if Path(name).is_dir():
        return Path(name)
    cached = None
    try:
        cached = _find_cached_snapshot(str(name), required_files)
        return cached if cached and not refresh else _download_snapshot(str(name))
    except Exception as error:  # The client raises its own errors, and those of its HTTP library and of the system.
        if cached:
            return cached
        raise CheckpointError(
            f"{name} is not a directory, and could not be fetched from the Hub ({summarize_error(error)}). {hint}"
        ) from None


def validate_vocabulary(directory: Path) -> None:
    """Require a vocabulary file. Without one, transformers silently builds a tokenizer of five special tokens."""
    if not _has_matching_file(directory, VOCABULARY_FILES):
        raise CheckpointError(
            f"{directory} has no vocabulary (tokenizer.json or vocab.txt). Download the whole checkpoint."
        )


def read_license(directory: Path) -> str | None:
    """Return the license in the front matter of a checkpoint's model card, if it states one."""
    card = directory / "README.md"
    metadata = (metadata_load(card) if card.is_file() else None) or {}
    license_name = metadata.get("license_name") or metadata.get("license")
    return ", ".join(license_name) if isinstance(license_name, list) else license_name


def get_public_name(name: str, kind: str = "checkpoint") -> str:
    """Return the name of a checkpoint for cards and reports: its Hub id, and never a local path."""
    return f"a local {kind}" if Path(name).exists() or Path(name).is_absolute() else name


def _remove_path_fields(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _remove_path_fields(item) for key, item in value.items() if not key.endswith(("name_or_path", "_file"))
    }


def save_checkpoint(directory: Path, model: Any, processor: Any) -> None:
    """Save the weights, code and processor, without the local paths that transformers records in their configs."""
    try:
        model.to(memory_format=torch.contiguous_format).save_pretrained(directory)
    except SafetensorError as error:
        raise OSError(f"Could not write {directory} ({error}).") from None
    processor.save_pretrained(directory)
    # safetensors writes through a temporary file, which only its owner can read.
    for path in directory.glob("*.safetensors"):
        shutil.copymode(directory / "config.json", path)
    for path in directory.glob("*config.json"):
        content = read_json(path)
        public_content = _remove_path_fields(content)
        if "label2id" in content:  # Its keys are the user's class names, which may end in "_file".
            public_content["label2id"] = content["label2id"]
        write_json(path, public_content)


def load_checkpoint(model_class: Any, directory: Path) -> Any:
    """Load a model in float32, with the installed code.

    Raises:
        CheckpointError: The weights are damaged or incomplete. transformers would initialize missing tensors randomly.
    """
    try:
        model, loading_info = model_class.from_pretrained(
            directory, output_loading_info=True, dtype=torch.float32, use_safetensors=True, use_kernels=False
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise CheckpointError(
            f"The weights in {directory} cannot be loaded ({summarize_error(error)}). Copy the directory again."
        ) from None
    if missing_keys := loading_info["missing_keys"]:
        raise CheckpointError(f"The weights in {directory} lack {min(missing_keys)}. Copy the directory again.")
    return model
