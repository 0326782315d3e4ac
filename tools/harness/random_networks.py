"""Small networks whose layers are drawn at random, for the passes that fold and lay out convolutions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

from harness.networks import Network

WIDTH = 8
NEAREST: dict[str, Any] = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
}


def squeeze_and_excite(net: Network, y: str) -> str:
    gate = net.conv(net.op("GlobalAveragePool", y), WIDTH, kernel=1)
    return net.op("Mul", y, net.op("HardSigmoid", gate))


def silu(net: Network, y: str) -> str:
    return net.op("Mul", y, net.op("Sigmoid", y))


def split_block(net: Network, y: str) -> str:
    """As in YOLOv8: half of the channels go through a bottleneck, and all are joined."""
    kept, passed = (f"{part}{len(net.nodes)}" for part in ("kept", "passed"))
    net.nodes.append(onnx.helper.make_node("Split", [y], [kept, passed], axis=1))
    net.channels[passed] = WIDTH // 2
    inner = net.op("Add", silu(net, net.conv(passed, WIDTH // 2)), passed)
    return net.conv(net.op("Concat", kept, passed, inner, axis=1, channels=3 * WIDTH // 2), WIDTH, kernel=1)


def random_network(seed: int) -> onnx.ModelProto:
    """Layers of one size, whose maps and weights have any number of readers."""
    net, rng = Network(WIDTH), np.random.default_rng(seed)
    weight = net.random(WIDTH, WIDTH, 3, 3, scale=0.1)
    aliases = [weight, net.op("Identity", weight)]
    maps = ["x"]

    def earlier() -> str:
        return maps[max(0, len(maps) - rng.geometric(0.5))]

    layers: list[Callable[[str], str]] = [
        lambda y: net.conv(y, WIDTH, kernel=rng.choice([1, 3]).item(), group=rng.choice([1, 2, 8]).item()),
        lambda y: net.op("Conv", y, aliases[rng.integers(2)], pads=[1] * 4),
        lambda y: net.conv(net.op("Concat", y, earlier(), axis=1, channels=2 * WIDTH), WIDTH, kernel=1),
        lambda y: net.op("Add", y, earlier()),
        lambda y: net.op("Add", net.conv(y, WIDTH), earlier()),
        lambda y: net.op("Mul", net.op("Sigmoid", earlier()), y),
        lambda y: net.op("Mul", net.random(1, WIDTH, 1, 1), y, channels=WIDTH),
        lambda y: net.op(rng.choice(["Relu", "LeakyRelu", "Identity", "Softsign"]).item(), y),
        lambda y: net.op("Relu", net.batch_norm(y)),
        lambda y: net.up_conv(net.pool(y), WIDTH),
        lambda y: net.op("Resize", net.pool(y), "", "", net.op("Shape", earlier()), **NEAREST),
        partial(squeeze_and_excite, net),
        lambda y: net.op("Add", silu(net, net.conv(y, WIDTH, kernel=1)), earlier()),
        lambda y: silu(net, y),
        lambda y: split_block(net, y),
    ]
    for _ in range(14):
        maps.append(layers[rng.integers(len(layers))](earlier()))
    return net.model(sorted({maps[-1], *rng.choice(maps[1:], 2).tolist()}))
