"""Recognize the exports that cannot be read, so that the error names the tool and an export that can be."""

import re
from collections.abc import Iterable
from pathlib import Path

from spatialcontext.data.dataset import normalize_name
from spatialcontext.errors import DataError

_COCO_HINT = "Export as COCO, and give that file."
_MASK_HINT = "Save each frame's mask as PNG or NIfTI, under the frame's name."
_LABEL_STUDIO_HINT = "Export as JSON, whose boxes, polygons and brush masks are read."
# The normalized keys or column names that identify a format, with its description and a hint.
_KEY_SIGNATURES = (
    ({"size", "objects", "tags"}, "in Supervisely's JSON format", _COCO_HINT),
    ({"size", "objects", "frames"}, "in Supervisely's JSON format", _COCO_HINT),
    ({"item", "annotations"}, "in V7 Darwin's JSON format", _COCO_HINT),
    ({"dataset", "image", "annotations"}, "in V7 Darwin's JSON format", _COCO_HINT),
    ({"items", "categories"}, "in Datumaro's format", _COCO_HINT),
    ({"metadata", "instances"}, "in SuperAnnotate's format", _COCO_HINT),
    ({"labelhash", "dataunits"}, "in Encord's format", _COCO_HINT),
    ({"datarow", "projects"}, "in Labelbox's format", "Convert it to COCO."),
    ({"project", "file", "metadata"}, "a project of VIA 3", "Convert it to COCO, or to a table of boxes."),
)
_COLUMN_SIGNATURE = {"annotationid", "annotator", "leadtime"}  # Of Label Studio's CSV export.
_NAME_SIGNATURES = (
    (
        r"task-\d+-annotation-\d+-by-.*\.(png|npy)",
        "from Label Studio's brush label export, which names masks after the task and not the image",
        _LABEL_STUDIO_HINT,
    ),
    (r".*\.nrrd", "an NRRD file", _MASK_HINT),
    (r".*\.mh[ad]", "a MetaImage file", _MASK_HINT),
    (r".*\.np[yz]", "a NumPy array", _MASK_HINT),
    (r".*\.(ndjson|jsonl)", "a JSON Lines file", "Convert the annotations to COCO, or to a table of boxes."),
)
UNSUPPORTED_SUFFIXES = {".nrrd", ".mha", ".mhd", ".npy", ".npz", ".ndjson", ".jsonl"}


class UnknownFormatError(DataError):
    """A file or directory is readable, but holds no annotations. When a directory is read, such files are skipped."""


class UnsupportedFormatError(UnknownFormatError):
    """A file has annotations in a recognized format that cannot be read."""


def _create_error(path: Path, description: str, hint: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(f"{path} is {description}. That format is not supported. {hint}")


def reject_unsupported_json(path: Path, entry: object) -> None:
    """Raise `UnsupportedFormatError` if `entry`, the JSON at `path` or its first item, has such a format's keys."""
    keys = set(map(normalize_name, entry)) if isinstance(entry, dict) else set()
    for signature, description, hint in _KEY_SIGNATURES:
        if signature <= keys:
            raise _create_error(path, description, hint)


def reject_unsupported_table(path: Path, titles: Iterable[str]) -> None:
    """Raise `UnsupportedFormatError` if the column `titles` of the table at `path` are those of such a format."""
    if _COLUMN_SIGNATURE.issubset(map(normalize_name, titles)):
        raise _create_error(path, "Label Studio's CSV export", _LABEL_STUDIO_HINT)


def reject_unsupported_names(paths: Iterable[Path]) -> None:
    """Raise `UnsupportedFormatError` if one of `paths` has the name or suffix of such a format."""
    for path in paths:
        for pattern, description, hint in _NAME_SIGNATURES:
            if re.fullmatch(pattern, path.name.lower()):
                raise _create_error(path, description, hint)
