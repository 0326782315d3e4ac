"""What PyTorch, torchvision and mmcv give for the plugins of other projects, and for mmcv's rarer ops.

Each function takes a node's inputs, and its attributes by name. Where no library has the op for the CPU,
it is put together from their primitives, by another method than the kernel's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmcv import ops as mmcv
from mmcv.ops.multi_scale_deform_attn import multi_scale_deformable_attn_pytorch
from torch import Tensor
from torch.nn import functional
from torchvision import ops as torchvision
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms


def joined_deform_conv(
    x: Tensor, joined: Tensor, weight: Tensor, bias: Tensor | None, **settings: Any
) -> Tensor:
    first, second, logits = joined.chunk(3, dim=1)
    offset = torch.cat([first, second], dim=1)
    return torchvision.deform_conv2d(x, offset, weight, bias, mask=logits.sigmoid(), **settings)


def masked_conv(x: Tensor, mask: Tensor, weight: Tensor, bias: Tensor, padding: Any, **_: Any) -> Tensor:
    return functional.conv2d(x, weight, bias, padding=padding).where(mask[:, None] > 0, 0)


def gaussian_overlaps(boxes: Tensor) -> Tensor:
    """ProbIoU of each pair of (x1, y1, x2, y2, radians), from the Bhattacharyya distance's matrix form."""
    boxes = boxes.double()
    means, sizes, angle = (boxes[:, :2] + boxes[:, 2:4]) / 2, boxes[:, 2:4] - boxes[:, :2], boxes[:, 4]
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    own = turn @ torch.diag_embed(sizes**2 / 12) @ turn.mT
    mixed, gap = (own[:, None] + own[None]) / 2, (means[:, None] - means[None])[..., None]
    distance = (gap.mT @ torch.linalg.solve(mixed, gap))[..., 0, 0] / 8
    distance += (mixed.det() / (own.det()[:, None] * own.det()[None]).sqrt()).log() / 2
    return 1 - (1 - (-distance).exp()).clamp(min=0).sqrt()


