"""One node with its inputs and an oracle's outputs, kept in an .npz file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from harness import graphs
from harness.graphs import Array, Tensors


@dataclass(frozen=True)
class Recording:
    op: str
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = "mmdeploy"

    def feed(self) -> Tensors:
        return {f"input{index}": array for index, array in enumerate(self.inputs)}

    def expected(self) -> Tensors:
        return {f"output{index}": array for index, array in enumerate(self.outputs)}

    def model(self) -> onnx.ModelProto:
        outputs = {name: (array.dtype, array.ndim) for name, array in self.expected().items()}
        return graphs.one_node(self.op, self.feed(), outputs, domain=self.domain, **self.attributes)


def save(path: Path, recordings: Mapping[str, Recording]) -> None:
    nodes = {}
    arrays: Tensors = {}
    for name, case in recordings.items():
        nodes[name] = [case.op, list(case.feed()), list(case.expected()), case.attributes, case.domain]
        arrays |= {f"{name}.{port}": array for port, array in (case.feed() | case.expected()).items()}
    np.savez_compressed(path, allow_pickle=False, nodes=json.dumps(nodes), **arrays)


def load(path: Path) -> dict[str, Recording]:
    recordings = {}
    with np.load(path) as arrays:
        for name, (op, inputs, outputs, attributes, domain) in json.loads(str(arrays["nodes"])).items():
            tensors = ([arrays[f"{name}.{port}"] for port in ports] for ports in (inputs, outputs))
            recordings[name] = Recording(op, next(tensors), next(tensors), attributes, domain)
    return recordings
