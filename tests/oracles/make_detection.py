"""Records what torchvision and mmcv give for the NMS ops.

Run `.deps/oracles/bin/python -m tests.oracles.make_detection`.
"""

from pathlib import Path

import numpy as np
import torch
from mmcv import ops as mmcv
from torchvision import ops as torchvision

from harness import detections, recorded
from harness.detections import Scene, by_class
from harness.recorded import Recording

SCENE = Scene(boxes=60, classes=3, objects=7, images=2)
SCORE, IOU = 0.05, 0.4


def upright_nms(boxes, scores):
    return torchvision.nms(torch.tensor(boxes), torch.tensor(scores), IOU).numpy()


def rotated_nms(boxes, scores):
    return mmcv.nms_rotated(torch.tensor(boxes), torch.tensor(scores), IOU)[1].numpy()


def kept_rows(nms, boxes, scores, topk=None):
    """Rows of (image, class, box), from running `nms` on each image and class."""
    rows = []
    for image, label in np.ndindex(len(scores), scores.shape[2]):
        own = scores[image, :, label]
        best = np.argsort(-own)[:topk]
        best = best[own[best] > SCORE]
        rows += [(image, label, index) for index in best[nms(boxes[image, best], own[best])]]
    return np.array(rows)


def batched(op, nms, boxes, scores, keep):
    topk = 12
    rows = kept_rows(nms, boxes, scores, topk)
    dets = np.zeros((len(boxes), keep, boxes.shape[2] + 1), np.float32)
    labels, indices = np.full((2, len(boxes), keep), -1)
    for image in range(len(boxes)):
        _, label, index = rows[rows[:, 0] == image].T
        best = np.argsort(-scores[image, index, label])[:keep]
        label, index = label[best], index[best]
        dets[image, : len(best)] = np.column_stack([boxes[image, index], scores[image, index, label]])
        labels[image, : len(best)], indices[image, : len(best)] = label, index
    attributes = detections.batched_attributes(SCENE.classes, SCORE, IOU, topk, keep)
    if op == "TRTBatchedRotatedNMS":
        return Recording(op, [boxes[:, :, None], scores], [dets, labels], attributes)
    return Recording(
        op, [boxes[:, :, None], scores], [dets, labels, indices], attributes | {"return_index": 1}
    )


def counted(boxes, scores, score, iou, keep):
    """torchvision's batched NMS, padded with zeros as EfficientNMS_TRT pads."""
    counts, labels = np.zeros((len(boxes), 1), np.int32), np.zeros((len(boxes), keep), np.int32)
    kept_boxes, kept_scores = np.zeros((len(boxes), keep, 4), np.float32), np.zeros(labels.shape, np.float32)
    for image in range(len(boxes)):
        index, label = np.nonzero(scores[image] >= score)
        found = [boxes[image, index], scores[image, index, label], label]
        best = torchvision.batched_nms(*map(torch.tensor, found), iou)[:keep].numpy()
        counts[image] = len(best)
        for output, values in zip([kept_boxes, kept_scores, labels], found, strict=True):
            output[image, : len(best)] = values[best]
    return [counts, kept_boxes, kept_scores, labels]


def nvidia(op, boxes, scores):
    keep = 30
    counts, *kept, labels = counted(boxes, scores, SCORE, IOU, keep)
    labels = np.where(np.arange(keep) < counts, labels, -1).astype(np.float32)
    attributes = {"shareLocation": 1, "backgroundLabelId": -1, "numClasses": SCENE.classes, "topK": 1000}
    attributes |= {
        "keepTopK": keep,
        "scoreThreshold": SCORE,
        "iouThreshold": IOU,
        "isNormalized": 1,
        "clipBoxes": 0,
    }
    outputs = [counts[:, 0] if op == "BatchedNMS_TRT" else counts, *kept, labels]
    return Recording(op, [boxes[:, :, None], scores], outputs, attributes, domain="")


def match(boxes, scores):
    rows = []
    for image, label in np.ndindex(len(scores), scores.shape[2]):
        own = scores[image, :, label]
        for leader, *claimed in mmcv.nms_match(np.column_stack([boxes[image], own]), IOU):
            rows += [(image, label, leader, index) for index in claimed if own[leader] > SCORE]
    thresholds = [np.float32([value]) for value in (IOU, SCORE)]
    return Recording("NMSMatch", [boxes, by_class(scores), *thresholds], [np.array(rows, np.int64)])


def single_class(boxes, scores):
    cases = {}
    for offset in (0, 1):
        attributes = {"iou_threshold": IOU, "offset": offset}
        kept = mmcv.nms(boxes, scores, **attributes)[1]
        cases[f"plain_offset_{offset}"] = Recording(
            "NonMaxSuppression", [boxes, scores], [kept], attributes, "mmcv"
        )
    # Rounded scores tie, so that the order of mmcv's swaps shows.
    scores = scores.round(1)
    for method, name in enumerate(["naive", "linear", "gaussian"]):
        attributes = {"iou_threshold": IOU, "sigma": 0.5, "min_score": SCORE, "offset": method % 2}
        outputs = mmcv.soft_nms(boxes, scores, method=name, **attributes)
        attributes["method"] = method
        cases[f"soft_{name}"] = Recording(
            "SoftNonMaxSuppression", [boxes, scores], outputs, attributes, "mmcv"
        )
    return cases


def yolo():
    rows = torch.tensor(detections.yolo_head()["head"]).transpose(1, 2)
    boxes = torchvision.box_convert(rows[..., :4], "cxcywh", "xyxy").numpy()
    limits = detections.YOLO_SCORE, detections.YOLO_IOU, detections.YOLO_KEEP
    return dict(zip(detections.YOLO_OUTPUTS, counted(boxes, rows[..., 4:].numpy(), *limits), strict=True))


def main():
    (rotated, scores), (upright, _) = SCENE.draw(), SCENE.upright()
    thresholds = {"iou_threshold": IOU, "score_threshold": SCORE}
    cases = {
        "rotated": Recording(
            "NMSRotated", [rotated, by_class(scores)], [kept_rows(rotated_nms, rotated, scores)], thresholds
        ),
        "match": match(upright, scores),
        "batched": batched("TRTBatchedNMS", upright_nms, upright, scores, keep=8),
        "batched_padded": batched("TRTBatchedNMS", upright_nms, upright, scores, keep=70),
        "batched_rotated": batched("TRTBatchedRotatedNMS", rotated_nms, rotated, scores, keep=30),
        "batched_bev": batched("TRTBatchedBEVNMS", rotated_nms, rotated, scores, keep=30),
        "nvidia_dynamic": nvidia("BatchedNMSDynamic_TRT", upright, scores),
        "nvidia_static": nvidia("BatchedNMS_TRT", upright, scores),
        "efficient": Recording(
            "EfficientNMS_TRT",
            [upright, scores],
            counted(upright, scores, SCORE, IOU, 30),
            detections.efficient_attributes(SCORE, IOU, 30),
            domain="TRT",
        ),
    }
    cases |= single_class(upright[0], scores[0].max(axis=1))
    recorded.save(Path(__file__).with_name("detection.npz"), cases)
    np.savez_compressed(Path(__file__).with_name("yolo.npz"), **yolo())


if __name__ == "__main__":
    main()
