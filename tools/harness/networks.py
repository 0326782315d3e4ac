"""Convolutional networks with seeded weights, built layer by layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from harness import graphs
from harness.graphs import Array, Tensors


class Network:
    """Each method adds a node, and returns the name of its output. The input is "x"."""

    def __init__(self, channels: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: Tensors = {}
        self.channels = {"x": channels}
        self.rng = np.random.default_rng(0)

    def constant(self, array: Array) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = array
        return name

    def random(self, *shape: int, scale: float = 1.0, mean: float = 0.0) -> str:
        return self.constant(
            self.rng.standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)
        )

    def op(self, op: str, *inputs: str, channels: int | None = None, **attributes: Any) -> str:
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        self.channels[name] = channels or self.channels.get(inputs[0], 0)
        return name

    def conv(self, x: str, outputs: int, kernel: int = 3, stride: int = 1, group: int = 1) -> str:
        inputs = self.channels[x] // group
        weight = self.random(outputs, inputs, kernel, kernel, scale=(2 / (inputs * kernel**2)) ** 0.5)
        settings: dict[str, Any] = {"pads": [kernel // 2] * 4, "strides": [stride] * 2, "group": group}
        return self.op("Conv", x, weight, self.random(outputs, scale=0.1), channels=outputs, **settings)

    def up_conv(self, x: str, outputs: int) -> str:
        weight = self.random(self.channels[x], outputs, 2, 2, scale=self.channels[x] ** -0.5)
        return self.op(
            "ConvTranspose", x, weight, self.random(outputs, scale=0.1), channels=outputs, strides=[2, 2]
        )

    def batch_norm(self, x: str) -> str:
        return self.op(
            "BatchNormalization", x, *(self.random(self.channels[x], scale=0.1, mean=m) for m in (1, 0, 0, 1))
        )

    def block(self, x: str, outputs: int, layers: int = 2) -> str:
        for _ in range(layers):
            x = self.op("Relu", self.conv(x, outputs))
        return x

    def pool(self, x: str) -> str:
        return self.op("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])

    def model(self, outputs: Sequence[str], opset: int = 13) -> onnx.ModelProto:
        image = graphs.value("x", ["batch", self.channels["x"], "height", "width"])
        results = [graphs.value(name, ["batch", None, None, None]) for name in outputs]
        return graphs.model(self.nodes, [image], results, self.constants, opset)


def vgg16() -> onnx.ModelProto:
    """Its thirteen convolutions, as detectors and perceptual losses use them."""
    network, x = Network(3), "x"
    for outputs, layers in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        x = network.pool(network.block(x, outputs, layers))
    return network.model([x])


def resnet50() -> onnx.ModelProto:
    """Its convolutions, as detectors use them."""
    network = Network(3)
    x = network.op("Relu", network.conv("x", 64, kernel=7, stride=2))
    x = network.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = network.op("Relu", network.conv(x, width, kernel=1))
            y = network.conv(network.op("Relu", network.conv(y, width, stride=stride)), 4 * width, kernel=1)
            x = x if block else network.conv(x, 4 * width, kernel=1, stride=stride)
            x = network.op("Relu", network.op("Add", y, x))
    return network.model([x])


def mobilenet_v2() -> onnx.ModelProto:
    """Its convolutions, many of which are depthwise."""
    network = Network(3)
    bounds = [network.constant(np.array(bound, np.float32)) for bound in (0, 6)]
    x = network.op("Clip", network.conv("x", 32, stride=2), *bounds)
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (outputs, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            y = (
                network.op("Clip", network.conv(x, 6 * network.channels[x], kernel=1), *bounds)
                if stage
                else x
            )
            y = network.conv(y, network.channels[y], stride=1 if block else stride, group=network.channels[y])
            y = network.conv(network.op("Clip", y, *bounds), outputs, kernel=1)
            x = network.op("Add", y, x) if block else y
    return network.model([network.conv(x, 1280, kernel=1)])


def unet(widths: Sequence[int] = (32, 64, 128, 256)) -> onnx.ModelProto:
    network, x, skips = Network(3), "x", []
    for width in widths:
        skips.append(network.block(x, width))
        x = network.pool(skips[-1])
    x = network.block(x, 2 * widths[-1])
    for width, skip in zip(reversed(widths), reversed(skips), strict=True):
        x = network.block(
            network.op("Concat", skip, network.up_conv(x, width), channels=2 * width, axis=1), width
        )
    return network.model([network.conv(x, 2, kernel=1)])
