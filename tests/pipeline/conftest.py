import pytest

from harness import repository


@pytest.fixture
def serve(server, name):
    """Loads a pipeline, given each stage and its network, and returns a function that asks it."""

    def load(*stages, config="", **parameters):
        folder = server.repository / name / "1"
        for stage, network in stages:
            folder = stage.write(folder, network) / "then"
        server.load(name, None, config + repository.parameters(**parameters))
        return lambda inputs, **options: server.http.infer(name, inputs, **options)

    yield load
    server.unload_all()
