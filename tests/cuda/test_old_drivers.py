"""Driver 525, which is CUDA 12.0, can load our kernels, and has every function that we call."""

import json
import os
import re
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import paths

FATBIN_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)
ELF_ABI_VERSION_AT = 8
# Hopper. Later GPUs come with later drivers.
NEWEST_OF_CUDA_12_0 = 90


@dataclass
class Image:
    architecture: int
    code: bytes


def fatbins(library: bytes) -> Iterator[list[Image]]:
    for found in re.finditer(re.escape(FATBIN_START), library):
        at, images = found.start() + 16, []
        end = at + struct.unpack_from("<Q", library, found.end())[0]
        while at < end:
            header, size, architecture = struct.unpack_from("<4xIQ12xI", library, at)
            images.append(Image(architecture, library[at + header : at + header + size]))
            at += header + size
        yield images


@pytest.mark.skipif("NVCC" in os.environ and "CUDA12_WHEELS" not in os.environ, reason="built with your nvcc")
def test_kernels_are_in_the_formats_of_cuda_12_0():
    """nvcc 12.0 writes ELF ABI 7 and PTX 8.0. A compressed image would show neither."""
    found = list(fatbins(paths.OP_LIBRARY.read_bytes()))
    assert len(found) == len(list((paths.ROOT / "kernels").glob("*.cu")))
    for *cubins, ptx in found:
        old = [cubin.code for cubin in cubins if cubin.architecture <= NEWEST_OF_CUDA_12_0]
        assert {(code[:4], code[ELF_ABI_VERSION_AT]) for code in old} == {(b"\x7fELF", 7)}
        assert b"\n.version 8.0\n.target sm_75\n" in ptx.code or os.uname().machine != "x86_64"


@pytest.mark.parametrize(("library", "names"), [("driver", r"cu[A-Z]\w+"), ("cublas", r"cublas[A-Z]\w+")])
def test_cuda_12_0_has_every_function_that_we_call(library, names):
    """cudarc's bindings are made from each release's headers, and name the releases that have a function."""
    command = ["cargo", "metadata", "--format-version=1", "--locked", "--filter-platform=host-tuple"]
    packages = json.loads(subprocess.check_output(command, cwd=paths.ROOT))["packages"]
    [manifest] = [Path(package["manifest_path"]) for package in packages if package["name"] == "cudarc"]
    bindings = (manifest.parent / "src" / library / "sys/mod.rs").read_text()
    declared = re.findall(r"((?:#\[[^\]]*\]\s*)*)pub unsafe fn (\w+)", bindings)
    old = {name for releases, name in declared if "cuda-1" not in releases or "cuda-12000" in releases}
    assert old < {name for _, name in declared}
    sources = "".join(path.read_text() for path in (paths.ROOT / "src").rglob("*.rs"))
    called = set(re.findall(rf"\b({names})\(", sources))
    assert called and called - old == set()
