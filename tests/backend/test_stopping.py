"""A run that nobody waits for, or that never ends, gives its instance back."""

import time

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness.faulty import looper
from harness.repository import parameters

ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }\n"
ENDLESS, SHORT = ({"steps": np.array([steps])} for steps in (2**40, 1))


def test_a_run_past_its_deadline_stops(each_server, name):
    each_server.load(name, looper(), ONE_INSTANCE)
    client = each_server.client("grpc")
    for _ in range(2):
        with pytest.raises(InferenceServerException, match="DEADLINE"):
            client.infer(name, ENDLESS, client_timeout=0.3)
        assert client.infer(name, SHORT, client_timeout=30)["y"] == pytest.approx(np.sin(1))


def test_the_time_limit(server, client, name):
    server.load(name, looper(), ONE_INSTANCE + parameters(time_limit_seconds=1))
    start = time.monotonic()
    with pytest.raises(InferenceServerException, match=r"limit of 1 s \(time_limit_seconds\)"):
        client.infer(name, ENDLESS)
    assert time.monotonic() - start >= 1
    assert client.infer(name, SHORT)["y"] == pytest.approx(np.sin(1))


def test_a_step_of_a_sequence_is_finished(server, name):
    server.load(
        name, looper(), ONE_INSTANCE + "sequence_batching { max_sequence_idle_microseconds: 60000000 }"
    )
    client = server.client("grpc")
    with pytest.raises(InferenceServerException, match="DEADLINE"):
        client.infer(
            name, {"steps": np.array([1_000_000])}, sequence_id=1, sequence_start=True, client_timeout=0.1
        )
    client.infer(name, SHORT, sequence_id=1, sequence_end=True)
    assert server.statistics(name)["execution_count"] == 2
