"""The head that mmdeploy gives DETR models, with its mistake."""

from typing import Any

import numpy as np
import onnx

from harness import graphs
from harness.graphs import Array, Tensors

QUERIES, CLASSES, KEPT = 7, 3, 4
TRACED = """sizes = Shape(scores)  pictures = Gather(sizes, zero)  numbers = Range(zero, pictures, one)
    starts = Mul(numbers, stride)  offsets = Reshape(starts, column)"""
CAPPED = """both = Shape(all)  size = Gather(both, one)  fits = Less(most, size)
    least = Where(fits, most, size)  kept = Reshape(least, flat)"""


def head(stride: int = KEPT, folded_for: int = 0) -> onnx.ModelProto:
    """As traced for ORT. With `folded_for`, the batch is fixed at that, and the sizes are constants."""
    batch = folded_for or "batch"
    sizes: dict[str, Any] = {"zero": 0, "one": 1, "stride": stride, "column": [-1, 1], "most": KEPT}
    if folded_for:
        sizes = {"offsets": np.arange(folded_for)[:, None].repeat(KEPT, 1) * stride, "kept": [KEPT]}
    return graphs.parse(
        f"""(float[{batch},{QUERIES},{CLASSES}] scores, float[{batch},{QUERIES},4] boxes)
            => (float[{batch},{KEPT},4] dets) {{
            {"" if folded_for else TRACED}
            all = Flatten(scores)  {"" if folded_for else CAPPED}
            best, places = TopK<axis=1>(all, kept)
            quotients = Div(places, classes)  queries = Cast<to=7>(quotients)
            shifted = Add(queries, offsets)  rows = Reshape(shifted, flat)
            table = Reshape(boxes, fours)  picked = Gather(table, rows)  dets = Reshape(picked, result) }}""",
        '"" : 11',
        classes=CLASSES,
        flat=[-1],
        fours=[-1, 4],
        result=[-1, KEPT, 4],
        **sizes,
    )


def inputs(pictures: int) -> Tensors:
    rng = np.random.default_rng(0)
    return {
        "scores": rng.random((pictures, QUERIES, CLASSES), np.float32),
        "boxes": rng.random((pictures, QUERIES, 4), np.float32),
    }


def expected(given: Tensors) -> Array:
    """The boxes of each picture's best scores."""
    best = np.argsort(-given["scores"].reshape(-1, QUERIES * CLASSES))[:, :KEPT]
    return np.take_along_axis(given["boxes"], best[..., None] // CLASSES, axis=1)
