"""Linear layers, LayerNorm and attention on our CPU kernels, as exporters write them."""

import numpy as np
import pytest
from onnx import helper

from harness import graphs
from harness.graphs import value
from harness.networks import Network

WIDTH, HEADS, TOKENS, BATCH = 24, 3, 7, 4
DEPTH = WIDTH // HEADS
ATTENTION = "MultiHeadAttention"


def run(packed_ops, layers, opset=13, rank=3):
    net = Network(WIDTH)
    y = layers(net, "x")
    inputs = [value("x", ["batch", "tokens", WIDTH])]
    model = graphs.model(net.nodes, inputs, [value(y, [None] * rank)], net.constants, opset)
    return packed_ops(
        model, {"x": np.random.default_rng(1).standard_normal((BATCH, TOKENS, WIDTH), np.float32)}
    )


def number(net, value):
    return net.constant(np.array(value, np.float32))


def reshaped(net, x, *sizes):
    return net.op("Reshape", x, net.constant(np.array(sizes)))


def linear(net, x, outputs=WIDTH):
    return net.op(
        "Add", net.random(outputs), net.op("MatMul", x, net.random(WIDTH, outputs, scale=WIDTH**-0.5))
    )


def test_a_linear_layer_takes_in_what_follows_it(packed_ops):
    def block(net, x):
        return net.op("Relu", net.op("Add", x, net.op("Mul", linear(net, x), net.random(WIDTH))))

    assert run(packed_ops, block) == {"Linear": 1}


@pytest.mark.parametrize(
    ("attributes", "bias", "taken"),
    [
        ({}, [10], 1),
        ({"transB": 1}, [10], 1),
        ({}, None, 1),
        ({"alpha": 2.0}, [10], 0),
        ({}, [BATCH * TOKENS, 1], 0),
    ],
)
def test_gemm(packed_ops, attributes, bias, taken):
    def gemm(net, x):
        weight = net.random(*[WIDTH, 10][:: -1 if "transB" in attributes else 1])
        terms = [net.random(*bias)] if bias else []
        return net.op("Gemm", reshaped(net, x, -1, WIDTH), weight, *terms, **attributes)

    assert run(packed_ops, gemm, rank=2)["Linear"] == taken


def test_a_constant_for_each_token_is_no_bias(packed_ops):
    ops = run(packed_ops, lambda net, x: net.op("Add", linear(net, x), net.random(TOKENS, 1)))
    assert ops == {"Linear": 1, "Add": 1}


def layer_norm(net, x, axes=(-1,), power=2):
    centred = net.op("Sub", x, net.op("ReduceMean", x, axes=axes))
    variance = net.op("ReduceMean", net.op("Pow", centred, number(net, power)), axes=axes)
    normal = net.op("Div", centred, net.op("Sqrt", net.op("Add", variance, number(net, 0.01))))
    return net.op("Add", net.op("Mul", normal, net.random(WIDTH)), net.random(WIDTH))


@pytest.mark.parametrize(
    ("options", "taken"), [({}, 1), ({"axes": [2]}, 1), ({"axes": [1]}, 0), ({"power": 4}, 0)]
)
def test_traced_layer_norm(packed_ops, options, taken):
    ops = run(packed_ops, lambda net, x: layer_norm(net, x, **options))
    assert ops == {"LayerNorm": 1} if taken else "LayerNorm" not in ops


def test_standard_layer_norm(packed_ops):
    def norm(net, x):
        return net.op("LayerNormalization", x, net.random(WIDTH), net.random(WIDTH), epsilon=0.1)

    assert run(packed_ops, norm, opset=17) == {"LayerNorm": 1}


def by_head(net, x, perm=(0, 2, 1, 3), heads=HEADS):
    return net.op("Transpose", reshaped(net, linear(net, x, heads * DEPTH), 0, 0, heads, DEPTH), perm=perm)


def mixed(net, scores, values, axis=-1):
    sums = net.op("MatMul", net.op("Softmax", scores, axis=axis), values)
    return reshaped(net, net.op("Transpose", sums, perm=[0, 2, 1, 3]), 0, 0, WIDTH)


def bert(net, x, mask=(BATCH, 1, 1, TOKENS), key_heads=HEADS, axis=-1):
    scores = net.op("MatMul", by_head(net, x), by_head(net, x, (0, 2, 3, 1), key_heads))
    return mixed(
        net, net.op("Add", net.op("Div", scores, number(net, 3)), net.random(*mask)), by_head(net, x), axis
    )


def scaled_dot_product(net, x):
    """PyTorch scales both the queries and the keys."""
    keys = net.op("Transpose", by_head(net, x), perm=[0, 1, 3, 2])
    scaled = (net.op("Mul", operand, number(net, 0.6)) for operand in (by_head(net, x), keys))
    return mixed(net, net.op("MatMul", *scaled), by_head(net, x))


def joint(net, x, unbinds=False, has_windows=False):
    """As in timm and Swin."""
    stack = net.op(
        "Transpose", reshaped(net, linear(net, x, 3 * WIDTH), 0, 0, 3, HEADS, DEPTH), perm=[2, 0, 3, 1, 4]
    )
    if unbinds:
        net.nodes.append(helper.make_node("Split", [stack], ["q", "k", "v"], axis=0))
        query, key, values = (net.op("Squeeze", slab, net.constant(np.array([0]))) for slab in "qkv")
    else:
        query, key, values = (net.op("Gather", stack, net.constant(np.array(at))) for at in range(3))
    scores = net.op(
        "MatMul", net.op("Mul", query, number(net, 0.4)), net.op("Transpose", key, perm=[0, 1, 3, 2])
    )
    scores = net.op("Add", scores, net.random(1, HEADS, TOKENS, TOKENS))
    if has_windows:
        windows = reshaped(net, scores, -1, 2, HEADS, TOKENS, TOKENS)
        scores = reshaped(
            net, net.op("Add", windows, net.random(1, 2, 1, TOKENS, TOKENS)), -1, HEADS, TOKENS, TOKENS
        )
    return mixed(net, scores, values)


def one_head(net, x):
    scores = net.op("MatMul", linear(net, x), net.op("Transpose", linear(net, x), perm=[0, 2, 1]))
    weights = net.op("Softmax", net.op("Add", scores, net.random(BATCH, 1, TOKENS)), axis=2)
    return net.op("MatMul", weights, linear(net, x))


FUSED = {
    "bert": bert,
    "shared_mask": lambda net, x: bert(net, x, mask=(TOKENS, TOKENS)),
    "scaled_dot_product": scaled_dot_product,
    "joint": joint,
    "unbound": lambda net, x: joint(net, x, unbinds=True),
    "windows": lambda net, x: joint(net, reshaped(net, x, -1, TOKENS, WIDTH), has_windows=True),
    "one_head": one_head,
}


@pytest.mark.parametrize("form", FUSED)
def test_attention_runs_without_its_transposes(packed_ops, form):
    ops = run(packed_ops, FUSED[form])
    assert ops[ATTENTION] == 1 and ops.keys() <= {ATTENTION, "Linear", "Reshape"}


@pytest.mark.parametrize("options", [{"key_heads": 1}, {"axis": 2}], ids=["shared_keys", "over_queries"])
def test_other_attention_is_left_alone(packed_ops, options):
    ops = run(packed_ops, lambda net, x: bert(net, x, **options))
    assert (ops[ATTENTION], ops["Softmax"]) == (0, 1)
