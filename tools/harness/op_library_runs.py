"""Runs a model through the op library on ONNX Runtime's CUDA provider, in a process with the stand-ins."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime

from harness import nvidia, paths
from harness.graphs import Array, Tensors

# The wait of a node of ours. ONNX Runtime's own go through CUDA's runtime API.
OUR_WAIT = "wait cuStreamSynchronize"
Run = tuple[int, Tensors]


@dataclass(frozen=True)
class Outcomes:
    """For each run, its first output or its error, and how often our nodes waited."""

    answers: list[Array | str]
    waits: list[int]
    stderr: str


def run_all(ort: Path, model: onnx.ModelProto, runs: Sequence[Run], **variables: str) -> Outcomes:
    """A run names its session by a number. Each session has the same model."""
    with tempfile.NamedTemporaryFile() as trace:
        environment = os.environ | nvidia.environment() | variables
        environment |= {"PYTHONPATH": str(ort.parents[2]), "RUSTOPS_STACK_TRACE": trace.name}
        child = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((model.SerializeToString(), runs)),
            env=environment,
            cwd=paths.TOOLS,
            capture_output=True,
            check=False,
        )
    if child.returncode:
        raise RuntimeError(f"exit status {child.returncode}: {child.stderr.decode()}")
    answers, waits = pickle.loads(child.stdout)
    return Outcomes(answers, waits, child.stderr.decode())


def main() -> None:
    model, runs = pickle.load(sys.stdin.buffer)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(paths.OP_LIBRARY))
    sessions = {
        number: onnxruntime.InferenceSession(model, options, ["CUDAExecutionProvider"], enable_fallback=0)
        for number in {number for number, _ in runs}
    }
    answers, waits = [], []
    with Path(os.environ["RUSTOPS_STACK_TRACE"]).open() as trace:
        for number, inputs in runs:
            try:
                answers.append(sessions[number].run(None, inputs)[0])
            except Exception as error:  # ONNX Runtime's errors have no closer base.
                answers.append(str(error))
            waits.append(trace.read().splitlines().count(OUR_WAIT))
    pickle.dump((answers, waits), sys.stdout.buffer)


if __name__ == "__main__":
    main()
