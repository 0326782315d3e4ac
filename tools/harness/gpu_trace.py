"""Counts what a steady request asks of a simulated GPU. Prints a line of JSON for each model."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from google.protobuf.message import DecodeError
from tritonclient.utils import InferenceServerException

from gpu_check import data_sets
from gpu_check.report import CheckFailed
from gpu_check.serving import GRAPHS, placement
from harness import paths
from harness.gpu_stack import SimulatedServer, Trace
from harness.graphs import Tensors

ONE_GPU = placement(1, on_gpu=True)
# Enough for arenas to grow, and for a graph to be captured.
WARM_UPS = 5
REQUESTS = 100


@dataclass(frozen=True)
class Steady:
    request: Trace
    pinned_growth: int


def measure(server: SimulatedServer, name: str, inputs: Tensors, requests: int = REQUESTS) -> Steady:
    """The last of the requests, and the pinned bytes that all of them added."""

    def ask() -> Trace:
        server.http.infer(name, inputs)
        return server.take_trace()

    with server.only_counting():
        for _ in range(WARM_UPS):
            ask()
        before = server.pinned_bytes
        traces = [ask() for _ in range(requests)]
    return Steady(traces[-1], server.pinned_bytes - before)


def report(folder: Path, options: argparse.Namespace) -> dict[str, object]:
    model = folder / "model.onnx"
    inputs = data_sets.read(model)[0].inputs
    # A server for each model, so that no count depends on the models before it.
    with SimulatedServer(ort=paths.CUDA12_ORT if options.cuda12 else paths.GPU_ORT) as server:
        name = server.load("model", model, ONE_GPU + GRAPHS * options.graphs)
        steady = measure(server, name, inputs, options.requests)
    operations, waits = steady.request.operations, steady.request.waits
    names = {"operations_by_name": tally(operations), "waits_by_name": tally(waits)} if options.names else {}
    return {
        "operations": len(operations),
        "waits": len(waits),
        "pinned_growth": steady.pinned_growth,
        **names,
    }


def tally(events: list[str]) -> dict[str, int]:
    """With the names of ORT's kernels as C++ spells them."""
    readable = subprocess.check_output(["c++filt", "--no-params"], input="\n".join(events), text=True)
    return dict(Counter(readable.splitlines()).most_common())


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-trace", description=__doc__)
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="DIR", help="holds model.onnx and test_data_set_0"
    )
    parser.add_argument("--graphs", action="store_true", help="turn CUDA graphs on")
    parser.add_argument("--cuda12", action="store_true", help="use the ONNX Runtime for CUDA 12")
    parser.add_argument("--names", action="store_true", help="also count operations and waits by name")
    parser.add_argument("--requests", type=int, default=REQUESTS, help="how many pinned_growth is over")
    options = parser.parse_args()
    if options.requests < 1:
        parser.error("--requests must be at least 1")
    has_failed = False
    for folder in options.folders:
        try:
            print(json.dumps({"model": folder.resolve().name, **report(folder, options)}), flush=True)
        except (InferenceServerException, OSError, RuntimeError, DecodeError, CheckFailed) as error:
            print(f"{folder}: {error}", file=sys.stderr)
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
