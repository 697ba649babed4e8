"""Every training option and recipe field has an effect. `test_loop.py` covers the fields of `Recipe`."""

import inspect
from dataclasses import fields

import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import load_file

import spatialcontext
from spatialcontext import options as option_types
from spatialcontext import train_detector
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.options import TrainClassifierOptions, TrainDetectorOptions
from spatialcontext.tasks.detection.baselines import mask_unannotated_classes
from spatialcontext.tasks.detection.recipes import Augmentation, DetectorRecipe
from spatialcontext.tasks.presence.recipes import PresenceRecipe
from spatialcontext.tasks.registry import DETECTION, PRESENCE
from spatialcontext.training.experiment import prepare_experiment
from spatialcontext.training.loop import create_device_context
from spatialcontext.training.recipes import Recipe

DETECTOR_OVERRIDES = [
    "size=[32,64]",
    "backbone_rate=0",
    "frozen_blocks=0",
    "trained_share=1",
    "cached_views=0",
    "use_masks=false",
    "close_up=null",
    "prior_strength=0",
    "shuffled_prior=true",
    "model.prior_strength=9",
    "model.proposals_per_class=2",
    "model.decoder_layers=1",
    "model.proposal_upscale=1",
    "augmentation.zoom=[1,1]",
    "augmentation.stretch=0",
    "augmentation.shift=0",
    "augmentation.roll=0",
    "augmentation.colour=0",
]
DETECTOR_OPTIONS = {"seed": 1, "train_share": 0.5, "anchors": ("triangle",), "instruments": ("vessel",)}
CLASSIFIER_OVERRIDES = [
    "fine_prompts=true",
    "patch_hidden=8",
    "box_weight=0",
    "use_image=false",
    'context="name"',
    'primary="triangle"',
    "size=[32,64]",
]
# Each of these fields has a separate test, here or in the tests of the code that reads it.
SEPARATELY_TESTED_FIELDS = {
    *Recipe.model_fields,
    *("init", "timm_architecture", "family", "pixels", "layer_decay", "outliner", "two_sided", "proposals"),
    *("image_encoder", "text_encoder", "architecture", "distilled"),
}


@pytest.fixture(scope="module")
def fit_fold(tmp_path_factory, phantom):
    """Return a function that trains fold 0 without saving it, and returns its loss history."""
    directory = tmp_path_factory.mktemp("cache")

    def compute_history(task, options):
        experiment = prepare_experiment(phantom, load_annotated_dataset(phantom), options, directory, None)
        learner = task.build_learners(experiment, options, None).model
        return learner.fit(experiment.create_job(0, options.seed, create_device_context(), None)).history

    return compute_history


@pytest.fixture(scope="module")
def fit_detector(fit_fold, detector_options):
    def compute_history(*overrides, **changes):
        defaults = {"max_steps": 3, "anchors": ("ligament",), "overrides": (*tiny.SMALL_HEAD, *overrides)}
        return fit_fold(DETECTION, TrainDetectorOptions(**detector_options | defaults | changes))

    return compute_history


@pytest.fixture(scope="module")
def fit_classifier(fit_fold, classifier_options):
    def compute_history(*overrides):
        return fit_fold(PRESENCE, TrainClassifierOptions(**classifier_options, controls=False, overrides=overrides))

    return compute_history


@pytest.fixture(scope="module")
def detector_history(fit_detector):
    return fit_detector()


@pytest.fixture(scope="module")
def classifier_history(fit_classifier):
    return fit_classifier()


@pytest.mark.parametrize("recipe_type", [DetectorRecipe, Augmentation, PresenceRecipe])
def test_every_recipe_field_is_tested(recipe_type):
    paths = [text.partition("=")[0] for text in DETECTOR_OVERRIDES + CLASSIFIER_OVERRIDES]
    tested_fields = {name for path in paths for name in path.split(".")}
    assert set(recipe_type.model_fields) <= tested_fields | SEPARATELY_TESTED_FIELDS


def test_detector_loss_is_reproducible(fit_detector, detector_history):
    assert fit_detector(device="cpu") == detector_history


@pytest.mark.parametrize("override", DETECTOR_OVERRIDES)
def test_detector_override_changes_loss(fit_detector, detector_history, override):
    assert fit_detector(override) != detector_history


@pytest.mark.parametrize(("name", "value"), [*DETECTOR_OPTIONS.items(), ("prior_strength", 0)])
def test_detector_option_changes_loss(fit_detector, detector_history, name, value):
    assert fit_detector(**{name: value}) != detector_history


def test_layer_decay_changes_loss(fit_detector):
    assert fit_detector("frozen_blocks=0", "layer_decay=0.1") != fit_detector("frozen_blocks=0")


def test_classifier_loss_is_reproducible(fit_classifier, classifier_history):
    assert fit_classifier() == classifier_history


