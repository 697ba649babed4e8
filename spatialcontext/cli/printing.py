"""Formatting of the JSON results of `inspect`, `evaluate` and `compare` as text for a terminal."""

from collections.abc import Iterator

from spatialcontext.data.issues import ValidationIssue, group_issues
from spatialcontext.files import JsonObject
from spatialcontext.visualization.tables import Table, format_interval, format_number

_SEVERITY_PREFIXES = {"error": "Error", "training": "Stops training", "warning": "Warning", "note": "Note"}
MAX_LISTED_VIDEOS = 12
MAX_ISSUES_PER_GROUP = 10


def _format_issues(entries: list[JsonObject]) -> Iterator[str]:
    if not entries:
        yield "No problem found."
    for issues in group_issues(map(ValidationIssue.from_json, entries)):
        for issue in issues[:MAX_ISSUES_PER_GROUP]:
            yield f"{_SEVERITY_PREFIXES[issue.severity]}: {issue}"
        if len(issues) > MAX_ISSUES_PER_GROUP:
            yield f"  ... and {len(issues) - MAX_ISSUES_PER_GROUP} more like these, which --json lists."


def _format_frame_counts(inspection: JsonObject) -> Iterator[str]:
    yield (
        f"Frames: {inspection['frames']} annotated, of which {inspection['empty_frames']} are empty; "
        f"{inspection['unannotated_frames']} unannotated and left out"
    )
    if prelabeled_count := inspection["prelabelled_frames"]:
        yield f"  Of those, {prelabeled_count} have only pre-labels."


def _format_videos(inspection: JsonObject) -> Iterator[str]:
    frame_counts = inspection["grouping"]["frames_per_video"]
    patients = f" of {inspection['patients']} patients" if inspection["patients"] else ""
    source = f", with ids from {inspection['grouping']['source']}" if frame_counts else ""
    yield f"Videos: {inspection['videos']}{patients}{source}"
    if frame_counts:
        entries = [f"{video} ({count})" for video, count in frame_counts.items()]
        ellipsis = ", ..." if len(entries) > MAX_LISTED_VIDEOS else ""
        yield f"  Frames in each: {', '.join(entries[:MAX_LISTED_VIDEOS])}{ellipsis}"


def _format_optional_sections(inspection: JsonObject) -> Iterator[str]:
    if ignored_count := inspection["ignored_regions"]:
        yield f"Ignored regions (crowds, difficult objects): {ignored_count}\n"
    if label_counts := inspection["frame_labels"]:
        yield f"Frame labels: {', '.join(f'{name} ({count})' for name, count in label_counts.items())}\n"
    if inspection["agreement"]:
        rows = [
            [entry["name"], str(entry["frames"]), format_number(entry["matched"]), format_number(entry["iou"])]
            for entry in inspection["agreement"]
        ]
        yield Table("", "", ["Annotator agreement", "Frames", "Boxes matched", "Mean IoU"], rows).to_text() + "\n"


def format_inspection(inspection: JsonObject) -> str:
    """Format the result of `inspect`."""
    roles = dict.fromkeys(inspection["anchors"], "anchor") | dict.fromkeys(inspection["instruments"], "instrument")
    rows = [[name, str(count), roles.get(name, "dependent")] for name, count in inspection["boxes"].items()]
    lines = [
        f"Format: {inspection['format']}",
        *_format_frame_counts(inspection),
        *_format_videos(inspection),
        "",
        Table("", "", ["Class", "Boxes", "Role"], rows).to_text(),
        "",
        *_format_optional_sections(inspection),
        *_format_issues(inspection["problems"]),
        *(f"Wrote {path}" for path in inspection.get("pictures", [])),
    ]
    return "\n".join(lines)


def format_scores(scores: JsonObject) -> str:
    """Format the result of `evaluate`."""
    # Imported here to keep the start of other commands fast.
    from spatialcontext.tasks.registry import TASKS
    from spatialcontext.workflows.evaluate import build_change_table

    metrics = [metric for metric in TASKS[scores["task"]].evaluator.metrics if metric.mean_key in scores]
    mean_keys = [metric.mean_key for metric in metrics]
    intervals = scores["intervals"]
    rows = [
        [name, *(format_number(class_scores[metric.key]) for metric in metrics)]
        for name, class_scores in scores["per_class"].items()
    ]
    rows.append(["Mean", *(format_number(scores[key]) for key in mean_keys)])
    interval_cells = [format_interval(intervals[key], ".2f") if key in intervals else "" for key in mean_keys]
    rows.append(["95% interval", *interval_cells])
    if len(scores["per_fold"]) > 1:
        for fold, fold_scores in scores["per_fold"].items():
            rows.append([f"Fold {fold}", *(format_number(fold_scores[key]) for key in mean_keys)])
    tables = [Table("", "", ["Class", *(metric.heading for metric in metrics)], rows), build_change_table(scores)]
    return "\n\n".join(table.to_text() for table in tables if table.rows)


def format_verdict_scores(scores: JsonObject) -> str:
    """Format the result of `evaluate --verdicts`."""
    headings = {
        "sensitivity": "Sensitivity",
        "specificity": "Specificity",
        "timing_error": "Mean absolute timing error, s",
        "timing_bias": "Mean delay, s",
    }
    rows = []
    for name, estimates in scores["per_class"].items():
        for key, heading in headings.items():
            value, interval, count = (estimates[key][field] for field in ("value", "interval", "count"))
            rows.append([name, heading, format_number(value), format_interval(interval), str(count)])
    return Table("", "", ["Verdict", "Measure", "Value", "95% interval", "Cases"], rows).to_text()


def format_comparison(results: JsonObject) -> str:
    """Format the result of `compare`."""
    from spatialcontext.reporting.summary import Summary
    from spatialcontext.reporting.tables import build_comparison_table, build_overall_table
    from spatialcontext.tasks.registry import TASKS

    summary = Summary.from_json(results)
    conclusions = "\n".join([*(comparison.verdict for comparison in summary.comparisons), *summary.notes])
    overall_table = build_overall_table(summary, TASKS[summary.task].evaluator)
    return "\n\n".join([conclusions, overall_table.to_text(), build_comparison_table(summary).to_text()])
