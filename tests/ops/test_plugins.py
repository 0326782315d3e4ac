"""Other projects' plugins and mmcv's rarer ops, under their own names and domains, through the op library."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from harness import paths, recorded, sessions

CASES = recorded.load(paths.ORACLES / "plugins.npz")


def assert_gives(case, tolerance):
    outputs = sessions.run(case.model(), case.feed(), paths.OP_LIBRARY)
    for name, expected in case.expected().items():
        np.testing.assert_allclose(outputs[name], expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-5), ("f2", 2**-10)])
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_oracle(name, dtype, tolerance):
    def convert(arrays):
        return [array.astype(dtype) if array.dtype == np.float32 else array for array in arrays]

    case = CASES[name]
    assert_gives(replace(case, inputs=convert(case.inputs), outputs=convert(case.outputs)), tolerance)


def test_the_dense_shape_may_be_a_tensor_as_graph_surgeon_writes_it():
    case = CASES["pillars_flat"]
    shape = numpy_helper.from_array(np.array(case.attributes["dense_shape"]))
    assert_gives(replace(case, attributes={"dense_shape": shape}), 0)


def test_a_domain_may_be_left_to_another_library():
    program = """
from harness import paths, recorded, sessions
cases = recorded.load(paths.ORACLES / "plugins.npz")
sessions.session(cases["dcn_trt"].model(), paths.OP_LIBRARY)
print("loaded")
sessions.session(cases["dcn_contrib"].model(), paths.OP_LIBRARY)
"""
    environment = {
        **os.environ,
        "RUSTOPS_OMIT_DOMAINS": "mmcv,ai.onnx.contrib",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
    )
    assert run.stdout == "loaded\n"
    assert "ai.onnx.contrib:_DCNv2(-1) is not a registered" in run.stderr
