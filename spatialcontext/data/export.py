"""Exporting folds as COCO, YOLO and nnU-Net datasets, so that other tools can train on the same splits."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_export_stem
from spatialcontext.data.export_nnunet import write_nnunet_dataset
from spatialcontext.data.export_yolo import format_box_labels, format_polygon_labels, write_data_yaml
from spatialcontext.data.folds import OFFICIAL, FoldsOption, resolve_folds, serialize_folds, split_frames
from spatialcontext.data.issues import raise_for_issues
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.files import populate_directory_atomically, validate_empty_directory, write_json
from spatialcontext.structures.boxes import xyxy_to_xywh
from spatialcontext.structures.images import load_rgb, open_image
from spatialcontext.structures.masks import Rle

_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}


def _export_image(frame: Frame, directory: Path, exported_images: dict[Frame, Path]) -> str:
    """Write the frame's image into `directory`, and return its file name.

    8-bit RGB files without EXIF data are copied. Others are converted, since tools differ on EXIF and 16 bits.
    """
    if source := exported_images.get(frame):
        try:
            os.link(source, directory / source.name)
        except OSError:  # Not every file system has hard links.
            shutil.copyfile(source, directory / source.name)
        return source.name
    with open_image(frame.image) as image:
        is_portable = image.format in _SUFFIXES and image.mode == "RGB" and not image.getexif()
        suffix = _SUFFIXES[str(image.format)] if is_portable else ".png"
    path = directory / (get_export_stem(frame) + suffix)
    if is_portable and isinstance(frame.image, Path):
        shutil.copyfile(frame.image, path)
    else:
        Image.fromarray(load_rgb(frame.image)).save(path)
    exported_images[frame] = path
    return path.name


def _iterate_coco_annotations(frame: Frame, category_ids: Sequence[int]) -> Iterator[dict[str, Any]]:
    """A class that may be present without a box becomes a crowd over the whole frame, which COCO tools ignore."""

    def build_annotation(label: int, xyxy: Any, is_crowd: bool, mask: Rle | None = None) -> dict[str, Any]:
        xywh = xyxy_to_xywh(np.asarray(xyxy)).tolist()
        annotation = {"image_id": frame.id, "category_id": category_ids[label], "bbox": xywh, "area": xywh[2] * xywh[3]}
        return annotation | {"iscrowd": int(is_crowd)} | ({"segmentation": mask} if mask else {})

    ground_truth = frame.ground_truth
    for label, box, mask in zip(ground_truth.labels, ground_truth.boxes, ground_truth.outlines, strict=True):
        yield build_annotation(label, box, is_crowd=False, mask=mask)
    for label, box in frame.crowds:
        yield build_annotation(label, box, is_crowd=True)
    for label in np.flatnonzero(frame.weak_label_mask).tolist():
        yield build_annotation(label, [0.0, 0.0, frame.width, frame.height], is_crowd=True)


def _write_split(
    dataset: AnnotatedDataset, frames: Sequence[Frame], directory: Path, split: str, exported_images: dict[Frame, Path]
) -> None:
    (directory / "labels" / split).mkdir(parents=True)
    (directory / "images" / split).mkdir(parents=True)
    images = []
    for frame in frames:
        if frame.is_exhaustive.all() or split == "test":
            subdirectory = f"images/{split}"
            (directory / "labels" / split / f"{get_export_stem(frame)}.txt").write_text(format_box_labels(frame))
        else:  # YOLO has no unknown label and would learn such a class as absent, so only COCO gets this frame.
            subdirectory = f"partly_labelled/{split}"
            (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        file_name = f"{subdirectory}/{_export_image(frame, directory / subdirectory, exported_images)}"
        size = {"width": frame.width, "height": frame.height}
        images.append({"id": frame.id, "file_name": file_name, **size, "video_id": frame.video})
    annotations = (entry for frame in frames for entry in _iterate_coco_annotations(frame, dataset.category_ids))
    categories = zip(dataset.category_ids, dataset.classes, strict=True)
    content = {
        "info": {"synthetic": dataset.synthetic},
        "images": images,
        "annotations": [{"id": annotation_id} | entry for annotation_id, entry in enumerate(annotations, 1)],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
    }
    write_json(directory / f"{split}.json", content, indent=None)


def write_fold(
    dataset: AnnotatedDataset,
    training_frames: Sequence[Frame],
    validation_frames: Sequence[Frame],
    directory: Path,
    exported_images: dict[Frame, Path],
) -> Path:
    """Write one fold as COCO and YOLO over the same images, and return the path of YOLO's `data.yaml`.

    `validation_frames` become `test`. `exported_images` is updated with the images written, so that later folds link to
    them.
    """
    _write_split(dataset, training_frames, directory, "train", exported_images)
    _write_split(dataset, validation_frames, directory, "test", exported_images)
    return write_data_yaml(directory, dataset.classes)


def write_polygon_fold(
    dataset: AnnotatedDataset,
    training_frames: Sequence[Frame],
    validation_frames: Sequence[Frame],
    directory: Path,
    exported_images: dict[Frame, Path],
    format_labels: Callable[[Frame], str] = format_polygon_labels,
) -> Path:
    """Like `write_fold`, for a YOLO segmentation model only. A frame with an unknown class does not train."""
    training_frames = [frame for frame in training_frames if frame.is_exhaustive.all()]
    for split, frames in (("train", training_frames), ("test", validation_frames)):
        (directory / "labels" / split).mkdir(parents=True)
        (directory / "images" / split).mkdir(parents=True)
        for frame in frames:
            _export_image(frame, directory / "images" / split, exported_images)
            (directory / "labels" / split / f"{get_export_stem(frame)}.txt").write_text(format_labels(frame))
    return write_data_yaml(directory, dataset.classes)


def export_folds(
    data: Any,
    out: Path | str,
    folds: FoldsOption | None = None,
    videos: str | None = None,
    columns: Sequence[str] = (),
    skip_empty: bool = False,
) -> Path:
    """Write `folds.json` and, for each fold, `fold-K/` with `train.json`, `test.json` and `data.yaml`.

    Data with masks also gets YOLO polygons in `yolo-seg/fold-K/`, and an nnU-Net dataset in `nnunet/`.

    Args:
        data: An annotation file, a directory, a Hub dataset id, a `Dataset` or a `DatasetDict`.
        out: The output directory, which must be new or empty.
        folds: The number of folds, a folds file, or "official". Default: the data's own folds, or else 5.
        videos: Where the video ids come from, as in `--videos`.
        columns: Renames a table's columns, as in `--columns`.
        skip_empty: Omit frames without any annotation, which otherwise are negatives.

    Returns:
        The path of `out`.
    """
    output_directory = Path(out)
    validate_empty_directory(output_directory)
    dataset = load_annotated_dataset(data, videos, columns=columns, skip_empty=skip_empty)
    raise_for_issues(dataset.issues, "error", "training")
    resolved_folds = resolve_folds(dataset, folds)
    exported_images: dict[Frame, Path] = {}
    with populate_directory_atomically(output_directory) as directory:
        write_json(directory / "folds.json", serialize_folds(resolved_folds), indent=None)
        splits = {
            fold: split_frames(dataset.frames, videos, folds == OFFICIAL) for fold, videos in resolved_folds.items()
        }
        format_polygons = cache(format_polygon_labels)
        for fold, split in splits.items():
            write_fold(dataset, *split, directory / f"fold-{fold}", exported_images)
            if dataset.has_masks:
                write_polygon_fold(
                    dataset, *split, directory / "yolo-seg" / f"fold-{fold}", exported_images, format_polygons
                )
        if dataset.has_masks:
            write_nnunet_dataset(dataset, list(splits.values()), directory / "nnunet")
    return output_directory
