"""Serves a folder of real exports with one-line configs, and lets that folder's own checker judge them.

usage: python -m harness.corpus CHECKER

CHECKER is a script with the verbs `repo DIR` and `check PORT`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import paths
from harness.server import Server


def main(checker: str) -> int:
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, checker, "repo", folder], check=True)
        for label, flags in {
            "newest": [],
            "oldest": [f"--backend-config=rustops,onnxruntime-library={paths.OLDEST_ORT}"],
        }.items():
            print(f"On the {label} ONNX Runtime:", flush=True)
            with Server(Path(folder), flags) as server:
                failures += subprocess.call([sys.executable, checker, "check", str(server.ports["http"])])
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
