"""The figures that the reports of all tasks share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from spatialcontext.data.offsets import PairPrior
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.thresholds import pool_other_folds
from spatialcontext.reporting.offset_plot import plot_offsets
from spatialcontext.reporting.sections import ReportFigure, ReportSections
from spatialcontext.reporting.summary import Analysis, Summary
from spatialcontext.runs.methods import MethodResults
from spatialcontext.structures.boxes import Array
from spatialcontext.visualization.drawing import get_color
from spatialcontext.visualization.plots import Plot, create_plot

MAX_LABEL_LENGTH = 28  # Characters.
MAX_CLASS_PANELS = 24
RELIABILITY_BIN_COUNT = 10
MIN_PREDICTIONS_PER_BIN = 5


def _plot_class_scores(analysis: Analysis, summary: Summary) -> ReportFigure:
    metric = analysis.compared_metrics[0].metric
    classes = [name for name in summary.classes if summary.primary_scores["per_class"][name][metric.key] is not None]
    bar_width = 0.8 / len(summary.systems)
    with create_plot(panel_size=(9, 3)) as plot:
        axes = plot.axes[0]
        bars = []
        for index, scores in enumerate(summary.systems.values()):
            means = np.array([scores["per_class"][name][metric.key] for name in classes], float)
            stds = np.array([scores["std"]["per_class"][name][metric.key] for name in classes], float)
            x_values = np.arange(len(classes)) - 0.4 + (index + 0.5) * bar_width
            style = {"color": get_color(index), "error_kw": {"lw": 0.6}}
            bars.append(axes.bar(x_values, means, bar_width, yerr=np.nan_to_num(stds), **style))
        tick_labels = [name[:MAX_LABEL_LENGTH] for name in classes]
        axes.set_xticks(range(len(classes)), tick_labels, rotation=0 if len(classes) < 7 else 60)
        axes.set(ylabel=metric.name, ylim=(0, 1.02))
        plot.add_legend(bars, list(summary.systems))
    caption = "Means over folds; the error bars are standard deviations." if len(summary.folds) > 1 else "One fold."
    return ReportFigure(f"{metric.name} by class", caption, plot)


def _plot_precision_recall(analysis: Analysis) -> Iterator[ReportFigure]:
    pooled_matches = [pool_other_folds(method.runs[0], None) for method in analysis.methods]
    labels = [
        label
        for label, matches in enumerate(pooled_matches[0])
        if matches.positive_counts.any() and len(matches.scores)
    ][:MAX_CLASS_PANELS]
    if not labels:
        return
    with create_plot(len(labels), (2.4, 2.2), column_count=4) as plot:
        for axes, label in zip(plot.axes, labels, strict=True):
            lines = [
                axes.plot(*class_matches[label].compute_pr_curve(), color=get_color(index), lw=1.2, zorder=-index)[0]
                for index, class_matches in enumerate(pooled_matches)
            ]
            title = analysis.dataset.classes[label][:MAX_LABEL_LENGTH]
            axes.set(title=title, xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
        plot.add_legend(lines, [method.name for method in analysis.methods])
    yield ReportFigure("Precision and recall", "All folds pooled, first seed.", plot)


def plot_reliability(method_name: str, curves: Mapping[str, tuple[Array, Array]]) -> Iterator[ReportFigure]:
    """Yield a reliability diagram, or nothing if no score bin has enough predictions.

    Args:
        method_name: For the caption.
        curves: By legend label, the scores and whether each prediction is correct, both of shape (prediction_count,).
    """
    with create_plot(panel_size=(5, 3.2)) as plot:
        axes = plot.axes[0]
        axes.plot([0, 1], [0, 1], color="#bbbbbb", lw=1)
        lines = []
        for index, (scores, is_correct) in enumerate(curves.values()):
            bin_indices = np.minimum(scores * RELIABILITY_BIN_COUNT, RELIABILITY_BIN_COUNT - 1).astype(int)
            bins = [bin_indices == bin_index for bin_index in range(RELIABILITY_BIN_COUNT)]
            bins = [is_in_bin for is_in_bin in bins if is_in_bin.sum() >= MIN_PREDICTIONS_PER_BIN]
            mean_scores = [scores[is_in_bin].mean() for is_in_bin in bins]
            accuracies = [is_correct[is_in_bin].mean() for is_in_bin in bins]
            lines += axes.plot(mean_scores, accuracies, "o-", color=get_color(index), ms=4)
        axes.set(xlabel="score", ylabel="fraction correct")
        plot.add_legend(lines, list(curves))
    if any(len(line.get_xdata()) for line in lines):
        caption = f"{method_name}, all classes. Calibrated scores lie on the diagonal."
        yield ReportFigure("Reliability", caption, plot)


def plot_score_curves(
    summary: Summary, x_values: Sequence[float], method_scores: Sequence[Scores], x_label: str
) -> Plot:
    """Plot `method_scores[i]` at `x_values[i]` with its 95% interval, in one panel for each compared metric."""
    with create_plot(len(summary.measures), (3.2, 2.8), column_count=2) as plot:
        for axes, (key, name) in zip(plot.axes, summary.measures.items(), strict=True):
            means = np.array([scores.get(key) for scores in method_scores], float)
            intervals = np.array([scores["intervals"].get(key, [None, None]) for scores in method_scores], float)
            errors = np.nan_to_num(np.abs(intervals.T - means))
            axes.errorbar(x_values, means, errors, fmt="o-", color=get_color(0), capsize=3)
            axes.set(xlabel=x_label, ylabel=name, xticks=np.round(x_values, 1))
    return plot


def merge_fold_priors(method: MethodResults) -> list[PairPrior]:
    """Return one prior for each class pair, with the first fold's offsets and the Gaussians of all folds."""
    merged_priors: dict[tuple[str, str], PairPrior] = {}
    for prior in (prior for training in method.training.values() for prior in training.prior if prior.gaussians):
        merged_prior = merged_priors.setdefault((prior.dependent, prior.anchor), replace(prior, gaussians=[]))
        merged_prior.gaussians.extend(prior.gaussians)
    return list(merged_priors.values())


