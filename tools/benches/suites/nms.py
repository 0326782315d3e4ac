"""The NMS family beside every other implementation, on boxes that cluster as a detector's do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from mmcv import ops as mmcv
from onnx import helper
from torchvision import ops as torchvision

from benches import engines
from benches.timing import Settings, Table, Trial, best_ms, timed
from harness import detections, graphs
from harness.detections import Scene, by_class
from harness.graphs import Tensors

FLOAT, LONG, INT = np.float32, np.int64, np.int32

# A scene, its score and IoU thresholds, and how many boxes are kept.
Head = tuple[Scene, float, float, int]

MMDEPLOY_HEADS: dict[str, Head] = {
    "RPN, 4741 x 1, keep 1000": (Scene(4741, 1, 150), 0.0, 0.7, 1000),
    "R-CNN, 1000 x 80, keep 100": (Scene(1000, 80, 20), 0.05, 0.5, 100),
    "RetinaNet, 5000 x 80, keep 100": (Scene(5000, 80, 20, confident=0.3), 0.05, 0.5, 100),
    "4 images of 5000 x 80": (Scene(5000, 80, 20, images=4, confident=0.3), 0.05, 0.5, 100),
    "100 x 3, keep 100": (Scene(100, 3, 5), 0.05, 0.5, 100),
}
YOLO_HEADS: dict[str, Head] = {
    "8400 x 80, score 0.25": (Scene(8400, 80, 20, confident=0.05), 0.25, 0.45, 100),
    "8400 x 80, score 0.001, keep 300": (Scene(8400, 80, 20, confident=0.05), 0.001, 0.65, 300),
    "25200 x 80, score 0.25": (Scene(25200, 80, 20, confident=0.02), 0.25, 0.45, 100),
    "8400 x 1, score 0.25": (Scene(8400, 1, 20, confident=0.05), 0.25, 0.45, 100),
}
ROTATED_HEADS: dict[str, Head] = {
    "Oriented R-CNN, 2000 x 15": (Scene(2000, 15, 150), 0.05, 0.1, 2000),
    "Bird's-eye view, 1000 x 1": (Scene(1000, 1, 60), 0.1, 0.2, 500),
    "100 x 3": (Scene(100, 3, 5), 0.05, 0.1, 100),
}


class Video:
    """Input buffers that show another image of a scene at each run.

    NMS is mostly branches, and a processor learns those of a repeated image by heart.
    """

    FRAMES = 16
    # A slow contender sees fewer frames.
    SECONDS = 0.1

    def __init__(self, scene: Scene, is_rotated: bool = False) -> None:
        draw = Scene.draw if is_rotated else Scene.upright
        drawn = (draw(replace(scene, seed=seed)) for seed in range(self.FRAMES))
        self.frames = [(boxes, scores, by_class(scores)) for boxes, scores in drawn]
        self.boxes, self.scores, self.by_class = (array.copy() for array in self.frames[0])

    def best_ms(self, trials: dict[str, Trial]) -> dict[str, float]:
        return best_ms({name: partial(self._mean_seconds, trial) for name, trial in trials.items()})

    def _mean_seconds(self, trial: Trial) -> float:
        seconds = []
        for frame in self.frames:
            self.boxes[:], self.scores[:], self.by_class[:] = frame
            seconds.append(trial())
            if sum(seconds) > self.SECONDS:
                break
        return sum(seconds) / len(seconds)


def whole_job(limits: Tensors) -> onnx.ModelProto:
    """The standard op with the least that takes the plugins' inputs to the best boxes and their scores."""
    nodes = [
        helper.make_node("Transpose", ["scores"], ["by_class"], perm=[0, 2, 1]),
        helper.make_node("NonMaxSuppression", ["boxes", "by_class", *limits], ["rows"]),
        helper.make_node("GatherND", ["by_class", "rows"], ["kept_scores"]),
        helper.make_node("Shape", ["kept_scores"], ["count"]),
        helper.make_node("Min", ["count", "keep"], ["best_count"]),
        helper.make_node("TopK", ["kept_scores", "best_count"], ["best_scores", "best"]),
        helper.make_node("Gather", ["rows", "best"], ["best_rows"]),
        helper.make_node("Gather", ["best_rows", "image_and_box"], ["places"], axis=1),
        helper.make_node("GatherND", ["boxes", "places"], ["best_boxes"]),
    ]
    inputs = [graphs.value(name, [None] * 3) for name in ("boxes", "scores")]
    outputs = [graphs.value(name, None) for name in ("best_boxes", "best_scores")]
    return graphs.model(nodes, inputs, outputs, limits | {"image_and_box": np.array([0, 2])}, opset=13)


