import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from spatialcontext.workflows.workers import run_in_workers

SCRIPT = """
import os, sys, time
import torch
from spatialcontext.signals import defer_stop_signals
from spatialcontext.workflows.workers import run_in_workers

def run_task(device):
    with defer_stop_signals() as stop:
        os.write(1, f"{os.getpid()}\\n".encode())
        stop.wait(200)
        time.sleep(0.5)  # Saving state must not be interrupted.
        os.write(1, b"saved\\n")
    time.sleep(0.01)
    while True:
        time.sleep(0.01)

try:
    run_in_workers(run_task, 2, torch.device("cpu"), "")
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("signal_name", "is_group", "expected_code"),
    [("SIGTERM", False, 130), ("SIGTERM", True, 130), ("SIGKILL", False, -9)],
)
def test_workers_save_and_exit_with_parent(signal_name, is_group, expected_code):
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, start_new_session=True) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        try:
            (os.killpg if is_group else os.kill)(parent.pid, getattr(signal, signal_name))
            output, _ = parent.communicate(timeout=120)  # The pipe closes when the last worker exits.
        except subprocess.TimeoutExpired:
            for process in (parent, *workers):
                process.kill()
            raise
    assert parent.returncode == expected_code
    assert output.split() == [b"saved", b"saved"]


@pytest.mark.slow
def test_workers_divide_threads(monkeypatch):
    names = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
    for name in names:
        monkeypatch.setenv(name, "2")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)

    def get_thread_counts(device):
        return torch.get_num_threads(), *(int(os.environ[name]) for name in names)

    assert run_in_workers(get_thread_counts, 2, torch.device("cpu"), "") == [(1, 1, 1, 1)] * 2
