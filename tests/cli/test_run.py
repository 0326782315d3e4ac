"""`rustops run`, and the tensor files that every command reads."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from harness import graphs, paths, sessions, tool
from harness.small_network import INPUT, NODES, OUTPUT, image, network, save

TYPES = ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]


@pytest.fixture
def model(tmp_path):
    return save(tmp_path, network())


def identities(arrays):
    ports = [
        [graphs.value(name + end, a.shape, a.dtype.str[1:]) for name, a in arrays.items()]
        for end in ("", "'")
    ]
    return graphs.model([helper.make_node("Identity", [name], [name + "'"]) for name in arrays], *ports)


def outputs(folder, model, *options):
    tool.report("run", model, "--save", folder / "out.npz", *options, status=0)
    return dict(np.load(folder / "out.npz"))


def assert_close(got, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, atol=1e-4, strict=True, err_msg=name)


@pytest.mark.parametrize("runtime", [[], ["--onnxruntime", paths.OLDEST_ORT]])
def test_all_layers_match_a_graph_with_every_tensor_as_an_output(tmp_path, runtime):
    exposed, backwards = network(), network()
    exposed.graph.output.extend(graphs.value(node.output[0], None) for node in exposed.graph.node[:-1])
    backwards.graph.node.reverse()
    file = save(tmp_path, backwards, save_as_external_data=True, location="weights.bin", size_threshold=0)
    got = outputs(tmp_path, file, "--inputs", save(tmp_path, image()), "--all-layers", *runtime)
    expected = image() | sessions.run(exposed, image(), paths.OP_LIBRARY)
    assert got.keys() == expected.keys()
    assert_close(got, expected)


def test_layers_reach_into_branches_and_through_sequences(tmp_path):
    def branch(op):
        return helper.make_graph([helper.make_node(op, ["part"], [op])], op, [], [graphs.value(op, None)])

    nodes = [
        helper.make_node("SplitToSequence", ["x"], ["rows"]),
        helper.make_node("Constant", [], ["one"], value=numpy_helper.from_array(np.array(1))),
        helper.make_node("SequenceAt", ["rows", "one"], ["part"]),
        helper.make_node("If", ["flag"], ["y"], then_branch=branch("Neg"), else_branch=branch("Abs")),
    ]
    ports = [graphs.value("x", [3, 2]), graphs.value("flag", [], bool)]
    inputs = {"x": np.arange(6, dtype="f4").reshape(3, 2), "flag": np.array(True)}
    file = save(tmp_path, graphs.model(nodes, ports, [graphs.value("y", None)]))
    got = outputs(tmp_path, file, "--inputs", save(tmp_path, inputs), "--all-layers")
    assert_close(got, {"part": inputs["x"][1:2], "y": -inputs["x"][1:2]})


def test_every_way_that_numpy_saves_an_array_is_read(tmp_path):
    values = np.arange(24).reshape(2, 3, 4)
    arrays = {code: values.astype(code) for code in TYPES} | {
        "fortran": values.astype("f4").T,
        "big-endian": values.astype(">f4"),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), "f4"),
        "../größe.npy": values,
    }
    np.savez_compressed(tmp_path / "in.npz", **arrays)
    got = outputs(tmp_path, save(tmp_path, identities(arrays)), "--inputs", tmp_path / "in.npz")
    for name, array in arrays.items():
        np.testing.assert_array_equal(got[name + "'"], array.astype(array.dtype.str[1:]), strict=True)


def test_npy_files_and_test_data_folders_carry_the_same_tensors(tmp_path, model):
    expected = sessions.run(model, image(), paths.OP_LIBRARY)
    np.save(tmp_path / "in.npy", image()[INPUT])
    tool.report("run", model, "--inputs", tmp_path / "in.npy", "--save", tmp_path / "set_0", status=0)
    written = onnx.load_tensor(tmp_path / "set_0/output_0.pb")
    assert_close({written.name: numpy_helper.to_array(written)}, expected)
    for source in [tmp_path / "set_0", f"{INPUT}={tmp_path / 'in.npy'}"]:
        tool.report("run", model, "--inputs", source, "--save", tmp_path / "out.npy", status=0)
        assert_close({OUTPUT: np.load(tmp_path / "out.npy")}, expected)
    assert "already holds" in tool.refusal("run", model, "--inputs", source, "--save", tmp_path / "set_0")


def test_random_inputs_follow_the_shape_and_the_seed(tmp_path, model):
    first, again, other = (
        outputs(tmp_path, model, "--shape", f"{INPUT}=3x3x6x5", "--seed", seed)[OUTPUT] for seed in (1, 1, 2)
    )
    assert first.shape == (3, 2, 6, 5)
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_profile_accounts_for_the_run(model):
    profile = tool.report(
        "run", model, "--shape", f"{INPUT}=1x3x32x32", "--profile", "--no-rewriting", status=0
    )["profile"]
    deform = next(cost for cost in profile["by_node"] if cost["name"] == NODES[5])
    assert (deform["op"], deform["calls"], profile["runs"]) == ("MMCVModulatedDeformConv2d", 1, 5)
    by_op, by_node = (sum(cost["ms"] for cost in profile[kind]) for kind in ("by_op", "by_node"))
    assert by_op == pytest.approx(by_node) and 0 < by_op <= profile["total_ms"]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": image()[INPUT]}, f"no input 'x'. Its inputs are: '{INPUT}'"),
        ({INPUT: image()[INPUT][:, :2]}, "shape [2, 2, 10, 12], but the model takes [batch, 3, h, w]"),
        ({INPUT: image()[INPUT][0]}, "shape [3, 10, 12], but"),
        ({INPUT: image()[INPUT].astype("f8")}, "is f64, but the model takes f32"),
        ({INPUT: np.array(["text"])}, "not a plain number"),
        ({INPUT: np.array([None])}, "not a plain number"),
        ({}, "holds no tensor"),
    ],
)
def test_a_wrong_input_is_named(tmp_path, model, arrays, cause):
    assert cause in tool.refusal("run", model, "--inputs", save(tmp_path, arrays))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], f"--shape {INPUT}="),
        (["--shape", "x=1"], "no input 'x'"),
        (["--shape", f"{INPUT}=1x3x99999x99999"], "over the limit"),
        (["--shape", f"{INPUT}=1x3x{2**62}x{2**62}"], "too large"),
        (["--inputs", "absent.npz"], "cannot read absent.npz"),
        (["--shape", f"{INPUT}=1x3x4x4", "--save", "out.csv"], "must end in .npz"),
        (["--shape", f"{INPUT}=1x3x4x4", "--save", "absent/out.npz"], "cannot write absent/out.npz"),
        (["--shape", f"{INPUT}=1x3x4x4", "--op-library", "absent.so"], "cannot load absent.so"),
        (["--shape", f"{INPUT}=1x3x4x4", "--onnxruntime", "absent.so"], "ONNX Runtime was not found"),
    ],
)
def test_a_wrong_option_is_named(model, options, cause):
    assert cause in tool.refusal("run", model, *options)


@pytest.mark.parametrize("ending", [".npy", ".npz"])
def test_a_tensor_file_that_is_cut_short_is_refused(tmp_path, model, ending):
    path = tmp_path / f"in{ending}"
    np.save(path, image()[INPUT]) if ending == ".npy" else np.savez(path, **image())
    whole = path.read_bytes()
    for length in (0, 7, 60, len(whole) // 2):
        path.write_bytes(whole[:length])
        assert f"cannot read {path}" in tool.refusal("run", model, "--inputs", path)


def test_a_failing_layer_is_named_and_nothing_is_saved(tmp_path):
    node = helper.make_node("Reshape", ["x", "shape"], ["y"], "culprit")
    broken = graphs.model(
        [node], [graphs.value("x", ["n"])], [graphs.value("y", None)], {"shape": np.array([7])}
    )
    file = save(tmp_path, broken)
    for options in ([], ["--all-layers"]):
        assert "culprit" in tool.refusal("run", file, "--save", tmp_path / "out.npz", *options)
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("content", [b"", b"not a model\n", network().SerializeToString()[:3000]], ids=len)
def test_every_command_refuses_a_file_that_is_no_model(tmp_path, content):
    path, out = tmp_path / "bad.onnx", tmp_path / "out"
    path.write_bytes(content)
    for verb, *rest in (
        ["inspect"],
        ["run"],
        ["init", out],
        ["convert", out],
        ["compare", "--against", "cpu"],
    ):
        assert f"{path}: it is not an ONNX model" in tool.refusal(verb, path, *rest)
    assert not out.exists()
