"""Read Label Studio's JSON and JSON-MIN exports of images and videos."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from spatialcontext.data.formats.brush_rle import decode_brush_rle
from spatialcontext.data.formats.field_values import (
    PARSE_ERRORS,
    InvalidValueError,
    Size,
    describe_parse_error,
    normalize_id,
    parse_number,
    parse_size,
)
from spatialcontext.data.formats.file_index import MEDIA_SUFFIXES, FileIndex
from spatialcontext.data.formats.parsed import (
    ParsedBox,
    ParsedDataset,
    ParsedFrame,
    RecordingReference,
    format_video_frame_name,
)
from spatialcontext.data.formats.shapes import ShapeBuilder
from spatialcontext.data.formats.track_interpolation import interpolate_track, read_video_metadata
from spatialcontext.data.media_files import VIDEO_SUFFIXES
from spatialcontext.files import JsonObject

_REGION_KEYS = {"x", "points", "rle", "vertices", "sequence", "imageDataURL"}
_BOOLEAN_CHOICES = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}


def _get_choices(value: JsonObject) -> list[str]:
    rating = [str(value["rating"])] if "rating" in value else []
    return [*value.get("choices", ()), *(path[-1] for path in value.get("taxonomy", ())), *rating]


def _get_region_labels(value: JsonObject) -> list[str]:
    """Return a region's labels, or its choices if it has none."""
    return [str(label) for key in value if key.endswith("labels") for label in value[key]] or _get_choices(value)


def _get_user_id(user: Any) -> str | None:
    return normalize_id(user.get("id") if isinstance(user, dict) else user)


def _parse_point(value: JsonObject, x_key: str, y_key: str, size: Size) -> tuple[float, float]:
    """Convert two fields from percent of the frame to pixels."""
    return parse_number(value[x_key]) * size[0] / 100, parse_number(value[y_key]) * size[1] / 100


def _parse_shape(value: JsonObject, builder: ShapeBuilder) -> ParsedBox | None:
    """Return None for a shape without area, such as a keypoint. Without a frame size, the box is normalized."""
    size = builder.frame_size or (1, 1)
    degrees = parse_number(value.get("rotation") or 0)
    if "rle" in value:
        return builder.build_mask(decode_brush_rle(value["rle"], size))
    if "points" in value:
        points = np.array([[parse_number(x), parse_number(y)] for x, y in value["points"]])
        return builder.build_polygon(points * size / 100)
    if "radiusX" in value:
        center = _parse_point(value, "x", "y", size)
        return builder.build_ellipse(center, _parse_point(value, "radiusX", "radiusY", size), degrees)
    if "height" in value:
        x, y = _parse_point(value, "x", "y", size)
        width, height = _parse_point(value, "width", "height", size)
        return builder.build_rectangle((x, y, x + width, y + height), degrees, pivot=(x, y))
    return None


@dataclass(frozen=True)
class _Annotation:
    """One annotator's submitted results for a task, or a model's predictions."""

    location: str
    results: list[JsonObject]
    annotator: str | None = None
    is_ground_truth: bool = False
    is_prelabel: bool = False

    @property
    def regions(self) -> list[JsonObject]:
        """The results with a shape, merged by id: one control may draw a region and another label it."""
        regions: dict[object, JsonObject] = {}
        for index, result in enumerate(self.results):
            if _REGION_KEYS.intersection(result.get("value", {})):
                region = regions.setdefault(result.get("id") or index, result | {"value": {}})
                region["value"] |= result["value"]
        return list(regions.values())

    @property
    def frame_choices(self) -> dict[str, list[str]]:
        """The choices that apply to the whole frame, by control name."""
        frame_choices = {}
        for result in self.results:
            value = result.get("value", {})
            if _REGION_KEYS.isdisjoint(value) and (choices := _get_choices(value)):
                frame_choices[result.get("from_name", "")] = choices
        return frame_choices


def _find_media_name(data: JsonObject) -> str | None:
    """Return the path of a task's image or video, without the server address and upload directory."""
    urls = [urlsplit(data[key]) for key in ("image", *data) if isinstance(data.get(key), str)]
    for url in urls:
        name = parse_qs(url.query).get("d", [unquote(url.path)])[0]
        if PurePosixPath(name).suffix.lower() in MEDIA_SUFFIXES or url.geturl() == data.get("image"):
            return re.sub(r"^/?(data/)?upload/\d+/", "", name)
    return None


