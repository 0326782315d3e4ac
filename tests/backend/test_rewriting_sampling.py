"""The passes that move standard sampling ops, and traced deformable attention, to our kernels."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from gpu_check.serving import NO_TF32
from harness import graphs, sessions
from harness.deform_conv import Layer
from harness.profiled import run_profiled
from harness.sampling import proposals, uniform

ATTENTION = "TracedDeformableAttention"
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }"
TRACED = np.load(Path(__file__).parents[1] / "oracles/traced_attention.npz")


def standard(op, inputs, opset, **attributes):
    first = next(iter(inputs.values()))
    return graphs.one_node(op, inputs, {"y": (first.dtype, first.ndim)}, domain="", opset=opset, **attributes)


@pytest.mark.parametrize("absent", [(), ("mask",), ("mask", "bias")], ids=["all", "no_mask", "neither"])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(4, 6, (7, 9)),
        Layer(8, 6, (9, 11), (3, 2), (2, 1), (0, 2), (1, 2), groups=2, deform_groups=4, images=2),
    ],
    ids=["plain", "general"],
)
def test_deform_conv(ops_run, layer, absent):
    tensors = {name: array for name, array in layer.tensors().items() if name not in absent}
    ops = ops_run(layer.standard(tensors), graphs.feed(tensors, ("weight", "bias")))
    assert ops == {"FusedDeformConv": 1}


@pytest.mark.parametrize(
    "options", [{"pads": [2, 0, 0, 2]}, {"constants": []}], ids=["uneven_pads", "fed_weight"]
)
def test_deform_conv_that_stays(server, name, options):
    """The oldest ORT has no such op."""
    layer = Layer(4, 6, (7, 9))
    inputs = graphs.feed(layer.tensors(), options.get("constants", ("weight", "bias")))
    assert run_profiled(server, name, layer.standard(layer.tensors(), **options), inputs)[1] == {
        "DeformConv": 1
    }


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("opset", "mode", "axes"), [(16, "bilinear", 2), (20, "linear", 2), (20, None, 3)])
def test_grid_sample(ops_run, opset, mode, axes, padding, align):
    inputs = {
        "x": uniform(-1, 1, 2, 3, *(4, 5, 6)[:axes]),
        "grid": uniform(-4, 4, 2, *(9, 8, 2)[:axes], axes),
    }
    model = standard("GridSample", inputs, opset, mode=mode, padding_mode=padding, align_corners=align)
    assert ops_run(model, inputs) == {"grid_sampler": 1}


@pytest.mark.parametrize(
    ("opset", "mode", "dtype"),
    [
        (16, "nearest", np.float32),
        (16, "bicubic", np.float32),
        (20, "cubic", np.float32),
        (20, "linear", np.float64),
    ],
)
def test_grid_sample_that_stays(ops_run, opset, mode, dtype):
    inputs = {
        "x": uniform(-1, 1, 1, 2, 4, 5).astype(dtype),
        "grid": uniform(-0.4, 0.4, 1, 3, 3, 2).astype(dtype),
    }
    assert ops_run(standard("GridSample", inputs, opset, mode=mode), inputs) == {"GridSample": 1}


def test_a_grid_that_is_not_finite_samples_zeros(each_server, name):
    inputs = {
        "x": np.ones((1, 1, 3, 3), np.float32),
        "grid": np.float32([[[[np.inf, 0], [0, np.nan], [1e30, 0]]]]),
    }
    each_server.load(name, standard("GridSample", inputs, 16))
    assert each_server.http.infer(name, inputs)["y"].tolist() == [[[[0, 0, 0]]]]


def regions(count=12, dtype=np.float32):
    """Some cross the map's edge, some are under a pixel, and the first is empty."""
    rois = proposals(count, (40, 56), images=2)
    rois[:1, 1:] = 0
    features = uniform(-1, 1, 2, 5, 10, 14).astype(dtype)
    return {"x": features, "rois": rois[:, 1:].astype(dtype), "images": rois[:, 0].astype(np.int64)}


@pytest.mark.parametrize("ratio", [None, 2])
@pytest.mark.parametrize(
    ("opset", "coordinates"), [(11, None), (16, None), (16, "half_pixel"), (16, "output_half_pixel")]
)
def test_roi_align(ops_run, opset, coordinates, ratio):
    inputs = regions()
    options = {"coordinate_transformation_mode": coordinates, "sampling_ratio": ratio}
    ops = ops_run(standard("RoiAlign", inputs, opset, output_height=3, spatial_scale=0.25, **options), inputs)
    assert (ops["StandardRoiAlign"], ops["RoiAlign"]) == (1, 0)


def test_roi_align_without_regions(ops_run):
    assert ops_run(standard("RoiAlign", regions(0), 11), regions(0))["StandardRoiAlign"] == 1


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(np.float32, {"mode": "max"}), (np.float32, {"sampling_ratio": 65}), (np.float64, {})],
)
def test_roi_align_that_stays(ops_run, dtype, options):
    inputs = regions(dtype=dtype)
    ops = ops_run(standard("RoiAlign", inputs, 16, **options), inputs)
    assert (ops["StandardRoiAlign"], ops["RoiAlign"]) == (0, 1)


