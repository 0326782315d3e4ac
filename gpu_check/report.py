"""Runs every check, whatever the earlier ones did, because time on a GPU host is short."""

import subprocess
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path


class CheckFailed(Exception):
    pass


class Report:
    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextmanager
    def check(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(name)
            print(f"FAILED: {name}\n{error if isinstance(error, CheckFailed) else traceback.format_exc()}")
        else:
            print(f"passed: {name}")


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


def output_of(command: Sequence[str | Path], environment: Mapping[str, str]) -> str:
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    require(run.returncode == 0, (run.stdout + run.stderr)[-4000:])
    return run.stdout
