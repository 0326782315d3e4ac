"""Standard sampling ops and traced deformable attention in Triton, with rewriting and without."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx

from benches.served import served, serving
from benches.timing import Settings, Table, best_ms
from harness import graphs
from harness.deform_conv import CONSTANTS, Layer
from harness.graphs import Tensors
from harness.repository import parameters
from harness.sampling import proposals, uniform
from harness.traced_attention import Attention

Case = tuple[str, onnx.ModelProto, Tensors]

# Of a 512 x 768 image.
LEVELS = [(64, 96), (32, 48), (16, 24), (8, 12)]


def attention() -> Iterator[Case]:
    """Deformable DETR's module, with its four linear layers."""
    module = Attention(LEVELS, width=256, heads=8, points=4)
    for label, queries in ("encoder", sum(height * width for height, width in LEVELS)), ("decoder", 300):
        for form, opset in ("grid_sampler", 11), ("GridSample", 16):
            yield (
                f"attention, {label}, {form}",
                module.export(module.inputs(1, 9), opset),
                module.inputs(1, queries),
            )


def standard(label: str, op: str, inputs: Tensors, **attributes: Any) -> Case:
    model = graphs.one_node(op, inputs, {"output": (np.float32, 4)}, domain="", opset=16, **attributes)
    return f"{op}, {label}", model, inputs


def standard_ops() -> Iterator[Case]:
    for layer in Layer(128, 128, (92, 160)), Layer(512, 512, (7, 7)):
        tensors = layer.tensors()
        yield (
            f"DeformConv, {layer.channels} x {layer.size}",
            layer.standard(tensors),
            graphs.feed(tensors, CONSTANTS),
        )
    for shape in (1, 3, 480, 640), (1, 128, 64, 64), (1, 3, 32, 100):
        rows, columns = np.meshgrid(
            *(np.linspace(-1, 1, side, dtype=np.float32) for side in shape[2:]), indexing="ij"
        )
        grid = np.stack([columns, rows], axis=-1)[None] + uniform(-0.02, 0.02, 1, *shape[2:], 2)
        yield standard(str(shape), "GridSample", {"x": uniform(-1, 1, *shape), "grid": grid})
    for count, bins in (300, 7), (5, 14):
        rois = proposals(count, (800, 1216))
        inputs = {
            "x": uniform(-1, 1, 1, 256, 50, 76),
            "rois": rois[:, 1:].copy(),
            "images": np.zeros(count, np.int64),
        }
        options: dict[str, Any] = {"output_height": bins, "output_width": bins, "spatial_scale": 1 / 16}
        yield standard(f"{count} RoIs, {bins} x {bins}", "RoiAlign", inputs, **options)


def run(settings: Settings) -> None:
    table = Table(f"Rewriting, {settings.threads} thread(s), ms", ["on", "off", "gain"])
    with serving(settings.threads) as server:
        for number, (label, model, inputs) in enumerate([*attention(), *standard_ops()]):
            names = {
                state: server.load(f"{state}{number}", model, parameters(rewriting=state))
                for state in ("on", "off")
            }
            times = best_ms({state: served(server, name, inputs) for state, name in names.items()})
            table.row(label, times | {"gain": times["off"] / times["on"]})
