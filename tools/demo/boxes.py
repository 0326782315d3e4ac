"""Word boxes, to and from the detector's map.

As in DBNet, the map marks only the core of each word, so that neighbours stay apart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

# A core is its word less this share of the shorter side, on every side.
MARGIN = 0.27
# Regions that are smaller, or less sure, are noise.
MIN_CORE_PIXELS = 10
MIN_SCORE = 0.7
ANGLES = np.radians(np.arange(-45, 45, 0.5))

Floats = NDArray[np.floating]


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


def words_in(probability: Floats) -> list[Box]:
    return [
        enclosing(pixels + 0.5).grown(MARGIN / (1 - 2 * MARGIN))
        for pixels in regions(probability > 0.5)
        if len(pixels) >= MIN_CORE_PIXELS and probability[pixels[:, 1], pixels[:, 0]].mean() >= MIN_SCORE
    ]


def regions(mask: NDArray[np.bool_]) -> Iterator[NDArray[np.integer]]:
    """The (x, y) of each connected region's pixels."""
    unvisited = {(x, y) for y, x in np.argwhere(mask).tolist()}
    while unvisited:
        region = [unvisited.pop()]
        for x, y in region:
            neighbours = unvisited & {(x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1)}
            unvisited -= neighbours
            region.extend(neighbours)
        yield np.array(region)


def enclosing(centres: Floats) -> Box:
    """The smallest box around the pixels with these centres."""

    def at(angle: float) -> Box:
        cos, sin = np.cos(angle), np.sin(angle)
        turned = np.array([[cos, sin], [-sin, cos]]) @ centres.T
        low, high = turned.min(axis=1), turned.max(axis=1)
        x, y = Box(0, 0, 0, 0, angle).point(*(low + high) / 2)
        width, height = high - low + 1
        return Box(x, y, width, height, angle)

    return min(map(at, ANGLES), key=lambda box: box.width * box.height)
