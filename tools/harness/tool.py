"""Running the `rustops` command."""

import json
import subprocess
from typing import Any

from harness import paths

EXECUTABLE = paths.DIST / "bin/rustops"
OLDEST_ORT_PACKAGE = paths.DEPS / "oldest-ort"
TIMEOUT_SECONDS = 300


def run(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [str(part) for part in (EXECUTABLE, *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)


def report(*arguments: object, status: int | None = None) -> dict[str, Any]:
    """The JSON of a command that must be able to run, and end with `status` if that is given."""
    result = run(*arguments, "--json")
    assert result.returncode in ((0, 1) if status is None else (status,)), result.stderr + result.stdout
    return dict(json.loads(result.stdout))


def refusal(*arguments: object) -> str:
    """The one line of a command that must not be able to run."""
    result = run(*arguments)
    lines = [line for line in result.stderr.splitlines() if not line.startswith("note: ")]
    assert (result.returncode, result.stdout, len(lines)) == (2, "", 1), result.stderr + result.stdout
    return lines[0]
