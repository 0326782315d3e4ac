"""The detector: a three-level feature pyramid whose two coarse levels are deformable."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import deform_conv2d


class ExportedDeformConv(torch.autograd.Function):
    """Leaves the node in the ONNX file that mmdeploy would."""

    @staticmethod
    def forward(_: Any, image: Tensor, offset: Tensor, mask: Tensor, weight: Tensor) -> Any:
        return deform_conv2d(image, offset, weight, padding=(1, 1), mask=mask)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        geometry = {f"{name}_i": [1, 1] for name in ("stride", "padding", "dilation")}
        node = graph.op(
            "mmdeploy::MMCVModulatedDeformConv2d", *inputs, groups_i=1, deform_groups_i=1, **geometry
        )
        return node.setType(inputs[0].type())


class DeformConv(nn.Conv2d):
    """DCNv2, 3x3: a plain convolution says where each tap looks and how much it counts."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, bias=False)
        self.steer = nn.Conv2d(channels, 27, 3, padding=1)
        for parameter in self.steer.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor) -> Any:
        steering = self.steer(image)
        offset, mask = steering[:, :18], steering[:, 18:].sigmoid()
        if not self.training:
            return ExportedDeformConv.apply(image, offset, mask, self.weight)
        # The same sum through grid_sample, whose gradient is far quicker on a CPU.
        batch, _, height, width = image.shape
        taps = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2))
        pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width))
        places = offset.reshape(batch, 9, 2, -1).transpose(2, 3) + taps[:, None] + pixels
        grid = ((2 * places + 1) / torch.tensor([height, width]) - 1).flip(-1)
        samples = functional.grid_sample(image.contiguous(), grid, align_corners=False)
        columns = (samples * mask.reshape(batch, 1, 9, -1)).flatten(1, 2)
        output = torch.bmm(self.weight.flatten(1).expand(batch, -1, -1), columns)
        return output.view(image.shape).contiguous(memory_format=torch.channels_last)


def activated(convolution: nn.Conv2d) -> nn.Module:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), nn.ReLU(inplace=True))


def plain(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return activated(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False))


def doubled(features: Tensor, mode: str = "nearest") -> Tensor:
    return functional.interpolate(features, scale_factor=2.0, mode=mode)


class Detector(nn.Module):
    """From RGB in [-1, 1], with sides that are multiples of 16, to a logit per pixel."""

    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(plain(3, 16, stride=2), plain(16, 32, stride=2), plain(32, 32))
        self.middle = nn.Sequential(plain(32, 32, stride=2), activated(DeformConv(32)))
        self.coarse = nn.Sequential(plain(32, 48, stride=2), activated(DeformConv(48)), plain(48, 32))
        self.merge = plain(32, 32)
        self.head = nn.Sequential(plain(32, 16), nn.Conv2d(16, 4, 3, padding=1), nn.PixelShuffle(2))

    def forward(self, image: Tensor) -> Tensor:
        fine = self.fine(image)
        middle = self.middle(fine)
        merged = self.merge(middle + doubled(self.coarse(middle)))
        return doubled(self.head(fine + doubled(merged)), "bilinear")[:, 0]
