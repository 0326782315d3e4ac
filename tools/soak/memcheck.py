"""A little of the stormy traffic, with the whole server under valgrind."""

import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from harness.server import Server
from soak.report import Report
from soak.traffic import OUTCOMES, Traffic

REQUESTS = 2000
OUR_LIBRARY = "libtriton_rustops.so"


def run(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "memcheck.xml"
        valgrind = ["valgrind", "--fair-sched=yes", "--num-callers=60", "--xml=yes", f"--xml-file={log}"]
        launcher = ["env", "RUST_BACKTRACE=0", *valgrind, "--show-leak-kinds=definite"]
        with Server(launcher=launcher, flags=["--exit-timeout-secs=60"]) as server:
            traffic = Traffic(server)
            # valgrind exits where a failed allocation would throw.
            traffic.models = [model for model in traffic.models if model.name != "greedy"]
            outcomes = traffic.stormy_round(REQUESTS, seed=0)
        errors = ElementTree.parse(log).findall("error")

    ours = [error for error in errors if is_ours(error)]
    report.check(f"{outcomes.total()} requests under valgrind", outcomes.keys() <= set(OUTCOMES))
    report.check(f"{len(ours)} reports pass through rustops, of {len(errors)}", not ours)
    for text, count in Counter(map(summary, ours)).items():
        report.note(f"{count} of {text}")


def is_ours(error: ElementTree.Element) -> bool:
    """valgrind takes the C library's checked memmove for memcpy, and so objects to overlapping moves."""
    is_memmove = error.findtext("kind") == "Overlap" and error.findtext("stack/frame/fn") == "__memcpy_chk"
    return not is_memmove and any(OUR_LIBRARY in (obj.text or "") for obj in error.iter("obj"))


def summary(error: ElementTree.Element) -> str:
    frames = [frame.findtext("fn") or Path(frame.findtext("obj", "")).name for frame in error.iter("frame")]
    return f"{error.findtext('kind')}: {' < '.join(frames[:12])}"
