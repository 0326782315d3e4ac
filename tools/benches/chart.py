"""Draws docs/benchmarks.svg from the first table of docs/benchmarks.md: python -m benches.chart"""

import html
import itertools

from harness import paths

COLOURS = {"exact": "#c2410c", "fast": "#fb923c", "ORT": "#64748b", "OpenVINO": "#94a3b8"}
LEFT, WIDTH, BAR = 220, 330, 16


def first_table() -> dict[str, dict[str, str]]:
    lines = (paths.ROOT / "docs/benchmarks.md").read_text().splitlines()
    table = itertools.takewhile(bool, itertools.dropwhile(lambda line: not line.startswith("|"), lines))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows if row[1]}


def main() -> None:
    shapes, top = (
        ['<text x="10" y="22" font-weight="bold">Time on two threads, each model to its own scale</text>'],
        38,
    )
    for model, cells in first_table().items():
        times = {engine: float(cells[engine]) for engine in COLOURS if cells[engine]}
        shapes.append(f'<text x="{LEFT - 10}" y="{top + 12}" text-anchor="end">{html.escape(model)}</text>')
        for engine, time in times.items():
            length = WIDTH * time / max(times.values())
            size = f'width="{length:.0f}" height="{BAR - 2}"'
            shapes.append(f'<rect x="{LEFT}" y="{top}" {size} fill="{COLOURS[engine]}"/>')
            shapes.append(
                f'<text x="{LEFT + length + 6:.0f}" y="{top + 12}">{engine}, {cells[engine]} ms</text>'
            )
            top += BAR
        top += BAR
    font = 'font-family="sans-serif" font-size="12"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{top}" {font}>'
    background = '<rect width="100%" height="100%" fill="white"/>'
    (paths.ROOT / "docs/benchmarks.svg").write_text("\n".join([start, background, *shapes, "</svg>\n"]))


if __name__ == "__main__":
    main()
