"""A folder of exported models, each with a sample of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from harness.graphs import Array, Tensors

MODEL_FILES = ("end2end.onnx", "model.onnx")


@dataclass(frozen=True)
class Export:
    name: str
    model: Path
    # What the peers get: standard.onnx if there is one, else the model.
    for_peers: Path
    # Whether that file still has custom ops.
    has_custom_ops: bool
    # A batch of one.
    sample: Tensors
    has_free_batch: bool
    output_ranks: list[int]

    def batch(self, rows: int) -> Tensors:
        """Each row is the sample, rolled further along its last axis."""

        def stacked(array: Array) -> Array:
            steps = (row * array.shape[-1] // rows for row in range(rows))
            return np.concatenate([np.roll(array, step, axis=-1) for step in steps])

        return {name: stacked(array) for name, array in self.sample.items()}


def read_all(folder: Path | None, names: Sequence[str]) -> list[Export]:
    """With no names, every model in the folder. With no folder, none."""
    if not folder:
        return []
    folders = [folder / name for name in names] or sorted(filter(Path.is_dir, folder.iterdir()))
    if not folders:
        raise FileNotFoundError(f"{folder} holds no model's folder")
    return [read(own) for own in folders]


def read(folder: Path) -> Export:
    model = _first(folder, MODEL_FILES)
    for_peers = _first(folder, ["standard.onnx", model.name])
    graph = onnx.load(for_peers, load_external_data=False).graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in constants]
    sample = np.load(_first(folder, ["inputs.npz", "input.npy"]))
    return Export(
        name=folder.name,
        model=model,
        for_peers=for_peers,
        has_custom_ops=any(node.domain in ("mmdeploy", "mmcv") for node in graph.node),
        sample={inputs[0].name: sample} if isinstance(sample, np.ndarray) else dict(sample),
        has_free_batch=not any(port.type.tensor_type.shape.dim[0].dim_value for port in inputs),
        output_ranks=[len(port.type.tensor_type.shape.dim) for port in graph.output],
    )


def _first(folder: Path, names: Sequence[str]) -> Path:
    for name in names:
        if (folder / name).exists():
            return folder / name
    raise FileNotFoundError(f"{folder} has no {' or '.join(names)}")
