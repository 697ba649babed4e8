"""Read Pascal VOC, with one XML file for each frame. Coordinates are 0-based, as annotation tools write them."""

from pathlib import Path
from xml.etree.ElementTree import Element

from spatialcontext.data.formats.field_values import parse_number, parse_size
from spatialcontext.data.formats.file_index import FileIndex
from spatialcontext.data.formats.parsed import ParsedBox, ParsedDataset, ParsedFrame, infer_split
from spatialcontext.data.formats.shapes import ShapeBuilder

VOC_FORMAT = "Pascal VOC"


def _require_text(element: Element, xpath: str) -> str:
    if not (text := (element.findtext(xpath) or "").strip()):
        raise KeyError(xpath)
    return text


def _parse_box(element: Element, builder: ShapeBuilder) -> ParsedBox:
    coordinates = (_require_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    left, top, right, bottom = map(parse_number, coordinates)
    box = ParsedBox(builder.label, (left, top, right, bottom), builder.location)
    if degrees := parse_number(element.findtext("attributes/attribute[name='rotation']/value") or 0):  # From CVAT.
        box = builder.build_rectangle(box.xyxy, degrees)
    box.is_crowd = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    return box


def read_voc(path: Path, root: Element, files: FileIndex) -> ParsedDataset:
    """Read one frame from `root`, the root element of the file at `path`."""
    file_name = (root.findtext("filename") or path.stem).strip()
    # `filename` comes last: it is stale if a frame and its XML file were renamed together.
    candidates = [f"{path.parent.name}/{path.stem}", path.stem, f"JPEGImages/{path.stem}", file_name]
    image = files.find_first(candidates, path.parent)
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    frame = ParsedFrame(files.get_relative_name(image, file_name), path, image, size, split=infer_split(path))
    frame.fields = {element.tag: element.text for element in root if not len(element)}
    parsed = ParsedDataset(VOC_FORMAT, [frame])
    for index, element in enumerate(root.iterfind("object"), 1):
        label = _require_text(element, "name")
        shape_types = [child.tag for child in element if len(child) and child.tag not in ("attributes", "part")]
        if shape_types and "bndbox" not in shape_types:
            frame.unsupported_shape_classes.add(label)
            parsed.warn_unsupported_shapes(path, shape_types)
        else:
            frame.boxes.append(_parse_box(element, ShapeBuilder(label, f"object {index}", size)))
    return parsed
