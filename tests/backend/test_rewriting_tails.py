"""What ends a segmentation runs as one op, and heads read maps with their channels last."""

import numpy as np
import pytest

from harness import graphs, tool
from harness.networks import Network
from harness.small_network import save

ARG_MAX, PLANES, MASK = "ResizedArgMax", "ResizePlanes", "ResizedMask"
CHANNELS = 16


def image():
    return {"x": np.random.default_rng(1).standard_normal((2, CHANNELS, 6, 10), np.float32)}


def resize(net, y, scales=(1, 1, 4, 4), mode="linear", coordinates="half_pixel"):
    roi, factors = (net.constant(np.array(values, np.float32)) for values in ([], scales))
    settings = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
    return net.op("Resize", y, roi, factors, **settings)


def interpolate(net, y, coordinates):
    """As PyTorch exports a size."""
    start, end, sides = (net.constant(np.array(values, np.int64)) for values in ([0], [2], [17, 33]))
    sizes = net.op("Concat", net.op("Slice", net.op("Shape", y), start, end), sides, axis=0)
    return net.op("Resize", y, "", "", sizes, mode="linear", coordinate_transformation_mode=coordinates)


def model(net, *outputs, opset=13):
    """Each output is a name and a type, and perhaps a rank."""
    x = graphs.value("x", ["batch", CHANNELS, "height", "width"])
    results = [graphs.value(name, [None] * (*rank, 4)[0], dtype) for name, dtype, *rank in outputs]
    return graphs.model(net.nodes, [x], results, net.constants, opset)


def labels(net, y, **attributes):
    return net.op("ArgMax", y, **{"axis": 1, **attributes}), np.int64, 3 + attributes.get("keepdims", 1)


def above(net, y, threshold=0.4, op="Greater"):
    return net.op(op, y, net.constant(np.array(threshold, np.float32))), np.bool_


def swapped_softmax(net, y):
    y = net.op("Softmax", net.op("Transpose", y, perm=[0, 3, 2, 1]), axis=3)
    return net.op("Transpose", y, perm=[0, 3, 2, 1])


FUSED = {
    "labels": (ARG_MAX, lambda net: labels(net, resize(net, "x"))),
    "no_axis": (ARG_MAX, lambda net: labels(net, resize(net, "x", (1, 1, 2.5, 0.7)), axis=-3, keepdims=0)),
    "nearest": (ARG_MAX, lambda net: labels(net, resize(net, "x", (1, 1, 3, 2), "nearest", "asymmetric"))),
    "softmax": (ARG_MAX, lambda net: labels(net, net.op("Softmax", resize(net, "x"), axis=1))),
    "no_resize": (ARG_MAX, lambda net: labels(net, "x")),
    "planes": (PLANES, lambda net: (resize(net, "x", (1, 1, 1.5, 3)), np.float32)),
    "same_size": (PLANES, lambda net: (resize(net, "x", (1, 1, 1.05, 1.05)), np.float32)),
    "sigmoid": (PLANES, lambda net: (net.op("Sigmoid", resize(net, "x")), np.float32)),
    "mask": (MASK, lambda net: above(net, resize(net, "x"), op="GreaterOrEqual")),
    "sigmoid_mask": (MASK, lambda net: above(net, net.op("Sigmoid", resize(net, "x")))),
}


@pytest.mark.parametrize("case", FUSED)
def test_a_tail_is_one_op(ops_run, case):
    net, (op, tail) = Network(CHANNELS), FUSED[case]
    assert ops_run(model(net, tail(net)), image()) == {op: 1}


@pytest.mark.parametrize("coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"])
def test_sizes_that_the_graph_works_out(ops_run, coordinates):
    net = Network(CHANNELS)
    ops = ops_run(model(net, labels(net, interpolate(net, "x", coordinates))), image())
    assert (ops[ARG_MAX], ops["Resize"]) == (1, 0)


