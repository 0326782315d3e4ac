"""Model parameters, backend flags, and the threads that follow from them."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from onnx.helper import make_node

from harness import graphs
from harness.faulty import inflater, inflating
from harness.graphs import unary, value
from harness.repository import parameters
from harness.server import Server

SHRINKAGE = "memory.enable_memory_arena_shrinkage"
GOOD = {
    "execution_mode": 1,
    "intra_op_thread_count": 2,
    "inter_op_thread_count": 2,
    "enable_mem_arena": "OFF",
    "enable_mem_pattern": "False",
    SHRINKAGE: "cpu:0",
    "session.use_device_allocator_for_initializers": 1,
    "cudnn_conv_algo_search": 1,
    "gpu_mem_limit": 2**33,
    "arena_extend_strategy": 1,
    "do_copy_in_default_stream": "on",
    "rewriting": " off ",
    "batching": "true",
}


@pytest.mark.parametrize("key", GOOD)
def test_every_parameter(server, name, load_error, key):
    assert f"parameter '{key}' must be" in load_error(unary("Neg", [1]), parameters(**{key: "9x"}))
    server.load(name, unary("Neg", [1]), parameters(**{key: GOOD[key]}))
    assert server.http.infer(name, {"x": np.float32([1])})["y"] == -1
    assert f"'{key}' is unknown" not in server.log()


def test_an_unknown_parameter_is_logged_with_the_nearest(server, name):
    server.load(name, unary("Neg", [1]), parameters(intra_op_threads=1))
    assert (
        f"{name}: parameter 'intra_op_threads' is unknown; the nearest known one is 'intra_op_thread_count'"
        in server.log()
    )


@pytest.mark.parametrize(("level", "runs_identity"), [(2, True), (-1, False), (1, False), (0, False)])
def test_optimisation_levels(tmp_path, level, runs_identity):
    nodes = [make_node("Identity", ["x"], ["same"]), make_node("Neg", ["same"], ["y"])]
    config = f"optimization {{ graph {{ level: {level} }} }}" + parameters(
        profile_file_prefix=tmp_path / "profile"
    )
    with Server() as server:
        server.load("m", graphs.model(nodes, [value("x", [1])], [value("y", [1])]), config)
        assert server.http.infer("m", {"x": np.float32([1])})["y"] == -1
    [profile] = tmp_path.glob("profile*")
    assert ('"Identity"' in profile.read_text()) == runs_identity


def accelerator(device, name):
    return (
        f'optimization {{ execution_accelerators {{ {device}_execution_accelerator {{ name: "{name}" }} }} }}'
    )


def test_accelerators_on_a_cpu_instance(server, name, load_error):
    assert "cpu_execution_accelerator 'dnnl' is unknown" in load_error(
        unary("Neg", [1]), accelerator("cpu", "dnnl")
    )
    assert "the OpenVINO provider of" in load_error(unary("Neg", [1]), accelerator("cpu", "openvino"))
    server.load(name, unary("Neg", [1]), accelerator("gpu", "tensorrt"))
    assert server.http.infer(name, {"x": np.float32([1])})["y"] == -1


def test_shrinkage_returns_memory_after_a_burst():
    growth = {}
    with Server() as server:
        for name, config in {"shrunk": parameters(**{SHRINKAGE: "cpu:0"}), "kept": ""}.items():
            server.load(name, inflater(), config)
            before = server.status("VmRSS")
            for size in (1, 50_000_000, 1):
                server.http.infer(name, inflating(size))
            growth[name] = (server.status("VmRSS") - before) / 1024
    assert growth["kept"] > 150 and growth["shrunk"] < 20


def threads_added_by_a_model(flags, config, launcher=()):
    """Beyond its one instance's own thread."""
    config += "instance_group { count: 1 kind: KIND_CPU }"
    with Server(flags=[f"--backend-config=rustops,{flag}" for flag in flags], launcher=launcher) as server:
        server.load("first", unary("Neg", [1]), config)
        time.sleep(0.2)
        before = server.status("Threads")
        server.load("second", unary("Neg", [1]), config)
        time.sleep(0.2)
        return server.status("Threads") - before - 1, server.log()


@pytest.mark.parametrize(
    ("flags", "config", "added"),
    [
        (["intra_op_thread_count=5"], "", 0),
        ([], parameters(intra_op_thread_count=4), 3),
        (["enable-global-threadpool=true"], parameters(intra_op_thread_count=4), 0),
        (["enable-global-threadpool=false"], parameters(intra_op_thread_count=3), 2),
    ],
    ids=["shared", "own", "forced_shared", "never_shared"],
)
def test_thread_pools(flags, config, added):
    # gRPC starts and ends threads of its own now and then, which spoils a count.
    assert added in (threads_added_by_a_model(flags, config)[0] for _ in range(3))


def test_threads_fit_the_affinity_mask():
    added, log = threads_added_by_a_model([], "", ["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    assert added == 0
    assert "with 1 shared threads" in log


def test_an_idle_model_does_not_spin():
    def ticks():
        return sum(map(int, Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]))

    product = graphs.model(
        [make_node("MatMul", ["x", "x"], ["y"])], [value("x", [300, 300])], [value("y", [300, 300])]
    )
    with Server(flags=["--backend-config=rustops,intra_op_thread_count=4"]) as server:
        for name, config in {"shared": "", "own": parameters(intra_op_thread_count=4)}.items():
            server.http.infer(server.load(name, product, config), {"x": np.ones((300, 300), np.float32)})
        time.sleep(0.3)  # The shared pool waits a moment for a next node.
        before = ticks()
        time.sleep(1)
        assert ticks() - before <= 3


def test_a_bad_flag_fails_the_load():
    flags = ["--backend-config=rustops,enable-global-threadpool=maybe"]
    with (
        Server(flags=flags) as server,
        pytest.raises(Exception, match="flag 'enable-global-threadpool' must be"),
    ):
        server.load("m", unary("Neg", [1]))
