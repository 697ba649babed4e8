"""Finalization of a run: its metrics and report, and each checkpoint's thresholds, scores and card."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from spatialcontext.console import logger
from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.errors import Refusal
from spatialcontext.files import JsonObject, read_json, write_json
from spatialcontext.hub.cards import write_model_card
from spatialcontext.metrics.evaluator import Evaluator
from spatialcontext.metrics.matches import MatchesByFold
from spatialcontext.metrics.thresholds import pool_other_folds
from spatialcontext.reporting.overview import PARENT_RUN_NAME
from spatialcontext.reporting.report import write_report
from spatialcontext.reporting.summary import Analysis, Summary, format_headline, summarize_analysis
from spatialcontext.reporting.tables import build_overall_table
from spatialcontext.runs.directory import FINAL, Run, SplitId
from spatialcontext.runs.migrations import convert_decision_fields
from spatialcontext.runs.records import FORMAT_VERSION, SCORES_FILE
from spatialcontext.tasks.interface import BASELINE_TITLE, Task
from spatialcontext.tasks.registry import TASKS
from spatialcontext.workflows.extension import analyze_extension
from spatialcontext.workflows.ood_frames import find_ood_frames

Configs = dict[SplitId, JsonObject]  # The content of each checkpoint's config.json.


def _analyze_run(
    run: Run, dataset: AnnotatedDataset, controls: Mapping[str, Run], name: str, evaluator: Evaluator
) -> Analysis:
    """Compare the finished folds of `run` with each of the `controls` that has finished them too."""
    method = run.build_method(dataset, name, evaluator)
    folds = {fold: run.folds[fold] for fold in method.training}
    control_methods = [
        control.build_method(dataset, control_name, evaluator).select_folds(list(folds))
        for control_name, control in controls.items()
        if all(map(control.is_finished, folds))
    ]
    pairs = [(control.name, name) for control in control_methods]
    analysis = Analysis(evaluator, dataset, folds, run.settings.roles, [method, *control_methods], pairs=pairs)
    if len(folds) < len(run.folds):
        analysis.notes.append(f"Only {len(folds)} of {len(run.folds)} folds are finished.")
    return analysis


def _add_extension_comparison(base_run: Run, run: Run, summary: Summary) -> None:
    try:
        analysis = analyze_extension(base_run, run, (PARENT_RUN_NAME, "This run"))
    except Refusal as error:
        summary.notes.append(str(error))
        return
    summary.comparisons += summarize_analysis(analysis).comparisons
    summary.notes += analysis.notes


def _write_metrics(run: Run, summary: Summary) -> None:
    is_complete = len(summary.folds) == len(run.folds)
    metrics = {"format_version": FORMAT_VERSION, "complete": is_complete, **summary.primary_scores}
    if controls := dict(list(summary.systems.items())[1:]):
        metrics["controls"] = controls
    if summary.comparisons:
        metrics["comparisons"] = summary.to_json()["comparisons"]
    write_json(run.path / "metrics.json", metrics)


def _read_configs(run: Run, task: Task) -> Configs:
    """Read the configs of the finished checkpoints. A baseline of another model type gets no thresholds or card."""
    configs = {
        split_id: read_json(checkpoint / "config.json")
        for split_id, checkpoint in run.checkpoints.items()
        if run.is_finished(split_id)
    }
    return {split_id: config for split_id, config in configs.items() if config["model_type"] == task.model_type}


def _update_decision_fields(run: Run, task: Task, configs: Configs, matches: MatchesByFold) -> set[SplitId]:
    """Fit each checkpoint's thresholds on the other folds, and update `configs`. Return the splits that changed."""
    changed_splits = set()
    for split_id, config in configs.items():
        class_matches = pool_other_folds(matches, None if split_id == FINAL else int(split_id))
        fields = convert_decision_fields(task.fit_decision_fields(class_matches, config), config)
        fields = json.loads(json.dumps(fields))  # Tuples must equal the stored lists.
        if fields != {name: config.get(name) for name in fields}:
            config |= fields
            write_json(run.get_checkpoint_path(split_id) / "config.json", config)
            changed_splits.add(split_id)
    return changed_splits


def finalize_run(
    run: Run,
    dataset: AnnotatedDataset,
    controls: Mapping[str, Run] | None = None,
    name: str | None = None,
    with_report: bool = True,
    base_run: Run | None = None,
) -> Summary | None:
    """Update all files that are derived from the finished folds of `run`. It is idempotent.

    Args:
        run: The run to finalize.
        dataset: Its data, with images for the gallery.
        controls: Runs to compare it with, by name.
        name: The name of the method in the report. Default: the title of the task, or "Baseline".
        with_report: Also write the HTML report.
        base_run: The run that it extends, to compare it with.

    Returns:
        The summary of the scores, or None if no fold is finished.
    """
    task = TASKS[run.settings.task]
    name = name or (BASELINE_TITLE if task.is_baseline(run.settings.recipe) else task.title)
    summary = None
    changed_splits: set[SplitId] = set()
    with run.get_lock("run"):
        configs = _read_configs(run, task)
        if run.finished_folds:
            analysis = _analyze_run(run, dataset, controls or {}, name, task.evaluator)
            summary = summarize_analysis(analysis)
            if base_run:
                _add_extension_comparison(base_run, run, summary)
            matches = analysis.methods[0].runs[0]
            changed_splits = _update_decision_fields(run, task, configs, matches)
            run.write_predictions(
                task.calibrate_entries(run.read_result(fold).predictions, configs.get(fold, {})) for fold in matches
            )
            _write_metrics(run, summary)
            if with_report:
                write_report(run.path, analysis, summary, partial(find_ood_frames, [run.path]), task.report_sections)
        for split_id in configs:
            if summary:
                scores = {key: summary.primary_scores[key] for key in ("per_class", "intervals")}
                write_json(run.get_checkpoint_path(split_id) / SCORES_FILE, scores)
            write_model_card(run, split_id, task, summary, is_outdated=split_id in changed_splits)
    return summary


def log_summary(summary: Summary, evaluator: Evaluator, output_directory: Path) -> None:
    """Log the table of overall scores, the conclusions, and the path of the report."""
    table = build_overall_table(summary, evaluator).to_text()
    conclusions = "\n".join([*format_headline(summary), *summary.notes])
    logger.info(f"\n{table}\n\n{conclusions}\n\nReport: {output_directory / 'report.html'}")
