"""What loads depends neither on the passes for speed nor on ORT's version."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx.reference import ReferenceEvaluator

from harness.graphs import parse
from harness.repository import parameters

RNG = np.random.default_rng(0)
REWRITING = pytest.mark.parametrize("rewriting", ["on", "off"])
TYPES = pytest.mark.parametrize(("dtype", "text"), [(np.float32, "float"), (np.float16, "float16")])


def normal(*shape):
    """Values that f16 holds exactly."""
    return RNG.standard_normal(shape).astype(np.float16).astype(np.float32)


def check(server, name, build, inputs, dtype, text, rewriting):
    """Against ONNX's own reference, in f32."""
    [expected] = ReferenceEvaluator(build("float")).run(None, inputs)
    server.load(name, build(text), parameters(rewriting=rewriting))
    given = {key: array.astype(dtype) if array.dtype.kind == "f" else array for key, array in inputs.items()}
    answer = server.http.infer(name, given)["y"]
    assert answer.dtype == dtype
    assert_allclose(answer, expected, atol=1e-4 if dtype == np.float32 else 2e-2)


@REWRITING
@TYPES
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_22(each_server, name, mode, dtype, text, rewriting):
    def build(text):
        return parse(
            f"""({text}[2,3,9,9] x, {text}[2,4] r) => ({text}[2,3,2,2] y) {{
                y = RoiAlign<mode="{mode}", output_height=2, output_width=2, spatial_scale=0.5>(x, r, i)
            }}""",
            '"" : 22',
            i=[1, 0],
        )

    inputs = {"x": normal(2, 3, 9, 9), "r": np.float32([[1, 1, 12, 9], [3, 2, 16, 15]])}
    check(each_server, name, build, inputs, dtype, text, rewriting)


@TYPES
def test_roi_align_in_a_branch_of_a_later_opset(server, name, dtype, text):
    def build(text):
        pooled = f"g () => ({text}[1,3,1,1] p) {{ p = RoiAlign(x, r, i) }}"
        return parse(
            f"""({text}[1,3,9,9] x, {text}[1,4] r, bool[1] c) => ({text}[1,3,1,1] y) {{
                y = If<then_branch = {pooled}, else_branch = {pooled}>(c) }}""",
            '"" : 23',
            i=[0],
        )

    inputs = {"x": normal(1, 3, 9, 9), "r": np.float32([[1, 1, 6, 7]]), "c": np.array([True])}
    check(server, name, build, inputs, dtype, text, "off")


@REWRITING
@TYPES
@pytest.mark.parametrize("rest", ["", ", b", ', "", m', ", b, m"], ids=["bare", "bias", "mask", "both"])
@pytest.mark.parametrize(("pads", "opset"), [([1, 1, 1, 1], 19), ([2, 0, 0, 2], 22)], ids=["even", "uneven"])
def test_deform_conv(each_server, name, pads, opset, rest, dtype, text, rewriting):
    inputs = {"x": normal(1, 2, 5, 5), "w": normal(3, 2, 3, 3), "o": normal(1, 18, 5, 5)}
    inputs |= {key: array for key, array in [("b", normal(3)), ("m", normal(1, 9, 5, 5))] if key in rest}

    def build(text):
        ports = ", ".join(f"{text}{list(array.shape)} {key}" for key, array in inputs.items())
        node = f"y = DeformConv<kernel_shape=[3,3], pads={pads}>(x, w, o{rest})"
        return parse(f"({ports}) => ({text}[1,3,5,5] y) {{ {node} }}", f'"" : {opset}')

    check(each_server, name, build, inputs, dtype, text, rewriting)


@REWRITING
def test_our_ops_in_nested_functions_with_attributes(each_server, name, rewriting):
    """As torch's export_modules_as_functions writes them."""
    opsets = '"" : 17, "mmcv" : 1, "net" : 1'
    inputs = {"x": normal(1, 2, 5, 5), "o": normal(1, 18, 5, 5), "m": normal(1, 9, 5, 5)}
    ports, weights = (
        "float[1,2,5,5] x, float[1,18,5,5] o, float[1,9,5,5] m",
        {"w": normal(2, 2, 3, 3), "b": normal(2)},
    )
    model = parse(
        f"""({ports}) => (float[1,2,5,5] y) {{
            first = net.Block<edge=[1,1]>(x, o, m, w, b)  y = net.Block<edge=[1,1]>(first, o, m, w) }}
        <domain: "net", opset_import: [{opsets}]> Block <edge> (x, o, m, w, b) => (y) {{
            d = net.Layer<border: ints = @edge>(x, o, m, w, b)  y = Relu(d) }}
        <domain: "net", opset_import: [{opsets}]> Layer <border, step> (x, o, m, w, b) => (d) {{
            d = mmcv.MMCVModulatedDeformConv2d<padding: ints = @border, stride: ints = @step>(x, o, m, w, b)
        }}""",
        opsets,
        **weights,
    )
    standard = parse(
        f"""({ports}) => (float[1,2,5,5] y) {{ d = DeformConv<pads=[1,1,1,1]>(x, w, o, b, m)  r = Relu(d)
            e = DeformConv<pads=[1,1,1,1]>(r, w, o, "", m)  y = Relu(e) }}""",
        '"" : 19',
        **weights,
    )
    answer = each_server.http.infer(each_server.load(name, model, parameters(rewriting=rewriting)), inputs)
    assert_allclose(answer["y"], ReferenceEvaluator(standard).run(None, inputs)[0], atol=1e-4)
