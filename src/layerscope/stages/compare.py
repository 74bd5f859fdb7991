"""Every layer of one model against every layer of another, each at its last checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from itertools import combinations, product
from pathlib import Path
from typing import Any

from layerscope.allowance import room_for_layers
from layerscope.files import manifest_files
from layerscope.measuring import Lazy, Row, View
from layerscope.store import Snapshot, open_snapshot, require_same_samples
from layerscope.tables import tidy, write_table


def compare(
    module: str,
    settings: dict[str, Any],
    intervals: bool,
    held_out_only: bool,
    first: list[Path],
    second: list[Path],
    table: Path,
    memory_mb: int | None = None,
) -> None:
    """With `held_out_only`, one run trained on some of the other's probe set, which is left out."""
    metric, memory = import_module(module), room_for_layers(memory_mb)

    def between(a: Snapshot, b: Snapshot) -> Iterator[Row]:
        count = min(len(a.ids), len(b.ids))
        if not (held_out_only and a.ids[:count] == b.ids[:count]):
            require_same_samples(a, b)
        if a.ids != b.ids:
            print(f"{table}: comparing on the {count} images that training held out.")
        shared = [(pooling, pooling) for pooling in a.poolings if pooling in b.poolings]
        for poolings in shared or [(a.poolings[0], b.poolings[0])]:
            left, right = a.view(poolings[0]), b.view(poolings[1])
            found = metric.measure(_joined(left, right, count, intervals, memory), **settings)
            places = dict(enumerate(left.layers)), dict(enumerate(right.layers, len(left.layers)))
            pooling = " and ".join(dict.fromkeys(poolings))
            keys = {"seed": a.keys["seed"], "pooling": pooling, "seed_b": b.keys["seed"]}
            yield from (each | keys for each in found.between(*places))

    with ExitStack() as stack:
        ours, theirs = (
            [stack.enter_context(open_snapshot(file)) for file in _last_of_each_seed(side)]
            for side in (first, second)
        )
        pairs = combinations(ours, 2) if first == second else product(ours, theirs)
        write_table(table, tidy(each for a, b in pairs for each in between(a, b)))


def _last_of_each_seed(manifests: list[Path]) -> list[Path]:
    last = {manifest.parent: manifest for manifest in manifests}
    return [manifest_files(manifest)[-1] for manifest in last.values()]


def _joined(left: View, right: View, count: int, intervals: bool, memory: float) -> View:
    origins = {
        f"{layer} of the {side} model": (view, layer)
        for side, view in (("first", left), ("second", right))
        for layer in view.layers
    }
    layers = Lazy(list(origins), lambda name: origins[name][0].layers[origins[name][1]][:count])
    shapes = {name: view.shapes[layer] for name, (view, layer) in origins.items()}
    return View(layers, intervals=intervals, memory=memory, shapes=shapes)
