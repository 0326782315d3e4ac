"""CUDA shared memory, on a real GPU or a simulated one."""

import base64
import mmap
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from harness.client import Client, once_unused
from harness.gpu_stack import REAL_GPU
from harness.graphs import Array

HANDLE_BYTES = 64


@dataclass(frozen=True)
class Region:
    name: str
    handle: bytes
    read: Callable[[], bytes]
    write: Callable[[bytes], None]

    def put(self, array: Array, offset: int) -> None:
        content = bytearray(self.read())
        content[offset : offset + array.nbytes] = array.tobytes()
        self.write(bytes(content))

    def get(self, like: Array, offset: int) -> Array:
        return np.frombuffer(self.read(), like.dtype, like.size, offset).reshape(like.shape)


@contextmanager
def registered(client: Client, name: str, gpu: int, size: int) -> Iterator[Region]:
    with _real(name, gpu, size) if REAL_GPU else _simulated(name, size) as region:
        client.raw.register_cuda_shared_memory(name, region.handle, gpu, size)
        try:
            yield region
        finally:
            once_unused(lambda: client.raw.unregister_cuda_shared_memory(name))


@contextmanager
def _real(name: str, gpu: int, size: int) -> Iterator[Region]:
    # This needs cuda-bindings, which only a GPU host has.
    from tritonclient.utils import cuda_shared_memory as cuda

    memory = cuda.create_shared_memory_region(name, size, gpu)
    try:
        yield Region(
            name,
            cuda.get_raw_handle(memory),
            lambda: cuda.get_contents_as_numpy(memory, np.uint8, [size]).tobytes(),
            lambda content: cuda.set_shared_memory_region(memory, [np.frombuffer(content, np.uint8)]),
        )
    finally:
        cuda.destroy_shared_memory_region(memory)


@contextmanager
def _simulated(name: str, size: int) -> Iterator[Region]:
    """The handle is the path of a file, which the stand-in maps as device memory."""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), size) as memory:

            def write(content: bytes) -> None:
                memory[:] = content

            handle = base64.b64encode(file.name.encode().ljust(HANDLE_BYTES, b"\0"))
            yield Region(name, handle, lambda: memory[:], write)
