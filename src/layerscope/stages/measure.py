"""Reduce a run's stored activations to one metric's table."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from layerscope.allowance import room_for_layers
from layerscope.errors import InputError
from layerscope.files import digest, manifest_files
from layerscope.layers import evenly
from layerscope.measuring import Row, View
from layerscope.memo import Memo
from layerscope.store import Snapshot, open_snapshot, require_same_layers, require_same_samples
from layerscope.summaries import gaps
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
    whole, groups = hasattr(metric, "measure_series"), defaultdict(list)
    for file in _chosen(manifests, numbers, table.stem if "labels" in checks else None):
        groups[file.parent.name if whole else f"{file.parent.name}/{file.stem}"].append(file)
    bar = tqdm(total=len(groups), desc=table.stem, delay=10, mininterval=2, miniters=0)
    placed, read, memory = _placer(device), count(1), room_for_layers(memory_mb)

    def place(layer: np.ndarray) -> Any:
        bar.set_postfix_str(f"{next(read)} layers read", refresh=False)
        bar.update(0)  # one large checkpoint can take minutes
        return placed(layer)

    def view(snapshot: Snapshot, pooling: str) -> View:
        return snapshot.view(pooling, place, intervals=intervals, memory=memory)

    def by_pooling(group: list[Snapshot]) -> Iterator[tuple[str, Iterable[Row]]]:
        for pooling in group[0].poolings:
            if whole:
                views = {each.keys["checkpoint"]: view(each, pooling) for each in group}
                yield pooling, metric.measure_series(views, **settings)
            elif hasattr(metric, "measure"):
                yield pooling, metric.measure(view(group[0], pooling), **settings)
        if hasattr(metric, "measure_tokens"):
            yield "tokens", metric.measure_tokens(group[0].moments, **settings)

    def compute(group: list[Snapshot]) -> list[Row]:
        return [{"pooling": name} | each for name, found in by_pooling(group) for each in found]

    for name, files in groups.items():
        with ExitStack() as stack:
            group = [stack.enter_context(open_snapshot(f)) for f in evenly(files, LONGEST_SERIES)]
            key = digest(code, settings, intervals, [(s.fingerprint, s.keys) for s in group])
            rows += [group[0].keys | each for each in memo.rows(name, key, partial(compute, group))]
        bar.update()
    bar.close()
    if not rows:
        raise InputError(
            f"the metric `{table.stem}` does not apply: these activations hold no token positions."
        )
    found = tidy(rows)
    print(memo, *gaps(str(table), found), sep="\n")
    write_table(table, found)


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
                require_same_layers(first, snapshot)
                chosen += [file] * (snapshot.keys["checkpoint"] in numbers)
    return chosen


def _placer(device: str) -> Any:
    if device == "cpu":
        return np.asarray
    import torch

    from layerscope.models.devices import claim

    return partial(torch.as_tensor, device=claim(device)[0])
