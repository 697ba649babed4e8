"""The interface through which a task matches predictions to ground truth and declares its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import FoldMatches, MatchesByFold
from spatialcontext.structures.findings import Findings

Scores = dict[str, Any]  # The content of `metrics.json`. Its keys depend on the task's metrics and on the classes.


@dataclass(frozen=True)
class Metric:
    """A per-class metric, which is averaged over all classes and over the dependent classes."""

    key: str  # JSON key of the per-class value.
    name: str
    mean_key: str  # JSON key of the mean over all classes.
    mean_name: str
    has_interval: bool = True
    is_compared: bool = False  # Differences between methods are tested on it.
    is_in_class_table: bool = True
    is_per_class: bool = False  # Reported for each class only, and omitted from the per-fold table.
    max_value: float = 1.0  # Intervals are clipped to it.

    @property
    def heading(self) -> str:
        return self.name[0].upper() + self.name[1:]

    @property
    def dependent_key(self) -> str:
        return f"dependent_{self.key}"


SENSITIVITY = Metric("sensitivity", "sensitivity", "sensitivity", "sensitivity", is_per_class=True)
PRECISION = Metric("precision", "precision", "precision", "precision", is_per_class=True)


class AggregateMetric(NamedTuple):
    """The mean of `metric` over `class_indices`."""

    key: str
    name: str
    metric: Metric
    class_indices: list[int]


class Evaluator(ABC):
    """Scores the predictions of one task."""

    task: ClassVar[str]
    metrics: ClassVar[tuple[Metric, ...]]  # The first one with `is_compared` is the primary metric.
    columns: ClassVar[Mapping[str, str]]  # Headings of the main scores, by JSON key.

    @abstractmethod
    def match_predictions(
        self, frames: Sequence[Frame], predictions: Sequence[Findings], classes: Sequence[str]
    ) -> FoldMatches:
        """Match `predictions[i]` to the ground truth of `frames[i]`, and build the threshold-free statistics."""

    def is_frame_scored(self, frame: Frame) -> bool:
        """Return whether a held-out `frame` contributes to the scores."""
        return True

    def add_run_statistics(self, matches_by_fold: MatchesByFold) -> None:  # noqa: B027
        """Add, in place, the statistics that depend on each fold's `predicted_positives` or on the other folds."""

    def compute_extra_scores(self, matches_by_fold: MatchesByFold, fold: int) -> Scores:
        """Return the scores of `fold` that are not declared in `metrics`."""
        return {}

    def finalize_scores(self, scores: Scores) -> Scores:
        """Convert the scores aggregated over folds to their stored form."""
        return scores
