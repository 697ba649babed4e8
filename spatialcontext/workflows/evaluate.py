"""`evaluate`: the scores of a trained model, or of any tool's COCO results or masks."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_video_ids
from spatialcontext.data.folds import resolve_folds
from spatialcontext.data.issues import log_warnings, raise_for_issues
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.validation import assign_roles
from spatialcontext.errors import DataError, LeakageError, OptionError
from spatialcontext.files import validate_empty_directory, write_json
from spatialcontext.metrics.coco_results import (
    CocoResults,
    parse_coco_results,
    read_coco_results,
    remap_result_classes,
    validate_category_ids,
)
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.mask_results import MaskResultsReader, list_mask_files
from spatialcontext.options import EvaluateOptions
from spatialcontext.reporting.summary import Analysis, summarize_analysis
from spatialcontext.runs.directory import Run
from spatialcontext.runs.methods import MethodResults, match_folds
from spatialcontext.schemas import expand_options
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.registry import DETECTION, TASKS
from spatialcontext.visualization.tables import Table, format_interval, format_number
from spatialcontext.workflows.ood_frames import find_ood_frames

PredictionSource = Path | str | CocoResults


class _LoadedResults(NamedTuple):
    results: CocoResults
    unmatched_classes: list[str]  # Those that the data does not have.
    notes: list[str]
    has_numeric_classes: bool  # The source gives ids and not names, so they may be permuted.


def _is_model(source: PredictionSource, options: EvaluateOptions) -> bool:
    """Return whether `source` is a model to run. With --folds, a run stands for its out-of-fold predictions."""
    if isinstance(source, list):
        return False
    path = Path(source)
    if Run(path).exists:
        return options.folds is None
    is_hub_id = not path.exists() and path.suffix.lower() != ".json"
    return is_hub_id or (path / "config.json").is_file()


def _describe_missing_predictions(dataset: AnnotatedDataset, predictions: Mapping[Frame, Findings]) -> list[str]:
    notes = []
    videos = dataset.scored_videos
    if missing_videos := videos - get_video_ids(predictions):
        notes.append(
            f"{len(missing_videos)} of {len(videos)} videos have no predictions, so their annotations are false "
            "negatives."
        )
    predicted_names = {name for findings in predictions.values() for name in (*findings.names, *findings.frame_labels)}
    if missing_names := [name for name in dataset.classes if name not in predicted_names]:
        notes.append(
            f"These classes have no predictions, so their annotations are false negatives: {', '.join(missing_names)}. "
            "See --classes."
        )
    return notes


def _read_results(source: PredictionSource) -> CocoResults:
    """A run gives its scores before each fold's shift, so that the thresholds are refitted to those of its report."""
    if isinstance(source, list) or not (run := Run(Path(source))).exists:
        return read_coco_results(source)
    return [entry for fold in run.finished_folds for entry in run.read_result(fold).predictions]


def _load_results(source: PredictionSource, dataset: AnnotatedDataset, options: EvaluateOptions) -> _LoadedResults:
    if mask_paths := list_mask_files(source):
        reader = MaskResultsReader(Path(str(source)), mask_paths, dataset, options.classes)
        return _LoadedResults(reader.read_results(), sorted(reader.unmatched_names), reader.list_notes(), True)
    results = _read_results(source)
    if results and ("scores" in results[0] or "probabilities" in results[0]):
        raise DataError(
            "The results are a classifier's outputs, not boxes. Evaluate the model itself, or see its run's report."
        )
    results, unmatched_classes = remap_result_classes(results, dataset, options.classes)
    return _LoadedResults(results, unmatched_classes, [], bool(results) and "category" not in results[0])


def _analyze_results(data: Any, source: PredictionSource, options: EvaluateOptions) -> tuple[Analysis, list[str]]:
    """Return the analysis of COCO results, and the names of the classes that only the results have."""
    if options.labels:
        raise OptionError("--labels is for a model that was trained with --labels.")
    dataset = load_annotated_dataset(
        data, options.videos, decode=options.out is not None, columns=options.columns, skip_empty=options.skip_empty
    )
    raise_for_issues(dataset.issues, "error")
    results, unmatched_classes, notes, has_numeric_classes = _load_results(source, dataset, options)
    predictions = parse_coco_results(results, dataset)
    if leaked_count := sum(findings.seen_in_training for findings in predictions.values()):
        raise LeakageError(
            f"The model behind these results was trained on {leaked_count} of their frames, so its scores would be "
            "optimistic. Run it on other videos, or evaluate its run's predictions.json."
        )
    if has_numeric_classes:
        validate_category_ids(predictions, dataset, "the results")

    notes += _describe_missing_predictions(dataset, predictions)
    if unmatched_classes:
        notes.insert(0, f"Not scored, since only the results have them: {', '.join(unmatched_classes)}. See --classes.")
    folds = {0: dataset.all_videos} if options.folds is None else resolve_folds(dataset, options.folds)
    matches = match_folds(predictions, dataset, folds, DETECTION.evaluator)
    method = MethodResults("Results", [matches], is_held_out=options.other_cases)
    roles = assign_roles(dataset, dataset.frames)
    return Analysis(DETECTION.evaluator, dataset, folds, roles, [method], notes=notes), unmatched_classes


