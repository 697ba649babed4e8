"""Measure how well masks propagated between keyframes agree with those from running the model on every frame."""

import json
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from spatialcontext import predict
from spatialcontext.options import PredictOptions
from spatialcontext.structures import masks
from spatialcontext.structures.boxes import Array
from spatialcontext.visualization.tables import Table, format_number

FrameRecord = dict[str, Any]  # One line of `predictions.jsonl`.


def predict_records(model: str, clip: Path, **options: Any) -> list[FrameRecord]:
    with tempfile.TemporaryDirectory() as directory:
        predict(model, clip, directory, draw=False, **options)
        return [json.loads(line) for line in Path(directory, "predictions.jsonl").read_text("utf-8").splitlines()]


def decode_class_mask(record: FrameRecord, class_name: str) -> Array:
    """Return the union (height, width) of the masks of `class_name`."""
    mask = np.zeros((record["height"], record["width"]), bool)
    for detection in record["detections"]:
        if detection["category"] == class_name:
            mask |= masks.decode(detection["segmentation"])
    return mask


def main(model: str, clip: Path, /, looks: float = PredictOptions.looks) -> None:
    """Print each class's Dice over the pixels of all propagated frames. A mask on only one side counts as an error.

    Args:
        model: A detector's run or checkpoint.
        clip: A video file.
        looks: Keyframes per second.
    """
    records = predict_records(model, clip, looks=looks)
    reference_records = predict_records(model, clip, every_frame=True)
    overlaps = defaultdict(list)
    for record, reference in zip(records, reference_records, strict=True):
        if not record["carried"]:
            continue
        for class_name in {detection["category"] for detection in record["detections"] + reference["detections"]}:
            mask = decode_class_mask(record, class_name)
            reference_mask = decode_class_mask(reference, class_name)
            overlaps[class_name].append(((mask & reference_mask).mean(), (mask.mean() + reference_mask.mean()) / 2))
    rows = []
    for class_name, values in sorted(overlaps.items()):
        intersection, mean_area = np.mean(values, 0)
        rows.append([class_name, str(len(values)), f"{mean_area:.1%}", format_number(intersection / mean_area)])
    print(Table("", "", ["Class", "Propagated frames", "Fraction of the frame", "Dice"], rows).to_markdown(str))


if __name__ == "__main__":
    tyro.cli(main)
