"""Exports narrow, seeded networks through their projects' plugin nodes, and records PyTorch's answers.

Run `.deps/oracles/bin/python -m tests.oracles.make_plugin_exports`.
"""

import inspect
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import deform_conv2d

from harness import plugins_torch as oracles
from harness.graphs import Tensors

SUFFIXES = {int: "i", list: "i", float: "f", str: "s"}


def plugin(op: str, oracle: oracles.Oracle, *inputs: Tensor, outputs: int = 1, **attributes: Any) -> Any:
    """Runs `oracle`, and exports as one node."""

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(_, *tensors):
            result = oracle(*tensors, **attributes)
            return tuple(result) if isinstance(result, list) else result

        @staticmethod
        def symbolic(graph, *values):
            typed = {f"{name}_{SUFFIXES[type(value)]}": value for name, value in attributes.items()}
            return graph.op(op, *values, outputs=outputs, **typed)

    return Node.apply(*inputs)


def conv(before: int, after: int, kernel: int = 3, stride: int = 1, activation: Any = nn.ReLU) -> nn.Module:
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after), activation())


def up(before: int, after: int, kernel: int, stride: int) -> nn.Module:
    layer = nn.ConvTranspose2d(before, after, kernel, stride, (kernel - stride) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after), nn.ReLU())


class Dcn(nn.Conv2d):
    """As dcn_v2_onnx.py exports it if `is_joined`, and else as TensorRT-CenterNet does."""

    def __init__(self, before: int, after: int, is_joined: bool) -> None:
        super().__init__(before, after, 3, padding=1)
        self.offsets, self.is_joined = nn.Conv2d(before, 27, 3, padding=1), is_joined

    def forward(self, x):
        def joined(*inputs, **_):
            return oracles.joined_deform_conv(*inputs, padding=1)

        def separate(x, offset, mask, weight, bias, **_):
            return deform_conv2d(x, offset, weight, bias, padding=1, mask=mask)

        if self.is_joined:
            info = json.dumps(
                {"dilation": [1, 1], "padding": [1, 1], "stride": [1, 1], "deformable_groups": 1}
            )
            return plugin(
                "Plugin", joined, x, self.offsets(x), self.weight, self.bias, name="DCNv2", info=info
            )
        first, second, logits = self.offsets(x).split([9] * 3, dim=1)
        inputs = x, torch.cat([first, second], 1), logits.sigmoid(), self.weight, self.bias
        return plugin(
            "DCNv2", separate, *inputs, stride=1, padding=1, dilation=1, groups=1, deformable_group=1
        )


class CenterNet(nn.Module):
    """The resdcn form: a ResNet, deformable up-sampling stages, and three heads."""

    def __init__(self, is_joined: bool) -> None:
        super().__init__()
        layers = [conv(3, 8, 7, 2), nn.MaxPool2d(3, 2, 1), BasicBlock(8, 8)]
        layers += [BasicBlock(8, 8, 2, conv(8, 8, 1, 2, nn.Identity)) for _ in range(2)]
        for _ in range(2):
            layers += [Dcn(8, 8, is_joined), nn.BatchNorm2d(8), nn.ReLU(), up(8, 8, 4, 2)]
        self.body = nn.Sequential(*layers)
        heads = (
            nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, n, 1)) for n in (3, 2, 2)
        )
        self.heads = nn.ModuleList(heads)

    def forward(self, image):
        features = self.body(image)
        heat, size, offset = (head(features) for head in self.heads)
        return heat.sigmoid(), size, offset


