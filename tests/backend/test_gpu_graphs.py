"""CUDA graphs: runs on repeated shapes are replayed, and answer as plain runs do."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tritonclient.utils import InferenceServerException

from harness import sessions
from harness.gpu_stack import REAL_GPU, SimulatedServer
from harness.gpu_trace import GRAPHS, measure
from harness.graphs import parse
from harness.picking import ONE_INSTANCE, OPSETS, PICKER, WIDTH, on_the_simulator, picked, picking
from harness.repository import full_batches, parameters

pytestmark = pytest.mark.gpu

ALONE = ONE_INSTANCE + GRAPHS
# Two plain runs, the second with its capture, come before the first replay.
PLAIN_RUNS = 2
UNBATCHED = parameters(batching="off")


@pytest.fixture
def server(each_gpu_server):
    return each_gpu_server


def assert_replayed(server, count):
    """Since the last call. A real GPU leaves no trace."""
    if isinstance(server, SimulatedServer):
        assert server.take_trace().operations.count("replay cuGraphLaunch") == count


def refusals(server, name):
    return [line for line in server.log().splitlines() if f"{name}: " in line and "CUDA graphs" in line]


def assert_picks(server, name, seed, rows=1):
    inputs = picking(seed, rows)
    assert_array_equal(server.http.infer(name, inputs)["y"], picked(inputs))


def test_new_values_get_new_answers(server, name):
    server.load(name, PICKER, ALONE)
    for seed in range(8):
        assert_picks(server, name, seed)
    assert_replayed(server, 8 - PLAIN_RUNS)
    assert not refusals(server, name)


def test_each_shape_has_a_graph_until_a_new_one_comes(server, name):
    server.load(name, PICKER, ALONE + parameters(stacking="on"))
    seeds = iter(range(100))

    def ask(sizes, replays):
        for rows in sizes:
            assert_picks(server, name, next(seeds), rows)
        assert_replayed(server, replays)

    ask([3, 2, 3, 2, 3, 2], 1)
    ask([2, 3, 3, 2], 4)
    # The first fits in the inputs' buffers, and the second moves them.
    for new in (1, 4):
        ask([new, 2, 3, 2, 3], 0)
        ask([3, 2], 2)


def test_batches_are_replayed(server, name):
    server.load(name, PICKER, full_batches(6) + GRAPHS)
    for turn in range(5):
        requests = [picking([turn, rows], rows) for rows in (1, 2, 3)]
        for request, answer in zip(requests, server.infer_together(name, requests), strict=True):
            assert_array_equal(answer["y"], picked(request))
    assert_replayed(server, 5 - PLAIN_RUNS)


def test_instances_capture_and_replay_at_once(server, name):
    server.load(name, PICKER, f"instance_group {{ count: 2 kind: KIND_GPU gpus: {server.gpus} }}" + GRAPHS)

    def ask(client, number):
        for turn in range(25):
            inputs = picking([number, turn], 1 + number % 2)
            assert_array_equal(client.infer(name, inputs)["y"], picked(inputs))

    assert server.together([partial(ask, number=number) for number in range(6)]) == [None] * 6
    assert not refusals(server, name)
    if isinstance(server, SimulatedServer):
        assert "replay cuGraphLaunch" in server.take_trace().operations


def test_a_fault_fails_its_request_before_during_and_after_the_capture(server, name):
    server.load(name, PICKER, ALONE)
    for seed in range(6):
        inputs = picking(seed)
        if seed in (0, 1, 3, 4):
            inputs["index"][0, 5] = WIDTH + seed
            with pytest.raises(InferenceServerException, match=f"GatherTopk.*index {WIDTH + seed} is out"):
                server.http.infer(name, inputs)
        else:
            assert_picks(server, name, seed)
    assert_replayed(server, 6 - PLAIN_RUNS)


def test_a_fault_in_a_replayed_batch_fails_only_its_request(server, name):
    server.load(name, PICKER, full_batches(3) + GRAPHS)
    for turn in range(8):
        requests = [picking([turn, seed]) for seed in range(3)]
        requests[turn % 3]["index"][0, 5] = WIDTH
        answers = server.infer_together(name, requests)
        requests.pop(turn % 3)
        assert f"index {WIDTH} is out of range" in answers.pop(turn % 3).message()
        for request, answer in zip(requests, answers, strict=True):
            assert_array_equal(answer["y"], picked(request))
        if isinstance(server, SimulatedServer):
            launches = server.take_trace().operations.count("launch indexing_gather")
            assert turn < 4 or launches == 0


def test_workspace_and_library_calls_are_replayed(server, name):
    rng = np.random.default_rng(0)
    ports = "(float[n,4,h,w] x, float[n,18,h,w] offset, float[n,9,h,w] mask) => (float[n,6,h,w] y)"
    constants = {"weight": rng.normal(size=(6, 4, 3, 3)).astype("f4"), "bias": np.ones(6, "f4")}
    node = """mmdeploy.MMCVModulatedDeformConv2d<stride=[1,1], padding=[1,1], dilation=[1,1], groups=1,
        deform_groups=1>(x, offset, mask, weight, bias)"""
    standard = "DeformConv<pads=[1,1,1,1]>(x, weight, offset, bias, mask)"
    oracle = parse(f"{ports} {{ y = {standard} }}", '"" : 19', **constants)
    # Rewriting would add a Transpose, which is ONNX Runtime's kernel.
    config = ALONE + parameters(rewriting="off")
    server.load(name, parse(f"{ports} {{ y = {node} }}", OPSETS, **constants), config)
    for side in [5] * 4 + [9, 5] * 4:
        sizes = {"x": 4, "offset": 18, "mask": 9}
        inputs = {key: rng.normal(size=(1, size, side, side)).astype("f4") for key, size in sizes.items()}
        expected = sessions.run(oracle, inputs)["y"]
        assert_allclose(server.http.infer(name, inputs)["y"], expected, rtol=1e-4, atol=1e-4)
    assert_replayed(server, 6)


def test_what_the_cpu_computes_from_a_shape_reaches_each_graph(server, name):
    """The second node's indices are the sizes of the first's result, less one."""
    nodes = """some = mmdeploy.GatherTopk(x, index) sizes = Shape(some) last = Sub(sizes, one)
        ends = Unsqueeze(last, zero) y = mmdeploy.GatherTopk(some, ends)"""
    ports = f"(float[1,{WIDTH}] x, int64[1,n] index) => (float[1,2] y)"
    server.load(name, parse(f"{ports} {{ {nodes} }}", OPSETS, one=1, zero=[0]), ALONE + UNBATCHED)
    for seed, count in enumerate([9, 5] * 5):
        inputs = picking(seed)
        inputs["index"] = inputs["index"][:, :count]
        assert_array_equal(server.http.infer(name, inputs)["y"], picked(inputs)[:, [0, -1]])
    assert_replayed(server, 5)


def test_empty_requests_do_not_turn_graphs_off(server, name):
    server.load(name, PICKER, ALONE + UNBATCHED)
    for seed, rows in enumerate([0] * 6 + [1] * 4):
        assert_picks(server, name, seed, rows)
    assert_replayed(server, 4 - PLAIN_RUNS)


def test_an_output_may_be_an_input(server, name):
    ports = f"(float[n,{WIDTH}] x, int64[n,{WIDTH}] index) => (float[n,{WIDTH}] y, float[n,{WIDTH}] x)"
    server.load(name, parse(ports + "{ y = mmdeploy.GatherTopk(x, index) }", OPSETS), ALONE)
    for seed in range(5):
        answer = server.http.infer(name, inputs := picking(seed))
        assert_array_equal(answer["y"], picked(inputs))
        assert_array_equal(answer["x"], inputs["x"])


# ONNX Runtime has no CUDA kernel for Celu.
UNCAPTURABLE = {
    "cpu_only": "y = Celu(x)",
    "cpu_first": "bent = Celu(x) y = mmdeploy.GatherTopk(bent, index)",
    "cpu_last": "some = mmdeploy.GatherTopk(x, index) y = Celu(some)",
    "cpu_beside": "y = mmdeploy.GatherTopk(x, index) z = Celu(x)",
}


@pytest.mark.parametrize("case", UNCAPTURABLE)
def test_a_model_with_work_on_the_cpu_answers_and_says_once_why_it_has_no_graphs(server, name, case):
    """Celu leaves positive numbers as they are."""
    nodes = UNCAPTURABLE[case]
    outputs = ", ".join(f"float[n,{WIDTH}] {output}" for output in "yz" if f"{output} =" in nodes)
    ports = f"(float[n,{WIDTH}] x, int64[n,{WIDTH}] index) => ({outputs})"
    server.load(name, parse(f"{ports} {{ {nodes} }}", OPSETS), ALONE)
    for seed in range(8):
        answer = server.http.infer(name, inputs := picking(seed))
        assert_array_equal(answer["y"], picked(inputs) if "GatherTopk" in nodes else inputs["x"])
        assert_array_equal(answer.get("z", inputs["x"]), inputs["x"])
    assert_replayed(server, 0)
    [line] = refusals(server, name)
    assert "its runs cannot be captured" in line
    assert "onnxruntime_src" not in line


def test_sizes_that_depend_on_the_data_are_refused_at_load(server, name):
    model = parse("(float[n] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    server.load(name, model, ALONE + UNBATCHED)
    [line] = refusals(server, name)
    assert "Reshape node" in line
    x = np.arange(12, dtype=np.float32)
    for shape in [(3, 4)] * 4 + [(2, 6)]:
        assert_array_equal(server.http.infer(name, {"x": x, "shape": np.array(shape)})["y"], x.reshape(shape))
    assert refusals(server, name) == [line]


def layers():
    """ONNX Runtime's own kernels: cuDNN's, cuBLAS's, and a Concat that copies a table from pinned memory."""
    rng = np.random.default_rng(0)
    nodes = """a = Conv<pads=[1,1,1,1]>(x, first) b = Relu(a) c = Concat<axis=1>(x, b)
        y = ConvTranspose<strides=[2,2]>(c, second) mean = GlobalAveragePool(y) flat = Flatten(mean)
        z = Gemm(flat, third, bias)"""
    shapes = {"first": (24, 8, 3, 3), "second": (32, 16, 2, 2), "third": (16, 5), "bias": (5,)}
    constants = {key: rng.normal(0, 0.2, shape).astype("f4") for key, shape in shapes.items()}
    return parse(f"(float[n,8,h,w] x) => (float[n,16,?,?] y, float[n,5] z) {{ {nodes} }}", **constants)


