"""`push`: upload a run, a checkpoint or the demo app to the Hub."""

from pathlib import Path

from spatialcontext.errors import CheckpointError, OptionError
from spatialcontext.hub.examples import ExamplePaths
from spatialcontext.hub.space import build_space_files
from spatialcontext.hub.uploader import HubUploader
from spatialcontext.inference.loading import resolve_model
from spatialcontext.runs.directory import FINAL, Run, SplitId


def _find_checkpoints(path: Path | str) -> dict[SplitId, Path]:
    run = Run(path)
    directories: dict[SplitId, Path] = run.checkpoints if run.exists else {}
    directories = directories or {FINAL: resolve_model(path).directories[0]}
    if not all((directory / "model.safetensors").is_file() for directory in directories.values()):
        raise CheckpointError(f"{path} has no model.safetensors. Push a run or a checkpoint, not an export.")
    return directories


def push(
    run: Path | str,
    name: str,
    public: bool = False,
    space: bool = False,
    second: Path | str | None = None,
    examples: ExamplePaths = (),
) -> list[str]:
    """Upload a run's folds to `name`-fold-K and its final model to `name`, or one checkpoint to `name`.

    Args:
        run: The directory of a run or a checkpoint.
        name: The repository's id. Without a namespace, that of the token's user is added.
        public: Create public repositories. By default they are private.
        space: Upload the demo app with this model, as a Space.
        second: With `space`, a second model of another kind.
        examples: With `space`, image and video files for visitors to click. Only their pixels are uploaded.

    Returns:
        The ids of the repositories.
    """
    if not Path(run).is_dir():
        raise CheckpointError(f"{run} is not a directory. Give a run or a checkpoint.")
    uploader = HubUploader(name, public)
    if space:
        files = build_space_files([run, second] if second else [run], examples)
        repo_id = uploader.ensure_repository(name, "space")
        uploader.upload_files(repo_id, files, "space")
        return [repo_id]
    if second:
        raise OptionError("--second requires --space. Push each model separately.")
    if examples:
        raise OptionError("--examples requires --space. A model repository holds no frames.")
    directories = _find_checkpoints(run)
    uploader.ensure_repositories(list(directories))
    return [uploader.push_checkpoint(directory, split_id) for split_id, directory in directories.items()]
