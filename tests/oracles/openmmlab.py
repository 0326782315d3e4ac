"""Pre- and post-processing by OpenMMLab's own Python, for make_pipelines.py."""

import importlib
import math
import tempfile

import cv2
import numpy as np
import pycocotools.mask
import torch
from mmdet.models.roi_heads.mask_heads.fcn_mask_head import _do_paste_mask
from mmengine.model import ImgDataPreprocessor
from mmengine.registry import TRANSFORMS, DefaultScope
from mmocr.models.textdet import postprocessors as text_detectors
from mmocr.models.textrecog import postprocessors as recognizers
from mmocr.structures import TextDetDataSample, TextRecogDataSample
from mmpose.registry import KEYPOINT_CODECS
from mmrotate.structures.bbox import rbox2qbox
from torch.nn.functional import interpolate


def preprocess(scope, transforms, normalization, file, box=None):
    """Returns the network's input, and what the transforms noted."""
    importlib.import_module(f"{scope}.datasets.transforms")
    with tempfile.NamedTemporaryFile() as saved, DefaultScope.overwrite_default_scope(scope):
        saved.write(file)
        saved.flush()
        noted = {"img_path": saved.name}
        if box is not None:
            noted |= {"bbox": np.array([box], np.float32), "bbox_score": np.ones(1)}
        for transform in transforms:
            noted = TRANSFORMS.build(dict(transform))(noted)
    pixels = noted["img"][0] if isinstance(noted["img"], list) else noted["img"]
    planes = torch.from_numpy(np.atleast_3d(pixels).transpose(2, 0, 1).copy())
    tensor = ImgDataPreprocessor(**normalization)({"inputs": [planes]})["inputs"][0].numpy()
    return tensor, noted | {"input_shape": tensor.shape[1:]}


def classes(outputs, noted, params):
    scores, labels = torch.from_numpy(outputs["output"]).topk(params["topk"])
    return {"scores": scores.numpy(), "labels": labels.numpy()}


def detections(outputs, noted, params):
    """As mmdet's and mmyolo's heads rescale theirs."""
    top, _, left, _ = noted.get("pad_param", [0] * 4)
    scale = np.multiply(noted["scale_factor"], noted.get("scale_factor_origin", 1))
    boxes = ((outputs["dets"][:, :4] - [left, top] * 2) / np.tile(scale, 2)).astype(np.float32)
    kept = outputs["dets"][:, 4] > params["score_thr"]
    if "min_bbox_size" in params and "rcnn" not in params:
        kept &= (boxes[:, 2:] - boxes[:, :2]).min(1) > params["min_bbox_size"]
    boxes = boxes[kept]
    height, width = noted["ori_shape"][:2]
    found = {"scores": outputs["dets"][kept, 4], "labels": outputs["labels"][kept]}
    if "masks" in outputs:
        masks = torch.from_numpy(outputs["masks"][kept, None]).float()
        if "rcnn" in params:
            masks = _do_paste_mask(masks, torch.from_numpy(boxes), height, width, skip_empty=False)[0]
        else:
            size = [
                math.ceil(side / factor) for side, factor in zip(masks.shape[2:], scale[::-1], strict=True)
            ]
            masks = interpolate(masks, size, mode="bilinear")[:, 0, :height, :width]
        runs = pycocotools.mask.encode(np.asfortranarray((masks >= 0.5).numpy().transpose(1, 2, 0), np.uint8))
        found["masks"] = np.array([own["counts"] for own in runs])
    return found | {"boxes": boxes.clip(0, [width, height] * 2)}


def rotated(outputs, noted, params):
    """Each side is taken back as a vector, since mmrotate gets a stretched box's angle wrong."""
    dets = outputs["dets"][kept := outputs["dets"][:, 5] > params["score_thr"]]
    corners = rbox2qbox(torch.from_numpy(dets[:, :5])).numpy().reshape(-1, 4, 2) / noted["scale_factor"]
    along, across = corners[:, 0] - corners[:, 3], corners[:, 0] - corners[:, 1]
    sides = [np.hypot(*side.T) for side in (along, across)]
    boxes = np.column_stack([corners.mean(1), *sides, np.arctan2(along[:, 1], along[:, 0])])
    quads = rbox2qbox(torch.from_numpy(boxes)).numpy().reshape(-1, 4, 2)
    return {"boxes": boxes, "quads": quads, "scores": dets[:, 5], "labels": outputs["labels"][kept]}