def is_label_studio_task(entry: object) -> bool:
    return isinstance(entry, dict) and ("data" in entry or "image" in entry or "annotation_id" in entry)


def _parse_task(task: JsonObject, location: str) -> list[_Annotation]:
    """Return the submitted annotations of a task in the JSON format, or else its first prediction."""
    annotations = [
        _Annotation(location, entry["result"], _get_user_id(entry.get("completed_by")), bool(entry.get("ground_truth")))
        for entry in task.get("annotations") or task.get("completions") or []
        if not entry.get("was_cancelled")
    ]
    # An export may list only the ids of a task's predictions.
    predictions = [entry for entry in task.get("predictions") or [] if isinstance(entry, dict)]
    return annotations or [_Annotation(location, entry["result"], is_prelabel=True) for entry in predictions[:1]]


def _parse_minimal_task(task: JsonObject, location: str) -> list[_Annotation]:
    """Return the annotation, if any, in a JSON-MIN row, which lists the regions under each control's name."""
    # A single choice is a string, like the task's data, but its key is between `id` and `annotator`.
    keys = list(task)
    controls = keys[keys.index("id") + 1 : keys.index("annotator")] if {"id", "annotator"} <= set(keys) else []
    results: list[JsonObject] = []
    for key, content in task.items():
        if isinstance(content, str) and key in controls and not _find_media_name({key: content}):
            results.append({"from_name": key, "value": {"choices": [content]}})
        elif isinstance(content, dict) and "choices" in content:
            results.append({"from_name": key, "value": content})
        elif isinstance(content, list):
            results += [value | {"id": None, "value": value} for value in content if isinstance(value, dict)]
    is_submitted = results or task.get("annotation_id") not in (None, "")
    return [_Annotation(location, results, _get_user_id(task.get("annotator")))] if is_submitted else []


def _index_by_annotator(annotations: list[_Annotation]) -> dict[str, _Annotation]:
    """Key `annotations` by a unique annotator name, with the ground truth first. Submitted ones replace pre-labels."""
    annotations = [annotation for annotation in annotations if not annotation.is_prelabel] or annotations
    by_annotator: dict[str, _Annotation] = {}
    for rank, annotation in enumerate(sorted(annotations, key=lambda annotation: not annotation.is_ground_truth)):
        name = annotation.annotator
        by_annotator[name if name and name not in by_annotator else f"#{rank}"] = annotation
    return by_annotator


def _set_frame_labels(frame_choices: list[tuple[ParsedFrame, dict[str, list[str]]]]) -> None:
    """Convert choices to frame labels: 1 if selected, 0 if the control has another selection, and else unknown."""
    options = defaultdict(set)
    for _, choices_by_control in frame_choices:
        for control, choices in choices_by_control.items():
            options[control].update(choices)
    control_counts = Counter(option for control_options in options.values() for option in control_options)
    for frame, choices_by_control in frame_choices:
        frame.frame_labels = {}
        for control, choices in choices_by_control.items():
            if all(option.lower() in _BOOLEAN_CHOICES for option in options[control]):
                frame.frame_labels[control] = _BOOLEAN_CHOICES[choices[0].lower()]
                continue
            for option in sorted(options[control]):
                is_unambiguous = control_counts[option] == 1 and not option.isdecimal()
                frame.frame_labels[option if is_unambiguous else f"{control}: {option}"] = float(option in choices)


