"""The picture that the demo sends when it is given none."""

from PIL import Image, ImageDraw, ImageOps

from demo.boxes import Box
from demo.pages import Colour, Page, Style

SIZE = (960, 480)
OVERSAMPLING = 3
INK, WHITE, CREAM, GOLD, RED = (30, 32, 44), (255, 255, 255), (250, 244, 228), (255, 200, 87), (190, 50, 60)
TICKET = Box(770, 150, 290, 190, 0.14)
BANNER = Box(735, 372, 360, 70, -0.21)


def scenery() -> Image.Image:
    sky = Image.linear_gradient("L").resize((SIZE[0] * OVERSAMPLING, SIZE[1] * OVERSAMPLING))
    image = ImageOps.colorize(sky, (18, 28, 68), (104, 62, 122))
    draw = ImageDraw.Draw(image)

    def disc(x: int, y: int, radius: int, colour: Colour) -> None:
        draw.circle((x * OVERSAMPLING, y * OVERSAMPLING), radius * OVERSAMPLING, colour)

    disc(555, 250, 46, GOLD)
    disc(150, 900, 540, (28, 58, 78))
    disc(760, 1010, 620, (20, 42, 60))
    for box, colour in ((TICKET, CREAM), (BANNER, RED)):
        draw.polygon(box.scaled(OVERSAMPLING).corners(), colour)
    return image.reduce(OVERSAMPLING)


def poster() -> Page:
    page = Page(scenery())
    page.write("Night Market", 270, 80, Style(58, WHITE, weight=0.02))
    page.write("Every Friday from June to October", 270, 150, Style(26, GOLD))
    for row, line in enumerate(
        (
            "Forty stalls along the old harbour wall,",
            "with street food, records, books and lanterns.",
            "Live music starts when the sun goes down.",
        )
    ):
        page.write(line, 270, 215 + 30 * row, Style(19, WHITE))
    page.write("Last ferry leaves at midnight", 230, 425, Style(24, CREAM, slant=0.2))
    page.write("Free entry before seven", BANNER.x, BANNER.y, Style(28, WHITE, degrees=-12, weight=0.015))
    page.write("ADMIT ONE", *TICKET.point(0, -52), Style(36, RED, degrees=8, weight=0.02))
    page.write("Pier Four, East Gate", *TICKET.point(0, 4), Style(22, INK, degrees=8))
    page.write("Ticket 204817", *TICKET.point(0, 52), Style(22, INK, degrees=8, typewriter=True))
    return page
