"""A GPU instance is sent 8-bit pixels, and gives back only what the findings need."""

import numpy as np
import pytest

from harness.gpu_stack import SimulatedServer
from harness.pipelines import LOAD, Stage, answering, echo, encoded, request, scenery

FILES = [encoded(scenery(*size)) for size in [(37, 21), (35, 30), (37, 21)]]
NORMALIZE = {"type": "Normalize", "mean": [10, 100, 200], "std": [50, 60, 70]}
CENTERED = {"type": "Pad", "logical_or_val": 31, "add_pix_val": 1, "pad_val": [1, 2, 3]}


def on_both(cpu_server, gpu_server, name, stage, network, inputs):
    for server in (cpu_server, gpu_server):
        stage.write(server.repository / name / "1", network)
        server.load(name, None)
    return [server.http.infer(name, inputs) for server in (cpu_server, gpu_server)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "steps",
    [
        [LOAD, NORMALIZE],
        [LOAD, NORMALIZE | {"to_rgb": False}],
        [LOAD | {"color_type": "grayscale"}, NORMALIZE],
    ],
    ids=["rgb", "bgr", "grey"],
)
def test_a_gpu_makes_the_input_that_the_cpu_does(cpu_server, each_gpu_server, name, steps, dtype):
    on_cpu, on_gpu = on_both(
        cpu_server, each_gpu_server, name, Stage([*steps, CENTERED]), echo(dtype), request(*FILES)
    )
    assert on_cpu["scores"].std() > 0.5
    if isinstance(each_gpu_server, SimulatedServer):
        assert each_gpu_server.take_trace().events.count("launch normalize_picture") == len(FILES)
    np.testing.assert_equal(on_gpu, on_cpu)


@pytest.mark.gpu
def test_only_the_masks_up_to_the_last_one_kept_are_needed(cpu_server, each_gpu_server, name):
    rng = np.random.default_rng(0)
    dets = np.float32([[1, 2, 30, 20, score] for score in (0.9, 0.1, 0.6, 0.2, 0)])
    network = answering({"dets": dets, "labels": np.arange(5), "masks": rng.random((5, 8, 8), np.float32)})
    inputs = request(*FILES, score_threshold=[[0.5], [1], [0]])
    on_cpu, on_gpu = on_both(
        cpu_server, each_gpu_server, name, Stage(component="ResizeInstanceMask"), network, inputs
    )
    assert on_cpu["count"].tolist() == [[2], [0], [4]]
    np.testing.assert_equal(on_gpu, on_cpu)
