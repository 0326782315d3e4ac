"""Clients of `rustops serve` that leave at any moment of a request, from its first byte to its answer."""

import queue
import random
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from tritonclient import http
from tritonclient.utils import InferenceServerException

from harness.client import PROTOCOLS, TIMEOUT_SECONDS, Client, tensors_of
from harness.graphs import Tensors
from harness.server import Server
from harness.shielded import Shielded
from soak import workload
from soak.report import Report
from soak.traffic import judge_answer, judge_refusal
from soak.workload import Model

CLIENTS = 6
SHARE_LEFT = 0.34
LEFT = ("timed out", "cancelled", "cancelled in a stream", "hung up on")
OUTCOMES = ("right", "refused as expected", *LEFT)


class Left(Exception):
    """The client left before it had an answer. The argument is one of LEFT."""


class Impatient:
    """One client. Each way of asking returns the answer if it comes within `patience` seconds."""

    def __init__(self, server: Server, rng: random.Random) -> None:
        self.server, self.rng = server, rng
        self.clients = {protocol: server.client(protocol) for protocol in PROTOCOLS}
        self.grpc = self.clients["grpc"]
        # The most patience, in latencies.
        self.reach = 1.0

    def send(self, models: list[Model], count: int) -> Counter[str]:
        outcomes: Counter[str] = Counter()
        latencies: dict[str, float] = {}
        with closing(self.grpc.raw), closing(self.clients["http"].raw):
            for model in self.rng.choices(models, [model.weight for model in models], k=count):
                request, started = self.rng.choice(model.requests), time.perf_counter()
                is_due = sum(outcomes[way] for way in LEFT) < SHARE_LEFT * outcomes.total()
                try:
                    if is_due and model.name in latencies:
                        answer = self.hurry(model.name, request.inputs, latencies[model.name])
                    else:
                        answer = self.clients[self.rng.choice(PROTOCOLS)].infer(model.name, request.inputs)
                        latencies[model.name] = time.perf_counter() - started
                    outcomes[judge_answer(model, request, answer)] += 1
                except InferenceServerException as refusal:
                    outcomes[judge_refusal(model, request, str(refusal))] += 1
                except Left as left:
                    outcomes[str(left)] += 1
        return outcomes

    def hurry(self, model: str, inputs: Tensors, latency: float) -> Tensors:
        """Patience settles where half of the answers come in time, so it runs out on both sides of them."""
        ways = [*[self.with_deadline, self.cancelling] * 4, self.streaming, self.streaming, self.hanging_up]
        self.reach *= 1.02
        answer = self.rng.choice(ways)(model, inputs, self.rng.uniform(0, self.reach) * latency)
        self.reach /= 1.02**2
        return answer

    def with_deadline(self, model: str, inputs: Tensors, patience: float) -> Tensors:
        try:
            return self.grpc.infer(model, inputs, client_timeout=patience)
        except InferenceServerException as refusal:
            raise Left("timed out") if "DEADLINE_EXCEEDED" in refusal.status() else refusal from None

    def cancelling(self, model: str, inputs: Tensors, patience: float) -> Tensors:
        ended: queue.Queue[Any] = queue.Queue()
        call = self.grpc.raw.async_infer(model, self.grpc.inputs(inputs), _into(ended))
        time.sleep(patience)
        call.cancel()
        return _first_of(ended, "cancelled")

    def streaming(self, model: str, inputs: Tensors, patience: float) -> Tensors:
        ended: queue.Queue[Any] = queue.Queue()
        self.grpc.raw.start_stream(_into(ended))
        self.grpc.raw.async_stream_infer(model, self.grpc.inputs(inputs))
        time.sleep(patience)
        self.grpc.raw.stop_stream(cancel_requests=True)
        return _first_of(ended, "cancelled in a stream")

    def hanging_up(self, model: str, inputs: Tensors, patience: float) -> Tensors:
        """Reads no answer, and half of the time sends only a part of the request."""
        whole = http_request(self.clients["http"], model, inputs)
        with socket.create_connection(("127.0.0.1", self.server.ports["http"])) as connection:
            connection.sendall(whole[: self.rng.randrange(2 * len(whole))])
            time.sleep(patience)
        raise Left("hung up on")


def http_request(client: Client, model: str, inputs: Tensors) -> bytes:
    body, json_length = http.InferenceServerClient.generate_request_body(client.inputs(inputs))
    head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Inference-Header-Content-Length: {json_length or len(body)}\r\n\r\n".encode() + bytes(body)


def _into(ended: queue.Queue[Any]) -> Callable[..., None]:
    return lambda result, error: ended.put(error or result)


def _first_of(ended: queue.Queue[Any], way: str) -> Tensors:
    first = ended.get(timeout=TIMEOUT_SECONDS)
    if isinstance(first, InferenceServerException):
        raise Left(way) if "CANCELLED" in str(first) else first
    return tensors_of(first)


def play(server: Server, requests: int) -> Counter[str]:
    """Ends by unloading every model, which a lost request would prevent."""
    models = workload.models()
    for model in models:
        server.load(model.name, model.graph, model.config)

    def send(index: int) -> Counter[str]:
        return Impatient(server, random.Random(index)).send(models, len(range(index, requests, CLIENTS)))

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = sum(pool.map(send, range(CLIENTS)), Counter[str]())
    for model in models:
        server.unload(model.name)
    return outcomes


def run(report: Report, requests: int) -> None:
    with Shielded(launcher=["env", "RUST_BACKTRACE=0"]) as server:
        outcomes = play(server, requests)
    report.outcomes(f"{outcomes.total()} requests through the shield", outcomes, OUTCOMES)
    left = sum(outcomes[way] for way in LEFT)
    report.check(f"The client left {left} of them, which must be a third", 3 * left >= requests)
    report.note("Then every model unloaded, and the server exited with 0")
