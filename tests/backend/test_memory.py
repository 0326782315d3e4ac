"""The server's memory levels off."""

import numpy as np
from onnx.helper import make_node

from harness import graphs
from harness.deform_conv import CONSTANTS, Layer
from harness.detections import Scene, by_class
from harness.graphs import value
from harness.server import Server
from soak import cycles


def test_ten_thousand_requests_to_ops_that_use_scratch():
    layer, (boxes, scores) = Layer(16, 16, (12, 12)), Scene(200, 2, 10).draw()
    tensors, found = layer.tensors(), {"boxes": boxes, "scores": by_class(scores)}
    nms = graphs.one_node("NMSRotated", found, {"y": (np.int64, 2)}, iou_threshold=0.5, score_threshold=0.1)
    with Server() as server:
        requests = {
            server.load("deformable", layer.exported(tensors)): graphs.feed(tensors, CONSTANTS),
            server.load("rotated", nms): found,
        }
        levels = []
        for count in (1000, 5000):
            for model, inputs in [*requests.items()] * count:
                server.http.infer(model, inputs)
            levels.append(server.status("VmRSS") / 1024)
    assert levels[1] - levels[0] < 2


def test_load_cycles():
    """One copy of the weights lost in each cycle would add 70 MiB. The C heap swings by 10."""
    for levels in cycles.levels(40).values():
        assert np.median(levels[-10:]) - np.median(levels[:10]) < 20


def test_four_instances_hold_one_copy_of_the_weights():
    weights = {"w": np.ones((4096, 4096), np.float32)}
    node = make_node("MatMul", ["x", "w"], ["y"])
    model = graphs.model([node], [value("x", [1, 4096])], [value("y", [1, 4096])], weights)
    with Server() as server:
        server.load("first", graphs.unary("Neg", [1]))
        before = server.status("VmRSS")
        server.load("m", model, "instance_group { count: 4 kind: KIND_CPU }")
        assert 60 < (server.status("VmRSS") - before) / 1024 < 100


def test_ever_new_shapes_leave_nothing_behind():
    nodes = [make_node("Softmax", [f"v{index}"], [f"v{index + 1}"]) for index in range(400)]
    with Server() as server:
        server.load("m", graphs.model(nodes, [value("v0", [None])], [value("v400", [None])], opset=13))
        levels = []
        for sizes in (range(1200, 1000, -1), range(1000, 0, -1)):
            for size in sizes:
                server.http.infer("m", {"v0": np.ones(size, np.float32)})
            levels.append(server.status("VmRSS") / 1024)
    assert levels[1] - levels[0] < 3
