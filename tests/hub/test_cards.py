import json
import re
import shutil

import pytest
import tiny
from huggingface_hub import ModelCard
from PIL import Image
from saved_formats import FORMATS_DIRECTORY, restore_format_2

from spatialcontext import load_predictor, push, train_classifier
from spatialcontext.hub.cards import MODEL_ID_PLACEHOLDER, get_license_id, render_model_card
from spatialcontext.runs.directory import FINAL, Run
from spatialcontext.tasks.registry import TASKS

# Runs each example, and prints the lines that it printed.
RUN_EXAMPLES = """
import contextlib, io, json
outputs = []
for example in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(example, {})
    outputs.append(output.getvalue().splitlines())
print(json.dumps(outputs))
"""


def get_example(card):
    return re.search(r"```python\n(.*?)```", card.text, re.S)[1]


def render_card(run_directory, **config_fields):
    """Return the final model's card, after writing `config_fields` into its stored config."""
    path = run_directory / "final" / "config.json"
    path.write_text(json.dumps(tiny.read_json(path) | config_fields))
    run = Run(run_directory)
    return ModelCard(render_model_card(run, FINAL, TASKS[run.settings.task], None))


def copy_run(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "copy", ignore=shutil.ignore_patterns("cache", "*.safetensors"))


def format_probabilities(findings):
    ranked = sorted(findings.probabilities.items(), key=lambda item: item[1], reverse=True)
    return [f"{name} {round(probability, 2)}" for name, probability in ranked]


@pytest.mark.parametrize(("fixture", "metric_count"), [("detector_run", 4), ("classifier_run", 2)])
def test_metrics(request, fixture, metric_count):
    run = request.getfixturevalue(fixture)
    card = ModelCard.load(run / "final" / "README.md")
    metrics = tiny.read_json(run / "metrics.json")
    assert len(card.data.eval_results) == metric_count
    for result in card.data.eval_results:
        assert result.metric_value == round(metrics[result.metric_type], 4)
    for phrase in ("95% interval", "Synthetic phantom", "not a medical device", "prior.png"):
        assert phrase in card.text


@pytest.mark.slow
def test_examples_match_predictors_without_package(
    tmp_path, hub, python, frame_path, phantom, detector_run, classifier_run, label_options
):
    frame_label_run = tmp_path / "frame_labels"
    train_classifier(phantom, frame_label_run, **label_options | {"context": None, "folds": 2, "controls": False})
    cards = []
    for run in (detector_run, classifier_run, frame_label_run):
        (repo_id,) = push(run / "final", f"lab/{run.name}")
        cards.append(ModelCard(hub.files[repo_id]["README.md"].decode()))
    old_run = restore_format_2("run", tmp_path / "format_2")
    shutil.copytree(FORMATS_DIRECTORY / "2" / "detector_code", old_run / "final", dirs_exist_ok=True)
    cards.append(render_card(old_run))
    tags = ["image-segmentation", "image-classification", "image-classification", "object-detection"]
    assert [card.data.pipeline_tag for card in cards] == tags
    examples = [get_example(card).replace(MODEL_ID_PLACEHOLDER, str(old_run / "final")) for card in cards]
    for tag, example in zip(tags, examples, strict=True):
        assert f'pipeline("{tag}"' in example

    segments, presence, frame_labels, boxes = json.loads(python(RUN_EXAMPLES, *examples, **hub.environment))
    detections = load_predictor(detector_run, exact=True)(frame_path)
    assert len(detections) >= 2
    assert segments == [
        f"{name} {round(score, 2)} {Image.fromarray(mask).getbbox()}"
        for name, score, mask in zip(detections.names, detections.scores.tolist(), detections.masks, strict=True)
    ]
    classifier = load_predictor(classifier_run, exact=True)
    assert presence == format_probabilities(classifier(frame_path, classifier.primaries[0], point=(40, 30)))
    assert frame_labels == format_probabilities(load_predictor(frame_label_run, exact=True)(frame_path))
    old_detections = load_predictor(old_run, exact=True, screen=False)(frame_path)
    assert len(old_detections) >= 1
    assert sorted(line.split()[0] for line in boxes) == sorted(old_detections.names)


def test_context_model_has_no_pipeline_tag(label_run):
    card = ModelCard.load(label_run / "final" / "README.md")
    assert card.data.pipeline_tag is None
    assert "outline_maps" in get_example(card)


@pytest.mark.parametrize(
    ("fixture", "file_name", "tag"),
    [("detector_run", "gsp_pipeline.py", "object-detection"), ("classifier_run", "pipeline_spatialcontext.py", None)],
)
def test_missing_pipeline_code_is_not_advertised(request, tmp_path, fixture, file_name, tag):
    run = copy_run(request.getfixturevalue(fixture), tmp_path)
    (run / "final" / file_name).unlink()
    card = render_card(run)
    assert card.data.pipeline_tag == tag
    assert "image-" not in get_example(card)


def test_box_model_card(tmp_path, detector_run):
    run = copy_run(detector_run, tmp_path)
    tiny.build_gsp().config.save_pretrained(run / "final")
    card = render_card(run)
    assert card.data.pipeline_tag == "object-detection"
    assert "mask" not in card.text


@pytest.mark.parametrize(
    ("fields", "expected_phrase", "unexpected_phrase"),
    [
        ({}, "Every detection is a query", "bypass"),
        ({"query_masks": False, "traced_classes": [0, 2]}, "self-attention: ligament, vessel.", "Every detection"),
        (
            {"query_masks": False, "mask_box_weights": [0, 1, 1], "mask_score_weights": [0, 1, 0.5]},
            "self-attention: triangle.",
            "residual",
        ),
        ({"prior_strength": 0}, "prior is inactive", "prior biases"),
        ({"score_shifts": None}, "config.thresholds", "shifted"),
        ({"init_license": "a <b> license"}, "initial weights: a &#60;b&#62; license", "not recorded"),
    ],
)
def test_detector_description(tmp_path, detector_run, fields, expected_phrase, unexpected_phrase):
    text = render_card(copy_run(detector_run, tmp_path), **fields).text
    assert expected_phrase in text
    assert unexpected_phrase not in text


@pytest.mark.parametrize(
    ("data_license", "init_license", "expected"),
    [
        (None, "apache-2.0", "other"),
        ("CC BY 4.0 (DSAD)", None, "cc-by-4.0"),
        ("CC BY-NC-SA 4.0", "apache-2.0 + mit", "cc-by-nc-sa-4.0"),
        ("CC BY 4.0", "cc-by-nc-4.0", "other"),
    ],
)
def test_license_id(data_license, init_license, expected):
    assert get_license_id(data_license, init_license) == expected
