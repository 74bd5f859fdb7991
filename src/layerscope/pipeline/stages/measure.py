"""Reduce a run's stored activations to one metric's table."""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from layerscope.errors import InputError
from layerscope.identity import labels_disagree, match
from layerscope.metrics.interface.running import Measurement
from layerscope.metrics.interface.view import Row
from layerscope.reporting.summaries import gaps
from layerscope.settings.resources import room_for_layers
from layerscope.storage.activations import ActivationFile, open_activations, require_same_layers
from layerscope.storage.receipts import key_of
from layerscope.storage.row_cache import RowCache
from layerscope.storage.tables import tidy, write_table


def measure(
    table: Path,
    metric: str,
    settings: dict[str, Any],
    numbers: list[int | None],
    intervals: bool,
    optional: bool,
    device: str,
    seeds: list[list[Path]],
    cache: Path,
    code: str,
    memory_mb: int | None = None,
) -> None:
    """An `optional` metric is one that the user did not ask for. It may lack its labels."""
    (placed, memory), read = _device_options(device, memory_mb), count(1)

    def place(layer: np.ndarray) -> Any:
        bar.set_postfix_str(f"{next(read)} layers read", refresh=False)
        bar.update(0)  # one large checkpoint can take minutes
        return placed(layer)

    def compute(files: list[Path]) -> list[Row]:
        with ExitStack() as stack:
            opened = [stack.enter_context(open_activations(file)) for file in files]
            group = [(each.keys, each.activations.take(orders[each.path])) for each in opened]
            return list(measurement.of_activations(group))

    measurement = Measurement.named(
        metric, settings, intervals=intervals, memory=memory, place=place
    )
    if optional:
        measurement = replace(measurement, metric=replace(measurement.metric, checks=()))
    orders = _aligned([file for files in seeds for file in files], numbers)
    chosen = ([file for file in files if file in orders] for files in seeds)
    groups = [group for files in chosen for group in measurement.groups(files)]
    row_cache, rows = RowCache(cache), []
    for files in (bar := tqdm(groups, desc=table.stem, delay=10, mininterval=2, miniters=0)):
        key = key_of((code, settings, intervals, [orders[file] for file in files]), files)
        name = f"{files[0].parent.name}/{files[0].stem}"
        rows += row_cache.rows(name, key, partial(compute, files))
    if not rows:
        raise InputError(
            f"the metric `{table.stem}` does not apply: these activations hold no token positions."
        )
    found = tidy(rows)
    print(f"{table}: {row_cache}", file=sys.stderr)
    for gap in gaps(str(table), found):
        print(gap)
    write_table(table, found)


def _aligned(files: list[Path], numbers: list[int | None]) -> dict[Path, list[int] | None]:
    """The chosen files, each with the order that puts its rows beside those of the first file."""
    orders = {}
    with open_activations(files[0]) as first:
        for file in files:
            with open_activations(file) as stored:
                order = _order_in_series(first, stored)
                require_same_layers(first, stored)
                if stored.keys["checkpoint"] in numbers:
                    orders[file] = order
    return orders


def _order_in_series(first: ActivationFile, other: ActivationFile) -> list[int] | None:
    sides = f"{first.provenance['source']} and {other.provenance['source']}"
    pairing = match(first.identity, other.identity, sides)
    if pairing.inputs_differ:
        raise InputError(
            f"{sides} were made from different inputs, but a series needs the same ones "
            "throughout. Give each its own run, and name both under `compare`."
        )
    if pairing.order and labels_disagree(
        first.labels, other.activations.take(pairing.order).labels
    ):
        raise InputError(
            f"{sides} hold their samples in different orders, and the labels follow only one of "
            "them. Give the labels as a table with the columns `sample_id` and `label`."
        )
    return pairing.order


def _device_options(device: str, memory_mb: int | None) -> tuple[Any, float]:
    """What moves a layer to the device, and the bytes that layers may fill there."""
    if device == "cpu":
        return np.asarray, room_for_layers(memory_mb)
    import torch

    from layerscope.models.devices import claim

    [gpu] = claim(device)
    return partial(torch.as_tensor, device=gpu), torch.cuda.mem_get_info(gpu)[0] / 2
