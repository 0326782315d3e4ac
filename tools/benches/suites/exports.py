"""A folder of real exports through Triton at a usual input size, beside each peer that can run them."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benches import engines
from benches.served import served, serving
from benches.timing import Settings, Table, Trial, best_ms
from harness.graphs import Tensors

SIZE = (800, 1344)


def enlarged_inputs(folder: Path) -> Tensors:
    """The first test data set, with any image whose size is free repeated up to SIZE."""
    declared = {
        value.name: value.type.tensor_type.shape.dim for value in onnx.load(folder / "model.onnx").graph.input
    }
    inputs = {}
    for tensor in map(onnx.load_tensor, sorted(folder.glob("test_data_set_0/input_*.pb"))):
        array = onnx.numpy_helper.to_array(tensor)
        if array.ndim == 4 and declared[tensor.name][2].dim_param:
            array = np.pad(
                array,
                [(0, 0), (0, 0), (0, SIZE[0] - array.shape[2]), (0, SIZE[1] - array.shape[3])],
                "symmetric",
            )
        inputs[tensor.name] = array
    return inputs


def if_it_runs(engine: Callable[[], Trial]) -> Trial | None:
    try:
        trial = engine()
        trial()
    except Exception:  # Each engine has its own types for "unknown op".
        return None
    return trial


def run(settings: Settings) -> None:
    if not settings.exports:
        return
    peers = {"ORT + mmdeploy": engines.mmdeploy, "OpenVINO": engines.openvino}
    table = Table(f"Real exports, {settings.threads} thread(s), ms", ["rustops", *peers])
    with serving(settings.threads) as server:
        for model in sorted(settings.exports.glob("*/model.onnx")):
            inputs, name = enlarged_inputs(model.parent), server.load(model.parent.name, model)
            tried = {
                label: if_it_runs(partial(peer, model, inputs, settings.threads))
                for label, peer in peers.items()
            }
            trials = {label: trial for label, trial in tried.items() if trial}
            table.row(name, best_ms({"rustops": served(server, name, inputs)} | trials))
            server.unload(name)
