"""Requests through NVIDIA's tritonclient, the same for HTTP and gRPC."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from harness.graphs import Tensors

PROTOCOLS = ("http", "grpc")
TIMEOUT_SECONDS = 300


class Client:
    """For one thread. `raw` is tritonclient's own client, and `api` its module."""

    def __init__(self, protocol: str, port: int) -> None:
        self.protocol = protocol
        self.api: Any = tritonclient.http if protocol == "http" else tritonclient.grpc
        options = {"network_timeout": TIMEOUT_SECONDS} if protocol == "http" else {}
        self.raw = self.api.InferenceServerClient(f"127.0.0.1:{port}", **options)

    def inputs(self, tensors: Tensors) -> list[Any]:
        return [
            self.api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
            for name, array in tensors.items()
        ]

    def infer(self, model: str, inputs: Tensors, outputs: Sequence[str] = (), **options: Any) -> Tensors:
        """With no `outputs`, returns all."""
        wanted = [self.api.InferRequestedOutput(name) for name in outputs] or None
        if self.protocol == "grpc":
            options.setdefault("client_timeout", TIMEOUT_SECONDS)
        return tensors_of(self.raw.infer(model, self.inputs(inputs), outputs=wanted, **options))


def once_unused(unregister: Callable[[], object]) -> None:
    """Triton lets go of a shared memory region a moment after it has answered."""
    deadline = time.monotonic() + 10
    while True:
        try:
            unregister()
            return
        except InferenceServerException as refusal:
            if "in use" not in refusal.message() or time.monotonic() > deadline:
                raise


def tensors_of(result: Any) -> Tensors:
    """Of either protocol's InferResult."""
    response = result.get_response()
    is_http = isinstance(response, dict)
    names = [o["name"] for o in response["outputs"]] if is_http else [o.name for o in response.outputs]
    return {name: result.as_numpy(name) for name in names}
