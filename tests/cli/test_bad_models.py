"""Model files that are past a limit, or on which ORT would end the process."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_graph, make_node

from harness import graphs, paths, tool
from harness.graphs import value
from harness.small_network import save

X, Y = [value("x", [2])], [value("y", [2])]
IMAGE = np.ones((1, 4, 6, 6), np.float32)
WEIGHT = np.ones((4, 4, 2, 2), np.float32)
OLDEST = ["--onnxruntime", paths.OLDEST_ORT]


def field(number, content):
    """A length-delimited protobuf field."""
    length = onnx.ModelProto(ir_version=len(content)).SerializeToString()[1:]
    return bytes([number << 3 | 2]) + length + content


def nested(depth, innermost="Neg", domain=""):
    """A node that gives "y", with branches that deep."""

    def branch(level, is_deep):
        if level == depth or not is_deep:
            node = make_node(innermost, ["x"], [f"y{level}"], domain=domain)
        else:
            node = choice(level, f"y{level}")
        return make_graph([node], "branch", [], [value(f"y{level}", [2])])

    def choice(level, output):
        sides = {"then_branch": branch(level + 1, True), "else_branch": branch(level + 1, False)}
        return make_node("If", ["flag"], [output], **sides)

    return choice(0, "y")


def with_branches(depth):
    return graphs.model([nested(depth)], [*X, value("flag", [], bool)], Y)


def calling(*bodies):
    """Function n has the nth list of nodes, or of ops to chain. The graph calls the first."""
    model = graphs.model([make_node("f0", ["x"], ["y"], domain="local")], X, Y)
    for number, body in enumerate(bodies):
        names = ["x", *(f"v{step}" for step in range(1, len(body))), "y"]
        nodes = [
            make_node(op, [names[at]], [names[at + 1]], domain="local" if op[0] == "f" else "")
            if isinstance(op, str)
            else op
            for at, op in enumerate(body)
        ]
        model.functions.append(
            helper.make_function("local", f"f{number}", ["x"], ["y"], nodes, model.opset_import)
        )
    return model


def tower(levels, calls, bottom=("Neg",)):
    return calling(*([f"f{level + 1}"] * calls for level in range(levels)), bottom)


def one_node(op, *arrays, blank=None, outputs=("y",), **attributes):
    """The first array is the input, and the others are constants."""
    names = ["x", *(f"c{at}" for at in range(1, len(arrays)))]
    node = make_node(
        op, ["" if at == blank else name for at, name in enumerate(names)], outputs, **attributes
    )
    ports = [value("x", arrays[0].shape, arrays[0].dtype)], [onnx.ValueInfoProto(name="y")]
    return graphs.model([node], *ports, dict(zip(names[1:], arrays[1:], strict=True)), opset=17)


def with_shape(**fields):
    model = one_node("Reshape", IMAGE, np.array([-1]))
    model.graph.initializer[0].CopyFrom(
        onnx.TensorProto(name="c1", data_type=onnx.TensorProto.INT64, **fields)
    )
    return model


def with_sparse(dims, **values):
    model = graphs.model([make_node("Add", ["x", "sparse"], ["y"])], X, Y)
    sparse = model.graph.sparse_initializer.add(dims=dims)
    sparse.values.CopyFrom(onnx.TensorProto(name="sparse", dims=[1], data_type=1, **values))
    sparse.indices.CopyFrom(onnx.numpy_helper.from_array(np.array([1])))
    return model


def filled(shape):
    nodes = [make_node("ConstantOfShape", ["shape"], ["zeros"]), make_node("Add", ["x", "zeros"], ["y"])]
    return graphs.model(nodes, X, Y, {"shape": np.array(shape)})


def outside(location):
    return {"data_location": 1, "external_data": [{"key": "location", "value": location}]}


LARGE_CONSTANT = make_node("Constant", [], ["y"], value=onnx.numpy_helper.from_array(np.ones(1 << 17)))
EMPTY_BODY = make_graph([], "body", [], [])
REFUSALS = {
    "limit of 12 levels": lambda: with_branches(13),
    "nest past the limit": lambda: calling([nested(7, "f1", "local")], [nested(7)]),
    "'f0' calls itself": lambda: calling(["f1"], ["f0"]),
    "'f1' calls itself": lambda: calling(["Neg"], ["f1"]),
    "limit of 32 levels": lambda: tower(5000, 1),
    "limit of 20000 calls": lambda: tower(30, 2),
    "limit of 200000 nodes": lambda: tower(3, 10, ["Neg"] * 201),
    "over the limit of 200000": lambda: field(7, field(1, b"") * 200_001),
    "written out at each call": lambda: tower(4, 10, [LARGE_CONSTANT]),
    "'f1' is given a graph": lambda: calling(
        [make_node("f1", ["x"], ["y"], domain="local", g=EMPTY_BODY)], ["Neg"]
    ),
    "limit of 2 GiB in memory": lambda: field(7, field(13, b"") * 9_000_000),
    "a kind of field that ONNX does not use": lambda: b"\x7b" * 1_000_000,
    "limit of 64 axes": lambda: graphs.unary("Neg", [1] * 65),
    "axes' names are over the limit": lambda: graphs.unary("Neg", ["n" * 20_000]),
    "a third of the memory": lambda: filled([1 << 40, 2]),
    "limit of a third of the memory": lambda: with_sparse([1 << 40, 2], float_data=[1]),
    "tensor 'sparse': '/weights' lies outside": lambda: with_sparse([2], **outside("/weights")),
    "has 1 elements, but its data has 0": lambda: with_shape(dims=[1], raw_data=b"\1"),
    "has 1099511627776 elements": lambda: with_shape(dims=[1 << 40], int64_data=[1]),
    "is not a possible shape": lambda: with_shape(dims=[1 << 62, 1 << 62, 0]),
    "'strides' must be from 1": lambda: one_node("Conv", IMAGE, WEIGHT, strides=[0, 0]),
    "'group' must be from 1": lambda: one_node("ConvTranspose", IMAGE, WEIGHT, group=0),
    "not 4294967296": lambda: one_node("DepthToSpace", IMAGE, blocksize=1 << 32),
    "'batch_dims' must be from 0": lambda: one_node("GatherND", IMAGE, np.array([[0]]), batch_dims=-7),
    "input 1 has no name": lambda: one_node("Sum", IMAGE, IMAGE, blank=1),
    "output 0 has no name": lambda: one_node("Split", IMAGE, outputs=["", "y"], axis=1),
    "'Split': output 0": lambda: calling([make_node("Split", ["x"], []), "Neg"]),
    "its body takes 0": lambda: one_node("Loop", np.array(1), np.array(True), IMAGE, body=EMPTY_BODY),
    "has fewer than 3 axes": lambda: one_node("ConvTranspose", IMAGE, np.float32(1)),
    "[0] is empty": lambda: one_node("ConvTranspose", IMAGE, WEIGHT, np.float32([])),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_a_refusal_names_its_reason(tmp_path, reason):
    model, path = REFUSALS[reason](), tmp_path / "model.onnx"
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    assert reason in tool.refusal("run", path, *OLDEST)


@pytest.mark.parametrize("runtime", [[], OLDEST], ids=["newest", "oldest"])
@pytest.mark.parametrize(
    "model",
    [
        with_branches(12),
        tower(31, 1),
        with_sparse([2], float_data=[1]),
        one_node("LayerNormalization", IMAGE, np.ones(6, np.float32), IMAGE, blank=2),
    ],
    ids=["nested", "calls", "sparse", "unnamed_bias"],
)
def test_a_model_within_the_limits_runs(tmp_path, model, runtime):
    assert tool.report("run", save(tmp_path, model), *runtime, status=0)["tensors"][0]["name"] == "y"


def test_a_file_over_2_gib_is_not_read(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(1 << 31)
    assert "protobuf's limit of 2 GiB" in tool.refusal("inspect", tmp_path)


def test_external_data_over_the_memory_is_not_read(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(1 << 43)
    (tmp_path / "model.onnx").write_bytes(
        with_shape(dims=[1 << 40], **outside("weights")).SerializeToString()
    )
    assert "a third of the memory" in tool.refusal("run", tmp_path)


@pytest.mark.parametrize("pipe", ["model.onnx", "weights"])
def test_a_pipe_is_not_waited_on(tmp_path, pipe):
    (tmp_path / "model.onnx").write_bytes(with_shape(dims=[1], **outside("weights")).SerializeToString())
    (tmp_path / pipe).unlink(missing_ok=True)
    os.mkfifo(tmp_path / pipe)
    assert f"{pipe}: it is not a regular file" in tool.refusal("run", tmp_path)
