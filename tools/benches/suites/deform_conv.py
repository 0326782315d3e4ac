"""Deformable convolution beside every other implementation, and beside a plain convolution."""

import numpy as np

from benches import engines
from benches.timing import Settings, Table, best_ms
from harness.deform_conv import Layer

LAYERS = {
    "128 x 92 x 160": Layer(128, 128, (92, 160)),
    "256 x 46 x 80": Layer(256, 256, (46, 80)),
    "512 x 23 x 40": Layer(512, 512, (23, 40)),
    "128 x 184 x 320, stride 2": Layer(128, 128, (184, 320), stride=(2, 2)),
    "8 images of 256 x 14 x 14": Layer(256, 256, (14, 14), images=8),
    "512 x 5 x 7": Layer(512, 512, (5, 7)),
    "256 x 50 x 84, 32 groups": Layer(256, 256, (50, 84), groups=32),
    "256 x 50 x 84, depthwise": Layer(256, 256, (50, 84), groups=256),
    "64 x 90 x 160, 8 deform groups": Layer(64, 64, (90, 160), deform_groups=8),
}


def run(settings: Settings) -> None:
    threads = settings.threads
    columns = ["rustops", "rustops f16", "mmdeploy", "ORT DeformConv", "OpenVINO", "plain Conv"]
    table = Table(f"Deformable 3x3 convolution, {threads} thread(s), ms", columns)
    for label, layer in LAYERS.items():
        tensors = layer.tensors()
        halves = {name: array.astype(np.float16) for name, array in tensors.items()}
        trials = {
            "rustops": engines.op_library(layer.exported(tensors), tensors, threads),
            "rustops f16": engines.op_library(layer.exported(halves), halves, threads),
            "ORT DeformConv": engines.onnxruntime(layer.standard(tensors), tensors, threads),
            "OpenVINO": engines.openvino(layer.standard(tensors, fixed_shapes=True), tensors, threads),
            "plain Conv": engines.onnxruntime(layer.plain(tensors), tensors, threads),
        }
        # On other sizes mmdeploy's op reads past its buffers.
        if layer.channels // layer.groups % 8 == 0:
            trials["mmdeploy"] = engines.mmdeploy(layer.exported(tensors), tensors, threads)
        table.row(label, best_ms(trials))
