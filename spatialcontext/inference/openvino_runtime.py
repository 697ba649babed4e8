"""Loading OpenVINO, and running a compiled backbone graph on an x86 CPU."""

import platform
import sys
import threading
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spatialcontext.inference.backends import CPU_BATCH_SIZE

IS_SUPPORTED = platform.machine() in ("x86_64", "AMD64")

type Node = Any  # An OpenVINO graph node. OpenVINO is optional and imported on first use.


def load_openvino() -> Any:
    """Import and return `openvino` without its optional telemetry package, which would report the import to Intel."""
    telemetry = "openvino_telemetry"
    modules: dict[str, Any] = sys.modules
    modules.setdefault(telemetry, None)
    try:
        import openvino.opset13
    finally:
        if modules[telemetry] is None:
            del modules[telemetry]
    return openvino


class CompiledGraph:
    """A thread-safe graph with one input. It uses torch's thread count, and bfloat16 if the CPU supports it."""

    def __init__(self, input_node: Node, output_nodes: list[Node]) -> None:
        self.openvino = load_openvino()
        self.model = self.openvino.Model(output_nodes, [input_node])
        self.thread_count = torch.get_num_threads()
        self.requests_by_stream_count: dict[int, list[Any]] = {}
        self.lock = threading.Lock()

    def _get_requests(self, stream_count: int) -> list[Any]:
        """Return `stream_count` requests that divide the threads among them. They are compiled on first use."""
        if stream_count not in self.requests_by_stream_count:
            settings = {
                "INFERENCE_NUM_THREADS": self.thread_count,
                "NUM_STREAMS": stream_count,
                "ENABLE_CPU_PINNING": False,
            }
            compiled = self.openvino.Core().compile_model(self.model, "CPU", settings)
            self.requests_by_stream_count[stream_count] = [compiled.create_infer_request() for _ in range(stream_count)]
        return self.requests_by_stream_count[stream_count]

    def __call__(self, tensor: Tensor) -> list[Tensor]:
        """Run each sample of the batch `tensor`. Return a batch for each output node, in the dtype of `tensor`.

        The samples run concurrently, which is faster than dividing each operation among the threads.
        """
        samples = tensor.float().contiguous().numpy()[:, None]
        stream_count = 1 if len(samples) == 1 else min(self.thread_count, CPU_BATCH_SIZE)
        results = []
        with self.lock:
            for group in batched(samples, stream_count, strict=False):
                requests = self._get_requests(stream_count)[: len(group)]
                for request, sample in zip(requests, group, strict=True):
                    request.start_async([sample])
                for request in requests:
                    request.wait()
                    results.append(request.results.to_tuple())
        return [torch.from_numpy(np.concatenate(outputs)).to(tensor.dtype) for outputs in zip(*results, strict=True)]
