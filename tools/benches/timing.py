"""Times contenders side by side, and prints Markdown tables."""

import math
import platform
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROUNDS = 3
SECONDS_PER_ROUND = 0.15
SLOW_SECONDS = 0.5
PAUSE_SECONDS = 0.05
MODEL_ROUNDS = 4
# Long enough for the idle threads of a whole model's pool to stop spinning.
MODEL_PAUSE_SECONDS = 0.3
QUICK_MODEL_MS = 300
VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2"}

# Does the work once, and returns the seconds it took.
Trial = Callable[[], float]


@dataclass(frozen=True)
class Settings:
    threads: int
    dbnetpp: Path | None
    stock_backend: Path | None
    exports: Path | None
    zoo: Path | None
    models: Sequence[str]
    batches: Sequence[int]
    fast: bool
    inputs: int
    work_dirs: Path | None = None
    sdk_python: Path | None = None


def timed(work: Callable[[], object]) -> Trial:
    def trial() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return trial


def best_ms(
    trials: Mapping[str, Trial], rounds: int = ROUNDS, pause: float = PAUSE_SECONDS
) -> dict[str, float]:
    """Each contender's best time. They take turns, so that a noisy moment hits them all."""
    best = dict.fromkeys(trials, math.inf)
    for _ in range(rounds):
        for name, trial in trials.items():
            time.sleep(pause)  # The last contender's threads stop spinning.
            start, runs = time.perf_counter(), 0
            # The first few runs touch new memory, so only a very slow contender gets fewer than three.
            while time.perf_counter() - start < (SECONDS_PER_ROUND if runs >= 3 else SLOW_SECONDS):
                best[name] = min(best[name], trial() * 1e3)
                runs += 1
    return best


def best_model_ms(trials: Mapping[str, Trial]) -> dict[str, float]:
    """For whole models. A busy moment can spoil all of a quick one's rounds, so it gets more."""
    best = best_ms(trials, MODEL_ROUNDS, MODEL_PAUSE_SECONDS)
    if max(best.values()) < QUICK_MODEL_MS:
        more = best_ms(trials, 2 * MODEL_ROUNDS, MODEL_PAUSE_SECONDS)
        return {name: min(ms, more[name]) for name, ms in best.items()}
    return best


def machine() -> str:
    """The processor, and its widest vectors."""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    vectors = [name for flag, name in VECTORS.items() if flag in facts.get("flags", "").split()]
    return ", ".join([facts.get("model name", platform.machine()), *vectors[:1]])


class Table:
    """Prints each row as it comes."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        self.columns = columns
        print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}", flush=True)

    def row(self, label: str, figures: Mapping[str, float]) -> None:
        cells = (_rounded(figures[column]) if column in figures else "" for column in self.columns)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def _rounded(figure: float) -> str:
    return f"{figure:.0f}" if figure >= 100 else f"{figure:.3g}"
