"""Whole networks stay in our CPU kernels with their channels last, and in f32."""

import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper
from tritonclient.utils import InferenceServerException

from harness import sessions
from harness.networks import Network, mobilenet_v2, unet
from harness.profiled import run_profiled
from harness.random_networks import NEAREST, WIDTH, random_network, silu, split_block, squeeze_and_excite

CONV, SEPARABLE = "ChannelsLastConv", "SeparableConv"


def image(channels=WIDTH, sides=(16, 24)):
    return {"x": np.random.default_rng(1).standard_normal((2, channels, *sides), np.float32)}


def number(net, value):
    return net.constant(np.array(value, np.float32))


def gelu(net, y, root=2**0.5, order="half_last"):
    gate = net.op("Add", net.op("Erf", net.op("Div", y, number(net, root))), number(net, 1))
    if order == "half_last":
        return net.op("Mul", net.op("Mul", y, gate), number(net, 0.5))
    return net.op("Mul", net.op("Mul", y, number(net, 0.5)), gate)


def tanh_gelu(net, y):
    cubic = net.op("Mul", net.op("Pow", y, number(net, 3)), number(net, 0.044715))
    curve = net.op("Tanh", net.op("Mul", net.op("Add", y, cubic), number(net, (2 / np.pi) ** 0.5)))
    return net.op("Mul", net.op("Mul", y, number(net, 0.5)), net.op("Add", curve, number(net, 1)))


def relu6_of_shifted(net, y, shift=3):
    return net.op("Clip", net.op("Add", y, number(net, shift)), number(net, 0), number(net, 6))


