from dataclasses import replace

import pytest
import tiny

from spatialcontext.runs.methods import MethodResults, TrainingInfo
from spatialcontext.structures import masks
from spatialcontext.tasks.detection.methods_paragraph import describe_detector
from spatialcontext.tasks.detection.recipes import SAM, STRONG, build_baseline_recipe

BOX = [0, 0, 40, 40]


def describe_recipe(recipe, frames=()):
    fields = dict.fromkeys(TrainingInfo._fields) | {"prior": [], "recipe_fields": recipe.model_dump()}
    return describe_detector(recipe, MethodResults("", [], {0: TrainingInfo(**fields)}), frames)


@pytest.mark.parametrize(
    ("width", "has_mask", "expected"), [(640, True, []), (640, False, [SAM]), (200, False, ["filled rectangles"])]
)
def test_only_used_mask_sources_are_named(width, has_mask, expected):
    frame = replace(tiny.build_frame(0, 0, [BOX], [0]), width=width)
    if has_mask:
        frame.ground_truth.outlines = [masks.from_box(BOX, width, frame.height)]
    text = describe_recipe(STRONG, [frame])
    assert [source for source in (SAM, "filled rectangles") if source in text] == expected


def test_unfitted_prior_is_not_claimed():
    text = describe_recipe(STRONG)
    assert "λ" not in text
    assert "two Gaussians" not in text


def test_yolo_does_not_claim_recipe_optimizer():
    assert "AdamW" not in describe_recipe(build_baseline_recipe("yolo26m.pt", "yolo"))
