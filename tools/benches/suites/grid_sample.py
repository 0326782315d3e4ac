"""grid_sampler beside mmdeploy's op, the standard GridSample and PyTorch."""

from dataclasses import replace

import numpy as np

from benches import engines
from benches.sampling import Trials, compare, pytorch, standard
from benches.timing import Settings
from harness.graphs import Array
from harness.sampling import Node, grid_sampler, pixel_centres, proposals, uniform


def flow(height: int, width: int, noise: float = 0) -> Array:
    """Motion that changes by up to 8 pixels across the image, and by `noise` from one pixel to the next."""
    centres = pixel_centres(height, width)
    moves = 4 * np.sin(6 * centres[..., ::-1] + 3 * centres) + uniform(-noise, noise, 1, height, width, 2)
    return 2 * (centres + moves / np.array([width, height], np.float32)) - 1


def pasting(boxes: int, height: int, width: int) -> Array:
    low, high = np.split(proposals(boxes, (height, width))[:, None, None, 1:], 2, axis=-1)
    pixels = pixel_centres(height, width) * np.array([width, height], np.float32)
    return 2 * (pixels - low) / (high - low) - 1


def peers(node: Node, threads: int) -> Trials:
    attributes = {
        "mode": ("bilinear", "nearest", "bicubic")[node.attributes["interpolation_mode"]],
        "padding_mode": ("zeros", "border", "reflection")[node.attributes["padding_mode"]],
    }
    spelled = replace(node, op="GridSample", attributes=attributes)
    if node.output_rank == 5:
        model = spelled.model(domain="", opset=20, mode="linear")
        return {"ORT": engines.onnxruntime(model, node.inputs, threads), "PyTorch": pytorch(node)}
    return {
        "mmdeploy": engines.mmdeploy(node.model(), node.inputs, threads),
        **standard(spelled.model(domain="", opset=16, fixed_shapes=True), node.inputs, threads),
        "PyTorch": pytorch(node),
    }


def run(settings: Settings) -> None:
    queries = 2 * pixel_centres(100, 167).reshape(-1, 1, 2) - 1 + uniform(-0.05, 0.05, 8, 16700, 4, 2)
    nodes = {
        "paste 20 masks into 800 x 1216": grid_sampler((20, 1, 28, 28), pasting(20, 800, 1216)),
        "attention encoder, 8 x 32 x 100 x 167": grid_sampler((8, 32, 100, 167), queries),
        "attention decoder, 300 queries": grid_sampler((8, 32, 100, 167), uniform(-1, 1, 8, 300, 4, 2)),
        "PointRend, 8192 points of 256 x 200 x 304": grid_sampler(
            (1, 256, 200, 304), uniform(-1, 1, 1, 8192, 1, 2)
        ),
        "warp 64 x 180 x 320": grid_sampler((1, 64, 180, 320), flow(180, 320), padding=1),
        "warp 3 x 720 x 1280": grid_sampler((1, 3, 720, 1280), flow(720, 1280)),
        "warp 3 x 720 x 1280, noisy": grid_sampler((1, 3, 720, 1280), flow(720, 1280, noise=2)),
        "warp 1 x 32 x 100": grid_sampler((1, 1, 32, 100), flow(32, 100), padding=1),
        "nearest, 64 x 180 x 320": grid_sampler((1, 64, 180, 320), flow(180, 320), mode=1),
        "bicubic, 3 x 360 x 640": grid_sampler((1, 3, 360, 640), flow(360, 640), mode=2, padding=2),
        "volume, 32 x 16 x 64 x 64": grid_sampler((1, 32, 16, 64, 64), uniform(-1, 1, 1, 16, 64, 64, 3)),
    }
    compare("grid_sampler", nodes, peers, settings.threads)
