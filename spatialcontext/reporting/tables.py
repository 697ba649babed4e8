"""The tables that the reports of all tasks share."""

from collections.abc import Sequence
from itertools import compress

from spatialcontext.data.dataset import UNKNOWN, Frame, get_video_ids
from spatialcontext.metrics.bootstrap import MIN_VIDEOS
from spatialcontext.metrics.evaluator import Evaluator, Scores
from spatialcontext.reporting.sections import ReportSections
from spatialcontext.reporting.summary import Analysis, Summary, get_scored_classes
from spatialcontext.visualization.tables import NumericCell, Table, format_interval, format_number, format_with_interval


def _format_mean_and_std(scores: Scores, key: str, class_name: str | None = None) -> NumericCell:
    means, stds = scores, scores["std"]
    if class_name is not None:
        means, stds = means["per_class"][class_name], stds["per_class"][class_name]
    return format_number(means.get(key), stds.get(key))


def _format_p_value(p_value: float | None) -> NumericCell:
    return NumericCell("< 0.001") if p_value is not None and p_value < 0.001 else format_number(p_value)


def build_overall_table(summary: Summary, evaluator: Evaluator) -> Table:
    """Return a row for each method, with its main scores and the intervals of the compared metrics."""
    all_scores = summary.systems.values()
    keys = [key for key in evaluator.columns if any(scores.get(key) is not None for scores in all_scores)]
    has_recipes = any("budget" in scores for scores in all_scores)
    header = ["Method", *(evaluator.columns[key] for key in keys)]
    measures = {key: name for key, name in summary.measures.items() if key in evaluator.columns}
    header += [f"95% interval of {name}" for name in measures.values()]
    if has_recipes:
        header.append("Recipe")
    rows = []
    for name, scores in summary.systems.items():
        row = [name, *(_format_mean_and_std(scores, key) for key in keys)]
        row += [format_interval(scores["intervals"].get(key, [None])) for key in measures]
        if has_recipes:
            row.append(scores.get("budget", {}).get("recipe", "unknown"))
        rows.append(row)
    caption = "Mean ± standard deviation over folds." if len(summary.folds) > 1 else ""
    return Table("overall", "Overall", header, rows, caption)


def build_data_table(analysis: Analysis, sections: ReportSections) -> Table:
    """Return the frame, video and box counts of each class, over the frames that it is scored on."""
    scored_labels = sections.get_scored_labels(analysis.held_out_frames)
    rows = []
    total_box_count = 0

    def format_row(name: str, scored_count: int, positives: Sequence[Frame], box_count: int) -> list[str]:
        fraction = f"{len(positives) / scored_count:.0%}" if scored_count else "n/a"
        counts = (scored_count, len(positives), fraction, len(get_video_ids(positives)), box_count)
        return [name, *map(str, counts)]

    for label, name in enumerate(analysis.dataset.classes):
        positives = list(compress(analysis.held_out_frames, scored_labels[:, label] == 1))
        box_count = sum(int((frame.ground_truth.labels == label).sum()) for frame in positives)
        total_box_count += box_count
        rows.append(format_row(name, int((scored_labels[:, label] != UNKNOWN).sum()), positives, box_count))
    rows.append(format_row("All frames", len(analysis.scored_frames), analysis.scored_frames, total_box_count))
    header = ["Class", "Scored frames", "Frames", "Fraction of frames", "Videos", "Boxes"]
    if not total_box_count:
        header, *rows = (row[:-1] for row in [header, *rows])
    caption = "The frames that each class is scored on, and those of them that contain it."
    return Table("data", "The data", header, rows, caption)


def build_class_table(analysis: Analysis, summary: Summary) -> Table:
    """Return the primary method's scores for each class, with intervals."""
    primary = analysis.methods[0]
    metrics = [metric for metric in analysis.get_interval_metrics(primary) if metric.is_in_class_table]
    scored_classes = get_scored_classes(summary.primary_scores)
    rows = []
    for name in scored_classes:
        values = summary.primary_scores["per_class"][name]
        intervals = summary.primary_scores["class_intervals"][name]
        rows.append([name, *(format_with_interval(values[metric.key], intervals[metric.key]) for metric in metrics)])
    caption = f"{primary.name}, with 95% intervals. Sensitivity and precision are at the model's thresholds."
    if unscored_classes := sorted(set(summary.classes) - set(scored_classes)):
        caption += f" Omitted, because they have no scored positive: {', '.join(unscored_classes)}."
    return Table("by_class", "Each class", ["Class", *(metric.heading for metric in metrics)], rows, caption)


