"""Ragged batches, with the inputs and outputs that describe them."""

import numpy as np
import pytest
from onnx.helper import make_node

from harness import graphs, repository
from harness.graphs import value
from harness.repository import port

REQUESTS = [np.float32([[[1, 2], [3, 4]]]), np.float32([[[5], [6], [7]], [[8], [9], [10]]])]
RAGGED = port("input", "x", "FP32", [-1, -1], "allow_ragged_batch: true")

# What each kind gives when the requests come in this order, and in the other.
KINDS = {
    "BATCH_ELEMENT_COUNT": ([4, 6], [6, 4]),
    "BATCH_ACCUMULATED_ELEMENT_COUNT": ([4, 10], [6, 10]),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": ([0, 4, 10], [0, 6, 10]),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": ([0] * 6, [0] * 6),
    "BATCH_ITEM_SHAPE": ([[2, 2], [3, 1], [3, 1]], [[3, 1], [3, 1], [2, 2]]),
    "BATCH_ITEM_SHAPE_FLATTEN": ([2, 2, 3, 1, 3, 1], [3, 1, 3, 1, 2, 2]),
}


@pytest.mark.parametrize(("dtype", "type_name"), [(np.int32, "INT32"), (np.float32, "FP32")])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.on_real_gpu
def test_every_batch_input(server, name, kind, dtype, type_name):
    """The graph hands every row a copy of the whole flat input, and of the batch input."""
    rank = np.ndim(KINDS[kind][0])
    nodes = [
        make_node("Expand", ["x", "three_rows"], ["flat"]),
        make_node("Expand", ["info", "three_copies"], ["seen"]),
    ]
    model = graphs.model(
        nodes,
        [value("x", [None]), value("info", [None] * rank, dtype)],
        [value("flat", [None, None]), value("seen", [None] * (rank + 1), dtype)],
        {"three_rows": np.array([3, 1]), "three_copies": np.array([3] + [1] * rank)},
    )
    config = repository.full_batches(3) + RAGGED + port("output", "flat", "FP32", [-1])
    config += port("output", "seen", type_name, [-1] * rank)
    config += (
        f'batch_input {{ kind: {kind} target_name: "info" data_type: TYPE_{type_name} source_input: "x" }}'
    )
    answer, _ = server.infer_together(server.load(name, model, config), [{"x": x} for x in REQUESTS])
    order = [[*range(1, 11)], [*range(5, 11), *range(1, 5)]].index(answer["flat"][0].tolist())
    assert answer["seen"][0].tolist() == KINDS[kind][order]


@pytest.mark.on_real_gpu
def test_a_flat_output_is_scattered_by_the_input_shapes(server, protocol, name):
    config = repository.full_batches(3) + RAGGED + port("output", "y", "FP32", [-1, -1])
    config += 'batch_output { kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }'
    server.load(name, graphs.unary("Neg", [None]), config)
    answers = server.infer_together(name, [{"x": x} for x in REQUESTS], protocol)
    assert [answer["y"].tolist() for answer in answers] == [(-x).tolist() for x in REQUESTS]
    assert server.statistics(name)["execution_count"] == 1


def test_a_ragged_input_must_be_flat_in_the_graph(load_error):
    config = "max_batch_size: 3" + RAGGED + port("output", "y", "FP32", [-1, -1])
    assert "ragged input 'x' must be [-1] in the graph" in load_error(graphs.unary("Neg", [None] * 3), config)
