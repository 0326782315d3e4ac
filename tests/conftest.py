import re
from contextlib import closing

import pytest
from tritonclient.utils import InferenceServerException

from harness import paths
from harness.client import PROTOCOLS
from harness.gpu_stack import REAL_GPU, GpuServer, SimulatedServer
from harness.server import Server

CACHE = "--cache-config=local,size=10000000"
GPU_SERVERS = ["gpu_server"] if REAL_GPU else ["gpu_server", "cuda12_server"]
CPU_SERVERS = {"each_server": ["cpu_server", "oldest_server"], "server": ["cpu_server"]}


def pytest_generate_tests(metafunc):
    """A test that is marked on_gpu, or on_real_gpu where there is one, also runs on GPU instances."""
    marker = metafunc.definition.get_closest_marker
    is_on_gpu = REAL_GPU if marker("on_real_gpu") else marker("on_gpu")
    fixture = "each_server" if "each_server" in metafunc.fixturenames else "server"
    if is_on_gpu or fixture == "each_server":
        cpus = CPU_SERVERS[fixture]
        gpus = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_SERVERS[: len(cpus)] if is_on_gpu]
        metafunc.parametrize(fixture, cpus + gpus, indirect=True)


@pytest.fixture(scope="session")
def cpu_server():
    """One real Triton on the newest ORT, which tests load their own models into."""
    with Server(flags=[CACHE]) as started:
        yield started


@pytest.fixture(scope="session")
def oldest_server():
    with Server(flags=[f"--backend-config=rustops,onnxruntime-library={paths.OLDEST_ORT}"]) as started:
        yield started


@pytest.fixture(scope="session")
def gpu_server():
    with GpuServer([int(REAL_GPU)], [CACHE]) if REAL_GPU else SimulatedServer([CACHE]) as started:
        yield started


@pytest.fixture(scope="session")
def cuda12_server():
    with SimulatedServer(ort=paths.CUDA12_ORT) as started:
        yield started


@pytest.fixture(scope="module")
def server(request):
    return request.getfixturevalue(getattr(request, "param", "cpu_server"))


@pytest.fixture
def each_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=GPU_SERVERS)
def each_gpu_server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def gpu_clean_up(request):
    """Gives a GPU its memory back, and sees that no answer of an on_gpu test came from a skipped kernel."""
    names = [name for name in ("server", "each_server", "each_gpu_server") if name in request.fixturenames]
    servers = {server for server in map(request.getfixturevalue, names) if isinstance(server, GpuServer)}
    if servers and not REAL_GPU and request.node.get_closest_marker("on_real_gpu"):
        pytest.skip("needs a real GPU")
    yield
    for server in servers:
        trace = server.take_trace() if isinstance(server, SimulatedServer) else None
        server.unload_all()
        assert not (trace and trace.skipped and request.node.get_closest_marker("on_gpu")), trace.skipped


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
