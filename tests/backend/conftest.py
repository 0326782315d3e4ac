import pytest
from numpy.testing import assert_allclose

from harness import sessions
from harness.gpu_stack import REAL_GPU, GpuServer
from harness.profiled import run_profiled
from harness.repository import parameters
from harness.server import Server


@pytest.fixture
def ops_run(each_server, name):
    """Checks a served answer against plain ORT's on the standard form, and counts the ops that ran."""

    def check(model, inputs, standard=None, config=""):
        expected = sessions.run(standard or model, inputs)
        # The oracle runs the whole batch at once.
        answer, ops = run_profiled(each_server, name, model, inputs, config + parameters(stacking="on"))
        assert answer.keys() == expected.keys()
        for output, array in expected.items():
            assert_allclose(answer[output], array, rtol=1e-4, atol=1e-4, err_msg=output, strict=True)
        return ops

    return check


@pytest.fixture(scope="module")
def gpu_passes_server():
    """Applies the passes for a GPU, and runs ORT's kernels too: on the real GPU, or else on the CPU."""
    server = GpuServer([int(REAL_GPU)]) if REAL_GPU else Server()
    server.environment["RUSTOPS_REHEARSE_GPU_PASSES"] = "f32"
    with server:
        yield server
