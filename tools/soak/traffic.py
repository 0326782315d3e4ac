"""Mixed traffic, with bad requests and cancellations, while models come, go and change their instances."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
from tritonclient.utils import InferenceServerException

from harness import repository
from harness.graphs import Tensors
from harness.server import Server
from soak import cancelling, workload
from soak.report import Report
from soak.workload import Model, Request

CLIENTS = ("grpc", "grpc", "grpc", "grpc", "http", "http")
ROUNDS, WARM_UP_ROUNDS = 10, 5
ALLOWED_GROWTH = 0.02
# What Triton says of a model that is between an unload and a load.
ABSENT = ("unknown model", "no available versions", "not at ready state", "is not ready")
OUTCOMES = ("right", "refused as expected", "refused while unloaded", "cancelled")


class Traffic:
    def __init__(self, server: Server) -> None:
        self.server, self.steady = server, workload.models()
        self.transient = [
            replace(model, name=f"transient_{model.name}", weight=3) for model in self.steady[:3]
        ]
        self.models = self.steady + self.transient
        self.changes: Counter[str] = Counter()
        cancelling.load(server)
        for model in self.models:
            server.load(model.name, model.graph, model.config)

    def calm_round(self, count: int, seed: int) -> Counter[str]:
        shares = (len(range(index, count, len(CLIENTS))) for index in range(len(CLIENTS)))
        rngs = (random.Random(f"{seed}.{index}") for index in range(len(CLIENTS)))
        with ThreadPoolExecutor(len(CLIENTS)) as pool:
            return sum(pool.map(self._send, CLIENTS, shares, rngs), Counter[str]())

    def stormy_round(self, count: int, seed: int) -> Counter[str]:
        """Each ends with the same instances, and after an unload, so that their memory can be compared."""
        done = threading.Event()
        with ThreadPoolExecutor(2) as pool:
            changing = pool.submit(self._change, done, random.Random(seed))
            cancelled = pool.submit(cancelling.keep_cancelling, self.server, done)
            try:
                outcomes = self.calm_round(count, seed)
            finally:
                done.set()
            changing.result()
            outcomes += cancelled.result()
        self.server.unload(cancelling.MODEL)
        cancelling.load(self.server)
        return outcomes

    def _send(self, protocol: str, count: int, rng: random.Random) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        with closing((client := self.server.client(protocol)).raw):
            for model in rng.choices(self.models, [model.weight for model in self.models], k=count):
                request = rng.choice(model.requests)
                try:
                    outcomes[judge_answer(model, request, client.infer(model.name, request.inputs))] += 1
                except InferenceServerException as refusal:
                    outcomes[judge_refusal(model, request, str(refusal))] += 1
        return outcomes

    def _change(self, done: threading.Event, rng: random.Random) -> None:
        with closing((client := self.server.client("grpc")).raw):

            def load(model: Model, graph: Any, instances: int) -> None:
                group = f"instance_group {{ count: {instances} kind: KIND_CPU }}"
                repository.add(self.server.repository, model.name, graph, model.config + group)
                client.raw.load_model(model.name)

            while not done.wait(0.05):
                change = rng.choice(["unloads", "reloads", "instance-count changes"])
                model = rng.choice(self.transient if change == "unloads" else self.steady[:4])
                if change == "unloads":
                    self.server.unload(model.name, client)
                load(model, model.graph if change == "reloads" else None, rng.randint(1, 4))
                self.changes[change] += 1
            for model in self.transient + self.steady[:4]:
                load(model, None, 2)


def judge_answer(model: Model, request: Request, answer: Tensors) -> str:
    if isinstance(request.outcome, str):
        return f"{model.name} answered a bad request"
    for name, expected in request.outcome.items():
        got = answer[name]
        is_right = (got.shape, got.dtype) == (expected.shape, expected.dtype) and (
            np.allclose(got, expected, 1e-4, 1e-4, equal_nan=True)
            if expected.dtype.kind == "f"
            else (got == expected).all()
        )
        if not is_right:
            return f"{model.name} gave a wrong {name}"
    return "right"


def judge_refusal(model: Model, request: Request, message: str) -> str:
    if isinstance(request.outcome, str) and request.outcome in message:
        return "refused as expected"
    if model.name.startswith("transient") and any(words in message for words in ABSENT):
        return "refused while unloaded"
    return f"{model.name} said: {message[:200]}"


def run(report: Report, requests: int, is_stormy: bool) -> None:
    """`requests` come after the warm-up."""
    # A backtrace for each panic would take most of the time.
    with Server(launcher=["env", "RUST_BACKTRACE=0"]) as server:
        traffic, outcomes, levels = Traffic(server), Counter[str](), []
        play = traffic.stormy_round if is_stormy else traffic.calm_round
        for index in range(WARM_UP_ROUNDS + ROUNDS):
            outcomes += play(-(-requests // ROUNDS), index)
            levels.append(server.settled_memory())
            report.progress(f"{outcomes.total()} requests, {levels[-1]:.1f} MiB")
        report.outcomes(f"{outcomes.total()} requests to {len(traffic.models)} models", outcomes, OUTCOMES)
        for change, count in traffic.changes.items():
            report.note(f"Meanwhile, {count} {change}")
        report.levels("Memory", levels[WARM_UP_ROUNDS - 1 :], ALLOWED_GROWTH)
