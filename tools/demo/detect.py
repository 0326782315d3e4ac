"""The client: a picture in, word boxes out."""

import numpy as np
from PIL import Image

from demo import MODEL
from demo.boxes import Box, words_in
from harness.client import Client

# The network halves the picture four times.
SIDE_MULTIPLE = 16
# Larger pictures are shrunk, which brings a photo's text nearer to the 12 to 60 pixels of the training pages.
MAX_SIDE = 1280


def detect(client: Client, picture: Image.Image) -> list[Box]:
    small = picture.convert("RGB")
    small.thumbnail((MAX_SIDE, MAX_SIDE))
    planes = np.asarray(small, np.float32).transpose(2, 0, 1) / 127.5 - 1
    padding = [(0, 0), (0, -small.height % SIDE_MULTIPLE), (0, -small.width % SIDE_MULTIPLE)]
    output = client.infer(MODEL, {"input": np.pad(planes, padding, "edge")[None]})["output"]
    words = words_in(output[0, : small.height, : small.width])
    return [word.scaled(max(picture.size) / max(small.size)) for word in words]
