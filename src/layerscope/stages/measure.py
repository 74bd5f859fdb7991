"""Reduce a run's stored activations to one metric's table."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from layerscope.allowance import room_for_layers
from layerscope.errors import InputError
from layerscope.files import digest, manifest_files
from layerscope.layers import evenly
from layerscope.measuring import Row
from layerscope.memo import Memo
from layerscope.store import Snapshot, open_snapshot, require_same_samples
from layerscope.tables import tidy, write_table

LONGEST_SERIES = 128
"""A metric of the whole series is quadratic in it, so a longer one is thinned evenly."""


def measure(
    module: str,
    settings: dict[str, Any],
    numbers: list[int | None],
    checks: list[str],
    intervals: bool,
    device: str,
    code: str,
    manifests: list[Path],
    table: Path,
    memory_mb: int | None = None,
) -> None:
    metric, memo, rows = import_module(module), Memo(table), []
    options = {
        "place": _placer(device),
        "intervals": intervals,
        "memory": room_for_layers(memory_mb),
    }

    def of_one(snapshot: Snapshot) -> Iterator[Row]:
        for pooling in snapshot.poolings if hasattr(metric, "measure") else ():
            yield from (
                {"pooling": pooling} | each
                for each in metric.measure(snapshot.view(pooling, **options), **settings)
            )
        if hasattr(metric, "measure_tokens"):
            yield from (
                {"pooling": "tokens"} | each
                for each in metric.measure_tokens(snapshot.moments, **settings)
            )

    def of_all(series: list[Snapshot]) -> Iterator[Row]:
        for pooling in series[0].poolings:
            views = {each.keys["checkpoint"]: each.view(pooling, **options) for each in series}
            yield from (
                {"pooling": pooling} | each for each in metric.measure_series(views, **settings)
            )

    whole, groups = hasattr(metric, "measure_series"), defaultdict(list)
    for file in _chosen(manifests, numbers, table.stem if "labels" in checks else None):
        groups[file.parent.name if whole else f"{file.parent.name}/{file.stem}"].append(file)
    for name, files in tqdm(groups.items(), desc=table.stem, delay=10, mininterval=2):
        with ExitStack() as stack:
            group = [
                stack.enter_context(open_snapshot(file)) for file in evenly(files, LONGEST_SERIES)
            ]
            key = digest(
                code, settings, intervals, [(each.fingerprint, each.keys) for each in group]
            )
            compute = partial(of_all, group) if whole else partial(of_one, group[0])
            rows += [group[0].keys | each for each in memo.rows(name, key, compute)]
    if not rows:
        raise InputError(
            f"the metric `{table.stem}` does not apply: these activations hold no token positions."
        )
    print(memo)
    write_table(table, tidy(rows))


def _chosen(
    manifests: list[Path], numbers: list[int | None], needs_labels: str | None
) -> list[Path]:
    files, chosen = [file for manifest in manifests for file in manifest_files(manifest)], []
    with open_snapshot(files[0]) as first:
        if needs_labels and len(set(first.labels or ())) < 2:
            raise InputError(
                f"the metric `{needs_labels}` does not apply: the data has no two labels."
            )
        for file in files:
            with open_snapshot(file) as snapshot:
                require_same_samples(first, snapshot)
                chosen += [file] * (snapshot.keys["checkpoint"] in numbers)
    return chosen


def _placer(device: str) -> Any:
    if device == "cpu":
        return np.asarray
    import torch

    from layerscope.models.devices import claim

    return partial(torch.as_tensor, device=claim(device)[0])
