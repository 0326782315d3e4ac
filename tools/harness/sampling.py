"""Nodes of the sampling ops, with random inputs like those that models give them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from harness import graphs, paths
from harness.graphs import Array, Tensors

Size = tuple[int, int]

# The names of the inputs whose type the output has.
MAIN_INPUTS = ("input", "level0", "value", "feat")


@dataclass(frozen=True)
class Node:
    op: str
    inputs: Tensors
    attributes: dict[str, Any]
    output_rank: int = 4

    def model(self, **options: Any) -> onnx.ModelProto:
        dtype = next(self.inputs[name].dtype for name in MAIN_INPUTS if name in self.inputs)
        outputs = {"output": (dtype, self.output_rank)}
        return graphs.one_node(self.op, self.inputs, outputs, **self.attributes | options)


def recorded_nodes() -> list[tuple[Node, Array]]:
    """Small nodes, each with the output that PyTorch or mmcv gave."""
    arrays = dict(np.load(paths.ORACLES / "sampling.npz"))

    def read(case: dict[str, Any]) -> tuple[Node, Array]:
        inputs, output = {name: arrays[key] for name, key in case["inputs"].items()}, arrays[case["output"]]
        return Node(case["op"], inputs, case["attributes"], output.ndim), output

    return [read(case) for case in json.loads(str(arrays["cases"]))]


def uniform(low: float, high: float, *shape: int) -> Array:
    """The same values for the same arguments."""
    rng = np.random.default_rng([*shape, round(1000 * (high - low))])
    return rng.random(shape, dtype=np.float32) * np.float32(high - low) + np.float32(low)


def features(*shape: int) -> Array:
    return uniform(-1, 1, *shape)


def grid_sampler(shape: Sequence[int], grid: Array, mode: int = 0, padding: int = 0, align: int = 0) -> Node:
    attributes = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": align}
    return Node("grid_sampler", {"input": features(*shape), "grid": grid}, attributes, len(shape))


def proposals(count: int, image: Size, images: int = 1, rotated: bool = False) -> Array:
    """RoIs from a 40th to two thirds of the image's shorter side, evenly spread over the octaves."""
    index, x, y, scale, aspect, angle = uniform(0, 1, 6, count)
    side, stretch = min(image) / 40 * 27**scale, 2 ** (aspect - 0.5)
    x, y, width, height = x * image[1], y * image[0], side * stretch, side / stretch
    if rotated:
        box = [x, y, width, height, (angle - 0.5) * np.pi]
    else:
        box = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    return np.stack([np.floor(index * images), *box], axis=1).astype(np.float32)


def roi_align(rois: Array, shape: Sequence[int], bins: Size, **attributes: Any) -> Node:
    op = "MMCVRoiAlign" if rois.shape[1] == 5 else "MMCVRoIAlignRotated"
    attributes |= {"output_height": bins[0], "output_width": bins[1]}
    return Node(op, {"input": features(*shape), "rois": rois}, attributes)


def pyramid(rois: Array, finest: Sequence[int], bins: int, **attributes: Any) -> Node:
    """Four levels, with strides from 4 to 32."""
    op = "MMCVMultiLevelRoiAlign" if rois.shape[1] == 5 else "MMCVMultiLevelRotatedRoiAlign"
    levels = {f"level{n}": features(*finest[:2], *(-(-side >> n) for side in finest[2:])) for n in range(4)}
    defaults = {"featmap_strides": [4.0, 8.0, 16.0, 32.0], "finest_scale": 56, "roi_scale_factor": 1.0}
    attributes = defaults | {"output_height": bins, "output_width": bins, "aligned": 1} | attributes
    return Node(op, {"rois": rois, **levels}, attributes)


def deform_roi_pool(rois: Array, shape: Sequence[int], bins: Size, scale: float, ratio: int) -> Node:
    inputs = {"input": features(*shape), "rois": rois, "offset": features(len(rois), 2, *bins)}
    sizes = {"pooled_height": bins[0], "pooled_width": bins[1], "sampling_ratio": float(ratio)}
    return Node("MMCVDeformRoIPool", inputs, sizes | {"spatial_scale": scale, "gamma": 0.1})


def pixel_centres(height: int, width: int) -> Array:
    """[height, width, 2] holding (x, y), where 0 to 1 spans the map."""
    axes = ((np.arange(side, dtype=np.float32) + 0.5) / side for side in (width, height))
    return np.stack(np.meshgrid(*axes), axis=-1)


