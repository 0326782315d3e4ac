"""Synthetic pages with known word boxes, in the two fonts that come with Pillow."""

import re
import string
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from demo.boxes import Box

Colour = tuple[int, ...]
PAGE_SIZE = 512
# Roughly as often as in English, so that ascenders and descenders are too.
LETTERS = list("eeeeeetttttaaaaoooiiiinnnnsssshhhrrrddllccuummwwffggyyppbbvkjxqz")
LUMA = (0.299, 0.587, 0.114)
MIN_CONTRAST = 55


@dataclass(frozen=True)
class Style:
    size: int
    colour: Colour
    degrees: float = 0
    weight: float = 0
    slant: float = 0
    stretch: float = 1
    typewriter: bool = False


@cache
def typeface(
    size: int, typewriter: bool
) -> tuple[ImageFont.ImageFont | ImageFont.FreeTypeFont, float, float]:
    """The font, and the top and bottom of its letters."""
    font = ImageFont.load_default_imagefont() if typewriter else ImageFont.load_default(size)
    _, top, _, bottom = font.getbbox("Hdg")
    return font, top, bottom


@dataclass
class Page:
    image: Image.Image
    words: list[Box] = field(default_factory=list)

    def write(self, text: str, x: float, y: float, style: Style) -> None:
        """One line, centred on (x, y)."""
        font, top, bottom = typeface(style.size, style.typewriter)
        length, height = font.getlength(text), bottom - top
        border = int(height)
        ink = Image.new("L", (int(length) + 2 * border, 3 * border))
        stroke = 0 if style.typewriter else style.weight * style.size
        ImageDraw.Draw(ink).text((border, border - top), text, 255, font, stroke_width=stroke)

        tall = style.size / height if style.typewriter else 1
        wide = tall * style.stretch
        line = Box(x, y, length * wide, height * tall, np.radians(style.degrees))
        corners = np.array(line.grown(0.5).corners())
        origin = np.floor(corners.min(axis=0)).astype(int)
        extent = np.ceil(corners.max(axis=0)).astype(int) - origin
        cos, sin = np.cos(line.angle), np.sin(line.angle)
        to_ink = np.array([[1 / wide, style.slant / tall], [0, 1 / tall]]) @ [[cos, sin], [-sin, cos]]
        shift = to_ink @ (origin - (x, y)) + (border + length / 2, border + height / 2)
        matrix = np.column_stack([to_ink, shift]).ravel().tolist()
        mask = ink.transform(tuple(extent), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
        self.image.paste(style.colour, tuple(origin), mask)

        for word in re.finditer(r"\S+", text):
            start, end = (font.getlength(text[:index]) * wide for index in word.span())
            centre = line.point((start + end - line.width) / 2, 0)
            self.words.append(Box(*centre, end - start, line.height, line.angle))


def random_page(seed: int) -> Page:
    """Paragraphs and lone lines, over clutter that is not text."""
    random = np.random.default_rng(seed)
    page = Page(random_background(random))
    taken = Image.new("1", page.image.size)
    for _ in range(24):
        add_paragraph(page, taken, random)
    blurred = page.image.filter(ImageFilter.GaussianBlur(float(random.choice([0, 0, 0.5, 0.9]))))
    noise = random.normal(0, random.choice([0, 0, 3, 8]), (PAGE_SIZE, PAGE_SIZE, 3))
    page.image = Image.fromarray((np.asarray(blurred) + noise).clip(0, 255).astype(np.uint8))
    return page


def random_colour(random: Generator) -> Colour:
    grey = [random.choice([0, 30, 235, 255])] * 3
    return tuple(int(level) for level in (grey if random.random() < 0.4 else random.integers(0, 256, 3)))


def random_background(random: Generator) -> Image.Image:
    levels = np.full((PAGE_SIZE, PAGE_SIZE, 3), random_colour(random), np.float32)
    for cells in (3, 12, 48, 160):
        if random.random() < 0.4:
            grain = Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8))
            smooth = np.asarray(grain.resize((PAGE_SIZE, PAGE_SIZE), Image.Resampling.BICUBIC), np.float32)
            levels += (smooth - 128) * random.uniform(0, 1.2) / cells**0.3
    image = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    for _ in range(random.integers(0, 30)):
        corner = random.uniform(-40, PAGE_SIZE, 2)
        bounds = [*corner, *(corner + np.exp(random.uniform(1.5, 5.7, 2)))]
        colour, width = random_colour(random), int(random.integers(1, 6))
        shape = (draw.ellipse, draw.rectangle)[random.integers(2)]
        match random.integers(4):
            case 0:
                draw.line(random.uniform(0, PAGE_SIZE, 4).tolist(), colour, width)
            case 1:
                shape(bounds, outline=colour, width=width)
            case 2:
                shape(bounds, fill=colour)
            case _:
                draw.polygon((corner + random.normal(0, 40, (3, 2))).ravel().tolist(), colour)
    return image


def random_word(random: Generator) -> str:
    alphabet = list(string.digits) if random.random() < 0.08 else LETTERS
    word = "".join(random.choice(alphabet, random.integers(2, 10)))
    cased = random.choice([word, word.capitalize(), word.upper()], p=[0.6, 0.22, 0.18])
    return str(cased + random.choice(["", ".", ","], p=[0.88, 0.06, 0.06]))


def add_paragraph(page: Page, taken: Image.Image, random: Generator) -> None:
    """Adds those lines that are on the page, clear of `taken` and legible."""
    x, y = random.uniform(30, PAGE_SIZE - 30, 2)
    behind, colour = np.asarray(page.image.convert("L"), np.float32), random_colour(random)
    if abs(np.dot(colour, LUMA) - behind[int(y), int(x)]) < MIN_CONTRAST:
        colour = (0, 0, 0) if behind[int(y), int(x)] > 128 else (255, 255, 255)
    style = Style(
        size=int(np.exp(random.uniform(np.log(12), np.log(60)))),
        colour=colour,
        degrees=random.choice([0, 4, 20]) * random.uniform(-1.5, 1.5),
        weight=random.choice([0, 0, 0.015, 0.035]),
        slant=random.choice([0, 0, 0, 0.22]),
        stretch=random.uniform(0.8, 1.3),
        typewriter=random.random() < 0.15,
    )
    font, top, bottom = typeface(style.size, style.typewriter)
    wide = style.stretch * (style.size / (bottom - top) if style.typewriter else 1)
    first, leading = Box(x, y, 0, 0, np.radians(style.degrees)), random.uniform(1.15, 1.7) * style.size
    lines = []
    for row in range(random.integers(1, 6)):
        text = " ".join(random_word(random) for _ in range(random.integers(1, 2 + 80 // style.size)))
        line = Box(*first.point(0, row * leading), font.getlength(text) * wide, style.size, first.angle)
        footprint = Image.new("1", taken.size)
        ImageDraw.Draw(footprint).polygon(line.grown(0.25).corners(), 1)
        corners = np.array(line.corners())
        if (
            corners.min() < 0
            or corners.max() > PAGE_SIZE
            or ImageChops.logical_and(footprint, taken).getbbox()
        ):
            continue
        faint = abs(behind[np.asarray(footprint, np.uint8) > 0] - np.dot(colour, LUMA)) < MIN_CONTRAST / 2
        if faint.mean() < 0.05:
            page.write(text, line.x, line.y, style)
            lines.append(footprint)
    for footprint in lines:
        taken.paste(1, mask=footprint)
