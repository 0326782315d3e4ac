"""Each engine that can run an ONNX model, as a trial."""

import ctypes
import sys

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
    # Its library is linked to this exact file name.
    ctypes.CDLL(str(paths.MMDEPLOY_OPS.with_name("libonnxruntime.so.1.15.1")))
    return _in_onnxruntime(sessions.session(model, paths.MMDEPLOY_OPS, threads), inputs)


def openvino(model: Model, inputs: Tensors, threads: int) -> Trial:
    sys.path.append(str(paths.PEERS))
    from openvino import Core

    core = Core()
    graph = core.read_model(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    fed = {port.any_name: inputs[port.any_name] for port in graph.inputs}
    graph.reshape({name: list(array.shape) for name, array in fed.items()})
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return timed(lambda: request.infer(fed, share_inputs=True, share_outputs=True))


def _in_onnxruntime(session: sessions.onnxruntime.InferenceSession, inputs: Tensors) -> Trial:
    fed = {port.name: np.ascontiguousarray(inputs[port.name]) for port in session.get_inputs()}
    return timed(lambda: session.run(None, fed))
