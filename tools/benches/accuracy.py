"""How far an answer is from a reference."""

import numpy as np

from gpu_check.data_sets import paired_detections
from harness.graphs import Array, Tensors

# Two classes tie if their scores differ by at most this share of the row's largest score.
TIE = 1e-3


def error(actual: Tensors, expected: Tensors) -> float:
    """That of the worst output. For a detector, whose rows may swap, the share of boxes with no match."""
    if "dets" in expected:
        paired, total = paired_detections(actual, expected)
        return 1 - paired / total if total else 0
    # Unlike Python's, NumPy's max keeps a NaN.
    return float(np.max([_output_error(actual[name], want) for name, want in expected.items()]))


def _output_error(got: Array, want: Array) -> float:
    """Of floats, the L2 norm of the difference over that of the reference. Else the share that differ."""
    if got.shape != want.shape:
        return np.inf
    if want.dtype.kind != "f":
        return float(np.mean(got != want))
    wide = want.astype(np.float64)
    return float(np.linalg.norm(got - wide) / np.linalg.norm(wide))


def changed_classes(got: Array, want: Array) -> tuple[int, int]:
    """Along the last axis: how many top classes changed, and how many of those were not ties."""
    chosen = np.take_along_axis(want, got.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]
    gaps = want.max(axis=-1) - chosen
    return int(np.sum(gaps > 0)), int(np.sum(gaps > TIE * np.abs(want).max(axis=-1)))
