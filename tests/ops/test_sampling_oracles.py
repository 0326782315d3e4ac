"""Holds the sampling ops, loaded into ONNX Runtime, to outputs of PyTorch and mmcv."""

from dataclasses import replace

import numpy as np
import pytest

from harness import paths, sessions
from harness.sampling import recorded_nodes

CASES = recorded_nodes()
ONE_OF_EACH = {node.op: (node, output) for node, output in CASES}


def run(node, **options):
    return sessions.run(node.model(**options), node.inputs, paths.OP_LIBRARY)["output"]


@pytest.mark.parametrize(("node", "expected"), CASES, ids=[node.op for node, _ in CASES])
def test_matches_the_oracle(node, expected):
    np.testing.assert_allclose(run(node), expected, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("op", ONE_OF_EACH)
def test_f16_features_go_with_f32_coordinates(op):
    node, expected = ONE_OF_EACH[op]
    features = {"input", "value", "depth", "feat", "level0", "level1", "level2", "level3"} & set(node.inputs)
    inputs = node.inputs | {name: node.inputs[name].astype(np.float16) for name in features}
    output = run(replace(node, inputs=inputs))
    np.testing.assert_allclose(output, expected.astype(np.float16), rtol=2e-3, atol=2e-3, strict=True)


@pytest.mark.parametrize("op", ONE_OF_EACH)
def test_the_output_shape_is_inferred(op):
    node, expected = ONE_OF_EACH[op]
    session = sessions.session(node.model(fixed_shapes=True), paths.OP_LIBRARY)
    assert session.get_outputs()[0].shape == list(expected.shape)


@pytest.mark.parametrize("domain", ["nvidia", "trt.plugins"])
def test_nvidias_attention_keeps_the_heads_apart(domain):
    node, expected = ONE_OF_EACH["MMCVMultiScaleDeformableAttention"]
    output = run(replace(node, op="MultiscaleDeformableAttnPlugin_TRT", output_rank=4), domain=domain)
    by_head = expected.reshape(*expected.shape[:2], *node.inputs["value"].shape[2:])
    np.testing.assert_allclose(output, by_head, rtol=0, atol=1e-5, strict=True)


def test_a_bad_image_index_names_the_node():
    node, _ = ONE_OF_EACH["MMCVMultiLevelRoiAlign"]
    rois = node.inputs["rois"].copy()
    rois[4, 0] = 2
    with pytest.raises(Exception, match=r"'node'.*RoI 4 is outside the batch of 2"):
        run(replace(node, inputs=node.inputs | {"rois": rois}))
