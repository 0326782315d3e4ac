"""Python ONNX Runtime sessions: plain ones as oracles and peers, or with an op library."""

from pathlib import Path

import onnx
import onnxruntime

from harness.graphs import Tensors

Model = onnx.ModelProto | Path


def session(model: Model, library: Path | None = None, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if library:
        options.register_custom_ops_library(str(library))
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(model: Model, inputs: Tensors, library: Path | None = None) -> Tensors:
    loaded = session(model, library)
    return dict(zip((output.name for output in loaded.get_outputs()), loaded.run(None, inputs), strict=True))
