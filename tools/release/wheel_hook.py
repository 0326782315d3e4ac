"""Builds dist/, and puts it inside the wheel's package, less ONNX Runtime."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BINARIES = ("bin/rustops", "lib/librustops_ort.so", "backends/rustops/libtriton_rustops.so")
NOTICES = ("share/licenses/rustops/crates.txt",)


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if missing := [tool for tool in ("cargo", "make", "cc", "c++") if not shutil.which(tool)]:
            raise RuntimeError(f"building triton-rustops from source needs {', '.join(missing)} on PATH")
        # pip isolates this process through PYTHONPATH, which would hide the build's own environment too.
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        command = ["make", "dist", "licenses", f"PYTHON={sys.executable}"]
        subprocess.run(command, cwd=self.root, env=environment, check=True)

        dist = Path(self.root, "dist")
        glibc = max(
            int(minor)
            for name in BINARIES
            for minor in re.findall(rb"GLIBC_2\.(\d+)", (dist / name).read_bytes())
        )
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_{glibc}_{platform.machine()}"
        build_data["force_include"] |= {str(dist / name): f"rustops/{name}" for name in BINARIES + NOTICES}
