"""Every engine that can run an export, loaded side by side on the same threads."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from benches import engines
from benches.exported import Export
from benches.served import served, serving
from benches.timing import Settings, Trial, timed
from harness import repository, sessions
from harness.graphs import Tensors

ORT, OPENVINO, BF16 = "ORT", "OpenVINO", "OpenVINO bf16"
# Like the peers, we run a batch whole.
UNBATCHED = repository.parameters(batching="off")


@dataclass(frozen=True)
class Contender:
    answer: Callable[[Tensors], Tensors]
    trial: Trial


def our_configs(settings: Settings) -> dict[str, str]:
    """By the name of each mode that is asked for."""
    fast = {"fast": UNBATCHED + repository.parameters(precision="fast")} if settings.fast else {}
    return {"exact": UNBATCHED} | fast


def openvino_precisions() -> dict[str, str]:
    return {OPENVINO: "f32"} | ({BF16: "bf16"} if engines.openvino_has_bf16() else {})


def plain_session(export: Export, threads: int) -> sessions.onnxruntime.InferenceSession:
    library = engines.mmdeploy_library() if export.has_custom_ops else None
    return sessions.session(export.for_peers, library, threads)


@contextmanager
def loaded(export: Export, inputs: Tensors, settings: Settings) -> Iterator[dict[str, Contender]]:
    """For inputs of these shapes. A peer that cannot run the model is left out, and says why on stderr."""
    peers = {ORT: partial(_onnxruntime, export, inputs, settings.threads)}
    for label, precision in openvino_precisions().items():
        peers[label] = partial(_openvino, export, inputs, settings.threads, precision)
    with serving(settings.threads) as server:
        contenders = {}
        for mode, config in our_configs(settings).items():
            server.load(mode, export.model, config)
            contenders[mode] = Contender(partial(server.http.infer, mode), served(server, mode, inputs))
        for label, load in peers.items():
            try:
                (peer := load()).trial()
                contenders[label] = peer
            except Exception as error:  # Each engine has its own types for "unknown op".
                print(
                    f"{label} cannot run {export.name}: {' '.join(str(error).split())[:300]}", file=sys.stderr
                )
        yield contenders


def _onnxruntime(export: Export, inputs: Tensors, threads: int) -> Contender:
    session = plain_session(export, threads)
    names = [output.name for output in session.get_outputs()]
    return Contender(
        lambda fed: dict(zip(names, session.run(None, fed), strict=True)),
        timed(lambda: session.run(None, inputs)),
    )


def _openvino(export: Export, inputs: Tensors, threads: int, precision: str) -> Contender:
    infer = engines.openvino_infer(export.for_peers, inputs, threads, precision)

    def answer(fed: Tensors) -> Tensors:
        # An output may have several names, and its memory is reused by the next run.
        return {name: np.array(array) for port, array in infer(fed).items() for name in port.names}

    return Contender(answer, timed(lambda: infer(inputs)))
