"""Good and bad pictures, mixed, through the demo's pipeline."""

import itertools
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from tritonclient.utils import InferenceServerException

from demo import PIPELINE, REPOSITORY
from demo.pages import random_page
from harness.client import PROTOCOLS, Client
from harness.graphs import Tensors
from harness.pipelines import encoded, request
from harness.server import Server
from soak.report import Report

CLIENTS = 4
READINGS = 8
ALLOWED_GROWTH = 0.05
KINDS = [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {})]
SIZES = [(131, 77), (97, 160), (64, 64), (200, 33), (7, 5)]

# A file, with the answer that it gets alone or the words of its refusal.
Sample = tuple[bytes, Tensors | str]


def samples(client: Client) -> list[Sample]:
    found: list[Sample] = [(b"", "empty"), (bytes(range(256)), "not a JPEG")]
    page = random_page(0).image
    for at, ((kind, options), size) in enumerate(itertools.product(KINDS, SIZES)):
        file = encoded(page.crop((9 * at, 7 * at, 9 * at + size[0], 7 * at + size[1])), kind, **options)
        found += [(file, client.infer(PIPELINE, request(file)))] * 3 + [
            (file[: len(file) * 2 // 3], f"the {kind} file is")
        ]
    return found


def outcome(client: Client, file: bytes, wanted: Tensors | str) -> str:
    try:
        answer = client.infer(PIPELINE, request(file))
    except InferenceServerException as refusal:
        return "refused" if isinstance(wanted, str) and wanted in refusal.message() else refusal.message()
    # A stacked run may round a score's last bit the other way.
    is_right = isinstance(wanted, dict) and all(
        answer[name].shape == own.shape and np.allclose(answer[name], own, rtol=0, atol=1e-6)
        for name, own in wanted.items()
    )
    return "right" if is_right else "a wrong answer"


def run(report: Report, requests: int) -> None:
    with Server(REPOSITORY) as server, ThreadPoolExecutor(CLIENTS) as pool:
        known = samples(server.http)

        def send(seed: int) -> Counter[str]:
            chosen = random.Random(seed).choices(known, k=requests // READINGS // CLIENTS)
            with closing((client := server.client(PROTOCOLS[seed % 2])).raw):
                return Counter(outcome(client, *sample) for sample in chosen)

        outcomes: Counter[str] = Counter()
        levels = []
        # The first half is the warm-up.
        for reading in range(2 * READINGS):
            outcomes += sum(pool.map(send, range(reading * CLIENTS, (reading + 1) * CLIENTS)), Counter())
            levels.append(server.settled_memory())
            report.progress(f"{outcomes.total()} pictures, {levels[-1]:.1f} MiB")
    report.outcomes("pictures", outcomes, ["right", "refused"])
    report.levels("pictures", levels[READINGS - 1 :], ALLOWED_GROWTH)
