"""A model of one of our ops, with an exact answer and a fault that a request can raise. For GPU tests."""

from collections.abc import Sequence

import numpy as np
import pytest

from harness.gpu_stack import REAL_GPU
from harness.graphs import Array, Tensors, parse

on_the_simulator = pytest.mark.skipif(
    REAL_GPU is not None, reason="needs the simulator's trace or its two GPUs"
)

WIDTH = 600
# A GpuServer moves this to its last GPU.
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }\n"
OPSETS = '"" : 16, "mmdeploy" : 1'
# Each output row depends on all of its input row, so that one written over the other too early shows.
PICKER = parse(
    f"(float[n,{WIDTH}] x, int64[n,{WIDTH}] index) => (float[n,{WIDTH}] y)"
    " { y = mmdeploy.GatherTopk(x, index) }",
    OPSETS,
)


def picking(seed: int | Sequence[int], rows: int = 1) -> Tensors:
    rng = np.random.default_rng(seed)
    return {"x": rng.random((rows, WIDTH), np.float32), "index": rng.integers(WIDTH, size=(rows, WIDTH))}


def picked(inputs: Tensors) -> Array:
    return np.take_along_axis(inputs["x"], inputs["index"], 1)