def segmentation(outputs, noted, params):
    size = noted["ori_shape"][:2]
    if params["with_argmax"]:
        return {
            "mask": cv2.resize(
                outputs["output"][0].astype(np.int32), size[::-1], interpolation=cv2.INTER_NEAREST
            )
        }
    logits = torch.from_numpy(outputs["output"][None])
    logits = interpolate(logits, size, mode="bilinear", align_corners=params["align_corners"])[0]
    return {"mask": (logits[0].sigmoid() > 0.3 if len(logits) == 1 else logits.argmax(0)).int().numpy()}


def text_regions(kind):
    def decode(outputs, noted, params):
        sample = TextDetDataSample(metainfo={"scale_factor": noted["scale_factor"]})
        decoder = getattr(text_detectors, f"{kind}Postprocessor")(**{"text_repr_type": "quad"} | params)
        found = decoder(torch.from_numpy(outputs["output"][None].copy()), [sample])[0].pred_instances
        outlines = [np.reshape(polygon, (-1, 2)) for polygon in found.polygons]
        most = max(map(len, outlines), default=4)
        padded = np.array([np.pad(own, [(0, most - len(own)), (0, 0)], "edge") for own in outlines])
        name = "polygons" if params.get("text_repr_type") == "poly" else "quads"
        return {name: padded.reshape(-1, most, 2), "scores": found.scores.numpy()}

    return decode


def text(kind):
    def decode(outputs, noted, params):
        with tempfile.NamedTemporaryFile("w", suffix=".txt", encoding="utf-8") as file:
            file.write(noted["dictionary"])
            file.flush()
            dictionary = {key: value for key, value in params.items() if key != "ignore_chars"}
            dictionary |= {"type": "Dictionary", "dict_file": file.name}
            decoder = getattr(recognizers, kind)(dictionary, ignore_chars=params["ignore_chars"])
        sample = TextRecogDataSample(metainfo={"valid_ratio": noted.get("valid_ratio", 1)})
        found = decoder(torch.from_numpy(outputs["output"][None]), [sample])[0].pred_text
        score = sum(found.score) / max(len(found.score), 1)
        return {"texts": np.array([found.item.encode()]), "text_scores": np.array([score])}

    return decode


def in_picture(points, noted):
    """As MMPose's estimators take them back."""
    return (
        points / noted["input_size"] * noted["input_scale"] + noted["input_center"] - noted["input_scale"] / 2
    )


def pose(outputs, noted, params):
    settings = {key: value for key, value in params.items() if key not in ("flip_test", "export_postprocess")}
    is_batched = settings["type"] in ("SimCCLabel", "RegressionLabel")
    arrays = [array[None].copy() if is_batched else array.copy() for array in outputs.values()]
    if settings["type"] == "RegressionLabel":  # RLE's head does this before the codec.
        arrays[0][..., 2:] = torch.from_numpy(arrays[0][..., 2:]).sigmoid()
    points, scores = KEYPOINT_CODECS.build(settings).decode(*arrays)
    return {"keypoints": np.dstack([in_picture(points, noted), scores])}


def poses(outputs, noted, params):
    dets, points = (
        outputs[name][outputs["dets"][:, 4] > params["score_thr"]] for name in ("dets", "keypoints")
    )
    boxes = in_picture(dets[:, :4].reshape(-1, 2, 2), noted).clip(0, noted["ori_shape"][::-1]).reshape(-1, 4)
    keypoints = np.dstack([in_picture(points[..., :2], noted), points[..., 2]])
    return {"boxes": boxes, "scores": dets[:, 4], "keypoints": keypoints}


DECODERS = {
    "LinearClsHead": classes,
    "ResizeBBox": detections,
    "ResizeInstanceMask": detections,
    "ResizeRBBox": rotated,
    "ResizeMask": segmentation,
    "DBHead": text_regions("DB"),
    "PSEHead": text_regions("PSE"),
    "PANHead": text_regions("PAN"),
    "CTCConvertor": text("CTCPostProcessor"),
    "AttnConvertor": text("AttentionPostprocessor"),
    "SimCCLabelDecode": pose,
    "TopdownHeatmapSimpleHeadDecode": pose,
    "DeepposeRegressionHeadDecode": pose,
    "UNKNOWN": poses,
}
