"""The passes on convolutions: each fires where it should, and no answer changes."""

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import graphs, repository, sessions
from harness.graphs import value
from harness.networks import Network
from harness.profiled import HAS_WIDE_VECTORS, run_profiled
from harness.repository import parameters

CONV = "ChannelsLastConv"
WIDE = 32


def image(channels=WIDE):
    return {"x": np.random.default_rng(1).standard_normal((2, channels, 13, 18), np.float32)}


def after_conv(tail):
    """A wide convolution, and what `tail` adds to it. That returns the graph's outputs."""
    net = Network(WIDE)
    outputs = tail(net, net.conv("x", WIDE))
    return net.model([outputs] if isinstance(outputs, str) else outputs)


def scalar(net, number):
    return net.constant(np.array(number, np.float32))


@pytest.mark.parametrize(("channels", "group", "taken"), [(3, 1, 0), (4, 1, 2), (32, 2, 2), (32, 32, 2)])
def test_every_convolution_is_taken_unless_it_is_too_narrow(packed_ops, channels, group, taken):
    net = Network(channels)
    model = net.model([net.conv(net.conv("x", channels, group=group), channels, kernel=1)])
    ops = packed_ops(model, image(channels))
    assert ops[CONV] + 2 * ops["SeparableConv"] == taken


@pytest.mark.parametrize(
    ("op", "kernel", "attributes", "taken"),
    [
        ("Conv", (3, 3), {}, True),
        ("Conv", (5, 2), {"strides": [2, 3], "pads": [0, 1, 2, 3], "dilations": [2, 1]}, True),
        ("Conv", (3, 3), {"pads": [2, 0, 0, 1], "kernel_shape": [3, 3], "auto_pad": "NOTSET"}, True),
        ("Conv", (3, 2), {"auto_pad": "SAME_UPPER"}, True),
        ("Conv", (4, 3), {"auto_pad": "SAME_LOWER"}, True),
        ("Conv", (3, 3), {"auto_pad": "VALID"}, True),
        ("Conv", (3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}, None),
        ("ConvTranspose", (2, 2), {"strides": [2, 2]}, True),
        ("ConvTranspose", (3, 4), {"strides": [3, 4]}, True),
        ("ConvTranspose", (2, 2), {}, None),
        ("ConvTranspose", (3, 3), {"strides": [2, 2]}, None),
        ("ConvTranspose", (2, 2), {"strides": [2, 2], "pads": [1, 0, 0, 0]}, None),
        ("ConvTranspose", (2, 2), {"strides": [2, 2], "output_padding": [1, 1]}, None),
        ("ConvTranspose", (2, 2), {"strides": [2, 2], "dilations": [2, 2]}, None),
        ("ConvTranspose", (2, 2), {"strides": [2, 2], "group": 2}, None),
    ],
)
def test_adoption(packed_ops, op, kernel, attributes, taken):
    shape = (5, WIDE) if op == "Conv" else (WIDE, 5)
    model = after_conv(lambda net, y: net.op(op, y, net.random(*shape, *kernel, scale=0.1), **attributes))
    ops = packed_ops(model, image())
    if taken:
        assert ops == {CONV: 2}
    else:
        assert ops[op] >= 1


FOLDED = {
    "batch_norm": lambda net, y: net.batch_norm(y),
    "scale": lambda net, y: net.op("Mul", net.random(WIDE, 1, 1), y),
    "one_scale": lambda net, y: net.op("Mul", y, scalar(net, -3)),
    "bias": lambda net, y: net.op("Add", y, net.random(1, WIDE, 1, 1)),
    "residual": lambda net, y: net.op("Add", "x", y),
    "relu": lambda net, y: net.op("Relu", y),
    "leaky": lambda net, y: net.op("LeakyRelu", y),
    "steep_leaky": lambda net, y: net.op("LeakyRelu", y, alpha=2.0),
    "negative_leaky": lambda net, y: net.op("LeakyRelu", y, alpha=-0.5),
    "clip": lambda net, y: net.op("Clip", y, scalar(net, -0.5), scalar(net, 1)),
    "clip_above": lambda net, y: net.op("Clip", y, "", scalar(net, 1)),
    "crossed_clip": lambda net, y: net.op("Clip", y, scalar(net, 1), scalar(net, -1)),
    "residual_after_relu": lambda net, y: net.op("Add", net.op("Relu", y), "x"),
    "all": lambda net, y: net.op(
        "Relu", net.op("Add", net.op("Mul", net.batch_norm(y), scalar(net, 2)), "x")
    ),
}


@pytest.mark.parametrize("tail", FOLDED)
def test_folding(packed_ops, tail):
    ops = packed_ops(after_conv(FOLDED[tail]), image())
    assert ops == {CONV: 1}


def test_folding_into_an_up_convolution(packed_ops):
    def tail(net, y):
        return net.op("Relu", net.op("Add", net.batch_norm(net.up_conv(y, 5)), net.up_conv("x", 5)))

    ops = packed_ops(after_conv(tail), image())
    assert ops == {CONV: 3}


