"""What only GPU instances have: several devices, CUDA shared memory, kernels' faults and pinned memory."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from harness import cuda_memory, paths, recorded, repository, sampling
from harness.gpu_stack import SimulatedServer
from harness.gpu_trace import GRAPHS, ONE_GPU, measure
from harness.graphs import parse
from harness.picking import ONE_INSTANCE, PICKER, WIDTH, on_the_simulator, picked, picking
from harness.repository import full_batches, parameters, port
from harness.server import Server

pytestmark = pytest.mark.gpu

RECORDINGS = recorded.load(paths.ORACLES / "detection.npz") | recorded.load(paths.ORACLES / "tensor.npz")
SAMPLINGS = sampling.recorded_nodes()


@pytest.fixture
def server(gpu_server):
    return gpu_server


def assert_serves(server, name, model, inputs, expected, tolerance):
    answer = server.http.infer(server.load(name, model, ONE_INSTANCE), inputs)
    for output, array in expected.items():
        allowed = tolerance if array.dtype.kind == "f" else 0
        assert_allclose(answer[output], array, rtol=allowed, atol=allowed, strict=True)


@pytest.mark.parametrize("key", RECORDINGS)
def test_detection_and_tensor_ops_agree_with_their_oracles(each_gpu_server, name, key):
    case = RECORDINGS[key]
    assert_serves(each_gpu_server, name, case.model(), case.feed(), case.expected(), 2e-6)


@pytest.mark.parametrize(("node", "expected"), SAMPLINGS, ids=[node.op for node, _ in SAMPLINGS])
def test_sampling_ops_agree_with_their_oracles(each_gpu_server, name, node, expected):
    assert_serves(each_gpu_server, name, node.model(), node.inputs, {"output": expected}, 1e-5)


@on_the_simulator
def test_the_one_line_config_uses_every_gpu(each_gpu_server, name):
    Server.load(each_gpu_server, name, PICKER)
    [group] = each_gpu_server.config(name)["instance_group"]
    assert (group["kind"], group["gpus"]) == ("KIND_GPU", [0, 1])
    requests = [picking(seed, 1 + seed % 4) for seed in range(24)]
    for request, answer in zip(requests, each_gpu_server.infer_together(name, requests), strict=True):
        assert_array_equal(answer["y"], picked(request))


@on_the_simulator
def test_our_kernel_runs_on_the_gpu_and_nothing_else_does(each_gpu_server, name):
    each_gpu_server.load(name, PICKER)
    each_gpu_server.take_trace()
    each_gpu_server.http.infer(name, picking(0))
    work = [event for event in each_gpu_server.take_trace().operations if not event.startswith("copy")]
    assert work == ["launch indexing_gather"]


def test_instances_on_each_gpu_work_at_once(each_gpu_server, name):
    group = f"instance_group {{ count: 2 kind: KIND_GPU gpus: {each_gpu_server.gpus} }}"
    each_gpu_server.load(name, PICKER, group)

    def ask(client, number):
        for turn in range(12):
            inputs = picking([number, turn], 1 + (number + turn) % 4)
            assert_array_equal(client.infer(name, inputs)["y"], picked(inputs))

    assert each_gpu_server.together([partial(ask, number=number) for number in range(6)]) == [None] * 6


def test_requests_of_several_rows_share_a_run(each_gpu_server, protocol, name):
    each_gpu_server.load(name, PICKER, full_batches(6))
    for turn in range(3):
        requests = [picking([turn, rows], rows) for rows in (1, 2, 3)]
        for request, answer in zip(
            requests, each_gpu_server.infer_together(name, requests, protocol), strict=True
        ):
            assert_array_equal(answer["y"], picked(request))
    assert each_gpu_server.statistics(name)["execution_count"] == 3


@pytest.mark.parametrize("stacking", ["on", "off"])
def test_a_kernels_fault_fails_only_its_request(each_gpu_server, name, stacking):
    each_gpu_server.load(name, PICKER, full_batches(3) + parameters(stacking=stacking))
    for culprit in range(3):
        requests = [picking(seed) for seed in range(3)]
        requests[culprit]["index"][0, 5] = WIDTH
        answers = each_gpu_server.infer_together(name, requests)
        requests.pop(culprit)
        assert f"index {WIDTH} is out of range" in answers.pop(culprit).message()
        for request, answer in zip(requests, answers, strict=True):
            assert_array_equal(answer["y"], picked(request))


def infer_in_region(client, name, region, inputs, source, target, room=None):
    """Only x and y are in the region."""
    x = inputs["x"]
    region.put(x, source)
    shared = client.api.InferInput("x", x.shape, np_to_triton_dtype(x.dtype))
    output = client.api.InferRequestedOutput("y")
    shared.set_shared_memory(region.name, x.nbytes, source)
    output.set_shared_memory(region.name, room or x.nbytes, target)
    client.raw.infer(name, [shared, *client.inputs({"index": inputs["index"]})], outputs=[output])
    return region.get(x, target)


@pytest.mark.parametrize(
    ("source", "target"),
    [(0, 16384), (1, 16387), (0, 0), (0, 512)],
    ids=["aligned", "misaligned", "same", "overlapping"],
)
@pytest.mark.parametrize("instance", ["same_gpu", pytest.param("other_gpu", marks=on_the_simulator), "cpu"])
def test_cuda_shared_memory(server, client, name, instance, source, target):
    gpu = server.gpus[0 if instance == "other_gpu" else -1]
    (Server.load if instance == "cpu" else type(server).load)(server, name, PICKER, ONE_INSTANCE)
    with cuda_memory.registered(client, name, gpu, 32768) as region:
        for seed in range(5):
            inputs = picking(seed, 2)
            assert_array_equal(infer_in_region(client, name, region, inputs, source, target), picked(inputs))
        with pytest.raises(InferenceServerException, match="shared memory size"):
            infer_in_region(client, name, region, inputs, source, target, room=100)


@pytest.mark.parametrize("stacking", ["on", "off"])
def test_one_batch_from_the_host_and_from_each_gpu(each_gpu_server, name, stacking):
    server = each_gpu_server
    server.load(name, PICKER, full_batches(6) + parameters(stacking=stacking))
    requests = [picking(rows, rows) for rows in (1, 2, 3)]
    with ExitStack() as stack:
        calls = [lambda client: client.infer(name, requests[0])["y"]]
        for request, gpu in zip(requests[1:], (server.gpus[0], server.gpus[-1]), strict=True):
            region = stack.enter_context(
                cuda_memory.registered(server.http, f"{name}_{len(calls)}", gpu, 32768)
            )
            calls.append(
                partial(infer_in_region, name=name, region=region, inputs=request, source=0, target=512)
            )
        for request, answer in zip(requests, server.together(calls), strict=True):
            assert_array_equal(answer, picked(request))


def test_a_neighbours_fault_spares_an_input_that_shares_its_outputs_memory(server, name):
    server.load(name, PICKER, full_batches(2))
    good, bad = picking(0), picking(1)
    bad["index"][0, 5] = WIDTH
    with cuda_memory.registered(server.http, name, server.gpus[-1], 32768) as region:
        in_place = partial(infer_in_region, name=name, region=region, inputs=good, source=0, target=0)
        answer, refusal = server.together([in_place, lambda client: client.infer(name, bad)])
    assert "out of range" in refusal.message()
    assert_array_equal(answer, picked(good))


def test_an_ensemble_hands_tensors_from_gpu_to_gpu(server, client, name):
    steps = ""
    for gpu, source, result in [(server.gpus[0], "x", "between"), (server.gpus[-1], "between", "y")]:
        step = server.load(f"{name}_{result}", PICKER, f"instance_group {{ kind: KIND_GPU gpus: [{gpu}] }}")
        steps += f"""step {{ model_name: "{step}" model_version: -1
            input_map {{ key: "x" value: "{source}" }} input_map {{ key: "index" value: "index" }}
            output_map {{ key: "y" value: "{result}" }} }}"""
    config = (
        "max_batch_size: 4" + port("input", "x", "FP32", [WIDTH]) + port("input", "index", "INT64", [WIDTH])
    )
    config += port("output", "y", "FP32", [WIDTH]) + f"ensemble_scheduling {{ {steps} }}"
    repository.add(server.repository, name, None, config, 'platform: "ensemble"\n')
    client.raw.load_model(name)
    for seed in range(5):
        inputs = picking(seed, 2)
        assert_array_equal(client.infer(name, inputs)["y"], picked(inputs | {"x": picked(inputs)}))


def test_the_cache_holds_what_the_gpu_answered(server, client, name):
    server.load(name, PICKER, "response_cache { enable: true }")
    for seed in (0, 1, 2, 3, 2, 3):
        assert_array_equal(client.infer(name, picking(seed))["y"], picked(picking(seed)))
    assert server.statistics(name)["inference_stats"]["cache_hit"]["count"] == 2


@pytest.mark.parametrize(
    "extra", ["", "use_same_buffer_for_input_output: true"], ids=["two_buffers", "one_buffer"]
)
def test_a_sequences_state_is_carried_on_the_gpu(server, name, extra):
    """The state starts as the numbers from 0, and each step shuffles it."""
    folder = repository.add(server.repository, name, None).with_name("initial_state")
    folder.mkdir()
    start = np.arange(WIDTH, dtype=np.float32)[None]
    start.tofile(folder / "start")
    tensor = f"data_type: TYPE_FP32 dims: [{WIDTH}]"
    config = f"""max_batch_size: 4 {ONE_INSTANCE} {port("output", "y", "FP32", [WIDTH])}
        sequence_batching {{ max_sequence_idle_microseconds: 60000000 direct {{}}
            state {{ input_name: "x" output_name: "y" {tensor} {extra}
                initial_state {{ name: "start" {tensor} data_file: "start" }} }} }}"""
    server.load(name, PICKER, config)

    def play(client, sequence):
        state = start
        for step in range(4):
            index = picking([sequence, step])["index"]
            state = picked({"x": state, "index": index})
            flags = {"sequence_id": sequence, "sequence_start": step == 0, "sequence_end": step == 3}
            assert_array_equal(client.infer(name, {"index": index}, **flags)["y"], state)

    assert server.together([partial(play, sequence=sequence) for sequence in range(1, 4)]) == [None] * 3


@on_the_simulator
def test_pinned_memory_does_not_grow(each_gpu_server, name):
    """ORT pins a table for each Concat of over 32 parts. Were they kept, they would outgrow its arena."""
    joins = 32
    nodes = " ".join(f"v{step + 1} = Concat<axis=1>(v{step}{', x' * 32})" for step in range(joins))
    model = parse(f"(float[1,3] v0, float[1,2] x) => (float[1,?] v{joins}) {{ {nodes} }}")
    each_gpu_server.load(name, model, ONE_GPU)
    inputs = {"v0": np.ones((1, 3), np.float32), "x": np.ones((1, 2), np.float32)}
    steady = measure(each_gpu_server, name, inputs)
    assert steady.request.operations.count("copy pinned to device") >= joins
    assert steady.pinned_growth == 0


def test_tensors_larger_than_the_pinned_ring(server, client, name):
    server.load(name, parse("(uint8[n] x) => (uint8[n] y) { y = Identity(x) }"), parameters(batching="off"))
    for size in [(2 << 20) - 1, (2 << 20) + 1, (35 << 20) + 3, 1]:
        x = np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)
        assert np.array_equal(client.infer(name, {"x": x})["y"], x)


@on_the_simulator
@pytest.mark.parametrize("off", ["", "input", "output"])
def test_inputs_and_outputs_go_through_pinned_memory_unless_told_not_to(server, name, off):
    switch = f"optimization {{ {off}_pinned_memory {{ enable: false }} }}" if off else ""
    server.load(name, PICKER, ONE_INSTANCE + switch)
    server.take_trace()
    assert_array_equal(server.http.infer(name, picking(0))["y"], picked(picking(0)))
    source, target = ("pageable" if side == off else "pinned" for side in ("input", "output"))
    copies = {event for event in server.take_trace().operations if event.startswith("copy")}
    assert copies == {f"copy {source} to device", f"copy device to {target}"}


@on_the_simulator
def test_a_sliced_gpu_serves_without_memory_pools(name):
    """The self-check at load, and each run, need workspace."""
    model = parse(
        "(float[1,1,1,2] x, float[1,2,1,2] offset) => (float[1,1,1,2] y)"
        " { y = mmcv.MMCVDeformConv2d(x, offset, weight) }",
        '"" : 16, "mmcv" : 1',
        weight=np.full((1, 1, 1, 1), 2, np.float32),
    )
    half_a_pixel_right = np.float32([[[[0, 0]], [[0.5, 0.5]]]])
    sliced = SimulatedServer()
    sliced.environment["SIMULATOR_NO_POOLS"] = "1"
    with sliced:
        for suffix, config in [("plain", ""), ("graphs", GRAPHS)]:
            loaded = sliced.load(f"{name}_{suffix}", model, ONE_GPU + config + parameters(rewriting="off"))
            for left in range(5):
                sliced.take_trace()
                inputs = {"x": np.float32([[[[left, 8]]]]), "offset": half_a_pixel_right}
                assert_array_equal(sliced.http.infer(loaded, inputs)["y"], [[[[left + 8, 8]]]])
            assert "wait cuMemFree_v2" not in sliced.take_trace().waits


# cudnnBackendHeurMode_t, for ONNX Runtime's HEURISTIC and EXHAUSTIVE.
BRIEF, THOROUGH = "search 3", "search 1"


@on_the_simulator
@pytest.mark.parametrize(
    ("dims", "last", "config", "search"),
    [
        ("1,1,4,4", "Relu(c)", "", THOROUGH),
        ("1,1,h,w", "Relu(c)", "", BRIEF),
        ("n,1,4,4", "Relu(c)", "", BRIEF),
        ("1,1,4,4", "Compress<axis=0>(c, keep)", "", BRIEF),
        ("1,1,h,w", "Relu(c)", parameters(cudnn_conv_algo_search=0), THOROUGH),
    ],
    ids=["fixed", "sizes", "batches", "data", "asked_for"],
)
def test_cudnn_searches_thoroughly_only_where_sizes_are_fixed(
    each_gpu_server, name, dims, last, config, search
):
    ports = f"(float[{dims}] x) => (float[{dims}] y)"
    model = parse(f"{ports} {{ c = Conv(x, k) y = {last} }}", k=np.ones((1, 1, 1, 1), "f4"), keep=[True])
    each_gpu_server.load(name, model, ONE_GPU + config + parameters(rewriting="off"))
    with each_gpu_server.only_counting():
        each_gpu_server.http.infer(name, {"x": np.ones((1, 1, 4, 4), np.float32)})
    assert {event for event in each_gpu_server.take_trace().events if event.startswith("search")} == {search}
