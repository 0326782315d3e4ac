"""An answer depends on its own request, and on nothing before it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node

from harness import graphs, sampling, small_network
from harness.detections import Scene, batched_attributes
from harness.graphs import value

SIZE = 4096


def detector():
    boxes, scores = Scene(2000, 5, 30, images=2).upright()
    inputs = {"boxes": boxes[:, :, None], "scores": scores}
    outputs = {"dets": (np.float32, 3), "labels": (np.int32, 2)}
    return graphs.one_node(
        "TRTBatchedNMS", inputs, outputs, **batched_attributes(5, 0.05, 0.5, 1000, 100)
    ), inputs


def convolutions():
    return small_network.network(), {small_network.INPUT: sampling.features(1, 3, 40, 50)}


def pooling():
    node = sampling.pyramid(sampling.proposals(20, (128, 128)), (1, 8, 32, 32), 7, sampling_ratio=0)
    return node.model(), node.inputs


@pytest.mark.parametrize("make", [convolutions, pooling, detector])
@pytest.mark.on_real_gpu
def test_a_thousand_answers_have_the_same_bits(server, name, make):
    """On two instances, while other requests leave NaN in the memory that they share."""
    model, inputs = make()
    server.load(name, model, "instance_group { count: 2 kind: KIND_CPU }")
    poisoner = server.load(f"{name}_poison", graphs.unary("Neg", [None]))

    def repeat(client):
        answers = set()
        for index in range(500):
            if index % 5 == 0:
                client.infer(poisoner, {"x": np.full(100 * index, np.nan, np.float32)})
            answers.add(tuple(array.tobytes() for array in client.infer(name, inputs).values()))
        return answers

    [answer] = set.union(*server.together([repeat, repeat]))
    assert np.isfinite(np.frombuffer(answer[0], np.float32)).all()
    assert any(answer[0])


CONSTANT = np.arange(SIZE, dtype=np.float32)
# Graphs whose output no kernel need write: (nodes, output, constants, expected for x).
UNWRITTEN = {
    "the_input_itself": ([], "x", {}, lambda x: x),
    "a_constant": ([], "c", {"c": CONSTANT}, lambda _: CONSTANT),
    "a_folded_constant": ([make_node("Neg", ["c"], ["y"])], "y", {"c": CONSTANT}, lambda _: -CONSTANT),
    "identity": ([make_node("Identity", ["x"], ["y"])], "y", {}, lambda x: x),
    "dropout": ([make_node("Dropout", ["x"], ["y"])], "y", {}, lambda x: x),
    "reshape": ([make_node("Reshape", ["x", "s"], ["y"])], "y", {"s": np.array([-1])}, lambda x: x),
    "cast": ([make_node("Cast", ["x"], ["y"], to=1)], "y", {}, lambda x: x),
    "times_one": ([make_node("Mul", ["x", "c"], ["y"])], "y", {"c": np.float32(1)}, lambda x: x),
}
NEEDS_A_KERNEL = dict.fromkeys(["cast", "times_one"], pytest.mark.on_real_gpu)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=NEEDS_A_KERNEL.get(kind, ())) for kind in UNWRITTEN]
)
@pytest.mark.on_gpu
def test_an_output_that_is_only_passed_on_is_still_written(each_server, protocol, name, kind):
    nodes, output, constants, expected = UNWRITTEN[kind]
    each_server.load(name, graphs.model(nodes, [value("x", [SIZE])], [value(output, [SIZE])], constants))
    client = each_server.client(protocol)
    for number in range(6):
        x = np.full(SIZE, number, np.float32)
        assert_array_equal(client.infer(name, {"x": x})[output], expected(x))


@pytest.mark.on_real_gpu
def test_a_sum_of_nothing_is_zero_and_not_the_last_answer(each_server, name):
    node = make_node("MatMul", ["a", "b"], ["y"])
    ports = [value("a", [8, None]), value("b", [None, 8])]
    each_server.load(name, graphs.model([node], ports, [value("y", [8, 8])], opset=13))
    for depth in (3, 3, 0, 0):
        inputs = {"a": np.ones((8, depth), np.float32), "b": np.ones((depth, 8), np.float32)}
        assert_array_equal(each_server.http.infer(name, inputs)["y"], np.full((8, 8), depth))
