"""`evaluate --verdicts`: score a frame-label model's verdict on each recording against the raters'."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from spatialcontext.console import logger
from spatialcontext.data.case_alignment import get_recording_cases
from spatialcontext.data.case_ids import VIDEO_ID_HINT, build_recording_frame, normalize_video_id, resolve_case_ids
from spatialcontext.data.dataset import Frame, normalize_name
from spatialcontext.data.formats.verdict_table import VerdictRow, read_verdict_table
from spatialcontext.data.frame_names import remove_video_suffix
from spatialcontext.data.recording_files import select_recordings
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import CheckpointError, DataError, LeakageError
from spatialcontext.files import read_json, write_json, write_text
from spatialcontext.inference.loading import resolve_model
from spatialcontext.inference.video.annotate import annotate_video
from spatialcontext.inference.video.statistics import VideoStatistics
from spatialcontext.inference.video.verdicts import ALL_LABELS
from spatialcontext.metrics.class_mapping import match_classes
from spatialcontext.metrics.evaluator import Scores
from spatialcontext.metrics.scores import to_json_value
from spatialcontext.metrics.verdicts import Verdict, score_verdicts
from spatialcontext.options import EvaluateOptions, PredictOptions
from spatialcontext.runs.directory import Run
from spatialcontext.structures.findings import Findings
from spatialcontext.tasks.registry import FRAME_LABELS
from spatialcontext.training.leakage import check_evaluation, has_tuned_thresholds
from spatialcontext.video.decoding import VideoSource
from spatialcontext.visualization.tables import Table, format_number
from spatialcontext.workflows.predict import load_pipeline
from spatialcontext.workflows.recordings import list_input_files


class _RatedRecording(NamedTuple):
    path: Path
    case: Frame  # Without an image. It has the recording's name, digest, video id and patient id.
    row: VerdictRow


def _resolve_cases(root: Path, paths: Sequence[Path], run: Run, rule: str | None) -> dict[Path, Frame]:
    run_cases = get_recording_cases(run.read_dataset()) if run.exists else {}
    known_cases = {digest: min(ids) for digest, ids in run_cases.items()}
    names = [path.relative_to(root).as_posix() if root.is_dir() else path.name for path in paths]
    parsed = [build_recording_frame(name, root, path) for name, path in zip(names, paths, strict=True)]
    cases = resolve_case_ids(parsed, rule, known_cases=known_cases)
    frames = {}
    for index, (path, name) in enumerate(zip(paths, names, strict=True)):
        frame = frames[path] = Frame(name, name, None, 0, 0, Findings(), np.empty(0))
        frame.recording_digest = cases.recording_digests[index]
        frame.video = known_cases.get(frame.recording_digest or "") or cases.video_ids[index]
        frame.patient = cases.patient_ids[index]
        if frame.video is None:
            raise DataError(f"{name} has no case id from {cases.source}. {VIDEO_ID_HINT}")
    return frames


def _validate_time(path: Path, row: VerdictRow, location: str) -> None:
    source = VideoSource(path)
    with source.container:
        duration = source.get_duration()
    if row.time is not None and duration and row.time > duration:
        raise DataError(
            f"{location} with a time of {row.time:g} s, but it lasts {duration:.0f} s. Write it as seconds or MM:SS."
        )


def _get_name_keys(name: str) -> set[str | None]:
    path = PurePosixPath(remove_video_suffix(name.replace("\\", "/")))
    return {normalize_video_id("/".join(path.parts[index:])) for index in range(len(path.parts))}


def _find_rated_recordings(root: Path, table_path: Path, run: Run, rule: str | None) -> list[_RatedRecording]:
    """Match each row of the table to the one recording whose path ends with its name."""
    if not root.exists():
        raise DataError(f"{root} does not exist. With --verdicts, DATA is a recording or a directory of them.")
    rows = read_verdict_table(table_path)
    paths = select_recordings(root, list_input_files(root)) if root.is_dir() else [root]
    if not paths:
        raise DataError(f"{root} contains no recording.")
    cases = _resolve_cases(root, paths, run, rule)
    paths_by_key = defaultdict(list)
    for path, case in cases.items():
        for key in _get_name_keys(case.name):
            paths_by_key[key].append(path)
    recordings: dict[Path, _RatedRecording] = {}
    for row in rows:
        matches = paths_by_key[normalize_video_id(row.recording.replace("\\", "/"))]
        location = f"Line {row.line} of {table_path} names {row.recording!r}"
        if len(matches) != 1:
            raise DataError(f"{location}, which matches {len(matches)} recordings. Give its path below {root}.")
        if matches[0] in recordings:
            raise DataError(f"{location} again. Keep one row for each recording.")
        _validate_time(matches[0], row, location)
        recordings[matches[0]] = _RatedRecording(matches[0], cases[matches[0]], row)
    return list(recordings.values())


def _match_columns(titles: Sequence[str], labels: Sequence[str], class_pairs: Sequence[str]) -> dict[str, str]:
    """Map column titles to verdict names. A single column, or `reached`, is the verdict on all labels."""
    main_name = ALL_LABELS if len(labels) > 1 else labels[0]
    names = list(dict.fromkeys([*labels, main_name]))
    is_label = {title: normalize_name(title) in map(normalize_name, names) for title in titles}
    main_titles = [title for title in titles if len(titles) == 1 or normalize_name(title) in ("reached", "verdict")]
    default_pairs = [f"{title}={main_name}" for title in main_titles if not is_label[title] and "=" not in title]
    return match_classes(titles, names, [*default_pairs, *class_pairs])


def _select_checkpoint(model: str, case: Frame) -> str:
    """Return the fold of the run `model` that holds out `case`, or else `model`."""
    run = Run(model)
    for fold in run.finished_folds if run.exists else ():
        if normalize_video_id(case.video) in map(normalize_video_id, run.folds[fold]):
            return str(run.get_checkpoint_path(fold))
    return model


def _verify_held_out(model: str, case: Frame, other_cases: bool) -> bool:
    directories = resolve_model(model).directories
    if has_tuned_thresholds(directories[0], [case], other_cases):
        raise LeakageError(
            f"{directories[0].parent} has one finished fold, so its thresholds were fitted on the case of {case.name}. "
            "Train its other folds, or leave that recording out."
        )
    fingerprints = [TrainingFingerprints.from_checkpoint(directory) for directory in directories]
    return check_evaluation(directories, fingerprints, [case], other_cases)


def _predict_verdicts(models: Mapping[Path, str], device: str | None) -> dict[Path, VideoStatistics]:
    """Annotate each recording with its entry in `models`, as `predict` does by default."""
    options = PredictOptions(draw=False, device=device)
    get_pipeline = lru_cache(1)(load_pipeline)
    results = {}
    for number, path in enumerate(sorted(models, key=models.__getitem__), 1):
        logger.info(f"{path.name} ({number} of {len(models)})")
        with tempfile.TemporaryDirectory() as directory:
            results[path] = annotate_video(get_pipeline(models[path], options), path, Path(directory), options)
        if results[path].seen_in_training:
            raise LeakageError(
                f"The model was trained on frames of {path}, so its scores would be too high. Leave it out, or give it "
                "its id in the model's run with --videos, so that the fold that holds it out is used."
            )
        if results[path].damage:
            raise DataError(f"{path} is damaged ({results[path].damage}), so its verdict is unknown. Leave it out.")
        if not results[path].reached:
            raise DataError(f"{path} is too short for a verdict, which needs {options.min_duration:g} s. Leave it out.")
    return results


def _collect_verdicts(
    recordings: Sequence[_RatedRecording],
    results: Mapping[Path, VideoStatistics],
    title: str,
    name: str,
    is_timed: bool,
) -> dict[str, Verdict]:
    """Return, by recording name, the verdicts of the column `title` beside the model's for the label `name`."""
    return {
        case.name: Verdict(
            case_id=case.group_id,
            is_reached=row.verdicts[title],
            time=row.time if is_timed and row.verdicts[title] else None,
            predicted_time=results[path].reached[name],
        )
        for path, case, row in recordings
        if title in row.verdicts
    }


