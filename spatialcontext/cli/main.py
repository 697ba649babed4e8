"""The entry point of the `spatialcontext` command, and the only module that changes process-wide settings for it."""

import io
import sys
import warnings
from collections.abc import Sequence

from spatialcontext import __version__
from spatialcontext.cli.allocator import keep_freed_memory
from spatialcontext.cli.commands import build_cli
from spatialcontext.cli.exits import exit_on_error

_RESUME_HINTS = {
    "train": "To continue, repeat the command with --resume.",
    "distill": "To continue, repeat the command with --resume.",
    "predict": "For recordings, repeat the command with --resume.",
    "study": "To continue, repeat the command.",
}
_MODEL_COMMANDS = ("demo", "train", "distill", "study", "evaluate", "predict", "app")  # They run a model in a loop.


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of the process."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # The console's encoding may not cover a class name, or λ.
            stream.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # From Pillow. `MAX_PIXELS` is stricter.
    args = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if args == ["--version"]:
        print(__version__)
        return
    if args[0] in _MODEL_COMMANDS:
        keep_freed_memory()
    with exit_on_error(_RESUME_HINTS.get(args[0], "")):
        build_cli().cli(prog="spatialcontext", description="Anatomy-aware models for surgical video.", args=args)
