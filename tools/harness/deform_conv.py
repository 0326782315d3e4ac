"""One deformable convolution, as mmdeploy exports it and as standard ONNX spells it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from harness import graphs
from harness.graphs import Array, Tensors

CONSTANTS = ("weight", "bias")


@dataclass(frozen=True)
class Layer:
    channels: int
    outputs: int
    size: tuple[int, int]
    kernel: tuple[int, int] = (3, 3)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    deform_groups: int = 1
    images: int = 1

    def tensors(self, seed: int = 0) -> Tensors:
        rng = np.random.default_rng(seed)
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        output = [
            (size + 2 * pad - dilation * (k - 1) - 1) // stride + 1 for size, k, stride, pad, dilation in axes
        ]
        taps, inputs = self.kernel[0] * self.kernel[1], self.channels // self.groups

        def normal(scale: float, *shape: int) -> Array:
            return rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)

        return {
            "input": normal(1, self.images, self.channels, *self.size),
            "offset": normal(2, self.images, 2 * self.deform_groups * taps, *output),
            "mask": rng.random((self.images, self.deform_groups * taps, *output), dtype=np.float32),
            "weight": normal((inputs * taps) ** -0.5, self.outputs, inputs, *self.kernel),
            "bias": normal(1, self.outputs),
        }

    def exported(
        self, tensors: Tensors, op: str = "MMCVModulatedDeformConv2d", **options: Any
    ) -> onnx.ModelProto:
        attributes = {
            name: getattr(self, name) for name in ("stride", "padding", "dilation", "groups", "deform_groups")
        }
        return self._model(op, tensors, **attributes | options)

    def standard(self, tensors: Tensors, **options: Any) -> onnx.ModelProto:
        """Needs a bias if there is a mask."""
        ordered: Tensors = {
            name: tensors[name] for name in ("input", "weight", "offset", "bias", "mask") if name in tensors
        }
        return self._model("DeformConv", ordered, offset_group=self.deform_groups, **self._conv() | options)

    def plain(self, tensors: Tensors, **options: Any) -> onnx.ModelProto:
        """An ordinary convolution of the same size."""
        return self._model(
            "Conv", {name: tensors[name] for name in ("input", *CONSTANTS)}, **self._conv() | options
        )

    def _conv(self) -> dict[str, Any]:
        return {
            "domain": "",
            "opset": 19,
            "kernel_shape": self.kernel,
            "strides": self.stride,
            "pads": self.padding * 2,
            "dilations": self.dilation,
            "group": self.groups,
        }

    @staticmethod
    def _model(op: str, tensors: Tensors, **options: Any) -> onnx.ModelProto:
        options.setdefault("constants", [name for name in CONSTANTS if name in tensors])
        return graphs.one_node(op, tensors, {"output": (tensors["input"].dtype, 4)}, **options)
