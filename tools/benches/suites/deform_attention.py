"""Deformable attention and DCNv3 beside their PyTorch forms, and those traced to standard ONNX."""

import io
import warnings

import onnx
import torch

from benches.sampling import Trials, compare, pytorch, standard
from benches.timing import Settings
from harness import sampling_torch
from harness.sampling import Node, dcnv3, deform_attention

# Deformable DETR's levels for an 800 x 1216 image, and RT-DETR's for 640 x 640.
DETR = [(100, 152), (50, 76), (25, 38), (13, 19)]
RT_DETR = [(80, 80), (40, 40), (20, 20)]


class Traceable(torch.nn.Module):
    """Takes the node's float inputs. The sizes of the levels become constants."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node

    def forward(self, value: torch.Tensor, *points: torch.Tensor) -> torch.Tensor:
        return sampling_torch.deform_attention(
            {}, value, self.node.inputs["spatial_shapes"].tolist(), None, *points
        )


def attention_peers(node: Node, threads: int) -> Trials:
    floats = {name: array for name, array in node.inputs.items() if array.dtype.kind == "f"}
    example, file = tuple(map(torch.from_numpy, floats.values())), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Traceable(node), example, file, input_names=list(floats), opset_version=16, dynamo=False
        )
    return standard(onnx.load_from_string(file.getvalue()), floats, threads) | {"mmcv": pytorch(node)}


def run(settings: Settings) -> None:
    attention = {
        "encoder, 20197 queries": deform_attention(DETR, (8, 32)),
        "decoder, 900 queries": deform_attention(DETR, (8, 32), queries=900),
        "RT-DETR, 300 queries": deform_attention(RT_DETR, (8, 32), queries=300),
    }
    compare("Deformable attention, 8 heads of 32", attention, attention_peers, settings.threads)
    layers = {
        "200 x 304, 4 groups": dcnv3((200, 304), (4, 16)),
        "50 x 76, 16 groups": dcnv3((50, 76), (16, 16)),
        "7 x 7, 32 groups": dcnv3((7, 7), (32, 16)),
    }
    compare(
        "DCNv3, 16 channels a group", layers, lambda node, _: {"PyTorch": pytorch(node)}, settings.threads
    )