def build_comparison_table(summary: Summary) -> Table:
    """Return each tested difference between two methods, with its interval and p-values."""
    rows = []
    for comparison in summary.comparisons:
        difference = format_number(comparison.difference, format_spec="+.3f")
        interval = format_interval(comparison.interval, "+.3f")
        p_values = (comparison.p, comparison.p_holm, comparison.p_paired_t, comparison.p_corrected_t)
        rows.append([comparison.b, comparison.a, comparison.measure, difference, interval])
        rows[-1] += map(_format_p_value, p_values)
    header = ["Method", "Baseline", "Metric", "Difference", "95% interval"]
    header += ["p", "p, Holm", "p, paper's t", "p, corrected t"]
    caption = (
        "The interval and p come from a paired bootstrap over videos and seeds; the conclusion uses p after Holm's"
        " correction. The paper's test is a one-sided paired t-test over folds, which ignores that their training sets"
        " overlap. The last column corrects for that overlap."
    )
    if any(comparison.conclusion == "too_few_videos" for comparison in summary.comparisons):
        caption += f" A class in fewer than {MIN_VIDEOS} videos may differ by any amount, which raises p."
    return Table("differences", "Differences", header, rows, caption, key_column_count=3)


def build_class_by_method_table(summary: Summary, evaluator: Evaluator, class_noun: str) -> Table:
    """Return a column for each method, and a row for each class and metric, so that many classes fit on a page."""
    roles = dict.fromkeys(summary.anchors, "anchor") | dict.fromkeys(summary.dependents, "dependent")
    default_role = "instrument" if roles else class_noun
    rows = []
    for name in get_scored_classes(summary.primary_scores):
        for metric in evaluator.metrics:
            if any(metric.key in scores["per_class"][name] for scores in summary.systems.values()):
                cells = [_format_mean_and_std(scores, metric.key, name) for scores in summary.systems.values()]
                rows.append([name, roles.get(name, default_role), metric.name, *cells])
    caption = "Mean ± standard deviation over the folds that have the class." if len(summary.folds) > 1 else ""
    header = ["Class", "Role", "Metric", *summary.systems]
    return Table("per_class", "Each class, by method", header, rows, caption, key_column_count=3)


def build_fold_table(analysis: Analysis, summary: Summary) -> Table:
    """Return a column for each fold, and a row for each method and aggregate metric."""
    rows = []
    for method in analysis.methods:
        scores = summary.systems[method.name]
        for key, name, metric, _ in analysis.get_aggregate_metrics(method):
            if not metric.is_per_class:
                cells = [format_number(fold_scores[key]) for fold_scores in scores["per_fold"].values()]
                cells += [format_number(scores[key]), format_interval(scores["intervals"][key])]
                rows.append([method.name, name, *cells])
    header = ["Method", "Metric", *(f"Fold {fold}" for fold in summary.folds), "Mean", "95% interval"]
    return Table("per_fold", "Per fold", header, rows, key_column_count=2)


def format_input_size(input_size: Sequence[int] | None, inference_passes: str | None) -> str:
    """Return "HEIGHTxWIDTH", followed by the description of `inference_passes` if there is one."""
    size = "x".join(map(str, input_size)) if input_size else "none"
    return f"{size} ({inference_passes})" if inference_passes else size


def build_budget_table(summary: Summary) -> Table:
    """Return the training setup and time of each method that has a training record."""
    rows = []
    for name, scores in summary.systems.items():
        if budget := scores.get("budget"):
            setup = [budget["recipe"], budget["start"] or "none", format_input_size(budget["size"], budget["looks"])]
            schedule = [budget["epochs"] or "none", budget.get("steps") or "n/a", scores["seeds"]]
            cost = [round(budget["seconds_per_fold"]), budget["hardware"]]
            rows.append([name, *setup, *map(str, schedule + cost)])
    header = ["Method", "Recipe", "Initial weights", "Input size", "Epochs", "Steps", "Seeds"]
    header += ["Seconds per fold", "Hardware"]
    return Table("budget", "Training budget", header, rows)


def build_learning_curve_table(analysis: Analysis, summary: Summary) -> Table:
    header = ["Operations"]
    for metric_name in summary.measures.values():
        header += [metric_name, "95% interval"]
    rows = []
    for name in analysis.learning_curve:
        scores = summary.systems[name]
        row: list[str] = [format_number(scores["budget"]["training_videos"], format_spec=".1f")]
        for key in summary.measures:
            row += [format_number(scores[key]), format_interval(scores["intervals"][key])]
        rows.append(row)
    return Table("learning_curve", "Learning curve", header, rows, "By the mean number of training videos of a fold.")


def build_tables(analysis: Analysis, summary: Summary, sections: ReportSections) -> list[Table]:
    """Return a report's non-empty tables in page order, except for those of `build_video_tables`."""
    score_tables = [
        build_class_table(analysis, summary),
        build_overall_table(summary, analysis.evaluator),
        *analysis.extra_tables,
        build_learning_curve_table(analysis, summary),
        *sections.build_tables(analysis, summary),
        build_comparison_table(summary),
        build_class_by_method_table(summary, analysis.evaluator, sections.class_noun),
        build_fold_table(analysis, summary),
        build_budget_table(summary),
    ]
    if recipe_name := summary.primary_scores.get("budget", {}).get("recipe"):
        for table in score_tables:
            table.note = f"{analysis.methods[0].name}: recipe {recipe_name}."
    return [table for table in (build_data_table(analysis, sections), *score_tables) if table.rows]
