"""The sampling ops in PyTorch, as oracles and as peers.

Each takes a node's inputs and attributes. Where mmcv has only a CUDA kernel, the op is composed from others.
"""

from collections.abc import Callable
from typing import Any

import mmcv.ops
import torch
import torchvision.ops
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch
from torch import Tensor
from torch.nn import functional

from harness.sampling import Node

Attributes = dict[str, Any]


def grid_sampler(a: Attributes, image: Tensor, grid: Tensor) -> Tensor:
    mode = ("bilinear", "nearest", "bicubic")[a["interpolation_mode"]]
    padding = ("zeros", "border", "reflection")[a["padding_mode"]]
    return functional.grid_sample(image, grid, mode, padding, bool(a["align_corners"]))


def roi_align(a: Attributes, image: Tensor, rois: Tensor) -> Tensor:
    common = (image, rois, (a["output_height"], a["output_width"]), a["spatial_scale"], a["sampling_ratio"])
    if rois.shape[1] == 6:
        return mmcv.ops.roi_align_rotated(*common, bool(a["aligned"]), bool(a["clockwise"]))
    if a.get("by_torchvision"):
        return torchvision.ops.roi_align(*common, bool(a["aligned"]))
    return mmcv.ops.roi_align(*common, a["mode"], bool(a["aligned"]))


def roi_levels(a: Attributes, rois: Tensor) -> Tensor:
    sides = rois[:, 3:5] if rois.shape[1] == 6 else rois[:, 3:5] - rois[:, 1:3]
    levels = torch.log2(sides.prod(1).sqrt() / a["finest_scale"] + 1e-6).floor()
    return levels.clamp(0, len(a["featmap_strides"]) - 1)


def pyramid(a: Attributes, rois: Tensor, *maps: Tensor) -> Tensor:
    levels, rois, factor = roi_levels(a, rois), rois.clone(), a["roi_scale_factor"]
    if rois.shape[1] == 6:
        rois[:, 3:5] *= factor
    else:
        margin = (rois[:, 3:5] - rois[:, 1:3]) * (factor - 1) / 2
        rois[:, 1:] += torch.cat([-margin, margin], 1)
    output = maps[0].new_empty(len(rois), maps[0].shape[1], a["output_height"], a["output_width"])
    for level, (image, stride) in enumerate(zip(maps, a["featmap_strides"], strict=True)):
        own = a | {"spatial_scale": 1 / stride, "mode": "avg" if a.get("pool_mode", 1) else "max"}
        output[levels == level] = roi_align(own, image, rois[levels == level])
    return output


def deform_roi_pool(a: Attributes, image: Tensor, rois: Tensor, offset: Tensor) -> Tensor:
    """Pools each moved bin as a RoI of its own."""
    rows, columns = a["pooled_height"], a["pooled_width"]
    corner, size = rois[:, 1:3, None, None], (rois[:, 3:5] - rois[:, 1:3])[..., None, None]
    position = torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"))
    step = size / torch.tensor([columns, rows])[:, None, None]
    start = corner + position * step + a["gamma"] * size * offset
    index = rois[:, :1, None, None].expand(-1, 1, rows, columns)
    bins = torch.cat([index, start, start + step], 1).permute(0, 2, 3, 1).reshape(-1, 5)
    pooled = torchvision.ops.roi_align(image, bins, 1, a["spatial_scale"], int(a["sampling_ratio"]), True)
    return pooled.view(len(rois), rows, columns, -1).permute(0, 3, 1, 2)


def deform_attention(
    _: Attributes, value: Tensor, shapes: Tensor, _starts: Tensor, *points: Tensor
) -> Tensor:
    return multi_scale_deformable_attn_pytorch(value, shapes, *points)


def dcnv3(a: Attributes, image: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
    """One grid_sample for all groups and taps, as InternImage runs it without its CUDA kernel."""
    (images, height, width, _), (rows, columns), groups = image.shape, mask.shape[1:3], a["group"]
    taps, centres = [], []
    for side, count in (("w", columns), ("h", rows)):
        steps = torch.arange(a[f"kernel_{side}"]) * a[f"dilation_{side}"]
        taps.append(steps - steps[-1] // 2)
        centres.append(torch.arange(count) * a[f"stride_{side}"] - a[f"pad_{side}"] + steps[-1] // 2)
    kernel = torch.cartesian_prod(*taps)
    if a["remove_center"]:
        kernel = kernel[kernel.any(1)]
    centre = torch.stack(torch.meshgrid(*centres, indexing="xy"), -1).view(-1, 1, 1, 2)
    pixels = centre + a["offset_scale"] * (kernel + offset.view(images, rows * columns, groups, -1, 2))
    grid = ((2 * pixels + 1) / torch.tensor([width, height]) - 1).transpose(1, 2).flatten(0, 1)
    planes = image.permute(0, 3, 1, 2).reshape(images * groups, -1, height, width)
    weights = mask.view(images, rows * columns, groups, -1).transpose(1, 2).flatten(0, 1)
    sums = (functional.grid_sample(planes, grid, align_corners=False) * weights[:, None]).sum(-1)
    return sums.view(images, -1, rows, columns).permute(0, 2, 3, 1)


def bicubic(a: Attributes, image: Tensor) -> Tensor:
    return functional.interpolate(image, None, a["scale_factor"], "bicubic", bool(a["align_corners"]))


def carafe(a: Attributes, image: Tensor, masks: Tensor) -> Tensor:
    (images, _, height, width), kernel, groups = image.shape, a["kernel_size"], a["group_size"]
    patches = functional.unfold(image, kernel, padding=kernel // 2)
    patches = patches.view(images, groups, -1, kernel**2, height, width)
    masks = masks.view(images, groups, kernel**2, height, int(a["scale_factor"]), width, -1)
    output = torch.einsum("ngcthw,ngthiwj->ngchiwj", patches, masks)
    return output.flatten(5).flatten(3, 4).flatten(1, 2)


def rotated_feature_align(a: Attributes, image: Tensor, boxes: Tensor) -> Tensor:
    return mmcv.ops.rotated_feature_align(image, boxes, a["spatial_scale"], a["points"])


def bev_pool(a: Attributes, depth: Tensor, feat: Tensor, *ranks: Tensor) -> Tensor:
    terms = feat.flatten(0, 2).index_select(0, ranks[1]) * depth.flatten().index_select(0, ranks[0])[:, None]
    output = feat.new_zeros(1, a["out_height"], a["out_width"], feat.shape[-1])
    output.flatten(0, 2).index_add_(0, ranks[2].long(), terms)
    return output


OPS: dict[str, Callable[..., Tensor]] = {
    "grid_sampler": grid_sampler,
    "MMCVRoiAlign": roi_align,
    "MMCVRoIAlignRotated": roi_align,
    "MMCVMultiLevelRoiAlign": pyramid,
    "MMCVMultiLevelRotatedRoiAlign": pyramid,
    "MMCVDeformRoIPool": deform_roi_pool,
    "MMCVMultiScaleDeformableAttention": deform_attention,
    "TRTDCNv3": dcnv3,
    "TRTBicubicInterpolate": bicubic,
    "MMCVCARAFE": carafe,
    "MMCVRotatedFeatureAlign": rotated_feature_align,
    "bev_pool_v2": bev_pool,
}


def run(node: Node, **options: Any) -> Tensor:
    with torch.no_grad():
        return OPS[node.op](node.attributes | options, *map(torch.from_numpy, node.inputs.values()))
