"""Triton's features that pass through a backend: versions, warm-up, ensembles, the cache, shared memory."""

import os
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import tritonclient.utils.shared_memory as shm
from numpy.testing import assert_array_equal
from onnx.helper import make_node

from harness import graphs, repository
from harness.client import once_unused
from harness.graphs import unary, value
from harness.repository import port

X = {"x": np.float32([[1, -2]])}


def test_versions(server, name):
    second = repository.add(server.repository, name, None).with_name("2")
    second.mkdir()
    onnx.save(unary("Abs", ["n", 2]), second / "model.onnx")
    server.load(name, unary("Neg", ["n", 2]), "version_policy { all {} }")
    answers = [server.http.infer(name, X, model_version=version)["y"].tolist() for version in ("1", "2", "")]
    assert answers == [[[-1, 2]], [[1, 2]], [[1, 2]]]


def test_labels(server, name):
    (repository.add(server.repository, name, None).parent / "labels.txt").write_text("cat\ndog\n")
    server.load(
        name, unary("Neg", ["n", 2]), port("output", "y", "FP32", [2], 'label_filename: "labels.txt"')
    )
    client = server.http
    result = client.raw.infer(
        name, client.inputs(X), outputs=[client.api.InferRequestedOutput("y", class_count=1)]
    )
    assert result.as_numpy("y").item().endswith(b":1:dog")


@pytest.mark.on_real_gpu
def test_reloading_changes_the_instances_and_then_the_file(server, name):
    server.load(name, unary("Neg", ["n", 2]))
    for count in (3, 1):
        server.load(name, None, f"instance_group {{ count: {count} kind: KIND_CPU }}")
        assert server.http.infer(name, X)["y"].tolist() == [[-1, 2]]
    server.load(name, unary("Abs", ["n", 2]))
    assert server.http.infer(name, X)["y"].tolist() == [[1, 2]]
    server.unload(name)
    assert not server.http.raw.is_model_ready(name)


def test_a_failed_load_leaves_the_name_usable(server, name, load_error):
    assert "cannot read" in load_error(None)
    assert "has no dynamic first axis" in load_error(unary("Neg", [1, 2]), "max_batch_size: 3")
    assert server.http.infer(server.load(name, unary("Neg", ["n", 2])), X)["y"].tolist() == [[-1, 2]]


@pytest.mark.parametrize(
    ("dtype", "type_name", "data"), [(np.float32, "FP32", "random"), (object, "STRING", "zero")]
)
@pytest.mark.on_gpu
def test_warm_up(server, name, dtype, type_name, data):
    sample = f'inputs {{ key: "x" value {{ data_type: TYPE_{type_name} dims: [2000] {data}_data: true }} }}'
    config = "max_batch_size: 4" + port("input", "x", type_name, [2000])
    config += "".join(
        f'model_warmup {{ name: "w{rows}" batch_size: {rows} count: 2 {sample} }}' for rows in (1, 3)
    )
    server.load(name, unary("Identity", ["n", 2000], dtype), config)
    x = np.full((1, 2000), b"s" if dtype is object else 2, dtype)
    assert_array_equal(server.http.infer(name, {"x": x})["y"], x)


def test_an_ensemble_with_a_cached_step(server, protocol, name):
    server.load(f"{name}_first", unary("Neg", ["n", 3000]), "response_cache { enable: true }")
    server.load(f"{name}_second", unary("Relu", ["n", 3000]))
    steps = "".join(
        f"""step {{ model_name: "{name}_{step}" model_version: -1
            input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{result}" }} }}"""
        for step, source, result in [("first", "x", "between"), ("second", "between", "y")]
    )
    config = "max_batch_size: 4" + port("input", "x", "FP32", [3000]) + port("output", "y", "FP32", [3000])
    repository.add(
        server.repository, name, None, config + f"ensemble_scheduling {{ {steps} }}", 'platform: "ensemble"\n'
    )
    server.http.raw.load_model(name)
    for seed in (0, 1, 2, 3, 2, 3):
        x = np.random.default_rng(seed).standard_normal((2, 3000), np.float32)
        assert_array_equal(server.client(protocol).infer(name, {"x": x})["y"], np.maximum(-x, 0))
    statistics = server.statistics(f"{name}_first")
    assert (statistics["execution_count"], statistics["inference_stats"]["cache_hit"]["count"]) == (4, 2)


@contextmanager
def shared_region(client, size):
    key = f"/rustops_test_{os.getpid()}"
    region = shm.create_shared_memory_region("region", key, size)
    client.raw.register_system_shared_memory("region", key, size)
    try:
        yield region
    finally:
        once_unused(lambda: client.raw.unregister_system_shared_memory("region"))
        shm.destroy_shared_memory_region(region)


def infer_in_region(client, name, x, source, target, room):
    inputs = [client.api.InferInput("x", x.shape, "FP32").set_shared_memory("region", x.nbytes, source)]
    output = client.api.InferRequestedOutput("y")
    output.set_shared_memory("region", room, target)
    client.raw.infer(name, inputs, outputs=[output])


@pytest.mark.parametrize(
    ("source", "target"),
    [(0, 16384), (1, 16387), (0, 0), (0, 400)],
    ids=["aligned", "misaligned", "same", "overlapping"],
)
@pytest.mark.on_real_gpu
def test_shared_memory(server, protocol, name, source, target):
    node = make_node("Transpose", ["x"], ["y"], perm=[0, 2, 1])
    server.load(name, graphs.model([node], [value("x", ["n", 50, 60])], [value("y", ["n", 60, 50])]))
    client = server.client(protocol)
    with shared_region(client, 32768) as region:
        for seed in range(5):
            x = np.random.default_rng(seed).random((1, 50, 60), np.float32)
            shm.set_shared_memory_region(region, [x], source)
            infer_in_region(client, name, x, source, target, x.nbytes)
            assert_array_equal(
                shm.get_contents_as_numpy(region, np.float32, (1, 60, 50), target).copy(),
                x.transpose(0, 2, 1),
            )
        with pytest.raises(client.api.InferenceServerException, match="shared memory size"):
            infer_in_region(client, name, x, source, target, 100)


@pytest.mark.on_real_gpu
def test_rows_that_run_singly_may_be_written_over_their_input(server, client, name):
    node = make_node("Transpose", ["x"], ["y"], perm=[0, 2, 1])
    model = graphs.model([node], [value("x", ["n", 5, 6])], [value("y", ["n", 6, 5])])
    server.load(name, model, repository.parameters(stacking="off"))
    x = np.random.default_rng(0).random((3, 5, 6), np.float32)
    with shared_region(client, 1024) as region:
        shm.set_shared_memory_region(region, [x], 1)
        infer_in_region(client, name, x, 1, 120, x.nbytes)
        assert_array_equal(
            shm.get_contents_as_numpy(region, np.float32, (3, 6, 5), 120).copy(), x.transpose(0, 2, 1)
        )