def gaussian_nms(boxes: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
    rivals = (gaussian_overlaps(boxes) >= threshold) & (classes[:, None] == classes[None])
    kept: list[int] = []
    for index in scores.argsort(descending=True).tolist():
        if not rivals[index, kept].any():
            kept.append(index)
    return torch.tensor(kept, dtype=torch.int64)


def efficient_nms(boxes: Tensor, scores: Tensor, **attributes: Any) -> list[Tensor]:
    """Counts, corners, scores, classes and indices. Boxes of five values are rotated."""
    if attributes["box_coding"]:
        boxes = torch.cat([torchvision.box_convert(boxes[..., :4], "cxcywh", "xyxy"), boxes[..., 4:]], -1)
    nms = gaussian_nms if boxes.shape[-1] == 5 else torchvision.batched_nms
    images, keep = len(boxes), attributes["max_output_boxes"]
    counts = torch.zeros(images, 1, dtype=torch.int32)
    best_boxes, best_scores = torch.zeros(images, keep, boxes.shape[-1]), torch.zeros(images, keep)
    classes, indices = torch.zeros(2, images, keep, dtype=torch.int32)
    for image in range(images):
        index, label = torch.nonzero(scores[image] >= attributes["score_threshold"], as_tuple=True)
        groups = torch.zeros_like(label) if attributes.get("class_agnostic") else label
        kept = nms(boxes[image, index], scores[image, index, label], groups, attributes["iou_threshold"])[
            :keep
        ]
        index, label, filled = index[kept], label[kept], slice(len(kept))
        counts[image], classes[image, filled], indices[image, filled] = len(kept), label, index
        best_boxes[image, filled], best_scores[image, filled] = (
            boxes[image, index],
            scores[image, index, label],
        )
    return [counts, best_boxes, best_scores, classes, indices]


def roi_align(x: Tensor, rois: Tensor, images: Tensor, **attributes: Any) -> Tensor:
    size = attributes["output_height"], attributes["output_width"]
    aligned = bool(attributes["coordinate_transformation_mode"])
    rois = torch.cat([images[:, None].to(rois.dtype), rois], 1)
    return torchvision.roi_align(
        x, rois, size, attributes["spatial_scale"], attributes["sampling_ratio"], aligned
    )


def detectron2_pooler(
    rois: Tensor, *maps: Tensor, pooled_size: int, image_size: Sequence[int], **rest: Any
) -> Tensor:
    """ROIAlignV2 on the level that equation 1 of the FPN paper gives, for RoIs in shares of the image."""
    images, count, _ = rois.shape
    corners = rois.flatten(0, 1) * torch.tensor([*image_size[::-1]] * 2)
    levels = (2 + (torchvision.box_area(corners).sqrt() / rest["fpn_scale"]).log2()).floor().clamp(0, 3)
    table = torch.cat([torch.arange(images).repeat_interleave(count)[:, None], corners], 1)
    output = torch.zeros(len(table), maps[0].shape[1], pooled_size, pooled_size)
    for level, x in enumerate(maps):
        scale, own = x.shape[2] / image_size[0], levels == level
        output[own] = torchvision.roi_align(
            x, table[own], pooled_size, scale, rest["sampling_ratio"], aligned=True
        )
    return output.unflatten(0, (images, count))


def sample(x: Tensor, ys: Tensor, xs: Tensor, padding: str) -> Tensor:
    """[N, C, H, W] at points [N, ...] in pixels."""
    ys, xs = torch.broadcast_tensors(ys, xs)
    grid = torch.stack([(2 * xs + 1) / x.shape[3] - 1, (2 * ys + 1) / x.shape[2] - 1], -1)
    samples = functional.grid_sample(
        x, grid.flatten(1, -2)[:, None], padding_mode=padding, align_corners=False
    )
    return samples.view(*x.shape[:2], *ys.shape[1:])


def pyramid_plugin(rois: Tensor, *maps: Tensor, **attributes: Any) -> Tensor:
    """Every mode of NVIDIA's plugin, a RoI at a time."""
    bins, image = attributes["pooled_size"], torch.tensor(attributes["image_size"])
    transform, ratio = attributes["roi_coords_transform"], attributes["sampling_ratio"]
    first_area = (attributes["fpn_scale"] ** 2 / image.prod() / 4).item()
    if attributes.get("legacy"):
        first_area = 224**2 * 2 / 1024**2 / 16

    def points(ends: Tensor, size: int) -> Tensor:
        if transform == -1:
            return torch.linspace(0, 1, bins)[:, None] * (ends[1] - ends[0]) * (size - 1) + ends[0] * (
                size - 1
            )
        low, high = ends * size - (transform == 2) / 2
        count = ratio or max(math.ceil((high - low) / bins), 1)
        steps = torch.arange(bins * count).view(bins, count) + (transform > 0) / 2
        return low + steps * (high - low) / (bins * count)

    def pool(number: int, roi: Tensor) -> Tensor:
        ends = roi.view(2, 2).sort(0).values
        ends = ends if attributes["roi_coords_swap"] else ends.flip(1)
        ends = (ends / image if attributes["roi_coords_absolute"] else ends).clamp(0, 1)
        area = (ends[1] - ends[0] + attributes.get("roi_coords_plusone", 0) / image).prod().item()
        x = maps[sum(area > first_area * 4**level for level in range(3))][number, None]
        ys, xs = points(ends[:, 0], x.shape[2]), points(ends[:, 1], x.shape[3])
        return sample(x, ys[None, :, :, None, None], xs[None, None, None], "border")[0].mean((2, 4))

    return torch.stack([torch.stack([pool(number, roi) for roi in own]) for number, own in enumerate(rois)])


def attention(value: Tensor, shapes: Tensor, references: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    images, queries, heads, _ = logits.shape
    levels, count = len(shapes), references.shape[-1] // 2
    offsets = offsets.view(images, queries, heads, levels, -1, count, 2) / shapes.flip(1)[:, None, None]
    locations = (references.view(images, queries, 1, 1, 1, count, 2) + offsets).flatten(4, 5)
    weights = logits.softmax(-1).unflatten(-1, (levels, -1))
    output: Tensor = multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)
    return output.view(images, queries, heads, -1)


def rotate(x: Tensor, angle: Tensor, center: Tensor, interpolation: int) -> Tensor:
    mode = [InterpolationMode.BILINEAR, InterpolationMode.NEAREST][interpolation]
    return transforms.rotate(x, angle.item(), mode, center=center.tolist())


def planar_grid_sample(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: int
) -> Tensor:
    return torch.grid_sampler(
        x, grid.movedim(1, -1) / 10, interpolation_mode, padding_mode, bool(align_corners)
    )


def bev_pool(
    depth: Tensor, feat: Tensor, *ranks: Tensor, output_z: int, out_height: int, out_width: int
) -> Tensor:
    of_depth, of_feat, cells = (rank.long() for rank in ranks[:3])
    terms = depth.flatten()[of_depth, None] * feat.flatten(0, -2)[of_feat]
    sums = torch.zeros(output_z * out_height * out_width, feat.shape[-1]).index_add_(0, cells, terms)
    return sums.T.reshape(1, -1, output_z, out_height, out_width)


def scatter_pillars(features: Tensor, coords: Tensor, counts: Tensor, dense_shape: Sequence[int]) -> Tensor:
    """The inputs may lack their axis of images."""
    features, coords = (
        features.view(len(counts), -1, features.shape[-1]),
        coords.view(len(counts), -1, 4).long(),
    )
    output = torch.zeros(len(counts), features.shape[-1], *dense_shape)
    for image, count in enumerate(counts.tolist()):
        output[image, :, coords[image, :count, 2], coords[image, :count, 3]] = features[image, :count].T
    return output


def psa_mask(x: Tensor, psa_type: int, mask_size: Sequence[int]) -> Tensor:
    output: Tensor = mmcv.PSAMask(["collect", "distribute"][psa_type], tuple(mask_size))(x)
    return output


def border_align(x: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    x1, y1, x2, y2 = boxes[..., None].unbind(2)
    steps = torch.linspace(0, 1, pool_size + 1)
    across, down = x1 + (x2 - x1) * steps, y1 + (y2 - y1) * steps
    sides = []
    for own, (ys, xs) in zip(
        x.chunk(4, 1), [(y1, across), (down, x1), (y2, across), (down, x2)], strict=True
    ):
        is_near = (ys >= -1) & (ys <= x.shape[2]) & (xs >= -1) & (xs <= x.shape[3])
        sides.append((sample(own, ys, xs, "border") * is_near[:, None]).amax(-1))
    return torch.stack(sides, -1)


def precise_pool(
    x: Tensor, rois: Tensor, pooled_height: int, pooled_width: int, spatial_scale: float
) -> Tensor:
    """Cuts bins at whole coordinates. Each piece is bilinear, so its mean is its middle's value."""

    def pieces(low: float, high: float, bins: int) -> tuple[Tensor, Tensor]:
        edges = torch.linspace(low, high, bins + 1, dtype=torch.float64)
        cuts = torch.cat([edges, torch.arange(math.ceil(low), high)]).unique()
        middles = (cuts[1:] + cuts[:-1]) / 2
        is_in_bin = (edges[:-1, None] < middles) & (middles < edges[1:, None])
        return middles, is_in_bin * cuts.diff() * bins / (high - low)

    output = torch.zeros(len(rois), x.shape[1], pooled_height, pooled_width)
    for pooled, roi in zip(output, rois, strict=True):
        x1, y1, x2, y2 = (roi[1:] * spatial_scale).tolist()
        if x2 > x1 and y2 > y1:
            (ys, down), (xs, across) = pieces(y1, y2, pooled_height), pieces(x1, x2, pooled_width)
            samples = sample(x[int(roi[0]), None].double(), ys[None, :, None], xs[None, None], "zeros")
            pooled[:] = down @ samples[0] @ across.T
    return output


def rotated_nms(boxes: Tensor, scores: Tensor, **attributes: Any) -> list[Tensor]:
    return efficient_nms(boxes, scores, **attributes)[:4]


Oracle = Callable[..., Tensor | list[Tensor]]
