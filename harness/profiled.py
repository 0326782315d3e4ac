"""Which ops a served model really runs."""

import json
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnx

from harness.graphs import Tensors
from harness.repository import parameters
from harness.server import STOP_SECONDS, Server

# Triton 2.51 can crash while it unloads a model that has several.
ONE_INSTANCE = "instance_group { count: 1 kind: KIND_CPU }\n"


def run_profiled(
    server: Server, name: str, model: onnx.ModelProto | None, inputs: Tensors, config: str = ""
) -> tuple[Tensors, Counter[str]]:
    """Loads, asks once and unloads. Returns the answer, and how often each op ran."""
    folder = Path(tempfile.mkdtemp(dir=server.folder))
    server.load(name, model, ONE_INSTANCE + config + parameters(profile_file_prefix=folder / "profile"))
    answer = server.http.infer(name, inputs)
    server.http.raw.unload_model(name)
    # The profile is written when the model has gone, which is after the call returns.
    deadline = time.monotonic() + STOP_SECONDS
    while time.monotonic() < deadline:
        with suppress(StopIteration, json.JSONDecodeError):
            events = json.loads(next(folder.iterdir()).read_text())
            return answer, Counter(e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time"))
        time.sleep(0.002)
    raise TimeoutError(f"{name} wrote no profile")
