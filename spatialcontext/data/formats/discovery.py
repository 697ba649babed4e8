"""Detect the annotation format of a file, a directory or a dataset, and call its reader."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn
from xml.etree.ElementTree import Element, ParseError

from spatialcontext.data.dataset import normalize_name
from spatialcontext.data.formats import cholecseg8k, dsad, yolo
from spatialcontext.data.formats.box_table import read_box_table
from spatialcontext.data.formats.coco import ENDOSCAPES_FORMAT, read_coco
from spatialcontext.data.formats.cvat import read_cvat
from spatialcontext.data.formats.field_values import PARSE_ERRORS, describe_parse_error
from spatialcontext.data.formats.file_index import FileIndex, casefold_name
from spatialcontext.data.formats.label_maps import LABEL_MAP_SUFFIXES
from spatialcontext.data.formats.labelme import read_labelme
from spatialcontext.data.formats.labelstudio import is_label_studio_task, read_label_studio
from spatialcontext.data.formats.mask_directories import add_mask_instances, read_mask_directories
from spatialcontext.data.formats.mask_layout import MaskLayout, find_layout_by_content, find_layout_by_name
from spatialcontext.data.formats.nifti import is_nifti
from spatialcontext.data.formats.parsed import ParsedDataset, merge_datasets, qualify_frame_names
from spatialcontext.data.formats.spreadsheets import TABLE_SUFFIXES, MissingHeaderError
from spatialcontext.data.formats.unsupported_formats import (
    UNSUPPORTED_SUFFIXES,
    UnknownFormatError,
    UnsupportedFormatError,
    reject_unsupported_json,
    reject_unsupported_names,
    reject_unsupported_table,
)
from spatialcontext.data.formats.via import SHAPE_COLUMN, VIA_FORMAT, find_via_entries, read_via, read_via_table
from spatialcontext.data.formats.voc import VOC_FORMAT, read_voc
from spatialcontext.data.media_files import IMAGE_SUFFIXES, VIDEO_SUFFIXES, list_files
from spatialcontext.errors import DataError, Refusal
from spatialcontext.files import read_json, validate_file_size

_UNKNOWN_FORMAT_MESSAGE = (
    "{} holds no annotations in a known format. The supported formats are COCO, YOLO, Pascal VOC, CVAT, Label Studio, "
    "Labelme, VIA, a CSV or xlsx table of boxes, DSAD, CholecSeg8k, and images with masks."
)
_ANNOTATION_SUFFIXES = {".json", ".xml", *yolo.YAML_SUFFIXES, *TABLE_SUFFIXES}
_LISTED_SUFFIXES = {*LABEL_MAP_SUFFIXES, *IMAGE_SUFFIXES, *UNSUPPORTED_SUFFIXES, ".nii", ".gz", ".arrow", ".parquet"}
MAX_DIAGNOSED_FILE_COUNT = 20
# Endoscapes repeats each split's boxes in these files, listed in order of preference.
_ENDOSCAPES_FILE_NAMES = ("annotation_coco.json", "annotation_ds_coco.json", "annotation_coco_vid.json")


@contextmanager
def _convert_parse_errors(source: Path | str) -> Iterator[None]:
    """Raise a `DataError` that names `source` in place of the exceptions that malformed fields cause."""
    try:
        yield
    except MissingHeaderError as error:
        raise UnknownFormatError(str(error)) from None
    except Refusal:
        raise
    except PARSE_ERRORS as error:
        raise DataError(f"In {source}, {describe_parse_error(error)}. Correct it, or export again.") from None


def _read_xml(path: Path) -> Element:
    """Return the root element, with lowercase tags and no namespaces. Entities are rejected, not expanded."""
    from defusedxml import DefusedXmlException, ElementTree

    validate_file_size(path)
    try:
        root: Element = ElementTree.parse(path).getroot()
    except DefusedXmlException:
        raise DataError(f"{path} declares XML entities, which are not expanded. Remove its DOCTYPE.") from None
    except (ParseError, ValueError, LookupError) as error:
        raise DataError(f"{path} is not well-formed XML: {error}. Export it again.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _read_json_file(path: Path, files: FileIndex) -> ParsedDataset:
    content = read_json(path)
    if isinstance(content, dict) and isinstance(content.get("images"), list):
        return read_coco(path, content, files)
    if isinstance(content, dict) and isinstance(content.get("shapes"), list):
        return read_labelme(path, content, files)
    if via_entries := find_via_entries(content):
        return read_via(path, via_entries, files)
    if entries := content if isinstance(content, list) else [content]:
        reject_unsupported_json(path, entries[0])
        if all(map(is_label_studio_task, entries)):
            return read_label_studio(path, entries, files)
        if isinstance(entries[0], dict) and "score" in entries[0]:
            raise UnknownFormatError(f"{path} holds a model's results, not annotations. Give DATA first.")
    raise UnknownFormatError(_UNKNOWN_FORMAT_MESSAGE.format(path))


def _read_table_file(path: Path, files: FileIndex, columns: Sequence[str]) -> ParsedDataset:
    try:
        return read_box_table(path, files, columns)
    except MissingHeaderError as error:
        if SHAPE_COLUMN in map(normalize_name, error.widest_row):
            return read_via_table(path, files)
        reject_unsupported_table(path, error.widest_row)
        raise


def _read_file(path: Path, files: FileIndex, columns: Sequence[str]) -> ParsedDataset:
    suffix = path.suffix.lower()
    with _convert_parse_errors(path):
        if suffix == ".json":
            return _read_json_file(path, files)
        if suffix in IMAGE_SUFFIXES or is_nifti(path):
            raise UnknownFormatError(
                f"{path} is one image or mask. Give the directory with the frames and their masks."
            )
        if suffix in (".zip", ".tar", ".gz"):
            raise DataError(f"{path} is an archive. Unpack it, and give the directory.")
        if suffix == ".xml":
            root = _read_xml(path)
            if root.tag == "annotation":
                return read_voc(path, root, files)
            if root.tag == "annotations":
                return read_cvat(path, root, files)
        elif suffix in TABLE_SUFFIXES:
            return _read_table_file(path, files, columns)
        elif path.name.lower() in yolo.CLASS_LIST_NAMES or (
            suffix in yolo.YAML_SUFFIXES and "names" in yolo.read_config(path)
        ):
            return yolo.read_yolo(path, files.root)
    reject_unsupported_names([path])
    raise UnknownFormatError(_UNKNOWN_FORMAT_MESSAGE.format(path))


def _create_file_index(directory: Path) -> FileIndex:
    """Index the media for the annotation files in `directory`. An `annotations` directory is beside its images."""
    return FileIndex(directory.parent if directory.name.lower() == "annotations" else directory)


def _is_redundant(path: Path, paths: Collection[Path]) -> bool:
    """Return whether `path` is an Endoscapes file whose preferred equivalent is among `paths`."""
    if path.name not in _ENDOSCAPES_FILE_NAMES:
        return False
    preferred_names = _ENDOSCAPES_FILE_NAMES[: _ENDOSCAPES_FILE_NAMES.index(path.name)]
    return any(path.with_name(name) in paths for name in preferred_names)


def _read_files(root: Path, paths: list[Path], files: FileIndex, columns: Sequence[str]) -> ParsedDataset | None:
    """Read and merge those of `paths` that hold annotations. Return None if there are none."""
    datasets = []
    errors: dict[Path, Refusal] = {}
    for path in paths:
        try:
            if not _is_redundant(path, paths):
                datasets.append(_read_file(path, files, columns))
        except UnknownFormatError:
            continue
        except Refusal as error:
            errors[path] = error
    if not datasets:
        if errors:
            raise next(iter(errors.values()))
        return None
    # VIA's own files repeat its COCO export.
    datasets = [dataset for dataset in datasets if dataset.format != VIA_FORMAT] or datasets
    if len(formats := sorted({dataset.format for dataset in datasets})) > 1:
        raise DataError(f"{root} holds annotations in several formats ({', '.join(formats)}). Give the path of one.")
    merged = merge_datasets(datasets)
    for path, file_error in errors.items():
        merged.add_issue("error", path, str(file_error))
    if merged.format == ENDOSCAPES_FORMAT:
        # The Seg50 splits repeat frames with masks added, so their copies take precedence.
        frames = sorted(merged.frames, key=lambda frame: Path(frame.annotation_path).parent.name.endswith("_seg"))
        merged.frames = list({Path(frame.name).name: frame for frame in frames}.values())
    return merged


def _read_annotation_files(root: Path, paths: list[Path], columns: Sequence[str]) -> ParsedDataset | None:
    """Read the annotation files directly in `root` or, if there are none, all those in its subdirectories."""
    files = _create_file_index(root)
    top_level_paths = [path for path in paths if path.parent == root]
    nested_paths = [path for path in paths if path.parent != root]
    return _read_files(root, top_level_paths, files, columns) or _read_files(root, nested_paths, files, columns)


def _filter_by_suffix(paths: list[Path], suffixes: Collection[str]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]


def _raise_for_unread_files(root: Path, paths: list[Path], columns: Sequence[str]) -> NoReturn:
    """Raise the most specific error for a directory in which no annotations were found."""
    files = FileIndex(root)
    tables = _filter_by_suffix(paths, TABLE_SUFFIXES)
    for path in _filter_by_suffix(paths, {".json"})[:MAX_DIAGNOSED_FILE_COUNT]:
        try:
            _read_file(path, files, columns)
        except UnsupportedFormatError:
            raise
        except UnknownFormatError:
            continue
    if tables:
        _read_file(tables[0], files, columns)  # Raises an error that names the missing columns.
    if any("labels" in path.relative_to(root.parent).parts for path in _filter_by_suffix(paths, {".txt"})):
        raise UnknownFormatError(
            f"{root} has YOLO labels but no data.yaml or classes.txt. Add one, or give its directory."
        )
    raise UnknownFormatError(_UNKNOWN_FORMAT_MESSAGE.format(root))


def _read_masks(layout: MaskLayout) -> ParsedDataset:
    reject_unsupported_names(layout.mask_directories)
    return read_mask_directories(replace(layout, video_paths=list_files(layout.root, VIDEO_SUFFIXES)))


def _read_directory(root: Path, columns: Sequence[str]) -> ParsedDataset:
    if dsad.is_dsad_directory(root):
        return dsad.read_dsad(root)
    paths = list_files(root, _LISTED_SUFFIXES)
    images = [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES or is_nifti(path)]
    if watershed_masks := [path for path in images if path.name.endswith(cholecseg8k.MASK_SUFFIX)]:
        return cholecseg8k.read_cholecseg8k(root, watershed_masks)
    if any(path.suffix in (".arrow", ".parquet") for path in paths):
        return _read_dataset(root)
    if parsed := _read_annotation_files(root, _filter_by_suffix(paths, _ANNOTATION_SUFFIXES), columns):
        if not parsed.frames and parsed.format == "YOLO" and (layout := find_layout_by_name(root, images)):
            return _read_masks(layout)  # The `data.yaml` names the classes of masks.
        if parsed.format == VOC_FORMAT and (layout := find_layout_by_name(root, images)) and layout.frame_paths:
            add_mask_instances(parsed, read_mask_directories(layout))
        return parsed
    children = [child for child in sorted(root.iterdir()) if child.is_dir() and not child.name.startswith((".", "__"))]
    layout = find_layout_by_name(root, images)
    is_unpacked_archive = len(children) == 1 and all(path.is_relative_to(children[0]) for path in paths)
    if is_unpacked_archive and (layout is None or layout.frame_paths):  # Masks without images may have a video here.
        return _read_directory(children[0], columns)
    if layout:
        return _read_masks(layout)
    class_lists = [path for path in paths if path.name.lower() in yolo.CLASS_LIST_NAMES]
    image_stems = {casefold_name(path.stem) for path in images}
    text_stems = {casefold_name(path.stem) for path in _filter_by_suffix(paths, {".txt"})}
    has_yolo_labels = class_lists and not text_stems.isdisjoint(image_stems)
    if not has_yolo_labels and (layout := find_layout_by_content(root, images)):
        return _read_masks(layout)
    if not has_yolo_labels:
        reject_unsupported_names(paths)
    if class_lists:
        return yolo.read_yolo_directories(class_lists, root)
    _raise_for_unread_files(root, paths, columns)


def _read_dataset(source: object) -> ParsedDataset:
    from spatialcontext.data.formats.hub_dataset import read_hub_dataset  # `datasets` is slow to import.

    with _convert_parse_errors("the Dataset"):
        return read_hub_dataset(source)


def _read_source(data: object, columns: Sequence[str]) -> ParsedDataset:
    if not isinstance(data, str | Path):
        return _read_dataset(data)
    path = Path(data).expanduser().absolute()
    if path.is_dir():
        return _read_directory(path, columns)
    if path.is_file():
        if path.suffix == ".parquet":
            return _read_dataset(path)
        return _read_file(path, _create_file_index(path.parent), columns)
    # A mistyped local path must not be sent to the Hub.
    may_be_local = path.suffix.lower() in _ANNOTATION_SUFFIXES or path.parent.exists()
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+(:\w+)?", str(data)) and not may_be_local:
        return _read_dataset(str(data))
    raise DataError(f"{data} does not exist. Give an annotation file, a directory, or a Hub dataset id.")


def read_annotations(data: object, columns: Sequence[str] = ()) -> ParsedDataset:
    """Read annotations in any supported format, without validating them.

    Args:
        data: An annotation file, a directory, a Hub dataset id, a `Dataset` or a `DatasetDict`.
        columns: `THEIRS=OURS` pairs that rename the columns of a box table.

    Raises:
        UnknownFormatError: `data` is readable, but holds no annotations.
        DataError: `data` is missing, malformed or ambiguous.
    """
    parsed = _read_source(data, columns)
    qualify_frame_names(parsed.frames)
    return parsed
