"""How requests share a run, and how they are kept apart."""

import queue
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from harness import graphs, repository
from harness.faulty import TABLE, lookup, looper
from harness.graphs import value


@pytest.mark.on_real_gpu
def test_requests_of_several_rows_get_their_own(server, protocol, name):
    server.load(name, lookup(), repository.full_batches(6))
    requests = [{"x": np.random.default_rng(rows).integers(10, size=(rows, 3))} for rows in (1, 2, 3)]
    for request, answer in zip(requests, server.infer_together(name, requests, protocol), strict=True):
        assert_array_equal(answer["y"], TABLE[request["x"]])
    statistics = server.statistics(name)
    assert (statistics["inference_count"], statistics["execution_count"]) == (6, 1)
    assert statistics["inference_stats"]["success"]["count"] == 3
    assert [batch["batch_size"] for batch in statistics["batch_stats"]] == [6]
    assert (
        0
        < statistics["inference_stats"]["compute_infer"]["ns"]
        < statistics["inference_stats"]["success"]["ns"]
    )


def test_a_bad_request_fails_alone(server, protocol, name):
    server.load(name, lookup(), repository.full_batches(3))
    first, bad, last = server.infer_together(
        name, [{"x": np.array([[index]])} for index in (1, 99, 2)], protocol
    )
    assert (first["y"].item(), last["y"].item()) == (11, 12)
    assert "out of data bounds" in bad.message()
    counts = server.statistics(name)["inference_stats"]
    assert (counts["success"]["count"], counts["fail"]["count"]) == (2, 1)


@pytest.mark.on_real_gpu
def test_requests_in_one_batch_may_want_different_outputs(server, name):
    nodes = [make_node("Neg", ["x"], ["minus"]), make_node("Abs", ["x"], ["size"])]
    model = graphs.model(nodes, [value("x", ["n", 1])], [value("minus", ["n", 1]), value("size", ["n", 1])])
    server.load(name, model, repository.full_batches(3))

    def ask(number, *outputs):
        return lambda client: {
            k: v.item() for k, v in client.infer(name, {"x": np.float32([[number]])}, outputs).items()
        }

    answers = server.together([ask(1, "minus"), ask(-2, "size"), ask(3)])
    assert answers == [{"minus": -1}, {"size": 2}, {"minus": -3, "size": 3}]


def test_an_output_without_the_batch_axis_is_never_cut(server, name):
    nodes = [make_node("Concat", ["x", "x"], ["y"], axis=0)]
    server.load(
        name, graphs.model(nodes, [value("x", ["n", 1])], [value("y", ["n", 1])]), repository.full_batches(2)
    )
    for refusal in server.infer_together(name, [{"x": np.float32([[1]])}, {"x": np.float32([[2]])}]):
        assert 'output "y" has shape [2, 1], whose first axis is not the batch of 1' in refusal.message()
        assert "max_batch_size to 0 and the parameter 'batching' to off" in refusal.message()


def test_a_request_with_no_rows_is_answered(server, protocol, name):
    server.load(name, lookup())
    [refusal] = server.infer_together(name, [{"x": np.zeros((0, 0), np.int64)}], protocol)
    assert isinstance(refusal, InferenceServerException)
    assert server.http.infer(name, {"x": np.array([[0]])})["y"].item() == 10


def test_a_request_cancelled_behind_a_running_one_is_skipped(server, name):
    """Without a dynamic batcher, Triton hands a cancelled request to the backend."""
    server.load(name, looper(), "instance_group { count: 1 kind: KIND_CPU }")
    client, results = server.client("grpc"), queue.Queue()

    def send(steps):
        inputs = client.inputs({"steps": np.array([steps])})
        return client.raw.async_infer(name, inputs, lambda result, error: results.put(error))

    send(1_500_000)
    time.sleep(0.1)
    waiting = send(10**12)
    time.sleep(0.1)
    waiting.cancel()
    assert sorted(results.get(timeout=60) is None for _ in range(2)) == [False, True]
    assert client.infer(name, {"steps": np.array([1])}, client_timeout=60)["y"] == pytest.approx(np.sin(1))
    assert server.statistics(name)["execution_count"] == 2
