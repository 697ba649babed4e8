"""Everything that runs and checkpoints of earlier formats need. Migration is in memory: no file is rewritten.

Format 1 is that of the versions before 0.4, and format 2 that of version 0.4. A resumed run may mix formats, since its
finished folds keep theirs. `GSPConfig` fields are migrated in `models/gsp/gsp_migrations.py`, which checkpoints carry.
"""

import re
from collections.abc import Callable, Mapping, Set
from pathlib import Path

import numpy as np
from scipy.special import expit

from spatialcontext.data.folds import Folds
from spatialcontext.data.training_fingerprints import TrainingFingerprints
from spatialcontext.errors import CheckpointError, Refusal
from spatialcontext.files import JsonObject, read_json
from spatialcontext.limits import MAX_BOXES_PER_FRAME
from spatialcontext.runs.records import FORMAT_VERSION, SCORES_FILE, RunSettings, is_run_directory

# Format 1 stored these sentences where later formats have flags. They must stay as they are.
_SYNTHETIC_LICENSE = "Synthetic phantom data; no restrictions"
_INDEPENDENT_GROUPING = "nowhere: frames are treated as independent"
_PUBLISHED_WEIGHTS = re.compile(r"(facebook|IDEA-Research|microsoft)/.+|random weights|yolov?\d+[a-z]u?\.(pt|yaml)")
_MINIBATCH_FIELDS = ("batch_size", "learning_rate", "weight_decay", "clip", "decay", "warmup", "optimizer")
_UNLIMITED_INSTANCES = 2 * MAX_BOXES_PER_FRAME  # Above any `most_detections` that is derived from data.


def read_versioned_json(path: Path, required_keys: Set[str]) -> JsonObject:
    """Read a JSON file of this package, which has a `format_version` and all of `required_keys`.

    Raises:
        CheckpointError: The file is missing, damaged, from another program, or of a newer format.
    """
    try:
        content = read_json(path)
    except Refusal:
        content = None
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(f"{path} has format {version}, from a newer spatialcontext. Upgrade to open it.")
    if not isinstance(version, int) or not required_keys <= set(content):
        raise CheckpointError(
            f"{path} is missing or damaged, or was not written by spatialcontext. Choose another directory."
        )
    return content


def _migrate_detector_recipe_from_1(recipe: JsonObject) -> JsonObject:
    """Format 1 stored the recipe's architecture together with the user's overrides, and implied `merge_duplicates`."""
    recipe = dict(recipe)
    architecture = dict(recipe.pop("model"))
    if architecture.get("proposal_upscale", 1) != 1:
        architecture.setdefault("merge_duplicates", True)
    if scales := recipe.pop("views", None):
        architecture["extra_views"] = scales
    return recipe | {"architecture": architecture}


def _migrate_settings_from_1(content: JsonObject, labels: JsonObject) -> JsonObject:
    recipe = content["recipe"]
    return content | {
        "recipe": _migrate_detector_recipe_from_1(recipe) if "model" in recipe else recipe,
        "synthetic": content["licence"] == _SYNTHETIC_LICENSE,
        "independent": labels["grouping"] == _INDEPENDENT_GROUPING,
    }


def _migrate_traced_classes(recipe: JsonObject, class_count: int) -> JsonObject:
    """Replace the format 2 override `model.traced_classes` with the decoding fields that give equal outputs."""
    overrides = dict(recipe["model"])
    mask_classes = overrides.pop("traced_classes") or ()
    max_detections = overrides.get("most_detections", _UNLIMITED_INSTANCES)
    labels = range(class_count)
    overrides["max_instances"] = [1 if label in mask_classes else max_detections for label in labels]
    overrides["mask_box_weights"] = [float(label in mask_classes) for label in labels]
    overrides["mask_score_weights"] = list(overrides["mask_box_weights"])
    return recipe | {"model": overrides}


