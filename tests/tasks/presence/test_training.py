import json
from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from spatialcontext import load_predictor, make_phantom, train_classifier
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.models.classifier.modeling_spatialcontext import SpatialContextModel, compute_conditional_loss
from spatialcontext.tasks.presence.context import assign_primary_organs
from spatialcontext.tasks.presence.encoders import load_encoders
from spatialcontext.tasks.presence.features import FeatureExtractor

STANDALONE_SCRIPT = """
import json, transformers as tf
model = tf.AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
processor = tf.AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)
output = model(**processor(sys.argv[2], sys.argv[3], box=json.loads(sys.argv[4])))
print(json.dumps([output.logits.sigmoid()[0].tolist(), output.probabilities[0].tolist()]))
"""


def test_loss_ignores_primary_and_unknown_labels():
    logits = torch.randn(2, 3, requires_grad=True)
    labels = torch.tensor([[1, 1, 0], [-1, 0, 1]])
    compute_conditional_loss(logits, labels, torch.tensor([0, 2]), torch.tensor([2.0, 3.0, 4.0])).backward()
    assert (logits.grad != 0).tolist() == [[False, True, True], [False, True, False]]


@pytest.mark.slow
def test_primary_label_has_no_effect(tmp_path, phantom, classifier_options):
    options = classifier_options | {"folds": {0: [1, 2]}, "final": False, "controls": False}
    metrics, weights = [], []
    for primary_label in (0, 1):
        dataset = load_annotated_dataset(phantom)
        assign_primary_organs(dataset, [], None)
        for frame in dataset.frames:
            frame.presence[frame.primary] = primary_label
        run = tmp_path / str(primary_label)
        metrics.append(train_classifier(dataset, run, **options) | {"budget": None})
        weights.append((run / "fold-0" / "model.safetensors").read_bytes())
    assert metrics[0] == metrics[1]
    assert weights[0] == weights[1]


@pytest.fixture
def record_calls(monkeypatch):
    """Return a function that wraps a method of the model, and returns the list of its calls' arguments."""

    def wrap_method(name):
        calls = []
        original = getattr(SpatialContextModel, name)

        def record_call(model, *args, **kwargs):
            calls.append((args, kwargs))
            return original(model, *args, **kwargs)

        monkeypatch.setattr(SpatialContextModel, name, record_call)
        return calls

    return wrap_method


@pytest.mark.slow
def test_controls_share_encodings(tmp_path, phantom, classifier_options, record_calls):
    image_calls = record_calls("encode_image")
    text_calls = record_calls("encode_text")
    train_classifier(phantom, tmp_path, **classifier_options, fold=0)
    # The saved checkpoint encodes the 15 validation frames and their prompts again.
    assert sum(len(arguments[0]) for arguments, _ in image_calls) == 30 + 15
    assert max(Counter(map(str, text_calls)).values()) <= 2


@pytest.mark.parametrize(("second_size", "expected_count"), [((48, 80), 30), ((48, 48), 60)])
def test_feature_cache_depends_on_size(tmp_path, phantom, models, record_calls, second_size, expected_count):
    dataset = load_annotated_dataset(phantom)
    calls = record_calls("encode_image")
    for size in ((48, 80), second_size):
        features = FeatureExtractor(load_encoders(models["dino"], models["bert"]), size, dataset, tmp_path)
        features.encode_frames(dataset.frames, torch.device("cpu"))
    assert len(calls) == expected_count


@pytest.mark.slow
def test_checkpoint_runs_without_package(classifier_run, phantom, python):
    checkpoint = classifier_run / "fold-0"
    entry = tiny.read_json(classifier_run / "records" / "fold-0.json")["predictions"][0]
    dataset = load_annotated_dataset(phantom)
    frame = next(frame for frame in dataset.frames if frame.id == entry["image_id"])
    primary = dataset.classes.index(entry["primary"])
    box = frame.ground_truth.boxes[frame.ground_truth.labels == primary][0].tolist()
    output = python(STANDALONE_SCRIPT, checkpoint, frame.image, entry["primary"], json.dumps(box))
    raw_scores, probabilities = json.loads(output)
    assert raw_scores.pop(primary) == 0
    assert probabilities.pop(primary) == 0
    assert raw_scores != probabilities
    assert raw_scores == pytest.approx(list(entry["scores"].values()), abs=0.03)
    findings = load_predictor(checkpoint, exact=True)(frame.image, entry["primary"], box=box)
    assert list(findings.probabilities.values()) == pytest.approx(probabilities, abs=1e-4)


def make_single_cue_dataset(directory, cue):
    """Return a dataset in which only `cue` (position, name or image) predicts the vessel."""
    dataset = load_annotated_dataset(make_phantom(directory, videos=8, frames=20, size=(50, 30)))
    generator = np.random.default_rng(0)
    for frame in dataset.frames:
        has_vessel = generator.random() < 0.5
        frame.primary = int(generator.integers(2))
        is_top = generator.random() < 0.5
        if cue == "image":
            Image.fromarray(np.array(Image.open(frame.image)) * np.uint8([1, has_vessel, 1])).save(frame.image)
        elif cue == "name":
            frame.primary = int(has_vessel)
        else:
            is_top = has_vessel
        frame.ground_truth.boxes = np.array([[9, 22 - 20 * is_top, 20, 28 - 20 * is_top]], float)
        frame.ground_truth.labels = np.array([frame.primary])
        frame.ground_truth.outlines = [None]
        frame.presence = np.int8([1, 1, has_vessel])
    return dataset


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("position", {"SpatialContext", "prompt only"}),
        ("name", {"SpatialContext", "prompt only", "name without position", "shuffled position"}),
        ("image", {"SpatialContext", "image only", "name without position", "shuffled position"}),
    ],
)
def test_controls_isolate_cue(tmp_path, classifier_options, cue, expected):
    dataset = make_single_cue_dataset(tmp_path / "data", cue)
    options = classifier_options | {"epochs": 25, "recipe": "paper", "fold": 0}
    metrics = train_classifier(dataset, tmp_path / "run", **options)
    methods = metrics["controls"] | {"SpatialContext": metrics}
    scores = {name: method["per_class"]["vessel"]["ap"] for name, method in methods.items()}
    assert {name for name, score in scores.items() if score > 0.9} == expected, scores
    assert {name for name, score in scores.items() if score > 0.7} == expected, scores