def upright_peers(video: Video, head: Head, threads: int) -> dict[str, Trial]:
    """The standard op alone gets its scores already transposed, and is spared merging the classes."""
    _, score, iou, keep = head
    boxes, scores = video.boxes, video.scores
    limits: Tensors = {
        "keep": np.array([keep]),
        "iou": np.array([iou], FLOAT),
        "score": np.array([score], FLOAT),
    }
    inputs = {"boxes": boxes, "scores": video.by_class} | limits
    standard = graphs.one_node("NonMaxSuppression", inputs, {"rows": (LONG, 2)}, list(limits), domain="")

    def each_image(nms: Callable[..., object]) -> None:
        for own_boxes, own_scores in zip(torch.from_numpy(boxes), torch.from_numpy(scores), strict=True):
            index, label = torch.nonzero(own_scores > score, as_tuple=True)
            nms(own_boxes[index], own_scores[index, label], label)

    return {
        "ORT": engines.onnxruntime(standard, inputs, threads),
        "ORT, whole job": engines.onnxruntime(whole_job(limits), {"boxes": boxes, "scores": scores}, threads),
        "OpenVINO": engines.openvino(standard, inputs, threads),
        "torchvision": timed(lambda: each_image(partial(torchvision.batched_nms, iou_threshold=iou))),
        "mmcv": timed(lambda: each_image(partial(mmcv.batched_nms, nms_cfg={"iou_threshold": iou}))),
        "reading the scores": timed(scores.max),
    }


def batched(op: str, video: Video, head: Head, threads: int) -> Trial:
    scene, score, iou, keep = head
    inputs = {"boxes": video.boxes[:, :, None], "scores": video.scores}
    attributes = detections.batched_attributes(scene.classes, score, iou, 5000, keep)
    model = graphs.one_node(op, inputs, {"dets": (FLOAT, 3), "labels": (LONG, 2)}, **attributes)
    return engines.op_library(model, inputs, threads)


def efficient(video: Video, head: Head, threads: int) -> Trial:
    inputs = {"boxes": video.boxes, "scores": video.scores}
    outputs = dict(zip(detections.YOLO_OUTPUTS, [(INT, 2), (FLOAT, 3), (FLOAT, 2), (INT, 2)], strict=True))
    model = graphs.one_node("EfficientNMS_TRT", inputs, outputs, **detections.efficient_attributes(*head[1:]))
    return engines.op_library(model, inputs, threads)


def rotated(video: Video, head: Head, threads: int) -> dict[str, Trial]:
    _, score, iou, _ = head
    inputs = {"boxes": video.boxes, "scores": video.by_class}
    model = graphs.one_node(
        "NMSRotated", inputs, {"rows": (LONG, 2)}, iou_threshold=iou, score_threshold=score
    )

    def each_class() -> None:
        for own in torch.from_numpy(inputs["scores"][0]):
            mmcv.nms_rotated(torch.from_numpy(video.boxes[0])[own > score], own[own > score], iou)

    return {
        "NMSRotated": engines.op_library(model, inputs, threads),
        "TRTBatchedRotatedNMS": batched("TRTBatchedRotatedNMS", video, head, threads),
        "mmdeploy": engines.mmdeploy(model, inputs, threads),
        "OpenVINO": engines.openvino(model, inputs, threads),
        "mmcv": timed(each_class),
    }


