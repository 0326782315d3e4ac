"""A real tritonserver on loopback."""

import os
import resource
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import onnx
from tritonclient.utils import InferenceServerException

from harness import paths, repository
from harness.client import Client
from harness.graphs import Tensors

START_SECONDS = 300
STOP_SECONDS = 60


class Server:
    """Starts on entering a `with` block, and must exit cleanly on leaving it.

    Given a repository, it serves all of it. Otherwise it starts empty, and `load` adds models.
    """

    def __init__(
        self,
        models: Path | None = None,
        flags: Sequence[str] = (),
        backends: Path = paths.BACKENDS,
        launcher: Sequence[str] = (),
    ) -> None:
        self._cleanup = ExitStack()
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rustops-")))
        self.repository = models or self.folder / "models"
        self.repository.mkdir(exist_ok=True)
        self.ports = {service: free_port() for service in ("http", "grpc", "metrics")}
        self.environment = {key: value for key, value in os.environ.items() if key != "LD_PRELOAD"}
        self._command = [
            *launcher,
            str(paths.TRITON / "bin/tritonserver"),
            f"--model-repository={self.repository}",
            f"--backend-directory={backends}",
            f"--cache-directory={paths.TRITON / 'caches'}",
            f"--model-control-mode={'none' if models else 'explicit'}",
            *(f"--{service}-address=127.0.0.1" for service in self.ports),
            *(f"--{service}-port={port}" for service, port in self.ports.items()),
            *flags,
        ]

    def __enter__(self) -> Self:
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self.environment)
        self._cleanup.callback(self.process.wait)
        self._cleanup.callback(self.process.kill)
        deadline = time.monotonic() + START_SECONDS
        while not self._is_listening():
            if self.process.poll() is not None or time.monotonic() > deadline:
                with self._cleanup:
                    raise RuntimeError(f"tritonserver did not start:\n{self.log()}")
            time.sleep(0.02)
        self.http = self.client()
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            self.http.raw.close()
            self.process.terminate()
            if (status := self.process.wait(STOP_SECONDS)) != 0:
                raise RuntimeError(f"tritonserver exited with {status}:\n{self.log()[-4000:]}")

    def _is_listening(self) -> bool:
        # HTTP starts after gRPC, and after the first models have loaded.
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.ports["http"])):
            return True
        return False

    def client(self, protocol: str = "http") -> Client:
        return Client(protocol, self.ports[protocol])

    def load(self, name: str, model: onnx.ModelProto | Path | None, config: str = "") -> str:
        """Raises tritonclient's exception if the load fails."""
        repository.add(self.repository, name, model, config)
        self.http.raw.load_model(name)
        return name

    def unload(self, name: str, client: Client | None = None) -> None:
        """Returns once the model has gone. A thread other than the first brings its own client."""
        raw = (client or self.http).raw
        finished, deadline = f"successfully unloaded '{name}'", time.monotonic() + STOP_SECONDS
        before = self.log().count(finished)
        raw.unload_model(name)
        while self.log().count(finished) == before:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} did not unload")
            time.sleep(0.005)

    def unload_all(self) -> None:
        """The models go in the background."""
        for model in self.http.raw.get_model_repository_index():
            if model.get("state") == "READY":
                self.http.raw.unload_model(model["name"])

    def together(self, calls: Sequence[Callable[[Client], Any]], protocol: str = "grpc") -> list[Any]:
        """Makes the calls at once, each with its own client. One that is refused gives its exception."""

        def attempt(call: Callable[[Client], Any]) -> Any:
            with closing((client := self.client(protocol)).raw):
                try:
                    return call(client)
                except InferenceServerException as refusal:
                    return refusal

        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(attempt, calls))

    def infer_together(self, model: str, requests: Sequence[Tensors], protocol: str = "grpc") -> list[Any]:
        return self.together(
            [partial(Client.infer, model=model, inputs=inputs) for inputs in requests], protocol
        )

    def config(self, name: str) -> dict[str, Any]:
        return dict(self.http.raw.get_model_config(name))

    def statistics(self, name: str) -> dict[str, Any]:
        return dict(self.http.raw.get_inference_statistics(name)["model_stats"][0])

    def metric(self, name: str, model: str) -> float:
        with closing(HTTPConnection("127.0.0.1", self.ports["metrics"])) as connection:
            connection.request("GET", "/metrics")
            text = connection.getresponse().read().decode()
        return float(text.split(f'nv_inference_{name}{{model="{model}",version="1"}}')[1].split()[0])

    def settled_memory(self) -> float:
        """Resident MiB, once models that are on their way out have gone."""
        time.sleep(0.5)
        return self.status("VmRSS") / 1024

    def cap_memory(self, mebibytes: int) -> None:
        """From now on, the system refuses the server more writable memory than this."""
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (mebibytes << 20, resource.RLIM_INFINITY))

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def status(self, field: str) -> int:
        """A number from the kernel's account of the process, such as VmRSS (in KiB) or Threads."""
        return process_status(self.process.pid, field)


def process_status(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def free_port() -> int:
    """Closing a connection leaves the port in TIME_WAIT. A server may then bind it, but for a minute the
    kernel gives it to nobody else who asks for any port, as the servers of another pytest worker do."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])
