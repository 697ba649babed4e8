"""Read COCO JSON, including the variants of Endoscapes, Roboflow, CVAT and V7 Darwin."""

from collections import Counter, defaultdict
from pathlib import Path

from spatialcontext.data.formats.annotators import register_annotator
from spatialcontext.data.formats.field_values import (
    PARSE_ERRORS,
    InvalidValueError,
    Size,
    describe_parse_error,
    normalize_id,
    parse_number,
    parse_size,
)
from spatialcontext.data.formats.file_index import FileIndex
from spatialcontext.data.formats.parsed import CHECKED_TAG, Corners, ParsedBox, ParsedDataset, ParsedFrame, infer_split
from spatialcontext.data.formats.shapes import ShapeBuilder
from spatialcontext.data.frame_names import parse_frame_origin
from spatialcontext.data.issues import IssueKind
from spatialcontext.files import JsonObject
from spatialcontext.structures import masks

ENDOSCAPES_FORMAT = "Endoscapes"
MAX_CROWD_FRACTION = 0.05  # Of the annotations of a class. More suggest that `iscrowd` only marks RLE masks.
_PLACEHOLDER_LICENSES = ("", "unknown", "placeholder license")


def _parse_corners(annotation: JsonObject, frame_size: Size | None) -> Corners | None:
    """Return the annotation's box, or else the bounds of its mask. Return None if it has only keypoints."""
    if bbox := annotation.get("bbox"):
        if len(bbox) != 4:
            raise InvalidValueError(f"bbox has {len(bbox)} values instead of x, y, width and height")
        x, y, width, height = map(parse_number, bbox)
        return x, y, x + width, y + height
    if frame_size and (rle := masks.from_segmentation(annotation.get("segmentation"), *frame_size)):
        return masks.get_box(rle)
    if annotation.get("keypoints"):
        return None
    raise KeyError("bbox")


def _get_attributes(annotation: JsonObject) -> JsonObject:
    return annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}


def _is_darwin_export(content: JsonObject) -> bool:
    info = content.get("info")
    description = str(info.get("description")) if isinstance(info, dict) else ""
    return "from darwin" in description.lower() or any("darwin_url" in entry for entry in content["images"])


def _add_annotation(frame: ParsedFrame, annotation: JsonObject, label: str, location: str, is_darwin: bool) -> None:
    if (corners := _parse_corners(annotation, frame.size)) is None:
        frame.unsupported_shape_classes.add(label)
        return
    segmentation = annotation.get("segmentation")
    attributes = _get_attributes(annotation)
    if not segmentation and (degrees := parse_number(attributes.get("rotation") or 0)):
        corners = ShapeBuilder(label, location, frame.size).build_rectangle(corners, degrees).xyxy
    # Darwin, and CVAT, which gives every shape an `occluded` attribute, set `iscrowd` on every RLE mask.
    is_instance_mask = isinstance(segmentation, dict) and (is_darwin or "occluded" in attributes)
    is_crowd = bool(parse_number(annotation.get("iscrowd") or 0)) and not is_instance_mask
    annotator = register_annotator(frame, attributes | annotation)
    frame.boxes.append(ParsedBox(label, corners, location, segmentation, is_crowd, annotator))


def _set_confirmation(frame: ParsedFrame, scores: list[object]) -> None:
    """Set `is_confirmed` and `is_prelabel`. `scores` has each annotation's score, or None if it has none."""
    is_unconfirmed = frame.fields.get("unconfirmed")
    is_picked = parse_frame_origin(frame.name) is not None
    is_original_file = is_picked and "time" in frame.fields  # Annotation tools drop this field, and perhaps scores.
    frame.is_confirmed = is_unconfirmed is False or (is_original_file and None in scores)
    # Some tools give manually drawn shapes a constant score of 1.
    has_model_scores = bool(scores) and (is_picked or any(score not in (0, 1) for score in scores))
    frame.is_prelabel = not frame.is_confirmed and None not in scores and (is_unconfirmed is True or has_model_scores)


def _read_images(
    parsed: ParsedDataset, path: Path, entries: list[JsonObject], files: FileIndex
) -> dict[str | None, ParsedFrame | None]:
    """Return the frames by image id. The value is None for a frame that is listed but not annotated."""
    frames: dict[str | None, ParsedFrame | None] = {}
    split = infer_split(path)
    for entry in entries:
        image_id = normalize_id(entry["id"])
        if image_id in frames:
            parsed.add_issue("error", path, f"Two images have the id {image_id}.", "Give each image a unique id.")
        file_name = str(entry["file_name"]).strip()
        if not entry.get("is_det_keyframe", True):  # Endoscapes also lists its unannotated frames.
            frames[image_id] = None
            parsed.unannotated_count += 1
            parsed.label_only_frames.append(ParsedFrame(file_name, path, None, fields=entry, split=split))
            continue
        image = files.find_file(file_name, path.parent)
        frames[image_id] = ParsedFrame(
            files.get_relative_name(image, file_name),
            path,
            image,
            size=parse_size(entry.get("width"), entry.get("height")),
            id=int(image_id) if image_id and image_id.isdecimal() else image_id,
            fields=entry,
            split=entry.get("split") or split,
        )
    return frames


