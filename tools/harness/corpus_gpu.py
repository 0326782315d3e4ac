"""Loads and runs real exports on two simulated GPUs, on both releases of ORT. No answer is judged.

usage: python -m harness.corpus_gpu DIR...

Each DIR holds model.onnx and its test_data_set_* folders.
"""

import sys
from pathlib import Path

from tritonclient.utils import InferenceServerException

from gpu_check import data_sets
from harness import paths
from harness.gpu_stack import SimulatedServer


def first_fault(server: SimulatedServer, model: Path) -> str | None:
    name = server.load(model.parent.name, model)
    with server.only_counting():
        # Instances take turns, and a repeated shape may be run differently.
        for data_set in data_sets.read(model) * 3:
            answer = server.http.infer(name, data_set.inputs)
            for output, expected in data_set.outputs.items():
                found = answer[output]
                if (found.dtype, found.ndim, len(found)) != (expected.dtype, expected.ndim, len(expected)):
                    return f"{output} is {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    server.unload(name)
    return None


def main(*folders: str) -> int:
    faults = []
    for label, ort in {"CUDA 13": paths.GPU_ORT, "CUDA 12": paths.CUDA12_ORT}.items():
        print(f"On stand-ins for {label}:", flush=True)
        with SimulatedServer(ort=ort) as server:
            for folder in map(Path, folders):
                try:
                    faults.append(first_fault(server, folder / "model.onnx"))
                except InferenceServerException as error:
                    faults.append(str(error))
                print(f"{folder.name}: {faults[-1] or 'ok'}", flush=True)
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
