"""What the suites of the sampling ops share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch

from benches import engines
from benches.timing import Table, Trial, best_ms, timed
from harness import paths, sampling_torch, sessions
from harness.graphs import Tensors
from harness.sampling import Node

Trials = dict[str, Trial]


def compare(
    title: str, nodes: Mapping[str, Node], peers: Callable[[Node, int], Trials], threads: int
) -> None:
    """Prints a table. Its last column is the time to read each input and write the output, on one thread."""
    torch.set_num_threads(threads)
    table = None
    for label, node in nodes.items():
        trials = {"rustops": engines.op_library(node.model(), node.inputs, threads), **peers(node, threads)}
        trials["memory"] = memory(node)
        # The first node has every peer.
        table = table or Table(f"{title}, {threads} thread(s), ms", list(trials))
        table.row(label, best_ms(trials, rounds=2))


def memory(node: Node) -> Trial:
    output = sessions.run(node.model(), node.inputs, paths.OP_LIBRARY)["output"].view(np.uint8)

    def touch() -> None:
        for array in node.inputs.values():
            array.max()
        output.fill(0)

    return timed(touch)


def pytorch(node: Node, **options: Any) -> Trial:
    return timed(lambda: sampling_torch.run(node, **options))


def standard(model: onnx.ModelProto, inputs: Tensors, threads: int) -> Trials:
    return {
        "ORT": engines.onnxruntime(model, inputs, threads),
        "OpenVINO": engines.openvino(model, inputs, threads),
    }
