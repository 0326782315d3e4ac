"""All that Triton takes gets through the shield, and what would crash it does not."""

import gzip
import json
import random
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import grpc
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.grpc import InferenceServerClient, service_pb2
from tritonclient.utils import InferenceServerException

from harness.faulty import looper
from harness.server import Server
from soak.impatient import http_request

INFER = "/v2/models/negate/infer"
TWO = {"x": np.float32([1, -2])}
JSON = json.dumps({"inputs": [{"name": "x", "shape": [2], "datatype": "FP32", "data": [1, -2]}]}).encode()


def ask(server, path, body=None, headers=()):
    with closing(HTTPConnection("127.0.0.1", server.ports["http"], timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def connect(server):
    return socket.create_connection(("127.0.0.1", server.ports["http"]), timeout=30)


def call(server, method, message, **options):
    with grpc.insecure_channel(f"127.0.0.1:{server.ports['grpc']}") as channel:
        return channel.unary_unary(method)(message, timeout=30, **options)


def assert_serves(server):
    assert server.client("grpc").infer("negate", TWO)["y"].tolist() == [-1, 2]
    assert json.loads(ask(server, INFER, JSON)[1])["outputs"][0]["data"] == [-1, 2]


def test_http_answers_are_tritons_own(shielded):
    requests = [
        *(
            (path,)
            for path in ["/v2", "/v2/health/live", "/v2/models/negate/config", "/v2/logging", "/absent"]
        ),
        (INFER,),
        (INFER, JSON),
        (INFER, b""),
        (INFER, JSON[:-5]),
        (INFER, JSON, {"Content-Encoding": "br"}),
        (INFER, JSON, {"Inference-Header-Content-Length": "9999"}),
        (INFER, TWO["x"].tobytes(), {"Inference-Header-Content-Length": "0"}),
        ("/v2/models/absent/infer", JSON),
        ("/v2/models/negate/generate", b'{"x": [1, 2]}'),
        ("/v2/models/negate/generate_stream", b'{"x": [1, 2]}'),
        ("/v2/systemsharedmemory/status",),
    ]
    with Server(shielded.repository) as direct:
        for request in requests:
            assert ask(shielded, *request) == ask(direct, *request), request


def test_grpc_errors_keep_their_status(shielded):
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*unknown model"):
        shielded.client("grpc").infer("absent", TWO)
    with pytest.raises(grpc.RpcError) as refusal:
        call(shielded, "/absent.Service/Method", b"")
    assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
    assert call(shielded, "/grpc.health.v1.Health/Check", b"") == b"\x08\x01"


def test_a_very_long_error_arrives_whole(shielded):
    client = InferenceServerClient(
        f"127.0.0.1:{shielded.ports['grpc']}", channel_args=[("grpc.max_metadata_size", 1 << 20)]
    )
    with pytest.raises(InferenceServerException, match=r"unknown model: 'm{100000}'"):
        client.infer("m" * 100_000, [])


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_large_and_compressed_tensors(shielded, protocol, algorithm):
    # Their bytes hold every bracket and quotation mark.
    x = np.tile(np.frombuffer(b'[[[[{{{{"["[', np.float32), 1_000_000)
    keys = ["request_", "response_"] if protocol == "http" else [""]
    options = {f"{key}compression_algorithm": algorithm for key in keys}
    assert_array_equal(shielded.client(protocol).infer("negate", {"x": x}, **options)["y"], -x)


def test_a_stream_answers_every_request_and_survives_an_error(shielded):
    client, answers = shielded.client("grpc"), []
    client.raw.start_stream(lambda result, error: answers.append(error or result.as_numpy("y").size))
    client.raw.async_stream_infer("absent", client.inputs(TWO))
    sizes = [1, 300_000, 2, 2_000_000, 3]
    for size in sizes:
        client.raw.async_stream_infer("negate", client.inputs({"x": np.ones(size, np.float32)}))
    client.raw.stop_stream()
    assert "unknown model" in str(answers[0]) and sorted(answers[1:]) == sorted(sizes)


def test_a_body_in_very_many_chunks(shielded):
    chunks = b"1\r\n \r\n" * 600_000 + b"%x\r\n%s\r\n0\r\n\r\n" % (len(JSON), JSON)
    with connect(shielded) as connection:
        connection.sendall(f"POST {INFER} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n".encode() + chunks)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_a_client_that_asks_before_it_sends_and_one_that_only_stops_sending(shielded):
    with connect(shielded) as connection:
        head = f"POST {INFER} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {len(JSON)}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        connection.sendall(JSON)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("path", [INFER, "/v2/repository/index", "/v2/models/infer", "/v2/logging"])
@pytest.mark.parametrize("pack", [None, gzip.compress])
def test_deep_json_is_refused(shielded, path, pack):
    body = b'{"a\\\\": "\\"]]", "inputs": ' + b"[" * 1_000_000
    # The header hides nothing from the endpoints that ignore it.
    headers = {} if path == INFER else {"Inference-Header-Content-Length": "1"}
    headers |= {"Content-Encoding": "gzip"} if pack else {}
    status, answer = ask(shielded, path, pack(body) if pack else body, headers)
    assert status == 400 and b"nested more than 100 deep" in answer
    assert_serves(shielded)


def test_brackets_in_a_string_are_not_nesting(shielded):
    assert ask(shielded, INFER, b'{"id": "\\"' + b"[" * 500 + b'", ' + JSON[1:])[0] == 200


def test_too_large_a_body_is_refused_before_it_is_sent(shielded):
    with connect(shielded) as connection:
        connection.sendall(f"POST {INFER} HTTP/1.1\r\nContent-Length: {1 << 31}\r\n\r\n".encode())
        assert connection.recv(1000).startswith(b"HTTP/1.1 413")


def test_what_expands_too_far_is_refused_and_takes_no_memory(shielded):
    before, zeros = shielded.status("VmHWM"), bytes(300 << 20)
    status, answer = ask(shielded, INFER, zlib.compress(zeros, 4), {"Content-Encoding": "deflate"})
    assert status == 413 and b"expands past the limit of 256 MiB" in answer
    message = service_pb2.ModelInferRequest(
        model_name="negate", raw_input_contents=[zeros]
    ).SerializeToString()
    with pytest.raises(grpc.RpcError, match="expands past") as refusal:
        call(
            shielded, "/inference.GRPCInferenceService/ModelInfer", message, compression=grpc.Compression.Gzip
        )
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert shielded.status("VmHWM") - before < 20 << 10
    assert ask(shielded, INFER, gzip.compress(JSON)[:-9], {"Content-Encoding": "gzip"})[0] == 400


def test_deadlines_about_as_long_as_an_answer_takes(shielded):
    client = shielded.client("grpc")

    def hurry(seed):
        rng = random.Random(seed)
        for _ in range(1500):
            with suppress(InferenceServerException):
                client.infer("negate", TWO, client_timeout=rng.uniform(0.0002, 0.003))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(hurry, range(6)))
    assert_serves(shielded)


def test_a_burst_of_cancellations_spares_the_connections_other_calls(shielded):
    client, answers = shielded.client("grpc"), []
    client.raw.start_stream(lambda result, error: answers.append(error or result.as_numpy("y").tolist()))
    for _ in range(3000):
        client.raw.async_infer("negate", client.inputs(TWO), lambda result, error: None).cancel()
    client.raw.async_stream_infer("negate", client.inputs(TWO))
    client.raw.stop_stream()
    assert answers == [[-1, 2]]


def time_out(server, name, inputs):
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        server.client("grpc").infer(name, inputs, client_timeout=0.3)


def cancel_a_stream(server, name, inputs):
    client = server.client("grpc")
    client.raw.start_stream(lambda result, error: None)
    client.raw.async_stream_infer(name, client.inputs(inputs))
    time.sleep(0.3)
    client.raw.stop_stream(cancel_requests=True)


def hang_up(server, name, inputs):
    with connect(server) as connection:
        connection.sendall(http_request(server.http, name, inputs))
        time.sleep(0.3)


@pytest.mark.parametrize("leave", [time_out, cancel_a_stream, hang_up])
def test_a_run_that_nobody_waits_for_frees_its_instance(shielded, leave):
    name = shielded.load(leave.__name__, looper(), "instance_group { count: 1 kind: KIND_CPU }")
    leave(shielded, name, {"steps": np.array([2**40])})
    answer = shielded.client("grpc").infer(name, {"steps": np.array([1])}, client_timeout=10)
    assert answer["y"] == pytest.approx(np.sin(1))
