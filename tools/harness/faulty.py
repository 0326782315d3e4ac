"""Small graphs that a request can make fail, or make large."""

import numpy as np
import onnx
from onnx.helper import make_node

from harness import graphs
from harness.graphs import value

TABLE = np.arange(10, 20, dtype=np.float32)


def lookup() -> onnx.ModelProto:
    """y = TABLE[x], which fails on an index out of range."""
    node = make_node("Gather", ["table", "x"], ["y"])
    return graphs.model(
        [node], [value("x", ["n", "m"], np.int64)], [value("y", ["n", "m"])], {"table": TABLE}
    )


def inflater(returns_all: bool = False) -> onnx.ModelProto:
    """Repeats x `size` times, and returns all of that or only its largest value."""
    nodes = [
        make_node("Expand", ["x", "size"], ["y" if returns_all else "large"]),
        *([] if returns_all else [make_node("ReduceMax", ["large"], ["y"])]),
    ]
    return graphs.model(nodes, [value("x", [1]), value("size", [1], np.int64)], [value("y", [None])])


def inflating(count: int) -> graphs.Tensors:
    return {"x": np.array([7], np.float32), "size": np.array([count])}


def looper() -> onnx.ModelProto:
    """Takes the sine of 1, `steps` times over."""
    body = graphs.model(
        [make_node("Identity", ["go"], ["again"]), make_node("Sin", ["carried"], ["next"])],
        [value("step", [], np.int64), value("go", [], bool), value("carried", [1])],
        [value("again", [], bool), value("next", [1])],
    ).graph
    loop = make_node("Loop", ["steps", "", "start"], ["y"], body=body)
    return graphs.model(
        [loop], [value("steps", [1], np.int64)], [value("y", [1])], {"start": np.array([1], np.float32)}
    )
