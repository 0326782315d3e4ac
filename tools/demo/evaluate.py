"""Measures the served detector on synthetic pages that it was not trained on.

usage: .deps/venv/bin/python -m demo.evaluate
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from demo import REPOSITORY
from demo.boxes import Box
from demo.detect import detect
from demo.pages import Page, random_page
from harness.client import Client
from harness.graphs import Array
from harness.pipelines import encoded
from harness.server import Server

UNSEEN_SEEDS = range(1_000_000, 1_000_200)
# ICDAR 2015's rule: one detection per word, with at least this intersection over union.
MIN_OVERLAP = 0.5


@dataclass
class Score:
    words: int = 0
    found: int = 0
    matched: int = 0

    @property
    def hmean(self) -> float:
        return 2 * self.matched / (self.words + self.found)


def overlap(word: Box, quad: ArrayLike) -> float:
    corners = np.array([word.corners(), quad])
    if np.any(corners.min(axis=1).max(axis=0) > corners.max(axis=1).min(axis=0)):
        return 0
    corners -= corners.min(axis=(0, 1))
    masks = [Image.new("1", tuple(corners.max(axis=(0, 1)).astype(int) + 1)) for _ in corners]
    for mask, polygon in zip(masks, corners, strict=True):
        ImageDraw.Draw(mask).polygon(polygon.ravel().tolist(), 1)
    inside = np.array(masks, np.uint8) > 0
    return float(inside.all(axis=0).sum() / inside.any(axis=0).sum())


def count_matches(words: Sequence[Box], found: Array) -> int:
    free = found.tolist()
    for word in words:
        if match := next((quad for quad in free if overlap(word, quad) >= MIN_OVERLAP), None):
            free.remove(match)
    return len(found) - len(free)


def score(client: Client, pages: Iterable[Page]) -> Score:
    total = Score()
    for page in pages:
        found = detect(client, encoded(page.image))
        total.words += len(page.words)
        total.found += len(found)
        total.matched += count_matches(page.words, found)
    return total


if __name__ == "__main__":
    with Server(REPOSITORY) as server:
        result = score(server.http, map(random_page, UNSEEN_SEEDS))
    print(
        f"{len(UNSEEN_SEEDS)} pages, {result.words} words: precision {result.matched / result.found:.3f},"
        f" recall {result.matched / result.words:.3f}, hmean {result.hmean:.3f}"
    )