class _LabelStudioReader:
    def __init__(self, path: Path, files: FileIndex) -> None:
        self.path = path
        self.files = files
        self.parsed = ParsedDataset("Label Studio")
        self.unsupported_types: set[str] = set()
        self.frame_choices: list[tuple[ParsedFrame, dict[str, list[str]]]] = []

    def _add_region(
        self, frame: ParsedFrame, region: JsonObject, shape: JsonObject, location: str, annotator: str
    ) -> None:
        """Add a box with the geometry of `shape` for each label of `region`."""
        labels = _get_region_labels(region["value"])
        if not labels:
            frame.presence = {}
            message = f"A region in {location} has no label, so the classes without a box in that frame are unknown."
            self.parsed.add_issue("warning", self.path, message, "Label the region, or delete it.")
        for label in labels:
            if box := _parse_shape(shape, ShapeBuilder(label, location, frame.size)):
                frame.boxes.append(replace(box, annotator=annotator))
            else:
                frame.unsupported_shape_classes.add(label)
                self.unsupported_types.add(region.get("type", "points"))

    def _read_image(self, frame: ParsedFrame, annotations: dict[str, _Annotation]) -> ParsedFrame:
        for annotator, annotation in annotations.items():
            for region in annotation.regions:
                frame.size = parse_size(region["original_width"], region["original_height"])
                if frame.size is None:
                    raise InvalidValueError("original_width or original_height is 0")
                self._add_region(frame, region, region["value"], annotation.location, annotator)
        return frame

    def _read_video(self, template: ParsedFrame, annotations: dict[str, _Annotation]) -> list[ParsedFrame]:
        """Return a copy of `template` for each frame in which a track is visible."""
        video_path = template.image if isinstance(template.image, Path) else None
        video = read_video_metadata(video_path)
        video_name = PurePosixPath(template.name).stem
        recording = RecordingReference(template.name, video_path)
        template = replace(template, size=video.size, is_normalized=video.size is None, recording=recording)
        frames: dict[int, ParsedFrame] = {}
        frame_count = 0
        for annotator, annotation in annotations.items():
            for region in annotation.regions:
                frame_count = max(frame_count, int(parse_number(region["value"].get("framesCount") or 0)))
                for index, rectangle in interpolate_track(region["value"], video):
                    if index not in frames:
                        name = format_video_frame_name(video_name, index)
                        frames[index] = replace(template, name=name, frame_index=index, boxes=[], annotators=[])
                    self._add_region(frames[index], region, rectangle, annotation.location, annotator)
        self.parsed.unannotated_count += max(0, frame_count - len(frames))
        return [frames[index] for index in sorted(frames)]

    def _read_media(self, media_name: str, data: JsonObject, annotations: dict[str, _Annotation]) -> None:
        """Add the frames of one image or video."""
        # An upload gets a random prefix, and a second upload of the same name also a random suffix.
        unprefixed_name = re.sub(r"^[0-9a-f]{8}-", "", media_name)
        unsuffixed_name = re.sub(r"_(?=\d*[A-Z])[A-Za-z0-9]{7}(?=\.\w+$)", "", unprefixed_name)
        media_path = self.files.find_first([media_name, unprefixed_name, unsuffixed_name], self.path.parent)
        is_upload = unprefixed_name != media_name
        first_annotator, first = next(iter(annotations.items()))
        results = (result for annotation in annotations.values() for result in annotation.results)
        if any("ranges" in result.get("value", {}) for result in results):
            self.parsed.add_issue("warning", self.path, f"The timeline labels of {first.location} are not read.")
        frame = ParsedFrame(
            unprefixed_name if is_upload else self.files.get_relative_name(media_path, media_name),
            self.path,
            media_path,
            fields=data,
            annotators=list(annotations),
            reference_annotator=first_annotator if first.is_ground_truth else None,
            is_prelabel=first.is_prelabel,
            is_confirmed=not first.is_prelabel,
        )
        is_video = PurePosixPath(media_name).suffix.lower() in VIDEO_SUFFIXES
        frames = self._read_video(frame, annotations) if is_video else [self._read_image(frame, annotations)]
        self.parsed.frames += frames
        self.frame_choices += [(frame, first.frame_choices) for frame in frames]

    def read(self, tasks: list[JsonObject]) -> ParsedDataset:
        tasks_by_media: dict[str, tuple[JsonObject, list[_Annotation]]] = {}
        for index, task in enumerate(tasks, 1):
            location = f"task {task.get('id', index)}"
            data = task.get("data", task)
            annotations = _parse_task(task, location) if "data" in task else _parse_minimal_task(task, location)
            if not annotations:
                self.parsed.unannotated_count += 1
            elif media_name := _find_media_name(data):
                tasks_by_media.setdefault(media_name, (data, []))[1].extend(annotations)
            else:
                raise InvalidValueError(f"{location} names no image or video")
        for media_name, (data, annotations) in tasks_by_media.items():
            try:
                self._read_media(media_name, data, _index_by_annotator(annotations))
            except PARSE_ERRORS as error:
                message = f"In {annotations[0].location}, {describe_parse_error(error)}."
                self.parsed.add_issue("error", self.path, message, "Redraw it.")
        _set_frame_labels(self.frame_choices)
        self.parsed.warn_unsupported_shapes(self.path, self.unsupported_types)
        return self.parsed


def read_label_studio(path: Path, tasks: list[JsonObject], files: FileIndex) -> ParsedDataset:
    """Read `tasks`, the decoded JSON of the file at `path`."""
    return _LabelStudioReader(path, files).read(tasks)
