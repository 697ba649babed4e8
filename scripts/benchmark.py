"""Time this package against each peer: interleaved, after warm-up, with quartiles. Needs the `dev` extra."""

import contextlib
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from json import dumps
from pathlib import Path

import numpy as np
import torch
import tyro
from benchmark_cases import CASE_BUILDERS, BenchmarkCase
from benchmark_fixtures import DEVICE, Fixtures

from spatialcontext.cli.allocator import keep_freed_memory
from spatialcontext.console import silence_transformers
from spatialcontext.hardware import describe_device
from spatialcontext.inference.openvino_runtime import IS_SUPPORTED, load_openvino
from spatialcontext.visualization.tables import Table

THREAD_COUNT = torch.get_num_threads()
SIDES = ("ours", "peer")


@dataclass
class BenchmarkResult:
    """One entry of the `--json` output. Timings are keyed by one of `SIDES`, or by a variant of the peer."""

    name: str
    ratio: float
    other_ratios: dict[str, float]
    quartiles_ms: dict[str, list[float]]
    seconds: dict[str, list[float]]
    drift: float | None  # The case's `max_score_error`.
    hardware: str


def time_case(case: BenchmarkCase, round_count: int) -> BenchmarkResult:
    calls = {"ours": case.run_package, "peer": case.run_peer} | case.peer_variants
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    warm_up_count = 1 if case.round_multiplier < 0.3 else 3  # Memory pools and kernel caches need a few calls.
    for index in range(-warm_up_count, max(3, round(round_count * case.round_multiplier))):
        for name in calls if index % 2 else reversed(calls):  # Neither side always runs after the other.
            torch.set_num_threads(THREAD_COUNT)  # Ultralytics lowers it, for both sides.
            start_time = time.perf_counter()
            calls[name]()
            if index >= 0:
                seconds[name].append(time.perf_counter() - start_time)
    ratios = {name: float(np.median(values) / np.median(seconds["ours"])) for name, values in seconds.items()}
    return BenchmarkResult(
        name=case.name,
        ratio=ratios["peer"],
        other_ratios={name: ratios[name] for name in case.peer_variants},
        quartiles_ms={name: (1000 * np.percentile(values, [25, 50, 75])).tolist() for name, values in seconds.items()},
        seconds=seconds,
        drift=case.max_score_error,
        hardware=describe_device(DEVICE),
    )


def format_row(result: BenchmarkResult) -> list[str]:
    timings = ["{1:.1f} ({0:.1f}-{2:.1f})".format(*result.quartiles_ms[side]) for side in SIDES]
    variants = "; ".join(f"{ratio:.2f} {name}" for name, ratio in result.other_ratios.items())
    return [result.name, *timings, f"{result.ratio:.2f}", variants]


@silence_transformers()
def main(json: bool = False, only: tuple[str, ...] = tuple(CASE_BUILDERS), rounds: int = 15) -> None:
    """Print each case's timings and ratio, which is this package's speed over the peer's.

    Each row also goes to standard error as soon as it is measured.

    Args:
        json: Print a list of names and ratios, with the raw timings.
        only: The cases to run.
        rounds: The number of timed calls of each side. Slow cases use fewer, and those with a ratio near 1 more.
    """
    if unknown_names := set(only) - set(CASE_BUILDERS):
        sys.exit(f"--only has no case {min(unknown_names)}. The cases are: {', '.join(CASE_BUILDERS)}.")
    if IS_SUPPORTED:
        load_openvino()  # Before Ultralytics imports it with telemetry.
    keep_freed_memory()  # As the command line does. It applies to both sides.
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        fixtures = Fixtures(Path(directory))
        results = []
        for name in only:
            results.append(time_case(CASE_BUILDERS[name](fixtures), rounds))
            print(*format_row(results[-1]), sep=" | ", flush=True)
    if json:
        print(dumps([asdict(result) for result in results], indent=2))
    else:
        header = ["Workload", "Ours, ms", "Peer, ms", "Ratio", "Ratio to variants of the peer"]
        print(Table("", "", header, [format_row(result) for result in results]).to_text())


if __name__ == "__main__":
    tyro.cli(main)
