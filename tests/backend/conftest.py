import pytest
from numpy.testing import assert_allclose

from harness import sessions
from harness.gpu_stack import passes_server
from harness.profiled import HAS_WIDE_VECTORS, run_profiled
from harness.repository import parameters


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


@pytest.fixture
def packed_ops(ops_run):
    """`ops_run`, for a test that expects our layers. Only with `edges` does it count their Transposes.

    A CPU on which they are not used skips the rest of that test.
    """

    def check(*arguments, edges=False, **options):
        ops = ops_run(*arguments, **options)
        if not HAS_WIDE_VECTORS:
            assert ops["ChannelsLastConv"] + ops["Linear"] == 0
            pytest.skip("the answer is right, but this CPU leaves such layers to ONNX Runtime")
        if not edges:
            del ops["MoveChannels"]
        return ops

    return check


@pytest.fixture(scope="module")
def gpu_passes_server():
    with passes_server("f32") as server:
        yield server
