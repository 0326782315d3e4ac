"""The RoIAligns on the features of an 800 x 1216 image, beside every other implementation."""

from typing import Any

import numpy as np
import onnx
import torch

from benches import engines
from benches.sampling import Trials, compare, pytorch, standard
from benches.timing import Settings
from harness import graphs, sampling, sampling_torch
from harness.graphs import Tensors
from harness.sampling import Node, proposals

IMAGE = (800, 1216)
FINEST = (1, 256, 200, 304)
STRIDE_16 = (1, 256, 50, 76)


def by_level(node: Node) -> tuple[onnx.ModelProto, Tensors]:
    """A node for each level. No engine is charged for sharing out the RoIs, or for merging the results."""
    attributes, rois = node.attributes, node.inputs["rois"]
    maps = [array for name, array in node.inputs.items() if name != "rois"]
    if len(maps) == 1:
        levels, scales = np.zeros(len(rois)), [attributes["spatial_scale"]]
    else:
        levels = sampling_torch.roi_levels(attributes, torch.from_numpy(rois)).numpy()
        scales = [1 / stride for stride in attributes["featmap_strides"]]
    common = {name: attributes[name] for name in ("output_height", "output_width", "sampling_ratio")}
    nodes = []
    inputs: Tensors = {}
    options: dict[str, Any]
    for level in np.unique(levels).astype(int):
        own = rois[levels == level]
        if rois.shape[1] == 6:
            op, arrays = "MMCVRoIAlignRotated", [maps[level], own]
            options = {"domain": "mmdeploy", "aligned": 1, "clockwise": 1, "mode": "avg"}
        else:
            op, arrays, options = "RoiAlign", [maps[level], own[:, 1:].copy(), own[:, 0].astype(np.int64)], {}
        named = {f"input{level}_{port}": array for port, array in enumerate(arrays)}
        options |= common | {"spatial_scale": scales[level]}
        nodes.append(onnx.helper.make_node(op, list(named), [f"output{level}"], **options))
        inputs |= named
    fed = [graphs.value(name, array.shape, array.dtype) for name, array in inputs.items()]
    return graphs.model(nodes, fed, [graphs.value(own.output[0], None) for own in nodes], opset=16), inputs


def upright_peers(node: Node, threads: int) -> Trials:
    in_pytorch = {"torchvision": pytorch(node, by_torchvision=True), "mmcv": pytorch(node)}
    return standard(*by_level(node), threads) | in_pytorch


def rotated_peers(node: Node, threads: int) -> Trials:
    # OpenVINO has only a reference kernel for this op, which takes seconds.
    return {"mmdeploy": engines.mmdeploy(*by_level(node), threads), "mmcv": pytorch(node)}


def nodes(rotated: bool) -> dict[str, Node]:
    # mmrotate takes two samples a side, and mmdetection about one a pixel.
    options = {"clockwise": 1, "sampling_ratio": 2} if rotated else {"mode": "avg", "sampling_ratio": 0}
    many, some, few = (proposals(count, IMAGE, rotated=rotated) for count in (1000, 100, 5))
    one_level = options | {"spatial_scale": 1 / 16, "aligned": 1}
    return {
        "4 levels, 1000 RoIs, 7 x 7": sampling.pyramid(many, FINEST, 7, **options),
        "4 levels, 100 RoIs, 14 x 14": sampling.pyramid(some, FINEST, 14, **options),
        "4 levels, 5 RoIs, 14 x 14": sampling.pyramid(few, FINEST, 14, **options),
        "1 level, 300 RoIs, 7 x 7": sampling.roi_align(many[:300], STRIDE_16, (7, 7), **one_level),
    }


def run(settings: Settings) -> None:
    threads = settings.threads
    compare("RoIAlign, 256 channels", nodes(rotated=False), upright_peers, threads)
    compare("Rotated RoIAlign, 256 channels", nodes(rotated=True), rotated_peers, threads)
    deformable = {
        "1 level, 300 RoIs, 7 x 7": sampling.deform_roi_pool(
            proposals(300, IMAGE), STRIDE_16, (7, 7), 1 / 16, 0
        )
    }
    compare("Deformable RoI pooling", deformable, lambda node, _: {"torchvision": pytorch(node)}, threads)
