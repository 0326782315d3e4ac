"""Gathers the licences of all that dist/ bundles.

usage: python -m release.licenses FOLDER
"""

import json
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

LICENSE_FILES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")


def cargo(*arguments: str) -> str:
    return subprocess.run(
        ["cargo", *arguments, "--locked"], check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def linked_crates() -> list[dict[str, Any]]:
    tree = cargo(
        "tree", "--workspace", "--exclude=rustops-fuzz", "--edges=normal,no-proc-macro", "--prefix=none"
    )
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    crates = json.loads(cargo("metadata", "--format-version=1", "--filter-platform=host-tuple"))["packages"]
    return [
        crate for crate in crates if crate["source"] and (crate["name"], f"v{crate['version']}") in linked
    ]


def notice(crate: dict[str, Any]) -> str:
    heading = [
        f"{crate['name']} {crate['version']}: {crate['license']}",
        *crate["authors"],
        crate["repository"],
    ]
    files = sorted(Path(crate["manifest_path"]).parent.iterdir())
    texts = [
        file.read_text() for file in files if file.is_file() and file.name.upper().startswith(LICENSE_FILES)
    ]
    return "\n\n".join(["\n".join(["=" * 80, *filter(None, heading)]), *texts]) + "\n"


def main(folder: Path) -> None:
    (folder / "onnxruntime").mkdir(parents=True, exist_ok=True)
    shutil.copyfile("LICENSE", folder / "LICENSE")
    (folder / "crates.txt").write_text("\n".join(map(notice, linked_crates())))
    for name in ("LICENSE", "ThirdPartyNotices.txt"):
        source = distribution("onnxruntime").locate_file(f"onnxruntime/{name}")
        shutil.copyfile(str(source), folder / "onnxruntime" / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
