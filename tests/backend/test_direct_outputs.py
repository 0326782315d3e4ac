"""An output that is written straight into the response is answered whenever plain ORT answers it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import sessions
from harness.graphs import parse

SHAPE = {"shape": [-1, 4]}
MODELS = {
    "stale_size": parse("(float[1,?] x) => (float[4096,4] y) { y = Reshape(x, shape) }", **SHAPE),
    "stale_rank": parse(
        """(float[1,?] x) => (float[?] y) {
            s = Abs(shape)  t = Sub(s, s)  u = Add(t, shape)  y = Reshape(x, u) }""",
        **SHAPE,
    ),
    "stale_inside": parse(
        "(float[1,?] x) => (float[?,4] y) <float[4096,4] rows> { rows = Reshape(x, shape)  y = Neg(rows) }",
        **SHAPE,
    ),
    "constant": parse(
        """(float[1,?] x) => (float[1,?] y, float[2000] table, float[2000] folded) {
            y = Neg(x)  folded = Neg(table) }""",
        table=np.arange(2000, dtype=np.float32),
    ),
    "copies": parse(
        """(float[1,?] x) => (float[1,?] y, float[1,?] z, float[1,?] w) {
            y = Identity(x)  z = Neg(x)  w = Neg(x) }"""
    ),
}


@pytest.mark.parametrize("case", MODELS)
@pytest.mark.on_real_gpu
def test_every_repeat_is_answered(each_server, name, case):
    each_server.load(name, MODELS[case], "instance_group { count: 1 kind: KIND_CPU }")
    for seed in range(4):
        inputs = {"x": np.random.default_rng(seed).random((1, 2048), np.float32)}
        answer = each_server.http.infer(name, inputs)
        for output, expected in sessions.run(MODELS[case], inputs).items():
            assert_array_equal(answer[output], expected, strict=True)
