"""Each recipe on fake CUDA tensors, which compute nothing but fail where a tensor is on the wrong device.

They cannot run backward, nor give values to the host, so those few transfers give zeros.
"""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from spatialcontext import load_predictor
from spatialcontext.data.loading import load_annotated_dataset
from spatialcontext.options import TrainClassifierOptions, TrainDetectorOptions
from spatialcontext.tasks.presence.training_module import PresenceTrainingModule
from spatialcontext.tasks.registry import DETECTION, PRESENCE
from spatialcontext.training.experiment import prepare_experiment
from spatialcontext.training.loop import create_device_context, sample_batch

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)


@pytest.fixture
def mode(monkeypatch):
    def copy_to_host(tensor):
        assert tensor.device.type == "cpu"
        return np.zeros(tensor.shape, bool if tensor.dtype == torch.bool else np.float32)

    monkeypatch.setattr(FakeTensor, "numpy", copy_to_host)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    return FakeTensorMode(allow_non_fake_inputs=True)


def move_to_cuda(module):
    """`Module.to` would try to keep each real parameter object."""
    for owner in module.modules():
        for group in (owner._parameters, owner._buffers):
            for name, value in group.items():
                if value is not None:
                    group[name] = torch.empty(value.shape, dtype=value.dtype, device=CUDA)
    return module


def create_learner_and_job(task, options, data, out):
    experiment = prepare_experiment(data, load_annotated_dataset(data), options, out, None)
    return task.build_learners(experiment, options, None).model, experiment.create_job(
        0, 0, create_device_context(), None
    )


@pytest.mark.parametrize(("recipe", "init"), [("strong", "dino"), ("quick", "dino"), ("paper", "dab")])
def test_detector_loss_and_inference(tmp_path, phantom, models, mode, recipe, init):
    options = TrainDetectorOptions(recipe=recipe, init=models[init], folds=2, size=(64, 64))
    learner, job = create_learner_and_job(DETECTION, options, phantom, tmp_path)
    module = learner.build_training_module(job, job.training_frames, verbose=False)
    with mode, torch.no_grad():
        model = move_to_cuda(module.model)
        assert module.compute_loss(model.train(), sample_batch(0, len(job.training_frames), 4, 0)).device == CUDA
        pixels = torch.empty(1, 3, *module.data.store.size, device=CUDA)
        assert model.eval()(pixels).logits.device == CUDA
        model.config.max_instances = [1, 5, 5]
        assert model(pixels).pred_boxes.device == CUDA


@pytest.mark.parametrize("recipe", ["pooled", "paper"])
def test_classifier_loss(tmp_path, phantom, classifier_options, mode, recipe):
    from spatialcontext.models.classifier.modeling_spatialcontext import FusionHead

    learner, job = create_learner_and_job(
        PRESENCE, TrainClassifierOptions(recipe=recipe, **classifier_options), phantom, tmp_path
    )
    training, _ = learner.encode_fold(job)
    learner.build_inputs(training, job)  # Encodes the prompts, which needs real values.
    head = FusionHead(learner.build_config(job))
    job = replace(job, device_context=replace(job.device_context, device=CUDA))
    with mode, torch.no_grad():
        module = PresenceTrainingModule(
            move_to_cuda(head), learner.build_inputs(training, job), learner.recipe.box_weight
        )
        assert module.compute_loss(head, sample_batch(0, len(training), 4, 0)).device == CUDA


@pytest.mark.parametrize("run", ["detector_run", "classifier_run"])
def test_predictor_backend(request, mode, run):
    predictor = load_predictor(request.getfixturevalue(run), exact=True)
    (backend,) = predictor.backends
    (inputs,) = predictor.build_sample_inputs([np.zeros((60, 100, 3), np.uint8)])
    if run == "classifier_run":
        backend.module.encode_prompts(range(len(predictor.prompts)))
    with mode:
        move_to_cuda(backend.module)
        backend.device = CUDA
        inputs = {name: torch.empty(value.shape, dtype=value.dtype) for name, value in inputs.items()}
        assert backend(inputs)["logits"].shape[-1] == 3


class TransferCounter(TorchDispatchMode):
    """Counts the operations that make the host wait for the GPU, and records the batch sizes of convolutions."""

    def __init__(self):
        super().__init__()
        self.synchronization_count = 0
        self.batch_sizes = set()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        result = operation(*arguments, **options)
        if operation in (aten._to_copy.default, aten.to.dtype_layout) and arguments[0].device != result.device:
            self.synchronization_count += result.is_cpu or not options.get("non_blocking")
        elif operation in (aten._local_scalar_dense.default, aten.nonzero.default):
            self.synchronization_count += arguments[0].is_cuda
        elif operation in (aten.convolution.default, aten.conv2d.default):
            self.batch_sizes.add(len(result))
        return result


@pytest.mark.parametrize("frame_count", [1, 16])
def test_a_batch_synchronizes_once_for_outputs_and_once_for_masks(detector_run, mode, frame_count):
    predictor = load_predictor(detector_run, exact=True)
    images = [np.zeros((60, 100, 3), np.uint8)] * frame_count
    candidates = predictor.predict_candidates(images)
    assert len(candidates[0].mask_logits) > 1
    (backend,), (preprocessor,) = predictor.backends, predictor.preprocessors
    with mode:
        move_to_cuda(backend.module)
        backend.device = preprocessor.device = CUDA
        preprocessor.scale, preprocessor.shift = torch.empty(2, 3, 1, 1, device=CUDA)
        assert predictor.batch_size == 16
        with TransferCounter() as counter:
            assert len(predictor.run_backends(images)) == frame_count
        assert (counter.synchronization_count, counter.batch_sizes) == (1, {frame_count})
        with TransferCounter() as counter:
            assert len(predictor.apply_thresholds(candidates, 0)) == frame_count
        assert counter.synchronization_count == 1


def test_wrong_device_is_detected(mode):
    model = tiny.build_gsp()
    with mode, torch.no_grad(), pytest.raises(RuntimeError, match="device"):
        move_to_cuda(model).model.decoder.prior.means = torch.zeros(2, 2, 1, 1, 1, 1).movedim(1, -1)
        model(torch.empty(1, 3, 48, 64, device=CUDA))
