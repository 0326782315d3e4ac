"""Models, and requests whose outcome is known: an oracle's answer, or the words of a refusal."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx.helper import make_node

from harness import graphs, paths, recorded, sampling, sessions, small_network
from harness.deform_conv import CONSTANTS, Layer
from harness.faulty import TABLE, inflater, inflating, lookup
from harness.graphs import Tensors

BATCHED = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 1000 }\n"


@dataclass(frozen=True)
class Request:
    inputs: Tensors
    outcome: Tensors | str


@dataclass(frozen=True)
class Model:
    name: str
    graph: onnx.ModelProto
    requests: list[Request]
    config: str = ""
    # Its share of the traffic.
    weight: float = field(default=6, kw_only=True)


def deformable() -> Model:
    layer = Layer(16, 16, (8, 8))
    constants = {name: layer.tensors()[name] for name in CONSTANTS}
    requests = []
    for seed in range(48):
        shaped = replace(layer, size=(8 + seed % 4 * 5, 8 + seed % 3 * 7), images=1 + seed % 5 // 3)
        tensors = shaped.tensors(seed) | constants
        inputs = graphs.feed(tensors, CONSTANTS)
        requests.append(Request(inputs, sessions.run(layer.standard(tensors), inputs)))
    requests += [Request(good.inputs | {"mask": good.inputs["mask"][:, 1:]}, "mask") for good in requests[:6]]
    return Model("deformable", layer.exported(layer.tensors()), requests, BATCHED)


def network() -> Model:
    """The oracle is plain ONNX Runtime, on the standard form of the deformable layer."""
    standard = small_network.network()
    standard.opset_import[0].version = 19
    [node] = (node for node in standard.graph.node if node.domain)
    source, offset, mask, weight = node.input
    node.CopyFrom(make_node("DeformConv", [source, weight, offset, "", mask], node.output, pads=[1] * 4))
    images = [
        {
            small_network.INPUT: sampling.uniform(
                -1, 1 + seed / 100, 1, 3, 16 + seed % 6 * 8, 40 - seed % 2 * 9
            )
        }
        for seed in range(36)
    ]
    requests = [Request(image, sessions.run(standard, image)) for image in images]
    requests.append(Request({small_network.INPUT: sampling.features(1, 4, 8, 8)}, "unexpected shape"))
    return Model("network", small_network.network(), requests)


def table() -> Model:
    rng = np.random.default_rng(0)
    indices = [rng.integers(10, size=(rows, width)) for rows in (1, 2, 3) for width in (3, 2000)] * 2
    requests = [Request({"x": x}, {"y": TABLE[x]}) for x in indices]
    requests += [Request({"x": x + 10}, "out of data bounds") for x in indices[:3]]
    return Model("table", lookup(), requests, BATCHED)


def text() -> Model:
    words = [np.array([[b"\xff" * n + b".", b"", str(n).encode()]], object) for n in range(0, 3000, 111)]
    return Model(
        "text", graphs.unary("Identity", ["n", 3], object), [Request({"x": x}, {"y": x}) for x in words]
    )


def greedy() -> Model:
    requests = [Request(inflating(10**power), {"y": np.array([7], np.float32)}) for power in range(6)]
    requests.append(Request(inflating(1 << 45), "CPU models share a limit"))
    return Model("greedy", inflater(), requests, weight=1)


def panicky() -> Model:
    values = [sampling.uniform(0, top, 1, 50) for top in range(1, 20)]
    requests = [Request({"x": x}, {"y": 3 * x}) for x in values]
    requests.append(Request({"x": values[0] * np.nan}, "panicked"))
    config = BATCHED + f'model_operations {{ op_library_filename: "{paths.USER_OPS}" }}\n'
    return Model("panicky", graphs.unary("Triple", ["n", 50], domain="mmdeploy"), requests, config, weight=2)


def one_of_each_op() -> list[Model]:
    """Their answers were recorded from PyTorch, torchvision and mmcv."""
    cases = {
        node.op: (node.model(), Request(node.inputs, {"output": output}))
        for node, output in sampling.recorded_nodes()
    }
    for file in ("detection.npz", "tensor.npz"):
        for case in recorded.load(paths.ORACLES / file).values():
            if all(array.ndim for array in case.inputs):
                cases[case.op] = (case.model(), Request(case.feed(), case.expected()))
    return [Model(op, graph, [request], weight=0.5) for op, (graph, request) in cases.items()]


def models() -> list[Model]:
    return [deformable(), network(), table(), text(), greedy(), panicky(), *one_of_each_op()]