def _report_data_warnings(analysis: Analysis) -> None:
    """Log the warnings about the data. The notes get only counts, because a report must not contain file names."""
    dataset = analysis.dataset
    if any(frame.video is None for frame in dataset.frames):
        analysis.notes.append("Some frames have no video id, and count as one video. For intervals, give --videos.")
    log_warnings(dataset.issues)
    if warning_count := sum(issue.severity == "warning" for issue in dataset.issues):
        analysis.notes.append(f"The data has {warning_count} warning(s), which `spatialcontext inspect` lists.")
    if count := dataset.unannotated_count:
        analysis.notes.append(
            f"{count} frame(s) have no annotation or only unconfirmed pre-labels, and are not scored."
        )


def build_change_table(scores: Scores) -> Table:
    """Return the table of a model's changes from its cross-validated scores. It has no rows for a results file."""
    rows = [
        [
            change["name"],
            format_number(change["cross_validated"]),
            format_number(scores[key]),
            format_number(change["change"], format_spec="+.3f"),
            format_interval(change["interval"], "+.3f"),
        ]
        for key, change in scores.get("changes", {}).items()
    ]
    header = ["Measure", "Cross-validated", "Here", "Change", "95% interval"]
    caption = "Over the classes of both the model and the data. An interval requires all of the model's classes."
    return Table("changes", "Change from cross-validation", header, rows, caption)


@expand_options(EvaluateOptions)
def evaluate(data: Any, predictions: PredictionSource, options: EvaluateOptions) -> Scores:
    """Score a trained model, or any tool's COCO results or masks, against annotations.

    Args:
        data: An annotation file, a directory, a Hub dataset id, or a `Dataset` or `DatasetDict`.
        predictions: A model: a run, a checkpoint, an export or a Hub id. Or COCO results: a file, a directory of files,
            or a list of entries. Or a directory with a PNG mask for each frame.
        **options: The options of `spatialcontext evaluate`, as keyword arguments.

    Returns:
        The scores, with the keys of a run's `metrics.json`, and also `task`, `notes` and `left_out` (the classes that
        only one side has). For a model, also its `thresholds` and the `changes` from its cross-validated scores.
        With `verdicts`, `data` is recordings, and `per_class` has the sensitivity, specificity and timing of each.

    Raises:
        OptionError: An option is invalid, or does not apply to this kind of `predictions`.
        DataError: The data or the results cannot be read, or do not match.
        LeakageError: The model has, or might have, trained on these cases.
        CheckpointError: The model cannot be fetched or loaded.
        OutputConflictError: `out` is not empty.
    """
    if options.out is not None:
        validate_empty_directory(options.out)
    if options.verdicts is not None:
        from spatialcontext.workflows.evaluate_verdicts import evaluate_verdicts

        if options.labels or options.folds is not None:
            raise OptionError("--verdicts scores whole recordings. Leave out --labels and --folds.")
        return evaluate_verdicts(Path(data), str(predictions), options.verdicts, options)
    is_model = _is_model(predictions, options)
    if is_model:
        # These import torch, which results files do not need.
        from spatialcontext.workflows.evaluated_model import resolve_evaluated_model
        from spatialcontext.workflows.external_validation import analyze_model, compute_changes

        if options.folds is not None:
            raise OptionError("--folds is for results files. A model is scored on all frames at once.")
        model = resolve_evaluated_model(str(predictions))
        analysis, unmatched_classes, thresholds = analyze_model(data, model, options)
    else:
        analysis, unmatched_classes = _analyze_results(data, predictions, options)
    _report_data_warnings(analysis)

    summary = summarize_analysis(analysis)
    scores = summary.primary_scores | {"task": summary.task, "left_out": unmatched_classes, "notes": summary.notes}
    if is_model:
        scores["thresholds"] = thresholds
        scores["changes"] = compute_changes(model, analysis, scores)
    if options.out is not None:
        from spatialcontext.reporting.report import write_report

        analysis.extra_tables.append(build_change_table(scores))
        sources = [] if is_model or isinstance(predictions, list) else [Path(predictions)]
        write_report(
            options.out, analysis, summary, partial(find_ood_frames, sources), TASKS[summary.task].report_sections
        )
        write_json(options.out / "metrics.json", scores)
    return scores
