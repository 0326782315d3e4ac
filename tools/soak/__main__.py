"""Runs the parts of the soak that are asked for, and fails if any figure is out of bounds."""

import argparse
import signal
import sys

from soak import cycles, impatient, memcheck, pictures, scaling, traffic
from soak.report import Report

PARTS = ("calm", "stormy", "impatient", "pictures", "cycles", "scaling", "valgrind")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--requests", type=int, default=100_000, help="after the warm-up")
    parser.add_argument("--cycles", type=int, default=500, help="of each kind")
    parser.add_argument("--minutes", type=int, default=30, help="after which the run fails")
    options, report = parser.parse_args(), Report()

    signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"not finished after {options.minutes} minutes"))
    signal.alarm(60 * options.minutes)
    for part in ("calm", "stormy"):
        if part in options.parts:
            traffic.run(report, options.requests, is_stormy=part == "stormy")
    if "impatient" in options.parts:
        impatient.run(report, options.requests)
    if "pictures" in options.parts:
        pictures.run(report, options.requests // 10)
    if "cycles" in options.parts:
        cycles.run(report, options.cycles)
    if "scaling" in options.parts:
        scaling.run(report)
    if "valgrind" in options.parts:
        memcheck.run(report)
    return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