def sampling_node(op, dtype):
    """A model and its inputs, whose values f16 holds exactly."""
    layer = Layer(4, 6, (7, 9))
    tensors = {
        "DeformConv": layer.tensors(),
        "GridSample": {"x": uniform(-1, 1, 2, 3, 4, 5), "grid": uniform(-1.2, 1.2, 2, 9, 8, 2)},
        "RoiAlign": regions(),
    }[op]
    for key, array in tensors.items():
        tensors[key] = array.astype(np.float16).astype(dtype) if array.dtype.kind == "f" else array
    if op == "DeformConv":
        return layer.standard(tensors), graphs.feed(tensors, ("weight", "bias"))
    return standard(op, tensors, 16, **{"spatial_scale": 0.25} if op == "RoiAlign" else {}), tensors


def check_sampling_node(server, name, op, dtype):
    [expected] = sessions.run(*sampling_node(op, np.float32)).values()
    answer, ops = run_profiled(server, name, *sampling_node(op, dtype), ONE_INSTANCE + NO_TF32)
    [answer] = answer.values()
    assert (answer.dtype, ops[op]) == (dtype, 0)
    tolerance = 1e-5 if dtype == np.float32 else 2e-3
    assert_allclose(answer, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("op", ["GridSample", "RoiAlign"])
def test_a_gpu_samples_with_our_kernels(each_gpu_server, name, op, dtype):
    check_sampling_node(each_gpu_server, name, op, dtype)


@pytest.mark.gpu
def test_a_gpu_runs_deform_conv_on_our_kernels(each_gpu_server, name):
    check_sampling_node(each_gpu_server, name, "DeformConv", np.float32)


@pytest.mark.gpu
def test_a_gpu_takes_deform_conv_in_f16(gpu_passes_server, name):
    """It gets Transposes round it, which the simulator would skip."""
    check_sampling_node(gpu_passes_server, name, "DeformConv", np.float16)


def traced(case):
    """The model, its inputs, and mmcv's output."""
    arrays = {key.split("/")[1]: TRACED[key] for key in TRACED if key.startswith(f"{case}/")}
    model, expected = onnx.load_from_string(arrays.pop("model").tobytes()), arrays.pop("output")
    return model, arrays, expected


@pytest.mark.parametrize("case", ["mmdeploy", "standard", "boxes", "fixed", "fixed_mmdeploy"])
def test_traced_attention(each_server, name, case):
    model, inputs, expected = traced(case)
    answer, ops = run_profiled(each_server, name, model, inputs)
    assert_allclose(answer["output"], expected, atol=1e-5)
    assert (ops[ATTENTION], ops["grid_sampler"] + ops["GridSample"] + ops["ReduceSum"]) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-2)])
def test_traced_attention_for_a_gpu(gpu_passes_server, name, dtype, tolerance):
    """In f16 a location is off by up to a 2,000th of the map."""
    model, inputs, expected = traced("standard")
    graph = model.graph
    for tensor in (*graph.initializer, *(own.t for node in graph.node for own in node.attribute)):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = {key: array.astype(dtype) for key, array in inputs.items()}
    answer, ops = run_profiled(gpu_passes_server, name, model, inputs)
    assert_allclose(answer["output"], expected, atol=tolerance)
    assert (ops[ATTENTION], ops["grid_sampler"] + ops["GridSample"]) == (1, 0)


def test_an_exposed_sample_is_still_computed(ops_run):
    model, inputs, _ = traced("standard")
    sampler = next(node for node in model.graph.node if node.op_type == "GridSample")
    model.graph.output.append(graphs.value(sampler.output[0], [None] * 4))
    ops = ops_run(model, inputs)
    assert (ops[ATTENTION], ops["grid_sampler"]) == (1, 1)


def altered(node):
    """Copies of a node, each with one small change."""

    def copy(inputs=node.input, outputs=node.output, **changed):
        attributes = {own.name: helper.get_attribute_value(own) for own in node.attribute} | changed
        return helper.make_node(node.op_type, inputs, outputs, **attributes)

    for position in range(len(node.input) - 1):
        inputs = list(node.input)
        inputs[position : position + 2] = inputs[position + 1], inputs[position]
        if node.op_type in ("Concat", "Sub"):
            yield copy(inputs)
    if node.op_type == "Constant":
        array = numpy_helper.to_array(node.attribute[0].t)
        for other in np.asarray(array + 1), np.flip(array):
            if not np.array_equal(other, array):
                yield copy(value=numpy_helper.from_array(np.asarray(other, array.dtype)))
    elif node.op_type == "Transpose":
        yield copy(perm=sorted(node.attribute[0].ints))
    elif node.op_type == "Split":
        yield copy(outputs=node.output[::-1])
    elif node.op_type == "GridSample":
        yield from (copy(align_corners=1), copy(mode="nearest"), copy(padding_mode="border"))


@pytest.mark.parametrize("case", ["standard", "fixed"])
def test_no_altered_attention_is_mistaken_for_the_real_one(server, name, case):
    model, inputs, original = traced(case)
    different = 0
    for index, node in enumerate(model.graph.node):
        for number, other in enumerate(altered(node)):
            variant = onnx.load_from_string(model.SerializeToString())
            variant.graph.node[index].CopyFrom(other)
            try:
                expected = sessions.run(variant, inputs)["output"]
            except (Fail, InvalidArgument, RuntimeException):
                continue
            if expected.shape == original.shape and not np.allclose(expected, original, atol=1e-4):
                different += 1
                answer, _ = run_profiled(server, f"{name}_{index}_{number}", variant, inputs)
                assert_allclose(answer["output"], expected, atol=1e-5, err_msg=str(other))
    assert different > 20
