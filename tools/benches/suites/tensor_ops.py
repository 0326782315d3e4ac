"""The normalisations, attention, indexing ops and running extremes, beside standard ops and PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from mmcv.ops import CornerPool
from onnx import helper
from torch.nn import functional

from benches import engines
from benches.timing import Settings, Table, Trial, best_ms, timed
from harness import graphs
from harness.graphs import Array, Tensors

Shape = tuple[int, ...]
Trials = dict[str, Trial]


def random(*shape: int) -> Array:
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32)


def standard(
    nodes: list[onnx.NodeProto], inputs: Tensors, outputs: list[str], **constants: Array
) -> onnx.ModelProto:
    fed = [
        graphs.value(name, array.shape, array.dtype)
        for name, array in inputs.items()
        if name not in constants
    ]
    return graphs.model(nodes, fed, [graphs.value(name, None) for name in outputs], constants, opset=17)


def contenders(
    ours: onnx.ModelProto,
    theirs: onnx.ModelProto | None,
    pytorch: Callable[..., object],
    inputs: Tensors,
    threads: int,
) -> Trials:
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    trials = {
        "rustops": engines.op_library(ours, inputs, threads),
        "PyTorch": timed(lambda: pytorch(*tensors)),
    }
    if theirs:
        trials["ORT"] = engines.onnxruntime(theirs, inputs, threads)
        trials["OpenVINO"] = engines.openvino(theirs, inputs, threads)
    return trials


def copying(array: Array) -> Trials:
    target = torch.empty(array.shape)
    return {"copy": timed(lambda: target.copy_(torch.from_numpy(array)))}


def normalization(shape: Shape, is_layer: bool, threads: int) -> Trials:
    affine = dict.fromkeys(["scale", "bias"], random(shape[-1 if is_layer else 1]))
    inputs = {"x": random(*shape)} | affine
    names = (
        ("LayerNorm", "LayerNormalization")
        if is_layer
        else ("TRTInstanceNormalization", "InstanceNormalization")
    )
    ours = graphs.one_node(names[0], inputs, {"y": (np.float32, len(shape))}, list(affine))
    theirs = standard([helper.make_node(names[1], list(inputs), ["y"])], inputs, ["y"], **affine)

    def pytorch(x: torch.Tensor, *affine: torch.Tensor) -> torch.Tensor:
        # With a group for each channel, this is PyTorch's faster way to instance norm.
        return (
            functional.layer_norm(x, shape[-1:], *affine)
            if is_layer
            else functional.group_norm(x, shape[1], *affine)
        )

    return contenders(ours, theirs, pytorch, inputs, threads) | copying(inputs["x"])


def attention(sizes: Shape, is_full: bool, threads: int) -> Trials:
    """A full node has a mask, and returns its weights."""
    heads, queries, keys, depth = sizes
    inputs = {
        "q": random(heads, queries, depth),
        "k": random(heads, keys, depth),
        "v": random(heads, keys, depth),
    }
    inputs |= {"mask": random(heads, queries, keys)} if is_full else {}
    outputs = ["y", "weights"] if is_full else ["y"]
    ours = graphs.one_node("ScaledDotProductAttentionTRT", inputs, dict.fromkeys(outputs, (np.float32, 3)))
    nodes = [
        helper.make_node("Mul", ["q", "scale"], ["scaled"]),
        helper.make_node("Transpose", ["k"], ["columns"], perm=[0, 2, 1]),
        helper.make_node("MatMul", ["scaled", "columns"], ["scores"]),
        *([helper.make_node("Add", ["scores", "mask"], ["masked"])] if is_full else []),
        helper.make_node("Softmax", ["masked" if is_full else "scores"], ["weights"], axis=-1),
        helper.make_node("MatMul", ["weights", "v"], ["y"]),
    ]
    theirs = standard(nodes, inputs, outputs, scale=np.array(depth**-0.5, np.float32))

    def pytorch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *mask: torch.Tensor) -> torch.Tensor:
        if is_full:
            return torch.baddbmm(*mask, q, k.mT, alpha=depth**-0.5).softmax(-1) @ v
        return functional.scaled_dot_product_attention(q[None], k[None], v[None])

    return contenders(ours, theirs, pytorch, inputs, threads)


def gather(shape: Shape, taken: int, threads: int) -> Trials:
    inputs = {
        "data": random(*shape),
        "indices": np.random.default_rng(0).integers(shape[1], size=(shape[0], taken)),
    }
    ours = graphs.one_node("GatherTopk", inputs, {"y": (np.float32, 3)})
    nodes = [
        helper.make_node("Unsqueeze", ["indices", "axes"], ["points"]),
        helper.make_node("GatherND", ["data", "points"], ["y"], batch_dims=1),
    ]
    theirs, images = standard(nodes, inputs, ["y"], axes=np.array([2])), torch.arange(shape[0])[:, None]
    return contenders(ours, theirs, lambda data, indices: data[images, indices], inputs, threads)


def priors(rows: int, columns: int, threads: int) -> Trials:
    """The peers are handed each cell's shift, so they only add."""
    inputs = {"base": random(9, 4), "rows": np.zeros(rows, np.int64), "columns": np.zeros(columns, np.int64)}
    ours = graphs.one_node("GridPriorsTRT", inputs, {"y": (np.float32, 2)}, stride_h=8, stride_w=8)
    terms = {"base": inputs["base"], "shifts": random(rows * columns, 1, 4)}
    theirs = standard([helper.make_node("Add", list(terms), ["y"])], terms, ["y"])
    return contenders(ours, theirs, lambda base, shifts, *_: base + shifts, terms | inputs, threads)


