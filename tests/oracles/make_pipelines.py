"""Writes pipelines.npz: small pipelines, with what OpenMMLab's Python makes of pictures and made-up outputs.

Run it in an export environment, as `PYTHONPATH=tools python tests/oracles/make_pipelines.py`.
With `--exports` it records real ones instead, for the same tests to read from RUSTOPS_PIPELINE_CASES.
"""

import argparse
import json
from pathlib import Path

import cv2
import mmdeploy
import numpy as np
import onnxruntime
import openmmlab
from mmengine import Config
from PIL import Image, PngImagePlugin

from harness import paths, pipelines
from harness.pipelines import LOAD, PASS_THROUGH, Case, Stage, encoded, scenery

MEAN, STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
WIDE, TALL, TINY = (101, 67), (53, 89), (23, 14)
SIZE, HEAT = [24, 32], [12, 16]
rng = np.random.default_rng(0)


def step(kind, **keys):
    return {"type": kind, **keys}


def record(stage, scope, python, normalization, file, outputs=None, box=None, parameters=None):
    """`python` are the transforms as a config has them, and `outputs` makes the network's from its input."""
    tensor, noted = openmmlab.preprocess(scope, python, normalization, file, box)
    given = outputs(tensor) if outputs else {}
    noted["dictionary"] = stage.dictionary
    expected = openmmlab.DECODERS[stage.component](given, noted, stage.params) if given else {}
    return Case(
        stage, file, tensor, parameters or {}, {"input_boxes": [[box]]} if box else {}, given, expected
    )


def case(
    scope,
    python,
    size,
    exported=None,
    task=(PASS_THROUGH, {}),
    divisor=1,
    grey=False,
    rgb=True,
    file=None,
    **more,
):
    """`exported` are the transforms as mmdeploy writes them, where that differs."""
    load = step("LoadImageFromFile", color_type="grayscale") if grey else LOAD
    mean, std, rgb = ([127], [127], False) if grey else (MEAN, STD, rgb)
    last = [step("Normalize", mean=mean, std=std, to_rgb=rgb), step("Pad", size_divisor=divisor)]
    stage = Stage([load, *(exported or python), *last], *task)
    normalization = {"mean": mean, "std": std, "bgr_to_rgb": rgb, "pad_size_divisor": divisor}
    file = file or encoded(scenery(*size, seed=size[0]), "JPEG", quality=90)
    return record(stage, scope, [load, *python], normalization, file, **more)


def resized(size, target=(64, 40), keep=True, interpolation="bilinear", **more):
    keys = {"keep_ratio": keep, "interpolation": interpolation}
    return case(
        "mmdet", [step("Resize", scale=target, **keys)], size, [step("Resize", size=target, **keys)], **more
    )


def lettered(size, **more):
    letter = step("LetterResize", scale=(48, 48), allow_scale_up=False, pad_val={"img": 114})
    return case("mmyolo", [step("YOLOv5KeepRatioResize", scale=(48, 48)), letter], size, [letter], **more)


def boxed(box, udp=False, **more):
    python = [step("GetBBoxCenterScale"), step("TopdownAffine", input_size=SIZE, use_udp=udp)]
    exported = [
        step("TopDownGetBboxCenterScale", padding=1.25),
        step("TopDownAffine", image_size=SIZE, use_udp=udp),
    ]
    return case("mmpose", python, WIDE, exported, box=box, **more)


def line(size, width=None, **more):
    steps = [step("RescaleToHeight", height=16, min_width=16, max_width=width, width_divisor=8)]
    return case("mmocr", steps + [step("PadToWidth", width=width)] * bool(width), size, **more)


