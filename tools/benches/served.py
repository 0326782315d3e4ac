"""Models in a real Triton, timed by its own statistics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from benches.timing import Trial
from harness.graphs import Tensors
from harness.server import Server

PHASES = ("compute_input", "compute_infer", "compute_output")


@contextmanager
def serving(threads: int, flags: Sequence[str] = ()) -> Iterator[Server]:
    with Server(flags=[f"--backend-config=rustops,intra_op_thread_count={threads}", *flags]) as server:
        yield server


def phase_seconds(server: Server, model: str) -> list[float]:
    """The time that all requests so far have spent in each phase inside the backend."""
    statistics = server.statistics(model)["inference_stats"]
    return [statistics[phase]["ns"] / 1e9 for phase in PHASES]


def in_backend(
    server: Server, model: str, request: Callable[[], object], phases: Sequence[str] = PHASES
) -> Trial:
    def seconds() -> float:
        spent = phase_seconds(server, model)
        return sum(spent[PHASES.index(phase)] for phase in phases)

    def trial() -> float:
        before = seconds()
        request()
        # Triton may answer before it has counted the request.
        while (after := seconds()) == before:
            pass
        return after - before

    return trial


def served(server: Server, model: str, inputs: Tensors, phases: Sequence[str] = PHASES) -> Trial:
    return in_backend(server, model, lambda: server.http.infer(model, inputs), phases)
