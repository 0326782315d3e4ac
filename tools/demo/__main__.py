"""Serves model_repository/, sends the text detector a picture, and saves it with the words outlined."""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from demo import MODEL, REPOSITORY
from demo.boxes import Box
from demo.detect import detect
from demo.poster import poster
from harness.server import Server

OUTLINE = (0, 220, 130)


def outlined(picture: Image.Image, words: list[Box]) -> Image.Image:
    # Pillow's lines are jagged, so they are drawn larger and reduced.
    oversampling = 3
    lines = Image.new("L", (picture.width * oversampling, picture.height * oversampling))
    for word in words:
        corners = word.scaled(oversampling).corners()
        ImageDraw.Draw(lines).line(corners + corners[:2], 255, max(5, max(lines.size) // 600), "curve")
    result = picture.copy()
    result.paste(OUTLINE, mask=lines.reduce(oversampling))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="default: a poster drawn on the spot")
    parser.add_argument("--output", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()
    try:
        opened = Image.open(arguments.picture) if arguments.picture else poster().image
        picture = ImageOps.exif_transpose(opened).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the picture: {error}")

    with Server(REPOSITORY) as server:
        print(f"Triton is serving {MODEL} on 127.0.0.1:{server.ports['http']}.")
        words = detect(server.http, picture)
        nanoseconds = server.statistics(MODEL)["inference_stats"]["compute_infer"]["ns"]
    print(f"It found {len(words)} words in {nanoseconds / 1e6:.0f} ms.")
    outlined(picture, words).save(arguments.output, "PNG")
    print(f"They are outlined in {arguments.output}.")


if __name__ == "__main__":
    main()
