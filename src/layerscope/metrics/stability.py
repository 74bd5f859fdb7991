"""Each layer against itself at every other checkpoint, by linear CKA.

`first_to_last` says how little it has moved in all. A layer has settled at the first checkpoint
from which its CKA with the last stays at or above 0.95. The interval of that moment comes from the
bounds of those CKAs.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from layerscope.measuring import Lazy, Row, View, row
from layerscope.metrics import cka
from layerscope.numerics.intervals import Estimate

SETTLED = 0.95


def measure_series(views: Mapping[int, View]) -> Iterator[Row]:
    numbers = list(views)
    for layer in views[numbers[0]].layers:
        table, to_last = cka.measure(through_time(views, layer)), []
        for a, number in enumerate(numbers):
            for b, later in enumerate(numbers[a:], a):
                found = table.estimate("cka", a, b)
                yield row("stability", found, layer=layer, checkpoint=number, checkpoint_b=later)
            to_last.append(found)
            yield row("stability_to_last", found, layer=layer, checkpoint=number)
        yield row("first_to_last", to_last[0], layer=layer, checkpoint=numbers[-1])
        yield row("settles_at", settling(numbers, to_last), layer=layer, checkpoint=numbers[-1])


def through_time(views: Mapping[int, View], layer: str) -> View:
    """A view whose layers are this one layer at each checkpoint."""
    named = {f"checkpoint {number}": view for number, view in views.items()}
    shapes = {name: view.shapes[layer] for name, view in named.items() if view.shapes}
    layers = Lazy(list(named), lambda name: named[name].layers[layer])
    return replace(next(iter(views.values())), layers=layers, shapes=shapes)


def settling(numbers: list[int], to_last: list[Estimate]) -> Estimate:
    def moment(values: list[float]) -> float:
        if math.isnan(values[-1]) or len(numbers) < 2:
            return math.nan
        unsettled = np.flatnonzero(~(np.array(values[:-1]) >= SETTLED))
        return float(numbers[unsettled[-1] + 1 if len(unsettled) else 0])

    value, low, high = (
        moment([getattr(each, name) for each in to_last]) for name in ("value", "low", "high")
    )
    note = to_last[-1].note or (
        "still moving at the last checkpoint" if value == numbers[-1] else ""
    )
    return Estimate(
        value, high, low, note=note if len(numbers) > 1 else "there is only one checkpoint"
    )
