"""The study directory: `study.json`, `folds.json`, and under `runs/` one run directory for each method and seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from spatialcontext.data.folds import Folds, read_folds, serialize_folds
from spatialcontext.errors import CheckpointError, OutputConflictError
from spatialcontext.files import JsonObject, create_directory, list_directory, write_json
from spatialcontext.runs.directory import Run
from spatialcontext.runs.migrations import read_versioned_json
from spatialcontext.runs.records import FORMAT_VERSION


@dataclass(frozen=True)
class StudyDirectory:
    """The study directory at `path`, which need not exist yet."""

    path: Path

    def get_run(self, method_name: str, seed: int) -> Run:
        return Run(self.path / "runs" / f"{method_name}-seed-{seed}")

    def get_lock(self) -> FileLock:
        return FileLock(self.path / ".lock")

    def _read_metadata(self) -> JsonObject:
        try:
            return read_versioned_json(self.path / "study.json", {"task", "fingerprint"})
        except CheckpointError as error:
            raise OutputConflictError(str(error)) from None

    def _iterate_started_runs(self) -> Iterator[Run]:
        return (run for run in map(Run, sorted(self.path.glob("runs/*"))) if run.is_started)

    def validate_output_directory(self) -> None:
        """Raise `OutputConflictError` if `path` has other content than a study."""
        if not self.path.exists():
            return
        allowed = {".lock", ".study.json.partial"}  # A study has only these until `study.json` is written.
        if self.path.is_dir() and {path.name for path in list_directory(self.path)} <= allowed:
            return
        if not (self.path / "study.json").is_file():
            raise OutputConflictError(
                f"{self.path} exists and is not a study. Nothing is overwritten: choose another --out."
            )
        self._read_metadata()

    def read_recipes(self) -> dict[str, JsonObject]:
        """Return the recipes of the started runs, by the directory name of their method."""
        return {run.path.name.rpartition("-seed-")[0]: run.settings.recipe for run in self._iterate_started_runs()}

    def find_started_run(self) -> Run | None:
        """Return any run of the study that has started. All of them have the same data."""
        return next(self._iterate_started_runs(), None)

    @property
    def started_folds(self) -> Folds | None:
        """The stored folds, or None if no run has started."""
        return read_folds(self.path / "folds.json") if self.find_started_run() else None

    @contextmanager
    def open_locked(self, task_name: str, fingerprint: str, folds: Folds) -> Iterator[None]:
        """Create or join the study, and hold its lock.

        Raises:
            OutputConflictError: A study with another task, dataset `fingerprint` or folds has started here.
        """
        create_directory(self.path)
        with self.get_lock():
            stored_folds = self.started_folds
            if stored_folds is None:
                metadata = {"format_version": FORMAT_VERSION, "task": task_name, "fingerprint": fingerprint}
                write_json(self.path / "study.json", metadata)
                write_json(self.path / "folds.json", serialize_folds(folds), indent=None)
            else:
                metadata = self._read_metadata()
                if (metadata["task"], metadata["fingerprint"], stored_folds) != (task_name, fingerprint, folds):
                    raise OutputConflictError(
                        f"{self.path} has a study of another model, other data or other folds. Choose another --out."
                    )
            yield
