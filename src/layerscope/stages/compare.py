"""Every layer of one model against every layer of another, each at its last checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from importlib import import_module
from itertools import combinations, product
from pathlib import Path
from typing import Any

from layerscope.allowance import room_for_layers
from layerscope.errors import InputError
from layerscope.identity import LabelsDisagree, Mismatch, Pairing, match
from layerscope.measuring import Lazy, Row, View
from layerscope.store import Snapshot, open_snapshot
from layerscope.tables import tidy, write_table


def compare(
    table: Path,
    module: str,
    settings: dict[str, Any],
    intervals: bool,
    by_row: bool,
    held_out_only: bool,
    first: list[Path],
    second: list[Path],
    memory_mb: int | None = None,
) -> None:
    """With `held_out_only`, one run trained on some of the other's probe set, which is left out."""
    metric, memory = import_module(module), room_for_layers(memory_mb)

    def between(a: Snapshot, b: Snapshot) -> Iterator[Row]:
        if held_out_only and a.identity.count != b.identity.count:
            a, b = _shared_with(a, b), _shared_with(b, a)
            print(f"{table}: comparing on the {a.identity.count} images that training held out.")
        pairing = _pairing(a, b, by_row)
        if pairing.note:
            print(f"{table}: {pairing.note}.")
        b = b.take(pairing.order)
        shared = [(pooling, pooling) for pooling in a.poolings if pooling in b.poolings]
        for poolings in shared or [(a.poolings[0], b.poolings[0])]:
            left, right = a.view(poolings[0]), b.view(poolings[1])
            found = metric.measure(_joined(left, right, intervals, memory), **settings)
            places = dict(enumerate(left.layers)), dict(enumerate(right.layers, len(left.layers)))
            pooling = " and ".join(dict.fromkeys(poolings))
            keys = {"seed": a.keys["seed"], "pooling": pooling, "seed_b": b.keys["seed"]}
            for each in found.between(*places):
                note = "; ".join(filter(None, [pairing.note, each["note"]]))
                yield each | keys | {"note": note, "pairing": pairing.note}

    with ExitStack() as stack:
        ours, theirs = (
            [stack.enter_context(open_snapshot(file)) for file in side] for side in (first, second)
        )
        pairs = combinations(ours, 2) if first == second else product(ours, theirs)
        write_table(table, tidy(each for a, b in pairs for each in between(a, b)))


def _shared_with(snapshot: Snapshot, other: Snapshot) -> Snapshot:
    theirs = set(other.identity.names)
    return snapshot.take([i for i, name in enumerate(snapshot.identity.names) if name in theirs])


def _pairing(a: Snapshot, b: Snapshot, by_row: bool) -> Pairing:
    names = [snapshot.path.parents[2].name for snapshot in (a, b)]
    try:
        return match(a.identity, b.identity, "the runs {} and {}".format(*names), by_row)
    except LabelsDisagree:
        raise
    except Mismatch as error:
        advice = (
            "Unless both are drawn from text files, `samples` must take all of the data."
            if by_row
            else "They need the same data, `samples` and `probe_seed`. To pair different inputs "
            f"line by line, write `compare: [{{runs: [{', '.join(names)}], match: row}}]`."
        )
        raise InputError(f"{error} {advice}") from None


def _joined(left: View, right: View, intervals: bool, memory: float) -> View:
    origins = {
        f"{layer} of the {side} model": (view, layer)
        for side, view in (("first", left), ("second", right))
        for layer in view.layers
    }
    layers = Lazy(list(origins), lambda name: origins[name][0].layers[origins[name][1]])
    shapes = {name: view.shapes[layer] for name, (view, layer) in origins.items()}
    return View(layers, intervals=intervals, memory=memory, shapes=shapes)
