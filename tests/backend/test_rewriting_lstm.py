"""An LSTM on our CPU kernels gives ONNX Runtime's answer."""

import numpy as np
import pytest
from onnx import helper

from harness import graphs
from harness.networks import Network

STEPS, BATCH, WIDTH, HIDDEN = 9, 3, 11, 21


def run(packed_ops, direction="forward", given=("bias",), outputs=("all",), **attributes):
    net, count = Network(WIDTH), 1 + (direction == "bidirectional")
    optional = {
        "bias": net.random(count, 8 * HIDDEN),
        "lengths": net.constant(np.int32([9, 2, 5])),
        "h": net.random(count, BATCH, HIDDEN),
        "c": net.random(count, BATCH, HIDDEN),
        "peepholes": net.random(count, 3 * HIDDEN),
    }
    inputs = ["x", *(net.random(count, 4 * HIDDEN, depth, scale=0.3) for depth in (WIDTH, HIDDEN))]
    inputs += [value if name in given else "" for name, value in optional.items()]
    named = [name if name in outputs else "" for name in ("all", "last_h", "last_c")]
    node = helper.make_node("LSTM", inputs, named, direction=direction, hidden_size=HIDDEN, **attributes)
    results = [graphs.value(name, [None] * (4 if name == "all" else 3)) for name in outputs]
    model = graphs.model([node], [graphs.value("x", ["steps", "batch", WIDTH])], results, net.constants, 14)
    return packed_ops(model, {"x": np.random.default_rng(1).standard_normal((STEPS, BATCH, WIDTH), "f4")})


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("given", "outputs"),
    [((), ("all",)), (("bias", "h", "c"), ("all", "last_h", "last_c")), (("bias", "c"), ("last_c",))],
)
def test_a_plain_one_is_taken_over(packed_ops, direction, given, outputs):
    assert run(packed_ops, direction, given, outputs) == {"Linear": 1, "LstmSteps": 1}


@pytest.mark.parametrize(
    "options",
    [
        {"given": ["lengths"]},
        {"given": ["peepholes"]},
        {"clip": 0.5},
        {"input_forget": 1},
        {"activations": ["Sigmoid", "Relu", "Tanh"]},
    ],
)
def test_any_other_is_left(packed_ops, options):
    assert run(packed_ops, **options)["LSTM"] == 1
