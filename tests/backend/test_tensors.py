"""Every element type and shape, however its bytes arrive."""

import http.client
import json
import time

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from harness import graphs, repository
from harness.graphs import unary, value
from harness.repository import port

NUMBERS = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
]


def post(server, name, tensor, body, cuts=()):
    """Sends one input in HTTP's binary form, in chunks that end at `cuts`. Returns the status and reply."""
    header = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(body)}}]}).encode()

    def chunks():
        yield header
        for start, end in zip((0, *cuts), (*cuts, len(body)), strict=True):
            time.sleep(0.01)
            yield body[start:end]

    connection = http.client.HTTPConnection("127.0.0.1", server.ports["http"], timeout=60)
    connection.request(
        "POST", f"/v2/models/{name}/infer", chunks(), {"Inference-Header-Content-Length": len(header)}
    )
    response = connection.getresponse()
    return response.status, json.load(response)


@pytest.mark.parametrize("dims", [["n", "m"], [None, None]], ids=["batched", "unbatched"])
@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.on_real_gpu
def test_every_number_type(server, name, dtype, dims):
    nodes = [
        make_node("Concat", ["x", "z"], ["y"], axis=1),
        make_node("Cast", ["x"], ["wide"], to=TensorProto.DOUBLE),
    ]
    inputs = [value("x", dims, dtype), value("z", dims, dtype)]
    server.load(
        name,
        graphs.model(nodes, inputs, [value("y", [dims[0], None], dtype), value("wide", dims, np.float64)]),
    )
    x, z = np.random.default_rng(0).integers(0, 100, (2, 3, 5)).astype(dtype)
    for protocol in ("http", "grpc"):
        answer = server.client(protocol).infer(name, {"z": z, "x": x})
        assert_array_equal(answer["y"], np.concatenate([x, z], axis=1), strict=True)
        assert_array_equal(answer["wide"], x.astype(np.float64), strict=True)


@pytest.mark.on_gpu
def test_bfloat16(server, protocol, name):
    server.load(name, unary("Identity", ["n", 3], ml_dtypes.bfloat16))
    x = np.array([[1.5, -2, 2.0**100]], ml_dtypes.bfloat16)
    assert_array_equal(server.client(protocol).infer(name, {"x": x})["y"].astype("f4"), x.astype("f4"))


@pytest.mark.on_gpu
def test_strings_keep_every_byte(each_server, protocol, name):
    each_server.load(name, unary("Identity", ["n", 2], object), repository.full_batches(3))
    requests = [[[b"", "é".encode()]], [[b"a\0b", b"\xff\xfe"], [b"x" * 70_000, b"\0"]]]
    answers = each_server.infer_together(name, [{"x": np.array(rows, object)} for rows in requests], protocol)
    assert [answer["y"].tolist() for answer in answers] == requests


@pytest.mark.on_gpu
def test_malformed_strings_are_refused(server, name):
    server.load(name, unary("Identity", ["n", 2], object))
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1, 2]}
    for body in (b"\1\0\0\0a\xff\xff\xff\xffb", b"\1\0\0\0a", b"\0" * 12):
        assert post(server, name, tensor, body)[0] == 400
    assert post(server, name, tensor, b"\1\0\0\0a\2\0\0\0bc")[1]["outputs"][0]["data"] == ["a", "bc"]


@pytest.mark.on_real_gpu
def test_bytes_split_inside_elements(server, name):
    server.load(name, unary("Neg", ["n", "m"], np.float64))
    x = np.arange(5000.0)
    status, reply = post(
        server, name, {"name": "x", "datatype": "FP64", "shape": [1, 5000]}, x.tobytes(), (3, 4101, 20_007)
    )
    assert status == 200
    assert_array_equal(reply["outputs"][0]["data"], -x)


@pytest.mark.on_real_gpu
def test_reshape(server, protocol, name):
    config = "max_batch_size: 4" + port("input", "x", "FP32", [6], "reshape { shape: [2, 3] }")
    server.load(
        name,
        unary("Neg", ["n", 2, 3]),
        config + port("output", "y", "FP32", [3, 1, 2], "reshape { shape: [2, 3] }"),
    )
    x = np.arange(12, dtype=np.float32).reshape(2, 6)
    assert_array_equal(
        server.client(protocol).infer(name, {"x": x})["y"], -x.reshape(2, 3, 1, 2), strict=True
    )


