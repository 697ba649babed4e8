"""Detect which images in a directory tree are masks."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.file_index import casefold_name, normalize_file_name
from spatialcontext.data.formats.nifti import get_stem, is_nifti
from spatialcontext.errors import DataError, Refusal
from spatialcontext.structures.images import load_rgb

SAMPLE_COUNT = 3  # The number of images that are opened to classify a directory by its content.
MIN_UNIFORM_FRACTION = 0.85  # In a mask, over this fraction of the pixels equal their neighbor.

MASK_WORD = r"(?:mask|annotation|annot|label|gt|ground[ _-]?truth|segmentation|seg|semantic|target)s?"
MASK_AFFIX = re.compile(rf"[ _.-]{MASK_WORD}$|^{MASK_WORD}[ _.-]", re.I)
_MASK_INFIX = re.compile(rf"[ _.-]{MASK_WORD}(?![a-z])")
# These patterns match normalized directory names.
_MASK_DIRECTORY = re.compile(r"masks?|semseg|segmentationclass(png)?")
_POSSIBLE_MASK_DIRECTORY = re.compile(rf"(?!.*(frame|image|img))({MASK_WORD}.*|.*{MASK_WORD}|anns?)")
_DERIVED_DIRECTORY = re.compile(r"segmentation(object|class).*|insseg|.*(visuali[sz]ation|overlay|preview)s?")

MaskDirectories = dict[Path, Path | None]  # For each mask file, the mask directory that contains it, if any.


@dataclass
class MaskLayout:
    """The images below `root`, divided into masks and frames, and the videos that masks may refer to."""

    root: Path
    mask_directories: MaskDirectories
    frame_paths: list[Path]
    video_paths: Sequence[Path] = ()


def _has_mask_content(images: Sequence[Path]) -> bool:
    """Return whether nearly every pixel in a sample of `images` equals its neighbor, unlike in camera frames."""
    if all(map(is_nifti, images)):
        return True
    try:
        samples = [load_rgb(path) for path in images[:: math.ceil(len(images) / SAMPLE_COUNT)]]
    except Refusal:
        return False
    uniform_fractions = [(pixels[:, 1:] == pixels[:, :-1]).all(2).mean() for pixels in samples]
    return bool(np.mean(uniform_fractions) > MIN_UNIFORM_FRACTION)


def _list_parents(root: Path, path: Path) -> list[Path]:
    """Return the directories between `root` and `path`, outermost first."""
    return [root / directory for directory in reversed(path.relative_to(root).parents[:-1])]


def _match_directories(root: Path, images: Sequence[Path], pattern: re.Pattern[str]) -> MaskDirectories:
    """Return each image's innermost directory that matches `pattern`. An outer one may also contain the frames."""
    return {
        path: directory
        for path in images
        for directory in _list_parents(root, path)
        if pattern.fullmatch(normalize_name(directory.name))
    }


def _remove_derived_images(root: Path, images: Sequence[Path]) -> list[Path]:
    """Remove instance masks, overlays and the like, which are never frames."""
    derived_images = _match_directories(root, images, _DERIVED_DIRECTORY)
    return [path for path in images if path not in derived_images]


def _remove_supervisely_previews(images: Sequence[Path]) -> list[Path]:
    """Supervisely writes previews and instance masks beside the class ids in `masks_machine`."""
    parents = {path.parent.parent for path in images if path.parent.name == "masks_machine"}
    previews = {parent / name for parent in parents for name in ("masks_human", "masks_instances")}
    return [path for path in images if not previews or previews.isdisjoint(path.parents)]


def _match_file_names(images: Sequence[Path]) -> MaskDirectories:
    """Return the images that are named `NAME_mask` or `mask_NAME`, or `NAME_mask_1` where `NAME` is another image."""
    stems = {casefold_name(path.stem) for path in images}
    masks: MaskDirectories = {}
    for path in images:
        stem = casefold_name(get_stem(path))
        if MASK_AFFIX.search(stem) or any(stem[: match.start()] in stems for match in _MASK_INFIX.finditer(stem)):
            masks[path] = None
    return masks


def _match_nifti_files(images: Sequence[Path]) -> MaskDirectories:
    """Return the NIfTI files among `images`, if any has the name of an image."""
    stems = {path.stem for path in images if not is_nifti(path)}
    paths = list(filter(is_nifti, images))
    return dict.fromkeys(paths) if any(get_stem(path) in stems for path in paths) else {}


def _build_layout(root: Path, images: Sequence[Path], masks: MaskDirectories) -> MaskLayout | None:
    frames = [path for path in images if path not in masks and not is_nifti(path)]
    return MaskLayout(root, masks, frames) if masks and frames else None


def find_layout_by_name(root: Path, images: Sequence[Path]) -> MaskLayout | None:
    """Identify the masks among image and NIfTI files by their directory or file names. Return None without any."""
    images = _remove_supervisely_previews(images)
    originals = _remove_derived_images(root, images)
    masks = _match_directories(root, images, _MASK_DIRECTORY)
    possible_masks = _match_directories(root, originals, _POSSIBLE_MASK_DIRECTORY)
    layout = (
        _build_layout(root, originals, masks)
        or _build_layout(root, originals, possible_masks)
        or _build_layout(root, originals, _match_file_names(originals))
        or _build_layout(root, originals, _match_nifti_files(originals))
    )
    if layout is None and (masks or (possible_masks and _has_mask_content(list(possible_masks)))):
        return MaskLayout(root, masks or possible_masks, [])
    return layout


def find_layout_by_content(root: Path, images: Sequence[Path]) -> MaskLayout | None:
    """Identify the mask directories by their pixels, among directories whose `images` have names in common."""
    originals = [path for path in _remove_derived_images(root, images) if not is_nifti(path)]
    images_by_stem = defaultdict(list)
    for path in originals:
        images_by_stem[normalize_file_name(path.stem)].append(path)
    candidates = defaultdict(list)
    for path in (path for paths in images_by_stem.values() if len(paths) > 1 for path in paths):
        candidates[path.parent].append(path)
    mask_parents = {directory for directory, paths in candidates.items() if _has_mask_content(paths)}
    if len(mask_parents) == len(candidates) == 2:
        first, second = sorted(directory.name for directory in mask_parents)
        raise DataError(
            f"{first} and {second} in {root} have images of the same name. If one has masks, name it masks."
        )
    frame_parents = candidates.keys() - mask_parents
    frame_ancestors = {ancestor for directory in frame_parents for ancestor in (directory, *directory.parents)}
    masks = {
        path: next((directory for directory in _list_parents(root, path) if directory not in frame_ancestors), None)
        for path in originals
        if frame_parents and path.parent in mask_parents
    }
    return _build_layout(root, originals, masks)
