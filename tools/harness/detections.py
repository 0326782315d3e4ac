"""Synthetic outputs of a detector's head, and the NMS nodes that take them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from harness import graphs
from harness.graphs import Array, Tensors


@dataclass(frozen=True)
class Scene:
    """Boxes that cluster on objects. A box scores highest in its object's class, and when it fits well."""

    boxes: int
    classes: int
    objects: int
    images: int = 1
    # The share of the boxes that see an object with some confidence.
    confident: float = 1.0
    seed: int = 0

    def draw(self) -> tuple[Array, Array]:
        """Rotated boxes [images, boxes, 5], and scores [images, boxes, classes]."""
        rng = np.random.default_rng(self.seed)
        shape = (self.images, self.boxes)
        objects = rng.uniform([0, 0, 16, 16, -1.5], [1024, 1024, 160, 160, 1.5], (self.objects, 5))
        seen = rng.integers(self.objects, size=shape)
        error = rng.normal(0, 0.15, (*shape, 5))
        boxes = objects[seen]
        boxes[..., :4] += error[..., :4] * boxes[..., [2, 3, 2, 3]]
        boxes[..., 4] += error[..., 4]
        logits = rng.normal(-9, 1.2, (*shape, self.classes))
        quality = 3 - 8 * np.linalg.norm(error, axis=-1) + rng.normal(0, 0.5, shape)
        quality[rng.random(shape) >= self.confident] -= 7
        np.put_along_axis(logits, seen[..., None] % self.classes, quality[..., None], axis=2)
        return boxes.astype(np.float32), (1 / (1 + np.exp(-logits))).astype(np.float32)

    def upright(self) -> tuple[Array, Array]:
        """As `draw`, with boxes (x1, y1, x2, y2)."""
        boxes, scores = self.draw()
        return corners(boxes), scores


def corners(boxes: Array) -> Array:
    centres, halves = boxes[..., :2], boxes[..., 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def by_class(scores: Array) -> Array:
    return np.ascontiguousarray(scores.transpose(0, 2, 1))


def batched_attributes(classes: int, score: float, iou: float, topk: int, keep: int) -> dict[str, Any]:
    """What mmdeploy writes on its batched NMS nodes."""
    return {
        "num_classes": classes,
        "score_threshold": score,
        "iou_threshold": iou,
        "topk": topk,
        "keep_topk": keep,
        "background_label_id": -1,
        "clip_boxes": 0,
        "is_normalized": 0,
    }


def efficient_attributes(score: float, iou: float, keep: int) -> dict[str, Any]:
    """What YOLO's exporters write on EfficientNMS_TRT, given corners."""
    return {
        "score_threshold": score,
        "iou_threshold": iou,
        "max_output_boxes": keep,
        "background_class": -1,
        "box_coding": 0,
        "score_activation": 0,
        "plugin_version": "1",
    }


YOLO_SCORE, YOLO_IOU, YOLO_KEEP = 0.25, 0.45, 100
YOLO_OUTPUTS = ["num_dets", "det_boxes", "det_scores", "det_classes"]


def yolo_head() -> Tensors:
    """Two images of 8400 predictions: centre, size and 80 scores. The second image shows nothing.

    It is plain integer arithmetic, so that results can be committed without their 5 MB of input.
    """
    box, label = np.arange(8400), np.arange(80)[:, None]
    seen = box % 41
    places = [
        seen * 97 % 600 + box % 23,
        seen * 59 % 600 + box % 19,
        40 + seen + box % 17,
        90 - seen + box % 13,
    ]
    confidence = np.where(box % 7 == 0, box * 7919 % 8419 / 16384 + 0.125, 0)
    scores = np.where((label == seen * 2 % 80) | (label == box % 1013), confidence, 0) + label / 2**21
    images = [np.vstack([places, scores]), np.vstack([places, scores / 4])]
    return {"head": np.stack(images).astype(np.float32)}


def yolo_model() -> onnx.ModelProto:
    """The end of an "end2end" YOLO export."""
    attributes = efficient_attributes(YOLO_SCORE, YOLO_IOU, YOLO_KEEP)
    attributes["box_coding"] = 1
    nodes = [
        helper.make_node("Transpose", ["head"], ["rows"], perm=[0, 2, 1]),
        helper.make_node("Split", ["rows"], ["boxes", "scores"], axis=2, split=[4, 80]),
        helper.make_node("EfficientNMS_TRT", ["boxes", "scores"], YOLO_OUTPUTS, domain="TRT", **attributes),
    ]
    types = [np.int32, np.float32, np.float32, np.int32]
    shapes = [[1], [YOLO_KEEP, 4], [YOLO_KEEP], [YOLO_KEEP]]
    outputs = [
        graphs.value(name, ["batch", *shape], dtype)
        for name, shape, dtype in zip(YOLO_OUTPUTS, shapes, types, strict=True)
    ]
    return graphs.model(nodes, [graphs.value("head", ["batch", 84, 8400])], outputs)
