"""Packs the check's two stages, and runs them if this host has a GPU. In a stage's folder, runs it."""

import argparse
import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

from gpu_check import layout, pack
from gpu_check.report import Report
from harness import paths

# Set once the process has the paths that a stage needs.
IS_PREPARED = "RUSTOPS_GPU_CHECK_PATHS"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu_check", description=__doc__)
    parser.add_argument("--stage", type=int, choices=(1, 2), help="pack only this stage")
    parser.add_argument(
        "--models", type=Path, help="a folder of <name>/model.onnx, with test_data_set_* beside each"
    )
    parser.add_argument(
        "--dbnetpp", type=Path, help="a folder with model.onnx and its DeformConv form, standard.onnx"
    )
    own_version = f"{sys.version_info.major}.{sys.version_info.minor}"
    parser.add_argument(
        "--python-version", default=own_version, help="of the GPU host (default: %(default)s)"
    )
    parser.add_argument("--rehearse", action="store_true", help="run on the simulator and on CPU instances")
    return parser.parse_args()


def pack_and_run(arguments: argparse.Namespace) -> int:
    folders = []
    if arguments.stage != 2:
        folders.append(pack.stage_one())
    if arguments.stage != 1:
        folders.append(pack.stage_two(arguments.models, arguments.dbnetpp, arguments.python_version))
    if not arguments.rehearse and not shutil.which("nvidia-smi"):
        print("Nothing was checked: this host has no GPU. Carry the parts to one, and for each stage run:")
        print("  cat stage1.tar.gz.* | tar -xz && cd stage1 && python3 -m gpu_check")
        return 0
    command = [sys.executable, "-m", "gpu_check", *["--rehearse"] * arguments.rehearse]
    return int(any([subprocess.run(command, cwd=folder).returncode for folder in folders]))


def restart_with_paths() -> None:
    """The loader reads its path only at start-up. NVIDIA's libraries may be in wheels, as PyTorch's are."""
    wheels = [path for packages in site.getsitepackages() for path in Path(packages).glob("nvidia/*/lib")]
    libraries = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, wheels)])
    added = {IS_PREPARED: "1", "LD_LIBRARY_PATH": ":".join(libraries), "PYTHONUNBUFFERED": "1"}
    os.execve(sys.executable, sys.orig_argv, os.environ | added)


def run_stage(on_gpu: bool) -> int:
    report = Report()
    if (paths.ROOT / layout.TESTS).exists():
        from gpu_check import stage_one

        stage_one.run(report, on_gpu)
    else:
        sys.path.insert(0, str(paths.ROOT / layout.SITE))
        from gpu_check import stage_two

        stage_two.run(report, on_gpu)
    outcome = f"FAILED: {', '.join(report.failures)}" if report.failures else "Every check passed"
    print(f"\n{outcome} ({'on a GPU' if on_gpu else 'a rehearsal, with no GPU'})")
    return int(bool(report.failures))


if __name__ == "__main__":
    arguments = parse()
    if (paths.ROOT / "Cargo.toml").exists():
        sys.exit(pack_and_run(arguments))
    if IS_PREPARED not in os.environ:
        restart_with_paths()
    sys.exit(run_stage(on_gpu=not arguments.rehearse))
