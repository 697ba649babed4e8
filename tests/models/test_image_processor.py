import json

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from transformers.models.detr.image_processing_detr import binary_mask_to_rle

from modeling_gsp_dab_detr import GSPOutput
from spatialcontext import load_dataset, load_predictor
from spatialcontext.models.gsp.gsp_annotations import decode_segmentation
from spatialcontext.models.gsp.gsp_postprocessing import upsample_mask
from spatialcontext.models.gsp.image_processing_gsp import GSPImageProcessor

PROCESSOR = GSPImageProcessor(size={"height": 20, "width": 30})
IMAGE = Image.new("RGB", (60, 40))

PLAIN_TRANSFORMERS = """
sys.modules["pycocotools"] = None
import numpy as np, torch, transformers as tf
from PIL import Image
checkpoint, image = sys.argv[1], Image.open(sys.argv[2])
model = tf.AutoModel.from_pretrained(checkpoint, trust_remote_code=True)
processor = tf.AutoImageProcessor.from_pretrained(checkpoint, trust_remote_code=True)
outputs = model(**processor(image, return_tensors="pt"))
sizes = [image.size[::-1]]
(detections,) = processor.post_process_object_detection(outputs, target_sizes=sizes)
(instances,) = processor.post_process_instance_segmentation(outputs, target_sizes=sizes, return_binary_maps=True)
(semantic,) = processor.post_process_semantic_segmentation(outputs, target_sizes=sizes)
model.save_pretrained("copy")
processor.save_pretrained("copy")
pipeline = tf.pipeline("image-segmentation", "copy", trust_remote_code=True)
segments = pipeline(image)
np.savez(
    "outputs.npz", **detections, masks=instances["segmentation"], semantic=semantic,
    pipeline_masks=[np.array(segment["mask"]) > 0 for segment in segments],
    pipeline_labels=[segment["label"] for segment in segments],
    semantic_labels=[segment["label"] for segment in pipeline(image, subtask="semantic")],
)
"""


def make_outputs():
    """A large object of class 1 with score 0.88, and a small one of class 0 inside it with score 0.73."""
    masks = torch.full((1, 2, 10, 10), -4.0)
    masks[0, 0, 4:6, 4:6] = 8
    masks[0, 1, 2:8, 2:8] = 4
    boxes = torch.tensor([[[0.5, 0.5, 0.2, 0.2], [0.5, 0.5, 0.6, 0.6]]])
    return GSPOutput(logits=torch.tensor([[[1.0, -30], [-30, 2.0]]]), pred_boxes=boxes, pred_masks=masks)


@pytest.mark.slow
def test_checkpoint_without_package_matches_predictor(tmp_path, python, detector_run, phantom):
    image = min(phantom.parent.glob("images/*"))
    python(PLAIN_TRANSFORMERS, detector_run / "final", image)
    outputs = np.load(tmp_path / "outputs.npz")
    expected = load_predictor(detector_run, exact=True)(image)
    assert len(expected) >= 2
    assert outputs["labels"].tolist() == expected.labels.tolist()
    assert outputs["scores"] == pytest.approx(expected.scores, abs=1e-4)
    assert outputs["boxes"] == pytest.approx(expected.boxes, abs=1e-2)
    assert (outputs["masks"] != np.array(expected.masks)).sum() <= 2
    assert np.array_equal(outputs["pipeline_masks"], outputs["masks"])
    assert outputs["pipeline_labels"].tolist() == expected.names
    assert np.array_equal(outputs["semantic"] >= 0, outputs["masks"].any(0))
    assert set(outputs["semantic_labels"]) == set(expected.names)


def test_instance_map_resolves_overlap():
    (result,) = PROCESSOR.post_process_instance_segmentation(make_outputs())
    assert [segment["label_id"] for segment in result["segments_info"]] == [1, 0]
    assert (result["segmentation"] + 1).flatten().bincount().tolist() == [64, 32, 4]


def test_instance_run_lengths_match_transformers():
    (result,) = PROCESSOR.post_process_instance_segmentation(make_outputs())
    (encoded,) = PROCESSOR.post_process_instance_segmentation(make_outputs(), return_coco_annotation=True)
    assert encoded["segmentation"] == [binary_mask_to_rle((result["segmentation"] == i).int()) for i in (0, 1)]


