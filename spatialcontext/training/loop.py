"""The training loop. Each step depends only on the seed and the step number, which makes resuming exact."""

import atexit
import gc
import math
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.tracking import get_available_trackers

from spatialcontext.console import create_progress_bar
from spatialcontext.errors import DataError, OptionError, ResourceError, is_out_of_memory
from spatialcontext.files import write_atomically
from spatialcontext.hardware import log_device, select_device
from spatialcontext.signals import defer_stop_signals
from spatialcontext.structures.boxes import Array
from spatialcontext.training.experiment import DeviceContext, FoldJob
from spatialcontext.training.recipes import Recipe

LOG_INTERVAL_STEPS = 10  # Reading the loss synchronizes the host with the device.
SAVE_INTERVAL_SECONDS = 120.0
TIMED_STEP_COUNT = 2
MAX_REPORTED_FRAME_COUNT = 16
PROCESS_GROUP_TIMEOUT = timedelta(hours=6)  # The other processes wait while the main process uploads.


class Batch(NamedTuple):
    """The frames of one training step.

    Attributes:
        indices: (local_batch_size,) indices of this process's frames.
        seeds: (local_batch_size,) the seed of each frame's augmentation.
        epoch: The zero-based epoch.
        global_indices: (batch_size,) indices of the frames of all processes.
    """

    indices: Array
    seeds: Array
    epoch: int
    global_indices: Array


class TrainingModule(Protocol):
    """A model with its training frames and its loss.

    Attributes:
        model: The `torch.nn.Module` to train.
        frame_names: The name of each training frame.
        is_data_parallel: Whether a batch is sharded over processes. A small head gains no speed from that, and its
            dropout masks would depend on the number of processes.
    """

    model: Any
    frame_names: Sequence[str]
    is_data_parallel: bool

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups."""

    def compute_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        """Return the scalar loss of `batch`. `model` is `self.model`, or its `DistributedDataParallel` wrapper."""


@atexit.register
def _destroy_process_group() -> None:
    """Stop the threads of the process group, which abort the process if they outlive the interpreter."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        gc.collect()  # Unreachable models still reference the group.
        torch.distributed.destroy_process_group()


def create_device_context(
    device: str | None = None, log_with: Sequence[str] = (), log_directory: Path | None = None
) -> DeviceContext:
    """Create the accelerator and select the device.

    Args:
        device: `cpu`, `cuda`, `cuda:N` or `mps`. None selects a working CUDA GPU if there is one.
        log_with: The names of accelerate trackers.
        log_directory: The directory that the trackers write to.
    """
    installed = {str(name) for name in get_available_trackers()}
    if missing := set(log_with) - installed:
        raise ResourceError(
            f"The --log-with tracker {min(missing)} is not installed. "
            f"Installed trackers: {', '.join(sorted(installed)) or 'none'}."
        )
    selected_device = select_device(device)
    accelerator = Accelerator(
        cpu=select_device().type == "cpu",  # accelerate fixes it for the whole process, so it cannot follow `device`.
        mixed_precision="no",  # Training modules choose their own autocast regions.
        log_with=list(log_with) or None,
        project_dir=log_directory,
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=True, broadcast_buffers=False),
            InitProcessGroupKwargs(None, timeout=PROCESS_GROUP_TIMEOUT),
        ],
    )
    if accelerator.num_processes > 1:
        if device not in (None, accelerator.device.type):
            raise OptionError(f"`accelerate launch` assigns a device to each process. Leave out --device {device}.")
        selected_device = accelerator.device
    log_device(selected_device, device)
    return DeviceContext(accelerator, selected_device)


@lru_cache(maxsize=2)
def _permute_frames(seed: int, epoch: int, frame_count: int) -> Array:
    return np.random.default_rng((seed, epoch, 0)).permutation(frame_count)


