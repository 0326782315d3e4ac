"""Runs a folder of real exports through the op library and through `rustops convert`.

usage: python -m harness.corpus_tools CHECKER

CHECKER is a script that defines MODELS, a folder, and `first_fault(model, run, as_exported)`, which judges
one of them.
"""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import onnxruntime

from harness import paths, sessions, tool


def judge(checker: str, convert: bool) -> int:
    corpus = runpy.run_path(checker)
    faults, models = 0, sorted(path for path in corpus["MODELS"].iterdir() if path.is_dir())
    if not models:
        sys.exit(f"{corpus['MODELS']} holds no model")
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            file = model / "model.onnx"
            left = []
            if convert:
                file = Path(folder) / "standard.onnx"
                left = [entry["op"] for entry in tool.report("convert", model, file)["left"]]
                if not left:
                    onnx.checker.check_model(file)

            def run(
                inputs: sessions.Tensors, file: Path = file, plain: bool = convert and not left
            ) -> sessions.Tensors:
                return sessions.run(file, inputs, None if plain else paths.OP_LIBRARY)

            # The op library gets a graph as it was exported, with its exporter's mistakes.
            fault = corpus["first_fault"](model, run, as_exported=not convert)
            print(
                f"{model.name}: {fault or 'ok'}" + (f", keeping {', '.join(left)}" if left else ""),
                flush=True,
            )
            faults += bool(fault)
    return faults


def main(checker: str, only_library: str = "") -> int:
    print(f"With the op library, on ONNX Runtime {onnxruntime.__version__}:", flush=True)
    faults = judge(checker, convert=False)
    if not only_library:
        oldest = {**os.environ, "PYTHONPATH": str(tool.OLDEST_ORT_PACKAGE)}
        faults += subprocess.call([sys.executable, "-m", __spec__.name, checker, "only-library"], env=oldest)
        print("Converted, and without the op library unless an op is kept:", flush=True)
        faults += judge(checker, convert=True)
    return int(faults != 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
