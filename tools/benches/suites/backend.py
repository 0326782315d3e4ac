"""What the backend itself costs a request, from Triton's statistics."""

import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import tritonclient.utils.shared_memory as shm

from benches import engines
from benches.served import phase_seconds, served, serving
from benches.timing import Settings, Table, best_ms
from harness import paths, repository
from harness.graphs import unary
from harness.server import Server

COLUMNS = ["input", "run", "output", "total"]
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }"


def mean_phases(server: Server, model: str, send: Callable[[], object], count: int) -> dict[str, float]:
    """In microseconds, from the best of several rounds."""
    rounds = []
    for _ in range(5):
        before = phase_seconds(server, model)
        for _ in range(count):
            send()
        rounds.append(
            [
                (end - start) / count * 1e6
                for start, end in zip(before, phase_seconds(server, model), strict=True)
            ]
        )
    best = min(rounds, key=sum)
    return dict(zip(COLUMNS, [*best, sum(best)], strict=True))


def in_shared_memory(server: Server, model: str, stack: ExitStack) -> Callable[[], object]:
    client, image = server.client("grpc"), np.ones((1, 3 * 736 * 1280), np.float32)
    key = f"/rustops_bench_{os.getpid()}_{model}"
    region = shm.create_shared_memory_region(model, key, 2 * image.nbytes)
    stack.callback(shm.destroy_shared_memory_region, region)
    shm.set_shared_memory_region(region, [image, image])
    client.raw.register_system_shared_memory(model, key, 2 * image.nbytes)
    source = client.api.InferInput("x", image.shape, "FP32").set_shared_memory(model, image.nbytes)
    target = client.api.InferRequestedOutput("y")
    target.set_shared_memory(model, image.nbytes, image.nbytes)
    return lambda: client.raw.infer(model, [source], outputs=[target])


def overhead(settings: Settings) -> None:
    table = Table(f"A one-node graph, {settings.threads} thread(s), microseconds", COLUMNS)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backends = {"rustops": paths.BACKENDS / "rustops", "onnxruntime": settings.stock_backend}
        installed = {name: source for name, source in backends.items() if source}
        for name, source in installed.items():
            (folder / name).symlink_to(source.resolve())
        for name in installed:
            with Server(backends=folder) as server:
                threads = (
                    repository.parameters(intra_op_thread_count=settings.threads) if name != "rustops" else ""
                )
                repository.add(
                    server.repository,
                    name,
                    unary("Relu", ["n", "m"]),
                    ONE_INSTANCE + threads,
                    f'backend: "{name}"\n',
                )
                server.http.raw.load_model(name)
                table.row(f"{name}, 16 floats", mean_phases(server, name, small_request(server, name), 400))
                table.row(
                    f"{name}, 11 MB in shared memory",
                    mean_phases(server, name, in_shared_memory(server, name, stack), 40),
                )


def small_request(server: Server, model: str) -> Callable[[], object]:
    client = server.client("grpc")
    inputs = client.inputs({"x": np.ones((1, 16), np.float32)})
    return lambda: client.raw.infer(model, inputs)


def run(settings: Settings) -> None:
    overhead(settings)
    if settings.dbnetpp:
        # The same graph and kernels on both sides, so that only the backend differs.
        model, threads = settings.dbnetpp / "standard.onnx", settings.threads
        inputs = {"input": np.random.default_rng(0).standard_normal((1, 3, 736, 1280), np.float32)}
        with serving(threads) as server:
            server.load("model", model, repository.parameters(rewriting="off") + ONE_INSTANCE)
            trials = {
                "in the backend": served(server, "model", inputs),
                "plain ORT": engines.onnxruntime(model, inputs, threads),
            }
            Table(f"DBNet++ without rewriting, {threads} thread(s), ms", list(trials)).row(
                "standard form", best_ms(trials, 5)
            )
