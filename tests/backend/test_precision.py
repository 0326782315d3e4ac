"""The parameter `precision`, and the flags for it."""

import numpy as np
import onnx
import pytest

from harness import graphs, sessions, tool
from harness.networks import Network
from harness.profiled import HAS_WIDE_VECTORS
from harness.repository import parameters

WIDTH = 32


def network():
    net = Network(WIDTH)
    y = net.conv(net.op("Relu", net.conv("x", 64, kernel=1)), WIDTH, stride=2)
    return net.model([net.op("MatMul", y, net.random(12, 16))])


def image():
    return np.random.default_rng(1).standard_normal((2, WIDTH, 16, 24), np.float32)


def error(server, name, config, x, model=None):
    server.load(name, model := model or network(), config)
    [own], [expected] = server.http.infer(name, {"x": x}).values(), sessions.run(model, {"x": x}).values()
    return np.linalg.norm(own - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("spelling", ["fast", " Fast "])
def test_fast_rounds_more_but_stays_within_a_thousandth(each_server, name, spelling):
    assert 1e-5 < error(each_server, name, parameters(precision=spelling), image()) < 1e-3


@pytest.mark.parametrize(
    "config", ["", parameters(precision="exact"), parameters(precision="fast", rewriting="off")]
)
def test_the_default_is_exact(each_server, name, config):
    assert error(each_server, name, config, image()) < 2e-6


@pytest.mark.parametrize("wild", [np.nan, np.inf, 1e30])
def test_a_wild_value_stays_in_its_own_pixel(cpu_server, name, wild):
    net, x = Network(WIDTH), image()
    cpu_server.load(name, net.model([net.conv("x", 40, kernel=1)]), parameters(precision="fast"))
    [clean] = cpu_server.http.infer(name, {"x": x}).values()
    x[1, 3, 5, 7] = wild
    [spoilt] = cpu_server.http.infer(name, {"x": x}).values()
    assert np.argwhere((spoilt != clean).any(axis=1)).tolist() == [[1, 5, 7]]


def transformer(blocks, busy, normalizes_stream):
    """Only the block numbered `busy` has weights, so only its products can round."""
    net, x = Network(64), "x"

    def norm(x):
        return net.op("LayerNormalization", x, net.random(64, scale=0.1, mean=1), net.random(64, scale=0.1))

    for block in range(blocks):
        for _ in range(2):
            normal = norm(x)
            change = net.op("MatMul", normal, net.random(64, 64, scale=(block == busy) / 8))
            x = net.op("Add", normal if normalizes_stream else x, change)
    ports = ([graphs.value(name, [1, 9, 64])] for name in ("x", norm(x)))
    return graphs.model(net.nodes, *ports, net.constants, 17)


@pytest.mark.parametrize(
    ("blocks", "busy", "normalizes_stream", "rounds"),
    [
        (12, 0, False, False),
        (12, 3, False, False),
        (12, 4, False, True),
        (8, 0, False, True),
        (12, 0, True, True),
    ],
)
def test_the_first_third_of_a_deep_stream_stays_exact(
    cpu_server, name, blocks, busy, normalizes_stream, rounds
):
    model = transformer(blocks, busy, normalizes_stream)
    x = np.random.default_rng(1).standard_normal((1, 9, 64), np.float32)
    assert (error(cpu_server, name, parameters(precision="fast"), x, model) > 5e-6) == rounds


def test_another_word_is_refused(load_error):
    assert "'precision' must be exact or fast, not 'int8'" in load_error(
        network(), parameters(precision="int8")
    )


@pytest.mark.skipif(not HAS_WIDE_VECTORS, reason="the exact mode is then ONNX Runtime's own")
def test_compare_shows_what_the_mode_costs(tmp_path):
    onnx.save(network(), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", image())

    def difference(*flags):
        arguments = "compare", tmp_path, "--against", "cpu", "--inputs", tmp_path / "x.npy", *flags
        [output] = tool.report(*arguments)["outputs"]
        return output["max_error"]

    assert 10 * difference() < difference("--precision", "fast") < 0.02
