"""The training loop, on a linear model."""

import os
import resource
import signal

import pytest
import torch

from spatialcontext.errors import DataError, ResourceError
from spatialcontext.training import loop
from spatialcontext.training.experiment import FoldJob
from spatialcontext.training.recipes import Recipe

FRAME_COUNT = 8
RECIPE = Recipe(name="test", epochs=10, batch_size=4, learning_rate=0.1)


class RegressionModule:
    """Applies `fault` to the loss of the `fault_step`-th step, counting from 1."""

    is_data_parallel = True

    def __init__(self, fault_step=None, fault=None):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(64, 64))
        self.inputs = torch.randn(FRAME_COUNT, 64)
        self.frame_names = [f"frame{index}.png" for index in range(FRAME_COUNT)]
        self.fault_step = fault_step
        self.fault = fault
        self.step = 0

    def get_parameter_groups(self):
        return [{"params": list(self.model.parameters())}]

    def compute_loss(self, model, batch):
        self.step += 1
        loss = (model(self.inputs[batch.indices]) - 1).square().mean()
        return self.fault(loss) if self.step == self.fault_step else loss


def train_weights(recipe=RECIPE, state_path=None, seed=0, **fault):
    module = RegressionModule(**fault)
    job = FoldJob("fold-0", [], [], seed, loop.create_device_context(), 0, state_path)
    loop.Trainer(module, recipe, job).train()
    return module.model[1].weight


@pytest.fixture
def state_path(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "SAVE_INTERVAL_SECONDS", 0)
    return tmp_path / "fold-0.pt"


FIELD_CHANGES = {
    "epochs": 3,
    "max_steps": 2,
    "batch_size": 3,
    "learning_rate": 0.01,
    "weight_decay": 5.0,
    "clip": 0.001,
    "decay": "step",
    "warmup": 0.9,
    "optimizer": "sgd",
}


@pytest.mark.parametrize("name", sorted(set(Recipe.model_fields) - {"name"}))
def test_recipe_field_changes_weights(name):
    recipe = RECIPE.replace_fields(**{name: FIELD_CHANGES[name]})
    assert not torch.equal(train_weights(recipe), train_weights())


def test_seed_determines_weights():
    assert torch.equal(train_weights(), train_weights())
    assert not torch.equal(train_weights(seed=1), train_weights())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_current_step(state_path, signal_number):
    def send_signal(loss):
        os.kill(os.getpid(), signal_number)
        return loss

    with pytest.raises(KeyboardInterrupt):
        train_weights(state_path=state_path, fault_step=7, fault=send_signal)
    assert torch.load(state_path)["step"] == 7
    assert torch.equal(train_weights(state_path=state_path), train_weights())


def test_full_disk_keeps_last_state(state_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(loss):
        resource.setrlimit(resource.RLIMIT_FSIZE, (state_path.stat().st_size // 2, limits[1]))
        return loss

    try:
        with pytest.raises(OSError, match=r"fold-0\.pt|too large"):
            train_weights(state_path=state_path, fault_step=15, fault=limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(state_path.parent.iterdir()) == [state_path]
    assert torch.load(state_path)["step"] == 10
    assert torch.equal(train_weights(state_path=state_path), train_weights())


@pytest.mark.parametrize(
    ("fault", "error_type", "pattern"),
    [
        (lambda loss: loss * torch.nan, DataError, r"step 13 .*frame\d\.png"),
        (lambda loss: torch.empty(1 << 50), ResourceError, "step 13"),
    ],
    ids=["nan", "out_of_memory"],
)
def test_failed_step_is_not_saved(state_path, fault, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        train_weights(state_path=state_path, fault_step=13, fault=fault)
    assert torch.load(state_path)["step"] == 10
    assert torch.equal(train_weights(state_path=state_path), train_weights())
