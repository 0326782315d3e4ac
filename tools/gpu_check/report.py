"""Runs every check, whatever the earlier ones did, because time on a GPU host is short."""

import os
import subprocess
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

# Each check's process takes its own share of the GPU's memory.
MOST_AT_ONCE = 8


class CheckFailed(Exception):
    pass


class Report:
    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextmanager
    def check(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except Exception as error:
            self.failures.append(name)
            print(f"FAILED: {name}\n{error if isinstance(error, CheckFailed) else traceback.format_exc()}")
        else:
            print(f"passed: {name} ({time.monotonic() - start:.0f} s)")

    def check_together(self, checks: Mapping[str, Callable[[], object]]) -> None:
        """For checks that time nothing. They start in order."""

        def run(name: str) -> None:
            with self.check(name):
                checks[name]()

        with ThreadPoolExecutor(min(MOST_AT_ONCE, len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(run, checks))


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailed(otherwise)


def output_of(command: Sequence[str | Path], environment: Mapping[str, str]) -> str:
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    require(run.returncode == 0, (run.stdout + run.stderr)[-4000:])
    return run.stdout
