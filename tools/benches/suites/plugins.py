"""The kernels that other projects' plugins and mmcv's rarer ops need, at their models' sizes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benches import engines
from benches.timing import Settings, Table, Trial, best_ms, timed
from harness import graphs, paths, sessions
from harness import plugins_torch as oracles
from harness.graphs import Array
from harness.sampling import features, proposals, uniform

COLUMNS = ["rustops", "PyTorch", "ORT", "OpenVINO", "memory"]
Row = tuple[str, dict[str, Trial]]


def psa_gather(kind: int) -> oracles.Oracle:
    """mmcv's CPU kernel makes a tensor for each value. This peer gathers by a table."""
    y, x, seen_y, seen_x = np.indices((49,) * 4)
    table = ((seen_y - y + 48) * 97 + seen_x - x + 48) * 49**2 + y * 49 + x
    indices = torch.tensor((table if kind else table.transpose(2, 3, 0, 1)).ravel())
    return lambda values, **_: values.flatten().index_select(0, indices)


class Bench:
    def __init__(self, threads: int) -> None:
        self.threads = threads

    def trials(
        self, op: str, oracle: oracles.Oracle, arrays: list[Array], types: str = "f", /, **attributes: Any
    ) -> dict[str, Trial]:
        """`types` has a letter for each output. "memory" reads the inputs and writes the outputs."""
        inputs = {f"input{index}": array for index, array in enumerate(arrays)}
        outputs = {f"output{index}": (f"{kind}4", 0) for index, kind in enumerate(types)}
        model = graphs.one_node(op, inputs, outputs, **attributes)
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        results = sessions.run(model, inputs, paths.OP_LIBRARY).values()

        def touch() -> None:
            for array in arrays:
                array.max()
            for array in results:
                array.view(np.uint8).fill(0)

        in_pytorch: Callable[[], object] = partial(oracle, *map(torch.tensor, arrays), **attributes)
        ours = engines.op_library(model, inputs, self.threads)
        return {"rustops": ours, "PyTorch": timed(in_pytorch), "memory": timed(touch)}

    def standard(
        self, op: str, arrays: list[Array], rank: int, constants: int = 0, /, **attributes: Any
    ) -> dict[str, Trial]:
        """The last `constants` inputs are weights. No engine is charged for laying out the inputs."""
        inputs = {f"input{index}": np.ascontiguousarray(array) for index, array in enumerate(arrays)}
        weights = list(inputs)[len(inputs) - constants :]
        model = graphs.one_node(op, inputs, {"y": ("f4", rank)}, weights, "", 16, **attributes)
        return {
            "ORT": engines.onnxruntime(model, inputs, self.threads),
            "OpenVINO": engines.openvino(model, inputs, self.threads),
        }

    def detection(self) -> Iterator[Row]:
        boxes = np.concatenate(
            [uniform(0, 1024, 1, 21504, 2), uniform(8, 90, 1, 21504, 2), uniform(0, 3, 1, 21504, 1)], -1
        )
        rules = {"score_threshold": 0.25, "iou_threshold": 0.45, "max_output_boxes": 300, "box_coding": 1}
        inputs = [boxes, uniform(0, 1, 1, 21504, 15) ** 900]
        yield (
            "Rotated NMS, 21,504 boxes",
            self.trials("EfficientRotatedNMS_TRT", oracles.rotated_nms, inputs, "iffi", **rules),
        )

        inputs = [features(1, 32, 160, 160), proposals(20, (640, 640))[:, 1:].copy(), np.zeros(20, "i8")]
        bins = {"output_height": 160, "output_width": 160, "sampling_ratio": 0, "spatial_scale": 0.25}
        own = self.trials("ROIAlign_TRT", oracles.roi_align, inputs, coordinate_transformation_mode=1, **bins)
        yield "ROIAlign_TRT, 20 masks", own | self.standard("RoiAlign", inputs, 4, **bins)

        rois = proposals(1000, (800, 1216))[None, :, 1:] / np.array([1216, 800] * 2, np.float32)
        inputs = [rois.clip(0, 1), *(features(1, 256, 200 >> level, 304 >> level) for level in range(4))]
        pyramid = {"pooled_size": 7, "image_size": [800, 1216], "fpn_scale": 224, "sampling_ratio": 0}
        own = self.trials(
            "PyramidROIAlign_TRT", oracles.detectron2_pooler, inputs, roi_coords_absolute=0, **pyramid
        )
        yield "PyramidROIAlign_TRT, 1,000 RoIs", own

    def bevformer(self) -> Iterator[Row]:
        shapes = np.array([[116, 200], [58, 100], [29, 50], [15, 25]], np.int64)
        inputs = [features(1, 30825, 8, 32), shapes, uniform(0, 1, 1, 9600, 1, 8)]
        inputs += [uniform(-4, 4, 1, 9600, 8, 64), features(1, 9600, 8, 32)]
        yield (
            "Attention, 9,600 queries",
            self.trials("MultiScaleDeformableAttnTRT", oracles.attention, inputs),
        )
        inputs = [features(256, 200, 200), np.array([7], np.float32), np.array([100, 100], np.float32)]
        yield "Rotate, 256 x 200 x 200", self.trials("RotateTRT", oracles.rotate, inputs, interpolation=1)
        x, grid = features(8, 32, 58, 100), uniform(-10, 10, 8, 2, 2500, 8)
        modes = {"interpolation_mode": 0, "padding_mode": 0, "align_corners": 0}
        own = self.trials("GridSampler2DTRT", oracles.planar_grid_sample, [x, grid], **modes)
        yield "GridSampler2DTRT", own | self.standard("GridSample", [x, np.moveaxis(grid, 1, -1) / 10], 4)
        for count, side in [(10_000, 4), (256, 32)]:
            inputs = [features(count, side, side)]
            yield f"Inverse, {count:,} of side {side}", self.trials("InverseTRT", torch.linalg.inv, inputs)

    def scatters(self) -> Iterator[Row]:
        rng = np.random.default_rng(0)
        cells = rng.choice(496 * 432, 12_000, replace=False)
        coords = np.stack([0 * cells, 0 * cells, cells // 432, cells % 432], -1).astype("i4")
        inputs = [features(12_000, 64), coords, np.array([12_000], np.int32)]
        yield (
            "Pillars, 12,000",
            self.trials("PPScatterPlugin", oracles.scatter_pillars, inputs, dense_shape=[496, 432]),
        )

        cells = np.sort(rng.integers(0, 16 * 200 * 200, 60_000) * 3 // 4).astype("i4")
        _, starts, lengths = np.unique(cells, return_index=True, return_counts=True)
        ranks = [
            rng.integers(0, 6 * 88 * 16 * 44, 60_000),
            rng.integers(0, 6 * 16 * 44, 60_000),
            cells,
            starts,
            lengths,
        ]
        inputs = [features(6, 88, 16, 44), features(6, 16, 44, 32), *(own.astype("i4") for own in ranks)]
        layers = {"output_z": 16, "out_height": 200, "out_width": 200}
        yield "bev_pool_v2, 16 layers", self.trials("bev_pool_v2", oracles.bev_pool, inputs, **layers)
        for kind, label in enumerate(["collect", "distribute"]):
            inputs = [features(1, 97 * 97, 49, 49)]
            yield (
                f"PSAMask, {label}",
                self.trials("MMCVPSAMask", psa_gather(kind), inputs, psa_type=kind, mask_size=[97, 97]),
            )

    def rarer(self) -> Iterator[Row]:
        centres = np.stack(np.meshgrid(np.arange(76), np.arange(50)), -1).reshape(1, -1, 2)
        reach = uniform(1, 8, 1, 3800, 2)
        inputs = [
            features(1, 256, 50, 76),
            np.concatenate([centres - reach, centres + reach], -1).astype("f4"),
        ]
        yield (
            "BorderAlign, 3,800 boxes",
            self.trials("MMCVBorderAlign", oracles.border_align, inputs, pool_size=10),
        )
        inputs = [features(1, 256, 50, 76), proposals(100, (800, 1216))]
        own = self.trials(
            "PrRoIPool", oracles.precise_pool, inputs, pooled_height=7, pooled_width=7, spatial_scale=1 / 16
        )
        # No peer has the op for a CPU. RoIAlign at about a sample a pixel is the nearest.
        nearest = [inputs[0], inputs[1][:, 1:], np.zeros(100, "i8")]
        yield (
            "PrRoIPool, 100 RoIs",
            own
            | self.standard("RoiAlign", nearest, 4, output_height=7, output_width=7, spatial_scale=1 / 16),
        )
        x, weights = features(1, 256, 50, 76), [features(256, 256, 3, 3), features(256)]
        for share in (0.1, 1):
            own = self.trials(
                "MMCVMaskedConv2d",
                oracles.masked_conv,
                [x, uniform(share - 1, share, 1, 50, 76), *weights],
                padding=1,
            )
            yield (
                f"MaskedConv2d, {share:.0%} of pixels",
                own | self.standard("Conv", [x, *weights], 4, 2, pads=[1] * 4),
            )


def run(settings: Settings) -> None:
    torch.set_num_threads(settings.threads)
    table, bench = Table(f"Plugins, {settings.threads} thread(s), ms", COLUMNS), Bench(settings.threads)
    for family in (bench.detection, bench.bevformer, bench.scatters, bench.rarer):
        for label, trials in family():
            table.row(label, best_ms(trials, rounds=5))