def test_the_softmax_of_early_opsets(ops_run):
    net = Network(CHANNELS)
    tail = labels(net, swapped_softmax(net, resize(net, "x")))
    assert ops_run(model(net, tail, opset=11), image()) == {ARG_MAX: 1}


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("has_softmax", [False, True])
def test_ties_and_wild_values(ops_run, last, has_softmax):
    net, rng = Network(CHANNELS), np.random.default_rng(2)
    x = rng.integers(-2, 3, (2, CHANNELS, 6, 10)).astype(np.float32)
    x[0, 0] = -np.inf
    x.flat[rng.integers(0, x.size, 12)] = [np.nan, np.inf, -np.inf] * 4
    y = net.op("Softmax", resize(net, "x"), axis=1) if has_softmax else resize(net, "x")
    assert ops_run(model(net, labels(net, y, select_last_index=last)), {"x": x}) == {ARG_MAX: 1}


NEAR_MISSES = {
    "another_axis": ("ArgMax", lambda net: labels(net, resize(net, "x"), axis=2)),
    "softmax_of_rows": ("Softmax", lambda net: labels(net, net.op("Softmax", resize(net, "x"), axis=3))),
    "cubic": ("Resize", lambda net: labels(net, resize(net, "x", mode="cubic"))),
    "more_channels": (
        "Resize",
        lambda net: labels(net, resize(net, "x", (1, 2, 2, 2), "nearest", "asymmetric")),
    ),
    "channels_last_file": ("Resize", lambda net: (resize(net, "x", (1, 2, 2, 1)), np.float32)),
    "many_thresholds": ("Greater", lambda net: above(net, resize(net, "x"), np.linspace(0, 1, 40))),
    "less": ("Less", lambda net: above(net, resize(net, "x"), op="Less")),
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_near_miss_stays(ops_run, case):
    net, (op, tail) = Network(CHANNELS), NEAR_MISSES[case]
    assert ops_run(model(net, tail(net)), image())[op] == 1


def test_a_map_that_is_returned_too_is_resized_once(ops_run):
    net = Network(CHANNELS)
    y = resize(net, "x")
    ops = ops_run(model(net, (y, np.float32), labels(net, y), above(net, y)), image())
    assert ops == {PLANES: 1, ARG_MAX: 1, "Greater": 1}


def test_labels_come_from_the_last_convolution_as_it_is(packed_ops):
    net = Network(CHANNELS)
    tail = labels(net, resize(net, net.conv(net.block("x", 32), 19, kernel=1)))
    assert packed_ops(model(net, tail), image(), edges=True) == {
        "MoveChannels": 1,
        "ChannelsLastConv": 3,
        ARG_MAX: 1,
    }


def test_rois_are_pooled_from_the_last_convolution_as_it_is(packed_ops):
    net = Network(CHANNELS)
    rois = net.constant(np.array([[0, 0, 9, 5], [2.5, 1, 6, 4]], np.float32))
    images = net.constant(np.array([1, 0], np.int64))
    pooled = net.op("RoiAlign", net.block("x", 32), rois, images, output_height=3, output_width=2)
    ops = packed_ops(model(net, (pooled, np.float32)), image(), edges=True)
    assert (ops["MoveChannels"], ops["StandardRoiAlign"]) == (1, 1)


@pytest.mark.parametrize(
    ("centres", "pixels", "is_moved"),
    [
        ((9, 1, 2), (30, 2), True),
        ((9, 1, 2), (1, 30, 2), True),
        ((9, 30, 2), (30, 2), False),
        ((9, 1, 8), (30, 8), False),
    ],
)
def test_a_transpose_moves_to_small_operands(ops_run, tmp_path, centres, pixels, is_moved):
    net = Network(1)
    y = net.op("Transpose", net.op("Sub", "x", net.random(*pixels)), perm=[0, 2, 1])
    distances = graphs.model(
        net.nodes, [graphs.value("x", centres)], [graphs.value(y, [None] * 3)], net.constants
    )
    ops_run(distances, {"x": np.random.default_rng(3).random(centres, np.float32)})
    assert bool(tool.report("inspect", save(tmp_path, distances))["rewrites"]) == is_moved