def _build_detail_table(verdicts: Mapping[str, Mapping[str, Verdict]]) -> Table:
    rows = []
    for name, verdicts_by_recording in verdicts.items():
        for recording, (_, is_reached, time, predicted_time) in verdicts_by_recording.items():
            reached_cells = ["yes" if flag else "no" for flag in (is_reached, predicted_time is not None)]
            times = ["" if value is None else format_number(value) for value in (time, predicted_time)]
            rows.append([recording, name, *reached_cells, *times])
    return Table("verdicts", "", ["recording", "label", "raters", "model", "raters' time", "model's time"], rows)


def evaluate_verdicts(root: Path, model: str, table_path: Path, options: EvaluateOptions) -> Scores:
    """Run `model` on the recordings below `root` that the table names, and return the scores of each verdict."""
    resolved_model = resolve_model(model)
    if resolved_model.task != FRAME_LABELS.name:
        raise CheckpointError(f"--verdicts is for a model that was trained with --labels, and {model} was not.")
    run = Run(model) if Run(model).exists else Run(resolved_model.directories[0].parent)
    recordings = _find_rated_recordings(root, table_path, run, options.videos)
    labels = list(read_json(resolved_model.directories[0] / "config.json")["id2label"].values())
    titles = list(dict.fromkeys(title for recording in recordings for title in recording.row.verdicts))
    mapping = _match_columns(titles, labels, options.classes)
    models = {path: _select_checkpoint(model, case) for path, case, _ in recordings}
    held_out_flags = [_verify_held_out(models[path], case, options.other_cases) for path, case, _ in recordings]

    results = _predict_verdicts(models, options.device)
    verdicts = {
        name: _collect_verdicts(recordings, results, title, name, is_timed=len(titles) == 1 or name == ALL_LABELS)
        for title, name in mapping.items()
    }
    left_out = [title for title in titles if title not in mapping]
    notes = [f"Not scored, since they name no label: {', '.join(left_out)}. See --classes."] if left_out else []
    if all(recording.row.time is None for recording in recordings):
        notes.append("No timing is scored, since the table has no column `time` with a value.")
    if not all(held_out_flags):
        notes.append("We cannot tell whether the model trained on these cases. If it did, the scores are too high.")
    per_class = {name: asdict(score_verdicts(list(entries.values()))) for name, entries in verdicts.items()}
    scores: Scores = {"task": "verdicts", "per_class": to_json_value(per_class), "recordings": len(recordings)}
    scores |= {"held_out": all(held_out_flags), "left_out": left_out, "notes": notes}
    if options.out is not None:
        write_json(options.out / "metrics.json", scores)
        write_text(options.out / "verdicts.csv", _build_detail_table(verdicts).to_csv())
    return scores