def _plot_training_losses(methods: Sequence[MethodResults]) -> ReportFigure:
    with create_plot(len(methods), (2.4, 2.1), column_count=4) as plot:
        for axes, method in zip(plot.axes, methods, strict=True):
            for fold, training in method.training.items():
                steps, losses = np.reshape(training.loss_history, (-1, 2)).T
                axes.plot(steps, losses, color=get_color(fold), lw=0.8, marker="." if len(steps) < 3 else "")
            axes.set(title=method.name[:MAX_LABEL_LENGTH], xlabel="step", ylabel="loss")
    return ReportFigure("Training loss", "One line for each fold. Held-out videos are not used in training.", plot)


def _plot_learning_curve(analysis: Analysis, summary: Summary) -> ReportFigure:
    method_scores = [summary.systems[name] for name in analysis.learning_curve]
    video_counts = [scores["budget"]["training_videos"] for scores in method_scores]
    plot = plot_score_curves(summary, video_counts, method_scores, "operations trained on")
    caption = (
        "Each score with its 95% interval. While the curve still rises, annotating more operations is likely to help; "
        "the table of differences shows whether the last step is significant."
    )
    return ReportFigure("Learning curve", caption, plot)


def build_figures(analysis: Analysis, summary: Summary, sections: ReportSections) -> Iterator[ReportFigure]:
    """Yield all figures of a report, in page order."""
    if analysis.learning_curve:
        yield _plot_learning_curve(analysis, summary)
    if summary.primary_scores[analysis.compared_metrics[0].key] is not None:
        yield _plot_class_scores(analysis, summary)
    yield from _plot_precision_recall(analysis)
    yield from sections.build_figures(analysis, summary)
    if priors := merge_fold_priors(analysis.methods[0]):
        caption = "Each fold's Gaussians at one and two standard deviations. The gray box is the anchor."
        yield ReportFigure("The prior", caption, plot_offsets(priors))
    trained = [method for method in analysis.methods if any(fold.loss_history for fold in method.training.values())]
    if trained:
        yield _plot_training_losses(trained)
