"""The interface of a task, through which shared code trains, evaluates and runs any model.

Evaluating saved results must not import torch, so tasks import the modules that need it inside their methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.metrics.coco_results import CocoResults
from spatialcontext.metrics.evaluator import Evaluator
from spatialcontext.metrics.matches import ClassMatches
from spatialcontext.options import EvaluateOptions, PredictOptions, TrainingOptions
from spatialcontext.reporting.sections import ReportSections
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.directory import Run
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures.findings import Findings
from spatialcontext.training.recipes import StoredRecipe

if TYPE_CHECKING:
    from spatialcontext.inference.pipelines import Pipeline
    from spatialcontext.training.cross_validation import Learner
    from spatialcontext.training.experiment import Experiment

type StoredRecipes = Mapping[str, StoredRecipe]  # The recipes of a study's started runs, by directory name.

BASELINE_TITLE = "Baseline"  # In place of a task's title, for a run of another model family.


class LearnerSet(NamedTuple):
    """The model that `train` cross-validates, and its controls by name."""

    model: Learner
    controls: Mapping[str, Learner]


@dataclass(frozen=True)
class MethodSpec:
    """One method of a study. Its learner is built only if the method is selected.

    Attributes:
        kind: The value of `--systems` that selects it.
        directory_name: The name of its directory in the study.
        name: Its name in the report.
        build: Creates its learner.
        is_optional: If it cannot run and `--systems` does not name it, it is skipped with a note.
        is_always_run: Another option requests it, so `--systems` does not apply.
        is_default: It is the method that `train` would train. Needed only if that is not the first method.
        timing_group: Methods of one group take equally long, so only one of them is timed.
    """

    kind: str
    directory_name: str
    name: str
    build: Callable[[], Learner]
    is_optional: bool = False
    is_always_run: bool = False
    is_default: bool = False
    timing_group: str | None = None


class Task[TrainOptionsT: TrainingOptions = Any, StudyOptionsT: TrainingOptions = Any, PredictorT = Any](ABC):
    """A learning task, generic in the options of its `train` and `study` commands and in its predictor.

    Attributes:
        name: The identifier in settings.json and in `predictor.task`.
        title: The model's name in reports.
        model_type: The `model_type` of its checkpoints' configs.
        pipeline_tag: The Hub's pipeline tag for its model cards.
        evaluator: Matches predictions to the ground truth, and defines the metrics.
        report_sections: The text, tables and figures that reports show for this task.
    """

    name: str
    title: str
    model_type: str
    pipeline_tag: str
    evaluator: Evaluator
    report_sections: ReportSections

    def load_dataset(self, data: Any, options: TrainOptionsT | StudyOptionsT | EvaluateOptions) -> AnnotatedDataset:
        """Load the frames of `data` with the labels that this task trains and evaluates on."""
        return load_annotated_dataset(data, options.videos, columns=options.columns, skip_empty=options.skip_empty)

    def is_baseline(self, recipe: StoredRecipe) -> bool:
        """Return whether `recipe` trains another model than `title`, which has no predictor."""
        return False

    def get_base_run(self, options: TrainOptionsT) -> Run | None:
        """Return the run whose folds a new run must extend, if `options` name one."""
        return None

    @abstractmethod
    def build_learners(self, experiment: Experiment, options: TrainOptionsT, stored: StoredRecipe | None) -> LearnerSet:
        """Return the learners that `train` cross-validates. `stored` is the recipe of a started run."""

    def list_study_methods(
        self, experiment: Experiment, options: StudyOptionsT, stored: StoredRecipes
    ) -> list[MethodSpec]:
        """Return the methods that a study can compare, the primary one first. Empty for a task without a study."""
        return []

    def load_external_methods(
        self, experiment: Experiment, options: StudyOptionsT, folds: Sequence[int]
    ) -> list[MethodResults]:
        """Return the saved results that a study evaluates on `folds` without training."""
        return []

    def select_study_pairs(self, analysis: Analysis, kinds: Mapping[str, str]) -> None:
        """Set `analysis.pairs`, the methods to compare. `kinds` maps each method's name to its `MethodSpec.kind`."""
        primary, *others = analysis.methods
        analysis.pairs = [(other.name, primary.name) for other in others]

    @abstractmethod
    def fit_decision_fields(self, matches: Sequence[ClassMatches], config: Mapping[str, Any]) -> dict[str, Any]:
        """Fit thresholds and calibration to the out-of-fold `matches` of each class.

        Returns:
            The fields to update in `config`, the content of a checkpoint's config.json.
        """

    def calibrate_entries(self, entries: CocoResults, config: Mapping[str, Any]) -> CocoResults:
        """Return a fold's stored predictions as its checkpoint outputs them, given the content of its config.json."""
        return entries

    def find_label_conflict(self, first: AnnotatedDataset, second: AnnotatedDataset) -> str | None:
        """Describe the labels that differ between two datasets with equal boxes. Return None if none do."""
        return None

    @abstractmethod
    def predict_dataset(self, predictor: PredictorT, dataset: AnnotatedDataset) -> Iterator[Findings]:
        """Yield the predictions on each frame of `dataset`, without a score threshold."""

    @abstractmethod
    def build_pipeline(self, predictor: PredictorT, options: PredictOptions) -> Pipeline:
        """Combine `predictor` with the options of `predict`. Raise an `OptionError` for those that do not apply."""
