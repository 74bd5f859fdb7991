"""Every layer of one model against every layer of another, each at its last checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import combinations, product
from pathlib import Path
from typing import Any

from layerscope.files import manifest_files
from layerscope.measuring import Lazy, Row, View
from layerscope.store import Snapshot, open_snapshot, require_same_samples
from layerscope.tables import tidy, write_table


def compare(
    module: str,
    settings: dict[str, Any],
    intervals: bool,
    first: list[Path],
    second: list[Path],
    table: Path,
) -> None:
    metric = import_module(module)

    def between(a: Snapshot, b: Snapshot) -> Iterator[Row]:
        require_same_samples(a, b)
        shared = [(pooling, pooling) for pooling in a.poolings if pooling in b.poolings]
        for poolings in shared or [(a.poolings[0], b.poolings[0])]:
            sides = {"a": a.view(poolings[0]).layers, "b": b.view(poolings[1]).layers}
            names = [side + name for side, layers in sides.items() for name in layers]
            both = View(Lazy(names, partial(_fetch, sides)), intervals=intervals)
            keys = {
                "seed": a.keys["seed"],
                "pooling": " and ".join(dict.fromkeys(poolings)),
                "seed_b": b.keys["seed"],
            }
            for each in metric.measure(both, **settings):
                if each["layer_a"][0] + each["layer_b"][0] == "ab":
                    note = (
                        each["note"][1:]
                        if each["note"].partition(": ")[0] in names
                        else each["note"]
                    )
                    yield (
                        each
                        | keys
                        | {
                            "layer_a": each["layer_a"][1:],
                            "layer_b": each["layer_b"][1:],
                            "note": note,
                        }
                    )

    with ExitStack() as stack:
        # A seed's last manifest replaces its earlier ones.
        ours, theirs = (
            [
                stack.enter_context(open_snapshot(manifest_files(m)[-1]))
                for m in {m.parent: m for m in side}.values()
            ]
            for side in (first, second)
        )
        pairs = combinations(ours, 2) if first == second else product(ours, theirs)
        write_table(table, tidy(each for a, b in pairs for each in between(a, b)))


def _fetch(sides: dict[str, Any], name: str) -> Any:
    return sides[name[0]][name[1:]]
