"""The interface through which a task adds its text, tables, figures and error examples to a report."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from spatialcontext.data.dataset import Frame
from spatialcontext.metrics.matches import FoldMatches
from spatialcontext.reporting.summary import Analysis, Summary
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.findings import Findings
from spatialcontext.training.recipes import BaseRecipe
from spatialcontext.visualization.tables import Table

if TYPE_CHECKING:  # Scoring without a report does not import Matplotlib.
    from spatialcontext.visualization.plots import Plot


class Control(NamedTuple):
    """A variant of a model that lacks one of its inputs, or gets it corrupted."""

    phrase: str  # Completes "compared with" in the overview, so it has no technical term.
    description: str  # What it gets, and what beating it shows.
    ablates_context: bool = False  # It lacks the true spatial context.


class ReportFigure(NamedTuple):
    title: str
    caption: str
    plot: Plot

    @property
    def key(self) -> str:
        """The stem of its files in `figures/`."""
        return re.sub(r"\W+", "_", self.title.lower())


class ErrorKind(StrEnum):
    """The kinds of error, the most severe first. Each value follows a count in the gallery."""

    CONFUSION = "predicted on a structure of another class"
    MISS = "missed outright"
    SPURIOUS = "predicted where there is none"
    MISLOCALIZED_TARGET = "found, but with a box that overlaps too little"
    MISLOCALIZED_PREDICTION = "on the structure, but with a box that overlaps too little"
    DUPLICATE = "predicted twice"


class ErrorExample(NamedTuple):
    """A false negative or a false positive of the class `label`, for the gallery."""

    kind: ErrorKind
    label: int
    severity: float  # Orders the examples of one kind, the highest first.
    frame: Frame
    text: str
    ground_truth: Findings  # The instances to draw, like `predictions`.
    predictions: Findings


class ReportSections[RecipeT: BaseRecipe](ABC):
    """The task-specific parts of a report."""

    title: str
    recipe_type: type[RecipeT]
    metric_explanation: str
    class_noun = "structure"  # What a class is called in a sentence.
    prediction_verb = "found"  # As in "the model found each structure".
    overview_note = ""  # The last sentence of the overview.
    context_subject: str  # The use of spatial context, as the subject of a sentence.
    is_classification = False  # Each class gets a yes or no for a frame, so always answering yes is a baseline.

    @abstractmethod
    def find_errors(self, frames: Sequence[Frame], fold_matches: FoldMatches) -> Iterable[ErrorExample]:
        """Return the errors of one fold's model at `fold_matches.thresholds`."""

    @abstractmethod
    def identify_control(self, recipe: RecipeT, candidate: RecipeT) -> Control | None:
        """Return the control of `recipe` that `candidate` is, or None if they differ in any other way."""

    @abstractmethod
    def describe_method(self, recipe: RecipeT, method: MethodResults, analysis: Analysis) -> str:
        """Describe the model that `recipe` trained, with citation markers. Only steps that ran may be mentioned."""

    def describe_untested_context(self, analysis: Analysis) -> str:
        """Return the overview's sentence for a report without a control of the spatial context. May be empty."""
        return ""

    def get_scored_labels(self, frames: Sequence[Frame]) -> Array:
        """Return (frame_count, class_count) labels: 1, 0, or UNKNOWN where the class is not scored."""
        return np.stack([frame.presence for frame in frames])

    def build_tables(self, analysis: Analysis, summary: Summary) -> Iterable[Table]:
        return ()

    def build_figures(self, analysis: Analysis, summary: Summary) -> Iterable[ReportFigure]:
        return ()
