"""What a request can inflate is refused by name, and the server carries on."""

from contextlib import closing

import numpy as np
import pytest
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from harness import graphs, paths, sampling
from harness.faulty import inflater, inflating
from harness.graphs import unary, value
from harness.server import Server

FLOATS_IN_A_MIB = 1 << 18


def refusal(client, *request):
    with pytest.raises(InferenceServerException) as refused:
        client.infer(*request)
    return refused.value.message()


@pytest.fixture(scope="module", params=["newest", "oldest"])
def limited(request):
    flags = [
        "memory-limit-mib=256",
        *([f"onnxruntime-library={paths.OLDEST_ORT}"] * (request.param == "oldest")),
    ]
    with Server(flags=[f"--backend-config=rustops,{flag}" for flag in flags]) as server:
        yield server


def test_the_default_limit_refuses_what_the_machine_could_not_hold(each_server, name):
    each_server.load(name, inflater())
    for count in (1 << 40, 1 << 58):
        assert "CPU models share a limit of" in refusal(each_server.http, name, inflating(count))
    assert each_server.http.infer(name, inflating(5))["y"] == 7


def test_a_tensor_over_the_limit_is_refused(limited, name):
    limited.load(name, inflater())
    message = refusal(limited.http, name, inflating(300 * FLOATS_IN_A_MIB))
    assert "Expand" in message and "out of memory. CPU models share a limit of 256 MiB" in message


def test_ever_larger_requests_pass_up_to_the_limit(limited, name):
    limited.load(name, inflater())
    for size in (100, 120, 140, 220):
        assert limited.http.infer(name, inflating(size * FLOATS_IN_A_MIB))["y"] == 7


def test_models_share_the_limit_and_an_unloaded_one_gives_memory_back():
    with Server(flags=["--backend-config=rustops,memory-limit-mib=256"]) as server:
        names = [server.load(f"m{index}", inflater()) for index in range(4)]
        before = server.status("VmRSS")
        for name in names:
            server.http.infer(name, inflating(200 * FLOATS_IN_A_MIB))
        assert 190 < (server.status("VmHWM") - before) / 1024 < 260
        server.unload(names[0])
        assert (server.status("VmRSS") - before) / 1024 < 20


def test_the_limit_covers_our_ops(limited, name):
    node = sampling.bicubic((1, 1, 1000, 1000), (10.0, 10.0))
    limited.load(name, node.model())
    assert "share a limit of 256 MiB" in refusal(limited.http, name, node.inputs)
    assert limited.http.infer(name, {"input": np.ones((1, 1, 1, 1), np.float32)})["output"].size == 100


def test_the_limit_holds_beside_large_weights(limited, name):
    model = inflater()
    weight = np.ones((4096, 4096), np.float32)
    other = graphs.model(
        [make_node("MatMul", ["x", "w"], ["y"])],
        [value("x", [1, 4096])],
        [value("y", [1, 4096])],
        {"w": weight},
    )
    limited.http.infer(limited.load(name, model), inflating(200 * FLOATS_IN_A_MIB))
    assert (limited.http.infer(limited.load("heavy", other), {"x": weight[:1]})["y"] == 4096).all()
    assert "share a limit of 256 MiB" in refusal(limited.http, name, inflating(300 * FLOATS_IN_A_MIB))
    limited.unload("heavy")


def test_a_response_that_cannot_be_allocated_is_an_error(protocol):
    with Server() as server, closing((client := server.client(protocol)).raw):
        client.infer(server.load("m", inflater(returns_all=True)), inflating(1))
        # Room for the graph's output, but not for the response's copy of it.
        server.cap_memory(server.status("VmData") // 1024 + 800)
        assert 'output "y": out of memory' in refusal(client, "m", inflating(500 * FLOATS_IN_A_MIB))
        assert "out of memory. CPU models" in refusal(client, "m", inflating(900 * FLOATS_IN_A_MIB))
        assert client.infer("m", inflating(2))["y"].tolist() == [7, 7]


@pytest.mark.parametrize(
    ("shape", "dtype", "reason"),
    [
        ([1 << 32, 1 << 32], np.float32, "is too large"),
        ([1 << 31, 1 << 31], np.float32, "is too large"),
        ([1 << 32, 1 << 32], object, "is too large"),
        ([1 << 40, 0], np.float32, "its other axes are over the limit of 2147483647 elements"),
    ],
)
def test_a_huge_shape_with_no_data(server, name, shape, dtype, reason):
    server.load(name, unary("Identity", [None, None], dtype))
    client = server.client("grpc")
    [tensor] = client.inputs({"x": np.zeros((0, 0), dtype)})
    tensor.set_shape(shape)
    with pytest.raises(InferenceServerException, match=reason):
        client.raw.infer(name, [tensor])


@pytest.mark.parametrize("spare", [100, 250, 400])
def test_a_model_that_there_is_no_room_to_load(spare):
    """Its weights take 144 MiB, and loading takes four times that."""
    node, weights = (
        make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4),
        {"w": np.ones((2048, 2048, 3, 3), np.float32)},
    )
    model = graphs.model([node], [value("x", [1, 2048, 8, 8])], [value("y", [1, 2048, 8, 8])], weights)
    with Server() as server:
        server.load("small", inflater())
        server.cap_memory(server.status("VmData") // 1024 + spare)
        with pytest.raises(InferenceServerException, match="out of memory"):
            server.load("large", model)
        assert server.http.infer("small", inflating(2))["y"] == 7
