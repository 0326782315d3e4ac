"""Deformable convolution through a real Triton, held to ORT's standard DeformConv."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from harness import graphs, repository, sessions
from harness.deform_conv import CONSTANTS, Layer
from harness.gpu_stack import GpuServer

pytestmark = pytest.mark.on_gpu

SMALL = Layer(5, 7, (9, 11))
LAYERS = {
    "odd_channels": SMALL,
    "groups_with_deform_groups": Layer(24, 12, (8, 9), groups=4, deform_groups=3, images=3),
    "depthwise": Layer(19, 19, (7, 7), groups=19, images=2),
    "uneven": Layer(6, 4, (13, 17), kernel=(3, 5), stride=(2, 1), padding=(0, 3), dilation=(1, 2)),
    "many_tiles": Layer(40, 130, (31, 45), images=2),
}


def expected(layer, tensors):
    return sessions.run(layer.standard(tensors), graphs.feed(tensors, CONSTANTS))["output"]


def served(server, name, model, tensors, protocol="http", constants=CONSTANTS):
    return server.client(protocol).infer(server.load(name, model), graphs.feed(tensors, constants))["output"]


@pytest.mark.parametrize("label", LAYERS)
def test_matches_the_standard_op(each_server, protocol, name, label):
    layer = LAYERS[label]
    tensors = layer.tensors()
    assert_allclose(
        served(each_server, name, layer.exported(tensors), tensors, protocol),
        expected(layer, tensors),
        atol=2e-5,
    )


def test_a_bias_with_an_empty_name(each_server, protocol, name):
    tensors = SMALL.tensors()
    tensors["bias"][:] = 0
    model = SMALL.exported(tensors)
    model.graph.node[0].input[4] = ""
    assert_allclose(served(each_server, name, model, tensors, protocol), expected(SMALL, tensors), atol=2e-5)


@pytest.mark.parametrize(
    ("domain", "op"),
    [
        ("mmcv", "MMCVModulatedDeformConv2d"),
        ("", "MMCVModulatedDeformConv2d"),
        ("trt.plugins", "ModulatedDeformConv2d"),
    ],
)
def test_every_domain_and_name(each_server, name, domain, op):
    tensors = SMALL.tensors()
    model = SMALL.exported(tensors, op, domain=domain)
    assert_allclose(served(each_server, name, model, tensors), expected(SMALL, tensors), atol=2e-5)


def test_version_1(each_server, name):
    layer = LAYERS["uneven"]
    tensors = {key: array for key, array in layer.tensors().items() if key not in ("mask", "bias")}
    model = layer.exported(tensors, "MMCVDeformConv2d", padding=[0, 0, 3, 3])
    assert_allclose(served(each_server, name, model, tensors), expected(layer, tensors), atol=2e-5)


def test_half_precision(each_server, name):
    halves = {key: array.astype(np.float16) for key, array in SMALL.tensors().items()}
    exact = expected(SMALL, {key: array.astype(np.float32) for key, array in halves.items()})
    output = served(each_server, name, SMALL.exported(halves), halves)
    assert output.dtype == np.float16
    # CUDA also rounds the samples, which tensor cores take as f16.
    samples = 2**-11 if isinstance(each_server, GpuServer) else 0
    assert_allclose(output, exact, atol=2e-5 + samples, rtol=2**-11)


def test_weights_that_come_with_each_request(server, name):
    server.load(name, SMALL.exported(SMALL.tensors(), constants=[]))
    for seed in (1, 2):
        tensors = SMALL.tensors(seed)
        assert_allclose(server.http.infer(name, tensors)["output"], expected(SMALL, tensors), atol=2e-5)


def test_concurrent_requests_share_a_batch(server, protocol, name):
    weights = {key: SMALL.tensors()[key] for key in CONSTANTS}
    server.load(name, SMALL.exported(SMALL.tensors()), repository.full_batches(4))
    cases = [SMALL.tensors(seed) | weights for seed in range(4)]
    answers = server.infer_together(name, [graphs.feed(case, CONSTANTS) for case in cases], protocol)
    for case, answer in zip(cases, answers, strict=True):
        assert_allclose(answer["output"], expected(SMALL, case), atol=2e-5)
    assert server.statistics(name)["execution_count"] == 1


def test_mismatched_shapes_name_the_node(each_server, protocol, name):
    tensors = SMALL.tensors()
    good = graphs.feed(tensors, CONSTANTS)
    each_server.load(name, SMALL.exported(tensors))
    [refusal] = each_server.infer_together(name, [good | {"offset": good["offset"][:, :, 1:]}], protocol)
    assert "node 'node': offset [1, 18, 8, 11] does not fit input [1, 5, 9, 11]" in refusal.message()
    assert refusal.status() in ("400", "StatusCode.INVALID_ARGUMENT")
    assert_allclose(each_server.http.infer(name, good)["output"], expected(SMALL, tensors), atol=2e-5)


def test_a_bad_attribute_fails_the_load(load_error):
    assert "node 'node': attribute 'stride'" in load_error(SMALL.exported(SMALL.tensors(), stride=[0, 1]))


# The simulator would take most of a minute.
@pytest.mark.on_real_gpu
def test_four_instances_share_a_session_with_different_shapes_at_once(server, name):
    weights = {key: SMALL.tensors()[key] for key in CONSTANTS}
    server.load(name, SMALL.exported(SMALL.tensors()), "instance_group { count: 4 kind: KIND_CPU }")
    layers = [Layer(5, 7, (6 + 5 * index, 60 - 3 * index), images=1 + index % 3) for index in range(8)]
    cases = [(layer.tensors(seed) | weights, layer) for seed, layer in enumerate(layers)]
    cases = [(graphs.feed(tensors, CONSTANTS), expected(layer, tensors)) for tensors, layer in cases]

    def worst_error(client):
        order = np.random.default_rng(next(seeds)).integers(len(cases), size=60)
        return max(np.abs(client.infer(name, cases[i][0])["output"] - cases[i][1]).max() for i in order)

    seeds = iter(range(8))
    assert max(server.together([worst_error] * 8)) < 2e-5
