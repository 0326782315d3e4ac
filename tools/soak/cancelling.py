"""Cancels requests that are running or waiting, in a Triton with no shield, so that the backend sees it.

A cancellation that arrives just as its request starts or ends can crash that Triton. So these are long,
and are cancelled in the middle.
"""

import queue
import threading
import time
from collections import Counter
from contextlib import closing
from typing import Any

import numpy as np

from harness.client import TIMEOUT_SECONDS
from harness.faulty import looper
from harness.server import Server

MODEL = "looper"
BURST = 20
# Some tenths of a second.
LONG = {"steps": np.array([150_000])}


def load(server: Server) -> None:
    server.load(MODEL, looper(), "instance_group { count: 1 kind: KIND_CPU }")


def keep_cancelling(server: Server, done: threading.Event) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    ended: queue.Queue[Any] = queue.Queue()
    with closing((client := server.client("grpc")).raw):
        while not done.wait(0.5):
            calls = [
                client.raw.async_infer(MODEL, client.inputs(LONG), lambda result, error: ended.put(error))
                for _ in range(BURST)
            ]
            while server.metric("pending_request_count", MODEL) < BURST - 2 - ended.qsize():
                time.sleep(0.002)
            for call in calls:
                call.cancel()
            for _ in calls:
                error = ended.get(timeout=TIMEOUT_SECONDS)
                is_fine = error is None or "CANCELLED" in str(error)
                outcomes["cancelled" if is_fine else f"{MODEL} said: {error}"] += 1
            # This waits behind them all.
            answer = client.infer(MODEL, {"steps": np.array([1])})["y"]
            outcomes["right" if np.allclose(answer, np.sin(1)) else f"{MODEL} gave a wrong y"] += 1
    return outcomes
