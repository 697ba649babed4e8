import numpy as np
import pytest
import torch
from coco_reference import compute_coco_precision
from pycocotools import mask as coco_mask

from spatialcontext import CocoAP
from spatialcontext.errors import DataError

HEIGHT, WIDTH = 40, 60
BOX = [4.0, 4.0, 20.0, 20.0]
MASK = np.eye(4, dtype=bool)


def draw_disk(x, y, radius):
    rows, columns = np.mgrid[:HEIGHT, :WIDTH]
    return np.hypot(columns - x, rows - y) < radius


def encode_compressed(mask):
    return coco_mask.encode(np.asfortranarray(mask, np.uint8))


def encode_uncompressed(mask):
    run_starts = np.flatnonzero(np.diff(mask.ravel("F"), prepend=False))
    return {"size": list(mask.shape), "counts": np.diff(run_starts, prepend=0, append=mask.size).tolist()}


def generate_examples():
    """Return predictions and references of eight images, with noisy duplicates, and two images without instances."""
    rng = np.random.default_rng(0)
    predictions, references = [], []
    for index in range(8):
        disks = rng.uniform([10, 10, 5], [50, 30, 10], (index % 4, 3))
        labels = rng.integers(2, size=len(disks)).tolist()
        noisy_masks = [draw_disk(*disk + rng.normal(0, 1, 3)) for disk in [*disks, *disks]]
        references.append({"labels": labels, "masks": [draw_disk(*disk) for disk in disks]})
        predictions.append({"labels": labels * 2, "masks": noisy_masks, "scores": rng.random(2 * len(disks)).tolist()})
    return predictions, references


def convert_to_coco(examples):
    entries = []
    for image_id, example in enumerate(examples):
        for index, mask in enumerate(example["masks"]):
            rle = encode_compressed(mask)
            entry = {"id": len(entries) + 1, "image_id": image_id, "category_id": example["labels"][index]}
            entry |= {"segmentation": rle, "bbox": coco_mask.toBbox(rle).tolist(), "area": mask.sum(), "iscrowd": 0}
            entries.append(entry | {"score": example["scores"][index]} if "scores" in example else entry)
    return entries


MASK_FORMATS = {
    "arrays": list,
    "tensor": lambda masks: torch.tensor(np.reshape(masks, (-1, HEIGHT, WIDTH))),
    "compressed": lambda masks: list(map(encode_compressed, masks)),
    "uncompressed": lambda masks: list(map(encode_uncompressed, masks)),
}


@pytest.mark.parametrize("mask_format", MASK_FORMATS)
def test_masks_match_pycocotools(mask_format):
    predictions, references = generate_examples()
    content = {
        "images": [{"id": image_id, "height": HEIGHT, "width": WIDTH} for image_id in range(len(references))],
        "annotations": convert_to_coco(references),
        "categories": [{"id": 0}, {"id": 1}],
    }
    mask_precision = compute_coco_precision(content, convert_to_coco(predictions), "segm")
    box_precision = compute_coco_precision(content, convert_to_coco(predictions), "bbox")
    for example in predictions + references:
        example["masks"] = MASK_FORMATS[mask_format](example["masks"])

    scores = CocoAP(keep_in_memory=True).compute(predictions=predictions, references=references)

    assert 0 < scores["mask_map"] < scores["mask_map_50"]
    assert scores["mask_map"] == pytest.approx(mask_precision.mean())
    assert scores["mask_map_50"] == pytest.approx(mask_precision[0].mean())
    assert scores["map"] == pytest.approx(box_precision.mean())


def test_add_equals_add_batch(tmp_path):
    predictions, references = generate_examples()
    metric = CocoAP(cache_dir=str(tmp_path))
    for prediction, reference in zip(predictions, references, strict=True):
        metric.add(prediction=prediction, reference=reference)
    assert metric.compute() == metric.compute(predictions=predictions, references=references)


@pytest.mark.parametrize("convert", [list, torch.tensor])
def test_boxes_only(convert):
    predictions = [
        {"boxes": convert([BOX]), "labels": convert([0]), "scores": convert([score])} for score in (0.5, 0.9)
    ]
    references = [{"boxes": [BOX], "labels": [0]}, {"boxes": [], "labels": []}]
    scores = CocoAP(keep_in_memory=True).compute(predictions=predictions, references=references, classes=["liver"])
    rates = {"sensitivity": 1, "precision": 0.5}
    assert scores == {"map": 0.5, "map_50": 0.5, **rates, "per_class": {"liver": {"ap": 0.5, "ap_50": 0.5, **rates}}}


@pytest.mark.parametrize(
    ("prediction", "pattern"),
    [
        ({"labels": [0], "scores": [1]}, "boxes or masks"),
        ({"labels": [0], "masks": [MASK]}, "scores"),
        ({"labels": [0], "scores": [1], "masks": [MASK, MASK]}, "'masks': 2"),
        ({"labels": [0], "scores": [1], "masks": [0.7 * MASK]}, "binary"),
        ({"labels": [0], "scores": [1], "masks": [MASK[None]]}, r"\(1, 4, 4\)"),
        ({"labels": [0], "scores": [1], "masks": [MASK[:3]]}, r"\(3, 4\)"),
        ({"labels": [1], "scores": [1], "masks": [MASK]}, "Label 1"),
        ({"labels": [-1], "scores": [1], "masks": [MASK]}, "Label -1"),
    ],
)
def test_invalid_prediction(prediction, pattern):
    reference = {"labels": [0], "masks": [MASK]}
    with pytest.raises(DataError, match=pattern):
        CocoAP(keep_in_memory=True).compute(predictions=[prediction], references=[reference], classes=["liver"])
