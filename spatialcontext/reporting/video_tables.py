"""The scores of each case. A case is shown under an alias, since its id may identify a patient."""

from collections.abc import Iterator

import numpy as np

from spatialcontext.metrics.evaluator import AggregateMetric
from spatialcontext.metrics.matches import compute_nanmean, index_cases
from spatialcontext.reporting.summary import Analysis
from spatialcontext.runs.methods import MethodResults
from spatialcontext.visualization.tables import Table, format_number

MAX_VIDEO_ROWS = 200  # For each fold.


def _format_case_scores(method: MethodResults, aggregate: AggregateMetric) -> list[str]:
    """Return the value of `aggregate` for each case, fold by fold, averaged over the seeds."""
    cells: list[str] = []
    for seeds in method.get_statistic_grid(aggregate):
        case_count = len(seeds[0][0].support)
        one_hot_weights = np.eye(min(case_count, MAX_VIDEO_ROWS), case_count)
        values = [statistic.compute_weighted(one_hot_weights) for seed in seeds for statistic in seed]
        cells += map(format_number, compute_nanmean(values, 0))
    return cells


def _build_class_columns(analysis: Analysis, method: MethodResults) -> Iterator[list[str]]:
    """Yield a column, with its heading, for each metric of `method` and each class."""
    available_keys = next(iter(method.runs[0].values())).statistics
    for metric in analysis.evaluator.metrics:
        if metric.key in available_keys:
            for label, name in enumerate(analysis.dataset.classes):
                heading = f"{method.name}: {metric.name} of {name}"
                yield [heading, *_format_case_scores(method, AggregateMetric(name, name, metric, [label]))]


def build_video_tables(analysis: Analysis) -> tuple[Table, Table]:
    """Return the table of scores, whose CSV also has each metric by class, and the table of aliases."""
    rows: list[list[str]] = []
    alias_rows = []
    for fold, frames in analysis.frames_by_fold.items():
        case_ids, case_indices = index_cases(frames)
        is_scored = list(map(analysis.evaluator.is_frame_scored, frames))
        for index, case_id in enumerate(case_ids[:MAX_VIDEO_ROWS]):
            alias = f"V{len(rows) + 1}"
            frame_count = (case_indices[is_scored] == index).sum()
            rows.append([alias, str(fold), str(frame_count)])
            alias_rows.append([alias, case_id])
    aggregate = analysis.compared_metrics[0]
    for method in analysis.methods:
        for row, cell in zip(rows, _format_case_scores(method, aggregate), strict=True):
            row.append(cell)
    header = ["Video", "Fold", "Frames", *(method.name for method in analysis.methods)]
    caption = (
        f"{aggregate.name} over the classes that each video has. A patient's videos count as one. The gallery maps "
        "these aliases to video ids. The CSV file also has each metric by class."
    )
    class_columns = [column for method in analysis.methods for column in _build_class_columns(analysis, method)]
    score_table = Table("per_video", "Per video", header, rows, caption, csv_columns=class_columns)
    return score_table, Table("key", "Videos in the report", ["Alias", "Video or patient"], alias_rows)
