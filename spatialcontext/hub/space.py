"""The files of a Gradio Space. They include this package's source, so the Space need not install the package."""

import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from huggingface_hub import SpaceCard, SpaceCardData

from spatialcontext.errors import OptionError, ResourceError
from spatialcontext.hub.examples import ExamplePaths, encode_examples
from spatialcontext.hub.uploader import read_checkpoint_files
from spatialcontext.inference.loading import resolve_model

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_APP_SOURCE = """from pathlib import Path

from spatialcontext.app.page import launch_app

directory = Path(__file__).parent
models = sorted(directory.glob("models/*"))
examples = sorted(directory.glob("examples/example-*"))
# A Space sets the address in GRADIO_SERVER_NAME and GRADIO_SERVER_PORT.
launch_app(models, host=None, examples=examples, is_space=True)
"""
_DESCRIPTION = """A demo of models trained with spatialcontext. It is for research, and is not a medical device.
Uploads are processed on the server that hosts this Space: use only frames that you are allowed to send there."""


def _build_space_card() -> str:
    try:
        gradio_version = metadata.version("gradio")
    except metadata.PackageNotFoundError:
        raise ResourceError("A Space needs Gradio: install this package with its `app` extra.") from None
    card_data = SpaceCardData(
        title="spatialcontext", sdk="gradio", sdk_version=gradio_version, python_version="3.14", app_file="app.py"
    )
    return str(SpaceCard(f"---\n{card_data.to_yaml()}\n---\n\n{_DESCRIPTION}\n"))


def build_space_files(models: Sequence[Path | str], examples: ExamplePaths = ()) -> dict[str, Path | bytes]:
    """Return the path or content of each file of a Space that serves `models`, by its name in the repository."""
    requirements = [line for line in metadata.requires("spatialcontext") or [] if not re.search(r"extra\s*==", line)]
    files: dict[str, Path | bytes] = {
        "README.md": _build_space_card().encode(),
        "app.py": _APP_SOURCE.encode(),
        "requirements.txt": "".join(f"{line}\n" for line in requirements).encode(),
    }
    files |= {f"examples/{name}": content for name, content in encode_examples(examples).items()}
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        files[path.relative_to(_PACKAGE_DIRECTORY.parent).as_posix()] = path
    for model in models:
        resolved = resolve_model(model)
        prefix = f"models/{resolved.task}"
        if f"{prefix}/config.json" in files:
            raise OptionError(f"--second is {model}, a model of the same kind as the first. Give one of another kind.")
        checkpoint_files = read_checkpoint_files(resolved.get_single_directory("A Space"))
        files |= {f"{prefix}/{name}": content for name, content in checkpoint_files.items()}
    return files
