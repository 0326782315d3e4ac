"""Builds each stage as a folder, and as an archive in parts small enough to carry."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_check import layout
from harness import paths

OUTPUT = paths.ROOT / "target/gpu-check"
# A transfer takes 64 MiB, some of which the source tree may need.
PART_SIZE = "56M"
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "1")]


def stage_one() -> Path:
    folder = _start("stage1")
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    command += [f"--example={layout.TIMER.name}", f"--test={layout.TESTS.name}"]
    messages = subprocess.run(command, cwd=paths.ROOT, check=True, stdout=subprocess.PIPE).stdout
    built = (message for message in map(json.loads, messages.splitlines()) if message.get("executable"))
    programs = {message["target"]["name"]: message["executable"] for message in built}
    (folder / layout.TESTS).parent.mkdir()
    for place in (layout.TIMER, layout.TESTS):
        subprocess.run(["strip", "-o", folder / place, programs[place.name]], check=True)
    return _archive(folder)


def stage_two(models: Path | None, dbnetpp: Path | None, python_version: str) -> Path:
    folder = _start("stage2")
    for part in (paths.DIST, paths.DEPS / "triton", paths.MMDEPLOY_OPS.parent):
        shutil.copytree(part, folder / part.relative_to(paths.ROOT))
    shutil.copytree(paths.ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(paths.ROOT / "pyproject.toml", folder)
    for given, place in ((models, layout.MODELS), (dbnetpp, layout.DBNETPP)):
        if given:
            shutil.copytree(given, folder / place)

    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    command += [f"--python-version={python_version}", *(f"--platform={tag}" for tag in PLATFORMS)]
    command += [f"--target={folder / layout.SITE}", f"--requirement={folder}/gpu_check/requirements.txt"]
    subprocess.run(command, check=True)

    # The backend gets the GPU build of ONNX Runtime, which looks for its providers beside itself.
    backend = folder / paths.BACKENDS.relative_to(paths.ROOT) / "rustops"
    (backend / "libonnxruntime.so").unlink()
    for library in (folder / layout.SITE / "onnxruntime/capi").glob("libonnxruntime*.so*"):
        (backend / f"{library.name.partition('.')[0]}.so").hardlink_to(library)
    return _archive(folder)


def _start(name: str) -> Path:
    folder = OUTPUT / name
    shutil.rmtree(folder, ignore_errors=True)
    for package in ("gpu_check", "harness", "benches"):
        place = Path(paths.TOOLS.name, package)
        shutil.copytree(paths.ROOT / place, folder / place, ignore=shutil.ignore_patterns("__pycache__"))
        # For `python3 -m gpu_check` in the stage's folder.
        (folder / package).symlink_to(place)
    return folder


def _archive(folder: Path) -> Path:
    prefix = f"{folder.name}.tar.gz."
    for stale in OUTPUT.glob(f"{prefix}*"):
        stale.unlink()
    pipeline = f"tar -cz {folder.name} | split --bytes={PART_SIZE} --numeric-suffixes - {prefix}"
    subprocess.run(["bash", "-o", "pipefail", "-c", pipeline], cwd=OUTPUT, check=True)
    for part in sorted(OUTPUT.glob(f"{prefix}*")):
        print(f"{part}: {part.stat().st_size / 2**20:.1f} MiB")
    return folder
