"""Which ops a served model really runs."""

import json
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from harness.graphs import Tensors
from harness.repository import parameters
from harness.server import Server


def run_profiled(
    server: Server, name: str, model: onnx.ModelProto | None, inputs: Tensors, config: str = ""
) -> tuple[Tensors, Counter[str]]:
    """Loads, asks once and unloads. Returns the answer, and how often each op ran."""
    folder = Path(tempfile.mkdtemp(dir=server.folder))
    server.load(name, model, config + parameters(profile_file_prefix=folder / "profile"))
    answer = server.http.infer(name, inputs)
    server.unload(name)
    events = json.loads(next(folder.iterdir()).read_text())
    return answer, Counter(e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time"))
