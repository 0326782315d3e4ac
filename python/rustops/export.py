"""Turns an OpenMMLab config and checkpoint into a folder that `rustops serve` takes pictures for.

Run it where the model's codebase and mmdeploy 1.3 are installed. It needs no GPU, and no other file.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import json
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmdeploy.apis import build_task_processor
from mmdeploy.apis.pytorch2onnx import torch2onnx
from mmdeploy.apis.utils import utils as api_utils
from mmdeploy.backend.sdk.export_info import export2SDK
from mmengine import Config

# mmdeploy's configs say 11, in which PyTorch 2 cannot write SegFormer's attention.
OPSET = 13
TASKS = {
    "mmdet": "ObjectDetection",
    "mmocr": "TextDetection",
    "mmpose": "PoseDetection",
    "mmpretrain": "Classification",
    "mmrotate": "RotatedDetection",
    "mmseg": "Segmentation",
    "mmyolo": "ObjectDetection",
}
# What mmdeploy's own configs give NMS. A model's test_cfg overrules the thresholds.
NMS = {
    "score_threshold": 0.05,
    "confidence_threshold": 0.005,
    "iou_threshold": 0.5,
    "max_output_boxes_per_class": 200,
    "pre_top_k": 5000,
    "keep_top_k": 100,
    "background_label_id": -1,
}
ROTATED_NMS = {
    "iou_threshold": 0.1,
    "max_output_boxes_per_class": 2000,
    "pre_top_k": 3000,
    "keep_top_k": 2000,
}
# Parts of the names of mmseg's backbones that have attention.
TRANSFORMERS = ("Transformer", "BEiT", "MAE", "PCPVT", "SVT")
RESIZES = ("Resize", "ResizeEdge")


def kind(step: Any) -> str:
    return str(step["type"]).rpartition(".")[2]


def test_steps(model: Config) -> list[Any]:
    return list(model.get("test_pipeline") or model.test_dataloader.dataset.pipeline)


def output_axes(model: Config, task: str) -> dict[str, list[str]]:
    """The names of each output's leading axes, which are those that vary."""
    boxes = {"dets": ["batch", "num_dets"], "labels": ["batch", "num_dets"]}
    if task == "PoseDetection":
        if model.model.type != "TopdownPoseEstimator":
            return {"dets": boxes["dets"], "keypoints": boxes["dets"]}
        codec = model.codec[-1] if isinstance(model.codec, list) else model.codec
        return {name: ["batch"] for name in (["simcc_x", "simcc_y"] if "SimCC" in codec.type else ["output"])}
    if task in ("ObjectDetection", "RotatedDetection") or model.model.type == "MMDetWrapper":
        settings = model.model.get("cfg", model.model).get("test_cfg") or {}
        has_masks = any(key.startswith("mask_thr") for key in {**settings, **settings.get("rcnn", {})})
        return {**boxes, "masks": [*boxes["dets"], "mask_height", "mask_width"]} if has_masks else boxes
    return {"output": ["batch", "steps"] if task == "TextRecognition" else ["batch"]}


def deploy_config(model: Config, backend: str) -> Config:
    """What mmdeploy's dynamic config for the model's task says, but for the opset."""
    codebase = model.get("default_scope")
    if codebase not in TASKS:
        raise SystemExit(f"the config's default_scope is {codebase!r}, and not one of {', '.join(TASKS)}")
    task = "TextRecognition" if codebase == "mmocr" and "decoder" in model.model else TASKS[codebase]
    outputs = output_axes(model, task)
    axes = {name: dict(enumerate(names)) for name, names in outputs.items()}
    axes["input"] = {0: "batch", 2: "height", 3: "width"}
    if task in ("PoseDetection", "Classification"):
        axes["input"] = {0: "batch"}
    elif task == "TextRecognition":
        axes["input"] = {0: "batch", 3: "width"}
    elif task == "Segmentation":
        axes["output"] = {0: "batch", 2: "height", 3: "width"}
    settings: dict[str, Any] = {"type": codebase, "task": task}
    onnx: dict[str, Any] = {
        "type": "onnx",
        "save_file": "end2end.onnx",
        "opset_version": OPSET,
        "input_shape": None,
    }
    onnx.update(input_names=["input"], output_names=list(outputs), keep_initializers_as_inputs=False)
    if "dets" in outputs:
        nms = {**NMS, **(ROTATED_NMS if codebase == "mmrotate" else {}), "export_postprocess_mask": False}
        settings.update(model_type="end2end", post_processing=nms)
    if codebase == "mmyolo":
        settings["module"] = ["mmyolo.deploy"]
    # These two can be traced only at one size. RTMDet-Ins pads every picture to its own.
    if task == "Segmentation" and any(part in model.model.backbone.type for part in TRANSFORMERS):
        onnx["input_shape"] = list(model.model.data_preprocessor.size)[::-1]
    elif "RTMDetIns" not in model.model.get("bbox_head", {}).get("type", ""):
        onnx["dynamic_axes"] = axes
    return Config({"onnx_config": onnx, "codebase_config": settings, "backend_config": {"type": backend}})


