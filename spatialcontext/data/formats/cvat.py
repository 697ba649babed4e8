"""Read the XML formats "CVAT for images" and "CVAT for video", exported from a task or a project."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats.field_values import InvalidValueError, Size, parse_number, parse_size
from spatialcontext.data.formats.file_index import FileIndex
from spatialcontext.data.formats.parsed import (
    CHECKED_TAG,
    SPLIT_ALIASES,
    ParsedBox,
    ParsedDataset,
    ParsedFrame,
    RecordingReference,
    format_video_frame_name,
)
from spatialcontext.data.formats.shapes import ShapeBuilder, merge_groups, validate_mask_size
from spatialcontext.data.frame_names import parse_frame_origin

# Tags that mark a frame without shapes as a negative.
_EMPTY_FRAME_TAG = re.compile(
    r"(empty|negative|background|checked|reviewed|annotated|done)(frame)?|nothing.*|none|no(object|structure|anatomy).*"
)


class _Shape(NamedTuple):
    element: Element
    owner: Element  # The element with the class and group id: the shape's track, or the shape itself.
    location: str


def _parse_integer(text: str | None) -> int:
    return int(parse_number(text or 0))


def _parse_attributes(element: Element, *names: str) -> list[float]:
    return [parse_number(element.attrib[name]) for name in names]


def _get_tags(element: Element, xpath: str) -> set[str]:
    return {tag.attrib["label"].strip() for tag in element.iterfind(xpath)}


def _parse_mask(element: Element, builder: ShapeBuilder) -> ParsedBox:
    """Decode run lengths that are row-major within the mask's box, and start with the background."""
    left, top, width, height = map(int, _parse_attributes(element, "left", "top", "width", "height"))
    validate_mask_size(width, height)
    run_lengths = [int(parse_number(length)) for length in element.attrib["rle"].split(",")]
    if sum(run_lengths) > width * height or min(run_lengths) < 0:
        raise InvalidValueError(f"the run lengths of {builder.location} do not fit its {width}x{height} box")
    patch = np.zeros(width * height, bool)
    patch[: sum(run_lengths)] = np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths)
    return builder.build_mask(patch.reshape(height, width), left, top)


def _parse_shape(element: Element, builder: ShapeBuilder) -> ParsedBox | None:
    """Return None for a shape without area, such as a line."""
    degrees = parse_number(element.get("rotation", 0))
    match element.tag:
        case "box":
            return builder.build_rectangle(_parse_attributes(element, "xtl", "ytl", "xbr", "ybr"), degrees)
        case "polygon":
            coordinates = re.split("[,;]", element.attrib["points"].strip(" ;"))
            return builder.build_polygon(list(map(parse_number, coordinates)))
        case "ellipse":
            center = _parse_attributes(element, "cx", "cy")
            return builder.build_ellipse(center, _parse_attributes(element, "rx", "ry"), degrees)
        case "mask":
            return _parse_mask(element, builder)
    return None


def _set_confirmation(frame: ParsedFrame, shapes: Sequence[Element], tags: set[str]) -> None:
    """Set `is_prelabel`, `is_imported` and `is_confirmed`. CVAT changes a shape's `source` when it is edited.

    Shapes that were uploaded to a frame from `pick` count as pre-labels, until `mark_prelabels` finds that they differ
    from that frame's pre-labels.
    """
    sources = {shape.get("source") for shape in shapes}
    is_checked = CHECKED_TAG in map(normalize_name, tags)
    is_unedited = sources <= {"auto", "file"} if parse_frame_origin(frame.name) else sources == {"auto"}
    frame.is_prelabel = is_unedited and not is_checked
    frame.is_imported = sources == {"file"}
    frame.is_confirmed = is_checked or bool(sources - {"auto", "file", None})


def _count_project_frames(task: Element) -> int:
    """Return how many of its project's frame numbers `task` occupies."""
    step = re.search(r"step\s*=\s*(\d+)", task.findtext("frame_filter") or "")
    frame_count = _parse_integer(task.findtext("size"))
    return _parse_integer(task.findtext("start_frame")) + frame_count * (int(step[1]) if step else 1)


