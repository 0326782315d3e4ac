"""The load time and the memory of a folder of whole models, as multiples of plain ORT's."""

from functools import partial

from benches import contenders, exported, footprint
from benches.timing import Settings, Table

# Each label, with its field and unit.
MEASURES = {"load": ("load_ms", "ms"), "loaded": ("loaded_mib", "MiB"), "peak": ("peak_mib", "MiB")}


def run(settings: Settings) -> None:
    if not (exports := exported.read_all(settings.zoo, settings.models)):
        return
    configs, threads = contenders.our_configs(settings), settings.threads
    columns = [f"ORT {label}, {unit}" for label, (_, unit) in MEASURES.items()]
    columns += [f"{mode} {label}" for mode in configs for label in MEASURES]
    table = Table(f"Loading and a first request, {threads} thread(s): ours as multiples of ORT's", columns)
    for export in exports:
        plain = footprint.in_onnxruntime(partial(contenders.plain_session, export, threads), export.sample)
        figures = [getattr(plain, field) for field, _ in MEASURES.values()]
        for config in configs.values():
            ours = footprint.in_triton(export.model, config, export.sample, threads)
            figures += [getattr(ours, field) / getattr(plain, field) for field, _ in MEASURES.values()]
        table.row(export.name, dict(zip(columns, figures, strict=True)))
