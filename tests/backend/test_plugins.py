"""Serves other projects' plugins from a real Triton, with one-line configs."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from tritonclient.utils import InferenceServerException

from harness import graphs, paths, recorded, sessions
from harness.deform_conv import Layer
from harness.profiled import run_profiled

CASES = recorded.load(paths.ORACLES / "plugins.npz")
EXPORTS = ["centernet", "centernet_plugin", "yolo_seg", "pointpillars"]
# One of each op. Their other names and modes take the same way through the backend.
SERVED = {case.op: key for key, case in CASES.items()}.values()
ATEN = '"" : 11, "org.pytorch.aten" : 1'


def exported(key):
    """A network that tests/oracles/make_plugin_exports.py exported, its inputs, and PyTorch's outputs."""
    with np.load(paths.ORACLES / "plugin_exports.npz") as arrays:

        def tensors(prefix):
            return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}

        model = onnx.load_from_string(arrays[f"{key}.model"].tobytes())
        return model, tensors(f"{key}.input."), tensors(f"{key}.output.")


def assert_close(answer, expected, tolerance=2e-5):
    assert answer.keys() == expected.keys()
    for port, array in expected.items():
        assert_allclose(answer[port], array, rtol=tolerance, atol=tolerance, err_msg=port, strict=True)


@pytest.mark.on_gpu
@pytest.mark.parametrize("key", SERVED)
def test_a_node_agrees_with_its_oracle(server, name, key):
    case = CASES[key]
    # A GPU's products round to TF32, in which these weights and pixels are exact, but not the samples.
    tolerance = 2e-3 if key.startswith("dcn") else 2e-5
    # Triton has no scalars.
    feed = {port: np.atleast_1d(array) for port, array in case.feed().items()}
    assert_close(server.http.infer(server.load(name, case.model()), feed), case.expected(), tolerance)


@pytest.mark.parametrize("key", EXPORTS)
def test_an_export_agrees_with_pytorch(each_server, name, key):
    model, inputs, expected = exported(key)
    assert_close(each_server.http.infer(each_server.load(name, model), inputs), expected)


def test_layers_fold_into_centernets_plugin(server, name):
    model, inputs, _ = exported("centernet_plugin")
    _, ops = run_profiled(server, name, model, inputs)
    assert (ops["FusedDeformConv"], ops["Plugin"]) == (2, 0)


def test_aten_nodes_become_our_ops(each_server, name):
    text = """(float[2,3,4] x)
    => (float[2,3,4] most, int64[2,3,4] at, float[2,3,4] layer, float[2,3,4] instance) {
        most, at = org.pytorch.aten.ATen<operator="cummax">(x, two)
        layer = org.pytorch.aten.ATen<operator="layer_norm">(x, shape, scale, scale, epsilon, yes)
        instance = org.pytorch.aten.ATen<operator="instance_norm">(
            x, "", "", "", "", yes, epsilon, epsilon, yes) }"""
    rng = np.random.default_rng(0)
    x, scale = rng.normal(size=(2, 3, 4)).astype("f4"), rng.normal(size=(3, 4)).astype("f4")
    model = graphs.parse(text, ATEN, two=2, shape=[3, 4], scale=scale, epsilon=0.25, yes=True)

    def normalised(axes):
        return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.25)

    most = np.maximum.accumulate(x, 2)
    expected = {"most": most, "at": (x[..., None, :] == most[..., None]).argmax(-1)}
    expected |= {"layer": normalised((1, 2)) * scale + scale, "instance": normalised(2)}
    assert_close(each_server.http.infer(each_server.load(name, model), {"x": x}), expected)


def test_every_missing_op_is_named_as_one(each_server, name):
    text = """(float[1,2,4] x) => (float[1,2,4] y) {
        a = MultilevelCropAndResize_TRT<plugin_version="1">(x, x, x, x, x)
        b = Plugin<name="HSwish">(a)
        c = Plugin<name="DCNv2">(b, b, b)
        d = org.pytorch.aten.ATen<operator="grid_sampler">(c, c, c, c, c)
        y = org.pytorch.aten.ATen<operator="embedding_bag">(d) }"""
    with pytest.raises(InferenceServerException) as refusal:
        each_server.load(name, graphs.parse(text, ATEN))
    missing = [
        "ai.onnx::MultilevelCropAndResize_TRT",
        "ai.onnx::Plugin[HSwish]",
        "org.pytorch.aten::ATen[embedding_bag]",
    ]
    assert f"do not have: {', '.join(f'{op} (1 node)' for op in missing)}. " in str(refusal.value)


@pytest.mark.parametrize("constants", [[], ["weight"]])
def test_deform_conv_loads_in_a_model_older_than_the_op(each_server, name, constants):
    """PyTorch's dynamo exporter writes it at any opset."""
    x, offset, mask, weight, bias = Layer(4, 4, (5, 6)).tensors().values()
    inputs = {"x": x, "weight": weight, "offset": offset, "bias": bias, "mask": mask}
    old, new = (
        graphs.one_node("DeformConv", inputs, {"y": ("f4", 4)}, constants, "", opset, pads=[1] * 4)
        for opset in (18, 19)
    )
    feed = graphs.feed(inputs, constants)
    assert_close(each_server.http.infer(each_server.load(name, old), feed), sessions.run(new, feed))


@pytest.mark.parametrize(
    ("op", "attribute", "number", "rank"), [("ReduceMax", "keepdims", 0, 0), ("Softmax", "axis", 0, 2)]
)
def test_a_list_of_one_stands_for_a_number(each_server, name, op, attribute, number, rank):
    """CUDA-PointPillars' exporter writes `keepdims = [0]`."""
    inputs = {"x": np.float32([[1, 2], [4, 3]])}
    listed, plain = (
        graphs.one_node(op, inputs, {"y": ("f4", rank)}, [], "", 13, **{attribute: value})
        for value in ([number], number)
    )
    [answer] = each_server.http.infer(each_server.load(name, listed), inputs).values()
    assert_allclose(answer.squeeze(), sessions.run(plain, inputs)["y"], rtol=1e-6)


def test_a_pillar_off_the_map_fails_only_its_request(server, name):
    case = CASES["pillars_flat"]
    server.load(name, case.model())
    with pytest.raises(InferenceServerException, match=r"PPScatterPlugin node 'node'.*pillar 10"):
        server.http.infer(name, replace(case, inputs=[*case.inputs[:2], np.int32([11])]).feed())
    assert_close(server.http.infer(name, case.feed()), case.expected())
