"""Serves a model from a real Triton on several instances, and holds its answers to its data sets."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import onnx
from tritonclient.utils import np_to_triton_dtype

from gpu_check.data_sets import DataSet, compare
from harness.client import Client
from harness.graphs import Tensors
from harness.server import Server

INSTANCES = 2
CLIENTS = 4
# Expected outputs are in full f32. This reaches TensorRT too, which has no such option in ONNX Runtime.
WITHOUT_TF32 = ["env", "NVIDIA_TF32_OVERRIDE=0"]
GRAPHS = "optimization { cuda { graphs: true } }\n"
TENSORRT = 'optimization { execution_accelerators { gpu_execution_accelerator { name: "tensorrt" } } }\n'
# Without TF32, f32 convolutions keep ONNX's layout.
NO_TF32 = """optimization { execution_accelerators { gpu_execution_accelerator {
    name: "cuda" parameters { key: "use_tf32" value: "0" } } } }
"""
# Enough for each instance to capture a graph and replay it.
REPEATS = 3


def placement(count: int, on_gpu: bool) -> str:
    return f"instance_group {{ count: {count} kind: {'KIND_GPU gpus: [0]' if on_gpu else 'KIND_CPU'} }}\n"


def check(
    model: onnx.ModelProto | Path,
    data_sets: Sequence[DataSet],
    on_gpu: bool,
    config: str = "",
    batches: bool = False,
) -> None:
    """Requests are batched only if asked, because some exports answer differently in a larger batch."""
    flags = [] if batches else ["--backend-config=rustops,default-max-batch-size=0"]

    # A server for each model, because a kernel that crashes spoils its whole process.
    with Regions(on_gpu) as regions, Server(flags=flags, launcher=WITHOUT_TF32) as server:
        name = server.load("model", model, placement(INSTANCES, on_gpu) + config)

        def ask(number: int) -> None:
            client = server.client("grpc")
            with closing(client.raw):
                # Each client starts at another data set, so that instances see several shapes at once.
                for turn in range(REPEATS * len(data_sets)):
                    data_set = data_sets[(number + turn) % len(data_sets)]
                    compare(client.infer(name, data_set.inputs), data_set.outputs)
                    fetch = regions.request(client, name, data_set)()
                    compare(fetch(), data_set.outputs)

        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(ask, range(CLIENTS)))


class Regions(ExitStack):
    """Shared memory: CUDA's on a GPU, and the system's in a rehearsal.

    It outlives the server, which refuses to let go of a region for a moment after it has answered.
    """

    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        if on_gpu:
            from tritonclient.utils import cuda_shared_memory as memory
        else:
            from tritonclient.utils import shared_memory as memory
        self.on_gpu, self.memory = on_gpu, memory

    def attach(self, client: Client, port: Any, size: int) -> Any:
        """Gives an input or an output a new region."""
        name, size = f"rustops-{uuid4().hex}", max(size, 1)
        if self.on_gpu:
            region = self.memory.create_shared_memory_region(name, size, 0)
            client.raw.register_cuda_shared_memory(name, self.memory.get_raw_handle(region), 0, size)
        else:
            region = self.memory.create_shared_memory_region(name, name, size)
            client.raw.register_system_shared_memory(name, name, size)
        self.callback(self.memory.destroy_shared_memory_region, region)
        port.set_shared_memory(name, size)
        return region

    def request(self, client: Client, model: str, data_set: DataSet) -> Callable[[], Callable[[], Tensors]]:
        """Calling the result sends the request, and calling what that gives fetches the answer."""
        inputs = []
        for name, array in data_set.inputs.items():
            inputs.append(client.api.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
            self.memory.set_shared_memory_region(self.attach(client, inputs[-1], array.nbytes), [array])
        expected = data_set.outputs
        outputs = {name: client.api.InferRequestedOutput(name) for name in expected}
        # With room to spare, since a detector may find a few more boxes than expected.
        places = {name: self.attach(client, outputs[name], 2 * expected[name].nbytes) for name in expected}

        def fetch(result: Any) -> Tensors:
            read = self.memory.get_contents_as_numpy
            return {
                name: read(places[name], array.dtype, list(result.get_output(name).shape)).copy()
                for name, array in expected.items()
            }

        return lambda: partial(fetch, client.raw.infer(model, inputs, outputs=list(outputs.values())))