@pytest.mark.on_real_gpu
def test_one_value_a_row(server, protocol, name):
    server.load(name, unary("Neg", ["n"]))
    assert server.client(protocol).infer(name, {"x": np.float32([[1], [2]])})["y"].tolist() == [[-1], [-2]]


@pytest.mark.parametrize("dims", [None, [1, 1]], ids=["completed", "configured"])
@pytest.mark.on_real_gpu
def test_rank_0(server, protocol, name, dims):
    server.load(
        name,
        unary("Neg", []),
        port("input", "x", "FP32", dims) + port("output", "y", "FP32", dims) if dims else "",
    )
    x = np.full(dims or [1], 2, np.float32)
    assert_array_equal(server.client(protocol).infer(name, {"x": x})["y"], -x, strict=True)


def test_rank_0_cannot_hold_two(load_error):
    assert "input 'x' is []" in load_error(
        unary("Neg", []), port("input", "x", "FP32", [2]) + port("output", "y", "FP32", [1])
    )


@pytest.mark.parametrize("dtype", [np.float32, object])
@pytest.mark.on_gpu
def test_empty_and_variable_sizes(each_server, protocol, name, dtype):
    each_server.load(name, unary("Identity", ["n", "m"], dtype))
    for shape in [(2, 0), (1, 3), (3, 0)]:
        x = np.full(shape, b"s" if dtype is object else 1, dtype)
        assert_array_equal(each_server.client(protocol).infer(name, {"x": x})["y"].reshape(shape), x)


@pytest.mark.on_real_gpu
def test_an_optional_input_overrides_its_initializer(server, protocol, name):
    inputs = [value("x", [2]), value("step", [2])]
    model = graphs.model(
        [make_node("Add", ["x", "step"], ["y"])], inputs, [value("y", [2])], {"step": np.float32([1, 1])}
    )
    server.load(
        name, model, port("input", "x", "FP32", [2]) + port("input", "step", "FP32", [2], "optional: true")
    )
    client, x = server.client(protocol), {"x": np.float32([1, 2])}
    assert client.infer(name, x | {"step": np.float32([10, 20])})["y"].tolist() == [11, 22]
    assert client.infer(name, x)["y"].tolist() == [2, 3]


@pytest.mark.on_real_gpu
def test_a_large_tensor(server, protocol, name):
    server.load(name, unary("Neg", ["n", "m"]))
    x = np.arange(2**24, dtype=np.float32).reshape(1, -1)
    assert_array_equal(server.client(protocol).infer(name, {"x": x})["y"], -x)


def test_wrong_requests_name_their_fault(server, protocol, name):
    server.load(name, unary("Neg", ["n", 2]))
    client, good = server.client(protocol), np.ones((1, 2), np.float32)
    for inputs, outputs, part in [
        ({"x": good}, ["nope"], "nope"),
        ({"x": good[0]}, [], "'x'"),
        ({"x": np.ones((5, 2), np.float32)}, [], "batch-size"),
        ({"x": good.astype(np.int32)}, [], "INT32"),
    ]:
        with pytest.raises(InferenceServerException, match=part):
            client.infer(name, inputs, outputs)


@pytest.mark.on_real_gpu
def test_repeated_shapes_with_misleading_names(each_server, protocol, name):
    """The second request of each shape is written straight into the response."""
    node = make_node("Transpose", ["x"], ["y"], perm=[0, 2, 1])
    each_server.load(name, graphs.model([node], [value("x", ["n", "h", "w"])], [value("y", ["n", "h", "h"])]))
    rng = np.random.default_rng(0)
    for shape in [(1, 40, 50), (1, 50, 40), (2, 40, 50)] * 5:
        x = rng.random(shape, np.float32)
        assert_array_equal(each_server.client(protocol).infer(name, {"x": x})["y"], x.transpose(0, 2, 1))


@pytest.mark.on_real_gpu
def test_an_output_whose_size_depends_on_the_data(server, name):
    server.load(
        name,
        graphs.model(
            [make_node("NonZero", ["x"], ["y"])], [value("x", [4000])], [value("y", [1, "k"], np.int64)]
        ),
    )
    for count in (3000, 3000, 3000, 2000, 2000, 3500):
        x = (np.arange(4000) < count).astype(np.float32)
        assert_array_equal(server.http.infer(name, {"x": x})["y"], [np.arange(count)])
