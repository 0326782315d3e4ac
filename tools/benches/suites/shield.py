"""What the shield of `rustops serve` adds to a request, beside the same Triton run directly."""

import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benches.timing import Settings, Table, timed
from harness.client import PROTOCOLS
from harness.graphs import Tensors, unary
from harness.server import Server
from harness.shielded import Shielded

COLUMNS = ["direct", "shielded", "added", "added, in %"]
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }"
WARM_UP = 3


def compare(
    table: Table,
    servers: Sequence[Server],
    name: str,
    model: onnx.ModelProto | Path,
    inputs: Tensors,
    pairs: int,
) -> None:
    """Medians of the client's whole wait. The two take turns, so that a noisy moment hits both."""
    for server in servers:
        server.load(name, model, ONE_INSTANCE)
    for protocol in PROTOCOLS:
        with ExitStack() as stack:
            clients = [server.client(protocol) for server in servers]
            raws = [stack.enter_context(closing(client.raw)) for client in clients]
            trials = [timed(partial(raw.infer, name, clients[0].inputs(inputs))) for raw in raws]
            rounds = [[trial() * 1e3 for trial in trials] for _ in range(WARM_UP + pairs)][WARM_UP:]
        direct, shielded = map(statistics.median, zip(*rounds, strict=True))
        added = statistics.median(second - first for first, second in rounds)
        figures = [direct, shielded, added, 100 * added / direct]
        table.row(f"{name}, {protocol}", dict(zip(COLUMNS, figures, strict=True)))


def run(settings: Settings) -> None:
    flags = [f"--backend-config=rustops,intra_op_thread_count={settings.threads}"]
    table = Table(f"A request as its client waits for it, {settings.threads} core(s), ms", COLUMNS)
    with Server(flags=flags) as direct, Shielded(flags=flags) as shielded:
        servers = [direct, shielded]
        compare(table, servers, "Relu", unary("Relu", [1, 16]), {"x": np.ones((1, 16), np.float32)}, 5000)
        if settings.dbnetpp:
            inputs = {"input": np.random.default_rng(0).standard_normal((1, 3, 736, 1280), np.float32)}
            compare(table, servers, "DBNetpp", settings.dbnetpp / "model.onnx", inputs, 20)
