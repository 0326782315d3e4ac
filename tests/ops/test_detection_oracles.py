"""Holds the detection and tensor ops, run through the op library, to results from PyTorch and mmcv."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

from harness import graphs, paths, recorded, sessions

CASES = recorded.load(paths.ORACLES / "detection.npz") | recorded.load(paths.ORACLES / "tensor.npz")
COUNTS_ITS_ROWS = {"NMSRotated", "NMSMatch", "NonMaxSuppression", "SoftNonMaxSuppression"}


def assert_gives(model, case, tolerance=2e-6):
    outputs = sessions.run(model, case.feed(), paths.OP_LIBRARY)
    for name, expected in case.expected().items():
        allowed = tolerance if expected.dtype.kind == "f" else 0
        np.testing.assert_allclose(outputs[name], expected, rtol=allowed, atol=allowed, strict=True)


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_the_oracle(name):
    assert_gives(CASES[name].model(), CASES[name])


@pytest.mark.parametrize("name", ["batched", "efficient", "instance_norm", "gather_boxes", "cummax_2"])
def test_takes_an_f16_first_input_beside_f32_ones(name):
    case = CASES[name]
    outputs = [array.astype(np.float16) if array.dtype == np.float32 else array for array in case.outputs]
    case = replace(case, inputs=[case.inputs[0].astype(np.float16), *case.inputs[1:]], outputs=outputs)
    assert_gives(case.model(), case, tolerance=2**-9)


# ORT does not tell the shape hook whether a node has an optional output, so only these get shapes.
REQUIRED_OUTPUTS = {
    "TRTBatchedNMS": 2,
    "TRTBatchedBEVNMS": 2,
    "ScaledDotProductAttentionTRT": 1,
    "cummax": 1,
    "cummin": 1,
}


@pytest.mark.parametrize("name", CASES)
def test_infers_its_output_shapes(name):
    case = CASES[name]
    undeclared = {port: (array.dtype, array.ndim) for port, array in case.expected().items()}
    model = graphs.one_node(
        case.op, case.feed(), undeclared, domain=case.domain, fixed_shapes=True, **case.attributes
    )
    first_known = int(case.op in COUNTS_ITS_ROWS)
    required = REQUIRED_OUTPUTS.get(case.op)
    inferred = sessions.session(model, paths.OP_LIBRARY).get_outputs()
    for port, array in zip(inferred[:required], case.outputs[:required], strict=True):
        assert port.shape[first_known:] == list(array.shape[first_known:])


def test_layer_norm_reads_tensor_attributes():
    case = CASES["layer_norm_attributes"]
    tensors = {name: numpy_helper.from_array(np.float32(values)) for name, values in case.attributes.items()}
    assert_gives(replace(case, attributes=tensors).model(), case)


def test_an_index_out_of_range_names_the_node():
    case = CASES["gather_boxes"]
    feed = case.feed() | {"input1": np.full((2, 6), 11)}
    with pytest.raises(Exception, match="GatherTopk node 'node': index 11 is out of range"):
        sessions.run(case.model(), feed, paths.OP_LIBRARY)
