"""Every op loads and runs in f32 and f16, with and without its optional inputs, on the oldest release too."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from harness import paths, recorded, sessions, tool
from harness.deform_conv import Layer
from harness.recorded import Recording

ORACLES = paths.ROOT / "tests/oracles"
# The inputs that a node must have, where it may have more.
REQUIRED_INPUTS = {
    "MMCVModulatedDeformConv2d": 4,
    "MMCVDeformRoIPool": 2,
    "EfficientNMS_TRT": 2,
    "MMCVMaskedConv2d": 3,
    "Plugin": 3,
    "LayerNorm": 1,
    "TRTLayerNormalizationv2": 1,
    "ScaledDotProductAttentionTRT": 3,
}


def recordings():
    for case in recorded.load(ORACLES / "detection.npz").values():
        anchors = (
            [case.inputs[0].reshape(len(case.inputs[0]), -1, 4)] if case.op == "EfficientNMS_TRT" else []
        )
        yield replace(case, inputs=[*case.inputs, *anchors])
    yield from recorded.load(ORACLES / "tensor.npz").values()
    yield from (case for case in recorded.load(ORACLES / "plugins.npz").values() if case.op != "bev_pool_v2")
    with np.load(ORACLES / "sampling.npz") as arrays:
        for case in json.loads(str(arrays["cases"])):
            inputs = [arrays[key] for key in case["inputs"].values()]
            output = arrays[case["output"]]
            yield Recording(case["op"], inputs, [output], case["attributes"])
            if case["op"] == "MMCVMultiScaleDeformableAttention":
                yield Recording("MultiscaleDeformableAttnPlugin_TRT", inputs, [output[..., None]])
    x, offset, mask, weight, bias = Layer(4, 4, (5, 6)).tensors().values()
    yield Recording("MMCVModulatedDeformConv2d", [x, offset, mask, weight, bias], [x], {"padding": 1})
    yield Recording("MMCVDeformConv2d", [x, offset, weight], [x], {"padding": 1})


FULLEST = {case.op: case for case in sorted(recordings(), key=lambda case: len(case.inputs))}
INDEX = (paths.ROOT / "docs/ops.md").read_text().split("\n## ")[0]
OPS = [line[3:].split("]")[0] for line in INDEX.splitlines() if line.startswith("| [")]


@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("op", OPS)
def test_it_runs(op, dtype):
    def convert(arrays):
        return [array.astype(dtype) if array.dtype == np.float32 else array for array in arrays]

    case = FULLEST[op]
    for count in {len(case.inputs), REQUIRED_INPUTS.get(op, len(case.inputs))}:
        node = replace(case, inputs=convert(case.inputs[:count]), outputs=convert(case.outputs))
        outputs = sessions.run(node.model(), node.feed(), paths.OP_LIBRARY)
        assert [array.dtype for array in outputs.values()] == [array.dtype for array in node.outputs]


def test_on_the_oldest_release():
    program = "import onnxruntime, pytest; assert onnxruntime.__version__ == '1.19.2'; exit(pytest.main())"
    subprocess.run(
        [sys.executable, "-c", program, f"{__file__}::test_it_runs"],
        env={**os.environ, "PYTHONPATH": str(tool.OLDEST_ORT_PACKAGE)},
        check=True,
    )
