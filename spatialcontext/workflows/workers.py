"""Running a task in several processes, each with one GPU or an equal number of CPU threads."""

import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, wait
from pathlib import Path

import torch
from loky import ProcessPoolExecutor  # The standard one would run the user's script again in each worker.

from spatialcontext.errors import ResourceError
from spatialcontext.signals import defer_stop_signals, request_stop

POLL_SECONDS = 0.1
# A library's own variable takes precedence over OMP_NUM_THREADS, so each one is overridden.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "RAYON_NUM_THREADS",
)


def count_available_gpus(device: torch.device) -> int:
    """Return the number of GPUs that workers may be distributed over: all for `cuda`, 0 for `cuda:N` or the CPU."""
    return torch.cuda.device_count() if device.type == "cuda" and device.index is None else 0


def _build_environment(thread_count: int) -> dict[str, str]:
    environment = dict.fromkeys(THREAD_VARIABLES, str(thread_count))
    environment["MKL_DOMAIN_NUM_THREADS"] = f"MKL_DOMAIN_ALL={thread_count}"
    # glibc's equivalent of `cli.allocator.keep_freed_memory`.
    return environment | {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_MAX_": "0"}


def _watch_parent(parent_pid: int, stop_file: Path, finished: threading.Event) -> None:
    """Stop the worker's task if `stop_file` appears or the parent dies. Then exit with the parent."""
    is_interrupted = False
    while not finished.wait(POLL_SECONDS):
        if stop_file.exists() or os.getppid() != parent_pid:
            is_interrupted |= request_stop(can_interrupt=not is_interrupted)
    while os.getppid() == parent_pid:
        time.sleep(POLL_SECONDS)
    os._exit(1)


def _run_task[T](task: Callable[[str], T], device: str, parent_pid: int, stop_file: Path) -> T:
    """Run in a worker. No stop signal may kill it: the pool would then kill the others while they save their state."""
    finished = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    try:
        threading.Thread(target=_watch_parent, args=(parent_pid, stop_file, finished), daemon=True).start()
        return task(device)
    finally:
        finished.set()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)


def run_in_workers[T](task: Callable[[str], T], worker_count: int, device: torch.device, recovery_hint: str) -> list[T]:
    """Call `task` once in each of `worker_count` processes, with the name of its device, and return the results.

    If a worker dies, a `ResourceError` is raised, whose message ends with `recovery_hint`.

    SIGINT or SIGTERM stops the workers, and raises `KeyboardInterrupt` once they have exited. A second one kills them.
    """
    gpu_count = count_available_gpus(device)
    devices = [f"cuda:{index % gpu_count}" if gpu_count else str(device) for index in range(worker_count)]
    environment = _build_environment(max(1, torch.get_num_threads() // worker_count))
    with (
        defer_stop_signals() as stop,
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(worker_count, env=environment) as pool,
    ):
        # A forwarded signal would be the second one for a worker whose whole process group was signaled.
        stop_file = Path(directory) / "stop"
        try:
            futures = [pool.submit(_run_task, task, name, os.getpid(), stop_file) for name in devices]
            while wait(futures, POLL_SECONDS).not_done:
                if stop.is_set():
                    stop_file.touch()
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
    if stop.is_set():
        raise KeyboardInterrupt
    try:
        return [future.result() for future in futures]
    except BrokenExecutor:
        raise ResourceError(f"A worker process died. {recovery_hint}") from None
