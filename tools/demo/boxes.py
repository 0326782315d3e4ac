"""Word boxes, and the map that the detector learns to make of them.

As in DBNet, the map marks only the core of each word, so that neighbours stay apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

# A core is its word less this share of the shorter side, on every side.
MARGIN = 0.27


@dataclass(frozen=True)
class Box:
    """A rectangle around (x, y), turned clockwise by `angle` radians."""

    x: float
    y: float
    width: float
    height: float
    angle: float

    def corners(self) -> list[tuple[float, float]]:
        signs = ((-1, -1), (1, -1), (1, 1), (-1, 1))
        return [self.point(across * self.width / 2, down * self.height / 2) for across, down in signs]

    def point(self, across: float, down: float) -> tuple[float, float]:
        cos, sin = np.cos(self.angle), np.sin(self.angle)
        return float(self.x + across * cos - down * sin), float(self.y + across * sin + down * cos)

    def grown(self, share: float) -> "Box":
        extra = 2 * share * min(self.width, self.height)
        return replace(self, width=self.width + extra, height=self.height + extra)

    def scaled(self, factor: float) -> "Box":
        return Box(self.x * factor, self.y * factor, self.width * factor, self.height * factor, self.angle)


def coverage(boxes: Sequence[Box], size: tuple[int, int]) -> NDArray[np.uint8]:
    """How much of each pixel the boxes cover, from 0 to 255."""
    oversampling = 4
    image = Image.new("L", (size[0] * oversampling, size[1] * oversampling))
    for box in boxes:
        ImageDraw.Draw(image).polygon(box.scaled(oversampling).corners(), fill=255)
    return np.asarray(image.reduce(oversampling))


def core_map(words: Sequence[Box], size: tuple[int, int]) -> NDArray[np.uint8]:
    return coverage([word.grown(-MARGIN) for word in words], size)
