"""Small ONNX graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import helper, numpy_helper, parser

Array = NDArray[Any]
Tensors = dict[str, Array]
Dims = Sequence[int | str | None]


def value(name: str, dims: Dims | None, dtype: DTypeLike = np.float32) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)


def model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    constants: Mapping[str, Array] | None = None,
    opset: int = 11,
) -> onnx.ModelProto:
    initializers = [numpy_helper.from_array(array, name) for name, array in (constants or {}).items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def parse(text: str, opsets: str = '"" : 16', **constants: ArrayLike) -> onnx.ModelProto:
    """A model in ONNX's text form, from the main graph's inputs on."""
    parsed = parser.parse_model(f"<ir_version: 9, opset_import: [{opsets}]> graph {text}")
    arrays = (numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items())
    parsed.graph.initializer.extend(arrays)
    return parsed


def one_node(
    op: str,
    inputs: Tensors,
    outputs: Mapping[str, tuple[DTypeLike, int]],
    constants: Sequence[str] = (),
    domain: str = "mmdeploy",
    opset: int = 11,
    fixed_shapes: bool = False,
    **attributes: Any,
) -> onnx.ModelProto:
    """A node named "node". `inputs` are examples, in the node's order; `outputs` give a type and a rank."""
    node = helper.make_node(op, list(inputs), list(outputs), name="node", domain=domain)
    # Apart, because an attribute may be called "name".
    node.attribute.extend(
        helper.make_attribute(*own) for own in sorted(attributes.items()) if own[1] is not None
    )
    fed = [
        value(name, array.shape if fixed_shapes else [None] * array.ndim, array.dtype)
        for name, array in feed(inputs, constants).items()
    ]
    results = [value(name, [None] * rank, dtype) for name, (dtype, rank) in outputs.items()]
    return model([node], fed, results, {name: inputs[name] for name in constants}, opset)


def unary(
    op: str, dims: Dims | None, dtype: DTypeLike = np.float32, domain: str = "", opset: int = 13
) -> onnx.ModelProto:
    """y = op(x), both of this shape."""
    node = helper.make_node(op, ["x"], ["y"], domain=domain)
    return model([node], [value("x", dims, dtype)], [value("y", dims, dtype)], opset=opset)


def feed(inputs: Tensors, constants: Sequence[str] = ()) -> Tensors:
    """The inputs that a request must bring."""
    return {name: array for name, array in inputs.items() if name and name not in constants}
