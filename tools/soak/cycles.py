"""Loads that succeed and loads that fail, over and over, on one server."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from harness import graphs, sampling
from harness.deform_conv import CONSTANTS, Layer
from harness.graphs import value
from harness.repository import port
from harness.server import Server
from soak.report import Report

# 2.4 MB of weights, so that a lost copy shows.
LAYER = Layer(256, 256, (12, 12))
TENSORS = LAYER.tensors()


def refusals(folder: Path) -> list[tuple[onnx.ModelProto | Path, str, str]]:
    """A file, its config and the reason, for each stage at which a load can fail."""
    sound = LAYER.exported(TENSORS)
    cut_short = folder / "cut_short.onnx"
    cut_short.write_bytes(sound.SerializeToString()[:-1000])
    unknown = LAYER.exported(TENSORS, op="NoSuchOp")
    gather = graphs.model(
        [make_node("Gather", ["table", "x"], ["y"])],
        [value("x", [1], np.int64)],
        [value("y", [1, 1000])],
        {"table": sampling.features(600, 1000)},
    )
    sample = 'inputs { key: "x" value { data_type: TYPE_INT64 dims: [1] random_data: true } }'
    return [
        (cut_short, "", "cut short"),
        (unknown, "", "NoSuchOp"),
        (LAYER.exported(TENSORS, stride=(0, 0)), "", "stride"),
        (sound, port("output", "output", "INT8", [-1] * 4), "TYPE_INT8"),
        (gather, f'model_warmup {{ name: "w" batch_size: 1 {sample} }}', "warmup"),
    ]


def levels(cycles: int) -> dict[str, list[float]]:
    """Resident MiB after each cycle."""
    with Server() as server:
        sound, unsound = LAYER.exported(TENSORS), refusals(server.folder)

        def good(_: int) -> None:
            server.http.infer(server.load("good", sound), graphs.feed(TENSORS, CONSTANTS))
            server.unload("good")

        def failed(index: int) -> None:
            model, config, reason = unsound[index % len(unsound)]
            try:
                server.load("bad", model, config)
            except InferenceServerException as refusal:
                if reason not in str(refusal):
                    raise
            else:
                raise AssertionError(f"a model loaded that should have failed with '{reason}'")

        def level_after(cycle: Callable[[int], None], index: int) -> float:
            cycle(index)
            return server.status("VmRSS") / 1024

        return {cycle.__name__: [level_after(cycle, n) for n in range(cycles)] for cycle in (good, failed)}


def run(report: Report, cycles: int) -> None:
    """Each of the C heap's arenas may come to keep a copy of the weights, so a level moves in such steps."""
    for kind, readings in levels(cycles).items():
        fifths = [float(np.median(fifth)) for fifth in np.array_split(readings, 5)]
        report.check(
            f"{cycles} {kind} load cycles, median MiB by fifths: {', '.join(f'{n:.1f}' for n in fifths)}",
            fifths[-1] - fifths[2] <= 2 * TENSORS["weight"].nbytes / 2**20,
        )