@pytest.mark.parametrize("smaller", ["residual", "convolution"])
def test_a_residual_that_broadcasts(packed_ops, smaller):
    def tail(net, y):
        pooled = net.op("MaxPool", "x", kernel_shape=[13, 1])
        if smaller == "residual":
            return net.op("Relu", net.op("Add", y, pooled))
        return [y, net.op("Relu", net.op("Add", net.conv(pooled, 1), "x"))]

    ops = packed_ops(after_conv(tail), image())
    assert (ops[CONV], ops["Add"] + ops["Relu"]) == (1 if smaller == "residual" else 2, 0)


def in_branch(net, y):
    branch = helper.make_graph(
        [helper.make_node("Neg", [y], ["minus"])], "branch", [], [value("minus", None)]
    )
    condition = net.op("Cast", net.op("ReduceMax", "x", keepdims=0), to=onnx.TensorProto.BOOL)
    return net.op("If", condition, then_branch=branch, else_branch=branch)


def in_loop(net, y):
    nodes = [
        helper.make_node("Identity", ["go"], ["again"]),
        helper.make_node("Sub", ["carried", y], ["next"]),
    ]
    inputs = [value("step", [], np.int64), value("go", [], bool), value("carried", None)]
    body = helper.make_graph(nodes, "body", inputs, [value("again", [], bool), value("next", None)])
    return net.op("Loop", net.constant(np.array(2)), "", "x", body=body)


@pytest.mark.parametrize("tail", ["batch_norm", "residual", "relu"])
@pytest.mark.parametrize(
    "expose",
    [lambda net, y: y, lambda net, y: net.op("Neg", y), in_branch, in_loop],
    ids=["output", "second_reader", "branch", "loop"],
)
def test_a_value_that_others_see_is_kept(packed_ops, tail, expose):
    model = after_conv(lambda net, y: [FOLDED[tail](net, y), expose(net, y)])
    assert packed_ops(model, image())[CONV] == 1