def transforms():
    for size in (WIDE, TALL, TINY):
        yield f"keep_ratio_{size[0]}", resized(size, divisor=16)
        yield f"yolo_{size[0]}", lettered(size)
    for name in ("nearest", "bicubic", "area"):
        yield f"{name}_down", resized(WIDE, (30, 21), False, name)
        yield f"{name}_up", resized(TINY, (37, 25), False, name)
    for name, size in [("nearest", WIDE), ("bilinear", TALL), ("bicubic", WIDE), ("bicubic", TINY)]:
        crop = step("CenterCrop", crop_size=25)
        python = [step("ResizeEdge", scale=30, backend="pillow", interpolation=name), crop]
        exported = [step("Resize", size=[30, -1], keep_ratio=True), crop]
        parameters = {"resize_backend": "pillow", "interpolation": name}
        yield f"pillow_{name}_{size[0]}", case("mmpretrain", python, size, exported, parameters=parameters)
    yield "efficient_net", case("mmpretrain", [step("EfficientNetCenterCrop", crop_size=28)], WIDE)
    yield (
        "pad_colour",
        case("mmdet", [step("Pad", size=(30, 20), pad_val={"img": (10, 120, 250)})], TINY, rgb=False),
    )
    yield "pad_square", case("mmdet", [step("Pad", pad_to_square=True, pad_val={"img": 114})], TINY)
    yield (
        "fixed_shape",
        case("mmdet", [step("FixShapeResize", width=31, height=22, interpolation="bicubic")], TALL),
    )
    for name, keys in {"mini": {"use_mini_pad": True}, "stretch": {"stretch_only": True}}.items():
        yield f"letter_{name}", case("mmyolo", [step("LetterResize", scale=(64, 64), **keys)], (101, 33))
    jitter = {"ratio_range": (1.0, 1.0), "aspect_ratio_range": (1.0, 1.0)}
    yield (
        "short_scale",
        case("mmocr", [step("ShortScaleAspectJitter", short_size=20, scale_divisor=8, **jitter)], WIDE),
    )
    yield "grey_line", line((131, 27), grey=True)
    colours = Image.fromarray(np.random.default_rng(1).integers(0, 256, (16, 24, 3), np.uint8))
    for name, chunk in {
        "no_gamma": b"",
        "gamma": b"gAMA" + (55_555).to_bytes(4, "big"),
        "srgb": b"sRGB\0",
    }.items():
        chunks = PngImagePlugin.PngInfo()
        if chunk:
            chunks.add(chunk[:4], chunk[4:])
        yield f"grey_png_{name}", line(None, grey=True, file=encoded(colours, "PNG", pnginfo=chunks))


def floats(array):
    """Few bits, so that the file stays small."""
    return np.asarray(array, np.float16).astype(np.float32)


