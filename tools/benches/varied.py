"""Many different inputs of one shape, drawn from one sample."""

import numpy as np
from PIL import Image

from harness.graphs import Array, Tensors

TOKENS, MASK = "input_ids", "attention_mask"


def varied(sample: Tensors, seed: int) -> Tensors:
    rng = np.random.default_rng(seed)
    if TOKENS in sample:
        return sample | _text(sample[TOKENS], rng)
    return {name: _picture(array, rng) for name, array in sample.items()}


def _text(tokens: Array, rng: np.random.Generator) -> Tensors:
    """Some of the tokens are replaced, and the text ends anywhere."""
    is_replaced = rng.random(tokens.shape) < rng.random()
    length = rng.integers(2, tokens.shape[1], endpoint=True)
    return {
        TOKENS: np.where(
            is_replaced, rng.integers(tokens.max(), size=tokens.shape, dtype=tokens.dtype), tokens
        ),
        MASK: (np.arange(tokens.shape[1])[None] < length).astype(tokens.dtype),
    }


def _picture(batch: Array, rng: np.random.Generator) -> Array:
    """A crop, perhaps turned and mirrored, with other colours and contrast, and some noise."""
    planes = np.rot90(batch[0], int(rng.integers(4)), axes=(1, 2))[..., :: rng.choice([-1, 1])]
    share = rng.uniform(0.1, 1)
    corner = rng.uniform(0, 1 - share, 2)
    box = np.concatenate([corner, corner + share]) * np.tile(planes.shape[:0:-1], 2)
    crops = [
        np.asarray(Image.fromarray(plane.astype(np.float32)).resize(batch.shape[:1:-1], box=tuple(box)))
        for plane in rng.permutation(planes)
    ]
    noise = rng.normal(rng.uniform(-0.3, 0.3), rng.uniform(0, 0.2), batch.shape) * batch.std()
    return np.asarray(np.stack(crops) * rng.uniform(0.5, 1.5) + noise, batch.dtype)
