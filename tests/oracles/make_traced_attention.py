"""Writes traced_attention.npz: small exports of mmcv's deformable attention, with inputs and mmcv's outputs.

Run it from the repository's root, as `.deps/oracles/bin/python -m tests.oracles.make_traced_attention`.
"""

from pathlib import Path

import numpy as np

from harness.traced_attention import Attention

LEVELS = [(4, 5), (3, 2), (1, 2)]


def cases():
    """Dynamic exports are asked for other sizes than they were traced with."""
    module = Attention(LEVELS, width=8, heads=2, points=3)
    traced = module.inputs(2, 7) | {"levels": np.array(LEVELS)}
    other = Attention([(2, 3), (5, 1), (3, 3)], width=8, heads=2, points=3)
    yield (
        "mmdeploy",
        module,
        module.export(traced, 11),
        other.inputs(3, 4) | {"levels": np.array(other.levels)},
    )
    yield "standard", module, module.export(module.inputs(2, 7), 16), module.inputs(3, 4)
    yield "boxes", module, module.export(module.inputs(2, 7, boxes=True), 20), module.inputs(1, 5, boxes=True)
    fixed = module.inputs(1, 7)
    yield "fixed", module, module.export(fixed, 16, dynamic=False), fixed
    yield "fixed_mmdeploy", module, module.export(fixed, 11, dynamic=False), fixed


if __name__ == "__main__":
    arrays = {}
    for case, module, model, inputs in cases():
        stored = inputs | {
            "model": np.frombuffer(model.SerializeToString(), np.uint8),
            "output": module.answer(inputs),
        }
        arrays |= {f"{case}/{name}": array for name, array in stored.items()}
    np.savez_compressed(Path(__file__).with_name("traced_attention.npz"), **arrays)
