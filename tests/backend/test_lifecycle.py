"""Loads, unloads and shutdown, while requests are under way."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from harness import paths, repository
from harness.faulty import inflater, inflating, lookup
from harness.graphs import unary
from harness.repository import port
from harness.server import Server


def warm_up(source, dims, dtype="INT64", rows=1):
    tensor = f'inputs {{ key: "x" value {{ data_type: TYPE_{dtype} dims: {dims} {source} }} }}'
    return f'model_warmup {{ name: "w" batch_size: {rows} count: 3 {tensor} }}\n'


@pytest.mark.parametrize(
    ("sample", "reason"),
    [
        (warm_up("random_data: true", [9]), "out of data bounds"),
        (warm_up('input_data_file: "absent"', [9]), "cannot read 72 bytes from"),
        (warm_up("zero_data: true", [-1]), "leave a size open"),
        (warm_up("zero_data: true", [1 << 40]), "out of memory"),
        (warm_up("zero_data: true", [1], rows=1 << 30), "batch_size is over the limit"),
    ],
    ids=["wild_index", "no_file", "open_size", "huge", "many_rows"],
)
def test_a_failed_warm_up_fails_only_the_load(server, name, load_error, sample, reason):
    message = load_error(lookup(), sample)
    assert "failed to run warmup sample 'w'" in message and reason in message
    assert server.http.infer(server.load(name, lookup()), {"x": np.array([[1]])})["y"] == 11


def test_a_warm_up_file_is_reshaped_and_run(server, name, load_error):
    folder = repository.add(server.repository, name, None).with_name("warmup")
    folder.mkdir()
    config = "max_batch_size: 4" + port("input", "x", "INT64", [1, -1], "reshape { shape: [-1] }")
    config += warm_up('input_data_file: "sample"', [1, 2], rows=3)
    np.array([3, 77]).tofile(folder / "sample")
    assert "idx=77" in load_error(lookup(), config)
    np.array([3, 4]).tofile(folder / "sample")
    server.load(name, lookup(), config)
    assert [server.http.infer(name, {"x": np.array([[[n]]])})["y"].item() for n in range(6)] == [
        *range(10, 16)
    ]


def newest_instance_state(server):
    """The backend numbers the instances' threads in their names."""
    found = []
    for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
        with suppress(OSError):
            found += re.findall(r"\(rustops-([0-9a-f]+)\) (.)", (thread / "stat").read_text())
    return max((int(number, 16), state) for number, state in found)[1]


def test_unloading_at_once_after_a_load_on_a_busy_host():
    """Triton can crash, though rarely, if the instance's thread is still waiting for a core."""
    with ExitStack() as stack:
        for _ in range(min(3 * len(os.sched_getaffinity(0)) // 2, 8)):
            spin = [sys.executable, "-c", "for _ in range(10**10): pass"]
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        server = stack.enter_context(Server())
        repository.add(
            server.repository, "m", unary("Neg", ["n", 1]), "instance_group { count: 1 kind: KIND_CPU }"
        )
        for cycle in range(300):
            server.http.raw.load_model("m")
            assert cycle % 2 or newest_instance_state(server) == "S"
            server.http.raw.unload_model("m")
        server.http.raw.load_model("m")
        assert server.http.infer("m", {"x": np.float32([[1]])})["y"] == -1


def test_unloading_during_traffic():
    """With freed memory overwritten, so that a use of it is a crash."""
    poison = ["env", "MALLOC_PERTURB_=165", "GLIBC_TUNABLES=glibc.malloc.tcache_count=0"]
    with Server(launcher=poison) as server:
        server.load("m", unary("Neg", ["n", 1]))
        done = []

        def ask(client):
            answers = set()
            while not done:
                try:
                    answers.add(client.infer("m", {"x": np.float32([[1]])})["y"].item())
                except InferenceServerException as refusal:
                    assert refusal.status() in ("StatusCode.NOT_FOUND", "StatusCode.UNAVAILABLE")
            return answers

        def cycle(client):
            try:
                for _ in range(40):
                    server.unload("m", client)
                    client.raw.load_model("m")
            finally:
                done.append(True)

        assert server.together([ask, ask, ask, cycle]) == [{-1}, {-1}, {-1}, None]


@pytest.mark.parametrize(
    "library", [paths.OLDEST_ORT, paths.BACKENDS / "rustops/libonnxruntime.so"], ids=["oldest", "newest"]
)
def test_sigterm_answers_every_request_that_was_accepted(library, protocol):
    with Server(flags=[f"--backend-config=rustops,onnxruntime-library={library}"]) as server:
        server.load("m", inflater(), "instance_group { count: 2 kind: KIND_CPU }")
        # Triton spends its whole exit timeout on an idle connection.
        server.http.raw.close()

        def ask(client):
            return client.infer("m", inflating(30_000_000))["y"].item()

        def stop(_):
            # All are accepted once each is done, waiting, or on one of the two instances.
            while server.metric("request_success", "m") + server.metric("pending_request_count", "m") < 38:
                time.sleep(0.002)
            waiting = server.metric("pending_request_count", "m")
            server.process.terminate()
            return waiting

        *answers, waiting = server.together([ask] * 40 + [stop], protocol)
        assert waiting > 0
        assert answers == [7] * 40
        assert server.process.wait(60) == 0
