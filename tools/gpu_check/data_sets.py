"""ONNX test-data sets, and whether a model's outputs agree with one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from gpu_check.report import require
from harness.graphs import Array, Tensors

# Absolute up to 1, and relative beyond. Other types must be equal.
TOLERANCES = {"float32": 1e-3, "float16": 3e-2}
# The shares that may differ, because a value beside a threshold can fall on either side of it.
STRAY_ELEMENTS = 0.001
STRAY_DETECTIONS = 0.02
# Centre, size, angle and score.
ROTATED_COLUMNS = 6


@dataclass(frozen=True)
class DataSet:
    inputs: Tensors
    outputs: Tensors


def read(model: Path) -> list[DataSet]:
    graph = onnx.load(model, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [port.name for port in graph.input if port.name not in constants]
    outputs = [port.name for port in graph.output]

    def tensors(folder: Path, kind: str, names: Sequence[str]) -> Tensors:
        files = {name: folder / f"{kind}_{index}.pb" for index, name in enumerate(names)}
        return {name: numpy_helper.to_array(onnx.load_tensor(file)) for name, file in files.items()}

    folders = sorted(model.parent.glob("test_data_set_*"))
    require(folders, f"{model.parent} has no test_data_set_* folder")
    return [
        DataSet(tensors(folder, "input", inputs), tensors(folder, "output", outputs)) for folder in folders
    ]


def compare(actual: Tensors, expected: Tensors) -> None:
    # The number of detections depends on how an engine pads them.
    free_axes = [1] if "dets" in expected else []
    for name, want in expected.items():
        got = actual[name]
        got_shape, want_shape = (
            [n for i, n in enumerate(a.shape) if i not in free_axes] for a in (got, want)
        )
        found = f"{name} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}"
        require((got.dtype, got_shape) == (want.dtype, want_shape), found)
        # Rounding makes no NaN or infinity, so not even a stray one is excused.
        if want.dtype.kind == "f":
            wild, expected_wild = (np.count_nonzero(~np.isfinite(array)) for array in (got, want))
            require(wild <= expected_wild, f"{name} has {wild} values that are not finite")
    if free_axes:
        paired, total = paired_detections(actual, expected)
        return require(paired >= total * (1 - STRAY_DETECTIONS), f"only {paired} of {total} detections agree")
    for name, want in expected.items():
        share = 1 - _agrees(actual[name], want).mean() if want.size else 0
        require(share <= STRAY_ELEMENTS, f"{share:.1%} of {name} differs")


def _agrees(got: Array, want: Array) -> Array:
    allowed = TOLERANCES.get(want.dtype.name)
    if allowed is None:
        return np.asarray(got == want)
    return np.isclose(got, want, rtol=allowed, atol=0, equal_nan=True) | np.isclose(got, want, 0, allowed)


def paired_detections(actual: Tensors, expected: Tensors) -> tuple[int, int]:
    """How many agree, of how many. mmdeploy gives each box a row of each output, and near ties swap rows."""
    paired = total = 0
    for image in range(len(expected["dets"])):
        got, want = (_detections(outputs, image) for outputs in (actual, expected))
        is_taken = np.zeros(len(got["dets"]), bool)
        for row, box in enumerate(want["dets"]):
            for other in np.flatnonzero(~is_taken & _agrees(got["dets"], box).all(axis=1)):
                if all(
                    _agrees(got[name][other], want[name][row]).mean() >= 1 - STRAY_ELEMENTS for name in want
                ):
                    is_taken[other] = True
                    break
        paired += int(is_taken.sum())
        total += max(len(got["dets"]), len(want["dets"]))
    return paired, total


def _detections(outputs: Tensors, image: int) -> Tensors:
    """One image's rows, without the padding, whose score is 0."""
    is_real = outputs["dets"][image, :, -1] != 0
    rows = {name: array[image, is_real] for name, array in outputs.items()}
    if rows["dets"].shape[1] == ROTATED_COLUMNS:
        # Half a turn leaves a box as it was.
        doubled = 2 * rows["dets"][:, 4:5]
        rows["dets"] = np.hstack([np.delete(rows["dets"], 4, axis=1), np.cos(doubled), np.sin(doubled)])
    return rows
