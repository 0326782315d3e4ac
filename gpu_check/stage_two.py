"""Whole models on ONNX Runtime's CUDA provider: served by Triton, profiled, and timed beside the peers."""

import ctypes
from contextlib import suppress
from functools import partial

import numpy as np
import onnx

from gpu_check import data_sets, layout, peers, serving
from gpu_check.report import Report
from harness import graphs, paths, sessions
from harness.deform_conv import CONSTANTS, Layer

LAYER = Layer(16, 24, (19, 27), deform_groups=2, images=2)
IMAGE = (1, 3, 736, 1280)
REHEARSAL_IMAGE = (1, 3, 64, 96)


def run(report: Report, on_gpu: bool) -> None:
    tensors = LAYER.tensors()
    model = _between_relus(LAYER.exported(tensors))
    inputs = graphs.feed(tensors, CONSTANTS)
    expected = [data_sets.DataSet(inputs, sessions.run(_between_relus(LAYER.standard(tensors)), inputs))]
    checks = {"serving a layer": partial(serving.check, model, expected, on_gpu, batches=True)}
    if on_gpu and _has_tensorrt():
        name = "serving a layer between TensorRT's subgraphs"
        checks[name] = partial(serving.check, model, expected, on_gpu, "tensorrt")
    else:
        print("not run: TensorRT")
    for file in sorted((paths.ROOT / layout.MODELS).glob("*/model.onnx")):
        checks[f"serving {file.parent.name}"] = partial(serving.check, file, data_sets.read(file), on_gpu)
    report.check_together(checks)

    with report.check("a layer's profile"):
        peers.check_the_profile(model, inputs, on_gpu)
    with report.check("the timed layers"):
        peers.time_the_op(on_gpu)
    _check_dbnetpp(report, on_gpu)


def _between_relus(model: onnx.ModelProto) -> onnx.ModelProto:
    """Gives a one-node model a standard node on each side, for a provider to take."""
    graph, [node] = model.graph, model.graph.node
    before = onnx.helper.make_node("Relu", [node.input[0]], ["before"])
    after = onnx.helper.make_node("Relu", ["after"], [node.output[0]])
    node.input[0], node.output[0] = "before", "after"
    graph.node.insert(0, before)
    graph.node.append(after)
    return model


def _has_tensorrt() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libnvinfer.so.10"))
    return False


def _check_dbnetpp(report: Report, on_gpu: bool) -> None:
    dbnetpp = paths.ROOT / layout.DBNETPP
    if not dbnetpp.exists():
        print("not run: DBNet++, which was not packed")
        return
    exported, standard = (onnx.load(dbnetpp / name) for name in ("model.onnx", "standard.onnx"))
    image = np.random.default_rng(0).standard_normal(IMAGE if on_gpu else REHEARSAL_IMAGE, dtype=np.float32)
    inputs = {exported.graph.input[0].name: image}
    with report.check("DBNet++'s profile"):
        peers.check_the_profile(exported, inputs, on_gpu)
    with report.check("DBNet++'s timings"):
        peers.time_a_model(exported, standard, inputs, on_gpu)