def deform_attention(maps: Sequence[Size], heads: Size, queries: int | None = None, images: int = 1) -> Node:
    """`heads` is their number and width. With no `queries`, each pixel is one, as in an encoder."""
    shapes = np.array(maps)
    areas = shapes.prod(axis=1)
    if queries is None:
        centres = np.concatenate([pixel_centres(*size).reshape(-1, 2) for size in maps])
    else:
        centres = uniform(0, 1, queries, 2)
    points = (images, len(centres), heads[0], len(maps), 4)
    offsets = uniform(-4, 4, *points, 2) / shapes[:, None, ::-1].astype(np.float32)
    inputs = {
        "value": features(images, areas.sum(), *heads),
        "spatial_shapes": shapes,
        "level_start_index": areas.cumsum() - areas,
        "sampling_locations": centres[:, None, None, None] + offsets,
        "attention_weights": uniform(0, 0.25, *points),
    }
    return Node("MMCVMultiScaleDeformableAttention", inputs, {}, 3)


def dcnv3(size: Size, groups: Size, kernel: Size = (3, 3), stride: int = 1, remove_center: int = 0) -> Node:
    """`groups` is their number and width."""
    output = [(side + 2 - k) // stride + 1 for side, k in zip(size, kernel, strict=True)]
    points = groups[0] * (kernel[0] * kernel[1] - remove_center)
    inputs = {
        "input": features(1, *size, groups[0] * groups[1]),
        "offset": uniform(-2, 2, 1, *output, 2 * points),
        "mask": uniform(0, 0.25, 1, *output, points),
    }
    pairs = {"kernel": kernel, "stride": (stride, stride), "pad": (1, 1), "dilation": (1, 1)}
    attributes = {f"{name}_{side}": pair[i] for name, pair in pairs.items() for i, side in enumerate("hw")}
    attributes |= {"group": groups[0], "group_channels": groups[1], "remove_center": remove_center}
    return Node("TRTDCNv3", inputs, {**attributes, "offset_scale": 1.5})


def bicubic(shape: Sequence[int], scale: tuple[float, float], align: int = 0) -> Node:
    attributes = {"scale_factor": list(scale), "align_corners": align}
    return Node("TRTBicubicInterpolate", {"input": features(*shape)}, attributes)


def carafe(shape: Sequence[int], kernel: int = 5, groups: int = 1, scale: int = 2) -> Node:
    masks = uniform(0, 0.1, shape[0], groups * kernel**2, shape[2] * scale, shape[3] * scale)
    attributes = {"kernel_size": kernel, "group_size": groups, "scale_factor": float(scale)}
    return Node("MMCVCARAFE", {"input": features(*shape), "masks": masks}, attributes)


def rotated_feature_align(shape: Sequence[int], points: int) -> Node:
    images, _, height, width = shape
    boxes = uniform(0, 1, images, height, width, 5) * np.array([16, 16, 64, 48, 3], np.float32)
    boxes[..., :2] += pixel_centres(height, width)[..., ::-1] * (8 * height, 8 * width) - 8
    inputs = {"input": features(*shape), "boxes": boxes}
    return Node("MMCVRotatedFeatureAlign", inputs, {"spatial_scale": 0.125, "points": points})


def bev_pool(frustum: Sequence[int], channels: int, side: int) -> Node:
    """Cameras in a ring, whose `frustum` is (cameras, depths, height, width). Some points are left out."""
    cameras, depths, height, width = frustum
    camera, depth, row, column = np.indices(frustum).reshape(4, -1)
    angle, reach = 2 * np.pi * (camera + column / width) / cameras, 0.6 * side * (depth + 1) / depths
    x, y = (np.floor(side / 2 + reach * along(angle)) for along in (np.cos, np.sin))
    kept = np.flatnonzero((np.minimum(x, y) >= 0) & (np.maximum(x, y) < side) & (row % 4 > 0))
    kept = kept[np.argsort((y * side + x)[kept], kind="stable")]
    cells = (y * side + x)[kept]
    _, starts, lengths = np.unique(cells, return_index=True, return_counts=True)
    lists = {
        "ranks_depth": kept,
        "ranks_feat": ((camera * height + row) * width + column)[kept],
        "ranks_bev": cells,
        "interval_starts": starts,
        "interval_lengths": lengths,
    }
    inputs = {"depth": uniform(0, 0.2, *frustum), "feat": features(cameras, height, width, channels)}
    inputs |= {name: values.astype(np.int32) for name, values in lists.items()}
    return Node("bev_pool_v2", inputs, {"out_height": side, "out_width": side})
