"""Pair each mask file with its frame, which is an image or a frame of a video."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.annotator_exports import derive_source_names
from spatialcontext.data.formats.file_index import casefold_name, normalize_file_name
from spatialcontext.data.formats.label_maps import LabelMap
from spatialcontext.data.formats.mask_layout import MASK_AFFIX, MASK_WORD, MaskLayout
from spatialcontext.data.formats.nifti import get_stem
from spatialcontext.data.formats.parsed import ParsedDataset
from spatialcontext.data.formats.video_masks import find_video_frames
from spatialcontext.data.issues import IssueKind
from spatialcontext.data.offsets import find_instruments
from spatialcontext.data.stereo_pairs import find_left_eye_paths

_MISSING_IMAGE_HINT = "Add the image, or extract it from its video under the mask's name, or remove the mask."
# These patterns match normalized names.
_SPLIT_NAME = re.compile(r"^(train|val|test)(?!icle|is\b|es\b|ve)|(train|val|test)(ing|idation)?$")
_ANNOTATOR_NAME = re.compile(r"(annotator|anno|rater|reader|observer|expert|surgeon|labell?er|user)\w{0,2}|consensus")
_NON_CLASS_NAME = re.compile(
    r"png|jpe?g|tiff?|nii|nifti|ids?|colou?r|rgb|binary|all|machine|(video|vid|patient|case|op|seq|clip|fold)\d+"
)


class FrameSource(NamedTuple):
    path: Path  # An image or a video.
    frame_index: int | None = None


class MaskFile(NamedTuple):
    path: Path
    label: str | None  # The class of a binary mask; None for a semantic mask.
    annotator: str | None
    instance: str = ""  # The number in `NAME_mask_1.png`. Files with different ones have different instances.


def _find_splits(directory_names: Sequence[str]) -> set[str]:
    matches = (_SPLIT_NAME.search(normalize_name(name)) for name in directory_names)
    return {match[1] or match[2] for match in matches if match}


class MaskPairer:
    """Pairs the masks of `layout`, and adds issues to `parsed`. `get_label_map` returns that of a mask's path."""

    def __init__(self, layout: MaskLayout, parsed: ParsedDataset, get_label_map: Callable[[Path], LabelMap]) -> None:
        self.layout = layout
        self.parsed = parsed
        self.get_label_map = get_label_map
        self.frames_by_stem: dict[str, list[Path]] = defaultdict(list)
        for frame in layout.frame_paths:
            for stem in {frame.stem, frame.stem.removesuffix("_0000")}:  # nnU-Net appends the channel index.
                self.frames_by_stem[normalize_file_name(stem)].append(frame)
        mask_ancestors = {parent for path in layout.mask_directories for parent in path.parents}
        videos = [path for path in layout.video_paths if path.parent in mask_ancestors]
        self.frame_scopes = {scope for path in [*layout.frame_paths, *videos] for scope in self._get_scopes(path)}
        self.has_several_directories = len({path.name for path in layout.mask_directories.values() if path}) > 1
        self.right_eye_paths: set[Path] = set()

    def _get_scopes(self, path: Path) -> set[str]:
        """Return the names of the directories between the root and `path`, and the splits that they name."""
        names = path.relative_to(self.layout.root).parts[:-1]
        return set(map(casefold_name, names)) | _find_splits(names)

    def _is_class_name(self, mask: Path, name: str) -> bool:
        return self.get_label_map(mask).find_name(name) is not None

    def _is_semantic(self, file: MaskFile) -> bool:
        """Return False if the path of `file` names a class: any name without a label map, or else a listed one."""
        if file.label is None:
            return True
        is_class = self._is_class_name(file.path, file.label) or find_instruments([file.label])
        return bool(self.get_label_map(file.path).classes) and not is_class

    def _match_frames(self, mask: Path) -> tuple[list[Path], str]:
        """Return the frames with the longest name that the name of `mask` starts with, and the rest of that name."""
        stem = get_stem(mask)
        required_scopes = self._get_scopes(mask) & self.frame_scopes
        names = [normalize_file_name(name).split("_") for name in (stem, MASK_AFFIX.sub("", stem))]
        prefixes = [(words, len(words)) for words in names]
        prefixes += [(names[-1], length) for length in range(len(names[-1]) - 1, 0, -1)]
        for words, length in prefixes:
            frames = self.frames_by_stem.get("_".join(words[:length]), [])
            if frames := [frame for frame in frames if required_scopes <= self._get_scopes(frame)]:
                qualifier = " ".join(word for word in words[length:] if not re.fullmatch(MASK_WORD, word))
                return [frame for frame in frames if frame.stem == stem] or frames, qualifier
        return [], ""

    def _select_eye(self, mask: Path, frames: list[Path]) -> list[Path]:
        """Of a stereo pair, return the eye that a directory of `mask` is named after, or else the left one."""
        left_paths = find_left_eye_paths(frames) if len(frames) > 1 else {}
        directories = mask.relative_to(self.layout.root).parts[:-1]
        if left_paths and "right" in (normalize_name(MASK_AFFIX.sub("", name)) for name in directories):
            return list(left_paths)
        self.right_eye_paths.update(left_paths)
        return [frame for frame in frames if frame not in left_paths]

    def _parse_mask_path(self, path: Path, qualifier: str = "", is_stereo: bool = False) -> MaskFile:
        """Infer the class and annotator from `qualifier` and the directories that contain no frames.

        Sibling mask directories such as `liver_masks` and `duct_masks` also name classes, and so does
        `ground_truth/forceps_labels`.
        """
        directory = self.layout.mask_directories[path] or path.parent
        names = list(path.relative_to(directory).parts[:-1])
        is_nested = re.fullmatch(MASK_WORD, directory.parent.name.lower()) is not None
        names_class = self.has_several_directories or (is_nested and find_instruments([directory.name]))
        if names_class and MASK_AFFIX.search(directory.name):
            names.append(MASK_AFFIX.sub("", directory.name))
        names = [name for name in names if casefold_name(name) not in self.frame_scopes and not _find_splits([name])]
        names = [name for name in names if not (is_stereo and name.lower() in ("left", "right"))]
        instance = ""
        if qualifier and (self._is_class_name(path, qualifier) or _ANNOTATOR_NAME.fullmatch(normalize_name(qualifier))):
            names.insert(0, qualifier)
        elif match := re.fullmatch(r"(.*?) ?(\d+)", qualifier):
            names = [match[1], *names] if match[1] else names
            instance = match[2]
        annotator = next((name for name in names if _ANNOTATOR_NAME.fullmatch(normalize_name(name))), None)
        labels = (name for name in names if name != annotator and not _NON_CLASS_NAME.fullmatch(normalize_name(name)))
        return MaskFile(path, next(labels, None), annotator, instance)

    def _is_known_qualifier(self, mask: Path, qualifier: str) -> bool:
        """Return whether `qualifier` is empty, or is a class, an annotator or an instance number."""
        names = (qualifier, qualifier.rstrip("0123456789 "))
        return not all(names) or any(
            self._is_class_name(mask, name) or _ANNOTATOR_NAME.fullmatch(normalize_name(name)) for name in names
        )

    def _separate_sources(self, files: list[MaskFile]) -> list[MaskFile]:
        """Read the words in which the paths of a frame's semantic masks differ as classes, or else as annotators."""
        semantic_files = [file for file in files if not (file.annotator or file.instance) and self._is_semantic(file)]
        if len({file.path.parent for file in semantic_files}) < 2:
            return files
        names = derive_source_names([file.path.parent for file in semantic_files])
        return [file for file in files if file not in semantic_files] + [
            file._replace(label=name) if self._is_class_name(file.path, name) else file._replace(annotator=name)
            for file, name in zip(semantic_files, names, strict=True)
        ]

    def _report_mask(self, mask: Path, message: str, hint: str) -> None:
        self.parsed.add_issue("training", mask, message, hint, kind=IssueKind.IMAGE)

    def pair_masks(self) -> dict[FrameSource, list[MaskFile]]:
        """Return the masks of each frame that has any."""
        matches = {mask: self._match_frames(mask) for mask in self.layout.mask_directories}
        paired_directories = {mask.parent for mask, (frames, _) in matches.items() if frames}
        video_frames = find_video_frames(
            self.layout, [mask for mask in matches if mask.parent not in paired_directories]
        )
        pairs = defaultdict(list)
        for mask, (candidates, qualifier) in matches.items():
            frames = self._select_eye(mask, candidates)
            directory = self.layout.mask_directories[mask]
            is_endoscapes = directory and directory.name == "semseg"  # It repeats a frame in several splits.
            if mask in video_frames:
                pairs[FrameSource(*video_frames[mask])].append(self._parse_mask_path(mask))
            elif not frames:
                self._report_mask(mask, "No image has this mask's name.", _MISSING_IMAGE_HINT)
            elif not self._is_known_qualifier(mask, qualifier):
                message = f"The name of this mask adds `{qualifier}` to that of {frames[0].name}."
                hint = "If that is a class, list it in classes.txt. Otherwise, name the mask NAME_mask or NAME_mask_1."
                self.parsed.add_issue("error", mask, message, hint, kind=IssueKind.MASK)
            elif is_endoscapes or len({frame.resolve() for frame in frames}) == 1:
                pairs[FrameSource(frames[0])].append(self._parse_mask_path(mask, qualifier, frames != candidates))
            else:
                names = " and ".join(str(frame.relative_to(self.layout.root)) for frame in frames[:2])
                self._report_mask(mask, f"Both {names} have this mask's name.", "Remove or rename one.")
        if video_frames:
            message = f"{len(video_frames)} mask(s) have no image. Their numbers are read as video frames, from 0."
            self.parsed.add_issue("note", self.layout.root, message, kind=IssueKind.IMAGE)
        if unused_paths := self.right_eye_paths - {frame.path for frame in pairs}:
            message = f"{len(unused_paths)} frame(s) are stereo pairs. Their masks are read as those of the left eye."
            self.parsed.add_issue("note", self.layout.root, message, kind=IssueKind.IMAGE)
        return {frame: self._separate_sources(files) for frame, files in pairs.items()}