class _VideoTask:
    """A task created from a video. Its frames are the exported images if they exist, else read from the video."""

    def __init__(self, path: Path, task: Element, files: FileIndex, frame_offset: int, is_in_project: bool) -> None:
        self.path = path
        self.files = files
        self.frame_offset = frame_offset  # A project numbers the frames of its tasks in one sequence.
        self.frame_count = _parse_integer(task.findtext(".//size"))
        self.size = parse_size(task.findtext(".//original_size/width"), task.findtext(".//original_size/height"))
        self.subset = (task.findtext("subset") or "default").strip() if is_in_project else ""
        source = (task.findtext(".//source") or "").strip()
        self.video_path = files.find_file(source, path.parent) if source else None
        if not source and not is_in_project:
            siblings = [video for video in files.videos if video.parent == path.parent]
            siblings = [video for video in siblings if video.stem == path.stem] or siblings
            self.video_path = siblings[0] if len(siblings) == 1 else None
        task_name = (task.findtext("name" if is_in_project else "task/name") or "").strip()
        export_name = path.parent.name if path.stem == "annotations" else path.stem
        self.name = Path(source).stem or (self.video_path.stem if self.video_path else task_name or export_name)
        self.recording = None
        if source or self.video_path:
            self.recording = RecordingReference(files.get_relative_name(self.video_path, source), self.video_path)

    def build_frame(self, frame_number: int, size: Size | None = None, image_name: str | None = None) -> ParsedFrame:
        """Build the frame that the export numbers `frame_number`, and whose image it may have named `image_name`."""
        frame_index = frame_number - self.frame_offset if frame_number >= self.frame_offset else frame_number
        image_name = Path(self.subset, image_name or f"frame_{frame_number:06d}").as_posix()
        image = self.files.find_file(image_name, self.path.parent)
        name = format_video_frame_name(self.name, frame_index)
        frame = ParsedFrame(name, self.path, image, size or self.size, recording=self.recording)
        frame.video = None if self.recording else self.name
        if image is None or not image.is_relative_to(self.path.parent):
            frame.image = self.video_path
            frame.frame_index = frame_index
        return frame


