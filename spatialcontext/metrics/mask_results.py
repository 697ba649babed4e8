"""A directory of predicted masks, with one PNG file for each frame, as COCO results."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from spatialcontext.console import create_progress_bar
from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_export_stem
from spatialcontext.data.formats.label_maps import BACKGROUND, IGNORED, LabelMapFinder
from spatialcontext.data.formats.mask_values import MaskEncoding, have_consistent_color_tables, load_mask
from spatialcontext.data.formats.pixel_values import WHITE, find_unique_values, is_packed_color, unpack_color
from spatialcontext.data.media_files import list_files
from spatialcontext.data.offsets import find_single_instance_classes
from spatialcontext.data.path_ids import remove_image_suffixes
from spatialcontext.errors import DataError
from spatialcontext.files import read_json
from spatialcontext.metrics.class_mapping import match_classes
from spatialcontext.metrics.coco_results import CocoResults, encode_frame_results
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import map_in_threads
from spatialcontext.structures.instances import split_class_masks

_MASK_SUFFIX = re.compile(r"[_.-](mask|pred|prediction|seg|label)$", re.I)
_LABEL_MAP_HINT = "Put a classes.txt with `ID name` lines, or a labelmap.txt with `name:r,g,b` lines, beside the masks."


def _has_coco_results(path: Path) -> bool:
    content = read_json(path, limit_size=False)
    return isinstance(content, list) and all(isinstance(entry, dict) and "score" in entry for entry in content)


def list_mask_files(source: object) -> list[Path]:
    """Return the PNG files below `source`, if it is a directory. Beside COCO results, they are plots and not masks."""
    if not isinstance(source, str | Path) or not Path(source).is_dir() or Path(source, "predictions.json").exists():
        return []
    paths = list_files(Path(source), {".png"})
    return [] if paths and any(map(_has_coco_results, Path(source).glob("*.json"))) else paths


def _count_shared_parts(first: PurePosixPath, second: PurePosixPath) -> int:
    return len(set(first.parent.parts) & set(second.parent.parts))


def pair_mask_files(root: Path, paths: list[Path], dataset: AnnotatedDataset) -> dict[Frame, Path]:
    """Pair each of `paths` with the frame of its stem. Among several, the one that shares most directory names wins."""
    frames_by_stem = defaultdict(list)
    for frame in dataset.frames:
        for stem in {PurePosixPath(remove_image_suffixes(frame.name)).name, get_export_stem(frame)}:
            frames_by_stem[stem].append(frame)
    directory_names = {part for frame in dataset.frames for part in PurePosixPath(frame.name).parent.parts}
    pairs: dict[Frame, Path] = {}
    for path in paths:
        name = PurePosixPath(remove_image_suffixes(path.relative_to(root).with_suffix("").as_posix()))
        frames = frames_by_stem.get(name.name) or frames_by_stem.get(_MASK_SUFFIX.sub("", name.name), [])
        counts = [_count_shared_parts(name, PurePosixPath(frame.name)) for frame in frames]
        if counts.count(max(counts, default=0)) != 1:
            reason = f"may be of {frames[0].name} or {frames[1].name}" if frames else "is of no frame in the data"
            raise DataError(f"The mask {path} {reason}. Give each mask the path of its frame, with the suffix .png.")
        frame = frames[counts.index(max(counts))]
        if other_names := directory_names.intersection(name.parent.parts) - set(PurePosixPath(frame.name).parent.parts):
            raise DataError(f"The mask {path} is of no frame in the data's {min(other_names)}. Remove it.")
        if pairs.setdefault(frame, path) != path:
            raise DataError(f"{pairs[frame]} and {path} are both of {frame.name}. Give one semantic mask for a frame.")
    return pairs


class MaskResultsReader:
    """Reads the masks `paths` below `root`.

    A label map among them names their values. Without one, the values are the data's category ids or, if those start at
    0, the ids plus 1. Masks of exported frames have the values of the nnU-Net export. The value 0 is the background.
    """

    def __init__(self, root: Path, paths: list[Path], dataset: AnnotatedDataset, class_pairs: tuple[str, ...]) -> None:
        self.dataset = dataset
        self.paths_by_frame = pair_mask_files(root, paths, dataset)
        label_map = LabelMapFinder(root, {path.stem for path in paths}).find_label_map(paths[0].parent)
        if label_map.error:
            raise DataError(f"{label_map.path} may name the classes, but is not understood: {label_map.error}.")
        has_id_color_table = have_consistent_color_tables(paths)
        self.encoding = MaskEncoding(label_map.names_by_id, label_map.names_by_color, has_id_color_table)
        listed_names = label_map.names_by_value or self._get_default_names(class_pairs)
        self.names_by_value = {0: BACKGROUND, WHITE: IGNORED} | listed_names
        names = [name for name in dict.fromkeys(listed_names.values()) if name not in (BACKGROUND, IGNORED)]
        mapping = match_classes(dataset.classes, names, class_pairs if label_map.names_by_value else ())
        self.labels_by_name = {name: dataset.classes.index(data_name) for data_name, name in mapping.items()}
        self.single_instance_labels = find_single_instance_classes(dataset.frames, len(dataset.classes))
        self.unmatched_names: set[str] = set()
        self.has_unnamed_white = False

    def _get_default_names(self, class_pairs: tuple[str, ...]) -> dict[int, str]:
        """`class_pairs`, of the form NAME=VALUE, replace the category ids of their classes."""
        offset = int(0 in self.dataset.category_ids)
        values = [category_id + offset for category_id in self.dataset.category_ids]
        if all(path.stem == get_export_stem(frame) for frame, path in self.paths_by_frame.items()):
            values = list(range(1, len(values) + 1))  # As in the nnU-Net export.
        names = dict(zip(values, self.dataset.classes, strict=True))
        if len(names) == 1:
            names[WHITE] = self.dataset.classes[0]
        if not class_pairs:
            return names
        stated = match_classes(self.dataset.classes, list(map(str, range(WHITE + 1))), class_pairs)
        names = {value: name for value, name in names.items() if name not in stated}
        return names | {int(value): name for name, value in stated.items()}

    def _split_classes(self, values: Array, path: Path) -> Mapping[int, Array]:
        class_masks: dict[int, Array] = {}
        for value in find_unique_values(values):
            if value not in self.names_by_value and is_packed_color(value):
                raise DataError(f"The color {unpack_color(value)} in {path} has no class. {_LABEL_MAP_HINT}")
            name = self.names_by_value.get(value, f"the value {value}")
            if (label := self.labels_by_name.get(name)) is not None:
                class_masks[label] = class_masks.get(label, False) | (values == value)
            elif name not in (BACKGROUND, IGNORED):
                self.unmatched_names.add(name)
            self.has_unnamed_white |= value == WHITE and name == IGNORED
        return class_masks

    def _read_frame(self, frame: Frame) -> CocoResults:
        path = self.paths_by_frame[frame]
        try:
            values = load_mask(path, self.encoding)
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        if values.shape != (frame.height, frame.width):
            raise DataError(
                f"{path} is {values.shape[1]}x{values.shape[0]}, and its frame is {frame.width}x{frame.height}. "
                "Save each mask at the size of its frame."
            )
        findings = split_class_masks(
            self.dataset.classes, self._split_classes(values, path), self.single_instance_labels
        )
        return encode_frame_results(frame, findings, self.dataset)

    def read_results(self) -> CocoResults:
        """Return an entry with the score 1 for each instance, and fill `unmatched_names`."""
        results = []
        with create_progress_bar("reading masks", len(self.paths_by_frame), "frame") as progress_bar:
            for frame_results in map_in_threads(self._read_frame, self.paths_by_frame):
                results += frame_results
                progress_bar.update()
        if self.unmatched_names and not results:
            raise DataError(f"The masks have {min(self.unmatched_names)}, and no class of the data. {_LABEL_MAP_HINT}")
        if self.has_unnamed_white and not results:
            raise DataError(f"The masks have only the value {WHITE}. Name its class, as in --classes NAME={WHITE}.")
        return results

    def list_notes(self) -> list[str]:
        """Return the caveats of a report on these masks."""
        notes = ["Mask files have no scores, so each AP rests on one operating point, and understates a ranked output."]
        if missing_count := len(self.dataset.frames) - len(self.paths_by_frame):
            notes.append(f"{missing_count} frame(s) have no mask file, and count as predicted empty.")
        return notes
