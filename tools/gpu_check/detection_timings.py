"""Standard ops of detectors, served on our kernels and on ONNX Runtime's, beside PyTorch's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import onnx

from benches.served import served
from benches.timing import Table, Trial, best_ms, timed
from gpu_check.data_sets import compare
from gpu_check.report import require
from gpu_check.serving import placement
from harness import graphs
from harness.detections import Scene, by_class
from harness.graphs import Tensors
from harness.repository import parameters
from harness.sampling import features, pixel_centres, proposals, uniform
from harness.server import Server

REWRITING = {"rustops": "on", "ORT": "off"}
TORCH = "PyTorch"
BINS = 7
STRIDE = 8


@dataclass(frozen=True)
class Case:
    label: str
    op: str
    # In the node's order.
    inputs: Tensors
    # The others are constants, so that no large copy to the GPU is still under way when the node starts.
    fed: str
    attributes: dict[str, Any]
    # Does the same work, given the inputs as PyTorch's tensors.
    in_torch: Callable[..., object]

    def model(self) -> onnx.ModelProto:
        output = (np.int64, 2) if self.op == "NonMaxSuppression" else (np.float32, 4)
        constants = [name for name in self.inputs if name != self.fed]
        return graphs.one_node(self.op, self.inputs, {"y": output}, constants, "", 16, **self.attributes)


def nms(scene: Scene, keep: int, iou: float, score: float) -> Case:
    boxes, scores = scene.upright()
    inputs = {
        # Whole pixels have exact areas, so no kernel's rounding moves an IoU across the threshold.
        "boxes": boxes.round(),
        "scores": by_class(scores),
        "keep": np.array([keep], np.int64),
        "iou": np.array([iou], np.float32),
        "score": np.array([score], np.float32),
    }

    def in_torch(boxes: Any, scores: Any, *_: object) -> object:
        from torchvision import ops

        if scene.classes == 1:
            return ops.nms(boxes[0], scores[0, 0], iou)[:keep]
        labels, rows = (scores[0] > score).nonzero(as_tuple=True)
        return ops.batched_nms(boxes[0, rows], scores[0, labels, rows], labels, iou)

    label = f"NonMaxSuppression, {scene.boxes} boxes x {scene.classes} classes, up to {keep} each"
    return Case(label, "NonMaxSuppression", inputs, "boxes", {}, in_torch)


def roi_align(count: int, shape: tuple[int, int, int], ratio: int) -> Case:
    rois = proposals(count, (shape[1] * STRIDE, shape[2] * STRIDE))
    inputs = {"x": features(1, *shape), "rois": rois[:, 1:].copy(), "images": np.zeros(count, np.int64)}
    attributes = {"output_height": BINS, "output_width": BINS, "sampling_ratio": ratio}

    def in_torch(x: Any, boxes: Any, _: object) -> object:
        from torchvision import ops

        return ops.roi_align(x, [boxes], BINS, 1 / STRIDE, ratio, aligned=True)

    label = f"RoiAlign, {count} RoIs of {' x '.join(map(str, shape))}, sampling_ratio {ratio}"
    return Case(label, "RoiAlign", inputs, "rois", attributes | {"spatial_scale": 1 / STRIDE}, in_torch)


def grid_sample(shape: tuple[int, int, int]) -> Case:
    """A warp by optical flow."""
    grid = 2 * pixel_centres(*shape[1:]) - 1 + uniform(-0.05, 0.05, 1, *shape[1:], 2)

    def in_torch(x: Any, grid: Any) -> object:
        from torch.nn import functional

        return functional.grid_sample(x, grid, align_corners=False)

    label = f"GridSample, {' x '.join(map(str, shape))}"
    return Case(label, "GridSample", {"x": features(1, *shape), "grid": grid}, "grid", {}, in_torch)


def cases(on_gpu: bool) -> Iterator[Case]:
    """YOLO's head, a region proposal network, a box head and a warp, or the same in small."""
    shrink = 1 if on_gpu else 20
    yield nms(Scene(8400 // shrink, 80, 30, confident=0.1), keep=200, iou=0.5, score=0.01)
    yield nms(Scene(5000 // shrink, 1, 500), keep=1000, iou=0.7, score=0)
    for ratio in (0, 2):
        yield roi_align(1000 // shrink, (256 // shrink, 100, 152), ratio)
    yield grid_sample((64 // shrink, 256, 448 // shrink))


def torch_trials(case: Case, on_gpu: bool) -> dict[str, Trial]:
    """Each run ends with a wait, as a served one does."""
    if not find_spec("torch") or (case.op != "GridSample" and not find_spec("torchvision")):
        return {}
    import torch

    if on_gpu and not torch.cuda.is_available():
        return {}
    device = "cuda" if on_gpu else "cpu"
    tensors = [torch.from_numpy(array).to(device) for array in case.inputs.values()]
    work = partial(case.in_torch, *tensors)
    trial = timed(lambda: (work(), getattr(torch, device).synchronize()))
    # The first run loads the kernels.
    trial()
    return {TORCH: trial}


def run(on_gpu: bool) -> None:
    table = Table("Standard ops, ms in Triton's compute_infer, or in PyTorch", [*REWRITING, TORCH])
    with Server(flags=["--backend-config=rustops,default-max-batch-size=0"]) as server:
        for number, case in enumerate(cases(on_gpu)):
            model, inputs = case.model(), {case.fed: case.inputs[case.fed]}
            names = {
                column: server.load(
                    f"{column}_{number}", model, placement(1, on_gpu) + parameters(rewriting=rewriting)
                )
                for column, rewriting in REWRITING.items()
            }
            ours, theirs = (server.http.infer(name, inputs) for name in names.values())
            trials = {
                column: served(server, name, inputs, ["compute_infer"]) for column, name in names.items()
            }
            table.row(case.label, best_ms(trials | torch_trials(case, on_gpu), rounds=1))
            compare(ours, theirs)
            if case.op == "NonMaxSuppression":
                require(np.array_equal(ours["y"], theirs["y"]), f"{case.label}: other boxes were kept")
