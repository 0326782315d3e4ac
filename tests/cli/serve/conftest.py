import pytest

from harness import graphs, repository
from harness.client import PROTOCOLS
from harness.shielded import Shielded

UNBATCHED = repository.port("input", "x", "FP32", [-1]) + repository.port("output", "y", "FP32", [-1])


@pytest.fixture(scope="session")
def shielded():
    """With the model "negate", of any number of values."""
    with Shielded() as server:
        server.load("negate", graphs.unary("Neg", ["n"]), UNBATCHED)
        yield server


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param
