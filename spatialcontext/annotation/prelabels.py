"""Write sampled frames and their pre-labels in annotation tools' import formats, marked as unconfirmed."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from spatialcontext.annotation.sampling import CandidateFrame
from spatialcontext.data.formats.parsed import CHECKED_TAG
from spatialcontext.data.frame_names import parse_frame_origin
from spatialcontext.data.prelabel_confirmation import PRELABELS_FILE, SavedFrame, SavedPrelabels, SavedShape
from spatialcontext.files import write_json, write_text
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array, xyxy_to_xywh
from spatialcontext.visualization.drawing import get_color


class PrelabelShape(NamedTuple):
    label: int
    score: float
    box: Array  # (4,) xyxy in pixels
    polygon: Array | None  # (vertex_count, 2) xy in pixels, or None for a rectangle


class AnnotationBatch(NamedTuple):
    frames: Sequence[CandidateFrame]
    classes: Sequence[str]
    has_masks: bool  # Whether annotators draw polygons, and not rectangles.

    def get_shapes(self, frame: CandidateFrame) -> Iterator[PrelabelShape]:
        """Yield the pre-labels of `frame`, except degenerate ones."""
        from spatialcontext.annotation.polygons import trace_polygons  # It imports OpenCV, which is slow.

        if (prelabels := frame.prelabels) is None:
            return
        labels = prelabels.labels.tolist()
        polygons = trace_polygons(prelabels.resolve_overlaps(), labels) if self.has_masks else {}
        scores = [round(float(score), 4) for score in prelabels.scores]
        instances = zip(labels, scores, prelabels.boxes, prelabels.outlines, strict=True)
        for index, (label, score, box, rle) in enumerate(instances):
            if not self.has_masks or rle is None:
                if (box[2:] - box[:2]).min() >= 1:
                    yield PrelabelShape(label, score, box.astype(float).round(2), None)
            elif (polygon := polygons.get(index)) is not None:
                yield PrelabelShape(label, score, np.concatenate((polygon.min(0), polygon.max(0))), polygon)


def _get_origin_fields(frame: CandidateFrame) -> dict[str, Any]:
    origin = parse_frame_origin(frame.path.name)
    assert origin is not None
    return {"video_id": origin.video, "time": origin.time}


def _write_xml(path: Path, root: Element, has_declaration: bool) -> None:
    ElementTree.indent(root)
    write_text(path, ElementTree.tostring(root, "utf-8", xml_declaration=has_declaration).decode() + "\n")


def _build_coco_annotation(shape: PrelabelShape, size: tuple[int, int]) -> dict[str, Any]:
    polygons = [] if shape.polygon is None else [shape.polygon.ravel().tolist()]
    rle = masks.from_segmentation(polygons, *size)
    xywh = xyxy_to_xywh(shape.box).round(2).tolist()
    return {
        "category_id": shape.label + 1,
        "bbox": xywh,
        "area": masks.get_area(rle) if rle else round(xywh[2] * xywh[3], 2),
        "segmentation": polygons,
        "iscrowd": 0,
        "score": shape.score,
    }


def write_coco(output_directory: Path, batch: AnnotationBatch) -> None:
    """Write `annotations.json`."""
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, frame in enumerate(batch.frames, 1):
        image = {"id": image_id, "file_name": frame.path.name, "width": frame.size[0], "height": frame.size[1]}
        images.append(image | _get_origin_fields(frame) | {"unconfirmed": True})
        for shape in batch.get_shapes(frame):
            ids = {"id": len(annotations) + 1, "image_id": image_id}
            annotations.append(ids | _build_coco_annotation(shape, frame.size))
    categories = [{"id": index + 1, "name": name, "supercategory": ""} for index, name in enumerate(batch.classes)]
    content = {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations}
    write_json(output_directory / "annotations.json", content, indent=None)


def _write_cvat_labels(path: Path, classes: Sequence[str]) -> None:
    labels = [
        {"name": name, "color": get_color(index), "type": "any", "attributes": []} for index, name in enumerate(classes)
    ]
    write_json(path, [*labels, {"name": CHECKED_TAG, "color": "#808080", "type": "tag", "attributes": []}])


def write_cvat(output_directory: Path, batch: AnnotationBatch) -> None:
    """Write `annotations.xml` in the format "CVAT for images 1.1", and the task's `labels.json`."""
    root = Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    SubElement(task, "size").text = str(len(batch.frames))
    SubElement(task, "mode").text = "annotation"
    labels = SubElement(task, "labels")
    for name in [*batch.classes, CHECKED_TAG]:
        label = SubElement(labels, "label")
        SubElement(label, "name").text = name
        SubElement(label, "attributes")
    # CVAT requires `id`, and uses it as the frame index if no image has the name. A negative one matches no frame.
    for index, frame in enumerate(batch.frames):
        width, height = map(str, frame.size)
        image = SubElement(root, "image", id=str(-index - 1), name=frame.path.name, width=width, height=height)
        for shape in batch.get_shapes(frame):
            attributes = {"label": batch.classes[shape.label], "source": "auto", "occluded": "0", "z_order": "0"}
            if shape.polygon is None:
                corners = zip(("xtl", "ytl", "xbr", "ybr"), map(str, shape.box.tolist()), strict=True)
                SubElement(image, "box", attributes | dict(corners))
            else:
                SubElement(image, "polygon", attributes, points=";".join(f"{x},{y}" for x, y in shape.polygon.tolist()))
    _write_xml(output_directory / "annotations.xml", root, has_declaration=True)
    _write_cvat_labels(output_directory / "labels.json", batch.classes)


