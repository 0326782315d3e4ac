"""`make gpu-trace`, on a graph whose operations are known."""

import json
import subprocess
import sys

import numpy as np
import onnx
from onnx import numpy_helper

from harness import paths
from harness.graphs import parse


def test_it_counts_each_model_and_names_those_that_fail(tmp_path):
    model = parse(
        """(float[1,8] x) => (float[1,3] y) {
            soft = Softplus(x)  mixed = MatMul(soft, weights)  y = mmdeploy.GatherTopk(mixed, index) }""",
        '"" : 16, "mmdeploy" : 1',
        weights=np.ones((8, 4), np.float32),
        index=[[3, 0, 1]],
    )
    data = tmp_path / "small/test_data_set_0"
    data.mkdir(parents=True)
    onnx.save(model, data.with_name("model.onnx"))
    for file, width in [("input_0.pb", 8), ("output_0.pb", 3)]:
        onnx.save_tensor(numpy_helper.from_array(np.ones((1, width), np.float32)), data / file)

    command = [sys.executable, "-m", "harness.gpu_trace", "--names", tmp_path / "absent", data.parent]
    run = subprocess.run(command, cwd=paths.TOOLS, capture_output=True, text=True)
    assert run.returncode == 1
    assert "absent" in run.stderr
    found = json.loads(run.stdout)
    # A copy in, ORT's kernel, its call of cuBLAS, our kernel, and a copy out.
    assert (found["model"], found["operations"], found["pinned_growth"]) == ("small", 5, 0)
    assert found["operations_by_name"]["launch indexing_gather"] == 1
    assert any("Softplus" in name for name in found["operations_by_name"])
    assert 1 <= found["waits"] == sum(found["waits_by_name"].values()) <= 2