@pytest.mark.skipif(REAL_GPU is None, reason="needs a real GPU")
@pytest.mark.parametrize("rewriting", ["on", "off"])
def test_onnxruntimes_kernels_are_replayed_after_they_have_planned_for_other_shapes(server, name, rewriting):
    server.load(name, model := layers(), ALONE + parameters(rewriting=rewriting, stacking="on"))
    for seed, (rows, side) in enumerate([(1, 32), (4, 64), (2, 17)] * 8):
        inputs = {"x": np.random.default_rng(seed).normal(size=(rows, 8, side, side)).astype("f4")}
        answer = server.http.infer(name, inputs)
        for output, expected in sessions.run(model, inputs).items():
            assert_allclose(answer[output], expected, rtol=1e-4, atol=1e-4)
    assert not refusals(server, name)


@on_the_simulator
def test_a_request_is_its_copies_and_one_replay(server, name):
    server.load(name, layers(), ALONE)
    steady = measure(server, name, {"x": np.ones((1, 8, 6, 6), np.float32)}, requests=20)
    copies_out = ["copy device to pinned"] * 2
    assert steady.request.operations == ["copy pinned to device", "replay cuGraphLaunch", *copies_out]
    assert (len(steady.request.waits), steady.pinned_growth) == (1, 0)
