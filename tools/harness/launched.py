"""A Triton that is started the way a user would start it."""

from pathlib import Path

from harness.server import Server


class Launched(Server):
    """`command` ends in Triton's flags. Only the ports are added to it."""

    def __init__(self, *command: str | Path) -> None:
        super().__init__()
        self._command = [
            *map(str, command),
            *(f"--{service}-port={port}" for service, port in self.ports.items()),
        ]