def smooth(*shape, coarseness=5):
    coarse = rng.normal(size=(*shape[:-2], shape[-2] // coarseness + 2, shape[-1] // coarseness + 2))
    planes = [
        cv2.resize(own, shape[:-3:-1], interpolation=cv2.INTER_CUBIC)
        for own in coarse.reshape(-1, *coarse.shape[-2:])
    ]
    return floats(np.round(np.reshape(planes, shape) * 16) / 16)


def probabilities(logits):
    return floats(1 / (1 + np.exp(-logits)))


def boxes(tensor, masks=None):
    corners = np.sort(rng.uniform(-2, [tensor.shape[2], tensor.shape[1]], (6, 2, 2)), 1).reshape(6, 4)
    outputs = {
        "dets": floats(np.column_stack([corners, [0.9, 0.02, 0.7, 0.5, 0.3, 0]])),
        "labels": np.arange(6),
    }
    return outputs | ({"masks": probabilities(3 * smooth(6, *masks) + 1)} if masks else {})


def words(tensor):
    """For each pixel, how deep it lies in a word: below 0 outside. Some words touch, and one is a ring."""
    height, width = tensor.shape[1:]
    canvas = np.zeros((height, width), np.uint8)
    for x, y in np.mgrid[0.1:1:0.27, 0.1:1:0.3].reshape(2, -1).T:
        rectangle = (
            (x * width, y * height),
            rng.uniform([0.12, 0.08], [0.3, 0.16]) * [width, height],
            rng.uniform(-40, 40),
        )
        cv2.fillPoly(canvas, [cv2.boxPoints(rectangle).astype(np.int32)], 1)
    cv2.circle(canvas, (width - 12, height - 12), 9, 1, 3)
    return cv2.distanceTransform(canvas, cv2.DIST_L1, 3) - 0.55 + 0.2 * smooth(height, width)


def peaks(count, width, height, spread):
    y, x = np.mgrid[:height, :width]
    centers = rng.uniform(0, [width - 1, height - 1], (count, 2))
    maps = [np.exp(-((x - a) ** 2 + (y - b) ** 2) / (2 * spread**2)) for a, b in centers]
    return floats(np.array(maps) * rng.uniform(0.3, 1, (count, 1, 1)))


def tasks():
    def giving(make):
        return {"outputs": lambda tensor: {"output": make(tensor)}}

    yield (
        "classes",
        resized(TINY, TINY, task=("LinearClsHead", {"topk": 3}), **giving(lambda _: floats(rng.random(20)))),
    )
    detector = {"score_thr": 0.05}
    yield "boxes", resized(WIDE, task=("ResizeBBox", detector | {"min_bbox_size": 12}), outputs=boxes)
    yield "yolo_boxes", lettered(TALL, task=("ResizeBBox", detector), outputs=boxes)
    task = "ResizeInstanceMask", detector | {"rcnn": {}}
    yield "box_masks", resized(WIDE, task=task, outputs=lambda tensor: boxes(tensor, (14, 14)))
    for size in (WIDE, TINY):
        task = "ResizeInstanceMask", detector
        yield (
            f"frame_masks_{size[0]}",
            resized(size, divisor=16, task=task, outputs=lambda own: boxes(own, own.shape[1:])),
        )
    for target in ((46, 28), (30, 40)):
        dets = floats(rng.uniform([0, 0, 2, 2, -1.5, -0.2], [30, 28, 20, 9, 1.5, 1], (8, 6)))
        outputs = {"dets": dets, "labels": np.arange(8)}
        yield (
            f"rotated_{target[0]}",
            resized(TINY, target, False, task=("ResizeRBBox", detector), outputs=lambda _, own=outputs: own),
        )

    for classes in (19, 300):
        task = "ResizeMask", {"num_classes": classes, "with_argmax": True}
        labels = giving(lambda tensor, classes=classes: rng.integers(0, classes, (1, *tensor.shape[1:])))
        yield f"labels_{classes}", resized(WIDE, (32, 24), False, task=task, **labels)
    for classes, aligns in [(4, False), (4, True), (1, False)]:
        task = "ResizeMask", {"num_classes": classes, "with_argmax": False, "align_corners": aligns}
        logits = giving(lambda _, classes=classes: smooth(classes, 24, 32))
        yield f"logits_{classes}_{aligns}", resized(TALL, (32, 24), False, task=task, **logits)

    def kernels(tensor):
        return floats(3 * words(tensor) - np.reshape([0, 3, 6], (3, 1, 1)))

    def embedded(tensor):
        return np.concatenate([kernels(tensor)[:2], 1.5 * smooth(4, *tensor.shape[1:], coarseness=12)])

    for form in ("quad", "poly"):
        params, page = {"text_repr_type": form}, {"size": (161, 119), "target": (120, 90), "grey": True}
        yield (
            f"db_{form}",
            resized(**page, task=("DBHead", params), **giving(lambda own: probabilities(3 * words(own)))),
        )
        params = params | {"downsample_ratio": 1.0}
        yield f"pse_{form}", resized(**page, task=("PSEHead", params), **giving(kernels))
        yield f"pan_{form}", resized(**page, task=("PANHead", params), **giving(embedded))
    task = "PSEHead", {"min_kernel_area": 3}
    yield "pse_quarter", resized(TINY, TINY, task=task, **giving(lambda _: kernels(np.empty((3, 60, 80)))))

    def spelling(indices, classes):
        return giving(
            lambda _: floats(np.eye(classes)[indices] * 0.5 + 0.2 * rng.random((len(indices), classes)))
        )

    letters, ctc = "a\r\nb\n\né\n字\n", {"with_padding": True, "ignore_chars": ["padding"]}
    yield (
        "ctc",
        line(
            (70, 19),
            96,
            task=("CTCConvertor", ctc, {}, letters),
            **spelling([0, 0, 4, 0, 1, 2, 2, 3, 4, 1, 0, 1], 5),
        ),
    )
    tokens = ctc | {"with_start": True, "with_end": True, "with_unknown": True}
    task = "AttnConvertor", tokens | {"same_start_end": True}, {}, letters
    yield "attention", line((70, 19), task=task, **spelling([1, 1, 5, 6, 3, 4, 0], 7))
    task = "AttnConvertor", tokens | {"ignore_chars": ["padding", "unknown", "b"]}, {}, letters
    yield "attention_ignoring", line((70, 19), task=task, **spelling([0, 1, 7, 6, 2, 5, 0], 8))

    box = [20.5, 3.25, 95.0, 50.0]
    for dark in (False, True):
        params = step("SimCCLabel", input_size=SIZE, sigma=[2.0, 2.45], simcc_split_ratio=2.0, use_dark=dark)
        bins = {
            name: peaks(9, 2 * side, 1, 3)[:, 0]
            for name, side in zip(("simcc_x", "simcc_y"), SIZE, strict=True)
        }
        yield f"simcc_{dark}", boxed(box, task=("SimCCLabelDecode", params), outputs=lambda _, own=bins: own)
    codecs = {
        "msra": step("MSRAHeatmap", sigma=2),
        "dark": step("MSRAHeatmap", sigma=2, unbiased=True),
        "udp": step("UDPHeatmap", sigma=2),
        "udp_combined": step("UDPHeatmap", heatmap_type="combined"),
        "megvii": step("MegviiHeatmap", kernel_size=5),
    }
    for name, codec in codecs.items():
        task = "TopdownHeatmapSimpleHeadDecode", codec | {"input_size": SIZE, "heatmap_size": HEAT}
        yield name, boxed(box, "udp" in name, task=task, **giving(lambda _: peaks(12, *HEAT, 2)))
    for width in (2, 4):
        task = "DeepposeRegressionHeadDecode", step("RegressionLabel", input_size=SIZE)
        yield (
            f"regression_{width}",
            boxed(
                [-9, 30, 40, 80], task=task, **giving(lambda _, width=width: floats(rng.random((5, width))))
            ),
        )

    def people(tensor):
        return {"dets": boxes(tensor)["dets"], "keypoints": floats(rng.random((6, 5, 3)) * [32, 32, 1])}

    fit = [step("BottomupResize", input_size=(32, 32), pad_val=(114, 114, 114))]
    yield "rtmo", case("mmpose", fit, WIDE, task=("UNKNOWN", detector), outputs=people)


def real(folder, picture):
    """An export against its config, with the parameters that put back what the exporter lost."""
    before, _, after = json.loads((folder / "pipeline.json").read_text())["pipeline"]["tasks"]
    detail, dictionary = json.loads((folder / "detail.json").read_text()), folder / "dict_file.txt"
    text = dictionary.read_text() if dictionary.exists() else ""
    stage = Stage(before["transforms"], after["component"], after["params"], detail["codebase_config"], text)
    config, scope = Config.fromfile(detail["codebase"]["config"]), detail["codebase"]["codebase"]
    dataset = config.test_dataloader.dataset
    python = dataset.get("pipeline") or config.test_pipeline
    python = [
        own for own in python if not any(part in own.type for part in ("Pack", "Annotations", "ConvertBox"))
    ]
    parameters = {}
    for own in python:
        if own.type == "ResizeEdge":
            parameters = {
                "resize_backend": own.get("backend", "cv2"),
                "interpolation": own.get("interpolation", "bilinear"),
            }
        elif own.type.endswith("Resize") and (shape := detail["onnx_config"]["input_shape"]):
            own.update(scale=tuple(shape), keep_ratio=False)
        elif own.type == "mmdet.Resize":
            parameters = {"keep_ratio": own.keep_ratio}
    settings = config.model.get("data_preprocessor") or config.data_preprocessor
    normalization = {
        key: settings[key] for key in ("mean", "std", "bgr_to_rgb", "pad_size_divisor") if key in settings
    }
    normalization |= {"bgr_to_rgb": True} if settings.get("to_rgb") else {}

    def outputs(tensor):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.register_custom_ops_library(
            str(Path(mmdeploy.__file__).parent / "lib/libmmdeploy_onnxruntime_ops.so")
        )
        session = onnxruntime.InferenceSession(str(folder / "end2end.onnx"), options)
        names, arrays = (
            [port.name for port in session.get_outputs()],
            session.run(None, {"input": tensor[None]}),
        )
        # A hundred masks of the input's size would make the file huge.
        return {
            name: array[0, : 12 if "masks" in names else None]
            for name, array in zip(names, arrays, strict=True)
        }

    height, width = cv2.imread(str(picture)).shape[:2]
    box = [0.1 * width, 0.05 * height, 0.8 * width, height] if scope == "mmpose" else None
    return record(stage, scope, python, normalization, picture.read_bytes(), outputs, box, parameters)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exports", nargs="+", type=Path, default=[], help="folders that mmdeploy wrote")
    parser.add_argument("--pictures", nargs="+", type=Path, default=[])
    parser.add_argument("--output", type=Path, default=paths.ORACLES / "pipelines.npz")
    arguments = parser.parse_args()
    pairs = [(folder, picture) for folder in arguments.exports for picture in arguments.pictures]
    cases = {f"{folder.name}_{picture.stem}": real(folder, picture) for folder, picture in pairs}
    pipelines.save(arguments.output, cases or dict([*transforms(), *tasks()]))


if __name__ == "__main__":
    main()