def mend_mmdeploy(codebase: str) -> None:
    # It insists on a GPU for TensorRT, though only building an engine needs one.
    api_utils.check_backend_device = lambda *_, **__: None
    if codebase in ("mmdet", "mmyolo"):
        from mmdet.models.task_modules import MlvlPointGenerator

        # The rewrite of RTMDet-Ins leaves the device at its default, which is "cuda".
        MlvlPointGenerator.single_level_grid_priors.__defaults__ = (torch.float32, "cpu", False)
    if codebase == "mmrotate":
        from mmdeploy.mmcv.ops.nms_rotated import ONNXNMSRotatedOp

        # Tracing mmcv's rotated NMS takes over 10 GB, and the graph gets only its symbolic.
        ONNXNMSRotatedOp.forward = staticmethod(lambda *_: torch.zeros(2, 3, dtype=torch.long))


def restore_transforms(transforms: list[Any], model: Config, is_static: bool) -> None:
    """Puts back what mmdeploy drops from the test pipeline."""
    steps = {kind(step): step for step in test_steps(model)}
    resize: Any = next((steps[name] for name in RESIZES if name in steps), {})
    preprocessor = model.model.get("data_preprocessor") or model.get("data_preprocessor") or {}
    is_normalized = False
    for step in list(transforms):
        is_normalized |= kind(step) == "Normalize"
        if kind(step) == "Resize":
            kept = ("interpolation", "backend", "edge", *([] if is_static else ["keep_ratio"]))
            step.update({key: resize[key] for key in kept if key in resize})
        elif kind(step) == "LetterResize" and "YOLOv5KeepRatioResize" in steps:
            transforms.insert(transforms.index(step), dict(steps["YOLOv5KeepRatioResize"]))
        elif kind(step) == "TopDownGetBboxCenterScale":
            step["padding"] = steps.get("GetBBoxCenterScale", {}).get("padding", step["padding"])
        elif kind(step) == "Pad" and is_normalized and "pad_value" in preprocessor:
            step["pad_val"] = preprocessor["pad_value"]


def restore_params(params: dict[str, Any], model: Config, network: Any) -> None:
    """Puts back a text detector's settings, and adds the classes' names."""
    text_settings = model.model.get("det_head", {}).get("postprocessor", {})
    params.update({key: value for key, value in text_settings.items() if key != "type"})
    names = (getattr(network, "dataset_meta", None) or {}).get("classes") or dataset_classes(model)
    if names:
        params["class_names"] = [str(name) for name in names]


def dataset_classes(model: Config) -> Any:
    """For a checkpoint that does not name them."""
    datasets = importlib.import_module(f"{model.default_scope}.registry").DATASETS
    dataset = model.test_dataloader.dataset
    own = (dataset.get("metainfo") or {}).get("classes") or dataset.get("classes")
    return own or getattr(datasets.get(dataset.type), "METAINFO", {}).get("classes")


def sample_picture(folder: str) -> str:
    """Tracing needs only some picture."""
    coarse = np.random.default_rng(0).integers(0, 256, (15, 20, 3), dtype=np.uint8)
    cv2.imwrite(path := f"{folder}/sample.png", cv2.resize(coarse, (640, 480)))
    return path


def export(model: Config, deploy: Config, checkpoint: Path, folder: Path, picture: str) -> None:
    def fresh() -> tuple[Config, Config]:
        """mmdeploy edits what it is given."""
        return copy.deepcopy(deploy), copy.deepcopy(model)

    mend_mmdeploy(deploy.codebase_config.type)
    network = build_task_processor(*fresh()[::-1], "cpu").build_pytorch_model(str(checkpoint))
    folder.mkdir(parents=True, exist_ok=True)
    torch2onnx(picture, str(folder), deploy.onnx_config.save_file, *fresh(), str(checkpoint), "cpu")
    export2SDK(*fresh(), str(folder), str(checkpoint), "cpu")

    description = json.loads((folder / "pipeline.json").read_text())
    before, _, after = description["pipeline"]["tasks"]
    restore_transforms(before["transforms"], model, deploy.onnx_config.get("input_shape") is not None)
    restore_params(after["params"], model, network)
    (folder / "pipeline.json").write_text(json.dumps(description, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="the model's config")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("work_dir", type=Path, help="the folder to write, whose name becomes the model's")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument(
        "--tensorrt", action="store_true", help="write the graph that mmdeploy gives TensorRT"
    )
    choice.add_argument("--deploy-config", type=Path, help="one of mmdeploy's, in place of a dynamic one")
    parser.add_argument("--picture", type=Path, help="to trace the model on [default: a made-up one]")
    arguments = parser.parse_args()
    for path in (arguments.config, arguments.checkpoint, arguments.deploy_config, arguments.picture):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")

    model = Config.fromfile(arguments.config)
    if arguments.deploy_config:
        deploy = Config.fromfile(arguments.deploy_config)
        deploy.onnx_config.opset_version = max(deploy.onnx_config.get("opset_version", 0), OPSET)
    else:
        deploy = deploy_config(model, "tensorrt" if arguments.tensorrt else "onnxruntime")
    with tempfile.TemporaryDirectory() as scratch:
        picture = str(arguments.picture or sample_picture(scratch))
        export(model, deploy, arguments.checkpoint, arguments.work_dir, picture)
    print(f"Wrote {arguments.work_dir}. Serve it with: rustops serve {arguments.work_dir}")


if __name__ == "__main__":
    main()
