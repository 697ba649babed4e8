"""Merge the exports of several annotators, in which the same frame appears once for each of them."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.annotators import REFERENCE_NAMES
from spatialcontext.data.formats.parsed import ParsedDataset, ParsedFrame


def derive_source_names(paths: Sequence[Path]) -> list[str]:
    """Return the words of each path without those that all `paths` start or end with: `alice` for `alice/a.xml`."""
    words = [re.findall(r"[^\W_]+", str(path)) for path in paths]
    for position in (0, -1):
        while all(len(path_words) > 1 and path_words[position] == words[0][position] for path_words in words):
            for path_words in words:
                del path_words[position]
    names = [" ".join(path_words) for path_words in words]
    return names if len(set(names)) == len(set(paths)) else list(map(str, paths))


def _redirect_image_copies(frames: Sequence[ParsedFrame]) -> None:
    """Point the frames of each top-level directory to the largest one's images, if it has copies of all of them.

    Directories that overlap only in part keep their copies, so that duplicate detection puts their videos in one fold.
    """
    images = [(frame, frame.image) for frame in frames if isinstance(frame.image, Path)]
    if len({path.parent for _, path in images}) < 2:
        return
    depth = len(Path(os.path.commonpath({path.parent for _, path in images})).parts)
    directories: dict[str, dict[tuple[str | None, ...], Path]] = defaultdict(dict)
    for frame, path in images:
        directories[path.parts[depth]][frame.split, *path.parts[depth + 1 :]] = path
    originals, *others = sorted(directories.values(), key=len, reverse=True)
    originals_by_copy: dict[Path, Path] = {}
    for copies in others:
        pairs = ((path, originals.get(key)) for key, path in copies.items())
        if all(original and filecmp.cmp(path, original, shallow=False) for path, original in pairs):
            originals_by_copy |= {path: originals[key] for key, path in copies.items()}
    original_frames = {path: frame for frame, path in images}
    for frame, path in images:
        original = original_frames[originals_by_copy.get(path, path)]
        if frame.image != original.image and frame.annotation_path != original.annotation_path:
            frame.image = original.image
            frame.recording = original.recording
            if frame.frame_index is None:
                frame.name = original.name


def _is_mergeable(frames: Sequence[ParsedFrame]) -> bool:
    """Return whether `frames`, which show one image, are from different files that agree on its size and split."""
    sizes = {frame.size for frame in frames} - {None}
    conventions = {(frame.split, frame.is_normalized) for frame in frames}
    return len({frame.annotation_path for frame in frames}) == len(frames) > 1 and len(sizes) <= len(conventions) == 1


def _set_annotators(frame: ParsedFrame, source_name: str) -> None:
    """Prefix the frame's annotators with `source_name`, since two exports may use the same user id."""

    def qualify_name(annotator: str | None) -> str:
        return source_name if annotator is None else f"{source_name}: {annotator}"

    for box in frame.boxes:
        box.annotator = qualify_name(box.annotator)
    frame.annotators = list(map(qualify_name, frame.annotators)) or [source_name]
    if frame.reference_annotator is not None:
        frame.reference_annotator = qualify_name(frame.reference_annotator)
    elif normalize_name(source_name) in REFERENCE_NAMES:
        frame.reference_annotator = frame.annotators[0]


def _merge_frames(frames: Sequence[ParsedFrame], lists_unannotated_frames: bool) -> ParsedFrame:
    """Return one frame with the boxes of all annotators, between whom `resolve_annotators` selects."""
    frames = [frame for frame in frames if not frame.is_prelabel] or frames
    if lists_unannotated_frames:  # An annotator's export also lists the frames that only the others worked on.
        frames = [frame for frame in frames if frame.boxes or frame.frame_labels or frame.reference_annotator] or frames
    frames = sorted(frames, key=lambda frame: frame.reference_annotator is None)
    return replace(
        frames[0],
        size=next((frame.size for frame in frames if frame.size), None),
        boxes=[box for frame in frames for box in frame.boxes],
        annotators=[annotator for frame in frames for annotator in frame.annotators],
        unsupported_shape_classes={label for frame in frames for label in frame.unsupported_shape_classes},
        frame_labels={name: value for frame in reversed(frames) for name, value in frame.frame_labels.items()},
    )


def merge_annotator_exports(parsed: ParsedDataset) -> None:
    """Merge the frames that several files of `parsed` annotate, with each file as an annotator."""
    if len({frame.annotation_path for frame in parsed.frames}) < 2:
        return
    _redirect_image_copies(parsed.frames)
    groups: dict[object, list[ParsedFrame]] = defaultdict(list)
    for frame in parsed.frames:
        groups[(frame.image, frame.frame_index) if isinstance(frame.image, Path) else id(frame)].append(frame)
    source_names: dict[Path | str, str] = {}
    for frames in filter(_is_mergeable, groups.values()):
        names = derive_source_names([Path(frame.annotation_path) for frame in frames])
        for frame, name in zip(frames, names, strict=True):
            source_names.setdefault(frame.annotation_path, name)
    if not source_names:
        return
    for frame in parsed.frames:
        if frame.annotation_path in source_names:
            _set_annotators(frame, source_names[frame.annotation_path])
    parsed.frames = []
    for frames in groups.values():
        parsed.frames += [_merge_frames(frames, parsed.lists_unannotated_frames)] if _is_mergeable(frames) else frames
    annotators = ", ".join(dict.fromkeys(source_names.values()))
    message = f"These exports annotate the same frames, and are read as annotators: {annotators}."
    parsed.add_issue("note", next(iter(source_names)), message, files=map(str, source_names))
