"""Prints each figure with its verdict."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Report:
    failures: list[str] = field(default_factory=list)

    def progress(self, text: str) -> None:
        print(f"     {text}", file=sys.stderr, flush=True)

    def note(self, text: str) -> None:
        print(f"     {text}", flush=True)

    def check(self, text: str, holds: bool) -> None:
        print("ok  " if holds else "FAIL", text, flush=True)
        if not holds:
            self.failures.append(text)

    def outcomes(self, subject: str, outcomes: Counter[str], expected: Sequence[str]) -> None:
        faults = {outcome: count for outcome, count in outcomes.items() if outcome not in expected}
        counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in expected if outcomes[outcome])
        self.check(f"{subject}: {counts}", not faults)
        for fault, count in faults.items():
            self.check(f"{count} times, {fault}", False)

    def levels(self, subject: str, mebibytes: Sequence[float], allowed: float) -> None:
        """The first level is the one after warm-up."""
        first, highest = mebibytes[0], max(mebibytes)
        self.check(
            f"{subject}: {first:.1f} MiB after warm-up, {mebibytes[-1]:.1f} at the end, "
            f"and at most {highest / first - 1:.1%} above the first",
            highest <= first * (1 + allowed),
        )
