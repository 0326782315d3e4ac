"""Whole models through Triton, beside other engines on the same threads."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benches import engines, footprint, pretrained
from benches.served import served, serving
from benches.timing import Settings, Table, best_ms, timed
from harness import networks, repository, sessions
from harness.graphs import Tensors
from harness.sessions import Model

COLUMNS = ["rustops", "ORT", "OpenVINO", "ORT + mmdeploy", "largest difference", "largest output"]


def image(*shape: int) -> Tensors:
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def sentences(count: int) -> Tensors:
    tokens = np.random.default_rng(0).integers(1000, 20000, (count, 128))
    return {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "token_type_ids": np.zeros_like(tokens),
    }


def cases(dbnetpp: Path | None) -> Iterator[tuple[str, Model, Model, Tensors]]:
    """A label, the model, its standard form, and inputs."""
    if dbnetpp:
        inputs = {"input": image(1, 3, 736, 1280)["x"]}
        yield "DBNet++, 736 x 1280", dbnetpp / "model.onnx", dbnetpp / "standard.onnx", inputs
    resnet, minilm, vgg, unet = pretrained.resnet50(), pretrained.minilm(), networks.vgg16(), networks.unet()
    for batch in (1, 8):
        yield f"ResNet-50, batch {batch}", resnet, resnet, image(batch, 3, 224, 224)
    for batch in (1, 8):
        yield f"MiniLM-L6, 128 tokens, batch {batch}", minilm, minilm, sentences(batch)
    yield "VGG-16, 224 x 224", vgg, vgg, image(1, 3, 224, 224)
    yield "U-Net, 256 x 256", unet, unet, image(1, 3, 256, 256)


def run(settings: Settings) -> None:
    threads = settings.threads
    table = Table(f"Whole models, {threads} thread(s), ms", COLUMNS)
    for label, model, standard, inputs in cases(settings.dbnetpp):
        with serving(threads) as server:
            server.load("model", model, repository.parameters(batching="off"))
            trials = {
                "rustops": served(server, "model", inputs),
                "ORT": engines.onnxruntime(standard, inputs, threads),
                "OpenVINO": engines.openvino(standard, inputs, threads),
            }
            if model is not standard:
                trials["ORT + mmdeploy"] = engines.mmdeploy(model, inputs, threads)
            times = best_ms(trials, rounds=4)
            [ours], [expected] = (
                server.http.infer("model", inputs).values(),
                sessions.run(standard, inputs).values(),
            )
        errors = {
            "largest difference": np.abs(ours - expected).max(),
            "largest output": np.abs(expected).max(),
        }
        table.row(label, times | errors)
    if settings.dbnetpp:
        changing_sizes(settings.dbnetpp, threads)
        loading(settings.dbnetpp, threads)


def changing_sizes(dbnetpp: Path, threads: int) -> None:
    """Every request has a size that the session has not seen."""
    sizes = [(32 * (5 + step), 32 * (22 - step)) for step in range(13)]
    first, *images = ({"input": image(1, 3, *size)["x"]} for size in sizes)
    plain = sessions.session(dbnetpp / "standard.onnx", threads=threads)
    plain.run(None, first)
    with serving(threads) as server:
        server.http.infer(server.load("model", dbnetpp / "model.onnx"), first)
        ours = sum(served(server, "model", inputs)() for inputs in images)
    times = {"rustops": ours * 1e3, "ORT": timed(lambda: [plain.run(None, x) for x in images])() * 1e3}
    Table(f"DBNet++ on changing sizes, {threads} thread(s), ms", list(times)).row("12 new sizes", times)


def loading(dbnetpp: Path, threads: int) -> None:
    """The standard form without rewriting is plain ORT, in the same server."""
    table = Table(
        f"Loading DBNet++, {threads} thread(s)", ["load, ms", "after load, MiB", "after a request, MiB"]
    )
    plain = repository.parameters(rewriting="off")
    for label, file, config, instances in [
        ("rustops", "model.onnx", "", 1),
        ("rustops, 4 instances", "model.onnx", "", 4),
        ("rustops, rewriting off", "model.onnx", plain, 1),
        ("plain ORT on the standard form", "standard.onnx", plain, 1),
    ]:
        group = f"instance_group {{ count: {instances} kind: KIND_CPU }}"
        inputs = {"input": image(1, 3, 736, 1280)["x"]}
        own = footprint.in_triton(dbnetpp / file, config + group, inputs, threads)
        table.row(label, dict(zip(table.columns, (own.load_ms, own.loaded_mib, own.used_mib), strict=True)))