def match(video: Video, threads: int) -> dict[str, Trial]:
    inputs = {
        "boxes": video.boxes,
        "scores": video.by_class,
        "iou": np.array([0.5], FLOAT),
        "score": np.array([0.05], FLOAT),
    }
    model = graphs.one_node("NMSMatch", inputs, {"rows": (LONG, 2)})
    return {
        "rustops": engines.op_library(model, inputs, threads),
        "mmdeploy": engines.mmdeploy(model, inputs, threads),
        "mmcv": timed(
            lambda: [mmcv.nms_match(np.column_stack([video.boxes[0], own]), 0.5) for own in video.by_class[0]]
        ),
    }


def single_class(video: Video, soft_method: str | None, threads: int) -> dict[str, Trial]:
    inputs = {"boxes": video.boxes[0], "scores": video.by_class[0, 0]}
    tensors = [torch.from_numpy(array) for array in inputs.values()]
    attributes: dict[str, Any] = {"iou_threshold": 0.5, "offset": 0}
    if soft_method is None:
        model = graphs.one_node("NonMaxSuppression", inputs, {"kept": (LONG, 1)}, domain="mmcv", **attributes)
        peers = {
            "mmcv": timed(lambda: mmcv.nms(*tensors, **attributes)),
            "torchvision": timed(lambda: torchvision.nms(*tensors, 0.5)),
        }
    else:
        attributes |= {"sigma": 0.5, "min_score": 0.05}
        outputs, method = (
            {"dets": (FLOAT, 2), "kept": (LONG, 1)},
            ["naive", "linear", "gaussian"].index(soft_method),
        )
        model = graphs.one_node(
            "SoftNonMaxSuppression", inputs, outputs, domain="mmcv", method=method, **attributes
        )
        peers = {"mmcv": timed(lambda: mmcv.soft_nms(*tensors, method=soft_method, **attributes))}
    return {"rustops": engines.op_library(model, inputs, threads)} | peers


def run(settings: Settings) -> None:
    threads = settings.threads
    torch.set_num_threads(threads)

    def table(title: str, *columns: str) -> Table:
        return Table(f"{title} (boxes x classes), {threads} thread(s), ms", columns)

    columns = ["rustops", "ORT", "ORT, whole job", "OpenVINO", "torchvision", "mmcv", "reading the scores"]
    plugins: dict[str, tuple[dict[str, Head], Callable[[Video, Head, int], Trial]]] = {
        "TRTBatchedNMS": (MMDEPLOY_HEADS, partial(batched, "TRTBatchedNMS")),
        "EfficientNMS_TRT": (YOLO_HEADS, efficient),
    }
    for op, (heads, ours) in plugins.items():
        rows = table(op, *columns)
        for label, head in heads.items():
            video = Video(head[0])
            rows.row(
                label,
                video.best_ms({"rustops": ours(video, head, threads)} | upright_peers(video, head, threads)),
            )
    rows = table("Rotated NMS", "NMSRotated", "TRTBatchedRotatedNMS", "mmdeploy", "OpenVINO", "mmcv")
    for label, head in ROTATED_HEADS.items():
        video = Video(head[0], is_rotated=True)
        rows.row(label, video.best_ms(rotated(video, head, threads)))
    rows = table("Other NMS ops", "rustops", "mmdeploy", "torchvision", "mmcv")
    video = Video(Scene(1000, 20, 20))
    rows.row("NMSMatch, 1000 x 20", video.best_ms(match(video, threads)))
    for scene in (Scene(100, 1, 5), Scene(5000, 1, 150)):
        video = Video(scene)
        for method in (None, "linear", "gaussian"):
            name = f"SoftNonMaxSuppression, {method}" if method else "NonMaxSuppression"
            rows.row(f"{name}, {scene.boxes} x 1", video.best_ms(single_class(video, method, threads)))
