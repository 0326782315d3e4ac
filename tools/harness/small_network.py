"""A small network with a custom op in its middle, for the tools' tests."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from harness import graphs
from harness.graphs import Tensors

INPUT = "images/input:0"
OUTPUT = "output"
NODES = ["stem", "stem_relu", "offset", "mask", "mask_sigmoid", "deform", "deform_relu", "sum", "head"]


def weights() -> Tensors:
    rng = np.random.default_rng(0)
    channels = {"stem": (8, 3), "offset": (18, 8), "mask": (9, 8), "deform": (8, 8), "head": (2, 8)}
    return {f"{name}.w": rng.normal(0, 0.15, (*sizes, 3, 3)) for name, sizes in channels.items()}


def network(change: tuple[str, ...] = (), dtype: DTypeLike = np.float32) -> onnx.ModelProto:
    """Each node named in `change` has one weight altered. A node's output is named `/NAME/out:0`."""

    def node(op: str, name: str, sources: list[str], **attributes: Any) -> onnx.NodeProto:
        inputs = [f"/{source}/out:0" if source in NODES else source for source in sources]
        output = OUTPUT if name == NODES[-1] else f"/{name}/out:0"
        return helper.make_node(op, inputs, [output], name, **attributes)

    def conv(name: str, source: str) -> onnx.NodeProto:
        return node("Conv", name, [source, f"{name}.w"], pads=[1, 1, 1, 1])

    deform_inputs = ["stem_relu", "offset", "mask_sigmoid", "deform.w"]
    nodes = [
        conv("stem", INPUT),
        node("Relu", "stem_relu", ["stem"]),
        conv("offset", "stem_relu"),
        conv("mask", "stem_relu"),
        node("Sigmoid", "mask_sigmoid", ["mask"]),
        node("MMCVModulatedDeformConv2d", "deform", deform_inputs, domain="mmdeploy", padding=[1, 1]),
        node("Relu", "deform_relu", ["deform"]),
        node("Add", "sum", ["deform_relu", "stem_relu"]),
        conv("head", "sum"),
    ]
    constants = {name: array.astype(dtype) for name, array in weights().items()}
    for name in change:
        constants[f"{name}.w"][1, 1, 1, 1] += 2
    ports = [
        graphs.value(name, ["batch", channels, "h", "w"], dtype)
        for name, channels in [(INPUT, 3), (OUTPUT, 2)]
    ]
    return graphs.model(nodes, ports[:1], ports[1:], constants)


def image() -> Tensors:
    return {INPUT: np.random.default_rng(1).normal(size=(2, 3, 10, 12)).astype(np.float32)}


def save(folder: Path, content: onnx.ModelProto | Tensors, **options: Any) -> Path:
    """Writes a model, or a dict of arrays, to a new file in `folder`."""
    stem = folder / f"file{len(list(folder.iterdir()))}"
    if isinstance(content, dict):
        np.savez(stem, allow_pickle=True, **content)
        return stem.with_suffix(".npz")
    onnx.save(content, stem.with_suffix(".onnx"), **options)
    return stem.with_suffix(".onnx")
