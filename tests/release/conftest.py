"""Each way of getting rustops, tried outside the checkout."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from demo import MODEL, MODEL_FILE, REPOSITORY
from demo.poster import poster
from harness.client import PROTOCOLS


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A copy of the demo's repository, in what is now the working folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(REPOSITORY, tmp_path / "models")


@pytest.fixture(scope="session")
def assert_answers():
    """Holds a server to plain ORT, running the demo's model on the standard DeformConv."""
    model = onnx.load(MODEL_FILE)
    model = onnx.version_converter.convert_version(model, 19)
    for node in model.graph.node:
        if node.domain:
            image, offset, mask, weight = node.input
            inputs = [image, weight, offset, "", mask]
            node.CopyFrom(onnx.helper.make_node("DeformConv", inputs, node.output, pads=[1] * 4))
    feed = {"input": np.asarray(poster().image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)

    def check(server):
        for protocol in PROTOCOLS:
            np.testing.assert_allclose(
                server.client(protocol).infer(MODEL, feed)["output"], expected, atol=1e-3
            )

    return check
