"""Whole models, served with each choice that bears on speed, beside plain ONNX Runtime on the same device."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from benches.served import in_backend, served
from benches.timing import Table, Trial, best_ms, timed
from gpu_check.data_sets import DataSet
from gpu_check.peers import Runtime
from gpu_check.report import require
from gpu_check.serving import GRAPHS, Regions, placement
from harness.graphs import Tensors
from harness.repository import parameters
from harness.server import Server

CHOICES = {"rustops": "", "with graphs": GRAPHS, "rewriting off": parameters(rewriting="off")}
PEERS = {"ORT": {}, "ORT, NHWC": {"prefer_nhwc": 1}, "ORT, graph": {"enable_cuda_graph": 1}}
# Of the whole output, since both sides round to TF32 or f16 in an order of their own.
MOST_RELATIVE_ERROR = 0.05


@dataclass(frozen=True)
class Subject:
    model: onnx.ModelProto
    inputs: Tensors
    # The form that plain ONNX Runtime runs.
    standard: onnx.ModelProto


def run(subjects: Mapping[str, Subject], on_gpu: bool) -> None:
    """With the tensors left on the device, and then with them sent from the host and fetched back."""
    runtime, rows = Runtime(on_gpu), {}
    table = Table("Whole models, with their tensors on the device, ms", [*CHOICES, *PEERS])
    with Regions(on_gpu) as regions, Server() as server, closing((client := server.client("grpc")).raw):
        for label, subject in subjects.items():
            plain = runtime.session(subject.standard, None)
            outputs = [port.name for port in plain.get_outputs()]
            expected = dict(zip(outputs, plain.run(None, subject.inputs), strict=True))
            on_device = _peers(subject, expected, on_gpu)
            from_host = {"ORT": timed(partial(plain.run, None, subject.inputs))}
            for number, (choice, config) in enumerate(CHOICES.items()):
                name = server.load(f"model{number}", subject.model, placement(1, on_gpu) + config)
                ask = regions.request(client, name, DataSet(subject.inputs, expected))
                # The third is a replay, where there are graphs.
                _require_close([ask() for _ in range(3)][-1](), expected, f"{label}, {choice}")
                on_device[choice] = in_backend(server, name, ask)
                from_host[choice] = served(server, name, subject.inputs)
            table.row(label, best_ms(on_device))
            rows[label] = best_ms(from_host)
            server.unload_all()
    table = Table("The same from host memory, ms", [*CHOICES, "ORT"])
    for label, row in rows.items():
        table.row(label, row)


def _peers(subject: Subject, outputs: Tensors, on_gpu: bool) -> dict[str, Trial]:
    trials = {}
    for peer, options in PEERS.items():
        try:
            trials[peer] = Runtime(on_gpu, options=options).trial(
                subject.standard, None, subject.inputs, outputs, waits=True
            )
        # A peer that cannot run the model leaves its cell empty.
        except Exception as error:
            print(f"not run: {peer}: {str(error)[:200]}")
    return trials


def _require_close(actual: Tensors, expected: Tensors, label: str) -> None:
    for name, want in expected.items():
        difference = actual[name].astype(np.float64) - want
        error = np.linalg.norm(difference) / np.linalg.norm(want.astype(np.float64))
        require(error <= MOST_RELATIVE_ERROR, f"{label}: {name} differs from plain ORT's by {error:.2g}")
