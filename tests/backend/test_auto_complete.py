"""What a configuration may leave out, and what it must get right."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from harness import graphs, repository
from harness.graphs import unary, value
from harness.repository import parameters, port
from harness.server import Server


def shapes(config):
    return [entry["dims"] for entry in config["input"] + config["output"]]


def test_one_line_is_a_whole_config(server, name):
    config = server.config(server.load(name, unary("Neg", ["batch", 3, "width"])))
    assert config["max_batch_size"] == 4
    assert "dynamic_batching" in config
    assert shapes(config) == [[3, -1], [3, -1]]
    assert [(group["kind"], group["count"]) for group in config["instance_group"]] == [("KIND_CPU", 2)]
    metadata = server.http.raw.get_model_metadata(name)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3, -1]}]


@pytest.mark.parametrize(
    ("source", "result", "reason"),
    [
        (["batch", 2], ["boxes", 2], "'y' [boxes, 2] and 'x' [batch, 2] begin with different axes"),
        ([None, 2], [None, 2], "'x' [?, 2] does not begin with a named, dynamic axis"),
        ([5, 2], [5, 2], "'x' [5, 2] does not begin with a named, dynamic axis"),
    ],
)
def test_batching_needs_one_named_axis(server, name, source, result, reason):
    server.load(
        name,
        graphs.model([helper.make_node("Neg", ["x"], ["y"])], [value("x", source)], [value("y", result)]),
    )
    assert server.config(name)["max_batch_size"] == 0
    assert f"{name}: serving unbatched, since {reason}" in server.log()
    assert server.http.infer(name, {"x": np.ones((5, 2), np.float32)})["y"].shape == (5, 2)


@pytest.mark.parametrize(
    ("config", "limit", "dims", "has_scheduler"),
    [
        ("max_batch_size: 9", 9, [2], True),
        ("max_batch_size: 1", 1, [2], False),
        (parameters(batching="off"), 0, [-1, 2], False),
        (port("input", "x", "FP32", [2]), 4, [2], True),
        (port("input", "x", "FP32", [-1, 2]), 0, [-1, 2], False),
        (
            "max_batch_size: 8" + port("input", "x", "FP32", [2]) + port("output", "y", "FP32", [2]),
            8,
            [2],
            False,
        ),
    ],
    ids=["limit", "one", "off", "rows_listed", "batch_listed", "complete"],
)
def test_what_the_user_wrote_is_obeyed(server, name, config, limit, dims, has_scheduler):
    completed = server.config(server.load(name, unary("Neg", ["n", 2]), config))
    assert (completed["max_batch_size"], shapes(completed)) == (limit, [dims, dims])
    assert ("dynamic_batching" in completed) == has_scheduler


def test_an_output_of_unknown_rank_is_served(server, name):
    server.load(
        name,
        graphs.model([helper.make_node("Neg", ["x"], ["y"])], [value("x", ["n", 2])], [value("y", None)]),
    )
    assert server.http.infer(name, {"x": np.ones((3, 2), np.float32)})["y"].shape == (3, 2)


@pytest.mark.parametrize(("default", "has_scheduler"), [(0, False), (1, False), (16, True)])
def test_the_default_limit_is_a_flag(default, has_scheduler):
    with Server(flags=[f"--backend-config=rustops,default-max-batch-size={default}"]) as server:
        config = server.config(server.load("m", unary("Neg", ["n", 2])))
    assert (config["max_batch_size"], "dynamic_batching" in config) == (default, has_scheduler)


def test_a_model_with_no_config_file(server):
    version = repository.add(server.repository, "bare.rustops", unary("Neg", ["n", 2]))
    (version.parent / "config.pbtxt").unlink()
    (version / "model.onnx").rename(version / "model.rustops")
    server.http.raw.load_model("bare.rustops")
    assert server.http.infer("bare.rustops", {"x": np.float32([[1, 2]])})["y"].tolist() == [[-1, -2]]


X, Y = port("input", "x", "FP32", [5, 2]), port("output", "y", "FP32", [5, 2])


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (port("input", "z", "FP32", [5, 2]) + Y, "the graph has no input 'z'; it has [\"x\"]"),
        (X + port("output", "z", "FP32", [5, 2]), "the graph has no output 'z'"),
        (port("input", "x", "INT32", [5, 2]) + Y, "input 'x' is TYPE_FP32 in the graph, but TYPE_INT32"),
        (port("input", "x", "FP32", [5, -1]) + Y, "input 'x' is [5, 2] in the graph, but [5, -1]"),
        (X + port("output", "y", "FP32", [5, 3]), "output 'y' is [5, 2] in the graph, but [5, 3]"),
        (X + port("output", "y", "FP32", [10]), "output 'y' is [5, 2] in the graph, but [10]"),
        ("max_batch_size: 2", "max_batch_size is 2, but input 'x' [5, 2] has no dynamic first axis"),
        (port("input", "x", "FP32", [5, 2], "optional: true") + Y, "input 'x' cannot be optional"),
    ],
    ids=["input", "output", "type", "free", "size", "rank", "batch", "optional"],
)
def test_a_config_that_does_not_fit_is_refused(load_error, config, reason):
    assert reason in load_error(unary("Neg", [5, 2]), config)


def test_a_missing_input_is_refused(load_error):
    model = graphs.model(
        [helper.make_node("Add", ["x", "z"], ["y"])],
        [value("x", [5, 2]), value("z", [1])],
        [value("y", [5, 2])],
    )
    assert "the graph needs input 'z'" in load_error(model, X + Y)


def test_a_sequence_type_is_refused(load_error):
    result = helper.make_tensor_sequence_value_info("y", TensorProto.FLOAT, [2])
    model = graphs.model([helper.make_node("SequenceConstruct", ["x"], ["y"])], [value("x", [2])], [result])
    assert "'y' is not a tensor" in load_error(model)


@pytest.mark.parametrize(("stride", "limit"), [("two", 0), ("rows", 4)], ids=["fixed", "from_the_shape"])
def test_a_fixed_stride_across_the_batch_is_never_given_two_clients(server, name, stride, limit):
    """Each image has three rows. mmdeploy's DETR heads step by another number, as "two" does here."""
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "zero"], ["images"]),
        helper.make_node("Gather", ["shape", "one"], ["rows"]),
        helper.make_node("Range", ["zero", "images", "one"], ["image"]),
        helper.make_node("Mul", ["image", stride], ["first"]),
        helper.make_node("Add", ["first", "zero"], ["index"]),
        helper.make_node("Reshape", ["x", "flat"], ["all"]),
        helper.make_node("Gather", ["all", "index"], ["y"]),
    ]
    constants = {"zero": np.array(0), "one": np.array(1), "two": np.array(2), "flat": np.array([-1])}
    server.load(name, graphs.model(nodes, [value("x", ["n", 3])], [value("y", ["n"])], constants))
    assert server.config(name)["max_batch_size"] == limit
    answers = server.infer_together(name, [{"x": np.full((1, 3), n, np.float32)} for n in range(8)])
    assert [answer["y"].item() for answer in answers] == list(range(8))


