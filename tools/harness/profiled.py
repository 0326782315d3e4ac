"""Which ops a served model really runs."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from harness.graphs import Tensors
from harness.repository import parameters
from harness.server import Server

FLAGS = set(Path("/proc/cpuinfo").read_text().split())
# Convolutions and matrix products are taken over only where our vectors are as wide as ORT's.
HAS_WIDE_VECTORS = ({"avx512_vbmi2", "gfni"} if "avx512f" in FLAGS else {"avx2", "fma"}) <= FLAGS


@contextmanager
def profiling(
    server: Server, name: str, model: onnx.ModelProto | None, config: str = ""
) -> Iterator[Counter[str]]:
    """Keeps a model loaded. Once the block has ended, the counter holds how often each op ran."""
    folder, ops = Path(tempfile.mkdtemp(dir=server.folder)), Counter[str]()
    server.load(name, model, config + parameters(profile_file_prefix=folder / "profile"))
    yield ops
    server.unload(name)
    for profile in folder.iterdir():
        events = json.loads(profile.read_text())
        ops.update(e["args"]["op_name"] for e in events if e["name"].endswith("_kernel_time"))


def run_profiled(
    server: Server, name: str, model: onnx.ModelProto | None, inputs: Tensors, config: str = ""
) -> tuple[Tensors, Counter[str]]:
    """Loads, asks once and unloads. Returns the answer, and how often each op ran."""
    with profiling(server, name, model, config) as ops:
        answer = server.http.infer(name, inputs)
    return answer, ops
