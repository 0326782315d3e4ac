"""Each engine that can run an ONNX model, as a trial."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benches.timing import Trial, timed
from harness import paths, sessions
from harness.graphs import Tensors
from harness.sessions import Model


def onnxruntime(model: Model, inputs: Tensors, threads: int) -> Trial:
    return _in_onnxruntime(sessions.session(model, None, threads), inputs)


def op_library(model: Model, inputs: Tensors, threads: int) -> Trial:
    return _in_onnxruntime(sessions.session(model, paths.OP_LIBRARY, threads), inputs)


def mmdeploy(model: Model, inputs: Tensors, threads: int) -> Trial:
    return _in_onnxruntime(sessions.session(model, mmdeploy_library(), threads), inputs)


def mmdeploy_library() -> Path:
    # It is linked to this exact file name.
    ctypes.CDLL(str(paths.MMDEPLOY_OPS.with_name("libonnxruntime.so.1.15.1")))
    return paths.MMDEPLOY_OPS


def openvino(model: Model, inputs: Tensors, threads: int) -> Trial:
    infer = openvino_infer(model, inputs, threads)
    return timed(lambda: infer(inputs))


def openvino_infer(
    model: Model, inputs: Tensors, threads: int, precision: str = "f32"
) -> Callable[[Tensors], Any]:
    """Compiles the model for the shapes of these inputs."""
    core = _openvino_core()
    graph = core.read_model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    names = [port.any_name for port in graph.inputs]
    graph.reshape({name: list(inputs[name].shape) for name in names})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        # Pinned threads slow the contenders that follow.
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda fed: request.infer(
        {name: fed[name] for name in names}, share_inputs=True, share_outputs=True
    )


def openvino_has_bf16() -> bool:
    return "BF16" in _openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _openvino_core() -> Any:
    sys.path.append(str(paths.PEERS))
    from openvino import Core

    return Core()


def _in_onnxruntime(session: sessions.onnxruntime.InferenceSession, inputs: Tensors) -> Trial:
    fed = {port.name: np.ascontiguousarray(inputs[port.name]) for port in session.get_inputs()}
    return timed(lambda: session.run(None, fed))
