"""The response cache holds only whole, right answers."""

import queue
import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness.faulty import lookup, looper
from harness.graphs import parse
from harness.repository import port

CACHED = "response_cache { enable: true } instance_group { count: 1 kind: KIND_CPU }\n"
RESHAPED = "max_batch_size: 2" + port("output", "y", "FP32", [-1, 1], "reshape { shape: [-1] }")


@pytest.mark.parametrize("config", ["", RESHAPED], ids=["plain", "reshaped"])
def test_a_failure_is_not_cached(server, client, name, config):
    server.load(name, lookup(), CACHED + config)
    for index in (0, 1):
        client.infer(name, {"x": np.full((1, 2048), index)})
    for _ in range(3):
        with pytest.raises(InferenceServerException, match="out of data bounds"):
            client.infer(name, {"x": np.full((1, 2048), 99)})
    assert set(client.infer(name, {"x": np.full((1, 2048), 1)})["y"].flat) == {11}
    assert server.statistics(name)["inference_stats"]["cache_hit"]["count"] == 1


def test_a_cancellation_is_not_cached(server, name):
    server.load(name, looper(), CACHED)
    client, ended = server.client("grpc"), queue.Queue()

    def send(steps):
        inputs = client.inputs({"steps": np.array([steps])})
        call = client.raw.async_infer(name, inputs, lambda result, error: ended.put(error))
        time.sleep(0.1)
        return call

    for call in reversed([send(10**12), send(1)]):
        call.cancel()
        assert ended.get(timeout=60) is not None
        time.sleep(0.1)
    assert client.infer(name, {"steps": np.array([1])})["y"] == pytest.approx(np.sin(1))


def test_a_request_for_one_output_does_not_hide_the_others(server, client, name):
    server.load(
        name, parse("(float[n,1] x) => (float[n,1] a, float[n,1] b) { a = Neg(x)  b = Abs(x) }"), CACHED
    )
    x = {"x": np.float32([[3]])}
    assert client.infer(name, x, ["a"])["a"].item() == -3
    assert client.infer(name, x, ["b"])["b"].item() == 3


def test_a_reshape_that_the_cache_would_repeat_is_refused(load_error):
    config = CACHED + RESHAPED.replace("[-1, 1]", "[1, -1]")
    assert "would give output 'y' a wrong shape" in load_error(lookup(), config)
