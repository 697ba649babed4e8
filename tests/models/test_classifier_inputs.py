"""The classifier's processor on batches and prompts, and its pipeline. The card tests run it without the package."""

import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

from spatialcontext import load_predictor
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel
from spatialcontext.models.classifier.pipeline_spatialcontext import SpatialContextPipeline
from spatialcontext.models.classifier.processing_spatialcontext import SpatialContextProcessor

IMAGE_PROCESSOR = tf.CLIPImageProcessor(size={"height": 16, "width": 16}, do_center_crop=False)
PROCESSOR = SpatialContextProcessor(IMAGE_PROCESSOR, tiny.build_tokenizer(), ["vessel", "cystic_duct"])
IMAGES = [Image.new("RGB", (90, 60), color) for color in ("red", "pink")]
MASK = np.pad(np.ones((20, 30), bool), ((0, 40), (60, 0)))  # The top-right cell.
PROMPT = "The cystic duct is in the top-right"


@pytest.fixture(scope="module")
def pipeline(classifier_run):
    checkpoint = classifier_run / "final"
    processor = SpatialContextProcessor.from_pretrained(checkpoint)
    return SpatialContextPipeline(model=SpatialContextModel.from_pretrained(checkpoint), processor=processor)


@pytest.mark.parametrize(
    "arguments",
    [
        {"organ": "cystic_duct", "point": (75, 10)},
        {"organ": ["cystic_duct"] * 2, "point": np.array([[75, 10]] * 2)},
        {"organ": "cystic_duct", "mask": MASK},
        {"organ": "cystic_duct", "mask": np.stack([MASK] * 2)},
        {"organ": "cystic_duct", "box": [(60, 0, 90, 20), None], "mask": [None, MASK]},
        {"text": PROMPT},
        {"text": [PROMPT] * 2, "padding": True},
    ],
)
def test_batch_equals_single_images(arguments):
    batch = PROCESSOR(images=IMAGES, **arguments)
    singles = [PROCESSOR(image, "cystic_duct", point=(75, 10)) for image in IMAGES]
    assert batch.keys() == singles[0].keys()
    for key, values in batch.items():
        torch.testing.assert_close(values, torch.cat([inputs[key] for inputs in singles]))


def test_text_replaces_prompt():
    inputs = PROCESSOR(IMAGES[0], "vessel", point=(9, 6), text="a photo")
    assert torch.equal(inputs["input_ids"], PROCESSOR(text="a photo")["input_ids"])
    assert inputs["primary_boxes"][0, :2].tolist() == pytest.approx([0.1, 0.1])


def test_free_text_has_no_primary():
    assert set(PROCESSOR(IMAGES, text="a photo")) == {"pixel_values", "input_ids", "attention_mask"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": [PROMPT] * 3}, "`text` has 3"),
        ({"organ": "vessel", "point": [(1, 1)]}, "`point` has 1"),
        ({"organ": "vessel", "text": PROMPT}, "'vessel'"),
        ({"point": (1, 1)}, "`organ`"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        PROCESSOR(IMAGES, **arguments)


def test_batched_pipeline_matches_predictor(pipeline, classifier_run, phantom):
    paths = sorted(map(str, phantom.parent.glob("images/*")))[:2]
    points = [(50, 30), (95, 5)]  # Their prompts have different lengths.
    inputs = [{"image": path, "point": point} for path, point in zip(paths, points, strict=True)]
    outputs = pipeline(inputs, organ="ligament", batch_size=2)
    predictions = load_predictor(classifier_run, exact=True)(paths, "ligament", point=points)
    for entries, expected in zip(outputs, predictions, strict=True):
        assert {entry["label"]: entry["score"] for entry in entries} == pytest.approx(expected.probabilities, abs=1e-3)


def test_pipeline_top_k(pipeline):
    text = "The ligament is in the center"
    assert pipeline(IMAGES[0], text=text, top_k=1) == pipeline(IMAGES[0], text=text)[:1]


@pytest.mark.parametrize(("arguments", "message"), [({}, "`organ`"), ({"organ": "vessel", "point": (1, 1)}, "vessel")])
def test_pipeline_requires_trained_organ(pipeline, arguments, message):
    with pytest.raises(ValueError, match=message):
        pipeline(IMAGES[0], **arguments)