class YoloSeg(nn.Module):
    """An anchor-free head on two levels, ending as DeepStream-Yolo-Seg's exporter ends it."""

    CLASSES, MASKS, KEEP = 3, 4, 6

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv(3, 8, 3, 2, nn.SiLU), conv(8, 8, 3, 2, nn.SiLU))
        self.stages = nn.ModuleList(conv(8, 8, 3, 2, nn.SiLU) for _ in range(2))
        self.heads = nn.ModuleList(nn.Conv2d(8, 4 + self.CLASSES + self.MASKS, 1) for _ in range(2))
        self.protos = conv(8, self.MASKS, 3, 1, nn.SiLU)

    def forward(self, image):
        x = self.stem(image)
        protos, rows = self.protos(x), []
        for stride, stage, head in zip((8, 16), self.stages, self.heads, strict=True):
            x = stage(x)
            centres = torch.tensor(
                [[column + 0.5, row + 0.5] for row, column in np.ndindex(32 // stride, 32 // stride)]
            )
            reach, rest = head(x).flatten(2).transpose(1, 2).split([4, self.CLASSES + self.MASKS], -1)
            reach = reach.sigmoid() * 3
            corners = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], -1) * stride
            rows.append(torch.cat([corners, rest], -1))
        boxes, logits, weights = torch.cat(rows, 1).split([4, self.CLASSES, self.MASKS], -1)
        rules = {
            "score_threshold": 0.3,
            "iou_threshold": 0.45,
            "max_output_boxes": self.KEEP,
            "box_coding": 0,
        }
        count, boxes, scores, classes, indices = plugin(
            "TRT::EfficientNMSX_TRT", oracles.efficient_nms, boxes, logits.sigmoid(), outputs=5, **rules
        )
        images = torch.arange(image.shape[0], dtype=torch.int32)[:, None].expand(-1, self.KEEP).flatten()
        pooling = {"coordinate_transformation_mode": 1, "mode": 1, "sampling_ratio": 0, "spatial_scale": 0.25}
        pooling |= {"output_height": 8, "output_width": 8}
        pooled = plugin(
            "TRT::ROIAlignX_TRT", oracles.roi_align, protos, boxes.reshape(-1, 4), images, **pooling
        )
        weights = weights[images.long(), indices.flatten().long()]
        masks = (weights[:, None] @ pooled.reshape(-1, self.MASKS, 64)).sigmoid().view(-1, self.KEEP, 8, 8)
        return count, boxes, scores, classes, masks


class PointPillars(nn.Module):
    """CUDA-PointPillars' graph: pillar encoder, scatter, SECOND's backbone and neck, and an anchor head."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(10, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU())
        self.blocks = nn.ModuleList(nn.Sequential(conv(8, 8, 3, 2), conv(8, 8)) for _ in range(2))
        self.neck = nn.ModuleList(up(8, 8, scale, scale) for scale in (1, 2))
        self.heads = nn.ModuleList(nn.Conv2d(16, 2 * n, 1) for n in (3, 7, 2))

    def forward(self, voxels, voxel_idxs, voxel_num):
        pillars = self.encoder(voxels.reshape(-1, 10)).view(-1, 6, 8).amax(1)
        x = plugin(
            "PPScatterPlugin", oracles.scatter_pillars, pillars, voxel_idxs, voxel_num, dense_shape=[16, 12]
        )
        levels = []
        for block, neck in zip(self.blocks, self.neck, strict=True):
            x = block(x)
            levels.append(neck(x))
        return tuple(head(torch.cat(levels, 1)).permute(0, 2, 3, 1) for head in self.heads)


def export(
    name: str, network: nn.Module, inputs: dict[str, Tensor], outputs: list[str], opset: int
) -> Tensors:
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                nn.init.uniform_(values, 0.7, 1.5)
            nn.init.normal_(layer.bias, std=0.2)
    file, arguments = io.BytesIO(), tuple(inputs.values())
    with torch.no_grad():
        results = dict(zip(outputs, network.eval()(*arguments), strict=True))
        # The fallback mode is how these projects get past the checker. Later releases default to dynamo.
        options: dict[str, Any] = {"operator_export_type": torch.onnx.OperatorExportTypes.ONNX_ATEN_FALLBACK}
        options |= {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
        torch.onnx.export(
            network,
            arguments,
            file,
            input_names=[*inputs],
            output_names=outputs,
            opset_version=opset,
            **options,
        )
    arrays = {f"input.{port}": tensor.numpy() for port, tensor in inputs.items()}
    arrays |= {f"output.{port}": tensor.contiguous().numpy() for port, tensor in results.items()}
    arrays["model"] = np.frombuffer(file.getvalue(), np.uint8)
    return {f"{name}.{key}": array for key, array in arrays.items()}


def main() -> None:
    torch.manual_seed(0)
    image, heads = {"image": torch.randint(-8, 9, (2, 3, 32, 32)) / 4}, ["hm", "wh", "reg"]
    cells = torch.randperm(16 * 12)[:40].int()
    coords = torch.stack([0 * cells, 0 * cells, cells // 12, cells % 12], 1)
    cloud = {"voxels": torch.randn(40, 6, 10), "voxel_idxs": coords, "voxel_num": torch.tensor([33]).int()}
    arrays = export("centernet", CenterNet(is_joined=False), image, heads, 9)
    arrays |= export("centernet_plugin", CenterNet(is_joined=True), image, heads, 9)
    arrays |= export("yolo_seg", YoloSeg(), image, ["count", "boxes", "scores", "classes", "masks"], 17)
    arrays |= export("pointpillars", PointPillars(), cloud, ["cls_preds", "box_preds", "dir_cls_preds"], 11)
    np.savez_compressed(Path(__file__).with_name("plugin_exports.npz"), **arrays)


if __name__ == "__main__":
    main()
