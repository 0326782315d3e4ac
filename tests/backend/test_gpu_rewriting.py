"""The passes for a GPU: each fires where it should, and no answer changes.

They run on CPU instances as a rehearsal, or on the GPU where there is one.
"""

import json
import os

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper
from tritonclient.utils import InferenceServerException

from gpu_check.serving import NO_TF32
from harness import graphs, sessions
from harness.gpu_stack import REAL_GPU, SimulatedServer, passes_server
from harness.gpu_trace import ONE_GPU, measure
from harness.networks import Network, unet
from harness.profiled import run_profiled
from harness.random_networks import NEAREST, WIDTH, random_network, squeeze_and_excite
from harness.repository import parameters

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def servers(gpu_passes_server):
    with passes_server("tf32") as with_tf32:
        yield {True: with_tf32, False: gpu_passes_server}


@pytest.fixture
def ops_run(servers, name):
    """Checks the answer against plain ORT's on the standard form, and counts the ops that ran."""

    def check(model, standard=None, tf32=True, channels=WIDTH, dtype=np.float32, tolerance=1e-4):
        x = np.random.default_rng(1).standard_normal((2, channels, 16, 24)).astype(dtype)
        expected = sessions.run(standard or model, {"x": x.astype(np.float32)})
        config = parameters(stacking="on") + NO_TF32 * bool(REAL_GPU and not tf32)
        answer, ops = run_profiled(servers[tf32], f"{name}_{tf32}", model, {"x": x}, config)
        for output, array in expected.items():
            assert_allclose(answer[output], array, rtol=tolerance, atol=tolerance, err_msg=output)
            assert answer[output].shape == array.shape
        return ops

    return check


def between_convs(layers, opset=13):
    net = Network(WIDTH)
    y = layers(net, net.conv("x", WIDTH))
    return net.model([net.conv(y, 5, kernel=1)], opset)


def ints(net, *values):
    return net.constant(np.array(values, np.int64))


def residual_network():
    net = Network(3)
    x = net.op("Relu", net.batch_norm(net.conv("x", WIDTH, kernel=7, stride=2)))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = net.batch_norm(net.conv(net.op("LeakyRelu", net.conv(x, WIDTH, group=WIDTH)), WIDTH, kernel=1))
    return net.model([net.op("Relu", net.op("Add", y, x))])


def test_a_network_keeps_its_channels_last(ops_run):
    ops = ops_run(residual_network(), channels=3)
    assert ops == {"PadChannelsLast": 1, "ChannelsLastConv": 3, "ChannelsLastPool": 1, "Transpose": 1}


def test_without_tensor_cores_bias_residual_and_activation_take_one_launch(ops_run):
    ops = ops_run(residual_network(), channels=3, tf32=False)
    assert (ops["CombineMaps"], ops["Relu"], ops["Add"], ops["ChannelsLastConv"]) == (3, 0, 0, 0)


