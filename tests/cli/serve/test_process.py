"""To its user, the shield and its Triton are one process, with Triton's flags."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from harness import graphs, paths, repository
from harness.faulty import inflater, inflating
from harness.server import free_port
from harness.shielded import Shielded

RUSTOPS = paths.DIST / "bin/rustops"
TRITONSERVER = paths.TRITON / "bin/tritonserver"
ONE = {"x": np.float32([1])}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def serve(*arguments, tritonserver=TRITONSERVER):
    command = [RUSTOPS, "serve", f"--tritonserver={tritonserver}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_idle_clients_do_not_hold_up_the_exit(number):
    with Shielded() as server, socket.create_connection(("127.0.0.1", server.ports["http"])):
        server.http.infer(server.load("m", graphs.unary("Neg", [1])), ONE)
        idle, unused, used = (server.client("grpc") for _ in range(3))
        idle.infer("m", ONE)
        for client in (unused, used):
            client.raw.start_stream(lambda result, error: None)
        used.raw.async_stream_infer("m", used.inputs(ONE))
        server.process.send_signal(number)
        assert server.process.wait(10) == 0


def test_sigterm_answers_every_request_that_was_accepted(protocol):
    with Shielded() as server:
        server.load("m", inflater(returns_all=True), "instance_group { count: 1 kind: KIND_CPU }")

        def stop(_):
            while server.metric("request_success", "m") + server.metric("pending_request_count", "m") < 11:
                time.sleep(0.002)
            server.process.terminate()

        def ask(client):
            return client.infer("m", inflating(5_000_000))["y"].sum(dtype=float)

        assert server.together([ask] * 12 + [stop], protocol) == [35_000_000] * 12 + [None]
        assert server.process.wait(30) == 0


@pytest.mark.parametrize(
    ("target", "number"), [("shield", signal.SIGKILL), ("shield", signal.SIGHUP), ("triton", signal.SIGKILL)]
)
def test_they_die_together_and_of_the_same_signal(target, number, request):
    # Under nohup, the server would inherit an ignored SIGHUP.
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    with pytest.raises(RuntimeError, match=f"exited with -{number}"), Shielded() as server:
        triton = server.triton_pid()
        os.kill(triton if target == "triton" else server.process.pid, number)
        server.process.wait(10)
    deadline = time.monotonic() + 10
    while is_running(triton) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not is_running(triton)


def test_a_bad_flag_and_a_port_in_use_end_it_with_1(tmp_path):
    assert serve(tmp_path, "--http-port=none").returncode == 1
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = serve(tmp_path, "--allow-metrics=false", "--allow-grpc", "OFF", "--http-po", str(port))
    assert run.returncode == 1 and f"cannot listen on 127.0.0.1:{port}" in run.stderr


@pytest.mark.parametrize(
    ("version", "usage", "is_shielded"),
    [("2.64.0", "", True), ("2.65.0dev", "", False), (None, "", True), (None, "--allow-client-shm", False)],
)
def test_a_fixed_triton_is_run_directly(tmp_path, version, usage, is_shielded):
    (stand_in := tmp_path / "bin/tritonserver").parent.mkdir()
    stand_in.write_text(f'#!/bin/sh\necho "$PPID {usage}"; exit 7\n')
    stand_in.chmod(0o755)
    if version:
        (tmp_path / "TRITON_VERSION").write_text(f"{version}\n")
    run = serve(tmp_path, tritonserver=stand_in)
    assert run.returncode == 7 and (int(run.stdout.split()[0]) != os.getpid()) == is_shielded


def test_a_protocol_that_is_off_has_no_port():
    with Shielded(flags=["--allow-grpc=false"]) as server:
        assert server.http.raw.is_server_live() and not is_listening(server.ports["grpc"])


def test_two_servers_share_a_port():
    flags = [f"--grpc-port={(port := free_port())}", "--reuse-grpc-port=1"]
    with Shielded(flags=flags), Shielded(flags=flags):
        assert tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}").is_server_live()


@pytest.mark.parametrize("name", ["with space?" + "long" * 30, "absent"])
def test_an_awkward_temporary_folder(tmp_path, name):
    if name != "absent":
        (tmp_path / name).mkdir()
    with Shielded(launcher=["env", f"TMPDIR={tmp_path / name}"]) as server:
        assert server.http.raw.is_server_live() and server.client("grpc").raw.is_server_live()


def test_restrictions_compression_and_connection_ages(protocol):
    flags = [
        "--http-restricted-api=inference:key=secret",
        "--grpc-restricted-protocol=inference:key=secret",
        "--grpc-infer-response-compression-level=high",
        *("--grpc-max-connection-age", "100", "--grpc-keepalive-time", "50"),
    ]
    key = {"key" if protocol == "http" else "triton-grpc-protocol-key": "secret"}
    with Shielded(flags=flags) as server, closing((client := server.client(protocol)).raw):
        server.load("m", inflater(returns_all=True))
        with pytest.raises(InferenceServerException, match="restricted"):
            client.infer("m", inflating(1))
        for _ in range(8):
            assert client.infer("m", inflating(100_000), headers=key)["y"].sum() == 700_000
            time.sleep(0.05)


PYTHON_MODEL = """
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        errors = [utils.TritonError(request.parameters()) for request in requests]
        return [utils.InferenceResponse(error=error) for error in errors]
"""


def test_a_python_model_loads_and_gets_the_headers_that_are_forwarded(tmp_path, protocol):
    """It answers with an error, since the wheel's stub cannot return the arrays of numpy 2."""
    repository.add_python(tmp_path, "m", PYTHON_MODEL)
    flags, python = [f"--{protocol}-header-forward-pattern=^TEN"], f"RUSTOPS_PYTHON={sys.executable}"
    with (
        Shielded(tmp_path, flags, launcher=["env", python]) as server,
        pytest.raises(InferenceServerException, match='"tenant":"5"'),
    ):
        server.client(protocol).infer("m", ONE, headers={"tenant": "5"})