@pytest.mark.parametrize(("threshold", "pixel_counts"), [(0.5, [64, 4, 32]), (0.8, [64, 0, 36]), (0.9, [100])])
def test_semantic_map(threshold, pixel_counts):
    (class_map,) = PROCESSOR.post_process_semantic_segmentation(make_outputs(), threshold=threshold)
    assert (class_map + 1).flatten().bincount().tolist() == pixel_counts


def test_masked_logits_are_not_detections():
    (result,) = PROCESSOR.post_process_object_detection(make_outputs(), 0, torch.tensor([[100, 200]]))
    assert result["boxes"].flatten().tolist() == pytest.approx([40, 20, 160, 80, 80, 40, 120, 60], abs=1e-4)


def test_box_only_model_has_no_segmentation():
    with pytest.raises(ValueError, match="no pred_masks"):
        PROCESSOR.post_process_instance_segmentation(tiny.build_gsp()(tiny.build_batch()[0]))


def test_upsampling_equals_interpolate():
    logits = torch.randn(7, 9, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.interpolate(logits[None, None], (50, 70), mode="bilinear")[0, 0]
    crop = upsample_mask(logits, [0, 10.2, 41.8, 50], (50, 70))
    torch.testing.assert_close(crop.logits, expected[10:, :42], atol=1e-5, rtol=0)


@given(st.integers(0, 2**32), st.floats(0, 1))
def test_run_lengths_decode_as_in_pycocotools(seed, density):
    mask = np.kron(np.random.default_rng(seed).random((5, 6)) < density, np.ones((40, 3), bool))
    encoded = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    assert np.array_equal(decode_segmentation(encoded, mask.shape), mask)


def test_coco_annotations_become_labels():
    crowd = {"size": [40, 60], "counts": [0, 80, 2320]}
    objects = [
        {"category_id": 2, "bbox": [0, 0, 30, 20], "segmentation": [[0, 0, 29, 0, 29, 19, 0, 19]]},
        {"category_id": 1, "bbox": [30, 20, 30, 20]},
        {"category_id": 0, "bbox": [0, 0, 2, 40], "iscrowd": 1, "segmentation": crowd},
    ]
    (label,) = PROCESSOR(IMAGE, annotations={"image_id": 1, "annotations": objects}, return_tensors="pt")["labels"]
    assert label["class_labels"].tolist() == [2, 1]
    assert label["boxes"].tolist() == [[0.25, 0.25, 0.5, 0.5], [0.75, 0.75, 0.5, 0.5]]
    assert label["masks"].sum((1, 2)).tolist() == [150, 0]
    assert label["ignore_mask"].sum() == 20


@pytest.mark.parametrize(
    ("background", "options", "expected"),
    [
        (255, {}, [3]),
        (0, {"do_reduce_labels": True}, [2]),
        (-1, {"instance_id_to_semantic_id": {3: 1}}, [1]),
    ],
)
def test_segmentation_map_becomes_labels(background, options, expected):
    values = np.full((40, 60), background)
    values[20:, :30] = 3
    (label,) = PROCESSOR([IMAGE], segmentation_maps=[values], return_tensors="pt", **options)["labels"]
    assert label["class_labels"].tolist() == expected
    assert label["boxes"].tolist() == [[0.25, 0.75, 0.5, 0.5]]
    assert label["masks"].sum() == 150


def test_dataset_rows_become_labels(phantom):
    rows = list(load_dataset(phantom).select(range(2)))
    batch = GSPImageProcessor(size={"height": 60, "width": 100}).collate_rows(rows)
    annotations = [entry for entry in json.loads(phantom.read_text())["annotations"] if entry["image_id"] == 1]
    areas = sorted(coco_mask.area(entry["segmentation"]) for entry in annotations)
    assert batch["pixel_values"].shape == (2, 3, 60, 100)
    assert sorted(batch["labels"][0]["masks"].sum((1, 2)).tolist()) == areas


def test_removed_columns_are_reported():
    with pytest.raises(ValueError, match="remove_unused_columns"):
        PROCESSOR.collate_rows([{}])
