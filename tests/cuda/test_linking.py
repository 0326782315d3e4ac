"""One binary serves hosts with and without a GPU, so nothing that may be absent is linked."""

import re
import subprocess

import pytest

from harness import paths


@pytest.mark.parametrize("library", [paths.OP_LIBRARY, paths.BACKENDS / "rustops/libtriton_rustops.so"])
def test_only_the_c_runtime_is_linked(library):
    dynamic = subprocess.run(["readelf", "-d", library], check=True, capture_output=True, text=True).stdout
    needed = re.findall(r"\(NEEDED\).*\[(.+?)\.so", dynamic)
    assert "libc" in needed
    assert [
        name for name in needed if not re.fullmatch(r"lib(c|m|dl|rt|pthread|gcc_s)|ld-linux.*", name)
    ] == []


def test_kernels_cannot_start_threads():
    command = ["nm", "--dynamic", "--undefined-only", paths.OP_LIBRARY]
    imports = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "malloc" in imports and "pthread_create" not in imports
