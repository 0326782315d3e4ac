"""Triton behind `rustops serve`, and so behind its shield."""

from collections.abc import Sequence
from pathlib import Path

from harness import paths
from harness.server import Server, process_status


class Shielded(Server):
    """Like `Server`, it starts empty unless it is given a repository."""

    def __init__(
        self, models: Path | None = None, flags: Sequence[str] = (), launcher: Sequence[str] = ()
    ) -> None:
        super().__init__(models)
        self._command = [
            *launcher,
            str(paths.DIST / "bin/rustops"),
            "serve",
            str(self.repository),
            f"--tritonserver={paths.TRITON / 'bin/tritonserver'}",
            f"--model-control-mode={'none' if models else 'explicit'}",
            *(f"--{service}-port={port}" for service, port in self.ports.items()),
            *flags,
        ]

    def triton_pid(self) -> int:
        own = self.process.pid
        children = Path(f"/proc/{own}/task/{own}/children").read_text().split()
        return next(int(pid) for pid in children if Path(f"/proc/{pid}/comm").read_text() == "tritonserver\n")

    def status(self, field: str) -> int:
        """Of the shield and Triton together."""
        return super().status(field) + process_status(self.triton_pid(), field)