ACTIVATIONS = {
    "sigmoid": lambda net, y: net.op("Sigmoid", y),
    "silu": silu,
    "gelu": gelu,
    "gelu_half_first": lambda net, y: gelu(net, y, order="half_first"),
    "tanh_gelu": tanh_gelu,
    "hard_sigmoid": lambda net, y: net.op("HardSigmoid", y, alpha=0.3, beta=0.4),
    "hard_swish": lambda net, y: net.op("HardSwish", y),
    "gated_hard_swish": lambda net, y: net.op("Mul", y, net.op("HardSigmoid", y, alpha=1 / 6)),
    "traced_hard_swish": lambda net, y: net.op(
        "Div", net.op("Mul", y, relu6_of_shifted(net, y)), number(net, 6)
    ),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_is_folded_in(packed_ops, activation):
    net = Network(WIDTH)
    model = net.model([ACTIVATIONS[activation](net, net.conv("x", WIDTH))], opset=14)
    assert packed_ops(model, image()) == {CONV: 1}


NEAR_MISSES = {
    "other_root": lambda net, y: gelu(net, y, root=1.41),
    "other_gate": lambda net, y: net.op("Mul", y, net.op("Sigmoid", "x")),
    "other_slope": lambda net, y: net.op("Mul", y, net.op("HardSigmoid", y)),
    "other_shift": lambda net, y: net.op(
        "Div", net.op("Mul", y, relu6_of_shifted(net, y, 2)), number(net, 6)
    ),
    "read_again": lambda net, y: net.op("Sub", silu(net, y), y),
}


@pytest.mark.parametrize("tail", NEAR_MISSES)
def test_what_only_looks_like_one_is_not(packed_ops, tail):
    net = Network(WIDTH)
    ops = packed_ops(net.model([NEAR_MISSES[tail](net, net.conv("x", WIDTH))]), image())
    assert ops[CONV] == 1 < ops.total()


def test_split_and_concat_make_no_copies(packed_ops):
    net = Network(WIDTH)
    model = net.model([split_block(net, net.conv("x", WIDTH))])
    assert packed_ops(model, image(), edges=True) == {CONV: 3, "MoveChannels": 2}


def padded(net, y):
    return net.op("Pad", y, net.constant(np.array([0, 0, 1, 2, 0, 0, 3, 0])), mode="reflect")


def through_tokens(net, y):
    """As in SegFormer."""
    tokens = net.op("Transpose", net.op("Reshape", y, net.constant(np.array([0, WIDTH, -1]))), perm=[0, 2, 1])
    planes = net.op(
        "Transpose", net.op("MatMul", tokens, net.random(WIDTH, WIDTH, scale=0.3)), perm=[0, 2, 1]
    )
    return net.op("Reshape", planes, net.op("Shape", y), channels=WIDTH)


def with_channels_last(net, y):
    """As in ConvNeXt."""
    mixed = net.op("MatMul", net.op("Transpose", y, perm=[0, 2, 3, 1]), net.random(WIDTH, WIDTH, scale=0.3))
    return net.op("Add", net.op("Transpose", mixed, perm=[0, 3, 1, 2]), y)


LAYERS = {
    "squeeze_and_excite": squeeze_and_excite,
    "pad": padded,
    "ceil_mode": lambda net, y: net.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "tokens": through_tokens,
    "channels_last": with_channels_last,
}


@pytest.mark.parametrize("layer", LAYERS)
def test_only_the_edges_are_transposed(packed_ops, layer):
    net = Network(WIDTH)
    ops = packed_ops(
        net.model([net.conv(LAYERS[layer](net, net.conv("x", WIDTH)), WIDTH)]), image(), edges=True
    )
    assert (ops["MoveChannels"], ops["Transpose"]) == (2, 0)


@pytest.mark.parametrize("groups", [2, 3, 12])
@pytest.mark.parametrize("parts", [[120], [50, 70]])
def test_a_shuffle_of_channels_stays_in_the_layout(packed_ops, groups, parts):
    net = Network(WIDTH)
    maps = [net.conv("x", channels) for channels in parts]
    y = net.op("Concat", *maps, axis=1, channels=120) if maps[1:] else maps[0]
    sides = net.op("Slice", net.op("Shape", y), *(net.constant(np.array([at])) for at in (2, 4)))
    grouped = net.op(
        "Reshape", y, net.op("Concat", net.constant(np.array([0, groups, 120 // groups])), sides, axis=0)
    )
    shuffled = net.op("Reshape", net.op("Transpose", grouped, perm=[0, 2, 1, 3, 4]), net.op("Shape", y))
    ops = packed_ops(net.model([net.conv(shuffled, WIDTH)]), image(), edges=True)
    assert (ops["MoveChannels"], ops["ChannelsLastShuffle"], ops["Transpose"]) == (2, 1, 0)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ("pdp", {SEPARABLE: 1}),
        ("pd", {SEPARABLE: 1}),
        ("dp", {SEPARABLE: 1}),
        ("dpdp", {SEPARABLE: 2}),
        ("pdpp", {SEPARABLE: 1, CONV: 1}),
        ("p+dp", {SEPARABLE: 1, CONV: 1}),
        ("cdd", {CONV: 3}),
    ],
)
def test_a_depthwise_layer_joins_the_pointwise_ones_beside_it(packed_ops, layers, expected):
    net, y = Network(WIDTH), "x"
    kinds = {"p": {"kernel": 1}, "d": {"group": WIDTH}, "c": {}}
    for kind in layers + "+":
        y = net.op("Add", y, "x") if kind == "+" else silu(net, net.conv(y, WIDTH, **kinds[kind]))
    assert packed_ops(net.model([y]), image()) == expected


@pytest.mark.parametrize("columns", [[[0, 2, 4], [1, 3, -1]], [[5]], [1, 2]])
def test_a_traced_unfold_picks_the_same_pixels(packed_ops, columns):
    net = Network(WIDTH)
    lines = net.op("Gather", net.conv("x", WIDTH), net.constant(np.array([[0, 2], [1, 3], [2, 4]])), axis=2)
    windows = net.op("Gather", lines, net.constant(np.array(columns)), axis=4)
    flat = net.op("Reshape", windows, net.constant(np.array([0, WIDTH, 1, -1])))
    ops = packed_ops(net.model([flat]), image(), edges=True)
    assert ops["MoveChannels"] == (1 if np.ndim(columns) == 2 else 2)


def enlarged(net, y, scale, mode):
    settings = NEAREST if mode == "nearest" else {"mode": mode}
    if scale:
        return net.op("Resize", y, "", net.constant(np.float32([1, 1, scale, scale])), **settings)
    start, middle, end = (net.constant(np.array([at])) for at in (0, 2, 4))
    sizes = [
        net.op("Slice", net.op("Shape", y), start, middle),
        net.op("Slice", net.op("Shape", "x"), middle, end),
    ]
    return net.op("Resize", y, "", "", net.op("Concat", *sizes, axis=0), **settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("by_scale", [True, False])
@pytest.mark.parametrize(("kernel", "convolutions", "sums"), [(1, 6, 1), (3, 4, 0)])
def test_joined_maps_are_mixed_before_they_are_enlarged(
    packed_ops, mode, by_scale, kernel, convolutions, sums
):
    net = Network(WIDTH)
    maps = [net.conv("x", 16 + stride, stride=stride) for stride in (1, 2, 4)]
    parts = [enlarged(net, maps[1], 2 * by_scale, mode), maps[0], enlarged(net, maps[2], 4 * by_scale, mode)]
    y = net.op("Relu", net.conv(net.op("Concat", *parts, axis=1, channels=55), 12, kernel))
    ops = packed_ops(net.model([y]), image())
    assert (ops[CONV], ops["ChannelsLastResizedSum"], ops["Relu"]) == (convolutions, sums, 0)


def test_joined_maps_of_different_sizes_are_refused(cpu_server, name):
    """One line would broadcast over the two that it is enlarged to."""
    net = Network(WIDTH)
    parts = [enlarged(net, net.conv("x", 16, stride=2), 2, "nearest"), net.conv("x", 16)]
    cpu_server.load(name, net.model([net.conv(net.op("Concat", *parts, axis=1, channels=32), 12, 1)]))
    with pytest.raises(InferenceServerException, match=r"differ in size|Concat"):
        cpu_server.http.infer(name, image(WIDTH, (1, 8)))
    assert [y.shape[2:] for y in cpu_server.http.infer(name, image(WIDTH, (2, 8))).values()] == [(2, 8)]


@pytest.mark.parametrize("other", [lambda net, y: y, lambda net, y: net.op("GlobalAveragePool", y)])
def test_an_enlarged_map_is_added_as_it_is_made(packed_ops, other):
    net = Network(WIDTH)
    y = net.conv("x", WIDTH)
    total = net.op("Add", other(net, y), enlarged(net, net.pool(y), None, "linear"))
    ops = packed_ops(net.model([total]), image())
    assert (ops["ChannelsLastResizedSum"], ops["ChannelsLastResize"], ops["CombineMaps"]) == (1, 0, 0)


@pytest.mark.parametrize("network", [mobilenet_v2, lambda: unet((8, 16))], ids=["mobilenet", "unet"])
def test_no_layer_of_a_whole_network_is_left_to_onnx_runtime(packed_ops, network):
    ops = packed_ops(network(), image(3, (32, 48)), edges=True)
    assert ops["MoveChannels"] == 2 and ops.keys() <= {CONV, SEPARABLE, "MoveChannels", "ChannelsLastPool"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUSTOPS_TEST_SEEDS", 16))))
def test_random_networks(packed_ops, seed):
    assert packed_ops(random_network(seed), image())["Conv"] == 0


def with_constants_as(model, dtype):
    """With each float constant rounded to f16, and then held as `dtype`, like the inputs and outputs."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in copy.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            rounded = numpy_helper.to_array(tensor).astype(np.float16).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    for port in (*copy.graph.input, *copy.graph.output):
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return copy


@pytest.mark.parametrize("seed", range(4))
def test_an_f16_model_runs_as_its_f32_twin_does(each_server, name, seed):
    half, single = (with_constants_as(random_network(seed), dtype) for dtype in (np.float16, np.float32))
    x = image()["x"][:1].astype(np.float16)
    answer, ops = run_profiled(each_server, name, half, {"x": x})
    _, twin_ops = run_profiled(each_server, name + "_twin", single, {"x": x.astype(np.float32)})
    for output, expected in sessions.run(single, {"x": x.astype(np.float32)}).items():
        assert answer[output].dtype == np.float16
        # One rounding, at the very end.
        assert_allclose(answer[output], expected, rtol=2**-10, atol=1e-4)
    assert ops.pop("Cast") <= 1 + len(answer) and ops == twin_ops


def test_a_cast_to_f16_still_rounds_in_an_f32_model(ops_run):
    net = Network(WIDTH)
    rounded = net.op("Cast", net.op("Cast", "x", to=onnx.TensorProto.FLOAT16), to=onnx.TensorProto.FLOAT)
    model = net.model([net.conv(net.op("Mul", net.op("Sub", rounded, "x"), number(net, 1000)), WIDTH)])
    assert ops_run(model, image())["Cast"] == 2
