"""The real Triton and ONNX Runtime's real CUDA provider, on stand-ins for NVIDIA's libraries."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import nvidia, paths
from harness.server import Server

OPERATIONS = ("launch", "call", "copy")
BLOCKING_COPY = "copy device to pageable"
# A simulated GPU has no counters to read, and every byte of a pool is filled at the start.
TRITON_FLAGS = (
    "--allow-gpu-metrics=false",
    f"--pinned-memory-pool-byte-size={16 << 20}",
    *(f"--cuda-memory-pool-byte-size={gpu}:{8 << 20}" for gpu in (0, 1)),
)


@dataclass(frozen=True)
class Trace:
    """What was asked of the GPUs, in order. Each event is a kind and a name, such as "launch nms_sweep"."""

    events: list[str]

    @property
    def operations(self) -> list[str]:
        return [event for event in self.events if event.startswith(OPERATIONS)]

    @property
    def waits(self) -> list[str]:
        """A copy to pageable memory blocks too. If a wait follows at once, the two are one."""
        following = [*self.events[1:], ""]
        return [
            event
            for event, after in zip(self.events, following, strict=False)
            if event.startswith("wait") or (event == BLOCKING_COPY and not after.startswith("wait"))
        ]


class SimulatedServer(Server):
    """Has GPUs 0 and 1. Our kernels run on the simulator, and ONNX Runtime's are only counted."""

    def __init__(
        self, models: Path | None = None, flags: Sequence[str] = (), ort: Path = paths.GPU_ORT
    ) -> None:
        super().__init__(
            models, [f"--backend-config=rustops,onnxruntime-library={ort}", *TRITON_FLAGS, *flags]
        )
        trace = self.folder / "trace"
        self._trace = self._cleanup.enter_context(trace.open("w+"))
        self.environment |= nvidia.environment() | {"RUSTOPS_STACK_TRACE": str(trace)}
        self._only_counting = self.folder / "only-counting"
        self.environment["RUSTOPS_STACK_ONLY_COUNTING"] = str(self._only_counting)
        self.pinned_bytes = 0

    @contextmanager
    def only_counting(self) -> Iterator[None]:
        """For graphs with ORT's kernels, whose results are arbitrary: ours are skipped too.

        Each size that is read back from a GPU is then 1. Load outside this, for the self-check's sake.
        """
        self._only_counting.touch()
        try:
            yield
        finally:
            self._only_counting.unlink()

    def take_trace(self) -> Trace:
        """All that has happened since the last call, which also brings `pinned_bytes` up to date."""
        events = []
        for line in self._trace.read().splitlines():
            if line.startswith("pinned"):
                self.pinned_bytes = int(line.split()[1])
            else:
                events.append(line)
        return Trace(events)
