"""Folders like mmdeploy's, with networks that make a pipeline's steps visible, and pictures to send them."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper
from PIL import Image

from harness import graphs
from harness.graphs import Array, Tensors

Json = Mapping[str, Any]
LOAD = {"type": "LoadImageFromFile"}
# Its scores are the network's outputs, in order.
PASS_THROUGH = "MultiLabelLinearClsHead"


@dataclass(frozen=True)
class Stage:
    """What one of mmdeploy's folders says."""

    transforms: Sequence[Json] = (LOAD,)
    component: str = PASS_THROUGH
    params: Json = field(default_factory=dict)
    codebase_config: Json = field(default_factory=dict)
    dictionary: str = ""

    def write(self, folder: Path, network: onnx.ModelProto) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        tasks = [
            {"module": "Transform", "transforms": self.transforms},
            {"module": "Net", "is_batched": True},
            {"component": self.component, "params": self.params},
        ]
        (folder / "pipeline.json").write_text(json.dumps({"pipeline": {"tasks": tasks}}))
        (folder / "detail.json").write_text(json.dumps({"codebase_config": self.codebase_config}))
        if self.dictionary:
            (folder / "dict_file.txt").write_text(self.dictionary, encoding="utf-8")
        onnx.save(network, folder / "end2end.onnx")
        return folder


def echo(dtype: type = np.float32) -> onnx.ModelProto:
    """Gives its input, flattened."""
    node = helper.make_node("Flatten", ["input"], ["output"])
    ports = (
        graphs.value("input", ["batch", "c", "h", "w"], dtype),
        graphs.value("output", ["batch", "n"], dtype),
    )
    return graphs.model([node], ports[:1], ports[1:])


def answering(outputs: Tensors) -> onnx.ModelProto:
    """Gives these outputs, which have no batch axis, whatever picture it is shown."""
    nodes = [helper.make_node("Identity", [f"{name}_value"], [name]) for name in outputs]
    ports = [graphs.value(name, [1, *array.shape], array.dtype) for name, array in outputs.items()]
    constants = {f"{name}_value": array[None] for name, array in outputs.items()}
    return graphs.model(nodes, [graphs.value("input", [1, "c", "h", "w"])], ports, constants)


def request(*files: bytes, **others: Any) -> Tensors:
    images = np.array([[file] for file in files], dtype=object)
    return {"image": images} | {name: np.asarray(values, np.float32) for name, values in others.items()}


def encoded(picture: Array | Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(file, kind, **options)
    return file.getvalue()


def scenery(width: int, height: int, seed: int = 0) -> Array:
    """RGB, with both smooth parts and edges."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 6, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.Resampling.BICUBIC))
    for x, y in rng.random((6, 2)) * [width, height]:
        pixels[int(y) : int(y + height / 5) + 1, int(x) : int(x + width / 7) + 1] = rng.integers(0, 256, 3)
    return pixels


def decode_mask(text: bytes, height: int, width: int) -> Array:
    """From COCO's compressed run lengths."""
    runs: list[int] = []
    value = shift = 0
    for code in (byte - 48 for byte in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if code < 32:
            runs.append(value - (code >> 4 << shift) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height).T


@dataclass(frozen=True)
class Case:
    """What OpenMMLab's Python makes of a picture: the input, and from given outputs, the findings."""

    stage: Stage
    file: bytes
    input: Array
    parameters: Json = field(default_factory=dict)
    arguments: Json = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    expected: Tensors = field(default_factory=dict)


def save(path: Path, cases: Mapping[str, Case]) -> None:
    arrays: Tensors = {}
    for name, case in cases.items():
        arrays |= {f"{name}/file": np.frombuffer(case.file, np.uint8), f"{name}/input": case.input}
        arrays |= {f"{name}/outputs/{key}": array for key, array in case.outputs.items()}
        arrays |= {f"{name}/expected/{key}": array for key, array in case.expected.items()}
    index = {name: [asdict(case.stage), case.parameters, case.arguments] for name, case in cases.items()}
    np.savez_compressed(path, index=json.dumps(index), **arrays)  # type: ignore[arg-type]


def load(path: Path) -> dict[str, Case]:
    with np.load(path) as arrays:

        def under(prefix: str) -> Tensors:
            return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}

        return {
            name: Case(
                Stage(**stage),
                arrays[f"{name}/file"].tobytes(),
                arrays[f"{name}/input"],
                parameters,
                arguments,
                under(f"{name}/outputs/"),
                under(f"{name}/expected/"),
            )
            for name, (stage, parameters, arguments) in json.loads(str(arrays["index"])).items()
        }
