"""Scores, intervals and comparisons of several methods on the same folds."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, Self

import numpy as np

from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_video_ids
from spatialcontext.data.folds import Folds
from spatialcontext.data.validation import ClassRoles
from spatialcontext.metrics.bootstrap import estimate_mean
from spatialcontext.metrics.evaluator import AggregateMetric, Evaluator, Metric, Scores
from spatialcontext.metrics.matches import compute_value
from spatialcontext.metrics.scores import score_runs, to_json_value
from spatialcontext.metrics.thresholded import add_thresholded_statistics
from spatialcontext.reporting.comparisons import Comparison, compare_methods
from spatialcontext.runs.methods import MethodResults, pad_missing_statistics, select_scored_frames
from spatialcontext.visualization.tables import Table


@dataclass
class Analysis:
    """The input of a report: the dataset, and each method's matched predictions."""

    evaluator: Evaluator
    dataset: AnnotatedDataset
    folds: Folds  # The folds that all methods have finished.
    roles: ClassRoles
    methods: list[MethodResults]  # The first is the primary method.
    pairs: list[tuple[str, str]] = field(default_factory=list)  # (A, B) names: the difference is B minus A.
    notes: list[str] = field(default_factory=list)
    strength_sweep: list[str] = field(default_factory=list)  # Methods that differ only in the prior's strength.
    learning_curve: list[str] = field(default_factory=list)  # Methods that differ only in their training video count.
    extra_tables: list[Table] = field(default_factory=list)  # Shown after the overall table.
    featured_count: int = 1  # The number of leading methods that the overview, methods section and gallery describe.

    @property
    def featured_methods(self) -> list[MethodResults]:
        return self.methods[: self.featured_count]

    @cached_property
    def frames_by_fold(self) -> dict[int, list[Frame]]:
        return {fold: select_scored_frames(self.dataset, videos) for fold, videos in self.folds.items()}

    @cached_property
    def held_out_frames(self) -> list[Frame]:
        return [frame for frames in self.frames_by_fold.values() for frame in frames]

    @cached_property
    def scored_frames(self) -> list[Frame]:
        """The held-out frames on which any class is scored."""
        return list(filter(self.evaluator.is_frame_scored, self.held_out_frames))

    @cached_property
    def training_frames(self) -> list[Frame]:
        """The frames that are outside the held-out videos of at least one fold."""
        always_held_out = set.intersection(*map(set, self.folds.values()))
        return [frame for frame in self.dataset.frames if frame.video not in always_held_out]

    def get_interval_metrics(self, method: MethodResults) -> list[Metric]:
        """Return the metrics that get confidence intervals, and that `method` has in at least one fold."""
        available_keys = {key for fold_matches in method.runs[0].values() for key in fold_matches.statistics}
        return [metric for metric in self.evaluator.metrics if metric.has_interval and metric.key in available_keys]

    def get_aggregate_metrics(self, method: MethodResults) -> list[AggregateMetric]:
        """Return each interval metric's mean over all classes, and over the dependent classes if there are any."""
        all_classes = list(range(len(self.dataset.classes)))
        dependents = self.roles.dependents
        aggregates = []
        for metric in self.get_interval_metrics(method):
            aggregates.append(AggregateMetric(metric.mean_key, metric.mean_name, metric, all_classes))
            aggregates.append(AggregateMetric(metric.dependent_key, f"dependent {metric.name}", metric, dependents))
        return [aggregate for aggregate in aggregates if aggregate.class_indices]

    @property
    def compared_metrics(self) -> list[AggregateMetric]:
        """The primary method's aggregate metrics on which differences are tested. Scoring adds those of masks."""
        return [aggregate for aggregate in self.get_aggregate_metrics(self.methods[0]) if aggregate.metric.is_compared]


@dataclass
class Summary:
    """The content of `results.json`, whose keys are the field names. It holds no frame name or video id."""

    task: str
    classes: list[str]
    anchors: list[str]
    dependents: list[str]
    folds: list[int]
    videos: int  # The number of scored videos.
    frames: int  # The number of scored frames.
    measures: dict[str, str]  # Display names of the compared metrics, by key.
    systems: dict[str, Scores]  # Scores by method name, the primary method first.
    comparisons: list[Comparison]
    notes: list[str]
    sweep: list[str]  # See `Analysis.strength_sweep`.

    @property
    def primary_scores(self) -> Scores:
        return next(iter(self.systems.values()))

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        values = {summary_field.name: content[summary_field.name] for summary_field in fields(cls)}
        values["comparisons"] = [Comparison(**comparison) for comparison in content["comparisons"]]
        return cls(**values)

    def to_json(self) -> dict[str, Any]:
        return to_json_value(asdict(self))


def _summarize_training(method: MethodResults) -> Scores:
    folds = list(method.training.values())
    if not folds:
        return {}
    budget = {
        "recipe": folds[0].recipe_name,
        "start": folds[0].init_checkpoint,
        "size": folds[0].input_size,
        "looks": folds[0].inference_passes,
        "hardware": folds[0].hardware,
        "epochs": folds[0].epochs,
        "steps": round(np.mean([fold.loss_history[-1][0] if fold.loss_history else 0 for fold in folds])) or None,
        "training_videos": float(np.mean([fold.training_video_count for fold in folds])),
        "seconds_per_fold": round(float(np.mean([fold.seconds for fold in folds])), 1),
    }
    return to_json_value({"budget": budget, "prior_strength": method.prior_strength})


def _compute_interval(method: MethodResults, aggregate: AggregateMetric) -> list[float | None]:
    estimate = estimate_mean(method.get_statistic_grid(aggregate), is_bounded=aggregate.metric.max_value == 1)
    return to_json_value(np.clip(estimate.interval, 0, aggregate.metric.max_value))


