"""The client: a file in, each word's four corners out."""

import numpy as np

from demo import PIPELINE
from harness.client import Client
from harness.graphs import Array


def detect(client: Client, file: bytes) -> Array:
    return client.infer(PIPELINE, {"image": np.array([[file]], dtype=object)})["quads"][0]
