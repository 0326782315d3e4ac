"""mmcv's deformable attention module, exported as it is from a machine without a GPU."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from mmcv.ops import MultiScaleDeformableAttention

from harness.graphs import Array, Tensors


class Attention(torch.nn.Module):
    """The levels' sizes are constants, unless a call brings them."""

    def __init__(self, levels: Sequence[tuple[int, int]], width: int, heads: int, points: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.levels, self.width = levels, width
        self.inner = MultiScaleDeformableAttention(width, heads, len(levels), points, batch_first=True)
        # mmcv starts these at zero, which would give all queries the same offsets and weights.
        for layer in self.inner.sampling_offsets, self.inner.attention_weights:
            torch.nn.init.normal_(layer.weight, std=width**-0.5)
        self.eval()

    def forward(self, query: Any, value: Any, references: Any, levels: Any = None) -> Any:
        levels = torch.tensor(self.levels) if levels is None else levels
        return self.inner(query, value=value, reference_points=references, spatial_shapes=levels)

    def inputs(self, images: int, queries: int, boxes: bool = False) -> Tensors:
        pixels = sum(height * width for height, width in self.levels)
        return {
            "query": torch.randn(images, queries, self.width).numpy(),
            "value": torch.randn(images, pixels, self.width).numpy(),
            "references": torch.rand(images, queries, len(self.levels), 4 if boxes else 2).numpy(),
        }

    def answer(self, inputs: Tensors) -> Array:
        answer: Array = self(*map(torch.from_numpy, inputs.values())).detach().numpy()
        return answer

    def export(self, inputs: Tensors, opset: int, dynamic: bool = True) -> onnx.ModelProto:
        """Before opset 16 it has mmdeploy's sampler."""
        axes = {name: {0: "batch", 1: f"{name}_length"} for name in inputs if name != "levels" and dynamic}
        if opset < 16:
            torch.onnx.register_custom_op_symbolic("::grid_sampler", mmdeploy_sampler, opset)
        with warnings.catch_warnings(action="ignore"), io.BytesIO() as file:
            torch.onnx.export(
                self,
                tuple(map(torch.from_numpy, inputs.values())),
                file,
                input_names=list(inputs),
                output_names=["output"],
                dynamic_axes=axes,
                opset_version=opset,
                dynamo=False,
            )
            model = onnx.load_from_string(file.getvalue())
        if opset < 16:
            torch.onnx.unregister_custom_op_symbolic("::grid_sampler", opset)
        return model


def mmdeploy_sampler(graph: Any, image: Any, grid: Any, *modes: Any) -> Any:
    names = ("interpolation_mode_i", "padding_mode_i", "align_corners_i")
    numbers = (int(mode.node().t("value")) for mode in modes)
    return graph.op("mmdeploy::grid_sampler", image, grid, **dict(zip(names, numbers, strict=True)))