class _CvatReader:
    def __init__(self, path: Path, root: Element, files: FileIndex) -> None:
        self.path = path
        self.root = root
        self.files = files
        self.has_tracks = root.find("track") is not None
        self.parsed = ParsedDataset("CVAT for video" if self.has_tracks else "CVAT for images")
        self.unsupported_types: set[str] = set()
        self.video_tasks = self._read_video_tasks()

    def _read_video_tasks(self) -> dict[str | None, _VideoTask]:
        """Return the video tasks by id. The key is None in the export of a single task."""
        tasks = self.root.findall("meta/project/tasks/task")
        if not tasks and (self.has_tracks or self.root.findtext("meta//mode") == "interpolation"):
            meta = next(self.root.iterfind("meta"), Element("meta"))
            return {None: _VideoTask(self.path, meta, self.files, frame_offset=0, is_in_project=False)}
        video_tasks = {}
        offsets: dict[str | None, int] = defaultdict(int)
        for task in tasks:
            subset = task.findtext("subset")
            if self.has_tracks or task.findtext("mode") == "interpolation":
                video_task = _VideoTask(self.path, task, self.files, offsets[subset], is_in_project=True)
                video_tasks[task.findtext("id")] = video_task
            offsets[subset] += _count_project_frames(task)
        return video_tasks

    def _get_video_task(self, element: Element) -> _VideoTask | None:
        return self.video_tasks.get(None) or self.video_tasks.get(element.get("task_id"))

    def _add_frame(self, frame: ParsedFrame, shapes: list[_Shape]) -> None:
        boxes = []
        for element, owner, location in shapes:
            label = owner.attrib["label"].strip()
            if box := _parse_shape(element, ShapeBuilder(label, location, frame.size)):
                boxes.append((_parse_integer(owner.get("group_id")) or None, box))
            else:
                frame.unsupported_shape_classes.add(label)
                self.unsupported_types.add(element.tag)
        frame.boxes = merge_groups(boxes, frame.size)
        self.parsed.frames.append(frame)

    def _build_image_frame(self, element: Element) -> ParsedFrame:
        file_name = element.attrib["name"]
        size = parse_size(element.get("width"), element.get("height"))
        if video_task := self._get_video_task(element):
            return video_task.build_frame(int(parse_number(element.attrib["id"])), size, file_name)
        image = self.files.find_first([f"{element.get('subset', 'default')}/{file_name}", file_name], self.path.parent)
        return ParsedFrame(self.files.get_relative_name(image, file_name), self.path, image, size)

    def _read_images(self) -> None:
        frame_label_names = sorted(_get_tags(self.root, "image/tag") - {CHECKED_TAG})
        started_task_ids = {None, *(element.get("task_id") for element in self.root.iterfind("image") if len(element))}
        for element in self.root.iterfind("image"):
            # A video's export lists every frame, so one without a shape or tag may never have been viewed.
            is_video_frame = self._get_video_task(element) is not None
            if (is_video_frame and not len(element)) or element.get("task_id") not in started_task_ids:
                self.parsed.unannotated_count += 1
                continue
            self.parsed.lists_unannotated_frames |= not is_video_frame
            tags = _get_tags(element, "tag")
            shapes = [child for child in element if child.tag not in ("tag", "attribute")]
            frame = self._build_image_frame(element)
            frame.fields = dict(element.attrib)
            frame.split = SPLIT_ALIASES.get(element.get("subset", "").lower())
            frame.frame_labels = {name: float(name in tags) for name in frame_label_names}
            _set_confirmation(frame, shapes, tags)
            is_negative = any(_EMPTY_FRAME_TAG.fullmatch(normalize_name(tag)) for tag in tags)
            if is_video_frame and not shapes and not is_negative:
                frame.presence = {}  # A tag such as a surgical phase does not imply that no structure is visible.
            file_name = element.attrib["name"]
            self._add_frame(frame, [_Shape(shape, shape, f"a {shape.tag} of {file_name}") for shape in shapes])

    def _read_tracks(self) -> None:
        shapes_by_task: dict[_VideoTask, dict[int, list[_Shape]]] = {task: {} for task in self.video_tasks.values()}
        for track in self.root.iterfind("track"):
            if (video_task := self._get_video_task(track)) is None:
                raise InvalidValueError(f"track {track.get('id')} belongs to none of the project's tasks")
            for element in track:
                frame_number = int(parse_number(element.attrib["frame"]))
                is_outside = parse_number(element.get("outside", 0))
                # CVAT writes a single shape as a track of two. The second only ends it: that frame is unannotated.
                if is_outside and len(track) == 2:
                    continue
                shapes = shapes_by_task[video_task].setdefault(frame_number, [])
                if not is_outside:
                    shapes.append(_Shape(element, track, f"track {track.get('id')} at frame {frame_number}"))
        for video_task, shapes_by_frame in shapes_by_task.items():
            for frame_number in sorted(shapes_by_frame):
                self._add_frame(video_task.build_frame(frame_number), shapes_by_frame[frame_number])
            self.parsed.unannotated_count += max(0, video_task.frame_count - len(shapes_by_frame))

    def read(self) -> ParsedDataset:
        if self.has_tracks:
            self._read_tracks()
        else:
            self._read_images()
        used_names = {box.label for frame in self.parsed.frames for box in frame.boxes}
        declared_names = ((label.text or "").strip() for label in self.root.iterfind("meta//labels/label/name"))
        self.parsed.classes = dict.fromkeys(name for name in declared_names if name in used_names)
        self.parsed.warn_unsupported_shapes(self.path, self.unsupported_types)
        return self.parsed


def read_cvat(path: Path, root: Element, files: FileIndex) -> ParsedDataset:
    """Read `root`, the root element of the file at `path`."""
    return _CvatReader(path, root, files).read()
