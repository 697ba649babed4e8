import numpy as np
import pytest
import tiny
import torch
import transformers as tf
from PIL import Image

from spatialcontext.models.classifier.processing_spatialcontext import (
    SpatialContextProcessor,
    build_prompt,
    mask_to_location,
)

MASK = np.zeros((60, 90), np.uint8)
MASK[4:16, 66:86] = 4
MASK[30:, :50] = 255


@pytest.fixture(scope="module")
def processor():
    image_processor = tf.CLIPImageProcessor(size={"height": 16, "width": 16}, do_center_crop=False)
    return SpatialContextProcessor(image_processor, tiny.build_tokenizer(), ["vessel", "cystic_duct"])


@pytest.fixture
def image():
    return Image.new("RGB", (90, 60))


@pytest.mark.parametrize(
    "location", [{"mask": MASK}, {"mask": (MASK == 4) * 255}, {"box": (66, 4, 86, 16)}, {"point": (76, 10)}]
)
def test_location_determines_prompt(processor, image, location):
    inputs = processor(image, "Vessel", **location)
    assert torch.equal(inputs["input_ids"], processor.tokenize_prompts(["The vessel is in the top-right"])["input_ids"])
    assert inputs["primary_boxes"][0, :2].tolist() == pytest.approx([76 / 90, 1 / 6])


def test_fine_prompt():
    prompt = build_prompt("cystic_duct", mask_to_location(MASK == 255), True)
    assert prompt == "The cystic duct is in the bottom-left. It is medium and compact"


def test_batch(processor, image):
    inputs = processor([image] * 2, ["vessel", "cystic duct"], point=[(1, 1), (45, 30)])
    assert inputs["primary"].tolist() == [0, 1]


def test_image_is_not_cropped(processor, image):
    image.paste("white", (0, 0, 6, 60))
    assert processor(image, "vessel", point=(1, 1))["pixel_values"][0, 0, 8, 0] > 1


@pytest.mark.parametrize(
    ("location", "pattern"),
    [
        ({}, "exactly one"),
        ({"point": (99, 1)}, "outside"),
        ({"mask": MASK * 0}, "empty"),
        ({"mask": MASK[:9]}, "shape"),
    ],
)
def test_invalid_location_is_refused(processor, image, location, pattern):
    with pytest.raises(ValueError, match=pattern):
        processor(image, "vessel", **location)
