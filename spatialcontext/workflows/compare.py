"""`compare`: paired comparisons of runs and results files, on the same folds."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.folds import Folds, resolve_folds
from spatialcontext.data.issues import raise_for_issues
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.validation import ClassRoles, assign_roles
from spatialcontext.errors import DataError, OptionError
from spatialcontext.files import JsonObject, validate_empty_directory, write_json
from spatialcontext.metrics.coco_results import read_coco_results
from spatialcontext.metrics.mask_results import MaskResultsReader, list_mask_files
from spatialcontext.metrics.matches import MatchesByFold
from spatialcontext.options import select_folds
from spatialcontext.reporting.summary import Analysis, summarize_analysis
from spatialcontext.runs.directory import Run
from spatialcontext.runs.methods import (
    MethodResults,
    count_videos_without_predictions,
    find_common_folds,
    load_external_method,
    merge_seeds,
)
from spatialcontext.runs.records import have_same_boxes
from spatialcontext.runs.sources import load_dataset_with_images
from spatialcontext.tasks.interface import Task
from spatialcontext.tasks.registry import DETECTION, TASKS
from spatialcontext.workflows.extension import analyze_extension
from spatialcontext.workflows.ood_frames import find_ood_frames

Source = Path | str
# A results file without predictions for a larger fraction of the videos was presumably not run on them.
MAX_MISSING_VIDEO_FRACTION = 0.25


@dataclass(frozen=True)
class _Benchmark:
    """The task, ground truth and folds on which all methods are scored."""

    task: Task
    dataset: AnnotatedDataset
    roles: ClassRoles
    folds: Folds


def _parse_seed_paths(source: Source | Sequence[Source]) -> list[Path]:
    """Return one path for each seed of a method. `source` is a path, a list of paths, or paths joined by commas."""
    if isinstance(source, str | Path):
        source = [source] if Path(source).exists() else str(source).split(",")
    paths = [Path(path) for path in source]
    if missing := [path for path in paths if not path.exists()]:
        raise DataError(f"{missing[0]} does not exist.")
    return paths


def _build_benchmark(
    runs: Sequence[Run],
    dataset: AnnotatedDataset | None,
    folds: Source | None,
    read_dataset: Callable[[Run], AnnotatedDataset],
) -> _Benchmark:
    """Take the ground truth from one of `runs` with `read_dataset` if there is any, and otherwise from `dataset`."""
    if not runs:
        if dataset is None or folds is None:
            raise OptionError("Results files need --data and --folds, the folds file that they were trained with.")
        raise_for_issues(dataset.issues, "error")
        return _Benchmark(DETECTION, dataset, assign_roles(dataset, dataset.frames), resolve_folds(dataset, folds))
    # Each task in `TASKS` can score the predictions of those before it.
    run = max(runs, key=lambda run: list(TASKS).index(run.settings.task))
    run_dataset = read_dataset(run)
    if dataset is not None and not have_same_boxes(run_dataset, dataset):
        raise DataError(f"{run.path} was scored on other frames or labels than --data has.")
    resolved_folds = run.folds if folds is None else resolve_folds(run_dataset, folds)
    return _Benchmark(TASKS[run.settings.task], run_dataset, run.settings.roles, resolved_folds)


def _load_run(run: Run, benchmark: _Benchmark) -> MethodResults:
    task, folds = benchmark.task, benchmark.folds
    run_dataset = run.read_dataset()
    if not have_same_boxes(run_dataset, benchmark.dataset):
        raise DataError(f"{run.path} was scored on other frames or labels, so it cannot be compared with the rest.")
    if any(set(videos) != set(folds[fold]) for fold, videos in run.folds.items() if fold in folds):
        raise DataError(
            f"{run.path} has other folds, so differences cannot be paired. Train with the same --folds file."
        )
    if run.settings.task == task.name and (conflict := task.find_label_conflict(run_dataset, benchmark.dataset)):
        raise DataError(f"{run.path} has {conflict}, so it was scored on other labels.")
    method = run.build_method(benchmark.dataset, "", task.evaluator)
    return method.select_folds([fold for fold in method.runs[0] if fold in folds])


def _load_results_file(path: Path, benchmark: _Benchmark, notes: list[str]) -> MethodResults:
    """Load COCO results or masks, and validate their coverage of the videos. Small gaps are appended to `notes`."""
    dataset, folds = benchmark.dataset, benchmark.folds
    if mask_paths := list_mask_files(path):
        reader = MaskResultsReader(path, mask_paths, dataset, ())
        results = reader.read_results()
        notes += [f"{path.name}: {note}" for note in reader.list_notes()]
        notes += [
            f"{path.name}: {name} is no class of the data, and is not scored."
            for name in sorted(reader.unmatched_names)
        ]
    else:
        results = read_coco_results(path)
    method = load_external_method("", str(path), results, dataset, folds, benchmark.task.evaluator)
    if not results:
        notes.append(f"{path.name} has no predictions, so every annotation is a false negative.")
        return method
    missing_count = 0
    video_count = 0
    for fold, matches in method.runs[0].items():
        fold_missing_count, fold_video_count = count_videos_without_predictions(dataset, folds[fold], matches)
        if fold_missing_count == fold_video_count:
            raise DataError(
                f"{path} has results for some folds, but none for fold {fold}. Add them, or pass --only-folds."
            )
        missing_count += fold_missing_count
        video_count += fold_video_count
    coverage = f"has no predictions for {missing_count} of the {video_count} videos that have labels"
    if missing_count > MAX_MISSING_VIDEO_FRACTION * video_count:
        raise DataError(f"{path} {coverage}. Run its model on all videos, with a score threshold of 0.")
    if missing_count:
        notes.append(f"{path.name} {coverage}. Their annotations are false negatives.")
    return method


def _hash_matches(matches_by_fold: MatchesByFold) -> bytes:
    digest = hashlib.sha256()
    for fold_matches in matches_by_fold.values():
        for matches in fold_matches.class_matches:
            digest.update(matches.true_positives.tobytes() + matches.source_indices.tobytes())
    return digest.digest()


def _load_method(name: str, seed_paths: Sequence[Path], benchmark: _Benchmark, notes: list[str]) -> MethodResults:
    seeds = []
    paths_by_digest: dict[bytes, Path] = {}
    for path in seed_paths:
        run = Run(path)
        seed = _load_run(run, benchmark) if run.exists else _load_results_file(path, benchmark, notes)
        digest = _hash_matches(seed.runs[0])
        if digest in paths_by_digest:
            raise DataError(
                f"{paths_by_digest[digest]} and {path} have the same predictions, so they are not two seeds. "
                "Give each training run once."
            )
        paths_by_digest[digest] = path
        seeds.append(seed)
    return merge_seeds(name, seeds)


def _build_method_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest path suffixes that are unique."""
    for depth in range(1, 6):
        names = ["/".join(path.absolute().parts[-depth:]) for path in paths]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, 1)]