def in_half(model):
    """Rounds the model's constants too, and returns its f16 twin."""
    twin = onnx.ModelProto.FromString(model.SerializeToString())
    for wide, narrow in zip(model.graph.initializer, twin.graph.initializer, strict=True):
        rounded = numpy_helper.to_array(wide).astype(np.float16)
        wide.CopyFrom(numpy_helper.from_array(rounded.astype(np.float32), wide.name))
        narrow.CopyFrom(numpy_helper.from_array(rounded, wide.name))
    for port in (*twin.graph.input, *twin.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return twin


def test_f16_has_tensor_cores_without_tf32(ops_run):
    wide = residual_network()
    # Three layers each round their weight and their output to 11 bits, at values of up to 8.
    ops = ops_run(in_half(wide), wide, tf32=False, channels=3, dtype=np.float16, tolerance=1e-2)
    assert (ops["ChannelsLastConv"], ops["BatchNormalization"]) == (3, 0)


def test_a_unet(ops_run):
    ops = ops_run(unet((8, 16)), channels=3)
    assert (ops["ChannelsLastSpread"], ops["ChannelsLastConcat"], ops["Transpose"]) == (2, 2, 1)


def resized(scales=None, **attributes):
    def layers(net, y):
        if scales:
            return net.op("Resize", y, "", net.constant(np.array(scales, np.float32)), **attributes)
        kept = net.op("Slice", net.op("Shape", y), ints(net, 0), ints(net, 2))
        return net.op("Resize", y, "", "", net.op("Concat", kept, ints(net, 37, 11), axis=0), **attributes)

    return layers


def split_and_joined(net, y):
    net.nodes.append(onnx.helper.make_node("Split", [y], ["first", "second"], axis=1))
    net.channels["second"] = WIDTH // 2
    return net.op("Concat", "first", net.conv("second", 3), "second", axis=-3, channels=WIDTH + 3)


def doubled_with_a_residual(net, y):
    small = net.op("Relu", net.conv(y, WIDTH, stride=2))
    return net.op("Relu", net.op("Add", net.up_conv(small, WIDTH), y))


WINDOW = {"kernel_shape": [3, 2], "pads": [2, 0, 1, 1], "strides": [2, 1]}
FOLLOWED = {
    "nearest_sizes": resized(**NEAREST),
    "nearest_scales": resized([1, 1, 2, 1.7], **NEAREST),
    **{
        f"linear_{mode}_{bool(scales)}": resized(scales, mode="linear", coordinate_transformation_mode=mode)
        for mode in ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
        for scales in (None, [1, 1, 0.07, 2.3])
    },
    "max_pool": lambda net, y: net.op("MaxPool", y, **WINDOW),
    "average_pool": lambda net, y: net.op("AveragePool", y, **WINDOW),
    "padded_average": lambda net, y: net.op("AveragePool", y, count_include_pad=1, **WINDOW),
    "squeeze_and_excite": squeeze_and_excite,
    "pixel_mean": lambda net, y: net.op("Add", y, net.op("ReduceMean", y, axes=[-1, 2])),
    "channel_max": lambda net, y: net.op("Mul", y, net.op("ReduceMax", y, axes=[1])),
    "silu": lambda net, y: net.op("Mul", y, net.op("Sigmoid", y)),
    "pre_activation": lambda net, y: net.op("Relu", net.batch_norm(net.op("Tanh", y))),
    "prelu": lambda net, y: net.op("PRelu", y, net.random(WIDTH, 1, 1)),
    "constant_row": lambda net, y: net.op("Sub", y, net.random(24)),
    "slice": lambda net, y: net.op(
        "Slice", y, ints(net, 1, 2), ints(net, 7, 9), ints(net, 1, -1), channels=6
    ),
    "rows_joined": lambda net, y: net.op("Concat", y, y, axis=2),
    "split_and_joined": split_and_joined,
    "doubled_with_a_residual": doubled_with_a_residual,
    "residual_that_grows": lambda net, y: net.op("Add", net.conv(net.op("GlobalAveragePool", y), WIDTH), y),
}


@pytest.mark.parametrize("layers", FOLLOWED.values(), ids=FOLLOWED)
def test_a_layer_between_convolutions_needs_no_transpose(ops_run, layers):
    assert ops_run(between_convs(layers))["Transpose"] == 2


LEFT = {
    "Resize": resized([1, 1, 2, 2], mode="cubic"),
    "MaxPool": lambda net, y: net.op("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "InstanceNormalization": lambda net, y: net.op(
        "InstanceNormalization", y, net.random(WIDTH), net.random(WIDTH)
    ),
    "ConvTranspose": lambda net, y: net.op("ConvTranspose", y, net.random(WIDTH, WIDTH, 3, 3, scale=0.1)),
    "Conv": lambda net, y: net.op("Conv", y, net.random(WIDTH, WIDTH, 3, 3, scale=0.1), pads=[0, 0, 1, 1]),
}


@pytest.mark.parametrize("op", LEFT)
def test_other_layers_stay_with_onnx_runtime(ops_run, op):
    ops = ops_run(between_convs(LEFT[op]))
    assert (ops[op], ops["ChannelsLastConv"]) == (1, 2)


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUSTOPS_TEST_SEEDS", 12))))
def test_random_networks(ops_run, seed):
    ops = ops_run(random_network(seed), tf32=seed % 4 > 0)
    assert ops["ChannelsLastConv"] + ops["CombineMaps"], "nothing was taken over"


def test_a_lone_convolution_stays_with_onnx_runtime(ops_run):
    net = Network(WIDTH)
    assert ops_run(net.model([net.conv("x", WIDTH)]))["Conv"] == 1


def test_a_map_that_is_an_output_too_and_part_of_a_shape(ops_run):
    net = Network(WIDTH)
    y = net.conv(net.conv("x", WIDTH), 6, stride=2)
    sides = net.op("Concat", ints(net, 2, 1), net.op("Shape", y, start=-2), axis=0)
    ops_run(net.model([y, net.op("Relu", y), net.op("ConstantOfShape", sides)], opset=15))


def deformable(is_standard):
    """As mmcv's ModulatedDeformConv2dPack traces."""
    net = Network(WIDTH)
    x = net.op("Relu", net.conv("x", WIDTH))
    both = net.conv(x, 27)
    offset, logits = (
        net.op("Slice", both, ints(net, a), ints(net, b), ints(net, 1)) for a, b in [(0, 18), (18, 27)]
    )
    mask, weight = net.op("Sigmoid", logits), net.random(WIDTH, WIDTH, 3, 3, scale=0.1)
    if is_standard:
        y = net.op("DeformConv", x, weight, offset, "", mask, pads=[1] * 4)
    else:
        y = net.op("MMCVModulatedDeformConv2d", x, offset, mask, weight, domain="mmdeploy", padding=[1, 1])
    return net.model([net.op("Relu", net.batch_norm(y))], opset=19)


@pytest.mark.parametrize("is_standard", [False, True])
@pytest.mark.parametrize("tf32", [False, True])
def test_a_deformable_layer_takes_in_its_offsets_and_what_follows(ops_run, tf32, is_standard):
    ops = ops_run(deformable(is_standard), deformable(True), tf32)
    assert ops["FusedDeformConv"] == 1
    assert not ops.keys() & {"Slice", "Sigmoid", "BatchNormalization", "Relu"}


def test_a_picture_with_other_channels_is_refused(servers, name):
    model = residual_network()
    model.graph.input[0].CopyFrom(graphs.value("x", ["batch", "channels", "height", "width"]))
    servers[True].load(name, model)
    with pytest.raises(InferenceServerException, match="must have 3 channels"):
        servers[True].http.infer(name, {"x": np.ones((1, 4, 16, 16), np.float32)})


@pytest.mark.skipif(bool(REAL_GPU), reason="needs the stand-ins' trace")
def test_what_a_deformable_block_asks_of_the_gpu(each_gpu_server, name):
    each_gpu_server.load(name, deformable(False), ONE_GPU)
    steady = measure(each_gpu_server, name, {"x": np.ones((1, WIDTH, 16, 24), np.float32)}, requests=1)
    ours = [event for event in steady.request.operations if event.startswith(("call", "launch"))]
    assert ours == [
        *["call cudnnConvolutionBiasActivationForward"] * 2,
        "launch deform_conv_sample_wide",
        "call cublasGemmStridedBatchedEx",
        "launch channels_last_combine",
    ]
    # The Transposes at the two ends.
    assert len(steady.request.skipped) == 2


@pytest.mark.skipif(bool(REAL_GPU), reason="needs a faulty cuDNN")
def test_a_model_loads_unrewritten_if_a_rewrites_kernel_is_wrong_on_this_gpu(name):
    server = SimulatedServer()
    server.environment["SIMULATOR_CUDNN_ALWAYS_RECTIFIES"] = "1"
    with server:
        server.load(name, residual_network(), ONE_GPU)
        steady = measure(server, name, {"x": np.ones((1, 3, 16, 24), np.float32)}, requests=1)
        assert "loads without rewriting, since ChannelsLastConv failed its self-check" in server.log()
        assert steady.request.skipped
        assert not [event for event in steady.request.operations if event.startswith(("call", "launch"))]


def test_each_instance_writes_a_profile_of_its_own(each_gpu_server, name, tmp_path):
    config = "instance_group { count: 2 kind: KIND_CPU }\n" + parameters(
        profile_file_prefix=tmp_path / "profile"
    )
    each_gpu_server.unload(each_gpu_server.load(name, residual_network(), config))
    assert [bool(json.loads(file.read_text())) for file in tmp_path.iterdir()] == [True, True]