def extreme(op: str, pytorch: Callable[..., object], threads: int, **attributes: Any) -> Trials:
    inputs = {"x": random(1, 128, 128, 128)}
    outputs = {"y": (np.float32, 4)} | ({"at": (np.int64, 4)} if op == "cummax" else {})
    ours = graphs.one_node(op, inputs, outputs, domain="mmcv", **attributes)
    return contenders(ours, None, pytorch, inputs, threads) | copying(inputs["x"])


def run(settings: Settings) -> None:
    threads = settings.threads
    torch.set_num_threads(threads)
    rows: dict[str, Callable[[], Trials]] = {
        "Instance norm (GroupNorm), 32 x 121600": lambda: normalization((1, 32, 121600), False, threads),
        "Instance norm (GroupNorm), 32 x 1976": lambda: normalization((1, 32, 1976), False, threads),
        "LayerNorm, 197 x 768": lambda: normalization((1, 197, 768), True, threads),
        "LayerNorm, 3136 x 96": lambda: normalization((1, 3136, 96), True, threads),
        "LayerNorm, 20000 x 256": lambda: normalization((1, 20000, 256), True, threads),
        "Attention, 8 x 950 x 950 x 32, mask and weights": lambda: attention(
            (8, 950, 950, 32), True, threads
        ),
        "Attention, 8 x 100 x 950 x 32, mask and weights": lambda: attention(
            (8, 100, 950, 32), True, threads
        ),
        "Attention, 8 x 950 x 950 x 32": lambda: attention((8, 950, 950, 32), False, threads),
        "Attention, 8 x 100 x 100 x 32": lambda: attention((8, 100, 100, 32), False, threads),
        "Attention, 12 x 197 x 197 x 64": lambda: attention((12, 197, 197, 64), False, threads),
        "GatherTopk, 1000 of 182400 x 4": lambda: gather((1, 182400, 4), 1000, threads),
        "GatherTopk, 4 x 5000 of 20000 x 80": lambda: gather((4, 20000, 80), 5000, threads),
        "GridPriorsTRT, 100 x 152 x 9": lambda: priors(100, 152, threads),
        "cummax down, 128 x 128 x 128": lambda: extreme("cummax", lambda x: x.cummax(2), threads, dim=2),
        "cummax across, 128 x 128 x 128": lambda: extreme("cummax", lambda x: x.cummax(3), threads, dim=3),
        "MMCVCornerPool top": lambda: extreme("MMCVCornerPool", CornerPool("top"), threads, mode=0),
        "MMCVCornerPool left": lambda: extreme("MMCVCornerPool", CornerPool("left"), threads, mode=2),
    }
    table = Table(f"Tensor ops, {threads} thread(s), ms", ["rustops", "ORT", "OpenVINO", "PyTorch", "copy"])
    for label, trials in rows.items():
        table.row(label, best_ms(trials()))