def _select_classes(categories: dict[str | None, JsonObject], used_ids: set[str | None]) -> dict[str, int | None]:
    """Return the category id of each class, without the unused categories that are not structures."""
    supercategories = {category.get("supercategory") for category in categories.values()}
    classes = {}
    for category_id, category in categories.items():
        # Roboflow adds an unused category 0 as the supercategory of the others.
        is_root = category_id == "0" and category["name"] in supercategories and len(categories) > 1
        if category_id in used_ids or not (is_root or category["name"] == CHECKED_TAG):
            classes[str(category["name"] or "")] = int(category_id) if category_id and category_id.isdecimal() else None
    return classes


def _warn_about_crowds(parsed: ParsedDataset, path: Path) -> None:
    boxes = [box for frame in parsed.frames for box in frame.boxes]
    box_counts = Counter(box.label for box in boxes)
    crowd_counts = Counter(box.label for box in boxes if box.is_crowd and isinstance(box.segmentation, dict))
    for label, crowd_count in crowd_counts.items():
        if crowd_count > MAX_CROWD_FRACTION * box_counts[label]:
            message = f"{crowd_count} of {box_counts[label]} {label} annotations have `iscrowd` 1, and are not scored."
            hint = "Some tools set it on every mask with a hole or several parts. If they are instances, set it to 0."
            parsed.add_issue("warning", path, message, hint, kind=IssueKind.MASK)


def _set_metadata(parsed: ParsedDataset, content: JsonObject) -> None:
    licenses = [str(entry.get("name") or "") for entry in content.get("licenses") or [] if isinstance(entry, dict)]
    parsed.license = "; ".join(name for name in licenses if name.lower() not in _PLACEHOLDER_LICENSES) or None
    info = content.get("info")
    parsed.is_synthetic = isinstance(info, dict) and info.get("synthetic") is True
    if content["images"] and "is_det_keyframe" in content["images"][0]:
        parsed.format = ENDOSCAPES_FORMAT
        parsed.license = "CC BY-NC-SA 4.0 (Endoscapes2023, CAMMA)"
        parsed.lists_unannotated_frames = False


def read_coco(path: Path, content: JsonObject, files: FileIndex) -> ParsedDataset:
    """Read `content`, the decoded JSON of the file at `path`."""
    parsed = ParsedDataset("COCO", lists_unannotated_frames=True)
    categories = {normalize_id(category["id"]): category for category in content["categories"]}
    if len(categories) < len(content["categories"]):
        parsed.add_issue("error", path, "Two categories have the same id.", "Give each category a unique id.")
    frames = _read_images(parsed, path, content["images"], files)
    is_darwin = _is_darwin_export(content)
    used_category_ids = set()
    scores = defaultdict(list)
    for index, annotation in enumerate(content["annotations"], 1):
        location = f"annotation {annotation.get('id', index)}"
        try:
            image_id = normalize_id(annotation["image_id"])
            category_id = normalize_id(annotation["category_id"])
            if image_id not in frames:
                raise InvalidValueError(f"image {image_id} is not listed in `images`")
            if category_id not in categories:
                raise InvalidValueError(f"category {category_id} is not listed in `categories`")
            if frame := frames[image_id]:
                used_category_ids.add(category_id)
                scores[image_id].append((_get_attributes(annotation) | annotation).get("score"))
                _add_annotation(frame, annotation, str(categories[category_id]["name"] or ""), location, is_darwin)
        except PARSE_ERRORS as error:
            message = f"In {location}, {describe_parse_error(error)}."
            parsed.add_issue("error", path, message, "Correct it, or export again.")
    parsed.classes = _select_classes(categories, used_category_ids)
    for image_id, frame in frames.items():
        if frame:
            _set_confirmation(frame, scores[image_id])
            parsed.frames.append(frame)
    parsed.warn_unsupported_shapes(path, ("keypoints" for frame in parsed.frames if frame.unsupported_shape_classes))
    _warn_about_crowds(parsed, path)
    _set_metadata(parsed, content)
    return parsed
