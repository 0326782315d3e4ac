"""Records what PyTorch, torchvision and mmcv give for other projects' plugins, and for mmcv's rarer ops.

Every input is exact in f16, so that a recording serves both types.
Run `.deps/oracles/bin/python -m tests.oracles.make_plugins`.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import deform_conv2d

from harness import graphs, recorded, sessions
from harness import plugins_torch as oracles
from harness.graphs import Array
from harness.recorded import Recording

Cases = Iterator[tuple[str, Recording]]
RNG = np.random.default_rng(0)


def floats(*shape: int, low: float = -1, high: float = 1) -> Array:
    return np.float32(np.round(RNG.uniform(low, high, shape) * 64) / 64).astype("f2").astype("f4")


def record(
    op: str, oracle: oracles.Oracle, inputs: Sequence[Any], domain: str = "", **attributes: Any
) -> Recording:
    arrays = [np.asarray(array) for array in inputs]
    result = oracle(*map(torch.tensor, arrays), **attributes)
    outputs = [output.contiguous().numpy() for output in (result if isinstance(result, list) else [result])]
    return Recording(op, arrays, outputs, attributes, domain)


def convolutions() -> Cases:
    settings = {"stride": [2, 1], "padding": [2, 1], "dilation": [2, 1]}
    x, weight, bias = floats(2, 4, 6, 5), floats(3, 4, 3, 3, low=-0.3, high=0.3), floats(3)

    def separate(x, offset, mask, weight, bias=None, **given):
        return deform_conv2d(x, offset, weight, bias, mask=mask, **{name: given[name] for name in settings})

    def joined(x, logits, weight, bias=None, info="", **given):
        given = json.loads(info) if info else {"stride": 1, "padding": 1, "dilation": 1} | given
        return oracles.joined_deform_conv(x, logits, weight, bias, **{name: given[name] for name in settings})

    scalars = {"stride": 2, "padding": 1, "dilation": 1}
    inputs = [x, floats(2, 36, 3, 3, low=-3, high=3), floats(2, 18, 3, 3, low=0), weight, bias]
    yield "dcn_v2", record("DCNv2", separate, inputs, groups=1, deformable_group=2, **scalars)
    yield "dcn", record("DCN", separate, inputs, name="DCN", version="v2", deformable_groups=2, **scalars)
    yield (
        "dcn_contrib_separate",
        record("_DCNv2", separate, inputs, "ai.onnx.contrib", deformable_groups=2, **scalars),
    )
    yield "dcn_trt_no_bias", record("DCNv2_TRT", separate, inputs[:4], deformable_groups=2, **scalars)
    yield (
        "dcn_bevformer",
        record("ModulatedDeformableConv2dTRT2", separate, inputs, deform_groups=2, **scalars),
    )
    inputs = [x, floats(2, 54, 3, 5, low=-3, high=3), weight, bias]
    info = json.dumps(settings | {"deformable_groups": 2})
    yield "dcn_plugin", record("Plugin", joined, inputs, name="DCNv2", info=info)
    yield "dcn_contrib", record("_DCNv2", joined, inputs, "ai.onnx.contrib", name="DCNv2", info=info)
    yield "dcn_trt", record("DCNv2_TRT", joined, inputs, name="DCNv2", deformable_groups=2, **settings)
    yield "dcn_plugin_bare", record("Plugin", joined, [x, floats(2, 27, 6, 5), weight], name="DCNv2", info="")

    masked = partial(record, "MMCVMaskedConv2d", oracles.masked_conv, domain="mmcv", stride=1)
    yield (
        "masked",
        masked([floats(2, 3, 11, 14), floats(2, 11, 14), floats(7, 3, 3, 5) / 4, floats(7)], padding=[1, 2]),
    )
    yield "masked_out", masked([x[:1], np.zeros((1, 6, 5), "f4"), weight, bias], padding=1)


def detections() -> Cases:
    centres = floats(2, 6, 2, low=0, high=30).repeat(8, 1) + floats(2, 48, 2)
    boxes = np.concatenate([centres, floats(2, 48, 2, low=3, high=12), floats(2, 48, 1, high=2)], -1)
    boxes = boxes.astype("f2").astype("f4")
    scores = np.float32(RNG.permutation(2 * 48 * 3).reshape(2, 48, 3) / 512)
    rules = {"score_threshold": 0.1, "iou_threshold": 0.45, "box_coding": 1, "domain": "TRT"}
    upright = [boxes[..., :4].copy(), scores]
    yield (
        "nms_indexed",
        record("EfficientNMSX_TRT", oracles.efficient_nms, upright, max_output_boxes=70, **rules),
    )
    yield (
        "nms_idx",
        record("EfficientIdxNMS_TRT", oracles.efficient_nms, upright, max_output_boxes=5, **rules),
    )
    agnostic = rules | {"class_agnostic": 1, "max_output_boxes": 30}
    yield "nms_yolo", record("YOLO_NMS_TRT", oracles.efficient_nms, upright, **agnostic)
    rotated = partial(record, "EfficientRotatedNMS_TRT", oracles.rotated_nms)
    yield "nms_rotated", rotated([boxes, scores], max_output_boxes=60, **rules)
    yield "nms_rotated_tight", rotated([boxes, scores], **agnostic | {"iou_threshold": 0.7})
    boxes = boxes.copy()
    boxes[..., 2:4] = (boxes[..., 2:4] + boxes[..., :2]).astype("f2")
    yield "nms_rotated_corners", rotated([boxes, scores], **agnostic | {"box_coding": 0})


def onnx_max_roi_align(*inputs, coordinate_transformation_mode, mode, **attributes):
    """The plugin is a copy of ONNX Runtime's kernel, whose maximum is not torchvision's or mmcv's."""
    feed = {"x": inputs[0].numpy(), "rois": inputs[1].numpy(), "images": inputs[2].long().numpy()}
    coordinates = ["output_half_pixel", "half_pixel"][coordinate_transformation_mode]
    attributes |= {"mode": "max", "coordinate_transformation_mode": coordinates}
    model = graphs.one_node("RoiAlign", feed, {"y": ("f4", 4)}, domain="", opset=16, **attributes)
    return torch.tensor(sessions.run(model, feed)["y"])


