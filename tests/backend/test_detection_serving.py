"""Serves graphs that end in NMS from a real Triton, with one-line configs."""

from dataclasses import replace

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness import detections, paths, recorded

pytestmark = pytest.mark.on_gpu

ORACLES = paths.ROOT / "tests/oracles"
CASES = recorded.load(ORACLES / "detection.npz")

# What fills each output of an image with no detections. None stands for an output with no rows.
NO_DETECTIONS = {
    "batched": [0, -1, -1],
    "batched_rotated": [0, -1],
    "batched_bev": [0, -1, -1],
    "efficient": [0, 0, 0, 0],
    "nvidia_dynamic": [0, 0, 0, -1],
    "nvidia_static": [0, 0, 0, -1],
    "rotated": [None],
    "match": [None],
}


@pytest.mark.on_real_gpu
def test_an_end_to_end_yolo_agrees_with_torchvision(each_server, protocol, name):
    each_server.load(name, detections.yolo_model())
    outputs = each_server.client(protocol).infer(name, detections.yolo_head())
    with np.load(ORACLES / "yolo.npz") as expected:
        assert expected["num_dets"].tolist() == [[detections.YOLO_KEEP], [0]]
        for port in detections.YOLO_OUTPUTS:
            np.testing.assert_array_equal(outputs[port], expected[port], strict=True)


@pytest.mark.parametrize("key", NO_DETECTIONS)
def test_an_image_with_no_detections_succeeds(server, protocol, name, key):
    boxes, scores, *thresholds = CASES[key].inputs
    case = replace(CASES[key], inputs=[boxes, np.zeros_like(scores), *thresholds])
    outputs = server.client(protocol).infer(server.load(name, case.model()), case.feed())
    for (port, usual), padding in zip(case.expected().items(), NO_DETECTIONS[key], strict=True):
        expected = usual[:0] if padding is None else np.full_like(usual, padding)
        np.testing.assert_array_equal(outputs[port], expected, strict=True)


@pytest.mark.parametrize("key", ["plain_offset_0", "soft_linear"])
def test_no_boxes_give_no_rows(server, protocol, name, key):
    case = replace(CASES[key], inputs=[array[:0] for array in CASES[key].inputs])
    outputs = server.client(protocol).infer(server.load(name, case.model()), case.feed())
    for port, usual in case.expected().items():
        np.testing.assert_array_equal(outputs[port], usual[:0], strict=True)


def test_too_many_boxes_fail_the_request_and_name_the_node(server, name):
    case = replace(
        CASES["rotated"], inputs=[np.ones(shape, np.float32) for shape in [(1, 140_000, 5), (1, 1, 140_000)]]
    )
    with pytest.raises(
        InferenceServerException, match=r"NMSRotated node 'node': 19600000000 box comparisons.*limit"
    ):
        server.http.infer(server.load(name, case.model()), case.feed())