NEAR_MISSES = {
    "scale_by_column": ("Mul", lambda net, y: net.op("Mul", y, net.random(18))),
    "bias_by_image": ("Add", lambda net, y: net.op("Add", y, net.random(2, 1, 1, 1))),
    "doubled": ("CombineMaps", lambda net, y: net.op("Add", y, y)),
    "residual_of_lower_rank": ("Add", lambda net, y: net.op("Add", y, net.op("ReduceMax", "x", keepdims=0))),
    "varying_clip": ("Clip", lambda net, y: net.op("Clip", y, net.op("ReduceMean", "x", keepdims=0))),
    "scale_after_residual": ("Mul", lambda net, y: net.op("Mul", net.op("Add", y, "x"), scalar(net, 2))),
    "second_activation": ("Relu", lambda net, y: net.op("Relu", net.op("LeakyRelu", y, alpha=-1.0))),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses_are_left_alone(packed_ops, case):
    op, tail = NEAR_MISSES[case]
    ops = packed_ops(after_conv(tail), image())
    assert (ops[CONV], ops[op]) == (1, 1)


def test_a_shared_weight_is_folded_for_each_reader(packed_ops):
    def tail(net, y):
        twin = net.op("Conv", *net.nodes[0].input, pads=[1] * 4)
        transposed = net.op("ConvTranspose", "x", net.nodes[0].input[1])
        return [net.batch_norm(y), net.batch_norm(twin), transposed]

    assert packed_ops(after_conv(tail), image())[CONV] == 2


@pytest.mark.parametrize("index", range(8))
def test_an_initializer_can_still_be_overridden(packed_ops, index):
    """The weight, the bias, the four lists of the normalisation, a scale and a bound, in turn."""
    model = after_conv(
        lambda net, y: net.op("Clip", FOLDED["scale"](net, net.batch_norm(y)), scalar(net, -1))
    )
    tensor = model.graph.initializer[index]
    if tensor.dims:
        model.graph.input.append(value(tensor.name, tensor.dims))
    else:
        # A request cannot bring a scalar.
        tensor.dims.append(1)
        model.graph.input.append(value(tensor.name, [1]))
    override = {tensor.name: onnx.numpy_helper.to_array(tensor) * np.float32(0.5)}
    config = repository.port("input", "x", "FP32", [-1, WIDE, -1, -1])
    config += repository.port("input", tensor.name, "FP32", list(tensor.dims), "optional: true")
    assert packed_ops(model, image() | override, config=config)[CONV] == (1 if index else 0)


def test_old_files_list_their_constants_as_inputs(packed_ops):
    model = after_conv(lambda net, y: net.op("Clip", net.batch_norm(y), min=0.0, max=1.0))
    model.ir_version, model.opset_import[0].version = 3, 9
    model.graph.input.extend(value(tensor.name, tensor.dims) for tensor in model.graph.initializer)
    assert packed_ops(model, image()) == {CONV: 1}


@pytest.mark.skipif(not HAS_WIDE_VECTORS, reason="this CPU leaves convolutions to ONNX Runtime")
def test_external_weights(each_server, name):
    model = after_conv(lambda net, y: net.op("MatMul", FOLDED["all"](net, y), net.random(18, 40, scale=0.1)))
    [expected] = sessions.run(model, image()).values()
    version = repository.add(each_server.repository, name, None)
    onnx.save(model, version / "model.onnx", save_as_external_data=True, size_threshold=0)
    answer, ops = run_profiled(each_server, name, None, image())
    np.testing.assert_allclose(*answer.values(), expected, atol=1e-4)
    assert ops == {CONV: 1, "Linear": 1, "MoveChannels": 2}


@pytest.mark.parametrize(
    "config", [parameters(rewriting="off"), "optimization { graph { level: 2 } }"], ids=["parameter", "level"]
)
def test_turning_it_off(ops_run, config):
    ops = ops_run(after_conv(FOLDED["relu"]), image(), config=config)
    assert (ops["Conv"] + ops["FusedConv"], ops[CONV]) == (1, 0)


def dcn_block(cut, exported, exposes=False):
    """As mmcv's DCNv2 module is exported, or as standard ONNX."""
    net = Network(8)
    offset, logits = cut(net, net.conv("x", 27))
    mask, weight = net.op("Sigmoid", logits), net.random(6, 8, 3, 3, scale=0.2)
    if exported:
        y = net.op(
            "MMCVModulatedDeformConv2d",
            "x",
            offset,
            mask,
            weight,
            channels=6,
            domain="mmdeploy",
            padding=[1, 1],
        )
    else:
        y = net.op("DeformConv", "x", weight, offset, "", mask, channels=6, pads=[1] * 4)
    return net.model([net.op("Relu", net.batch_norm(y)), *([offset, mask] if exposes else [])], opset=19)


def sliced(order=(0, 1, 2)):
    def cut(net, y):
        parts = [
            net.op("Slice", y, *(net.constant(np.array([n])) for n in (9 * i, 9 * i + 9, 1))) for i in order
        ]
        return net.op("Concat", *parts[:2], axis=1), parts[2]

    return cut


def split_in_three(net, y):
    net.nodes.append(helper.make_node("Split", [y], ["a", "b", "logits"], axis=1, num_outputs=3))
    return net.op("Concat", "a", "b", axis=1), "logits"


def split_in_two(sizes):
    def cut(net, y):
        names = ["offset" if size == 18 else "logits" for size in sizes]
        net.nodes.append(helper.make_node("Split", [y, net.constant(np.array(sizes))], names, axis=1))
        return "offset", "logits"

    return cut


@pytest.mark.parametrize("exported", [True, False], ids=["exported", "standard"])
@pytest.mark.parametrize(
    ("cut", "joins"),
    [
        (sliced(), True),
        (split_in_three, True),
        (split_in_two([18, 9]), True),
        (sliced((1, 0, 2)), False),
        (sliced((0, 1, 1)), False),
        (split_in_two([9, 18]), False),
    ],
)
def test_joined_offsets(ops_run, cut, joins, exported):
    ops = ops_run(dcn_block(cut, exported), image(8), dcn_block(cut, exported=False))
    assert (ops["FusedDeformConv"], ops["BatchNormalization"] + ops["Relu"]) == (1, 0)
    assert ops["Sigmoid"] == (not joins)


def test_exposed_offsets_are_still_computed(ops_run):
    ops = ops_run(dcn_block(sliced(), exported=False, exposes=True), image(8))
    assert (ops["FusedDeformConv"], ops["Sigmoid"]) == (1, 1)


@pytest.mark.parametrize("outputs", [["y"], ["y", "weights"]], ids=["unread", "read"])
def test_attention_weights(ops_run, outputs):
    def model(*nodes):
        results = [value(name, [2, 5, None]) for name in outputs]
        return graphs.model(nodes, [value("x", [2, 5, 4])], results, {"half": np.float32(0.5)}, opset=13)

    standard = model(
        helper.make_node("Einsum", ["x", "x"], ["products"], equation="bqc,bkc->bqk"),
        helper.make_node("Mul", ["products", "half"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["weights"]),
        helper.make_node("MatMul", ["weights", "x"], ["y"]),
    )
    op = "ScaledDotProductAttentionTRT"
    exported = model(helper.make_node(op, ["x"] * 3, ["y", "weights"], domain="mmdeploy"))
    assert ops_run(exported, {"x": image()["x"][:, 0, :5, :4].copy()}, standard) == {op: 1}


@pytest.mark.parametrize("op", [CONV, "Linear", "FusedDeformConv"])
def test_a_file_with_a_private_op_is_refused(load_error, op):
    model = after_conv(lambda net, y: net.op(op, y, *net.nodes[0].input[1:], domain="rustops"))
    assert f"is a {op}, which rustops writes for itself" in load_error(model)
