"""Our ops are found wherever exporters put them, and give what the file declares."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper
from onnx.helper import make_node
from tritonclient.utils import InferenceServerException

from harness import graphs
from harness.graphs import value

DATA = np.float32([[10, 20, 30]])
GATHER = {"data": DATA, "index": np.array([[2, 0, 1]])}
INPUTS = [value("data", [1, 3]), value("index", [1, 3], np.int64)]


def gather(source="data", result="y", domain="mmdeploy"):
    return make_node("GatherTopk", [source, "index"], [result], name="pick", domain=domain)


def in_branch():
    taken = helper.make_graph([gather(result="picked")], "then", [], [value("picked", [1, 3])])
    other = helper.make_graph([make_node("Neg", ["data"], ["minus"])], "else", [], [value("minus", [1, 3])])
    nodes = [
        make_node("ReduceMax", ["index"], ["largest"], keepdims=0),
        make_node("Cast", ["largest"], ["condition"], to=9),
        make_node("If", ["condition"], ["y"], then_branch=taken, else_branch=other),
    ]
    return graphs.model(nodes, INPUTS, [value("y", [1, 3])])


def in_loop():
    """Four turns of a three-cycle."""
    nodes = [make_node("Identity", ["go"], ["again"]), gather("carried", "next")]
    carried = [value("step", [], np.int64), value("go", [], bool), value("carried", [1, 3])]
    body = helper.make_graph(nodes, "body", carried, [value("again", [], bool), value("next", [1, 3])])
    loop = make_node("Loop", ["turns", "", "data"], ["y"], body=body)
    return graphs.model([loop], INPUTS, [value("y", [1, 3])], {"turns": np.array(4)})


def in_function():
    """The function has the name of one of our ops, and is still the one that is called."""
    model = graphs.model(
        [make_node("grid_sampler", ["data", "index"], ["y"], domain="local")], INPUTS, [value("y", [1, 3])]
    )
    opsets = [helper.make_opsetid("", 11), helper.make_opsetid("mmdeploy", 1)]
    model.functions.append(
        helper.make_function("local", "grid_sampler", ["data", "index"], ["y"], [gather()], opsets)
    )
    return model


def never_imported():
    model = graphs.model([gather()], INPUTS, [value("y", [1, 3])])
    del model.opset_import[1:]
    return model


def tensorrt_domain():
    return graphs.model([gather(domain="com.example.trt")], INPUTS, [value("y", [1, 3])])


@pytest.mark.parametrize("build", [in_branch, in_loop, in_function, never_imported, tensorrt_domain])
@pytest.mark.on_real_gpu
def test_ops_are_found(each_server, name, build):
    assert each_server.http.infer(each_server.load(name, build()), GATHER)["y"].tolist() == [[30, 10, 20]]


@pytest.mark.on_gpu
def test_an_index_out_of_range_names_the_node(server, protocol, name):
    server.load(name, tensorrt_domain())
    with pytest.raises(InferenceServerException, match=r"GatherTopk node 'pick'.*\b3\b"):
        server.client(protocol).infer(name, GATHER | {"index": np.array([[0, 3, 1]])})


def test_all_unknown_ops_are_listed_at_once(each_server, name):
    ops = [
        ("acme", "Warp"),
        ("acme", "Warp"),
        ("", "MyPlugin_TRT"),
        ("mmdeploy", "Gelu"),
        ("com.microsoft", "Gelu"),
        ("", "Neg"),
    ]
    nodes = [make_node(op, [f"v{n}"], [f"v{n + 1}"], domain=domain) for n, (domain, op) in enumerate(ops)]
    model = graphs.model([gather(result="v0"), *nodes], INPUTS, [value(f"v{len(ops)}", [1, 3])])
    with pytest.raises(InferenceServerException) as refusal:
        each_server.load(name, model)
    assert (
        "have: ai.onnx::MyPlugin_TRT (1 node), acme::Warp (2 nodes), mmdeploy::Gelu (1 node)."
        in refusal.value.message()
    )


def test_mmcvs_tensorrt_form_of_nms_is_refused(load_error):
    node = make_node("NonMaxSuppression", ["data", "data"], ["y"], max_output_boxes_per_class=5)
    assert "Serve the file from before that step" in load_error(
        graphs.model([node], INPUTS, [value("y", [5, 3], np.int64)])
    )


def detections(score):
    return {
        "boxes": np.float32([[[[0, 0, 4, 4]], [[9, 9, 12, 12]]]]),
        "scores": np.float32([[[0, score], [0, 0]]]),
    }


def batched_nms(label_type):
    settings = {"num_classes": 2, "topk": 5, "keep_topk": 2, "background_label_id": -1, "clip_boxes": 0}
    outputs = {"dets": (np.float32, 3), "labels": (label_type, 2)}
    return graphs.one_node(
        "TRTBatchedNMS", detections(0), outputs, score_threshold=0.1, iou_threshold=0.5, **settings
    )


@pytest.mark.parametrize("label_type", [pytest.param(np.int32, marks=pytest.mark.on_real_gpu), np.int64])
@pytest.mark.on_gpu
def test_labels_have_the_declared_type(each_server, name, label_type):
    answer = each_server.http.infer(each_server.load(name, batched_nms(label_type)), detections(0.5))
    assert_array_equal(answer["labels"], np.array([[1, -1]], label_type), strict=True)


@pytest.mark.on_gpu
def test_no_detections_is_a_successful_answer(each_server, protocol, name):
    client = each_server.client(protocol)
    assert client.infer(each_server.load(name, batched_nms(np.int64)), detections(0))["labels"].tolist() == [
        [-1, -1]
    ]
    for op, inputs, width, attributes in [
        (
            "NMSRotated",
            {"boxes": np.ones((1, 2, 5), np.float32)},
            3,
            {"iou_threshold": 0.5, "score_threshold": 0.1},
        ),
        ("NMSMatch", {"boxes": np.ones((1, 2, 4), np.float32)}, 4, {}),
    ]:
        inputs["scores"] = np.zeros((1, 1, 2), np.float32)
        inputs |= {} if attributes else {"iou": np.float32([0.5]), "least": np.float32([0.1])}
        each_server.load(name + op, graphs.one_node(op, inputs, {"kept": (np.int64, 2)}, **attributes))
        assert client.infer(name + op, inputs)["kept"].shape == (0, width)


@pytest.mark.parametrize("shape", [(1, 1, 2, 3), (1, 1, 6)], ids=["rank_4", "rank_3"])
@pytest.mark.on_gpu
def test_attention_has_the_declared_rank(each_server, name, shape):
    """One point in the middle of a one-pixel map reads that pixel."""
    inputs = {
        "value": np.arange(6, dtype=np.float32).reshape(1, 1, 2, 3),
        "shapes": np.int32([[1, 1]]),
        "starts": np.int32([0]),
        "locations": np.full((1, 1, 2, 1, 1, 2), 0.5, np.float32),
        "weights": np.ones((1, 1, 2, 1, 1), np.float32),
    }
    model = graphs.one_node(
        "MultiscaleDeformableAttnPlugin_TRT", inputs, {"y": (np.float32, len(shape))}, domain="nvidia"
    )
    assert_array_equal(
        each_server.http.infer(each_server.load(name, model), inputs)["y"],
        inputs["value"].reshape(shape),
        strict=True,
    )


@pytest.mark.on_gpu
def test_an_input_skipped_before_another(each_server, name):
    inputs = {"x": np.float32([[1, 3]]), "": np.float32([]), "beta": np.float32([10, 20])}
    each_server.load(name, graphs.one_node("LayerNorm", inputs, {"y": (np.float32, 2)}, domain=""))
    assert_allclose(each_server.http.infer(name, graphs.feed(inputs))["y"], [[9, 21]], atol=1e-4)
