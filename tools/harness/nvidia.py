"""Builds stand-ins for NVIDIA's libraries, from tests/simulator."""

import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

from harness import paths

SIMULATOR = paths.ROOT / "tests/simulator"
BUILT = paths.ROOT / "target/simulator"
# What ONNX Runtime links, and the names that it, Triton and we open.
LIBRARIES = (
    *("libcuda.so", "libcuda.so.1", "libcublas.so", "libcudnn.so", "libcudnn.so.9"),
    *("libcurand.so.10", "libcufft.so.11"),
    *(f"lib{name}.so.{major}" for name in ("cudart", "cublas", "cublasLt") for major in (12, 13)),
)
NVIDIA_FUNCTION = re.compile(r" ((?:__cuda|cu(?:da|blas|dnn|fft|rand)?)[A-Z]\w*)")


@cache
def environment() -> dict[str, str]:
    """With these variables, a process sees two simulated GPUs."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = sorted(paths.ROOT.glob("kernels/*.cu"))
        kernels = pool.map(lambda source: _compile("--kernels", source), sources)
        front = _front()
    return {
        # Preloading also reaches the copy of the runtime that Triton brings.
        "LD_PRELOAD": str(front),
        "LD_LIBRARY_PATH": str(_empty_libraries(front)),
        "RUSTOPS_STACK_KERNELS": ":".join(map(str, kernels)),
    }


def _front() -> Path:
    """The library that defines every function, with the simulator behind it."""
    # Its calls to itself must not be traced a second time.
    simulator = _compile(*sorted(SIMULATOR.glob("*.cpp")), "-Wl,-Bsymbolic-functions")
    providers = [
        ort.with_name("libonnxruntime_providers_cuda.so") for ort in (paths.GPU_ORT, paths.CUDA12_ORT)
    ]
    triton = paths.DEPS.glob("triton/nvidia_pytriton.libs/libtritonserver*")
    symbols = subprocess.check_output(["nm", "--dynamic", simulator, *providers, *triton], text=True)
    names = "".join(f"STAND_IN({name})\n" for name in sorted(set(NVIDIA_FUNCTION.findall(symbols))))
    rest = _written(f"using namespace simulator;\n{names}", ".cpp")
    sources = sorted(SIMULATOR.glob("stack/*.cpp"))
    header = SIMULATOR / "stack/stack.h"
    return _compile(*sources, rest, "-include", header, "-Wl,--no-as-needed", simulator)


def _empty_libraries(front: Path) -> Path:
    """The loader wants each by its name, with a symbol version of the same name."""
    folder = front.with_suffix("")
    folder.mkdir(exist_ok=True)
    for name in LIBRARIES:
        if not (link := folder / name).exists():
            versions = _written(f"{name} {{}};\n", ".map")
            flags = f"-Wl,-soname,{name},--version-script={versions},--no-as-needed"
            library = _compile(flags, front)
            with suppress(FileExistsError):
                link.symlink_to(library)
    return folder


def _written(text: str, suffix: str) -> Path:
    path = BUILT / (hashlib.sha256(text.encode()).hexdigest()[:16] + suffix)
    if not path.exists():
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_text(text)
        partial.rename(path)
    return path


def _compile(*arguments: str | Path) -> Path:
    return Path(subprocess.check_output([SIMULATOR / "compile", *arguments], text=True).strip())
