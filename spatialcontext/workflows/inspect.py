"""`inspect`: a dataset's counts, case grouping and validation issues."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from spatialcontext.data.dataset import AnnotatedDataset
from spatialcontext.data.folds import FoldsOption, choose_folds, resolve_folds
from spatialcontext.data.issues import IssueKind, ValidationIssue
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.data.offsets import build_pair_priors, collect_offsets, fit_gaussians
from spatialcontext.data.validation import ClassRoles, assign_roles, validate_dataset
from spatialcontext.errors import Refusal
from spatialcontext.files import create_directory, list_directory, validate_empty_directory
from spatialcontext.reporting.contact_sheet import render_contact_sheet


def _write_figures(dataset: AnnotatedDataset, roles: ClassRoles, output_directory: Path) -> list[str]:
    from spatialcontext.reporting.offset_plot import plot_offsets

    create_directory(output_directory)
    if sheet := render_contact_sheet(dataset.frames):
        sheet.save(output_directory / "contact_sheet.jpg", quality=85)
    offsets = collect_offsets(dataset.frames, roles.anchors, roles.dependents)
    if pairs := build_pair_priors(fit_gaussians(offsets, two_sided=True), offsets, dataset.classes):
        (output_directory / "offsets.png").write_bytes(plot_offsets(pairs, with_offsets=True).png)
    return [str(path) for path in sorted(list_directory(output_directory))]


def _collect_issues(dataset: AnnotatedDataset, folds: FoldsOption | None, roles: ClassRoles) -> list[ValidationIssue]:
    """Validate `dataset` for `folds`. An unusable fold file is an issue, so that the others are still reported."""
    try:
        chosen_folds = choose_folds(dataset, folds)
        is_count = str(chosen_folds).isdecimal() and int(str(chosen_folds)) > 1
        fold_count = int(str(chosen_folds)) if is_count else len(resolve_folds(dataset, chosen_folds))
    except Refusal as error:
        fold_issue = ValidationIssue(
            "training", "the data" if folds is None else str(folds), str(error), "", kind=IssueKind.FOLDS
        )
        return [fold_issue, *validate_dataset(dataset, 0, roles)]
    return validate_dataset(dataset, fold_count, roles)


def _summarize_dataset(dataset: AnnotatedDataset, roles: ClassRoles) -> dict[str, Any]:
    frames = dataset.frames
    box_counts = Counter(name for frame in frames for name in frame.ground_truth.names)
    positive_counts = Counter[str]()
    for frame in frames:
        positive_counts.update({name: int(value >= 0.5) for name, value in frame.ground_truth.frame_labels.items()})
    frame_counts = Counter(frame.video for frame in frames)
    return {
        "format": dataset.format,
        "frames": len(frames),
        "empty_frames": sum(not frame.presence.any() for frame in frames),
        "unannotated_frames": dataset.unannotated_count,
        "prelabelled_frames": sum(frame.ground_truth.is_prediction for frame in frames),
        "augmented_frames": sum(frame.augmented for frame in frames),
        "videos": len(dataset.videos),
        "patients": len({frame.patient for frame in frames} - {None}) or None,
        "grouping": {
            "source": dataset.grouping,
            "frames_per_video": {video: frame_counts[video] for video in dataset.videos},
        },
        "boxes": {name: box_counts[name] + dataset.dropped_box_counts.get(name, 0) for name in dataset.classes},
        "unusable_boxes": sum(dataset.dropped_box_counts.values()),
        "ignored_regions": sum(len(frame.crowds) for frame in frames),
        "frame_labels": dict(positive_counts),
        "agreement": [asdict(agreement) for agreement in dataset.agreement],
        "masks": sum(rle is not None for frame in frames for rle in frame.ground_truth.outlines),
        "anchors": [dataset.classes[index] for index in roles.anchors],
        "instruments": [dataset.classes[index] for index in roles.instruments],
    }


def inspect(
    data: Any,
    videos: str | Path | None = None,
    folds: FoldsOption | None = None,
    anchors: Sequence[str] = (),
    instruments: Sequence[str] | None = None,
    out: Path | str | None = None,
    columns: Sequence[str] = (),
    skip_empty: bool = False,
) -> dict[str, Any]:
    """Count a dataset's frames, cases and annotations, and list all of its validation issues.

    Args:
        data: An annotation file, a directory, a Hub dataset id or a `datasets.Dataset`.
        videos: The rule or table that gives each frame's case id. By default it is inferred.
        folds: The number of folds, or a fold file, to validate for. By default the data's own folds, or else 5.
        anchors: The anchor classes. By default, the frequent and large ones.
        instruments: The classes that are not anatomy. By default, they are recognized by name.
        out: A new or empty directory for `contact_sheet.jpg` and `offsets.png`.
        columns: Renames a table's columns, each as OLD=NEW: `h_min=ymin`.
        skip_empty: Treat frames without annotations as unannotated, and not as negatives.

    Returns:
        The content of `inspect --json`. `boxes` counts each class's boxes, including unusable ones. `problems` lists
        the issues. With `out`, `pictures` lists the files written.
    """
    if out is not None:
        validate_empty_directory(Path(out))
    dataset = load_annotated_dataset(data, videos, columns=columns, skip_empty=skip_empty, keep_prelabels=True)
    roles = assign_roles(dataset, dataset.frames, anchors, instruments)
    summary = _summarize_dataset(dataset, roles)
    summary["problems"] = [issue.to_json() for issue in _collect_issues(dataset, folds, roles)]
    if out is not None:
        summary["pictures"] = _write_figures(dataset, roles, Path(out))
    return summary
