"""Read directories of images and masks, including CVAT's and Labelme's exports. Boxes are derived from the masks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spatialcontext.data.formats.annotators import MIN_MATCH_IOU, compute_ious, register_annotator
from spatialcontext.data.formats.label_maps import BACKGROUND, IGNORED, LabelMap, LabelMapFinder
from spatialcontext.data.formats.mask_classes import MaskClassifier
from spatialcontext.data.formats.mask_components import (
    find_components,
    find_single_instance,
    merge_occluded_components,
    merge_single_instance_classes,
)
from spatialcontext.data.formats.mask_layout import MaskLayout
from spatialcontext.data.formats.mask_pairing import FrameSource, MaskFile, MaskPairer
from spatialcontext.data.formats.mask_reading import read_frame_masks
from spatialcontext.data.formats.mask_values import have_consistent_color_tables, load_mask
from spatialcontext.data.formats.parsed import (
    ParsedBox,
    ParsedDataset,
    ParsedFrame,
    RecordingReference,
    format_video_frame_name,
    infer_split,
)
from spatialcontext.data.formats.shapes import get_mask_size
from spatialcontext.data.formats.unsupported_formats import UnknownFormatError
from spatialcontext.data.issues import IssueKind
from spatialcontext.data.offsets import find_instruments
from spatialcontext.errors import DataError
from spatialcontext.limits import MAX_CLASSES
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array

INSTANCE_DIRECTORY = "SegmentationObject"
MAX_IGNORED_FRACTION = 0.02  # More ignored pixels suggest that 255 is a class.


class _MaskDirectoryReader:
    def __init__(self, layout: MaskLayout) -> None:
        self.layout = layout
        self.parsed = ParsedDataset("images and masks", lists_unannotated_frames=True)
        self.classifiers = self._create_classifiers()
        self.mask_files = MaskPairer(layout, self.parsed, self._get_label_map).pair_masks()
        self.has_instance_masks = False

    def _create_classifiers(self) -> dict[Path, MaskClassifier]:
        """Return a classifier for each directory with masks. Directories with one label map share it."""
        root = self.layout.root
        frame_stems = {path.stem for path in self.layout.frame_paths}
        has_id_color_table = have_consistent_color_tables(self.layout.mask_directories)
        finder = LabelMapFinder(root, frame_stems)
        classifiers_by_path: dict[Path | None, MaskClassifier] = {}
        classifiers = {}
        for directory in dict.fromkeys(path.parent for path in self.layout.mask_directories):
            label_map = finder.find_label_map(directory)
            classifier = MaskClassifier(self.parsed, root, label_map, has_id_color_table)
            classifiers[directory] = classifiers_by_path.setdefault(label_map.path, classifier)
        return classifiers

    def _get_label_map(self, mask_path: Path) -> LabelMap:
        return self.classifiers[mask_path.parent].label_map

    def _load_instance_ids(self, file: MaskFile) -> Array | None:
        """Return the (height, width) instance mask that belongs to `file`, if the export has one."""
        if (directory := self.layout.mask_directories[file.path]) is None:
            return None
        path = directory.with_name(INSTANCE_DIRECTORY) / file.path.relative_to(directory)
        return load_mask(path, is_exact=True) if path.is_file() else None

    def _read_instances(self, frame: ParsedFrame, files: list[MaskFile]) -> Iterator[ParsedBox]:
        """Yield the instances in `files`, which are combined, and set the frame's size and ignore mask."""
        class_masks: dict[str, Array] = {}
        for file in files:
            frame.annotation_path = file.path
            for label, mask in self.classifiers[file.path.parent].load_class_masks(file).items():
                if frame.size not in (None, get_mask_size(mask)):
                    sizes = "{}x{} and {}x{}".format(*frame.size or (), *get_mask_size(mask))
                    raise DataError(
                        f"The masks of this frame differ in size ({sizes}), and this one is the second. "
                        "Remove any that is a preview, and save the others at the frame's size."
                    )
                frame.size = get_mask_size(mask)
                class_masks[label] = mask | class_masks.get(label, False)
        class_masks.pop(BACKGROUND, None)
        if IGNORED in class_masks:
            ignore_mask = masks.encode(class_masks.pop(IGNORED))
            frame.ignore_mask = masks.union([ignore_mask, frame.ignore_mask or ignore_mask])
        instruments = [label for label in class_masks if find_instruments([label])]
        instrument_mask = np.any([class_masks[label] for label in instruments], 0)
        instance_ids = self._load_instance_ids(files[0])
        for label, mask in class_masks.items():
            if instance_ids is not None and instance_ids.shape == mask.shape:
                self.has_instance_masks = True
                for instance_id in np.unique(instance_ids[mask]):
                    yield from find_single_instance(mask & (instance_ids == instance_id), label)
            elif label in instruments:
                yield from find_components(mask, label)
            else:
                yield from merge_occluded_components(find_components(mask, label), mask, instrument_mask)

    def _add_masks(self, frame: ParsedFrame, files: list[MaskFile]) -> None:
        groups = defaultdict(list)
        for file in files:
            groups[file.annotator, file.instance].append(file)
        for (annotator, instance), group in groups.items():
            for box in self._read_instances(frame, group):
                box.annotator = annotator
                box.location = group[0].path.name if instance else box.location
                frame.boxes.append(box)
            register_annotator(frame, {"annotator": annotator})

    def _create_frame(self, reference: FrameSource) -> ParsedFrame:
        path, frame_index = reference
        name = path.relative_to(self.layout.root).as_posix()
        frame = ParsedFrame(name, path, path, frame_index=frame_index, split=infer_split(path))
        if frame_index is not None:
            frame.recording = RecordingReference(name, path)
            frame.name = format_video_frame_name(path.stem, frame_index)
        return frame

    def _read_frames(self) -> None:
        jobs = [(self._create_frame(reference), files) for reference, files in self.mask_files.items()]
        self.parsed.frames = []
        read_frame_masks(self.parsed, jobs, self._add_masks)
        self.parsed.issues = list(dict.fromkeys(self.parsed.issues))  # A second pass repeats the errors.
        if not self.has_instance_masks:
            merge_single_instance_classes(self.parsed.frames)
        self._mark_unknown_classes(jobs)

    def _report_ignored_pixels(self) -> None:
        frames = self.parsed.frames
        ignored_area = sum(masks.get_area(frame.ignore_mask) for frame in frames if frame.ignore_mask)
        total_area = sum(math.prod(frame.size or ()) for frame in frames)
        if ignored_area > MAX_IGNORED_FRACTION * total_area:
            message = f"{ignored_area / total_area:.0%} of the pixels are 255, void or `ignore`, and are ignored."
            hint = "If they are a class, add it to the label map."
            self.parsed.add_issue("note", self.layout.root, message, hint, kind=IssueKind.MASK)

    def _get_binary_classes(self, files: list[MaskFile]) -> set[str]:
        names = ((file.label, self._get_label_map(file.path).find_name(file.label)) for file in files if file.label)
        return {label if name is None else name for label, name in names} - {BACKGROUND, IGNORED}

    def _mark_unknown_classes(self, frame_files: list[tuple[ParsedFrame, list[MaskFile]]]) -> None:
        """Mark a class as unknown in the frames that lack its binary mask, if other frames have an empty one.

        A class directory with empty masks has a mask for every frame that was annotated for the class.
        """
        classes_with_empty_masks: set[str] = set()
        for frame, files in frame_files:
            classes_with_empty_masks |= self._get_binary_classes(files) - {box.label for box in frame.boxes}
        for frame, files in frame_files:
            frame.unsupported_shape_classes = classes_with_empty_masks - self._get_binary_classes(files)

    def read(self) -> ParsedDataset:
        if not self.layout.frame_paths and not self.mask_files:
            raise UnknownFormatError(
                f"The masks in {self.layout.root} have no images. Extract each mask's frame as a PNG or JPEG of the "
                "same name, and give the directory that contains both."
            )
        classifiers = list(dict.fromkeys(self.classifiers.values()))
        self._read_frames()
        changes = [classifier.infer_conventions() for classifier in classifiers]
        if any(changes):
            self._read_frames()
        unlisted_flags = [classifier.report_issues() for classifier in classifiers]
        if not any(unlisted_flags):
            self._report_ignored_pixels()
        classes = [name for classifier in classifiers for name in classifier.label_map.classes]
        if len(set(classes)) <= MAX_CLASSES:  # A longer list is a tool's generic table, so only the used names count.
            self.parsed.classes = dict.fromkeys(classes)
        annotated_stems = {reference.path.stem for reference in self.mask_files}
        self.parsed.unannotated_count = len({path.stem for path in self.layout.frame_paths} - annotated_stems)
        return self.parsed


def read_mask_directories(layout: MaskLayout) -> ParsedDataset:
    """Read semantic masks (`masks/NAME.png`, of class ids or colors) and binary masks (`masks/CLASS/NAME.png`)."""
    return _MaskDirectoryReader(layout).read()


def add_mask_instances(box_dataset: ParsedDataset, mask_dataset: ParsedDataset) -> None:
    """Add the instances in `mask_dataset` that match no box in `box_dataset`.

    CVAT's VOC export has rectangles in the XML files, and all other shapes only in the masks.
    """
    instances_by_image = {frame.image: frame.boxes for frame in mask_dataset.frames}
    for frame in box_dataset.frames:
        boxes = list(frame.boxes)
        for instance in instances_by_image.get(frame.image, []):
            ious = compute_ious([instance], [box for box in boxes if box.label == instance.label])
            if instance.label in mask_dataset.classes and not (ious >= MIN_MATCH_IOU).any():
                frame.boxes.append(instance)
