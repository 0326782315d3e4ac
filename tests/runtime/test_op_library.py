"""librustops_ort.so in Python's ONNX Runtime. The last test runs this file again on the oldest release."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import helper

from harness import graphs, paths, sessions, tool

X, BETA = (np.random.default_rng(0).normal(size=shape).astype("f4") for shape in [(3, 8), (8,)])
NORMALIZED = (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5)


def layer_norm(inputs, domain="mmdeploy"):
    return graphs.one_node("LayerNorm", inputs, {"y": ("f4", 2)}, domain=domain)


@pytest.mark.parametrize("domain", ["mmdeploy", "mmcv", "", "trt.plugins"])
def test_ops_are_in_their_exporters_domains(domain):
    got = sessions.run(layer_norm({"x": X}, domain), {"x": X}, paths.OP_LIBRARY)["y"]
    np.testing.assert_allclose(got, NORMALIZED, atol=1e-5)


@pytest.mark.parametrize(
    ("rest", "shift"), [({"": X}, 0), ({"": X, "beta": BETA}, BETA)], ids=["last", "middle"]
)
def test_an_optional_input_may_be_named_with_nothing(rest, shift):
    inputs = {"x": X, **rest}
    got = sessions.run(layer_norm(inputs), graphs.feed(inputs), paths.OP_LIBRARY)["y"]
    np.testing.assert_allclose(got, NORMALIZED + shift, atol=1e-5)


def test_later_nodes_learn_an_ops_output_shape():
    resize = helper.make_node(
        "TRTBicubicInterpolate", ["x"], ["big"], domain="mmdeploy", scale_factor=[2.0, 3.0]
    )
    nodes = [resize, helper.make_node("Relu", ["big"], ["y"])]
    model = graphs.model(nodes, [graphs.value("x", ["n", 2, 4, 5])], [graphs.value("y", None)])
    assert sessions.session(model, paths.OP_LIBRARY).get_outputs()[0].shape == ["n", 2, 8, 15]


def test_sessions_come_and_go_in_any_order():
    model = layer_norm({"x": X})
    kept = sessions.session(model, paths.OP_LIBRARY)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: sessions.run(model, {"x": X}, paths.OP_LIBRARY)["y"], range(40)))
    results += kept.run(None, {"x": X})
    del kept
    gc.collect()
    results.append(sessions.run(model, {"x": X}, paths.OP_LIBRARY)["y"])
    np.testing.assert_allclose(results, [NORMALIZED] * 42, atol=1e-5)


def test_a_bad_input_raises_and_the_session_lives_on():
    session = sessions.session(layer_norm({"x": X, "gamma": BETA}), paths.OP_LIBRARY)
    with pytest.raises(Exception, match="gamma has 3 values"):
        session.run(None, {"x": X, "gamma": BETA[:3]})
    np.testing.assert_allclose(session.run(None, {"x": X, "gamma": BETA})[0], NORMALIZED * BETA, atol=1e-5)


def test_on_the_oldest_release():
    if os.environ.get("PYTHONPATH") == str(tool.OLDEST_ORT_PACKAGE):
        assert onnxruntime.__version__ == "1.19.2"
        return
    environment = {**os.environ, "PYTHONPATH": str(tool.OLDEST_ORT_PACKAGE)}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", __file__], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
