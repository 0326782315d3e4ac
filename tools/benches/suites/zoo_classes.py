"""Whether a folder's classifiers and text encoders keep ORT's top classes, on many varied inputs."""

import numpy as np

from benches import accuracy, contenders, exported
from benches.contenders import OPENVINO, ORT
from benches.exported import Export
from benches.timing import Settings, Table
from benches.varied import TOKENS, varied

COLUMNS = ["median error", "worst error", "top classes seen", "changed", "changed, not a tie"]


def has_classes(export: Export) -> bool:
    """An encoder has none, so each token's largest feature stands for its class."""
    return export.output_ranks == [2] or (TOKENS in export.sample and len(export.output_ranks) == 1)


def judge(export: Export, settings: Settings, table: Table) -> None:
    with contenders.loaded(export, export.sample, settings) as loaded:
        reference = loaded.pop(ORT)
        loaded.pop(OPENVINO, None)
        seen: set[int] = set()
        results: dict[str, list[tuple[float, int, int]]] = {label: [] for label in loaded}
        for seed in range(settings.inputs):
            inputs = varied(export.sample, seed)
            [(name, scores)] = (expected := reference.answer(inputs)).items()
            seen.update(scores.argmax(axis=-1).flat)
            for label, contender in loaded.items():
                answer = contender.answer(inputs)
                changes = accuracy.changed_classes(answer[name], scores)
                results[label].append((accuracy.error(answer, expected), *changes))
    for label, rows in results.items():
        errors, changed, beyond_ties = np.transpose(rows)
        figures = np.median(errors), errors.max(), len(seen), changed.sum(), beyond_ties.sum()
        table.row(f"{export.name}, {label}", dict(zip(COLUMNS, figures, strict=True)))


def run(settings: Settings) -> None:
    if exports := list(filter(has_classes, exported.read_all(settings.zoo, settings.models))):
        table = Table(
            f"Against ORT on {settings.inputs} varied inputs, {settings.threads} thread(s)", COLUMNS
        )
        for export in exports:
            judge(export, settings, table)