@pytest.mark.parametrize(("first", "limit"), [(None, 4), ("other", 4), (5, 0)])
def test_a_dynamic_batcher_is_consent_to_batch(server, name, first, limit):
    model = graphs.model(
        [helper.make_node("Neg", ["x"], ["y"])], [value("x", [first, 2])], [value("y", [None, 2])]
    )
    assert server.config(server.load(name, model, "dynamic_batching {}"))["max_batch_size"] == limit
    assert server.http.infer(name, {"x": np.ones((limit or 5, 2), np.float32)})["y"].min() == -1


@pytest.mark.parametrize(
    "config", ["", port("input", "x", "FP32", [-1, 2]) + port("output", "y", "BOOL", [-1, 2])]
)
def test_an_output_with_no_declared_type_is_served(each_server, name, config):
    untyped = helper.make_empty_tensor_value_info("y")
    model = graphs.model([helper.make_node("IsNaN", ["x"], ["y"])], [value("x", ["n", 2])], [untyped])
    each_server.load(name, model, config)
    assert each_server.http.raw.get_model_metadata(name)["outputs"] == [
        {"name": "y", "datatype": "BOOL", "shape": [-1, 2]}
    ]
    assert each_server.http.infer(name, {"x": np.float32([[1, np.nan]])})["y"].tolist() == [[False, True]]


def test_our_op_may_give_an_output_with_no_declared_type(each_server, name):
    node = helper.make_node("MMCVCornerPool", ["x"], ["y"], domain="mmcv", mode=3)
    model = graphs.model([node], [value("x", ["n", 1, 1, 3])], [helper.make_empty_tensor_value_info("y")])
    answer = each_server.http.infer(each_server.load(name, model), {"x": np.float32([[[[1, 3, 2]]]])})
    assert answer["y"].tolist() == [[[[1, 3, 3]]]]
