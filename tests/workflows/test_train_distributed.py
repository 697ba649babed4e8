"""`train detector` and `distill` under `accelerate launch`, on two CPU processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from spatialcontext import train_detector

ROOT = Path(__file__).parents[2]
# Trains in float32, saves its state at every step, and dies at step 13 if its rank is FAILING_RANK.
WORKER_SCRIPT = f"""
import os, runpy, tiny, torch
from spatialcontext import hardware
hardware.get_compute_dtype = lambda device: torch.float32
from spatialcontext.training import loop
loop.SAVE_INTERVAL_SECONDS = 0
original_train_step = loop.Trainer.train_step

def train_step(self):
    assert self.accelerator.num_processes == 2
    if self.step == 0:
        pixels, labels = tiny.build_batch((3, 0, 1, 0))
        model = tiny.build_gsp()
        shard = slice(int(os.environ["RANK"]), None, 2)
        expected_loss = model(pixels, labels=labels).loss
        shard_loss = model.train()(pixels[shard], labels=labels[shard]).loss
        torch.testing.assert_close(self.accelerator.reduce(shard_loss, "mean"), expected_loss)
    if self.step == 13 and os.environ.get("FAILING_RANK") == os.environ["RANK"]:
        os.kill(os.getpid(), 9)
    return original_train_step(self)

loop.Trainer.train_step = train_step
runpy.run_path({str(ROOT / "scripts" / "train_gsp.py")!r}, run_name="__main__")
"""


def launch_processes(*arguments, **variables):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2]
    command += ["--main_process_port", port, *arguments]
    python_path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "support")])
    variables |= {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": python_path}
    return subprocess.run(
        list(map(str, command)), env=os.environ | variables, capture_output=True, text=True, timeout=200
    )


@pytest.mark.slow
def test_two_processes_resume_and_match_one(tmp_path, phantom, detector_options, monkeypatch):
    monkeypatch.setattr("spatialcontext.hardware.get_compute_dtype", lambda device: torch.float32)
    single, distributed = tmp_path / "single", tmp_path / "distributed"
    train_detector(phantom, single, **detector_options | {"fold": 0, "epochs": 8})
    (tmp_path / "worker.py").write_text(WORKER_SCRIPT)
    arguments = [tmp_path / "worker.py", phantom, "--out", distributed, "--init", detector_options["init"], "--resume"]
    arguments += ["--folds", 2, "--fold", 0, "--epochs", 8, "--size", 48, 80, "--overrides", *tiny.SMALL_HEAD]

    process = launch_processes(*arguments, FAILING_RANK="1")
    assert process.returncode != 0
    assert (distributed / "state" / "fold-0.pt").exists(), process.stderr[-3000:]
    assert not (distributed / "fold-0").exists()
    process = launch_processes(*arguments)
    assert process.returncode == 0, process.stderr[-3000:]

    expected_weights, weights = (load_file(run / "fold-0" / "model.safetensors") for run in (single, distributed))
    torch.testing.assert_close(weights, expected_weights, atol=1e-3, rtol=0)
    expected, result = (tiny.read_json(run / "records" / "fold-0.json") for run in (single, distributed))
    expected_image_ids = {entry["image_id"] for entry in expected["predictions"]}
    assert {entry["image_id"] for entry in result["predictions"]} == expected_image_ids
    assert dict(result["history"]) == pytest.approx(dict(expected["history"]), rel=1e-3)


@pytest.mark.slow
def test_distill_on_two_processes(tmp_path, detector_run, other_hospital, models):
    arguments = [detector_run, other_hospital.parent / "images", "--out", tmp_path, "--init", models["dino"]]
    arguments += ["--videos", "pattern:^(.*)_", "--other-cases", "--fold", 0, "--max-steps", 2, "--size", 48, 80]
    process = launch_processes(ROOT / "scripts" / "distill.py", *arguments)
    assert process.returncode == 0, process.stderr[-3000:]
    frame_count = tiny.read_json(tmp_path / "records" / "fold-0.json")["distillation"]["frame_count"]
    assert len(list(tmp_path.glob("cache/teacher-*/masks/*.npy"))) == frame_count > 4
    assert "labels alone" in tiny.read_json(tmp_path / "metrics.json")["controls"]
