"""A folder of whole models through Triton, against the faster of ORT and OpenVINO in f32."""

from collections.abc import Callable
from statistics import geometric_mean

from benches import accuracy, contenders, exported
from benches.contenders import OPENVINO, ORT
from benches.exported import Export
from benches.timing import Settings, Table, best_model_ms, machine

SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": geometric_mean,
    "lowest": min,
    "highest": max,
}
Figures = dict[str, float]


def measure(export: Export, batch: int, settings: Settings) -> tuple[Figures, Figures]:
    """Each contender's time, and its error if ORT can run the model."""
    inputs = export.batch(batch)
    with contenders.loaded(export, inputs, settings) as loaded:
        times = best_model_ms({label: own.trial for label, own in loaded.items()})
        if ORT not in loaded:
            return times, {}
        expected = loaded.pop(ORT).answer(inputs)
        return times, {label: accuracy.error(own.answer(inputs), expected) for label, own in loaded.items()}


def gains(times: Figures, modes: list[str]) -> Figures:
    """Empty, if no peer runs the model in f32."""
    peers = [times[peer] for peer in (ORT, OPENVINO) if peer in times]
    return {f"{mode} gain": min(peers) / times[mode] for mode in modes if peers}


def compare(exports: list[Export], batch: int, settings: Settings) -> None:
    modes, openvinos = list(contenders.our_configs(settings)), list(contenders.openvino_precisions())
    columns = [*modes, ORT, *openvinos, *(f"{mode} gain" for mode in modes)]
    table = Table(f"Batch {batch}, {settings.threads} thread(s) of {machine()}, ms", columns)
    errors, all_gains = {}, []
    for export in exports:
        times, errors[export.name] = measure(export, batch, settings)
        table.row(export.name, times | (own := gains(times, modes)))
        all_gains += [own] if own else []
    for label, summary in SUMMARIES.items() if all_gains else ():
        table.row(label, {column: summary([own[column] for own in all_gains]) for column in all_gains[0]})
    table = Table(f"Error against ORT, batch {batch}", [*modes, *openvinos])
    for name, row in errors.items():
        table.row(name, row)


def run(settings: Settings) -> None:
    exports = exported.read_all(settings.zoo, settings.models)
    for batch in settings.batches:
        if able := [export for export in exports if batch == 1 or export.has_free_batch]:
            compare(able, batch, settings)