def _build_label_studio_region(shape: PrelabelShape, class_name: str, size: tuple[int, int]) -> dict[str, Any]:
    if shape.polygon is None:
        region_type = "rectanglelabels"
        percentages = 100 * xyxy_to_xywh(shape.box) / (size * 2)
        value = dict(zip(("x", "y", "width", "height"), percentages.tolist(), strict=True)) | {"rotation": 0}
    else:
        region_type = "polygonlabels"
        value = {"points": (100 * shape.polygon / size).tolist(), "closed": True}
    return {
        "from_name": "structure",
        "to_name": "image",
        "type": region_type,
        "score": shape.score,
        "original_width": size[0],
        "original_height": size[1],
        "image_rotation": 0,
        "value": value | {region_type: [class_name]},
    }


def write_label_studio(output_directory: Path, batch: AnnotationBatch) -> None:
    """Write `tasks.json` and `label_config.xml`."""
    tasks = []
    for frame_index, frame in enumerate(batch.frames):
        regions = [
            {"id": f"p{frame_index}-{index}"}
            | _build_label_studio_region(shape, batch.classes[shape.label], frame.size)
            for index, shape in enumerate(batch.get_shapes(frame))
        ]
        data = {"image": f"/data/local-files/?d=images/{quote(frame.path.name)}", **_get_origin_fields(frame)}
        predictions = [] if frame.prelabels is None else [{"model_version": "spatialcontext", "result": regions}]
        tasks.append({"data": data, "predictions": predictions})
    write_json(output_directory / "tasks.json", tasks, indent=None)
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoom="true")
    control_tag = "PolygonLabels" if batch.has_masks else "RectangleLabels"
    control = SubElement(view, control_tag, name="structure", toName="image")
    for index, name in enumerate(batch.classes or ["structure"]):
        SubElement(control, "Label", value=name, background=get_color(index))
    _write_xml(output_directory / "label_config.xml", view, has_declaration=False)


def write_saved_prelabels(output_directory: Path, batch: AnnotationBatch) -> None:
    """Write `prelabels.json`, with which a later export is compared to find the frames that a person edited."""
    frames = {}
    for frame in batch.frames:
        shapes = [
            SavedShape(
                label=batch.classes[shape.label],
                box=shape.box.tolist(),
                polygon=None if shape.polygon is None else shape.polygon.tolist(),
            )
            for shape in batch.get_shapes(frame)
        ]
        frames[frame.path.stem] = SavedFrame(size=frame.size, shapes=None if frame.prelabels is None else shapes)
    write_json(output_directory / PRELABELS_FILE, SavedPrelabels(frames=frames).model_dump(), indent=None)


FORMAT_WRITERS: dict[str, Callable[[Path, AnnotationBatch], None]] = {
    "coco": write_coco,
    "cvat": write_cvat,
    "label-studio": write_label_studio,
}
