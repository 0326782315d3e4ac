"""`rustops convert`: ONNX Runtime's standard kernels on the new model must agree with ours on the old one."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

from harness import graphs, paths, recorded, sessions, tool
from harness.small_network import image, network, save

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f4")


def assert_converts(folder, model, inputs, **options):
    out = folder / "out.onnx"
    found = tool.report("convert", save(folder, model, **options), out, status=0)
    onnx.checker.check_model(out, full_check=True)
    assert [opset.domain for opset in onnx.load(out).opset_import] == [""]
    expected = sessions.run(folder / "file0.onnx", inputs, paths.OP_LIBRARY)
    for name, array in sessions.run(out, inputs).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-4, strict=True, err_msg=name)
    return found


def cases():
    x, weight = normal(2, 4, 7, 9), normal(6, 2, 3, 2)
    conv = {"stride": [2, 1], "dilation": [1, 2], "groups": 2, "deform_groups": 2}
    parts = {"x": x, "offset": normal(2, 24, 4, 7), "mask": normal(2, 12, 4, 7), "w": weight}
    for bias in [{}, {"b": normal(6)}, {"b": normal(0)}]:
        yield (
            "MMCVModulatedDeformConv2d",
            parts | bias,
            {"padding": [1, 0], "constants": ["w", *bias], **conv},
        )
    yield "MMCVDeformConv2d", {k: parts[k] for k in ("x", "offset", "w")}, {"padding": [1, 1, 0, 0], **conv}

    grid = normal(2, 5, 6, 2)
    wild = grid.copy()
    wild[0, 0, :, 0] = wild[1, 1, :, 1] = [np.inf, -np.inf, np.nan, 1e30, -1e30, 20]
    for mode, padding, align in itertools.product(range(3), range(3), range(2)):
        attributes = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": align}
        yield "grid_sampler", {"x": x, "grid": grid if padding else wild}, attributes
    yield "grid_sampler", {"x": normal(1, 2, 3, 4, 5), "grid": normal(1, 2, 3, 4, 3)}, {}

    rois = np.array([[0, 1, 2, 9, 11], [1, -4, 3, 30, 8], [1, 5, 5, 5.5, 5.2]], "f4")
    for aligned, ratio in itertools.product(range(2), (0, 2)):
        attributes = {"aligned": aligned, "sampling_ratio": ratio, "output_height": 3, "spatial_scale": 0.5}
        yield "MMCVRoiAlign", {"x": x, "rois": rois}, attributes
    for shape in [(3,), (2, 3), (2, 4, 5), (2, 0)]:
        yield "GatherTopk", {"x": x, "indices": RNG.integers(-2, 2, shape).astype("i4")}, {}
    attention = {"q": normal(2, 3, 8), "k": normal(2, 5, 8), "v": normal(2, 5, 4)}
    yield "ScaledDotProductAttentionTRT", attention, {}
    yield "ScaledDotProductAttentionTRT", attention | {"mask": normal(3, 5)}, {"results": 2}
    for align, scale in itertools.product(range(2), ([2.0, 0.5], [23 / 7, 13 / 9])):
        yield "TRTBicubicInterpolate", {"x": x}, {"scale_factor": scale, "align_corners": align}
    yield "TRTInstanceNormalization", {"x": x, "scale": normal(4), "bias": normal(4)}, {"epsilon": 0.1}
    yield "LayerNorm", {"x": x, "gamma": normal(1, 7, 9), "beta": normal(1, 7, 9)}, {"constants": ["gamma"]}
    yield "LayerNorm", {"x": x}, {"axis": 1, "epsilon": 0.1}
    yield "LayerNorm", {"x": x}, {"gamma": normal(9).tolist(), "beta": normal(9).tolist()}
    yield "Mark", {"x": x}, {}


@pytest.mark.parametrize(("op", "inputs", "options"), list(cases()))
def test_each_form(tmp_path, op, inputs, options):
    options, rank = dict(options), next(iter(inputs.values())).ndim
    results = dict.fromkeys(["y", "z"][: options.pop("results", 1)], ("f4", rank))
    model = graphs.one_node(op, inputs, results, **options)
    found = assert_converts(tmp_path, model, graphs.feed(inputs, options.get("constants", ())))
    assert found["converted"] == [{"op": f"mmdeploy::{op}", "nodes": 1}]


PLUGINS = recorded.load(paths.ORACLES / "plugins.npz")


@pytest.mark.parametrize(
    "key", [key for key in PLUGINS if key.startswith(("dcn", "masked", "grid", "roi", "aten"))]
)
def test_plugins(tmp_path, key):
    case = PLUGINS[key]
    constants = [port for port, array in case.feed().items() if array.ndim == 0]
    outputs = {port: (array.dtype, array.ndim) for port, array in case.expected().items()}
    model = graphs.one_node(case.op, case.feed(), outputs, constants, case.domain, **case.attributes)
    assert_converts(tmp_path, model, graphs.feed(case.feed(), constants))


def test_nms(tmp_path):
    corners = RNG.uniform(0, 20, (60, 2))
    inputs = {"boxes": np.hstack([corners, corners + 8]).astype("f4"), "scores": normal(60)}
    model = graphs.one_node("NonMaxSuppression", inputs, {"y": ("i8", 1)}, domain="mmcv", iou_threshold=0.3)
    assert_converts(tmp_path, model, inputs)


def test_an_unsorted_model_with_external_weights_becomes_one_file(tmp_path):
    model = network()
    model.graph.node.reverse()
    found = assert_converts(
        tmp_path, model, image(), save_as_external_data=True, location="w", size_threshold=0
    )
    assert found["opset"] == 19
    (tmp_path / "w").unlink()
    assert sessions.run(tmp_path / "out.onnx", image())


def with_nodes(nodes, ranks, opset, constants=None):
    """Standard nodes on the tensor x, beside a custom op that needs opset 20."""
    sample = helper.make_node("grid_sampler", ["volume", "grid"], ["sampled"], domain="mmdeploy")
    inputs = {"x": normal(2, 4, 1, 6), "volume": normal(1, 1, 2, 2, 2), "grid": normal(1, 1, 1, 2, 3)}
    ports = [graphs.value(name, array.shape) for name, array in inputs.items()]
    results = [graphs.value(name, [None] * rank) for name, rank in {**ranks, "sampled": 5}.items()]
    return graphs.model([*nodes, sample], ports, results, constants, opset), inputs


def test_raising_the_opset_keeps_each_standard_ops_meaning(tmp_path):
    changed = [
        ("Squeeze", 3, {"axes": [2]}),
        ("Squeeze", 3, {}),
        ("Unsqueeze", 6, {"axes": [0, -1]}),
        ("ReduceSum", 3, {"axes": [1], "keepdims": 0}),
        ("ReduceMean", 4, {"axes": [-1]}),
        ("ReduceMax", 4, {}),
        ("Softmax", 4, {}),
        ("Softmax", 4, {"axis": -1}),
        ("LogSoftmax", 4, {"axis": -3}),
        ("Hardmax", 4, {"axis": 1}),
        ("Dropout", 4, {"ratio": 0.5}),
    ]
    nodes = [helper.make_node(op, ["x"], [f"y{i}"], **own) for i, (op, _, own) in enumerate(changed)]
    inner = helper.make_node("Unsqueeze", ["x"], ["inner"], axes=[0])
    branch = helper.make_graph([inner], "branch", [], [graphs.value("inner", [None] * 5)])
    nodes += [
        helper.make_node("Split", ["x"], ["a", "b"], axis=1),
        helper.make_node("Split", ["x"], ["c", "d"], axis=3, split=[1, 5]),
        helper.make_node("RoiAlign", ["x", "rois", "images"], ["e"], output_width=2),
        helper.make_node("Identity", ["nothing"], ["scales"]),
        helper.make_node("Resize", ["x", "nothing", "scales", "sizes"], ["g"]),
        helper.make_node("If", ["flag"], ["f"], then_branch=branch, else_branch=branch),
    ]
    ranks = {f"y{i}": rank for i, (_, rank, _) in enumerate(changed)} | dict.fromkeys("abcdeg", 4) | {"f": 5}
    constants = {"rois": np.array([[1, 0, 4, 1]], "f4"), "images": np.array([1]), "flag": np.array(True)}
    constants |= {"nothing": normal(0), "sizes": np.array([2, 4, 3, 3])}
    assert assert_converts(tmp_path, *with_nodes(nodes, ranks, 11, constants))["opset"] == 20


def test_raising_the_opset_respells_grid_sample_and_dft(tmp_path):
    nodes = [
        helper.make_node("GridSample", ["x", "points"], ["a"], mode="bicubic"),
        helper.make_node("DFT", ["signal"], ["b"]),
    ]
    constants = {"points": normal(2, 1, 3, 2), "signal": normal(1, 4, 4, 1)}
    assert_converts(tmp_path, *with_nodes(nodes, {"a": 4, "b": 4}, 17, constants))


def test_ops_without_an_exact_form_are_listed_and_kept(tmp_path):
    model, _ = with_nodes(
        [
            helper.make_node("Clip", ["x"], ["a"], "old", min=0.0),
            helper.make_node("MMCVRoiAlign", ["x", "x"], ["b"], domain="mmcv", mode="max"),
            helper.make_node("MMCVCornerPool", ["x"], ["c"], domain="mmcv", mode=0),
            helper.make_node("Mystery", ["x"], ["d"], domain="acme"),
        ],
        dict.fromkeys("abcd", 4),
        opset=10,
    )
    file = save(tmp_path, model)
    left = tool.report("convert", file, tmp_path / "out.onnx", status=1)["left"]
    assert {entry["op"]: entry["reason"] for entry in left} == {
        "acme::Mystery": "rustops does not know it",
        "mmcv::MMCVCornerPool": "it has no standard form",
        "mmcv::MMCVRoiAlign": 'the standard op\'s "max" mode gives other values',
        "mmdeploy::grid_sampler": "it needs opset 20, and Clip node 'old' cannot be raised from opset 10",
    }
    assert onnx.load(tmp_path / "out.onnx") == model
    assert "is the model itself" in tool.refusal("convert", file, file)
