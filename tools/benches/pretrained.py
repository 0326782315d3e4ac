"""Networks with real trained weights, from Hugging Face."""

import sys
import urllib.request
from pathlib import Path
from typing import Any

import onnx

from harness import graphs, paths
from harness.networks import Network


def download(model: str, file: str) -> Path:
    path = paths.DEPS / "pretrained" / model / file
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        urllib.request.urlretrieve(f"https://huggingface.co/{model}/resolve/main/{file}", partial)
        partial.rename(path)
    return path


def minilm() -> Path:
    return download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def resnet50() -> onnx.ModelProto:
    """microsoft/resnet-50, which is published without an ONNX form."""
    sys.path.append(str(paths.DEPS / "hub"))
    from safetensors.numpy import load_file

    weights, network = load_file(download("microsoft/resnet-50", "model.safetensors")), Network(3)

    def layer(x: str, name: str, stride: int = 1) -> str:
        weight = weights[f"{name}.convolution.weight"]
        settings: dict[str, Any] = {"pads": [weight.shape[2] // 2] * 4, "strides": [stride] * 2}
        terms = (
            weights[f"{name}.normalization.{key}"]
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        x = network.op("Conv", x, network.constant(weight), **settings)
        return network.op("BatchNormalization", x, *map(network.constant, terms))

    x = network.op("Relu", layer("x", "resnet.embedder.embedder", 2))
    x = network.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            name, stride = f"resnet.encoder.stages.{stage}.layers.{block}", 2 if stage and not block else 1
            y = network.op("Relu", layer(x, f"{name}.layer.0"))
            y = layer(network.op("Relu", layer(y, f"{name}.layer.1", stride)), f"{name}.layer.2")
            x = network.op("Relu", network.op("Add", y, x if block else layer(x, f"{name}.shortcut", stride)))
    x = network.op("Flatten", network.op("GlobalAveragePool", x))
    head = (network.constant(weights[f"classifier.1.{key}"]) for key in ("weight", "bias"))
    logits = graphs.value(network.op("Gemm", x, *head, transB=1), ["batch", 1000])
    return graphs.model(
        network.nodes, [graphs.value("x", ["batch", 3, 224, 224])], [logits], network.constants, 13
    )
