"""The time that loading a model takes, and the memory that it adds to a process."""

import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benches.served import serving
from harness import repository, sessions
from harness.graphs import Tensors, unary
from harness.server import process_status

REPEATS = 3
Opener = Callable[[], sessions.onnxruntime.InferenceSession]


class Footprint(NamedTuple):
    """Of the quickest of several loads, each in a new process that has already loaded a tiny model."""

    load_ms: float
    loaded_mib: float
    used_mib: float
    # During the load or the first request.
    peak_mib: float


def in_triton(model: Path, config: str, inputs: Tensors, threads: int) -> Footprint:
    def once() -> Footprint:
        with serving(threads) as server:
            server.load("first", unary("Neg", [1]))
            repository.add(server.repository, "model", model, config)
            return _measure(
                server.process.pid,
                lambda: server.http.raw.load_model("model"),
                lambda _: server.http.infer("model", inputs),
            )

    return min(once() for _ in range(REPEATS))


def in_onnxruntime(open_session: Opener, inputs: Tensors) -> Footprint:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        return min(pool.submit(_in_this_process, open_session, inputs).result() for _ in range(REPEATS))


def _in_this_process(open_session: Opener, inputs: Tensors) -> Footprint:
    sessions.session(unary("Neg", [1]))
    return _measure(os.getpid(), open_session, lambda session: session.run(None, inputs))


def _measure(
    pid: int, load: Opener, ask: Callable[[sessions.onnxruntime.InferenceSession], object]
) -> Footprint:
    empty = process_status(pid, "VmRSS")

    def added(field: str) -> float:
        return (process_status(pid, field) - empty) / 1024

    start = time.perf_counter()
    model = load()
    milliseconds, loaded = (time.perf_counter() - start) * 1e3, added("VmRSS")
    ask(model)
    return Footprint(milliseconds, loaded, added("VmRSS"), added("VmHWM"))
