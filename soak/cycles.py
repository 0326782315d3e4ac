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
from soak.traffic import ALLOWED_GROWTH

WARM_UP_CYCLES = 20
# 2.4 MB of weights, so that one lost copy in each cycle doubles the server's memory.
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


def run(report: Report, cycles: int) -> None:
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

        def repeat(cycle: Callable[[int], None], count: int) -> float:
            for index in range(count):
                cycle(index)
            return server.settled_memory()

        for cycle in (good, failed):
            levels = [repeat(cycle, count) for count in (WARM_UP_CYCLES, *[-(-cycles // 5)] * 5)]
            report.levels(f"{cycles} {cycle.__name__} load cycles", levels, ALLOWED_GROWTH)
