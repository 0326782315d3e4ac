"""Packs dist/ so that it unpacks into /opt/tritonserver.

usage: python -m release.tarball FOLDER
"""

import platform
import sys
import tarfile
import tomllib
from pathlib import Path

DIST = Path("dist")


def owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = "root"
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    return entry


def main(folder: Path) -> None:
    version = tomllib.loads(Path("Cargo.toml").read_text())["workspace"]["package"]["version"]
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(
        folder / f"triton-rustops-{version}-linux-{platform.machine()}.tar.gz", "w:gz"
    ) as tarball:
        # With no entries for folders, unpacking leaves the owner and mode of Triton's own alone.
        for file in sorted(filter(Path.is_file, DIST.rglob("*"))):
            tarball.add(file, file.relative_to(DIST), filter=owned_by_root)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
