"""Laying out model repositories."""

import shutil
from pathlib import Path

import onnx

BACKEND_LINE = 'backend: "rustops"\n'


def add(
    repository: Path,
    name: str,
    model: onnx.ModelProto | Path | None,
    config: str = "",
    backend: str = BACKEND_LINE,
) -> Path:
    """Writes the config, after the backend line, and any model as version 1. Returns the version's folder."""
    version = repository / name / "1"
    version.mkdir(parents=True, exist_ok=True)
    (version.parent / "config.pbtxt").write_text(backend + config)
    if isinstance(model, Path):
        shutil.copyfile(model, version / "model.onnx")
    elif model is not None:
        onnx.save(model, version / "model.onnx")
    return version


def add_python(repository: Path, name: str, source: str) -> None:
    """A model of the Python backend, from one float "x" to one float "y"."""
    ports = port("input", "x", "FP32", [1]) + port("output", "y", "FP32", [1])
    (add(repository, name, None, ports, 'backend: "python"\n') / "model.py").write_text(source)


def parameters(**values: object) -> str:
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
        for key, value in values.items()
    )


def port(side: str, name: str, dtype: str, dims: list[int], extra: str = "") -> str:
    """An `input` or `output` entry."""
    return f'\n{side} {{ name: "{name}" data_type: TYPE_{dtype} dims: {dims} {extra} }}\n'


def full_batches(rows: int) -> str:
    """One instance, which waits for a batch of exactly this many rows."""
    return f"""max_batch_size: {rows}
        dynamic_batching {{ preferred_batch_size: {rows} max_queue_delay_microseconds: 20000000 }}
        instance_group {{ count: 1 kind: KIND_CPU }}
    """