def _is_extension_pair(paths: Sequence[Path]) -> bool:
    """Return whether `paths` are a run and another that extends it."""
    runs = [Run(path) for path in paths]
    if len(runs) != 2 or not all(run.exists for run in runs):
        return False
    return runs[1].settings.extends == runs[0].settings.fingerprint


def _analyze_methods(names: Sequence[str], seed_paths: Sequence[Sequence[Path]], benchmark: _Benchmark) -> Analysis:
    notes: list[str] = []
    methods = [_load_method(name, paths, benchmark, notes) for name, paths in zip(names, seed_paths, strict=True)]
    common_folds = find_common_folds(methods)
    if not common_folds:
        raise DataError("No fold is finished in all of the runs.")
    if len(common_folds) < len(benchmark.folds):
        notes.append(f"Only fold(s) {', '.join(map(str, common_folds))} are finished in all runs, and are compared.")
    return Analysis(
        benchmark.task.evaluator,
        benchmark.dataset,
        {fold: benchmark.folds[fold] for fold in common_folds},
        benchmark.roles,
        [method.select_folds(common_folds) for method in methods],
        pairs=[(names[0], name) for name in names[1:]],
        notes=notes,
    )


def compare(
    *sources: Source | Sequence[Source],
    data: Any = None,
    folds: Source | None = None,
    videos: str | None = None,
    only_folds: Sequence[int] = (),
    out: Source | None = None,
    columns: Sequence[str] = (),
    skip_empty: bool = False,
) -> JsonObject:
    """Compare each later method with the first, on the same folds, with 95% intervals over videos and seeds.

    Args:
        *sources: Two or more methods. Each is a run directory, a COCO results file, or a list of them, one for each
            seed.
        data: The annotations. Required if no source is a run, and for the gallery's images if a run's data has moved.
        folds: The folds file. Required if no source is a run.
        videos: The source of the video ids in `data`, as for `inspect`.
        only_folds: Compare on these folds only. Default: all that every method has finished.
        out: An empty directory for the report and `results.json`.
        columns: The column mapping of `data`, as for `inspect`.
        skip_empty: Skip the frames of `data` that have no annotation.

    Returns:
        The content of `results.json`. `systems` has the scores of each method. Each entry of `comparisons` has the
        `difference` of method `b` minus method `a`, with its `interval` and a `verdict`.

    Raises:
        OptionError: There are fewer than two sources, or `data` or `folds` is missing.
        DataError: The sources cannot be read, differ in labels or folds, or miss over a quarter of the videos.
        LeakageError: A model is known to have trained on a video that is scored.
        OutputConflictError: `out` is not empty.
    """
    seed_paths = [_parse_seed_paths(source) for source in sources]
    if len(seed_paths) < 2:
        raise OptionError(f"Give at least two runs or results files to compare, not {len(seed_paths)}.")
    if out is not None:
        validate_empty_directory(Path(out))
    all_paths = [path for paths in seed_paths for path in paths]
    runs = [run for run in map(Run, all_paths) if run.exists]
    dataset = None
    if data is not None:
        dataset = load_annotated_dataset(data, videos, decode=False, columns=columns, skip_empty=skip_empty)
    names = _build_method_names([paths[0] for paths in seed_paths])
    if _is_extension_pair(all_paths) and dataset is None and folds is None and not only_folds:
        analysis = analyze_extension(runs[0], runs[1], (names[0], names[1]), with_images=out is not None)
    else:
        read_dataset: Callable[[Run], AnnotatedDataset] = Run.read_dataset
        if out is not None and runs:  # The gallery needs the images, which are paired with frames once decoded.
            decoded_dataset = None if data is None else load_annotated_dataset(data, videos, columns=columns)
            read_dataset = partial(load_dataset_with_images, data=decoded_dataset)
        benchmark = _build_benchmark(runs, dataset, folds, read_dataset)
        benchmark = replace(benchmark, folds=select_folds(benchmark.folds, only_folds))
        analysis = _analyze_methods(names, seed_paths, benchmark)
    analysis.featured_count = len(names)
    summary = summarize_analysis(analysis)
    results = summary.to_json()
    if out is not None:
        from spatialcontext.reporting.report import write_report

        write_report(
            Path(out), analysis, summary, partial(find_ood_frames, all_paths), TASKS[summary.task].report_sections
        )
        write_json(Path(out) / "results.json", results)
    return results
