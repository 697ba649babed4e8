"""Telemetry, observed with strace in a network namespace without a route: native sockets bypass Python's hooks."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

import spatialcontext
from spatialcontext.inference.openvino_runtime import IS_SUPPORTED

RUN_ONNX_MODEL = """
from pathlib import Path
import onnx, torch
from spatialcontext.inference.backends import OnnxBackend, RuntimeConfig
text = '<ir_version: 10, opset_import: ["": 20]> marker_graph (float[1] x) => (float[1] y) { y = Neg(x) }'
onnx.save(onnx.parser.parse_model(text), "model.onnx")
assert OnnxBackend(Path(), RuntimeConfig(torch.device("cpu")))({"x": torch.ones(1)})["y"] == -1
"""
TRIGGER_HUB_TELEMETRY = """
import datasets.load, evaluate.loading
from huggingface_hub.utils import _telemetry, build_hf_headers
assert "torch/" not in build_hf_headers()["user-agent"]
_telemetry.send_telemetry("test")
_telemetry._TELEMETRY_QUEUE.join()
datasets.load.increase_load_count("json")
evaluate.loading.increase_load_count("accuracy", "metric")
"""


class Trace(NamedTuple):
    network_calls: list[str]
    onnxruntime_files: dict[str, Path]


@pytest.fixture
def trace_program(tmp_path):
    """Run Python code with an empty home directory and environment. ONNX Runtime is silent if it detects CI."""
    if not all(map(shutil.which, ("unshare", "strace", "ip"))):
        pytest.skip("unshare, strace or ip is not on the PATH")
    routes = subprocess.run(["unshare", "-n", "ip", "route", "show", "table", "all"], capture_output=True, text=True)
    if routes.returncode:
        pytest.skip(f"Cannot create a network namespace: {routes.stderr}")
    assert routes.stdout == ""

    def run_program(code):
        environment = {
            "HOME": str(tmp_path),
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(Path(spatialcontext.__file__).parents[1]),
        }
        log_path = tmp_path / "strace.log"
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-o", log_path]
        command = ["unshare", "-n", *strace, sys.executable, "-c", code]
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280)
        assert process.returncode == 0, process.stderr[-3000:]
        network_calls = [line for line in log_path.read_text().splitlines() if "AF_INET" in line]
        return Trace(network_calls, {path.name: path for path in tmp_path.glob("**/.onnxruntime/*")})

    return run_program


def read_queued_events(trace):
    with closing(sqlite3.connect(trace.onnxruntime_files["onnxruntime.db"])) as database:
        return [payload for (payload,) in database.execute("SELECT payload FROM events")]


def test_trace_detects_a_native_socket(trace_program):
    code = """
import ctypes, socket, struct
libc = ctypes.CDLL(None)
address = struct.pack("=H2x4s8x", socket.AF_INET, socket.inet_aton("127.0.0.1"))
libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address, len(address))
"""
    assert len(trace_program(code).network_calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "imports",
    [
        "import spatialcontext, onnxruntime, transformers",
        "from transformers import AutoModel, pipeline; import datasets, evaluate, spatialcontext",
    ],
    ids=["package_first", "transformers_first"],
)
def test_no_connection_and_no_device_id(trace_program, imports):
    trace = trace_program(imports + RUN_ONNX_MODEL + TRIGGER_HUB_TELEMETRY)
    assert trace.network_calls == []
    assert trace.onnxruntime_files == {}


@pytest.mark.slow
@pytest.mark.skipif(not IS_SUPPORTED, reason="OpenVINO is installed only on x86")
def test_openvino_is_complete_and_opens_no_connection(trace_program):
    code = "from spatialcontext.inference.openvino_runtime import load_openvino; load_openvino().convert_model"
    assert trace_program(code).network_calls == []


@pytest.mark.slow
def test_onnxruntime_first_queues_only_initialization_events(trace_program):
    # ONNX Runtime reports a sample of about 1% of sessions.
    create_sessions = 'for _ in range(1500): OnnxBackend(Path(), RuntimeConfig(torch.device("cpu")))'
    events = read_queued_events(trace_program("import onnxruntime, spatialcontext" + RUN_ONNX_MODEL + create_sessions))
    # Its import also registers the CPU provider, and reports a sample of those registrations.
    (event,) = [event for event in events if b"RegisterEpLibrary" not in event]
    assert b"ProcessInfo" in event
    assert b"marker_graph" not in b"".join(events)
