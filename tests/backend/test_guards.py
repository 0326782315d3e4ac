"""Values on which ORT's own kernels would end the process fail only their request."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from onnx.helper import make_graph, make_node
from tritonclient.utils import InferenceServerException

from harness import graphs, sessions
from harness.graphs import value
from harness.profiled import run_profiled
from harness.repository import parameters

DIVISION = "integer division by zero, or overflow, in"
UNREWRITTEN = parameters(rewriting="off")


def dividing(nodes, dtype=np.int64, constants=None):
    """From "a" and "b" to "y"."""
    a, b, y = (value(name, [None], dtype) for name in "aby")
    return graphs.model(nodes, [a, b], [y], constants, opset=17)


def operands(a, b, dtype=np.int64):
    return {"a": np.array(a, dtype), "b": np.array(b, dtype)}


def check(server, name, model, good, bad, reason, config=""):
    server.load(name, model, config)
    for request in bad:
        with pytest.raises(InferenceServerException, match=reason):
            server.http.infer(name, request)
    for request in good:
        assert_allclose(
            server.http.infer(name, request)["y"], sessions.run(model, request)["y"], 1e-4, 1e-5, strict=True
        )


@pytest.mark.parametrize("config", ["", parameters(rewriting="off"), "optimization { graph { level: 2 } }"])
@pytest.mark.parametrize(("op", "dtype"), [("Div", np.int32), ("Div", np.int64), ("Mod", np.int64)])
def test_a_fatal_division(each_server, name, op, dtype, config):
    least = np.iinfo(dtype).min
    good = [([least, -7, 7], [1, -1, 2]), ([7, 8], [3]), ([], [3])]
    bad = [([1, 2], [1, 0]), ([0, least], [-1])]
    model = dividing([make_node(op, ["a", "b"], ["y"], name="share")], dtype)
    good, bad = ([operands(*pair, dtype) for pair in pairs] for pairs in (good, bad))
    check(each_server, name, model, good, bad, f"{DIVISION} {op} node share", config)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
def test_other_integers(each_server, name, dtype):
    limits, model = np.iinfo(dtype), dividing([make_node("Mod", ["a", "b"], ["y"])], dtype)
    good = operands([limits.min, limits.max, 5], [3, limits.max - 1, limits.max], dtype)
    check(each_server, name, model, [good], [operands([1], [0], dtype)], DIVISION)


def by_a_size():
    return dividing([make_node("Div", ["a", "size"], ["y"]), make_node("Shape", ["b"], ["size"])])


def in_loop():
    """Nothing in the body declares a type."""
    nodes = [make_node("Size", ["b"], ["size"]), make_node("Div", ["kept", "size"], ["next"])]
    ports = [value("step", [], np.int64), value("go", [], bool), helper.make_empty_tensor_value_info("kept")]
    body = make_graph(nodes, "body", ports, [ports[1], helper.make_empty_tensor_value_info("next")])
    return dividing(
        [make_node("Loop", ["turns", "", "a"], ["y"], body=body)], constants={"turns": np.array(2)}
    )


def in_function():
    model = dividing([make_node("share", ["a", "b"], ["y"], domain="local")])
    nodes = [make_node("Size", ["q"], ["size"]), make_node("Mod", ["p", "size"], ["r"])]
    model.functions.append(
        helper.make_function("local", "share", ["p", "q"], ["r"], nodes, model.opset_import)
    )
    return model


@pytest.mark.parametrize("build", [by_a_size, in_loop, in_function])
def test_a_divisor_from_an_empty_shape(each_server, name, build):
    check(each_server, name, build(), [operands([9, 20], [0, 0])], [operands([9], [])], DIVISION)


def test_a_divisor_that_a_request_may_override(each_server, name):
    model = dividing([make_node("Div", ["a", "b"], ["y"])], constants={"b": np.array([2])})
    config = 'input { name: "b" data_type: TYPE_INT64 dims: -1 optional: true }'
    config += 'input { name: "a" data_type: TYPE_INT64 dims: -1 }'
    check(each_server, name, model, [{"a": np.array([9])}], [operands([9], [0])], DIVISION, config)


def test_constants_that_are_divided_while_loading(each_server, name):
    nodes = [make_node("Div", ["least", "minus"], ["c"]), make_node("Add", ["a", "c"], ["y"])]
    model = dividing(nodes, constants={"least": np.array([-(2**63)]), "minus": np.array([-1])})
    # A release may put off to the first run what it cannot fold.
    with pytest.raises(InferenceServerException, match="integer division by zero, or overflow"):
        each_server.http.infer(each_server.load(name, model), operands([1], [1]))


@pytest.mark.parametrize(("dtype", "divisor"), [(np.float32, "b"), (np.int64, "cast")])
def test_floats_and_safe_constants_get_no_guard(server, name, dtype, divisor):
    nodes = [make_node("Cast", ["three"], ["cast"], to=7), make_node("Div", ["a", divisor], ["y"])]
    model, request = dividing(nodes, dtype, {"three": np.float32(3)}), operands([6], [3], dtype)
    answer, ops = run_profiled(server, name, model, request, "")
    assert_array_equal(answer["y"], [2])
    assert set(ops) == {"Div"}


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def recurrent(gates):
    return {"w": ones(1, 2 * gates, 3), "r": ones(1, 2 * gates, 2)}, {"hidden_size": 2}


# The shapes that must work, the fatal one, the constants and the attributes.
EMPTIES = {
    "ConvTranspose": ([(1, 1, 2, 2, 2)], (1, 1, 0, 2, 2), {"w": ones(1, 2, 3, 3, 3), "b": ones(2)}, {}),
    "Unique": ([(3, 2)], (3, 0), {}, {"axis": 0}),
    "InstanceNormalization": ([(1, 2, 3), (0, 2, 3)], (1, 2, 0), {"s": ones(2), "b": ones(2)}, {}),
    "RoiAlign": ([(1, 2, 3, 3)], (1, 2, 3, 0), {"r": ones(1, 4), "i": np.array([0])}, {"mode": "max"}),
    "GRU": ([(2, 1, 3)], (2, 0, 3), *recurrent(3)),
    "LSTM": ([(2, 1, 3)], (2, 0, 3), *recurrent(4)),
}
OLD_EMPTIES = {
    "Einsum": ([(3, 4)], (0, 4), {"w": ones(4, 2)}, {"equation": "ij,jk->ik"}),
    "GatherND": ([(1, 4)], (0, 4), {"i": np.array([[0]])}, {"batch_dims": 1}),
    "DFT": ([(1, 4, 1)], (1, 0, 1), {}, {}),
    "GridSample": (
        [(1, 1, 3, 3), (1, 0, 3, 3)],
        (1, 1, 0, 3),
        {"g": ones(1, 2, 2, 2)},
        {"padding_mode": "border"},
    ),
    "LpNormalization": ([(2, 3), (0, 3)], (2, 0), {}, {}),
    "RNN": ([(2, 1, 3)], (0, 1, 3), *recurrent(1)),
    "LRN": ([(1, 4, 2, 2), (0, 4, 2, 2)], (1, 0, 2, 2), {}, {"size": 3}),
    "OneHot": ([(2,)], (0,), {"depth": np.float32(3), "values": np.float32([0, 1])}, {}),
    "TopK": ([(3, 4)], (0, 4), {"k": np.array([2])}, {}),
}


@pytest.mark.parametrize(
    ("which", "op"),
    [*(("server", op) for op in EMPTIES), *(("oldest_server", op) for op in EMPTIES | OLD_EMPTIES)],
)
def test_a_fatal_empty_input(request, name, which, op):
    good, bad, constants, attributes = (EMPTIES | OLD_EMPTIES)[op]
    node = make_node(op, ["x", *constants], ["y", "places"] if op == "TopK" else ["y"], **attributes)
    model = graphs.model([node], [value("x", [None] * len(bad))], [value("y", None)], constants, opset=17)
    good, bad = [{"x": ones(*shape)} for shape in good], [{"x": ones(*bad)}]
    check(request.getfixturevalue(which), name, model, good, bad, f"an empty input in {op} node", UNREWRITTEN)


def integers(*lists):
    return [np.array(numbers, np.int64) for numbers in lists]


def corner(index, *more):
    return [ones(1, 1, 2, 2), *integers([[[[0, 1], [2, index]]]], *more)]


SIGNAL, POOLING = (
    [ones(1, 16, 1), np.array([4])],
    {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 0, 0, 0]},
)
# The op, its attributes, the inputs that must work, the fatal ones, and the error.
PARAMETERS = {
    "frame": ("STFT", {}, [*SIGNAL, None, np.array([8])], [[*SIGNAL, None, np.array([0])]], "an empty frame"),
    "window": ("STFT", {}, [*SIGNAL, ones(8)], [[*SIGNAL, ones(0)]], "an empty frame"),
}
OLD_PARAMETERS = {
    "blocks": (
        "Col2Im",
        {},
        [ones(1, 4, 9), *integers([4, 4], [2, 2])],
        [
            [ones(1, 4, 9), *integers(image, block)]
            for image, block in [([4, 4], [0, 2]), ([4, 4], [2**32] * 2), ([4, 4], [2]), ([400, 400], [2, 2])]
        ],
        "blocks that do not fit",
    ),
    "spread_blocks": (
        "Col2Im",
        {"dilations": [2, 1], "pads": [1, 0, 2, 1], "strides": [2, 3]},
        [ones(1, 6, 9), *integers([5, 8], [2, 3])],
        [[ones(1, 6, 9), *integers([500, 800], [2, 3])]],
        "blocks that do not fit",
    ),
    "batch": (
        "GatherND",
        {"batch_dims": 1},
        [ones(2, 3), *integers([[0], [1]])],
        [[ones(2, 3), *integers([[0]])]],
        "batch axes that differ",
    ),
    "index": ("MaxUnpool", POOLING, corner(19), [corner(20), corner(-1)], "an index out of range"),
    "shaped": (
        "MaxUnpool",
        POOLING,
        corner(19, [1, 1, 5, 5]),
        [corner(25, [1, 1, 5, 5])],
        "an index out of range",
    ),
    "diagonal": (
        "Trilu",
        {},
        [ones(3, 3), *integers([-1])],
        [[ones(3, 3), *integers([-(2**63)])]],
        "a diagonal of",
    ),
}


@pytest.mark.parametrize(
    ("which", "case"),
    [
        *(("server", case) for case in PARAMETERS),
        *(("oldest_server", case) for case in PARAMETERS | OLD_PARAMETERS),
    ],
)
def test_a_fatal_parameter(request, name, which, case):
    op, attributes, good, bad, reason = (PARAMETERS | OLD_PARAMETERS)[case]
    names = ["" if array is None else f"x{index}" for index, array in enumerate(good)]
    good, *bad = (
        {key: array for key, array in zip(names, arrays, strict=True) if key} for arrays in [good, *bad]
    )
    inputs = [value(key, [None] * array.ndim, array.dtype) for key, array in good.items()]
    model = graphs.model([make_node(op, names, ["y"], **attributes)], inputs, [value("y", None)], opset=18)
    check(
        request.getfixturevalue(which),
        name,
        model,
        [good],
        bad,
        f"{reason}.* in {op} node",
    )


def test_gather_nd_with_only_batch_axes(oldest_server, name):
    inputs = [value("x", [None] * 3), value("i", [None] * 2, np.int64)]
    model = graphs.model(
        [make_node("GatherND", ["x", "i"], ["y"], batch_dims=2)], inputs, [value("y", None)], opset=13
    )
    bad = {"x": ones(2, 1, 4), "i": np.array([[0], [1]])}
    check(oldest_server, name, model, [], [bad], "batch axes that differ")


# The CUDA provider leaves each of these to the CPU's kernels.
FALLBACKS = {
    "Unique": {},
    "GRU": {},
    "LSTM": {"clip": 5.0},
    "ConvTranspose": {"pads": [1, 1, 1, 0, 0, 0]},
}


@pytest.mark.gpu
@pytest.mark.parametrize("op", FALLBACKS)
def test_a_node_that_a_gpu_leaves_to_the_cpu(each_gpu_server, name, op):
    _, bad, constants, attributes = EMPTIES[op]
    node = make_node(op, ["x", *constants], ["y"], **attributes, **FALLBACKS[op])
    model = graphs.model([node], [value("x", [None] * len(bad))], [value("y", None)], constants, opset=17)
    check(each_gpu_server, name, model, [], [{"x": ones(*bad)}], f"an empty input in {op} node", UNREWRITTEN)
