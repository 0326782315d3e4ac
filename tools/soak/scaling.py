"""Time and memory at a job's usual size and at ten times that, each in a new server under a memory cap."""

import time
from collections.abc import Callable

import numpy as np
import onnx

from harness import graphs, sampling, small_network
from harness.deform_conv import CONSTANTS, Layer
from harness.detections import Scene, batched_attributes
from harness.graphs import Tensors
from harness.repository import parameters
from harness.server import Server
from soak.report import Report

Job = tuple[onnx.ModelProto, Tensors]

CAP_MIB = 6144
# A square would give 100 from the usual size to ten times that, and 4 from five times to ten.
ALLOWED_FROM_1, ALLOWED_FROM_5 = 15, 2.6
CONFIG = "instance_group { count: 1 kind: KIND_CPU }" + parameters(batching="off")


def grown(height: int, width: int, area: int) -> tuple[int, int]:
    return round(height * area**0.5), round(width * area**0.5)


def network(area: int, images: int) -> Job:
    image = sampling.features(images, 3, *grown(736, 1280, area))
    return small_network.network(), {small_network.INPUT: image}


def deformable(area: int) -> Job:
    layer = Layer(128, 128, grown(92, 160, area))
    tensors = layer.tensors()
    return layer.exported(tensors), graphs.feed(tensors, CONSTANTS)


def pooling(boxes: int, area: int) -> Job:
    rois = sampling.proposals(1000 * boxes, grown(800, 1344, area))
    node = sampling.pyramid(rois, (1, 256, *grown(200, 336, area)), 7, sampling_ratio=0)
    return node.model(), node.inputs


def attention(area: int) -> Job:
    node = sampling.deform_attention([grown(100 >> level, 168 >> level, area) for level in range(4)], (8, 32))
    return node.model(), node.inputs


def suppression(boxes: int, images: int, rotated: bool = False) -> Job:
    scene = Scene(5000 * boxes, 80, 50 * boxes, images)
    found, scores = scene.draw() if rotated else scene.upright()
    inputs = {"boxes": found[:, :, None], "scores": scores}
    outputs = {"dets": (np.float32, 3), "labels": (np.int32, 2)}
    attributes = batched_attributes(80, 0.05, 0.5, 5000 * boxes, 100)
    op = "TRTBatchedRotatedNMS" if rotated else "TRTBatchedNMS"
    return graphs.one_node(op, inputs, outputs, **attributes), inputs


JOBS: dict[str, Callable[[int], Job]] = {
    "A DCN network at 736 x 1280, by area": lambda times: network(times, 1),
    "The network, by batch": lambda times: network(1, times),
    "Deformable convolution, 128 x 92 x 160, by area": deformable,
    "Deformable attention, 22,000 queries, by area": attention,
    "RoIAlign of 1,000 boxes on 800 x 1344, by boxes": lambda times: pooling(times, 1),
    "RoIAlign, by area": lambda times: pooling(1, times),
    "NMS of 5,000 boxes in 80 classes, by boxes": lambda times: suppression(times, 1),
    "NMS, by batch": lambda times: suppression(1, times),
    "Rotated NMS, by boxes": lambda times: suppression(times, 1, rotated=True),
}


def measure(job: Job) -> tuple[float, float]:
    """The best time of the run itself, in ms, and the most that the requests added to the server, in MiB."""
    model, inputs = job
    with Server() as server:
        server.cap_memory(CAP_MIB)
        server.load("job", model, CONFIG)
        before, totals, deadline = server.status("VmRSS"), [0], time.monotonic() + 2
        while len(totals) <= 3 or time.monotonic() < deadline:
            server.http.infer("job", inputs)
            totals.append(server.statistics("job")["inference_stats"]["compute_infer"]["ns"])
        return float(np.diff(totals).min()) / 1e6, (server.status("VmHWM") - before) / 1024


def run(report: Report) -> None:
    for title, job in JOBS.items():
        times, memory = zip(*(measure(job(size)) for size in (1, 5, 10)), strict=True)
        # The usual size may fit in cache, where no larger one does.
        is_linear = times[2] <= max(times[0] * ALLOWED_FROM_1, times[1] * ALLOWED_FROM_5)
        report.check(
            f"{title}, at 1, 5 and 10 times: {', '.join(f'{ms:.3g}' for ms in times)} ms; "
            f"{', '.join(f'{mebibytes:.0f}' for mebibytes in memory)} MiB",
            is_linear and memory[2] <= memory[0] * ALLOWED_FROM_1,
        )
