"""`rustops serve`, with a real Triton."""

import shutil
import socket
import subprocess
import time

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import graphs, paths, repository
from harness.client import PROTOCOLS
from harness.launched import Launched

RUSTOPS = paths.DIST / "bin/rustops"
TRITONSERVER = paths.TRITON / "bin/tritonserver"
NEGATE = graphs.model(
    [helper.make_node("Neg", ["x"], ["y"])], [graphs.value("x", [2])], [graphs.value("y", [2])]
)


@pytest.fixture
def models(tmp_path):
    repository.add(tmp_path / "models", "negate", NEGATE)
    onnx.save(NEGATE, tmp_path / "negate.onnx")
    return tmp_path / "models"


def serve(*arguments, tritonserver=TRITONSERVER):
    return Launched(RUSTOPS, "serve", "--tritonserver", tritonserver, *arguments)


def assert_negates(server, name="negate", protocol="http"):
    assert server.client(protocol).infer(name, {"x": np.float32([1, -2])})["y"].tolist() == [-1, 2]


def refusal(*arguments, command=RUSTOPS):
    environment = {"PATH": str(TRITONSERVER.parent)}
    run = subprocess.run(
        [command, "serve", *arguments], capture_output=True, text=True, env=environment, timeout=20
    )
    assert run.returncode == 2
    return run.stderr


def is_listening(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


@pytest.mark.parametrize("source", ["models", "models/negate", "negate.onnx"])
def test_it_serves_on_loopback_only(models, source):
    with serve(models.parent / source) as server:
        for protocol in PROTOCOLS:
            assert_negates(server, protocol=protocol)
        assert not any(is_listening("127.0.0.2", port) for port in server.ports.values())


def test_options_and_triton_flags_are_obeyed(models):
    ours = ["--name=other", f"--onnxruntime={paths.OLDEST_ORT}", "--host=127.0.0.2"]
    with serve(
        models / "negate/1", *ours, "--http-address", "127.0.0.1", "--cache-config=local,size=100000"
    ) as server:
        assert_negates(server, "other")
        assert "using ONNX Runtime 1.19" in server.log()
        assert is_listening("127.0.0.2", server.ports["grpc"])


def test_tritons_own_backends_stay_available(models, tmp_path):
    other = tmp_path / "triton"
    (other / "bin").mkdir(parents=True)
    shutil.copy(TRITONSERVER, other / "bin")
    (other / "lib").symlink_to(paths.DEPS / "triton/nvidia_pytriton.libs")
    # The stock backend's ONNX Runtime is the one that ours prefers, so the log shows whether it was seen.
    (other / "backends/onnxruntime").mkdir(parents=True)
    (other / "backends/onnxruntime/libonnxruntime.so").symlink_to(paths.OLDEST_ORT)
    with serve(models, tritonserver=other / "bin/tritonserver") as server:
        assert_negates(server)
        assert "using ONNX Runtime 1.19" in server.log()


def test_even_a_kill_removes_the_temporary_copy(models, tmp_path):
    server, scratch = serve(tmp_path / "negate.onnx"), tmp_path / "scratch"
    scratch.mkdir()
    server.environment["TMPDIR"] = str(scratch)
    with pytest.raises(RuntimeError, match="exited with -9"), server:
        (copy,) = scratch.glob("*/models/negate")
        server.process.kill()
    deadline = time.monotonic() + 20
    while copy.parents[1].exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not copy.parents[1].exists()
    assert (paths.BACKENDS / "rustops/libtriton_rustops.so").exists()


def test_mistakes_are_named(models, tmp_path):
    assert "absent.onnx" in refusal(tmp_path / "absent.onnx")
    assert f"Did you mean {tmp_path}/negate.onnx" in refusal(tmp_path)
    assert "are for an ONNX file" in refusal(models, "--name=other")
    assert "cannot run absent" in refusal(models, "--tritonserver=absent")
    assert "libtriton_rustops.so is missing" in refusal(models, command=shutil.copy(RUSTOPS, models))
