"""The folds as an nnU-Net v2 dataset of 2D RGB images, with `splits_final.json`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from spatialcontext.data.dataset import AnnotatedDataset, Frame, get_export_stem
from spatialcontext.files import write_json
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.structures.images import load_rgb, map_in_threads

DATASET_NAME = "Dataset001_Anatomy"

type Split = tuple[Sequence[Frame], Sequence[Frame]]  # The training and the validation frames.


def paint_label_map(frame: Frame, ignore_value: int) -> Array:
    """Return (height, width) uint8 values: 0 for background, and else the class index plus 1.

    `ignore_value` covers what is unknown: ignored pixels, boxes without masks, and the background of a frame in which
    a class may be present without annotation. Where masks overlap, the smaller one wins.
    """
    label_map = np.full((frame.height, frame.width), ignore_value * frame.weak_label_mask.any(), np.uint8)
    ground_truth = frame.ground_truth
    instances = list(zip(ground_truth.labels.tolist(), ground_truth.boxes, ground_truth.outlines, strict=True))
    unknown_boxes = [box for _, box in frame.crowds] + [box for _, box, rle in instances if rle is None]
    unknown_masks = [masks.from_box(box, frame.width, frame.height) for box in unknown_boxes]
    for rle in filter(None, [*unknown_masks, frame.ignore_mask]):
        label_map[masks.decode(rle)] = ignore_value
    segmented = [(label, rle) for label, _, rle in instances if rle]
    for label, rle in sorted(segmented, key=lambda instance: -masks.get_area(instance[1])):
        label_map[masks.decode(rle)] = label + 1
    return label_map


def write_nnunet_dataset(dataset: AnnotatedDataset, splits: Sequence[Split], directory: Path) -> None:
    """Write `nnUNet_raw/` and `nnUNet_preprocessed/` into `directory`. nnU-Net numbers `splits` from 0."""
    raw_directory = directory / "nnUNet_raw" / DATASET_NAME
    for name in ("imagesTr", "labelsTr"):
        (raw_directory / name).mkdir(parents=True)
    ignore_value = len(dataset.classes) + 1  # nnU-Net requires the highest value.

    def write_frame(frame: Frame) -> bool:
        stem = get_export_stem(frame)
        label_map = paint_label_map(frame, ignore_value)
        Image.fromarray(load_rgb(frame.image)).save(raw_directory / "imagesTr" / f"{stem}_0000.png", compress_level=1)
        Image.fromarray(label_map).save(raw_directory / "labelsTr" / f"{stem}.png")
        return bool(label_map.max() == ignore_value)

    frames = list(dict.fromkeys(frame for split in splits for part in split for frame in part))
    has_ignored_pixels = sum(map_in_threads(write_frame, frames)) > 0
    labels = {"background": 0} | {name: value for value, name in enumerate(dataset.classes, 1)}
    description = {
        "channel_names": {"0": "R", "1": "G", "2": "B"},
        "labels": labels | ({"ignore": ignore_value} if has_ignored_pixels else {}),
        "numTraining": len(frames),
        "file_ending": ".png",
    }
    write_json(raw_directory / "dataset.json", description)
    stems = [
        {"train": list(map(get_export_stem, train)), "val": list(map(get_export_stem, val))} for train, val in splits
    ]
    write_json(directory / "nnUNet_preprocessed" / DATASET_NAME / "splits_final.json", stems)
