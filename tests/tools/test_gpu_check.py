"""What the GPU check accepts as agreement, and how it reports."""

import numpy as np
import pytest

from gpu_check.data_sets import compare
from gpu_check.report import CheckFailed, Report, require


def detections():
    rng = np.random.default_rng(0)
    return {
        "dets": rng.uniform(0, 500, (2, 20, 5)).astype(np.float32),
        "labels": rng.integers(80, size=(2, 20)),
    }


def test_rounding_is_agreement():
    expected = np.linspace(-100, 100, 1001, dtype=np.float32)
    compare({"y": expected * np.float32(1.0001) + np.float32(1e-4)}, {"y": expected})


@pytest.mark.parametrize(
    "spoil", [lambda y: y + 0.01, lambda y: y * np.nan, lambda y: y[::-1], lambda y: y[1:], np.float16]
)
def test_wrong_values_shapes_and_types_are_not(spoil):
    expected = np.linspace(-1, 1, 100, dtype=np.float32)
    with pytest.raises(CheckFailed):
        compare({"y": spoil(expected)}, {"y": expected})


def test_one_column_of_nan_is_not_agreement():
    expected = np.ones((4, 2000), np.float32)
    with pytest.raises(CheckFailed, match="4 values that are not finite"):
        compare({"y": np.where(np.arange(2000) == 7, np.float32("nan"), expected)}, {"y": expected})


def test_detections_may_come_in_another_order_but_keep_their_labels():
    expected = detections()
    reordered = {name: array[:, ::-1] for name, array in expected.items()}
    compare(reordered, expected)
    with pytest.raises(CheckFailed, match="detections agree"):
        compare(reordered | {"labels": expected["labels"]}, expected)


def test_extra_or_missing_detections_are_not_agreement():
    every = detections()
    fewer = {name: array[:, 2:] for name, array in every.items()}
    for actual, expected in ((every, fewer), (fewer, every)):
        with pytest.raises(CheckFailed, match="36 of 40"):
            compare(actual, expected)


def test_padding_is_ignored():
    expected = detections()
    compare({name: np.concatenate([a, 0 * a], axis=1) for name, a in expected.items()}, expected)


def test_a_failure_is_kept_and_later_checks_run(capsys):
    report = Report()
    for name, holds in (("first", False), ("second", True)):
        with report.check(name):
            require(holds, "the cause")
    assert report.failures == ["first"]
    assert capsys.readouterr().out == "FAILED: first\nthe cause\npassed: second (0 s)\n"
