"""The wheel's `rustops` command: points the real one at this environment's ONNX Runtime and Triton."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

# Inside NVIDIA's image. It comes first, since a second copy would collide with the stock backend's.
STOCK_RUNTIME = Path("/opt/tritonserver/backends/onnxruntime/libonnxruntime.so")


def installed(package: str, pattern: str) -> list[str]:
    """Files of a package, found without importing it."""
    spec = find_spec(package)
    folders = (spec and spec.submodule_search_locations) or []
    return sorted(str(path) for folder in folders for path in Path(folder).glob(pattern))


def main() -> None:
    runtimes = (
        [str(STOCK_RUNTIME)]
        if STOCK_RUNTIME.exists()
        else installed("onnxruntime", "capi/libonnxruntime.so*")
    )
    servers = installed("pytriton", "tritonserver/bin/tritonserver")
    for variable, found in (("RUSTOPS_ONNXRUNTIME", runtimes), ("RUSTOPS_TRITONSERVER", servers)):
        if found:
            os.environ.setdefault(variable, found[0])
    os.environ.setdefault("RUSTOPS_PYTHON", sys.executable)
    if "RUSTOPS_ONNXRUNTIME" not in os.environ:
        print("note: running a model needs `pip install onnxruntime` or `onnxruntime-gpu`", file=sys.stderr)
    # CUDA and cuDNN from NVIDIA's wheels, where the loader would not look.
    if folders := installed("nvidia", "*/lib"):
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders]))
    os.execv(Path(__file__).parent / "bin/rustops", ["rustops", *sys.argv[1:]])