def score_method(method: MethodResults, analysis: Analysis) -> Scores:
    """Return `method`'s scores with their 95% intervals. Adds thresholds and thresholded statistics to its runs."""
    classes = analysis.dataset.classes
    for run in method.runs:
        add_thresholded_statistics(run, analysis.evaluator.metrics, method.thresholds)
        analysis.evaluator.add_run_statistics(run)
    pad_missing_statistics(fold_matches for run in method.runs for fold_matches in run.values())
    scores = score_runs(method.runs, analysis.evaluator, classes, analysis.roles.dependents)
    scores["intervals"] = {
        aggregate.key: _compute_interval(method, aggregate) for aggregate in analysis.get_aggregate_metrics(method)
    }
    metrics = analysis.get_interval_metrics(method)
    scores["class_intervals"] = {
        name: {
            metric.key: _compute_interval(method, AggregateMetric(name, name, metric, [label])) for metric in metrics
        }
        for label, name in enumerate(classes)
    }
    return scores | {"seeds": len(method.runs), "held_out": bool(method.is_held_out)} | _summarize_training(method)


def _compare_pairs(analysis: Analysis) -> list[Comparison]:
    comparisons = []
    for aggregate in analysis.compared_metrics:
        methods = {
            method.name: method for method in analysis.methods if aggregate in analysis.get_aggregate_metrics(method)
        }
        comparisons += compare_methods(methods, analysis.pairs, aggregate, analysis.dataset.classes)
    return comparisons


def get_scored_classes(scores: Scores) -> list[str]:
    """Return the classes that have a ground-truth positive in the frames that they are scored on."""
    return [name for name, values in scores["per_class"].items() if values["sensitivity"] is not None]


def count_total_misses(method: MethodResults, classes: Sequence[str]) -> dict[str, int]:
    """Return, by class name, how many models (folds times seeds) found none of its positives. Zeros are omitted."""
    sensitivities = [fold_matches.statistics["sensitivity"] for run in method.runs for fold_matches in run.values()]
    counts = (np.array([list(map(compute_value, statistics)) for statistics in sensitivities]) == 0).sum(0)
    return {name: count for name, count in zip(classes, counts.tolist(), strict=True) if count}


def _note_total_misses(method: MethodResults, analysis: Analysis) -> list[str]:
    counts = count_total_misses(method, analysis.dataset.classes)
    model_count = len(method.runs) * len(analysis.folds)
    if not counts or model_count == 1:
        return []
    unit = "folds" if len(method.runs) == 1 else "folds of all seeds"
    misses = join_with_and([f"no {name} in {count} of {model_count}" for name, count in counts.items()])
    return [f"{method.name} found {misses} {unit}. There, sensitivity and precision count as 0."]


def _collect_caveats(analysis: Analysis) -> list[str]:
    notes = list(analysis.notes)
    notes += [note for method in analysis.featured_methods for note in _note_total_misses(method, analysis)]
    if analysis.dataset.synthetic:
        notes.insert(0, "The data is the synthetic phantom. These scores say nothing about surgery.")
    if analysis.dataset.independent:
        notes.append("Frames were treated as independent. If some share a patient, the scores are too high.")
    if unverified := ", ".join(method.name for method in analysis.methods if not method.is_held_out):
        notes.append(
            f"We cannot tell what {unverified} trained on. If that includes these videos, the scores are too high."
        )
    has_single_seed = min(len(method.runs) for method in analysis.methods) == 1
    if has_single_seed and (analysis.pairs or analysis.methods[0].training):
        notes.append(
            "This rests on one seed and one fold, so the intervals exclude run-to-run variance."
            if len(analysis.folds) == 1
            else "This rests on one seed, so the intervals include run-to-run variance only as variance between folds."
        )
    return notes


def summarize_analysis(analysis: Analysis) -> Summary:
    """Score every method of `analysis`, and test the difference of each of its pairs."""
    classes = analysis.dataset.classes
    # First, because scoring adds the thresholded statistics, some of which are compared.
    scores = {method.name: score_method(method, analysis) for method in analysis.methods}
    return Summary(
        task=analysis.evaluator.task,
        classes=classes,
        anchors=[classes[index] for index in analysis.roles.anchors],
        dependents=[classes[index] for index in analysis.roles.dependents],
        folds=list(analysis.folds),
        videos=len(get_video_ids(analysis.scored_frames)),
        frames=len(analysis.scored_frames),
        measures={aggregate.key: aggregate.name for aggregate in analysis.compared_metrics},
        systems=scores,
        comparisons=_compare_pairs(analysis),
        notes=_collect_caveats(analysis),
        sweep=analysis.strength_sweep,
    )


def join_with_and(items: Sequence[str]) -> str:
    """Return "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_headline(summary: Summary) -> list[str]:
    """Return a sentence with the primary method's scores, followed by the conclusion of each comparison."""
    scores = summary.primary_scores
    formatted_scores = []
    for key, name in summary.measures.items():
        low, high = scores["intervals"][key]
        interval = "too few videos for an interval" if low is None else f"95% interval {low:.3f} to {high:.3f}"
        if scores[key] is not None:
            formatted_scores.append(f"{name} {scores[key]:.3f} ({interval})")
    result = join_with_and(formatted_scores) or "no defined score"
    headline = f"{next(iter(summary.systems))} reaches {result} on {summary.frames} frames of {summary.videos} videos"
    held_out = " that it never trained on" if scores["held_out"] else ""
    return [f"{headline}{held_out}.", *(comparison.verdict for comparison in summary.comparisons)]
