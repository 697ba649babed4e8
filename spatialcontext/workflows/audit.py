"""`audit`: rank a detector run's frames by the probability of a label error, from its out-of-fold predictions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from spatialcontext.annotation.label_issues import AuditedFrame, rank_frames_by_label_error
from spatialcontext.console import logger
from spatialcontext.data.dataset import AnnotatedDataset, Frame
from spatialcontext.errors import CheckpointError
from spatialcontext.files import populate_directory_atomically, validate_empty_directory, write_text
from spatialcontext.metrics.coco_results import parse_coco_results
from spatialcontext.metrics.thresholds import fit_threshold, pool_other_folds
from spatialcontext.reporting.overlays import Overlay, encode_blurred, encode_overlays
from spatialcontext.reporting.pages import render_page
from spatialcontext.runs.directory import Run
from spatialcontext.runs.methods import match_folds, select_scored_frames
from spatialcontext.runs.sources import load_dataset_with_images
from spatialcontext.structures.findings import MODEL_SOURCE, Findings
from spatialcontext.tasks.registry import DETECTION
from spatialcontext.visualization.tables import Table, format_number
from spatialcontext.workflows.ood_frames import find_ood_frames

MIN_SHOWN_COUNT = 10
MAX_SHOWN_COUNT = 60
MIN_SHOWN_PROBABILITY = 0.03  # For frames beyond the first `MIN_SHOWN_COUNT`.
PROBABLE_ERROR = 0.5  # The probability from which an error is more likely than not.
CSV_COLUMNS = ["file", "video", "rank", "suspicion", "kind", "structure", "reason"]


def read_out_of_fold_predictions(run: Run, dataset: AnnotatedDataset) -> dict[Frame, Findings]:
    """Return the unthresholded predictions for every validation frame of the finished folds of `run`."""
    predictions: dict[Frame, Findings] = {}
    empty = Findings(dataset.classes, source=MODEL_SOURCE)
    for fold in run.finished_folds:
        fold_predictions = parse_coco_results(run.read_result(fold).predictions, dataset)
        for frame in select_scored_frames(dataset, run.folds[fold]):
            predictions[frame] = fold_predictions.get(frame, empty)
    return predictions


def _build_table(ranking: Sequence[AuditedFrame], classes: Sequence[str]) -> Table:
    rows = []
    for rank, (frame, error_probability, issue, _) in enumerate(ranking, 1):
        class_name = classes[issue.label] if issue.label >= 0 else ""
        probability = format_number(error_probability)
        rows.append([frame.name, frame.video or "", str(rank), probability, issue.kind, class_name, issue.message])
    return Table("suspects", "", CSV_COLUMNS, rows)


def build_audit_overlays(audited: AuditedFrame, detections: Findings) -> tuple[list[Overlay], list[Overlay]]:
    """Return the overlays of two pictures: the labels with the suspect ones, and `detections` with the evidence."""
    ground_truth = audited.frame.ground_truth
    is_suspect = np.isin(np.arange(len(ground_truth)), audited.top_issue.instance_indices)
    label_overlays = [
        Overlay(ground_truth.take(~is_suspect)),
        Overlay(ground_truth.take(is_suspect), "white box: suspect ", is_highlighted=True),
    ]
    evidence_overlays = []
    for instance, is_typical_box in audited.evidence:
        prefix = "white box: usual location of " if is_typical_box else "white box: predicted "
        evidence_overlays.append(Overlay(instance, prefix, is_highlighted=True))
        is_same = (detections.boxes == instance.boxes).all(1) & (detections.labels == instance.labels)
        detections = detections.take(~is_same)
    return label_overlays, [Overlay(detections), *evidence_overlays]


def summarize_ranking(ranking: Sequence[AuditedFrame]) -> str:
    """Return two sentences: how many frames probably have a label error, and the expected number of such frames."""
    probabilities = [audited.error_probability for audited in ranking]
    expectation = f"The suspicions of all {len(ranking)} frames add up to {sum(probabilities):.1f} expected errors."
    if probable_count := sum(probability >= PROBABLE_ERROR for probability in probabilities):
        return (
            f"{probable_count} frame(s) have a suspicion of {PROBABLE_ERROR} or more: check those first. {expectation}"
        )
    return f"Each frame is probably fine: the highest suspicion is {max(probabilities):.2f}. {expectation}"


def _render_top_frames(
    run: Run, dataset: AnnotatedDataset, predictions: Mapping[Frame, Findings], ranking: Sequence[AuditedFrame]
) -> list[tuple[AuditedFrame, list[bytes]]]:
    """Return the top frames, each with JPEGs of its ground truth and its predictions if it has an image."""
    folds = {fold: run.folds[fold] for fold in run.finished_folds}
    class_matches = pool_other_folds(match_folds(predictions, dataset, folds, DETECTION.evaluator), None)
    thresholds = np.array([fit_threshold(matches) for matches in class_matches])
    probable_count = sum(audited.error_probability >= MIN_SHOWN_PROBABILITY for audited in ranking)
    top_frames = ranking[: min(MAX_SHOWN_COUNT, max(MIN_SHOWN_COUNT, probable_count))]
    ood_frames = find_ood_frames([run.path], [audited.frame for audited in top_frames if audited.frame.image])

    def encode_images(audited: AuditedFrame) -> list[bytes]:
        frame = audited.frame
        if not frame.image:
            return []
        if frame in ood_frames:
            return [encode_blurred(frame)] * 2
        detections = predictions[frame].take(predictions[frame].scores >= thresholds[predictions[frame].labels])
        return [encode_overlays(frame, overlays) for overlays in build_audit_overlays(audited, detections)]

    return [(audited, encode_images(audited)) for audited in top_frames]


def audit(run: Path | str, out: Path | str, data: Any = None) -> dict[str, Any]:
    """Rank the frames of a detector run by the probability that a label is wrong.

    Args:
        run: The output directory of `train_detector`, with at least one finished fold.
        out: A new or empty directory for `suspects.csv`, with all frames, and `suspects.html`, with the top ones.
        data: The run's dataset, if it has moved.

    Returns:
        `frames`, the number of ranked frames, and `files`, their names in descending order of error probability.
    """
    detector_run = Run(run)
    output_directory = Path(out)
    validate_empty_directory(output_directory)
    if not detector_run.exists or detector_run.settings.task != DETECTION.name or not detector_run.finished_folds:
        raise CheckpointError(f"{run} is not a run directory of `train detector` with a finished fold.")
    dataset = load_dataset_with_images(detector_run, data)
    predictions = read_out_of_fold_predictions(detector_run, dataset)
    ranking = rank_frames_by_label_error(predictions, detector_run.settings.roles.anchors)
    top_frames = _render_top_frames(detector_run, dataset, predictions, ranking)
    notes = []
    if missing_count := sum(frame.image is None for frame in predictions):
        notes.append(f"{missing_count} image(s) are no longer at the run's paths. To show them, give --data.")
    if unscored_count := len(dataset.frames) - len(predictions):
        notes.append(f"{unscored_count} frame(s) are in no finished fold, and were not audited.")
    conclusion = summarize_ranking(ranking)
    page = render_page(
        "suspects.html",
        title="Labels to check",
        conclusion=conclusion,
        shown=top_frames,
        notes=notes,
        frame_count=len(ranking),
        probable_error=PROBABLE_ERROR,
    )
    with populate_directory_atomically(output_directory) as directory:
        write_text(directory / "suspects.csv", _build_table(ranking, dataset.classes).to_csv())
        write_text(directory / "suspects.html", page)
    logger.info(
        "\n".join([*notes, conclusion, f"{len(ranking)} frames are ranked in {output_directory / 'suspects.html'}."])
    )
    return {"frames": len(ranking), "files": [audited.frame.name for audited in ranking]}
