"""Serves model_repository/, sends the word finder a picture, and saves it with the words outlined."""

import argparse
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from demo import PIPELINE, REPOSITORY
from demo.detect import detect
from demo.poster import poster
from harness.graphs import Array
from harness.pipelines import encoded
from harness.server import Server

OUTLINE = (0, 220, 130)


def outlined(picture: Image.Image, words: Array) -> Image.Image:
    # Pillow's lines are jagged, so they are drawn larger and reduced.
    oversampling = 3
    lines = Image.new("L", (picture.width * oversampling, picture.height * oversampling))
    for word in words:
        corners = [(x, y) for x, y in (word * oversampling).tolist()]
        ImageDraw.Draw(lines).line(corners + corners[:2], 255, max(5, max(lines.size) // 600), "curve")
    result = picture.convert("RGB")
    result.paste(OUTLINE, mask=lines.reduce(oversampling))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="default: a poster drawn on the spot")
    parser.add_argument("--output", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()
    try:
        picture = ImageOps.exif_transpose(
            Image.open(arguments.picture) if arguments.picture else poster().image
        )
        file = arguments.picture.read_bytes() if arguments.picture else encoded(picture)
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the picture: {error}")

    with Server(REPOSITORY) as server:
        print(f"Triton is serving {PIPELINE} on 127.0.0.1:{server.ports['http']}.")
        words = detect(server.http, file)
        nanoseconds = server.statistics(PIPELINE)["inference_stats"]["compute_infer"]["ns"]
    print(f"It found {len(words)} words in {nanoseconds / 1e6:.0f} ms.")
    outlined(picture, words).save(arguments.output, "PNG")
    print(f"They are outlined in {arguments.output}.")


if __name__ == "__main__":
    main()
