"""The split keys under which `load_dataset` stores folds in a `DatasetDict`, and reading the folds back from them."""

import re
from collections.abc import Sequence

from spatialcontext.data.dataset import Frame, get_natural_sort_key, get_video_ids
from spatialcontext.errors import DataError, LeakageError

FOLD_COLUMN = "fold"
TRAIN_KEY = "train"
VALIDATION_KEY = "validation"
ALWAYS_TRAIN_KEY = "always_train"  # Beside the `fold_K` splits: the videos that no fold holds out.
_FOLD_KEY = re.compile(r"fold_(\d+)")


def format_fold_key(fold: int) -> str:
    return f"fold_{fold}"


def _find_held_out_keys(frames: Sequence[Frame]) -> dict[str, int]:
    """Return the fold number of each held-out split, by its key.

    `validation` counts only with the `fold` column, since other datasets often divide a video among their splits.
    """
    matches = (_FOLD_KEY.fullmatch(frame.split_key or "") for frame in frames)
    if folds_by_key := {match[0]: int(match[1]) for match in matches if match}:
        return folds_by_key
    numbers = [frame.fold for frame in frames if frame.split_key == VALIDATION_KEY and frame.fold is not None]
    return {VALIDATION_KEY: min(numbers)} if numbers else {}


def _validate_splits(frames: Sequence[Frame], held_out_keys: set[str]) -> None:
    keys_by_video: dict[str, str] = {}
    for frame in frames:
        if frame.split_key is None or frame.video is None:
            continue
        if frame.split_key not in {*held_out_keys, TRAIN_KEY, ALWAYS_TRAIN_KEY}:
            raise DataError(
                f"The data defines its own folds, and its split {frame.split_key!r} is none of them. Remove that "
                f"split, or rename it to {ALWAYS_TRAIN_KEY!r} to train on it in every fold."
            )
        first_key = keys_by_video.setdefault(frame.video, frame.split_key)
        if first_key != frame.split_key and held_out_keys & {first_key, frame.split_key}:
            raise LeakageError(
                f"Video {frame.video} is in the splits {first_key!r} and {frame.split_key!r}. Keep it in one, or pass "
                "--folds to divide the videos anew."
            )


def find_predefined_folds(frames: Sequence[Frame]) -> dict[int, list[str]]:
    """Return each fold's held-out video ids as the splits of a `DatasetDict` define them. Empty for other data."""
    folds_by_key = _find_held_out_keys(frames)
    if not folds_by_key:
        return {}
    _validate_splits(frames, set(folds_by_key))
    folds: dict[int, list[str]] = {fold: [] for fold in sorted(folds_by_key.values())}
    for key, fold in folds_by_key.items():
        video_ids = get_video_ids(frame for frame in frames if frame.split_key == key)
        folds[fold] += sorted(video_ids, key=get_natural_sort_key)
    return folds
