"""Whole models on ONNX Runtime's CUDA provider: served by Triton, profiled, and timed beside the peers."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import onnx

from gpu_check import data_sets, detection_timings, layout, model_timings, peers, serving
from gpu_check.model_timings import Subject
from gpu_check.report import Report, output_of
from harness import graphs, networks, paths, sessions
from harness.deform_conv import CONSTANTS, Layer

LAYER = Layer(16, 24, (19, 27), deform_groups=2, images=2)
IMAGE = (1, 3, 736, 1280)
REHEARSAL_IMAGE = (1, 3, 64, 96)


def run(report: Report, on_gpu: bool) -> None:
    tensors = LAYER.tensors()
    model = _between_relus(LAYER.exported(tensors))
    inputs = graphs.feed(tensors, CONSTANTS)
    expected = [data_sets.DataSet(inputs, sessions.run(_between_relus(LAYER.standard(tensors)), inputs))]
    checks: dict[str, Callable[[], None]] = {
        "serving a layer": partial(serving.check, model, expected, on_gpu, batches=True)
    }
    if on_gpu and _has_tensorrt():
        name = "serving a layer between TensorRT's subgraphs"
        checks[name] = partial(serving.check, model, expected, on_gpu, serving.TENSORRT)
    else:
        print("not run: TensorRT")
    models = sorted((paths.ROOT / layout.MODELS).glob("*/model.onnx"))
    for choice, config in {"": "", " with graphs": serving.GRAPHS, " without TF32": serving.NO_TF32}.items():
        for file in models if on_gpu or not config else []:
            name = f"serving {file.parent.name}{choice}"
            checks[name] = partial(serving.check, file, data_sets.read(file), on_gpu, config)
    if on_gpu:
        checks = {"the backend's tests": _run_tests, **checks}
    report.check_together(checks)

    dbnetpp = _dbnetpp(on_gpu)
    with report.check("the timed models"):
        model_timings.run(({"DBNet++": dbnetpp} if dbnetpp else {}) | _networks(on_gpu), on_gpu)
    with report.check("a layer's profile"):
        peers.check_the_profile(model, inputs, on_gpu)
    with report.check("the timed layers"):
        peers.time_the_op(on_gpu)
    with report.check("the timed detection ops"):
        detection_timings.run(on_gpu)
    if dbnetpp:
        with report.check("DBNet++ with the op library"):
            peers.check_the_profile(dbnetpp.model, dbnetpp.inputs, on_gpu)
            peers.time_a_model(dbnetpp.model, dbnetpp.standard, dbnetpp.inputs, on_gpu)


def _run_tests() -> None:
    added = {"RUSTOPS_TEST_GPU": "0", "PYTHONPATH": str(paths.ROOT / layout.SITE)}
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--tb=line", str(paths.ROOT / "tests/backend")]
    print(output_of(command, os.environ | added).splitlines()[-1])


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


def _picture(shape: tuple[int, ...], on_gpu: bool) -> graphs.Array:
    return np.random.default_rng(0).standard_normal(shape if on_gpu else REHEARSAL_IMAGE, dtype=np.float32)


def _dbnetpp(on_gpu: bool) -> Subject | None:
    folder = paths.ROOT / layout.DBNETPP
    if not folder.exists():
        print("not run: DBNet++, which was not packed")
        return None
    exported, standard = (onnx.load(folder / name) for name in ("model.onnx", "standard.onnx"))
    return Subject(exported, {exported.graph.input[0].name: _picture(IMAGE, on_gpu)}, standard)


def _networks(on_gpu: bool) -> dict[str, Subject]:
    """With seeded weights."""
    resnet = networks.resnet50()
    sized = {
        "ResNet-50, 1 x 224 x 224": (resnet, (1, 3, 224, 224)),
        "ResNet-50, 2 x 800 x 1344": (resnet, (2, 3, 800, 1344)),
        "MobileNetV2, 8 x 224 x 224": (networks.mobilenet_v2(), (8, 3, 224, 224)),
    }
    sized = {"U-Net, 1 x 512 x 512": (networks.unet(), (1, 3, 512, 512))} | (sized if on_gpu else {})
    return {
        label: Subject(model, {"x": _picture(shape, on_gpu)}, model)
        for label, (model, shape) in sized.items()
    }
