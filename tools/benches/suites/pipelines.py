"""From a JPEG's bytes to results: through Triton and its client, beside mmdeploy's SDK and OpenCV.

Pre- and post-processing are then timed alone, round a network that only gives stored outputs. Decoding
is left out: the SDK gets pixels, and our time is that of the other phases in `rustops run --profile`.
"""

import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benches.served import serving
from benches.timing import Settings, Table, Trial, best_model_ms, best_ms, timed
from harness import paths, tool
from harness.pipelines import answering, request
from harness.server import Server

COLUMNS = ["rustops", "SDK", "gain"]
PROFILED_RUNS = 20


@contextmanager
def sdk(python: Path, folder: Path, picture: Path, is_whole: bool) -> Iterator[dict[str, Trial]]:
    """Empty for a model that the SDK cannot run."""
    command: list[Path | str] = [
        python,
        paths.TOOLS / "benches/sdk_worker.py",
        folder,
        picture,
        *([] if is_whole else ["decoded"]),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as worker:

        def trial() -> float:
            assert worker.stdin and worker.stdout
            worker.stdin.write(b"\n")
            return next(float(line.split()[1]) for line in worker.stdout if line.startswith(b"seconds"))

        try:
            trial()
        except (StopIteration, BrokenPipeError):
            yield {}
        else:
            yield {"SDK": trial}


def without_network(server: Server, folder: Path, copy: Path) -> Path:
    """The outputs are the network's own for input.npy, which is the picture as the codebase prepares it."""
    name = server.load(f"{folder.name}_tensors", folder / "end2end.onnx")
    outputs = server.http.infer(name, {"input": np.load(folder / "input.npy")})
    server.unload(name)
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("*.onnx", "*.pth"))
    order = [port.name for port in onnx.load(folder / "end2end.onnx").graph.output]
    network = answering({name: outputs[name][0] for name in order})
    onnx.save(network, copy / "end2end.onnx")
    return copy


def without_decoding(folder: Path, picture: Path) -> float:
    (answer,) = tool.report("run", folder, picture, "--profile", "--runs", PROFILED_RUNS)["pictures"]
    return float(sum(answer["profile"].values()) - answer["profile"]["decoding_ms"]) / 1e3


@contextmanager
def rustops(server: Server, folder: Path, picture: Path, is_whole: bool) -> Iterator[Trial]:
    if not is_whole:
        yield partial(without_decoding, folder, picture)
        return
    shutil.copytree(folder, server.repository / folder.name / "1", ignore=shutil.ignore_patterns("*.pth"))
    yield timed(partial(server.http.infer, server.load(folder.name, None), request(picture.read_bytes())))
    server.unload(folder.name)
    shutil.rmtree(server.repository / folder.name)


def compare(server: Server, python: Path, folder: Path, picture: Path, is_whole: bool) -> dict[str, float]:
    with rustops(server, folder, picture, is_whole) as ours, sdk(python, folder, picture, is_whole) as theirs:
        figures = (best_model_ms if is_whole else best_ms)({"rustops": ours} | theirs)
    return figures | ({"gain": figures["SDK"] / figures["rustops"]} if theirs else {})


def run(settings: Settings) -> None:
    if not settings.work_dirs or not settings.sdk_python:
        return
    with serving(settings.threads) as server:
        for is_whole, title in [(True, "A JPEG to results"), (False, "Pre- and post-processing")]:
            table, gains = Table(f"{title}, {settings.threads} thread(s), ms", COLUMNS), []
            for folder in sorted(file.parent for file in settings.work_dirs.glob("*/pipeline.json")):
                with tempfile.TemporaryDirectory() as scratch:
                    own = folder if is_whole else without_network(server, folder, Path(scratch, folder.name))
                    figures = compare(server, settings.sdk_python, own, folder / "picture.jpg", is_whole)
                table.row(folder.name, figures)
                gains += [figures["gain"]] if "gain" in figures else []
            table.row("Geometric mean", {"gain": statistics.geometric_mean(gains)} if gains else {})