def poolings() -> Cases:
    x = floats(2, 19, 6, 7)
    rois = np.float32(
        [[1.5, 2, 9.25, 11], [-6, 3, 22, 19.5], [4, 4, 4.5, 4.25], [0, 0, 0, 0], [40, 40, 50, 50]]
    )
    inputs = [x, rois, np.int32([1, 0, 1, 0, 1])]
    for op, mode, aligned, ratio in [
        ("ROIAlignX_TRT", 1, 1, 0),
        ("ROIAlign_TRT", 1, 0, 2),
        ("ROIAlign_TRT", 0, 1, 0),
        ("ROIAlign_TRT", 0, 0, 2),
    ]:
        attributes = {"coordinate_transformation_mode": aligned, "mode": mode, "sampling_ratio": ratio}
        attributes |= {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        oracle = oracles.roi_align if mode else onnx_max_roi_align
        yield f"roi_align_{mode}_{aligned}", record(op, oracle, inputs, "TRT", **attributes)

    table = np.column_stack([[1, 0, 1, 0, 1, 0], [*rois, [9, 2, 3, 8]]]).astype("f4")
    bins = {"pooled_height": 5, "pooled_width": 4, "spatial_scale": 0.5}
    yield "precise", record("PrRoIPool", oracles.precise_pool, [x, table], "mmcv", **bins)
    inputs = [floats(2, 4 * 18, 4, 5), floats(2, 19, 4, low=-2, high=6)]
    yield "border", record("MMCVBorderAlign", oracles.border_align, inputs, "mmcv", pool_size=4)


def pyramids() -> Cases:
    maps = [floats(2, 3, 16 >> level, 24 >> level) for level in range(4)]
    sides = np.float32([1, 2, 3, 6, 12, 17, 31])[:, None] / 64 + floats(2, 7, 2, low=0, high=0.03)
    centres = floats(2, 7, 2, low=0, high=1) * np.floor(64 - 128 * sides).clip(0) // 1 / 64 + sides
    rois = np.concatenate([centres - sides, centres + sides], -1).clip(0, 1).astype("f4")
    usual = {"pooled_size": 3, "image_size": [64, 96], "fpn_scale": 24, "sampling_ratio": 0}
    usual |= {"roi_coords_absolute": 0, "roi_coords_swap": 0, "roi_coords_transform": 2}
    yield "pyramid", record("PyramidROIAlign_TRT", oracles.detectron2_pooler, [rois, *maps], **usual)
    # Corners in any order, beyond the image, and with no area.
    rois = np.concatenate([rois, floats(2, 3, 4, low=-0.3, high=1.3), np.zeros((2, 1, 4), "f4")], 1)
    legacy = {"roi_coords_transform": -1, "sampling_ratio": 1, "roi_coords_swap": 1}
    for name, scale, changes in [
        ("edges", 1, {}),
        ("absolute", 64, {"roi_coords_absolute": 1, "roi_coords_plusone": 1, "roi_coords_transform": 1}),
        ("unshifted", 1, {"roi_coords_transform": 0, "roi_coords_swap": 1}),
        ("unshifted_fixed", 1, {"roi_coords_transform": 0, "sampling_ratio": 2}),
        ("legacy", 1, legacy | {"legacy": 1}),
    ]:
        inputs = [rois * scale, *maps]
        yield (
            f"pyramid_{name}",
            record("PyramidROIAlign_TRT", oracles.pyramid_plugin, inputs, **usual | changes),
        )


def bevformer() -> Cases:
    value, shapes = floats(2, 26, 2, 8), np.int64([[4, 5], [2, 3]])
    for op, count, points in [("MultiScaleDeformableAttnTRT", 4, 16), ("MultiScaleDeformableAttnTRT2", 1, 6)]:
        references, offsets = (
            floats(2, 5, 1, 2 * count, low=-0.2),
            floats(2, 5, 2, 2 * points, low=-2, high=2),
        )
        # Logits this large overflow a softmax that does not subtract the largest.
        inputs = [value, shapes, references, offsets, floats(2, 5, 2, points).round(0) * 2 + 200]
        yield f"attention_{count}", record(op, oracles.attention, inputs)

    for op, mode, angle in [("RotateTRT", 0, np.float32(25)), ("RotateTRT2", 1, np.float32([-111]))]:
        inputs = [floats(3, 7, 9), angle, np.float32([4.25, 2.5])]
        yield f"rotate_{mode}", record(op, oracles.rotate, inputs, interpolation=mode)

    for axes, name, mode, padding in [
        (2, "", 0, 0),
        (2, "2", 1, 2),
        (2, "", 2, 1),
        (3, "", 0, 1),
        (3, "2", 1, 0),
    ]:
        inputs = [floats(2, 3, *[3, 4, 5][-axes:]), floats(2, axes, *[2, 3, 7][-axes:], low=-13, high=13)]
        modes = {"interpolation_mode": mode, "padding_mode": padding, "align_corners": padding % 2}
        op = f"GridSampler{axes}DTRT{name}"
        yield f"grid_{axes}_{mode}", record(op, oracles.planar_grid_sample, inputs, **modes)

    for side in [1, 4, 19]:
        # The large values are off the diagonal, which has zeros, so that rows must be swapped.
        matrices = floats(2, 3, side, side) * (1 - np.eye(side)) + 8 * np.roll(np.eye(side), 1, 0)
        yield f"inverse_{side}", record("InverseTRT", torch.linalg.inv, [matrices.astype("f4")])

    lengths = RNG.integers(1, 5, 20)
    cells = np.sort(RNG.choice(3 * 9 * 11, 20, replace=False)).repeat(lengths)
    ranks = [
        RNG.integers(0, 36, len(cells)),
        RNG.integers(0, 12, len(cells)),
        cells,
        lengths.cumsum() - lengths,
        lengths,
    ]
    inputs = [floats(2, 3, 2, 3), floats(2, 2, 3, 5), *map(np.int32, ranks)]
    yield (
        "bev_layers",
        record("bev_pool_v2", oracles.bev_pool, inputs, "mmdeploy", output_z=3, out_height=9, out_width=11),
    )


def scatters() -> Cases:
    features, cells = floats(3, 12, 9), np.stack([RNG.choice(70 * 61, 12, replace=False) for _ in range(3)])
    coords = np.stack([0 * cells, 0 * cells, cells // 61, cells % 61], -1).astype("i4")
    coords[0, 10:] = -7
    scatter = partial(record, oracle=oracles.scatter_pillars, dense_shape=[70, 61])
    yield "pillars", scatter("PillarScatterPlugin", inputs=[features, coords, np.int32([10, 0, 12])])
    yield "pillars_flat", scatter("PPScatterPlugin", inputs=[features[0], coords[0], np.int32([10])])

    def with_params(features, coords, params):
        return oracles.scatter_pillars(features, coords, params.flatten()[4:].long(), [496, 432])

    inputs = [features[0, :, :1], np.float32(coords[:1, None] * 7), np.float32([[[[1, 2, 3, 4, 10]]]])]
    yield "scatter_bev", record("ScatterBEV", with_params, inputs)
    for kind, window in [(0, [3, 4]), (1, [3, 4]), (0, [7, 9]), (1, [6, 1])]:
        inputs = [floats(2, window[0] * window[1], 4, 5)]
        case = record("MMCVPSAMask", oracles.psa_mask, inputs, "mmcv", psa_type=kind, mask_size=window)
        yield f"psa_{kind}_{window[0]}", case


def fallbacks() -> Cases:
    def sampler(x, grid, *settings, **_):
        return torch.grid_sampler(x, grid, *(setting.item() for setting in settings))

    inputs = [
        floats(2, 3, 4, 5),
        floats(2, 3, 7, 2, low=-2, high=2),
        np.int64(0),
        np.int64(2),
        np.bool_(True),
    ]
    yield "aten", record("ATen", sampler, inputs, "org.pytorch.aten", operator="grid_sampler")


def main() -> None:
    families = [convolutions, detections, poolings, pyramids, bevformer, scatters, fallbacks]
    cases = {name: case for family in families for name, case in family()}
    for name, case in cases.items():
        assert all(array.dtype != "f4" or (array == array.astype("f2")).all() for array in case.inputs), name
    recorded.save(Path(__file__).with_name("plugins.npz"), cases)


if __name__ == "__main__":
    main()