def migrate_settings(content: JsonObject, read_labels: Callable[[], JsonObject]) -> JsonObject:
    """Migrate `settings.json`. `read_labels` reads `labels.json`, which is large and only sometimes needed."""
    if content["format_version"] == 1:
        content = _migrate_settings_from_1(content, read_labels())
    if "traced_classes" in content["recipe"].get("model", {}):
        content = content | {"recipe": _migrate_traced_classes(content["recipe"], len(read_labels()["classes"]))}
    if content.get("task") == "labeller":  # Version 0.4 fitted the frame label head with a minibatch optimizer.
        recipe = {name: value for name, value in content["recipe"].items() if name not in _MINIBATCH_FIELDS}
        content = content | {"recipe": recipe}
    return content


def migrate_labels(content: JsonObject) -> JsonObject:
    """Migrate `labels.json`. Format 1 has no masks, and neither format 1 nor 2 has recording digests."""
    defaults: JsonObject = {"outlines": [], "ignored": None, "recording_digest": None}
    frames = [defaults | entry for entry in content["frames"]]
    return {"recording_cases": {}} | content | {"frames": frames}


def migrate_result_from_1(content: JsonObject) -> JsonObject:
    """Format 1 did not check its initial weights for leakage, so only published weights count as held out."""
    scales = ", ".join(f"{scale:g}" for scale in content.get("views") or ())
    return {key: value for key, value in content.items() if key != "views"} | {
        "looks": f"predicts at 1, {scales} times that" if scales else None,
        "is_held_out": _PUBLISHED_WEIGHTS.fullmatch(content["start"]) is not None,
    }


def migrate_result(content: JsonObject) -> JsonObject:
    """Migrate a file of `records/`. Those of format 1 have no `format_version`."""
    return content if "format_version" in content else migrate_result_from_1(content)


def convert_decision_fields(fields: JsonObject, config: JsonObject) -> JsonObject:
    """Return the fitted decision `fields` in the form that the checkpoint with this `config` applies.

    The code in a format 1 detector ignores `score_shifts`, so it gets the thresholds that they stand for.
    """
    if "score_shifts" not in fields or "score_shifts" in config:
        return fields
    thresholds = [float(expit(-shift)) for shift in fields["score_shifts"]]
    stored = config.get("thresholds")
    is_unchanged = stored and np.allclose(thresholds, stored, rtol=1e-9, atol=0)  # Apart from rounding in the logit.
    return {"thresholds": stored if is_unchanged else thresholds}


def read_checkpoint_scores(checkpoint: Path) -> JsonObject | None:
    """Return the cross-validated scores of `checkpoint`, if it has any. Format 1 has them only in its run directory."""
    if (checkpoint / SCORES_FILE).is_file():
        return read_json(checkpoint / SCORES_FILE)
    run_directory = checkpoint.resolve().parent
    metrics_path = run_directory / "metrics.json"
    return read_json(metrics_path) if is_run_directory(run_directory) and metrics_path.is_file() else None


def is_score_comparable(stored_scores: JsonObject, metric_key: str) -> bool:
    """Return whether a stored metric has today's definition. Scores that lack IoU have a Dice without thresholds."""
    return metric_key != "dice" or all("iou" in values for values in stored_scores["per_class"].values())


def recover_video_fingerprints(
    checkpoints: Mapping[int | str, Path], folds: Folds, settings: RunSettings, video_ids: Set[str]
) -> dict[str, TrainingFingerprints]:
    """Return, by video id, the training fingerprints of a checkpoint that trained on all frames of that video.

    Runs of formats 1 and 2 have no `digests.json`, so these are their only record of the images.
    """
    fingerprints_by_video: dict[str, TrainingFingerprints] = {}
    for split_id, checkpoint in checkpoints.items():
        fingerprints = TrainingFingerprints.from_checkpoint(checkpoint)
        is_fold = isinstance(split_id, int)
        uses_all_videos = settings.train_share == 1 and not (is_fold and settings.official)
        if fingerprints.digests and uses_all_videos:
            held_out = folds[int(split_id)] if is_fold else []
            fingerprints_by_video |= dict.fromkeys(video_ids - set(held_out), fingerprints)
    return fingerprints_by_video
