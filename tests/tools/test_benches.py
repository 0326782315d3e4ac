"""The measures that the benchmarks of whole models report, and their suites on a tiny classifier."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from benches import accuracy, exported
from benches.suites.zoo import gains
from benches.varied import varied
from harness import graphs, paths

PICTURE = np.random.default_rng(0).standard_normal((1, 3, 12, 20), np.float32)


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([1, 2, 3, 9], [1, 2, 3, 4], 0.25),
        ([3.0], [3.0, 3.0], np.inf),
        ([3.0, np.nan], [3.0, 4.0], np.nan),
    ],
)
def test_the_error_is_that_of_the_worst_output(got, want, error):
    actual, expected = ({"same": np.ones(2), "y": np.array(values)} for values in (got, want))
    assert accuracy.error(actual, expected) == pytest.approx(error, nan_ok=True)


def test_a_detectors_error_is_the_share_of_boxes_with_no_match():
    expected = {"dets": np.arange(1, 21, dtype="f4").reshape(1, 4, 5), "labels": np.array([[0, 1, 2, 3]])}
    actual = {"dets": expected["dets"][:, ::-1], "labels": np.array([[3, 2, 1, 7]])}
    assert accuracy.error(actual, expected) == 0.25


def test_only_a_tie_in_the_reference_excuses_a_changed_class():
    want = np.array([[10, 9.995, 0], [10, 9.9, 0], [0, 10, 0]])
    assert accuracy.changed_classes(np.array([[0, 1, 0]] * 3), want) == (2, 1)


def test_a_gain_is_over_the_faster_peer_in_f32():
    times = {"exact": 2, "fast": 1, "ORT": 4, "OpenVINO": 3, "OpenVINO bf16": 0.5}
    assert gains(times, ["exact", "fast"]) == {"exact gain": 1.5, "fast gain": 3}
    assert gains({"exact": 2}, ["exact"]) == {}


@pytest.mark.parametrize(
    "sample", [{"x": PICTURE}, {"input_ids": np.arange(99)[None], "attention_mask": np.ones((1, 99), int)}]
)
def test_varied_inputs_differ_and_keep_their_form(sample):
    drawn = [varied(sample, seed) for seed in range(50)]
    assert len({b"".join(array.tobytes() for array in inputs.values()) for inputs in drawn}) == 50
    for name, array in sample.items():
        assert {(inputs[name].shape, inputs[name].dtype) for inputs in drawn} == {(array.shape, array.dtype)}


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent has no end2end\.onnx or model\.onnx"):
        exported.read_all(tmp_path, ["absent"])


def test_the_suites_report_on_a_folder(tmp_path):
    (folder := tmp_path / "tiny").mkdir()
    nodes = [make_node("Flatten", ["x"], ["flat"]), make_node("MatMul", ["flat", "weight"], ["y"])]
    ports = [graphs.value("x", ["n", *PICTURE.shape[1:]])], [graphs.value("y", ["n", 2000])]
    weight = np.random.default_rng(1).standard_normal((PICTURE.size, 2000), np.float32)
    onnx.save(graphs.model(nodes, *ports, {"weight": weight}), folder / "model.onnx")
    np.save(folder / "input.npy", PICTURE)
    options = ["--suites", "zoo", "zoo_classes", "--threads=1", "--batches=3", "--inputs=20"]
    command = [sys.executable, "-m", "benches", f"--zoo={tmp_path}", *options]
    lines = subprocess.check_output(command, cwd=paths.TOOLS, text=True).splitlines()

    def rows(label):
        cells = (line.split("|")[2:] for line in lines if line.startswith(f"| {label} |"))
        return [[float(cell) for cell in row if cell.strip()] for row in cells]

    (ours, ort, openvino, *_, gain), (our_error, openvinos_error, *_) = rows("tiny")
    assert gain == pytest.approx(min(ort, openvino) / ours, rel=0.02)
    assert rows("geometric mean") == rows("lowest") == [[gain]]
    assert max(our_error, openvinos_error) < 1e-5
    [(_, worst, seen, _, beyond_ties)] = rows("tiny, exact")
    assert worst < 1e-5 and seen > 10 and beyond_ties == 0