def sample_batch(step: int, frame_count: int, batch_size: int, seed: int) -> Batch:
    """Return the batch of the zero-based `step`. Each epoch drops its last partial batch, to keep shapes constant."""
    epoch, batch_index = divmod(step, max(1, frame_count // batch_size))
    start = batch_index * batch_size
    permutation = _permute_frames(seed, epoch, frame_count)
    indices = np.resize(permutation[start : start + batch_size], batch_size)
    seeds = np.random.default_rng((seed, step, 1)).integers(1 << 62, size=batch_size)
    return Batch(indices, seeds, epoch, indices)


def _create_optimizer(groups: list[dict[str, Any]], recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate, weight_decay=recipe.weight_decay, momentum=0.9)
    return torch.optim.AdamW(groups, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True)


class Trainer:
    """Trains `module.model` in place. Resumes from `job.state_path`, and saves to it periodically."""

    def __init__(self, module: TrainingModule, recipe: Recipe, job: FoldJob) -> None:
        self.module = module
        self.recipe = recipe
        self.job = job
        self.accelerator = job.device_context.accelerator
        self.step_count = recipe.count_steps(len(module.frame_names))
        self.step = 0
        self.history: list[tuple[int, float]] = []
        self.model = module.model.to(job.device).train()
        if self.accelerator.num_processes > 1:
            self.model = self.accelerator.prepare_model(self.model)
        groups = module.get_parameter_groups()
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.optimizer = _create_optimizer(groups, recipe)
        self.base_learning_rates = [group["lr"] for group in self.optimizer.param_groups]

    def _sample_batch(self, step: int) -> Batch:
        return sample_batch(step, len(self.module.frame_names), self.recipe.batch_size, self.job.seed)

    def train_step(self) -> torch.Tensor:
        """Take one optimizer step. Return the loss on the device, or NaN if a gradient is not finite."""
        batch = self._sample_batch(self.step)
        if self.module.is_data_parallel:
            shard = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
            batch = batch._replace(indices=batch.indices[shard], seeds=batch.seeds[shard])
        torch.default_generator.manual_seed(int(batch.seeds[0]))  # For dropout.
        if self.job.device.type == "cuda":
            torch.cuda.manual_seed_all(int(batch.seeds[0]))
        for group, learning_rate in zip(self.optimizer.param_groups, self.base_learning_rates, strict=True):
            group["lr"] = learning_rate * self.recipe.get_lr_scale(self.step, self.step_count)
        loss = self.module.compute_loss(self.model, batch)
        self.accelerator.backward(loss)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self.parameters, self.recipe.clip or math.inf, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        return loss.detach() + 0 * gradient_norm

    def estimate_seconds(self, frame_count: int) -> float:
        """Time a few steps after one warmup step, and extrapolate to a training set of `frame_count` frames."""
        self.train_step().item()
        start_time = time.perf_counter()
        for _ in range(TIMED_STEP_COUNT):
            self.train_step().item()
        return (time.perf_counter() - start_time) / TIMED_STEP_COUNT * self.recipe.count_steps(frame_count)

    def _log_losses(self, losses: list[torch.Tensor]) -> float:
        """Log and return the mean of the latest `losses`. Raise a `DataError` if one is not finite."""
        values = self.accelerator.reduce(torch.stack(losses), "mean").tolist()
        for step, value in enumerate(values, self.step - len(values)):
            if not math.isfinite(value):
                indices = self._sample_batch(step).indices[:MAX_REPORTED_FRAME_COUNT]
                names = ", ".join(self.module.frame_names[index] for index in indices)
                raise DataError(
                    f"The loss became {value} at step {step + 1} of {self.job.label}, on the frames {names}. "
                    "Check those frames, or start a new run with a lower --learning-rate."
                )
        mean_loss = sum(values) / len(values)
        self.history.append((self.step, mean_loss))
        self.accelerator.log({f"{self.job.label}/loss": mean_loss}, step=self.step)
        return mean_loss

    def _restore_state(self) -> None:
        if self.job.state_path is None or not self.job.state_path.exists():
            return
        state = torch.load(self.job.state_path, map_location="cpu", weights_only=True)
        self.module.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.step = state["step"]
        self.history = state["history"]

    def _save_state(self) -> None:
        if self.job.state_path is None or not self.accelerator.is_main_process:
            return
        state = {
            "model": self.module.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "step": self.step,
            "history": self.history,
        }
        with write_atomically(self.job.state_path) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch reports a full disk as an error of its zip writer.
                raise OSError(f"Could not write {self.job.state_path}. Is the disk full?") from error

    def _run_steps(self) -> None:
        losses = []
        last_save_time = time.monotonic()
        # Several processes would stop at different steps, so they rely on the periodic saves.
        can_save_on_signal = self.accelerator.num_processes == 1 and self.job.state_path is not None
        with (
            defer_stop_signals(can_save_on_signal) as stop_event,
            create_progress_bar(self.job.label, self.step_count, "step", self.step) as progress_bar,
        ):
            while self.step < self.step_count:
                losses.append(self.train_step())
                progress_bar.update()
                is_stopping = stop_event.is_set()
                if self.step % LOG_INTERVAL_STEPS == 0 or self.step == self.step_count or is_stopping:
                    mean_loss = self._log_losses(losses)
                    progress_bar.set_postfix(loss=f"{mean_loss:.3f}", refresh=False)
                    losses = []
                    if is_stopping or time.monotonic() - last_save_time >= SAVE_INTERVAL_SECONDS:
                        self._save_state()
                        last_save_time = time.monotonic()
                if is_stopping:
                    raise KeyboardInterrupt

    def train(self) -> list[tuple[int, float]]:
        """Run the remaining steps, leave the model in evaluation mode, and return (step, mean loss) pairs."""
        self._restore_state()
        try:
            self._run_steps()
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise ResourceError(
                f"Out of memory at step {self.step + 1} of {self.job.label}. Free some memory and add --resume, "
                "or start a new run with a smaller --batch-size or --size."
            ) from None
        if self.accelerator.num_processes > 1:
            self.accelerator.free_memory()
        self.module.model.eval()
        return self.history
