import re
from contextlib import closing

import pytest
from tritonclient.utils import InferenceServerException

from harness import paths
from harness.client import PROTOCOLS
from harness.server import Server


@pytest.fixture(scope="session")
def server():
    """One real Triton on the newest ORT, which tests load their own models into."""
    with Server(flags=["--cache-config=local,size=10000000"]) as started:
        yield started


@pytest.fixture(scope="session")
def oldest_server():
    with Server(flags=[f"--backend-config=rustops,onnxruntime-library={paths.OLDEST_ORT}"]) as started:
        yield started


@pytest.fixture(params=["server", "oldest_server"])
def each_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def client(server, protocol):
    """Closed afterwards, since an idle connection delays Triton's exit."""
    with closing((opened := server.client(protocol)).raw):
        yield opened


@pytest.fixture
def name(request):
    """A model name that no other test uses."""
    return re.sub(r"\W+", "_", f"{request.module.__name__.split('.')[-1]}_{request.node.name}")


@pytest.fixture
def load_error(server, name):
    """Loads a model that must be refused, and returns the reason."""

    def load(model, config=""):
        with pytest.raises(InferenceServerException) as refusal:
            server.load(name, model, config)
        return refusal.value.message()

    return load
