"""Triton with its instances on GPUs: a real one, or two that are simulated behind NVIDIA's interfaces."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import onnx

from harness import nvidia, paths
from harness.server import Server

# The number of the GPU to test on, in place of the simulator. dist/ must then hold ORT's GPU build.
REAL_GPU = os.environ.get("RUSTOPS_TEST_GPU")
OPERATIONS = ("launch", "call", "copy", "fill", "replay", "skipped")
BLOCKING_COPY = "copy device to pageable"


class GpuServer(Server):
    """Puts every instance on its GPUs, even where a config asks for the CPU, and computes in full f32."""

    def __init__(self, gpus: Sequence[int], flags: Sequence[str] = ()) -> None:
        super().__init__(flags=["--allow-gpu-metrics=false", *flags])
        self.gpus = list(gpus)
        self.environment["NVIDIA_TF32_OVERRIDE"] = "0"

    def load(self, name: str, model: onnx.ModelProto | Path | None, config: str = "") -> str:
        """A group keeps its count, on the last GPU. With no group, each GPU gets an instance."""
        if "instance_group" not in config:
            config += f"\ninstance_group {{ kind: KIND_GPU gpus: {self.gpus} }}\n"
        return super().load(name, model, config.replace("KIND_CPU", f"KIND_GPU gpus: {self.gpus[-1:]}"))


def passes_server(form: str) -> Server:
    """Applies the passes for a GPU and runs ORT's kernels too: on the real GPU, or else on the CPU.

    There the form, "tf32" or "f32", says which kind of GPU's passes.
    """
    server = GpuServer([int(REAL_GPU)]) if REAL_GPU else Server()
    server.environment["RUSTOPS_REHEARSE_GPU_PASSES"] = form
    return server


@dataclass(frozen=True)
class Trace:
    """What was asked of the GPUs, in order. An event is a kind and a name: "copy pinned to device"."""

    events: list[str]

    @property
    def operations(self) -> list[str]:
        return [event for event in self.events if event.startswith(OPERATIONS)]

    @property
    def skipped(self) -> list[str]:
        """ONNX Runtime's own kernels and library calls."""
        return [event for event in self.events if event.startswith("skipped")]

    @property
    def waits(self) -> list[str]:
        """A copy to pageable memory blocks too. If a wait follows at once, the two are one."""
        following = [*self.events[1:], ""]
        return [
            event
            for event, after in zip(self.events, following, strict=False)
            if event.startswith("wait") or (event == BLOCKING_COPY and not after.startswith("wait"))
        ]


class SimulatedServer(GpuServer):
    """Has GPUs 0 and 1. Our kernels run on the simulator, and ONNX Runtime's are only counted."""

    def __init__(self, flags: Sequence[str] = (), ort: Path = paths.GPU_ORT) -> None:
        gpus = (0, 1)
        # The simulator fills all new memory, which would make Triton's usual pools slow to start.
        pools = [f"--cuda-memory-pool-byte-size={gpu}:{8 << 20}" for gpu in gpus]
        pools.append(f"--pinned-memory-pool-byte-size={16 << 20}")
        super().__init__(gpus, [f"--backend-config=rustops,onnxruntime-library={ort}", *pools, *flags])
        self._trace = self._cleanup.enter_context((self.folder / "trace").open("w+"))
        self._only_counting = self.folder / "only-counting"
        self.environment |= nvidia.environment() | {
            "RUSTOPS_STACK_TRACE": self._trace.name,
            "RUSTOPS_STACK_ONLY_COUNTING": str(self._only_counting),
        }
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