@pytest.mark.parametrize("override", CLASSIFIER_OVERRIDES)
def test_classifier_override_changes_loss(fit_classifier, classifier_history, override):
    assert fit_classifier(override) != classifier_history


@pytest.fixture
def skip_finalization(monkeypatch):
    monkeypatch.setattr("spatialcontext.workflows.train.finalize_run", lambda *args, **kwargs: None)


@pytest.mark.slow
@pytest.mark.usefixtures("skip_finalization")
def test_fixed_roi_changes_predictions(tmp_path, phantom, detector_options):
    predictions = {}
    for mode in ("placed", "fixed"):
        changes = {"fold": 0, "max_steps": 2, "overrides": (*tiny.SMALL_HEAD, f'close_up="{mode}"')}
        train_detector(phantom, tmp_path / mode, **detector_options | changes, anchors=["ligament"])
        predictions[mode] = tiny.read_json(tmp_path / mode / "records" / "fold-0.json")["predictions"]
    assert predictions["fixed"] != predictions["placed"]


@pytest.mark.usefixtures("skip_finalization")
def test_overrides_apply_to_gsp_init(tmp_path, phantom, detector_run, detector_options):
    expected = {"decoder_layers": 1, "dropout": 0.2, "proposals_per_class": 2, "prior_strength": 7}
    overrides = [f"model.{name}={value}" for name, value in expected.items()]
    changes = {"init": detector_run / "fold-0", "fold": 0, "max_steps": 1, "overrides": overrides}
    train_detector(phantom, tmp_path, **detector_options | changes)
    config = tiny.read_json(tmp_path / "fold-0" / "config.json")
    assert {name: config[name] for name in expected} == expected
    assert config["hidden_size"] == 32
    assert tiny.read_json(tmp_path / "settings.json")["recipe"]["prior_strength"] == 7


@pytest.mark.usefixtures("skip_finalization")
def test_only_last_resnet_stages_train(tmp_path, phantom, detector_options):
    resnet = tf.ResNetModel(tf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4))
    resnet.save_pretrained(tmp_path / "resnet")
    changes = {"init": tmp_path / "resnet", "fold": 0, "max_steps": 2}
    train_detector(phantom, tmp_path / "run", **detector_options | changes)
    weights = load_file(tmp_path / "run" / "fold-0" / "model.safetensors")
    keys = [f"encoder.stages.{stage}.layers.0.layer.0.convolution.weight" for stage in range(4)]
    prefix = "model.backbone.conv_encoder.model."
    is_frozen = [torch.equal(weights[prefix + key], resnet.state_dict()[key]) for key in keys]
    assert is_frozen == [True, True, False, False]


@pytest.mark.parametrize("output_count", [3, 4])
@pytest.mark.parametrize("layer_shape", [(), (5,)])
def test_unannotated_class_has_no_gradient(output_count, layer_shape):
    logits = torch.randn(*layer_shape, 2, 7, output_count, requires_grad=True)
    masked = mask_unannotated_classes(logits, torch.tensor([[1, 0, 1], [1, 1, 1]]))
    loss = -masked.log_softmax(-1)[..., -1] if output_count == 4 else torch.nn.functional.softplus(masked)
    loss.sum().backward()
    has_gradient = logits.grad[..., :3].abs().sum(-2).flatten()[:6] > 0
    assert has_gradient.tolist() == [True, False, True, True, True, True]


@pytest.mark.usefixtures("skip_finalization")
def test_baseline_does_not_train_unannotated_class(tmp_path, phantom, models):
    dataset = load_annotated_dataset(phantom)
    for frame in dataset.frames:
        frame.ground_truth = frame.ground_truth.take(frame.ground_truth.labels != 2)
        frame.presence[2] = -1
    options = {"recipe": "paper", "init": models["detr"], "folds": 2, "fold": 0, "max_steps": 2, "size": (64, 64)}
    train_detector(dataset, tmp_path, overrides=['family="auto"'], **options)
    biases = load_file(tmp_path / "fold-0" / "model.safetensors")["class_labels_classifier.bias"]
    assert (biases != 0).tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("function_name", "options_type"),
    [
        ("train_detector", option_types.TrainDetectorOptions),
        ("train_classifier", option_types.TrainClassifierOptions),
        ("study_detector", option_types.StudyDetectorOptions),
        ("study_classifier", option_types.StudyClassifierOptions),
        ("predict", option_types.PredictOptions),
    ],
)
def test_signature_lists_options(function_name, options_type):
    function = getattr(spatialcontext, function_name)
    parameters = inspect.signature(function).parameters
    expected = {field.name: field.default for field in fields(options_type)}
    assert {name: parameters[name].default for name in expected} == expected
    positional_arguments = [None] * (len(parameters) - len(expected))
    with pytest.raises(TypeError, match="epoks"):
        function(*positional_arguments, epoks=1)
