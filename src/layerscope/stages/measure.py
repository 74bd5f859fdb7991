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
from layerscope.identity import labels_disagree, match
from layerscope.layers import evenly
from layerscope.measuring import Row, View
from layerscope.receipts import key_of
from layerscope.row_cache import RowCache
from layerscope.store import Snapshot, open_snapshot, require_same_layers
from layerscope.summaries import gaps
from layerscope.tables import tidy, write_table

LONGEST_SERIES = 128
"""A metric of the whole series is quadratic in it, so a longer one is thinned evenly."""


def measure(
    table: Path,
    module: str,
    settings: dict[str, Any],
    numbers: list[int | None],
    checks: list[str],
    intervals: bool,
    device: str,
    files: list[Path],
    cache: Path,
    code: str,
    memory_mb: int | None = None,
) -> None:
    metric, row_cache, rows = import_module(module), RowCache(cache), []
    whole, groups = hasattr(metric, "measure_series"), defaultdict(list)
    orders = _aligned(files, numbers, table.stem if "labels" in checks else None)
    for file in orders:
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

    def compute(files: list[Path]) -> list[Row]:
        with ExitStack() as stack:
            group = [stack.enter_context(open_snapshot(f)).take(orders[f]) for f in files]
            keys = group[0].keys
            return [
                keys | {"pooling": p} | each for p, found in by_pooling(group) for each in found
            ]

    for name, every in groups.items():
        used = evenly(every, LONGEST_SERIES)
        key = key_of((code, settings, intervals, [orders[file] for file in used]), used)
        rows += row_cache.rows(name, key, partial(compute, used))
        bar.update()
    bar.close()
    if not rows:
        raise InputError(
            f"the metric `{table.stem}` does not apply: these activations hold no token positions."
        )
    found = tidy(rows)
    print(f"{table}: {row_cache}", *gaps(str(table), found), sep="\n")
    write_table(table, found)


def _aligned(
    files: list[Path], numbers: list[int | None], needs_labels: str | None
) -> dict[Path, list[int] | None]:
    """The chosen files, each with the order that puts its rows beside those of the first file."""
    orders = {}
    with open_snapshot(files[0]) as first:
        if needs_labels and len(set(first.labels or ())) < 2:
            raise InputError(
                f"the metric `{needs_labels}` does not apply: the data has no two labels."
            )
        for file in files:
            with open_snapshot(file) as snapshot:
                order = _order_in_series(first, snapshot)
                require_same_layers(first, snapshot)
                if snapshot.keys["checkpoint"] in numbers:
                    orders[file] = order
    return orders


def _order_in_series(first: Snapshot, other: Snapshot) -> list[int] | None:
    sides = f"{first.provenance['source']} and {other.provenance['source']}"
    pairing = match(first.identity, other.identity, sides)
    if pairing.inputs_differ:
        raise InputError(
            f"{sides} were made from different inputs, but a series needs the same ones "
            "throughout. Give each its own run, and name both under `compare`."
        )
    if pairing.order and labels_disagree(first.labels, other.take(pairing.order).labels):
        raise InputError(
            f"{sides} hold their samples in different orders, and the labels follow only one of "
            "them. Give the labels as a table with the columns `sample_id` and `label`."
        )
    return pairing.order


def _placer(device: str) -> Any:
    if device == "cpu":
        return np.asarray
    import torch

    from layerscope.models.devices import claim

    return partial(torch.as_tensor, device=claim(device)[0])
