"""The op library on ONNX Runtime's CUDA provider: when it waits, and which run a fault fails."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import paths
from harness.graphs import parse
from harness.op_library_runs import run_all
from harness.picking import OPSETS, on_the_simulator

pytestmark = [pytest.mark.gpu, on_the_simulator]

X = np.float32([[10, 11, 12]])
TURN, BAD = np.array([[1, 2, 0]]), np.array([[1, 7, 0]])
PICK = "mmdeploy.GatherTopk"
PORTS = "(float[n,3] x, int64[?,3] i, int64[?,3] j, int64[?,3] k, bool go) => (float[n,3] y)"
CHAIN = parse(f"{PORTS} {{ a = {PICK}(x, i) b = {PICK}(a, j) y = {PICK}(b, k) }}", OPSETS)
BRANCH = parse(
    f"""{PORTS} {{ a = {PICK}(x, i) y = If(go) <
        then_branch = more () => (float[n,3] b) {{ b = {PICK}(a, j) }},
        else_branch = less () => (float[n,3] c) {{ c = Identity(a) }} > }}""",
    OPSETS,
)


def run(session=0, go=True, **indices):
    return session, {"x": X, "i": TURN, "j": TURN, "k": TURN, "go": np.array(go)} | indices


@pytest.mark.parametrize("ort", [paths.GPU_ORT, paths.CUDA12_ORT], ids=["cuda13", "cuda12"])
def test_if_asked_a_run_waits_once_and_fails_for_a_fault_in_any_node(ort):
    faults = [{}, {"i": BAD}, {}, {"j": BAD}, {"k": BAD}, {}]
    # The second node refuses this one's shape, after the first has queued its fault.
    cut_short = run(i=BAD, j=np.tile(TURN, (2, 1)))
    runs = [run(0), run(1, j=BAD), run(1), *(run(session, **bad) for bad in faults for session in (0, 1))]
    outcomes = run_all(ort, CHAIN, [*runs, cut_short, run()], RUSTOPS_ONE_WAIT_A_RUN="1")
    assert outcomes.waits == [3, 2, 3] + [1] * 14
    assert isinstance(outcomes.answers.pop(-2), str)
    for (_, inputs), answer in zip([*runs, run()], outcomes.answers, strict=True):
        culprits = [node for node, index in zip("aby", "ijk", strict=True) if inputs[index] is BAD]
        if culprits:
            assert f"gives '{culprits[0]}': index 7 is out of range" in answer
        else:
            assert_array_equal(answer, X)
    assert "not valid" not in outcomes.stderr


@pytest.mark.parametrize("is_last", [True, False])
def test_a_fault_that_a_branch_hides_is_still_told(is_last):
    later = [] if is_last else [run(), run(go=False, i=BAD), run()]
    outcomes = run_all(
        paths.GPU_ORT, BRANCH, [run(), run(go=False, i=BAD), *later], RUSTOPS_ONE_WAIT_A_RUN="1"
    )
    assert outcomes.stderr.count("are not valid: the GatherTopk node that gives 'a': index 7") == 1
    if later:
        *_, told, own, good = outcomes.answers
        assert "index 7" in told
        assert "index 7" in own
        assert_array_equal(good, [[12, 10, 11]])


def test_by_default_the_faulty_run_fails_whatever_its_branch_even_on_a_sliced_gpu():
    runs = [run(), run(), run(go=False, i=BAD), run()]
    outcomes = run_all(paths.GPU_ORT, BRANCH, runs, SIMULATOR_NO_POOLS="1")
    assert outcomes.waits == [2, 2, 1, 2]
    assert "index 7 is out of range" in outcomes.answers[2]
    assert_array_equal(outcomes.answers[3], [[12, 10, 11]])
